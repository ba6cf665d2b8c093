"""--io-layout nchw, and axes that must follow the layout, from TensorFlow's graph to model.onnx."""

import json

import numpy as np
import onnx
import pytest

import migrate
from tests.helpers import save, weights
from tests.pipeline.graphs import assert_close, noise, op_types, run_onnx, run_tensorflow, shape_tensor_ranks


def transposes_between_convolutions(path):
    nodes = onnx.load(path).graph.node

    def reached(ordered, reads, writes):
        found = set()
        for node in ordered:
            if node.op_type in ("Conv", "ConvTranspose") or found.intersection(getattr(node, reads)):
                found.update(getattr(node, writes))
        return found

    after, before = reached(nodes, "input", "output"), reached(reversed(nodes), "output", "input")
    return [node.name for node in nodes if node.op_type == "Transpose" and node.input[0] in after & before]


@pytest.mark.parametrize("name", ["squeezenet", "mobilenet_v2_keras", "pose_cpm"])
def test_a_real_model_takes_channels_first(shared, tmp_path, name):
    folder = shared / "models" / "real" / name
    case = json.loads((folder / "case.json").read_text())
    ((fed, spec),), (output,) = case["inputs"].items(), case["outputs"]
    fed, output = fed.removesuffix(":0"), output.removesuffix(":0")
    result = migrate.convert(
        folder / "model.pb",
        tmp_path / "out",
        inputs={fed: spec["shape"]},
        outputs=[output],
        io_layout="nchw",
        build=False,
    )
    assert "Conv" in op_types(result.onnx_path)
    assert not transposes_between_convolutions(result.onnx_path)
    image = np.random.default_rng(1).uniform(*spec["range"], spec["shape"]).astype(np.float32)
    want = run_tensorflow(folder / "model.pb", output, {fed: image})
    want = want.transpose(0, 3, 1, 2) if want.ndim == 4 else want
    got = run_onnx(result.onnx_path, **{fed: image.transpose(0, 3, 1, 2)})[output]
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4 * np.abs(want).max())


def two_convolutions(tf):
    x = tf.nn.relu(tf.nn.conv2d(tf.placeholder(tf.float32, [None, 6, 8, 3], "x"), weights(3, 3, 3, 5), 1, "SAME"))
    tf.nn.conv2d(x - tf.reduce_mean(x, [1, 2], keepdims=True), weights(3, 3, 5, 4), 1, "SAME", name="y")


@pytest.mark.parametrize(("layout", "transposes"), [("keep", 2), ("uff", 1), ("nchw", 0)])
def test_each_layout_moves_its_ends(tmp_path, layout, transposes):
    path, x = save(tmp_path, two_convolutions), noise(2, 6, 8, 3)
    result = migrate.convert(
        path, tmp_path / "out", inputs={"x": "1x6x8x3..4x6x8x3"}, data=x[:1], io_layout=layout, build=False
    )
    want = run_tensorflow(path, "y", {"x": x})
    got = run_onnx(result.onnx_path, x=x if layout == "keep" else x.transpose(0, 3, 1, 2))["y"]
    assert_close(got, want.transpose(0, 3, 1, 2) if layout == "nchw" else want)
    assert result.inputs[0].max_shape == ([4, 6, 8, 3] if layout == "keep" else [4, 3, 6, 8])
    assert op_types(result.onnx_path).count("Transpose") == transposes


@pytest.mark.parametrize("rank", range(1, 8))
def test_expand_dims_at_every_position(tmp_path, rank):
    """Ranks 2 to 8, with every size equal: an axis in the wrong place would still broadcast."""

    def model(tf):
        x = tf.nn.conv2d(tf.placeholder(tf.float32, [2, 2, 2, 2], "x"), weights(1, 1, 2, 2), 1, "SAME")
        x = tf.reduce_sum(x, list(range(4 - rank))) if rank < 4 else x + weights(*[2] * rank)
        for axis in range(-rank - 1, rank + 1):
            wider = tf.expand_dims(x, axis) * tf.expand_dims(weights(*[2] * rank, seed=1), axis)
            tf.identity(wider + weights(*[2] * (rank + 1), seed=2), f"wide{axis}")
            tf.squeeze(wider, axis, f"narrow{axis}")

    path, feed = save(tmp_path, model), {"x": noise(2, 2, 2, 2)}
    result = migrate.convert(path, tmp_path / "out", build=False)
    assert not result.warnings
    got = run_onnx(result.onnx_path, **feed)
    assert len(got) == 4 * (rank + 1)
    for name in got:
        assert_close(got[name], run_tensorflow(path, name, feed))


SIZES = [(9, 10), (12, 11), (13, 13), (14, 16), (23, 31)]


def assert_matches_at_every_size(tmp_path, model):
    path = save(tmp_path, model)
    result = migrate.convert(path, tmp_path / "out", inputs={"x": "1x9x9x3..2x32x32x3"}, build=False)
    assert not result.warnings
    for size in SIZES:
        feed = {"x": noise(2, *size, 3)}
        assert_close(run_onnx(result.onnx_path, **feed)["y"], run_tensorflow(path, "y", feed))
    assert max(shape_tensor_ranks(result.onnx_path, **feed)) == 1


@pytest.mark.parametrize(("kernel", "stride"), [(2, 2), (3, 2), (4, 2), (5, 3), (3, 4), (1, 2)])
def test_a_transposed_convolution_meets_its_skip(tmp_path, kernel, stride):
    def model(tf):
        x = tf.placeholder(tf.float32, [None, None, None, 3], "x")
        small = tf.nn.conv2d(x, weights(3, 3, 3, 5), stride, "SAME")
        shape = tf.stack([tf.shape(x)[0], tf.shape(x)[1], tf.shape(x)[2], 3])
        tf.add(tf.nn.conv2d_transpose(small, weights(kernel, kernel, 3, 5), shape, stride, "SAME"), x, "y")

    assert_matches_at_every_size(tmp_path, model)


@pytest.mark.parametrize("mode", ["CONSTANT", "REFLECT"])
def test_padding_computed_as_a_table(tmp_path, mode):
    def model(tf):
        x = tf.placeholder(tf.float32, [None, None, None, 3], "x")
        total = -tf.shape(x)[1:3] % 4
        table = tf.pad(tf.transpose(tf.stack([total // 2, total - total // 2])), [[1, 1], [0, 0]])
        tf.nn.conv2d(tf.pad(x, table, mode), weights(4, 4, 3, 5), 4, "VALID", name="y")

    assert_matches_at_every_size(tmp_path, model)


def test_a_pytorch_export_with_computed_padding(shared, tmp_path):
    path = shared / "models" / "threads" / "computed_padding" / "model.onnx"
    result = migrate.convert(path, tmp_path / "out", inputs={"input": "1x3x9x9..2x3x32x32"}, build=False)
    for size in SIZES:
        image = noise(2, 3, *size)
        assert_close(run_onnx(result.onnx_path, input=image)["output"], run_onnx(path, input=image)["output"])
    assert max(shape_tensor_ranks(path, input=image)) == 2
    assert max(shape_tensor_ranks(result.onnx_path, input=image)) == 1
