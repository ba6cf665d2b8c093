"""Each recipe runs, the commands on its page work, and its model matches on inputs that the conversion never saw."""

import importlib
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import legacy_uff_samples
from tests.helpers import cli
from tests.pipeline.graphs import assert_close, noise, op_types, run_onnx, run_tensorflow, shape_tensor_ranks

HOME = Path(legacy_uff_samples.__file__).parent
ODD_AND_EVEN = [(15, 16), (16, 17), (17, 19), (18, 18), (33, 50), (64, 63)]


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    Path(HOME.name).symlink_to(HOME)

    def run(name):
        result = importlib.import_module(f"legacy_uff_samples.{name}.recipe").run(Path("out", name))
        assert result.engine_path.stat().st_size
        assert not result.warnings
        page = (HOME / name / "README.md").read_text()
        (command,) = re.findall(r"(?m)^trt-migrate (.*)", page)
        assert cli(*shlex.split(command), "--no-build").exit_code == 0
        return result

    return run


def test_every_recipe_is_listed():
    listed = re.findall(r"\]\((\w+)/README.md\)", (HOME / "README.md").read_text())
    assert sorted(listed) == sorted(path.parent.name for path in HOME.glob("*/recipe.py"))


def test_siamese_correlation(recipe):
    result = recipe("siamese_correlation")
    assert "edited graph" in result.verdict
    model, feed = result.path.parent / "model.pb", {"template": noise(1, 6, 6, 3), "search": noise(1, 29, 29, 3)}
    got = run_onnx(result.onnx_path, **feed)
    assert (got["response"].shape, got["scaled_filters"].shape) == ((1, 256, 24, 24), (256, 1, 1, 4, 4))
    assert_close(got["response"], run_tensorflow(model, "response", feed).transpose(1, 0, 2, 3))
    assert_close(got["scaled_filters"], run_tensorflow(model, "scaled_filters", feed)[:, :, None])


def test_rank6_reshape(recipe):
    result = recipe("rank6_reshape")
    ops = op_types(result.onnx_path)
    assert "SpaceToDepth" in ops
    assert "Reshape" not in ops
    feed = {"image": noise(3, 48, 64, 3)}
    want = run_tensorflow(result.path.parent / "model.pb", "features", feed)
    assert_close(run_onnx(result.onnx_path, **feed)["features"], want)


def test_computed_padding(recipe):
    import tensorflow as tf

    from legacy_uff_samples.common import weights

    result = recipe("computed_padding")
    for height, width in ODD_AND_EVEN:
        image = noise(1, 3, height, width)
        kernel = weights(5, 5, 3, 8, seed=0).transpose(1, 0, 2, 3)
        want = tf.nn.conv2d(image.transpose(0, 2, 3, 1), kernel, 2, "SAME").numpy().transpose(0, 3, 1, 2)
        assert_close(run_onnx(result.onnx_path, image=image)["features"], want)
    assert max(shape_tensor_ranks(result.path.parent / "model.onnx", image=image)) == 2
    assert max(shape_tensor_ranks(result.onnx_path, image=image)) == 1


def test_deconv_skip(recipe):
    result = recipe("deconv_skip")
    for height, width in ODD_AND_EVEN:
        feed = {"image": noise(1, height, width, 3)}
        want = run_tensorflow(result.path.parent / "model.pb", "features", feed)
        assert_close(run_onnx(result.onnx_path, **feed)["features"], want)
    assert max(shape_tensor_ranks(result.onnx_path, **feed)) == 1


def test_expand_dims(recipe):
    result = recipe("expand_dims")
    feed = {"image": noise(1, 16, 16, 16)}
    want = run_tensorflow(result.path.parent / "model.pb", "added_as_nhwc", feed)
    got = run_onnx(result.onnx_path, **feed)
    assert_close(got["added_as_nhwc"], want)
    assert_close(got["added_as_nchw"], want)
    assert np.ptp(want) > 1


def test_ssd(recipe):
    result = recipe("ssd")
    feed = {"image_tensor": np.random.default_rng(0).integers(0, 256, (2, 120, 160, 3), np.uint8)}
    got = run_onnx(result.onnx_path, **feed)
    assert set(got) == {"detection_boxes", "detection_scores", "detection_classes", "num_detections"}
    assert got["num_detections"].min() > 0
    for name, value in got.items():
        assert_close(value, run_tensorflow(result.path.parent / "frozen_inference_graph.pb", name, feed))


def test_uff_file(recipe):
    result, image = recipe("uff_file"), noise(1, 28, 28, 1)
    assert "UFF graph" in result.verdict
    want = run_tensorflow(result.path.parent / "model.pb", "digits", {"image": image})
    assert_close(run_onnx(result.onnx_path, image=image.transpose(0, 3, 1, 2))["digits"], want)


def test_old_script(recipe):
    result, image = recipe("old_script"), noise(1, 24, 32, 3)
    assert "TensorFlow" in result.verdict
    assert (result.path.parent / "script.engine").stat().st_size
    want = run_tensorflow(result.path.parent / "model.pb", "heatmap", {"image": image})
    assert_close(run_onnx(result.onnx_path, image=image.transpose(0, 3, 1, 2))["heatmap"], want)
