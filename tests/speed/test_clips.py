"""No written model holds the Clip that TensorRT-RTX 1.6 computes wrongly."""

import numpy as np
import onnx
import onnxruntime
import pytest

import rewrites
from rewrites.core.serialise import save, to_model
from rewrites.edit import to_editable
from rewrites.precision.half import half_nodes, to_half
from tests.speed.layers import CLIPPED, conv, drawn, graph_of, relu6, run
from tests.speed.test_tuning import assert_near

SHAPE = (1, 64, 6, 6)


def ops(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("name", CLIPPED)
def test_an_endangered_clip_is_written_as_relu_and_min(tmp_path, name):
    graph, x = graph_of(CLIPPED[name], SHAPE), 5 * drawn(*SHAPE)
    save(graph, tmp_path / "model.onnx")
    written, plain = onnx.load(tmp_path / "model.onnx"), to_model(graph, guarded=False)
    onnx.checker.check_model(written, full_check=True)
    assert {"Clip", "Max"}.isdisjoint(ops(written))
    assert ops(written).count("Min") == ops(written).count("Relu") > 0
    assert {t.name for t in written.graph.initializer} <= {name for node in written.graph.node for name in node.input}
    want = onnxruntime.InferenceSession(plain.SerializeToString()).run(None, {"x": x})[0]
    np.testing.assert_allclose(run(graph, x), want, atol=1e-3 * np.abs(want).max())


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
    assert "Clip" in ops(to_model(graph_of(network, SHAPE)))


def test_a_max_that_broadcasts_stays():
    graph = graph_of(lambda x: conv(x, 1).maximum(np.zeros((4, 1, 1), np.float32)) * 2, SHAPE)
    assert run(graph, drawn(*SHAPE)).shape == (1, 4, 6, 6)


def test_no_cast_follows_a_clip():
    def network(x):
        for _ in range(3):
            x = conv(x, 8).apply("Clip", x.like(0), x.like(1))
        return x

    graph, x = graph_of(network, (1, 8, 6, 6)), drawn(1, 8, 6, 6)
    half = to_half(graph, [node.y.name for node in half_nodes(graph)[2:4]])
    nodes = to_model(half).graph.node
    casts = [node for node in nodes if node.op_type == "Cast"]
    assert len(casts) == 4
    assert {node.output[0] for node in nodes if node.op_type == "Clip"}.isdisjoint(node.input[0] for node in casts)
    assert_near(run(half, x), run(graph, x), 3e-3)


def test_the_fusions_do_not_bring_it_back():
    model = to_model(graph_of(CLIPPED["residual"], SHAPE))
    assert "Clip" not in ops(rewrites.optimise(model, [{"x": drawn(*SHAPE)}])[0])


def test_an_edit_sees_the_clip():
    assert "Clip" in [node.op for node in to_editable(graph_of(CLIPPED["scaled"], SHAPE)).nodes]
