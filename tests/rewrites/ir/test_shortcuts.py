"""What spares time or memory in building and running a graph changes no result."""

import numpy as np
import onnx_graphsurgeon as gs

from migrate.validation.cpu import CpuSession
from rewrites.ir.builder import Builder
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import to_model, with_fed_weights


def test_tensors_and_nodes_have_every_field_of_graphsurgeons():
    y = Builder().input("x", np.float32, [2]) + 1
    pairs = ((y, gs.Variable("y")), (y.node, gs.Node("Add")), (y.node.inputs[1], gs.Constant("c", np.ones(1))))
    for ours, theirs in pairs:
        assert vars(ours).keys() >= vars(theirs).keys()
    assert y.node.x.outputs == y.inputs == [y.node]


def test_a_remembered_shape_follows_the_constants_and_the_attributes():
    x = Builder().input("x", np.float32, [2, 3])
    assert [x.unsqueeze(axis).shape for axis in (0, 2, 0)] == [(1, 2, 3), (2, 3, 1), (1, 2, 3)]
    assert [x.reduce("Max", [1], keep).shape for keep in (True, False)] == [(2, 1), (2,)]
    assert x.cast(np.float16).unsqueeze(0).dtype == np.float16


def test_an_unknown_size_is_not_shared_between_nodes():
    b = Builder()
    first, second = (b.input(name, np.float32, [5]).apply("NonZero") for name in "xy")
    assert first.shape[1] != second.shape[1]


def test_fed_weights_give_the_same_values():
    b, rng = Builder(), np.random.default_rng(0)
    w, x = rng.normal(size=(200, 200)).astype(np.float32), {"x": np.ones((1, 200), np.float32)}
    (y,) = b.loop(2, [b.input("x", np.float32, [1, 200]) @ w.T], lambda _, state: (None, [state[0] @ (w / 9)], []))
    model, weights = with_fed_weights(graph := Graph(b, {"y": y}))
    assert [np.shares_memory(array, w) for array in weights.values()] == [True]
    got, want = CpuSession(model.SerializeToString(), weights), CpuSession(to_model(graph).SerializeToString())
    np.testing.assert_allclose(got.run(x)["y"], want.run(x)["y"], atol=1e-3)
