"""The nvinfer config, as GLib's own parser reads it, and the box parser against DeepStream's headers."""

import ctypes
import ctypes.util
from pathlib import Path

import numpy as np
import pytest

import migrate
from migrate.bundle.report import Preprocessing
from migrate.samples.preprocessing import ImageInput, Preprocessor
from tests.deployment import bundles
from tests.deployment.bundles import DETECTIONS, ODD, PLAIN, succeeds
from tests.runtime.handmade import classifier, noise, smoother

OLD = """\
# The yard's camera: café
[property]
gpu-id=0
net-scale-factor=0.0078431372
offsets=127.5;127.5;127.5
model-color-format=0
model-engine-file=ssd.uff_b2_gpu0_fp16.engine
labelfile-path=names/coco.txt
uff-file=ssd.uff
uff-input-dims=3;6;10;0
uff-input-blob-name=x
batch-size=2
## 0=FP32, 1=INT8, 2=FP16
network-mode=2
num-detected-classes=91
gie-unique-id=7
output-blob-names=MarkOutput_0
parse-bbox-func-name=NvDsInferParseCustomSSD
custom-lib-path=impl/libssd.so

[class-attrs-all]
threshold=0.5
"""


def read(path, group="property"):
    """Return each key's items."""
    if (library := ctypes.util.find_library("glib-2.0")) is None:
        pytest.skip("GLib is not here")
    glib, strings = ctypes.CDLL(library), ctypes.POINTER(ctypes.c_char_p)
    glib.g_key_file_new.restype = ctypes.c_void_p
    glib.g_key_file_get_keys.restype = glib.g_key_file_get_string_list.restype = strings
    file = ctypes.c_void_p(glib.g_key_file_new())
    assert glib.g_key_file_load_from_file(file, bytes(path), 0, None)

    def listed(function, *names):
        found = function(file, group.encode(), *names, ctypes.byref(count := ctypes.c_size_t()), None)
        return found[: count.value]

    keys = listed(glib.g_key_file_get_keys)
    return {key.decode(): [item.decode() for item in listed(glib.g_key_file_get_string_list, key)] for key in keys}


def deployed(bundle, **options):
    done = migrate.deploy(bundle, bundle.with_name("out"), to="deepstream", **options)
    keys = read(done.path / "config_infer.txt")
    return done, {key: items[0] if len(items) == 1 else items for key, items in keys.items()}


@pytest.fixture
def old(tmp_path):
    (tmp_path / "app/names").mkdir(parents=True)
    (tmp_path / "app/names/coco.txt").write_text("none\nperson\n")
    (tmp_path / "app/config.txt").write_text(OLD)
    return tmp_path / "app/config.txt"


@pytest.mark.parametrize("shape", [(3, 6, 10), (6, 10, 3)])
def test_nvinfers_formula_gives_the_stored_preprocessing(tmp_path, shape):
    from PIL import Image

    from migrate.samples.images import Survey

    stored = Preprocessing("bgr", [104.0, 117.0, 123.0], [58.0] * 3, "letterbox")
    _, keys = deployed(
        bundles.images(tmp_path / "b", "y = Tanh(x)", "float[?, ?, ?, ?] y", shape=shape, preprocessing=stored)
    )
    pixels = np.uint8(noise(6, 10, 3) * 127 + 128)
    want, _ = Preprocessor(ImageInput.of(shape, "float32"), stored)(Image.fromarray(pixels), "", Survey({}, []))
    frame = pixels[..., ::-1] if keys["model-color-format"] == "1" else pixels
    got = float(keys["net-scale-factor"]) * (frame - np.float32(keys["offsets"]))
    np.testing.assert_allclose(got if keys["network-input-order"] == "1" else got.transpose(2, 0, 1), want, atol=1e-5)
    assert (keys["infer-dims"], keys["maintain-aspect-ratio"], keys["symmetric-padding"]) == (
        ["3", "6", "10"],
        "1",
        "1",
    )
    assert (keys["batch-size"], keys["network-mode"], keys["scaling-filter"]) == ("4", "0", "1")
    assert (tmp_path / "out" / keys["onnx-file"]).is_file()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("m = ReduceMean<axes = [2, 3], keepdims = 0>(x) y = Softmax(m)", {"network-type": "1"}),
        ("y = ReduceMean<axes = [2, 3], keepdims = 0>(x)", {"network-type": "100", "output-tensor-meta": "1"}),
        (
            "y = Softmax<axis = 1>(x)",
            {"network-type": "2", "segmentation-output-order": "0", "num-detected-classes": "3"},
        ),
        (
            "t = Transpose<perm = [0, 2, 3, 1]>(x) y = Softmax(t)",
            {"network-type": "2", "segmentation-output-order": "1"},
        ),
        ("y = Sigmoid(x)", {"network-type": "100"}),
    ],
)
def test_the_kind_follows_the_outputs(tmp_path, body, expected):
    _, keys = deployed(bundles.images(tmp_path / "b", body, "float[] y"))
    assert expected.items() <= keys.items()


def test_the_stock_parser_is_used_where_it_fits(tmp_path):
    done, keys = deployed(bundles.api_detector(tmp_path / "b"))
    assert (keys["parse-bbox-func-name"], keys["cluster-mode"]) == ("NvDsInferParseCustomTfSSD", "4")
    assert "boxes.cpp" not in done.files
    assert "make" not in done.next_steps


def test_names_stay_text(tmp_path):
    _, keys = deployed(bundles.uff_ssd(tmp_path / "b", ODD))
    assert keys["output-blob-names"] == [ODD, f"{ODD}_1"]


def test_an_old_config_is_updated(tmp_path, old):
    done, keys = deployed(bundles.uff_ssd(tmp_path / "b"), config=old)
    assert old.read_text() == OLD
    assert not [key for key in keys if "uff" in key]
    assert (keys["batch-size"], keys["gie-unique-id"], keys["num-detected-classes"]) == ("2", "7", "91")
    assert (keys["network-mode"], keys["output-blob-names"]) == ("0", ["NMS", "NMS_1"])
    assert (keys["parse-bbox-func-name"], keys["custom-lib-path"]) == ("NvDsInferParseCustomBoxes", "libboxes.so")
    assert keys["model-engine-file"] == done.engines["b"].name
    assert (done.path / keys["labelfile-path"]).read_text() == "none\nperson\n"
    assert read(done.path / "config_infer.txt", "class-attrs-all") == {"threshold": ["0.5"]}
    assert "café" in (done.path / "config_infer.txt").read_text()
    (warning,) = done.warnings
    assert "--precision fp16" in warning


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("=", " = ").replace("\nbatch", "\n\tbatch-size=9\n  batch").encode(),
        lambda text: text.replace("\n", "\n  ").replace("=", ": ").replace("  [", "").replace("]", ":").encode(),
    ],
    ids=["windows", "utf-16", "cp1252", "spaces and a repeated key", "yaml"],
)
def test_a_config_as_people_save_it(tmp_path, old, saved):
    _, clean = deployed(bundle := bundles.uff_ssd(tmp_path / "b"), config=old)
    old.write_bytes(saved(OLD))
    assert deployed(bundle, config=old)[1] == clean


def test_the_old_preprocessing_stays_unless_another_is_given(tmp_path, old):
    bundle = bundles.uff_ssd(tmp_path / "b", preprocessing=Preprocessing(std=[255.0] * 3), sizes=(1, 1, 1))
    done, keys = deployed(bundles.changed(bundle, precision="fp16"), config=old)
    assert (keys["offsets"], keys["batch-size"], keys["network-mode"]) == (["127.5"] * 3, "1", "2")
    assert ["batch-size was 2" in done.warnings[0], "offsets=127.5;127.5;127.5, not 0" in done.warnings[1]] == [
        True
    ] * 2
    _, keys = deployed(bundle, config=old, preprocess="bgr mean=1,2,3 std=4")
    assert (keys["model-color-format"], keys["offsets"], keys["net-scale-factor"]) == ("1", ["1", "2", "3"], "0.25")


def test_a_parser_for_unknown_outputs_is_kept(tmp_path, old):
    done, keys = deployed(bundles.images(tmp_path / "b", "y = Tanh(x)", "float[] y"), config=old)
    assert (keys["parse-bbox-func-name"], keys["custom-lib-path"]) == (
        "NvDsInferParseCustomSSD",
        "../app/impl/libssd.so",
    )
    assert "custom-lib-path is kept" in done.warnings[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[application]\nenable=1\n", r"no keys in a group \[property\]"),
        (OLD.replace("gpu-id=0", "gpu-id 0"), "line 3"),
        (OLD.replace("batch-size=2", "batch-size=two"), "batch-size=two"),
        (OLD.replace("0.0078", "0,0078"), "net-scale-factor=0,0078"),
        (OLD.replace("name=x", "name=Input").replace("=0.0078", "=0.0039"), "for 'Input', and the bundle takes 'x'"),
        ("property:\n  - a\n", "must hold keys"),
        ("#" * (1 << 21), "larger than"),
    ],
    ids=range(7),
)
def test_a_bad_config_is_refused(tmp_path, old, text, message):
    old.write_text(text)
    with pytest.raises(migrate.InputError, match=message):
        deployed(bundles.uff_ssd(tmp_path / "b"), config=old)
    assert not (tmp_path / "out").exists()


def with_preprocessing(**fields):
    return lambda folder: bundles.image_classifier(folder, preprocessing=PLAIN._replace(**fields) if fields else None)


def of_bytes(folder):
    feeds = [{"x": np.uint8(100 * noise(1, 6, 10, 3, seed=seed) + 100)} for seed in range(3)]
    return bundles.bundle_of(folder, "g (uint8[1, 6, 10, 3] x) => (float[] y) { y = Cast<to = 1>(x) }", feeds)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (smoother, "state 'memory'"),
        (classifier, "no batch of images"),
        (of_bytes, "is uint8, and nvinfer writes float32"),
        (lambda f: bundles.images(f, "y = ReduceMax<axes = [0], keepdims = 0>(x)", "float[] y"), "no batch axis"),
        (with_preprocessing(), "a guess would give wrong results"),
        (with_preprocessing(std=[58.0, 57.0, 56.0]), '(?s)its own std.*"rgb mean=127.5,127.5,127.5 std=57"'),
        (with_preprocessing(resize="crop"), "crop the centre"),
        (with_preprocessing(resize="letterbox", pad=114), "anything but black"),
        (with_preprocessing(function="mine:prepare"), "run mine:prepare"),
    ],
)
def test_what_nvinfer_would_get_wrong_is_refused(tmp_path, make, message):
    with pytest.raises(migrate.InputError, match=message):
        deployed(make(tmp_path / "b"))


@pytest.mark.parametrize("layout", ["rows", "fields"])
@pytest.mark.parametrize(("deepstream", "tensorrt"), [("6", "8.5"), ("9", "10.16")])
def test_the_parser_gives_the_right_boxes(tmp_path, sdks, layout, deepstream, tensorrt):
    homes = [next(sdks.glob(pattern), None) for pattern in (f"deepstream-{deepstream}*", f"tensorrt-{tensorrt}*")]
    if None in homes:
        pytest.skip(f"{sdks} lacks deepstream-{deepstream} or tensorrt-{tensorrt}")
    done, keys = deployed(
        bundles.uff_ssd(tmp_path / "b", ODD) if layout == "rows" else bundles.api_detector(tmp_path / "b", "net/")
    )
    succeeds(
        "make",
        "-C",
        done.path,
        f"DEEPSTREAM={homes[0]}",
        f"CPPFLAGS=-isystem {homes[1]}/include",
        "CXXFLAGS=-Wall -Wextra -Werror",
    )
    includes = [f"-I{homes[0]}/sources/includes", f"-I{homes[1]}/include", "-I/usr/local/cuda/include"]
    succeeds("g++", "-w", *includes, Path(__file__).with_name("call_parser.cpp"), "-ldl", "-o", tmp_path / "call")

    def boxes(rows, count, names=keys["output-blob-names"]):
        arrays = (
            [rows, np.int32([count])]
            if layout == "rows"
            else [rows[:, [4, 3, 6, 5]], rows[:, 2], rows[:, 1], np.float32([count])]
        )
        layers = [(name, 3 * (a.dtype == np.int32), a.tobytes().hex()) for name, a in zip(names, arrays, strict=False)]
        words = [word for layer in reversed(layers) for word in layer]
        called = bundles.run(
            tmp_path / "call", done.path / keys["custom-lib-path"], keys["parse-bbox-func-name"], *words
        )
        return called.returncode or np.array([line.split() for line in called.stdout.splitlines()], float).reshape(
            -1, 6
        )

    # The frame is 200 by 100, and classes 0 to 3 have the threshold 0.5. A box is class, score, x, y, width, height.
    want = [[2, 0.9, 20, 20, 80, 50], [1, 0.8, 0, 50, 60, 50]]
    np.testing.assert_allclose(boxes(DETECTIONS, 4), want, atol=1e-4)
    np.testing.assert_allclose(boxes(DETECTIONS, 1000), want, atol=1e-4)
    np.testing.assert_allclose(boxes(DETECTIONS, 1), want[:1], atol=1e-4)
    assert boxes(DETECTIONS, -1).size == boxes(DETECTIONS * np.float32("nan"), 4).size == 0
    assert boxes(DETECTIONS, 4, ["other"]) == 1
