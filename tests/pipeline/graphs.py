"""Look into a finished bundle's model.onnx, without the project's own graph classes."""

import numpy as np
import onnx

from migrate.validation.cpu import CpuSession

SIZE_OPERANDS = {"Pad": [1], "Reshape": [1], "Slice": [1, 2], "Expand": [1], "Resize": [3], "ConstantOfShape": [0]}


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def run_onnx(path, **feed):
    return CpuSession(path).run(feed)


def run_tensorflow(path, output, feed):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        tf.import_graph_def(tf.GraphDef.FromString(path.read_bytes()), name="")
        return session.run(f"{output}:0", {f"{name}:0": value for name, value in feed.items()})


def shape_tensor_ranks(path, **feed):
    """The rank of every computed tensor that a size depends on, as ONNX Runtime finds it."""
    model = onnx.load(path)
    makers = {name: node for node in model.graph.node for name in node.output if node.op_type != "Constant"}
    pending = [
        name for n in model.graph.node for i, name in enumerate(n.input) if i in SIZE_OPERANDS.get(n.op_type, ())
    ]
    found = set()
    while pending:
        if (name := pending.pop()) in makers and name not in found:
            found.add(name)
            pending += makers[name].input if makers[name].op_type != "Shape" else []
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, found))
    values = CpuSession(model.SerializeToString()).run(feed)
    return [values[name].ndim for name in found]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def assert_close(got, want):
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5 * np.abs(want).max())


def spoiled(x, seed=0):
    """Copies of x with a few elements that are NaN, infinite or zeros of either sign. The last has each of them."""
    rng = np.random.default_rng([seed, *x.shape])
    for elements in ([np.nan], [np.inf], [-np.inf], [np.inf] * 4, [0.0, -0.0] * 3, [np.nan, np.inf, -np.inf, -0.0]):
        copy = x.copy()
        copy.put(rng.integers(x.size, size=len(elements)), elements)
        yield copy


def assert_same(got, want, share, where=""):
    """NaN and infinity are in the same places, and the rest is within a share of the largest finite value."""
    assert got.shape == want.shape, where
    largest = np.abs(want[np.isfinite(want)]).max(initial=1)
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=share * largest, err_msg=where)
