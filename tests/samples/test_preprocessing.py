"""--preprocess gives the values that the usual few lines of Pillow and NumPy give."""

import numpy as np
import pytest
from PIL import Image

import migrate
from migrate.events import Log
from migrate.frontends.model import Input
from migrate.options import Options
from migrate.report.html import preprocessing_text
from migrate.samples.data import read_data, store_preprocessing
from migrate.samples.preprocessing import ImageInput, parse
from migrate.zoo import settings

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 24, 3), "u1")
PHOTO = Image.fromarray(PIXELS)


def scaled(width, height, how=Image.BILINEAR):
    return np.asarray(PHOTO.resize((width, height), how), float)


def prepared(folder, words, shape=(1, 6, 8, 3), dtype="f4", data=None):
    PHOTO.save(folder / "photo.png")
    options = Options(data=folder / "photo.png" if data is None else data, preprocess=words)
    return read_data(options, [Input("x", "x:0", np.dtype(dtype), list(shape))], (), Log())[0][1]["x"][0]


@pytest.mark.parametrize(
    ("words", "want"),
    [
        ("tf", scaled(8, 6) / 127.5 - 1),
        ("torch", (scaled(8, 6) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ("BGR mean = [104, 117, 123] nearest", scaled(8, 6, Image.NEAREST)[..., ::-1] - [104, 117, 123]),
        ({"mean": (1, 2, 3), "std": 2}, (scaled(8, 6) - [1, 2, 3]) / 2),
        ("crop range=0,255", scaled(12, 6)[:, 2:10]),
        ("crop_fraction=0.5 range=0,255", PIXELS[3:9, 8:16]),
        ("letterbox pad=114", np.pad(scaled(8, 4), [(1, 1), (0, 0), (0, 0)], constant_values=114) / 255),
    ],
)
def test_the_words(tmp_path, words, want):
    np.testing.assert_allclose(prepared(tmp_path, words), want, atol=1e-4)
    np.testing.assert_allclose(prepared(tmp_path, words, (1, 3, 6, 8)), want.transpose(2, 0, 1), atol=1e-4)
    np.testing.assert_allclose(prepared(tmp_path, words, data=np.stack([PIXELS] * 2)), want, atol=1e-4)
    shown = preprocessing_text(parse(words, ImageInput.of((1, 6, 8, 3), "f4")))
    np.testing.assert_allclose(prepared(tmp_path, shown), want, atol=1e-4)


@pytest.mark.parametrize(
    ("words", "dtype", "message"),
    [
        ("leterbox", "f4", "Did you mean 'letterbox'"),
        ("mean=0.485,0.456,0.406 std=0.229,0.224,0.225", "f4", "mean=123.675,116.28,103.53"),
        ("mean=1,2", "f4", "1 or 3 number"),
        ("std=0", "f4", "std of 0"),
        ("crop letterbox", "f4", "both crop and letterbox"),
        ("grey", "f4", "takes 3 channel"),
        ("caffe", "u1", "the model takes uint8"),
        ("absent.py:prepare", "f4", "does not exist"),
        (lambda image: np.asarray(image), "f4", r"shape \[12, 24, 3\]"),
        (lambda image: 1 / 0, "f4", "photo.png: ZeroDivisionError"),
    ],
)
def test_what_cannot_be_meant_is_refused(tmp_path, words, dtype, message):
    with pytest.raises(migrate.InputError, match=message):
        prepared(tmp_path, words, dtype=dtype)


def test_a_function_runs_and_its_file_is_stored(tmp_path):
    source = "import numpy as np\ndef prepare(image):\n    return np.asarray(image)[:6, :8] / 2\n"
    (tmp_path / "own.py").write_text(source)
    np.testing.assert_array_equal(prepared(tmp_path, name := f"{tmp_path}/own.py:prepare"), PIXELS[:6, :8] / 2)
    inputs = [Input("x", "x:0", np.dtype("f4"), [1, 6, 8, 3])]
    assert store_preprocessing(Options(preprocess=name), inputs, tmp_path, Log()).function == "preprocess.py:prepare"
    assert (tmp_path / "preprocess.py").read_text() == source
    assert store_preprocessing(Options(), inputs, tmp_path, Log()) is None


def test_a_manifest_takes_words_and_no_function():
    assert settings.read("preprocess", {"mean": ["1", "2", "3"]}) == ("preprocess", "mean=1,2,3")
    assert settings.read("calibration-samples", "500") == ("calibration_samples", 500)
    with pytest.raises(migrate.InputError, match="cannot name a function"):
        settings.read("preprocess", "own.py:prepare")
