"""A graph that was trained with fake quantisation becomes INT8 from its own ranges."""

import json

import numpy as np
import onnx
import pytest

import migrate
from tests.helpers import graph_def, weights
from tests.pipeline.graphs import noise, op_types, run_onnx

SHAPE = (1, 6, 6, 8)
QUANTISERS = {
    "args": lambda tf, x, low, high: tf.fake_quant_with_min_max_args(x, low, high),
    "vars": lambda tf, x, low, high: tf.fake_quant_with_min_max_vars(x, low, high),
    "per channel": lambda tf, x, low, high: tf.fake_quant_with_min_max_vars_per_channel(
        x, *(np.linspace(end * 0.8, end, 8, dtype="f4") for end in (low, high))
    ),
    "symmetric": lambda tf, x, low, high: tf.quantization.quantize_and_dequantize(x, -high, high, range_given=True),
}


def trained(quantise, first=True, top=0.93):
    def model(tf):
        x = tf.placeholder(tf.float32, SHAPE, "x")
        x = quantise(tf, x, -1.0, 1.0) if first else x
        for layer in range(3):
            w = tf.fake_quant_with_min_max_args(weights(3, 3, 8, 8, seed=layer) / 2, -top, top, narrow_range=True)
            x = quantise(tf, tf.nn.relu6(tf.nn.conv2d(x, w, 1, "SAME")), 0.0, 6.0)
        tf.identity(x, "y")

    return graph_def(model)


def converted(tmp_path, graph, precision="int8", **options):
    return migrate.convert(graph, tmp_path / precision, precision=precision, target="8.5", build=False, **options)


def to_int8_of(result):
    (record,) = (record for record in json.loads(result.to_json())["rewrites"] if record["name"] == "to_int8")
    return record


@pytest.mark.parametrize("kind", QUANTISERS)
def test_the_trained_ranges_become_the_scales(tmp_path, kind):
    exact, result = (converted(tmp_path, trained(QUANTISERS[kind]), precision) for precision in ("fp32", "int8"))
    assert to_int8_of(result)["applied"] == 3
    assert not {"Floor", "Round"} & set(op_types(result.onnx_path))
    model = onnx.load(result.onnx_path).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.initializer}
    pairs = [node.input for node in model.node if node.op_type == "QuantizeLinear" and node.input[0] not in constants]
    assert [constants[scale] * 127 for _, scale, _ in pairs] == pytest.approx([1, 6, 6], rel=0.01)
    got, want = (run_onnx(bundle.onnx_path, x=noise(*SHAPE))["y"] for bundle in (result, exact))
    assert np.abs(got - want).max() < 0.05 * np.abs(want).max()
    assert not json.loads(result.to_json())["accuracy"]


@pytest.mark.parametrize("data", [None, [noise(*SHAPE, seed=seed) for seed in range(3)]], ids=["without", "with"])
def test_a_layer_without_a_trained_range_needs_data(tmp_path, data):
    record = to_int8_of(converted(tmp_path, trained(QUANTISERS["vars"], first=False), data=data))
    assert record["applied"] == (3 if data else 2)
    assert any("no trained range" in reason for reason in record["skipped"]) == (data is None)


def test_values_at_the_edge_of_a_step_do_not_stop_int8(tmp_path):
    """With these ranges, many sums lie exactly between two levels."""
    assert to_int8_of(converted(tmp_path, trained(QUANTISERS["symmetric"], top=1)))["applied"] == 3


def test_a_coarse_rounding_stays(tmp_path):
    result = converted(tmp_path, trained(lambda tf, x, low, high: tf.fake_quant_with_min_max_args(x, low, high, 2)))
    assert to_int8_of(result)["applied"]
    assert "Floor" in op_types(result.onnx_path)


def test_a_range_that_int8_cannot_hold_is_explained(tmp_path):
    with pytest.raises(migrate.ConversionError, match="only 128 of its 256"):
        converted(tmp_path, trained(QUANTISERS["vars"]), rtol=1e-3, atol=1e-3)


def test_auto_tries_the_trained_ranges(tmp_path):
    result = converted(tmp_path, trained(QUANTISERS["vars"]), "auto", rtol=0.1, atol=0.1)
    assert "int8" in [variant["name"] for variant in json.loads(result.to_json())["candidates"]]
