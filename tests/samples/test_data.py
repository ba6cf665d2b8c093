"""--data reaches the model as the user gave it."""

import numpy as np
import pytest
from PIL import Image

import migrate
from migrate.events import Log
from migrate.frontends.model import Input
from migrate.options import Options
from migrate.samples.data import read_data, unused_data

RAMP = np.linspace(0, 1, 48).reshape(6, 8)
GREY = Image.fromarray((RAMP * 255).round().astype("u1"))


def read(data, shape=(1, 6, 8, 3), dtype="f4", pinned=(), log=None):
    inputs = [Input("x", "x:0", np.dtype(dtype), list(shape))]
    return [feed["x"] for _, feed in read_data(Options(data=data), inputs, pinned, log or Log())]


def deep(low, high, dtype):
    return Image.fromarray((low + RAMP * (high - low)).astype(dtype))


def drawing(colour, alpha):
    return Image.merge("LA", [Image.new("L", GREY.size, colour), Image.fromarray((alpha * 255).round().astype("u1"))])


PICTURES = {
    **{f"float {a} to {b}.tif": deep(a, b, "f4") for a, b in [(0, 1), (0, 255), (-1, 1), (0, 1e-5), (-1000, 3000)]},
    "float past white.pfm": deep(0, 1.2, "f4"),
    **{f"int {a} to {b}.tif": deep(a, b, "i4") for a, b in [(0, 255), (0, 65535), (0, 2**31 - 1), (-32768, 32767)]},
    **{f"16 bits.{kind}": deep(0, 65535, "u2") for kind in ("png", "tif", "pgm")},
    "16 bits, big-endian.tif": deep(0, 65535, ">u2"),
    "12 bits in 16.png": deep(0, 4095, "u2"),
    **{f"{mode}.tif": GREY.convert("RGB").convert(mode) for mode in ("L", "LA", "RGBA", "CMYK", "LAB")},
    "palette.png": GREY.convert("RGB").quantize(64),
    "black on nothing.png": drawing(0, 1 - RAMP),
    "white on nothing.png": drawing(255, RAMP),
}


@pytest.mark.parametrize("name", PICTURES)
def test_an_image_keeps_its_picture(tmp_path, name):
    PICTURES[name].save(tmp_path / name)
    for channels, dtype, white in [(1, "f4", 1), (3, "f4", 1), (3, "u1", 255)]:
        (got,) = read(tmp_path / name, (1, 6, 8, channels), dtype)
        assert np.abs(got[0] / white - RAMP[..., None]).max() < 0.01


def test_an_unsigned_32_bit_tiff_does_not_wrap(tmp_path):
    Image.fromarray((RAMP * (2**32 - 1)).astype("u4").view("i4")).save(tmp_path / "a.tif")
    entry = b"\x53\x01\x03\x00\x01\x00\x00\x00"  # SampleFormat: 2 is signed, and 1 unsigned.
    (tmp_path / "a.tif").write_bytes((tmp_path / "a.tif").read_bytes().replace(entry + b"\x02", entry + b"\x01"))
    np.testing.assert_allclose(read(tmp_path / "a.tif")[0][0, ..., 0], RAMP, atol=1e-6)


@pytest.mark.parametrize("name", ["16 bits.png", "float 0 to 1.tif", "L.tif", "palette.png"])
def test_an_image_is_turned_upright(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURES[name].transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif)
    np.testing.assert_allclose(read(tmp_path / name)[0][0, ..., 0], RAMP, atol=0.01)


def test_a_dark_image_stays_darker_than_a_bright_one(tmp_path):
    for name, white in (("a.tif", 3), ("b.tif", 300_000)):
        deep(0, white, "f4").save(tmp_path / name)
    np.testing.assert_allclose([image.max() for image in read(tmp_path)], [1e-5, 1], rtol=1e-5)


def test_four_channels_keep_the_colour_under_transparent_pixels(tmp_path):
    Image.new("RGBA", (16, 12), (255, 51, 0, 0)).save(tmp_path / "a.png")
    np.testing.assert_allclose(read(tmp_path, (1, 6, 8, 4))[0][0, 0, 0], [1, 0.2, 0, 0], atol=1e-6)


def test_what_is_not_used_is_named(tmp_path):
    GREY.save(tmp_path / "a.tif", save_all=True, append_images=[GREY])
    (tmp_path / "b.heic").write_bytes(b"?")
    np.savez(tmp_path / "c.npz", x=np.ones((1, 6, 8, 3)), switch=True)
    read(tmp_path, pinned=["switch"], log=(log := Log()))
    for words in ("b.heic", "several frames", "'switch' is pinned"):
        assert words in " ".join(log.notes)


@pytest.mark.parametrize(
    ("data", "words"), [({"x": RAMP, "x:0": RAMP}, "two arrays"), (RAMP * 1e-60, "do not fit in float32")]
)
def test_data_that_would_be_lost_is_refused(data, words):
    with pytest.raises(migrate.InputError, match=words):
        read(data, RAMP.shape)


def test_every_sample_is_either_in_the_proof_or_unused():
    data = [np.float32([index]) for index in range(75)]
    rest = [feed()["x"] for _, feed in unused_data(Options(data=data), [Input("x", "x", np.dtype("f4"), [1])], ())]
    assert (len(rest), sorted(np.concatenate(read(data, [1]) + rest))) == (43, list(range(75)))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_a_stack_that_fits_only_row_by_row_is_split(tmp_path, save, order):
    rows = np.arange(30, dtype="f4").reshape(5, 2, 3).copy(order)
    save(tmp_path / "set.npz", images=rows, labels=np.arange(5))
    np.save(tmp_path / "set.npy", rows)
    for data in (rows, tmp_path / "set.npy", tmp_path / "set.npz", f"{tmp_path}/set.npz:images"):
        np.testing.assert_array_equal(np.concatenate(read(data, (1, 2, 3))), rows)
        np.testing.assert_array_equal(np.concatenate(read(data, (2, 2, 3))), rows[[0, 1, 2, 3, 4, 0]])
        np.testing.assert_array_equal(read(data, (2, 3)), rows)
    np.testing.assert_array_equal(read(tmp_path / "set.npy", (-1, 2, 3)), [rows])


def test_linked_folders_are_followed_once(tmp_path):
    for name in ("data", "elsewhere"):
        (tmp_path / name).mkdir()
    GREY.save(tmp_path / "elsewhere/a.png")
    (tmp_path / "data/cats").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    assert len(read(tmp_path / "data")) == 1
