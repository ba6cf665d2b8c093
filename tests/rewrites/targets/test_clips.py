"""No guarded graph holds the Clip that TensorRT-RTX 1.6 computes wrongly."""

import numpy as np
import onnx
import pytest

import rewrites
from rewrites.ir.serialise import save, to_model
from rewrites.precision.half import half_nodes, to_half
from rewrites.targets.rtx import workarounds
from tests.rewrites.layers import CLIPPED, assert_near, conv, drawn, graph_of, relu6, run

SHAPE = (1, 64, 6, 6)


def ops(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("name", CLIPPED)
def test_an_affected_clip_is_written_as_relu_and_min(tmp_path, name):
    graph, x = graph_of(CLIPPED[name], SHAPE), 5 * drawn(*SHAPE)
    save(guarded := workarounds(graph)[0], tmp_path / "model.onnx")
    written = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(written, full_check=True)
    assert {"Clip", "Max"}.isdisjoint(ops(written))
    assert ops(written).count("Min") == ops(written).count("Relu") > 0
    assert {t.name for t in written.graph.initializer} <= {name for node in written.graph.node for name in node.input}
    want = run(graph, x)
    np.testing.assert_allclose(run(guarded, x), want, atol=1e-3 * np.abs(want).max())


@pytest.mark.parametrize(
    "network",
    [
        lambda x: conv(relu6(conv(x, 8)), 8),
        lambda x: relu6(x) * 2,
        lambda x: conv(x, 8).apply("Clip", x.like(-2), x.like(3)) * 2,
    ],
    ids=["between convolutions", "after none", "not from zero"],
)
def test_other_clips_stay(network):
    assert "Clip" in workarounds(graph_of(network, SHAPE))[0].op_counts()


def test_a_max_that_broadcasts_stays():
    graph = graph_of(lambda x: conv(x, 1).maximum(np.zeros((4, 1, 1), np.float32)) * 2, SHAPE)
    assert run(workarounds(graph)[0], drawn(*SHAPE)).shape == (1, 4, 6, 6)


def test_no_cast_follows_a_clip():
    def network(x):
        for _ in range(3):
            x = conv(x, 8).apply("Clip", x.like(0), x.like(1))
        return x

    graph, x = graph_of(network, (1, 8, 6, 6)), drawn(1, 8, 6, 6)
    half = to_half(graph, [node.y.name for node in half_nodes(graph)[2:4]])
    nodes = to_model(workarounds(half)[0]).graph.node
    casts = [node for node in nodes if node.op_type == "Cast"]
    assert len(casts) == 4
    assert {node.output[0] for node in nodes if node.op_type == "Clip"}.isdisjoint(node.input[0] for node in casts)
    assert_near(run(half, x), run(graph, x), 3e-3)


def test_optimise_keeps_the_clip():
    model = to_model(graph_of(CLIPPED["residual"], SHAPE))
    assert "Clip" in ops(rewrites.optimise(model, [{"x": drawn(*SHAPE)}])[0])
