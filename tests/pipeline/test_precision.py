"""fp16, INT8 and auto keep the boundary's types and stay within their tolerance."""

import json

import numpy as np
import onnx
import pytest
from scipy.stats import binomtest

import migrate
from migrate.runtime import caches
from migrate.validation.cpu import CpuSession
from rewrites.ir.serialise import save, to_model
from tests.helpers import graph_def, weights
from tests.pipeline.graphs import noise, run_onnx
from tests.rewrites.layers import drawn, graph_of


def perceptron(tf, width=64):
    x = tf.placeholder(tf.float32, [16, width], "x")
    for layer in range(3):
        x = tf.nn.relu(tf.matmul(x, weights(width, width, seed=layer) * 3 / width**0.5))
    tf.matmul(x, weights(width, 10) / 4, name="y")


def overflowing(tf):
    x = tf.matmul(tf.placeholder(tf.float32, [16, 64], "x"), weights(64, 64)) * 300
    tf.matmul(x / tf.sqrt(tf.reduce_sum(x * x, 1, True)), weights(64, 10), name="y")


def report_of(result):
    return json.loads(result.to_json())


def tensor_types(path):
    return {
        value.type.tensor_type.elem_type
        for value in onnx.shape_inference.infer_shapes(onnx.load(path)).graph.value_info
    }


@pytest.mark.parametrize("model", [perceptron, overflowing])
def test_fp16_keeps_the_types_at_the_boundary(tmp_path, model):
    result = migrate.convert(graph_def(model), tmp_path / "out", precision="fp16")
    assert [spec.dtype for spec in (*result.inputs, *result.outputs)] == ["float32", "float32"]
    assert onnx.TensorProto.FLOAT16 in tensor_types(result.onnx_path)
    assert 1e-5 < result.comparisons[0].relative_error < 1e-2
    (record,) = (record for record in report_of(result)["rewrites"] if record["name"] == "to_half")
    assert ("has values too large for fp16" in record["skipped"]) == (model is overflowing)


def test_int8_is_calibrated_and_reports_its_accuracy(tmp_path):
    data = [noise(16, 64, seed=seed) for seed in range(8)]
    result = migrate.convert(graph_def(perceptron), tmp_path / "out", precision="int8", data=data)
    report = report_of(result)
    assert report["ops"]["final"]["QuantizeLinear"] >= 2
    accuracy = report["accuracy"]["y"]
    assert (accuracy["held_out"], accuracy["samples"]) == (True, 2)
    assert 0.995 < accuracy["cosine"] < 1 - 1e-6
    assert accuracy["top1_agreement"] > 0.8
    assert accuracy["top1_low"] < 0.35  # The 16 rows of a sample count as one.
    assert result.engine_path.stat().st_size


def test_int8_is_measured_on_all_the_data_that_it_has_not_seen(tmp_path):
    def model(tf):
        x = tf.nn.conv2d(tf.placeholder(tf.float32, [1, 4, 5, 3], "x"), weights(1, 1, 3, 8), 1, "SAME")
        tf.nn.conv2d(x, weights(4, 5, 8, 30), 1, "VALID", name="y")

    data, graph = [noise(1, 4, 5, 3, seed=seed) for seed in range(400)], graph_def(model)
    exact, result = (
        migrate.convert(graph, tmp_path / precision, precision=precision, data=data, io_layout="uff", build=False)
        for precision in ("fp32", "int8")
    )
    calibration = {index * 400 // 32 for index in range(32) if index % 4 != 3}
    unseen = [{"x": x.transpose(0, 3, 1, 2)} for index, x in enumerate(data) if index not in calibration]
    a, b = (CpuSession(bundle.onnx_path) for bundle in (exact, result))
    agreeing = sum(a.run(feed)["y"].argmax() == b.run(feed)["y"].argmax() for feed in unseen)
    figures, interval = report_of(result)["accuracy"]["y"], binomtest(agreeing, 376).proportion_ci(method="wilson")
    assert agreeing < 376
    assert (figures["held_out"], figures["samples"]) == (True, 376)
    assert [figures[f"top1_{key}"] for key in ("agreement", "low", "high")] == pytest.approx(
        [agreeing / 376, *interval]
    )
    assert any("95% interval" in note and "376 held-out" in note for note in result.notes)


@pytest.mark.parametrize(("wanted", "unseen"), [(100, 100), (200, 0)])
def test_int8_is_calibrated_on_as_many_samples_as_asked(tmp_path, wanted, unseen):
    def model(tf):
        tf.matmul(tf.placeholder(tf.float32, [1, 64], "x"), weights(64, 64), name="y")

    stack = noise(200, 64)
    stack[199] *= 3  # Only the larger calibration sees it.
    options = {"precision": "int8", "calibration_samples": wanted, "build": False}
    result = migrate.convert(graph_def(model), tmp_path / "out", data=stack, **options)
    figures, graph = report_of(result)["accuracy"]["y"], onnx.load(result.onnx_path).graph
    assert figures["samples"] * figures["held_out"] == unseen
    name = next(node.input[1] for node in graph.node if node.op_type == "QuantizeLinear" and node.input[0] == "x")
    (scale,) = (onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name == name)
    assert (127 * scale > 2) == (wanted == 200)


def test_int8_needs_data(tmp_path):
    with pytest.raises(migrate.InputError, match="--data"):
        migrate.convert(graph_def(perceptron), tmp_path / "out", precision="int8")


def test_the_variants_of_auto_share_their_weights(tmp_path):
    result = migrate.convert(graph_def(lambda tf: perceptron(tf, 512)), tmp_path / "out", precision="auto", build=False)
    candidates = [candidate for candidate in report_of(result)["candidates"] if not candidate["reserve"]]
    assert [(c["name"], c["chosen"]) for c in candidates[:2]] == [("fp32", True), ("fp16", False)]
    stored = sum(path.stat().st_size for path in result.path.iterdir() if path.suffix in (".onnx", ".weights"))
    assert stored < 1.1 * 4 * 3 * 512 * 512
    x = noise(16, 512)
    exact, half = (run_onnx(result.path / candidate["file"], x=x)["y"] for candidate in candidates[:2])
    assert np.abs(exact - half).max() < 1e-2 * np.abs(exact).max()
    assert onnx.TensorProto.FLOAT16 in tensor_types(result.path / candidates[1]["file"])
    assert any(
        "variant fp32, since nothing can be timed" in note or "Measured" in note
        for note in migrate.build(result.path).notes
    )


def test_large_weights_go_into_a_file_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr("migrate.pipeline.writing.LARGEST_INLINE", 1000)
    monkeypatch.setattr("migrate.pipeline.checking.MOST_IN_MEMORY", 1000)
    result = migrate.convert(graph_def(lambda tf: perceptron(tf, 256)), tmp_path / "out")
    assert result.onnx_path.stat().st_size < (result.path / "model.weights").stat().st_size / 10
    moved = result.path.rename(tmp_path / "moved")
    assert migrate.build(moved).engine_path.stat().st_size > 3 * 4 * 256 * 256


def test_sources_that_are_too_large_for_one_message(tmp_path, monkeypatch):
    from migrate.frontends.tensorflow.library import tf

    for module in ("tensorflow.readers.function", "onnx_reference"):
        monkeypatch.setattr(f"migrate.frontends.{module}.LARGEST_INLINE", 1000)
    w, x = tf.Variable(weights(300, 300) / 9), noise(2, 300)
    function = tf.function(lambda x: tf.tanh(x @ w), input_signature=[tf.TensorSpec(x.shape, name="x")])
    first = migrate.convert(function, tmp_path / "first", build=False)
    second = migrate.convert(first.onnx_path, tmp_path / "second", build=False)
    np.testing.assert_allclose(run_onnx(second.onnx_path, x=x)["output_0"], function(x), atol=1e-5)


def test_a_damaged_cache_is_done_without(tmp_path, monkeypatch):
    monkeypatch.setenv(caches.VARIABLE, str(tmp_path))
    caches.save("key", b"kernels")
    assert (caches.load("key"), caches.load("other")) == (b"kernels", b"")
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert caches.load("key") == b""


@pytest.mark.parametrize("columns", [1, 32, 5000])
def test_a_saved_model_is_the_one_that_protobuf_would_write(tmp_path, columns):
    graph = graph_of(lambda x: (x @ drawn(columns, 128).T + 2).reshape([-1]), ("n", 128))
    save(graph, tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx") == to_model(graph)


def test_a_weakly_typed_target_gets_each_variant_with_constant_weights(tmp_path):
    def model(tf):
        x = tf.nn.conv2d(tf.placeholder(tf.float32, [1, 6, 6, 128], "x"), weights(3, 3, 128, 128) / 16, 1, "SAME")
        tf.nn.conv2d(tf.nn.relu(x), weights(3, 3, 128, 8), 1, "SAME", name="y")

    options = {"target": "8.5", "build": False, "rtol": 4e-3, "atol": 4e-3, "data": noise(1, 6, 6, 128)}
    result = migrate.convert(graph_def(model), tmp_path / "out", precision="auto", **options)
    variants = {variant["name"]: variant for variant in report_of(result)["candidates"]}
    assert [variants[name]["reserve"] for name in ("fp32", "fp16", "fp16-careful")] == [False, False, True]
    for variant in variants.values():
        graph = onnx.load(result.path / variant["file"]).graph
        stored = {tensor.name for tensor in graph.initializer}
        factors = [node.input[:2] for node in graph.node if node.op_type in ("Conv", "MatMul")]
        assert [len(stored.intersection(pair)) for pair in factors] == [1, 1]  # Two layers, so no sum is split.
