"""No guarded graph holds the dense layer whose bias TensorRT-RTX 1.6 loses."""

import numpy as np
import onnx
import pytest

import rewrites
from rewrites.ir.serialise import to_model
from rewrites.precision.half import to_half
from rewrites.targets.rtx import workarounds
from tests.rewrites.layers import BIASED, dense, drawn, gelu, graph_of, run

SHAPE = (64, 32)


def floors(graph):
    return workarounds(graph)[0].op_counts().get("Max", 0)


@pytest.mark.parametrize("name", BIASED)
def test_an_affected_activation_gets_a_floor_that_changes_nothing(name):
    graph, x = graph_of(BIASED[name], SHAPE), 3 * drawn(*SHAPE)
    for variant in (graph, to_half(graph)):
        onnx.checker.check_model(to_model(workarounds(variant)[0]), full_check=True)
        assert floors(variant) == 1
    np.testing.assert_allclose(run(workarounds(graph)[0], x), run(graph, x), rtol=1e-5, atol=1e-5)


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
    assert floors(graph_of(network, SHAPE)) == 0


@pytest.mark.parametrize("name", ["batch norm", "gated GELU"])
def test_a_guarded_graph_gets_no_second_floor(name):
    assert floors(workarounds(graph_of(BIASED[name], SHAPE))[0]) == 1


def test_optimise_adds_no_floor():
    model = rewrites.optimise(to_model(graph_of(BIASED["scalar"], SHAPE)), [{"x": drawn(*SHAPE)}])[0]
    assert "Max" not in [node.op_type for node in model.graph.node]
