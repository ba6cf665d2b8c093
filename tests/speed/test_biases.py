"""No written model holds the dense layer whose bias TensorRT-RTX 1.6 loses."""

import numpy as np
import onnx
import onnxruntime
import pytest

import rewrites
from rewrites.core.serialise import to_model
from rewrites.edit import to_editable
from rewrites.precision.half import to_half
from tests.speed.layers import BIASED, dense, drawn, gelu, graph_of, run

SHAPE = (64, 32)


def floors(model):
    return [node.op_type for node in model.graph.node].count("Max")


@pytest.mark.parametrize("name", BIASED)
def test_an_endangered_activation_gets_a_floor_that_changes_nothing(name):
    graph, x = graph_of(BIASED[name], SHAPE), 3 * drawn(*SHAPE)
    for model in (to_model(graph), to_model(to_half(graph))):
        onnx.checker.check_model(model, full_check=True)
        assert floors(model) == 1
    plain = onnxruntime.InferenceSession(to_model(graph, guarded=False).SerializeToString())
    np.testing.assert_allclose(run(graph, x), plain.run(None, {"x": x})[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "network",
    [
        lambda x: dense(dense(x).apply("Relu")),
        lambda x: dense(gelu(dense(x))),
        lambda x: x.apply("Relu") * 2,
        lambda x: dense(x).apply("Tanh") * 8 * drawn(48),
        lambda x: (gelu(y := dense(x)) - y.apply("Exp")) * 2,
    ],
    ids=["Relu between products", "GELU between products", "after none", "another curve", "a difference first"],
)
def test_other_activations_get_none(network):
    assert floors(to_model(graph_of(network, SHAPE))) == 0


@pytest.mark.parametrize("name", ["batch norm", "gated GELU"])
def test_a_written_model_keeps_one_floor_when_it_is_optimised_again(name):
    model = to_model(graph_of(BIASED[name], SHAPE))
    assert floors(rewrites.optimise(model, [{"x": drawn(*SHAPE)}])[0]) == 1


def test_an_edit_sees_no_floor():
    assert "Max" not in [node.op for node in to_editable(graph_of(BIASED["scalar"], SHAPE)).nodes]
