"""The least changes that let TensorFlow run a graph on a CPU. They serve the reference alone, never the export."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from migrate.frontends.tensorflow.graph import TfGraph, TfNode
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.nodes import make_node, replaced
from migrate.frontends.tensorflow.reference import cudnn

Mended: TypeAlias = tuple[str, Callable[..., tf.Tensor]] | None
"""What a rule changes, and the function that computes the node's result from its inputs."""
Rule: TypeAlias = Callable[[TfGraph, TfNode], Mended]
WIDE_STRIDES = "3-D windows with SAME padding start where it is documented, and not where the CPU kernel starts them"
CHANNELS_FIRST_DATA = {
    **dict.fromkeys("Conv2D Conv3D DepthwiseConv2dNative DepthToSpace SpaceToDepth".split(), 0),
    **dict.fromkeys("MaxPool MaxPoolV2 AvgPool MaxPool3D AvgPool3D".split(), 0),
    **dict.fromkeys("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput".split(), 2),
}


def mend(graph_def: v1.GraphDef, rules: Sequence[Rule]) -> tuple[v1.GraphDef, list[str]]:
    """Apply the rules in turn, and return the graph with what they changed."""
    changes: dict[str, None] = {}
    if cudnn.is_in(graph_def):
        graph_def, changes[cudnn.CHANGE] = cudnn.written_out(graph_def), None
    for rule in rules:
        graph, patches = TfGraph.of(graph_def), {}
        for node in graph.nodes.values():
            if (found := rule(graph, node)) is not None:
                changes[found[0]], patches[node.name] = None, _traced(graph, node, found[1], f"patch{rule.__name__}")
        graph_def = replaced(graph_def, patches)
    return graph_def, list(changes)


def _traced(graph: TfGraph, node: TfNode, function: Callable[..., tf.Tensor], scope: str) -> list[v1.NodeDef]:
    """Trace a function into nodes that take this node's inputs. The last of them takes its name."""
    with tf.Graph().as_default() as patch, tf.name_scope(scope):
        arguments = [v1.placeholder(graph.dtype(ref)) for ref in node.inputs]
        result = function(*arguments)
    given = {x.op.name: ref.short for x, ref in zip(arguments, node.inputs, strict=True)}
    nodes = [made for made in patch.as_graph_def().node if made.name not in given]
    for made in nodes:  # A control edge keeps a constant in the node's loop or branch.
        made.input[:] = [given.get(text, f"{node.name}/{text}") for text in made.input] or [f"^{node.inputs[0].node}"]
        made.name = node.name if made.name == result.op.name else f"{node.name}/{made.name}"
    return nodes


def _like(node: TfNode, *inputs: tf.Tensor, **changed: str | Sequence[int]) -> tf.Tensor:
    """Add the node's op with other inputs, and with some attributes changed."""
    attrs = dict(make_node("", node.op, **changed).attr)
    return inputs[0].graph.create_op(node.op, list(inputs), attrs={**node.proto.attr, **attrs}).outputs[0]


def _empty_range(graph: TfGraph, node: TfNode) -> Mended:
    if node.op != "Dequantize" or node.attrs["mode"] != "MIN_FIRST":
        return None
    low, high = (graph.source_of(ref).constant() for ref in node.inputs[1:])
    # Below this width, the step between two codes is flushed to zero.
    if low is None or high is None or low.size > 1 or high - low > 256 * np.finfo(np.float32).tiny:
        return None
    if (codes := graph.source_of(node.inputs[0]).constant()) is None:
        return None
    change = "weights that were quantised over an empty range take its minimum, where TensorFlow gives NaN"
    return change, lambda *_: tf.constant(np.full(codes.shape, low), tf.float32)


def _retired(graph: TfGraph, node: TfNode) -> Mended:
    def batch_norm(x: Any, mean: Any, variance: Any, beta: Any, gamma: Any) -> tf.Tensor:
        scale = tf.math.rsqrt(variance + node.attrs["variance_epsilon"])
        return (x - mean) * (scale * gamma if node.attrs["scale_after_normalization"] else scale) + beta

    if node.op == "TopK":
        return "the retired TopK is TopKV2", lambda x: tf.math.top_k(x, node.attrs["k"]).values
    return (
        (f"the retired {node.op} is written out", batch_norm) if node.op == "BatchNormWithGlobalNormalization" else None
    )


def _wide_strides(graph: TfGraph, node: TfNode) -> Mended:
    """Cut off what lies past the last 3-D window. The CPU kernels would centre the windows, and skip the start."""
    if node.op not in ("Conv3D", "Conv", "AvgPool3D", "MaxPool3D") or node.attrs["padding"] != "SAME":
        return None
    first = 2 if node.attrs["data_format"] in ("NCDHW", "CHANNELS_FIRST") else 1
    keys = ("strides", "dilations", "ksize")
    strides, rates, window = (np.array(node.attrs.get(key) or [1] * 5, "i4")[first : first + 3] for key in keys)
    kernel = graph.source_of(node.inputs[1]).constant() if node.inputs[1:] else None
    if len(node.attrs["strides"]) != 5 or (strides - (window if kernel is None else kernel.shape[:3]) < 2).all():
        return None

    def cropped(x: tf.Tensor, *w: tf.Tensor) -> tf.Tensor:
        start, extents = tf.rank(x) - 5 + first, (tf.shape(w[0])[:3] - 1) * rates + 1 if w else window
        spare = tf.maximum((tf.shape(x)[start : start + 3] - 1) % strides + 1 - extents, 0)
        return _like(node, tf.slice(x, 0 * tf.shape(x), tf.shape(x) - tf.pad(spare, [[start, 2 - first]])), *w)

    return WIDE_STRIDES, cropped


def _channels_last(graph: TfGraph, node: TfNode) -> Mended:
    layout = node.attrs.get("data_format", "") if node.op in CHANNELS_FIRST_DATA else ""
    if layout not in ("NCHW", "NCDHW"):
        return None
    order, data = [0, *range(2, len(layout)), 1], CHANNELS_FIRST_DATA[node.op]
    keys = filter(node.attrs.get, ("strides", "ksize", "dilations", "explicit_paddings"))
    attrs = {key: np.reshape(node.attrs[key], (len(order), -1))[order].ravel().tolist() for key in keys}

    def transposed(*given: tf.Tensor) -> tf.Tensor:
        per_axis = (0,) if data else (1, 2) if node.op == "MaxPoolV2" else ()
        inputs = [tf.gather(x, order) if index in per_axis else x for index, x in enumerate(given)]
        inputs[data] = tf.transpose(inputs[data], order)
        result = _like(node, *inputs, data_format="".join(layout[axis] for axis in order), **attrs)
        return tf.transpose(result, np.argsort(order))

    return "channels-first ops run channels-last between transposes", transposed


def _plain_conv3d(graph: TfGraph, node: TfNode) -> Mended:
    """Turn groups into a block-diagonal kernel, and dilations into zeros between its elements."""
    if node.op != "Conv3D" or (kernel := graph.source_of(node.inputs[1]).constant()) is None:
        return None
    rates, (*sizes, each, filters) = node.attrs["dilations"][1:4], kernel.shape
    spread = np.zeros([*((np.array(sizes) - 1) * rates + 1), each, filters], kernel.dtype)
    spread[:: rates[0], :: rates[1], :: rates[2]] = kernel

    def dense(x: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        groups = tf.shape(x)[4] // each  # The input's channels are known only when the graph runs.
        is_own = tf.equal(tf.range(groups * each)[:, None] // each, tf.range(filters) * groups // filters)
        return _like(node, x, tf.where(is_own, tf.tile(spread, [1, 1, 1, groups, 1]), 0), dilations=[1] * 5)

    return "3-D convolutions have their groups and dilations written into the kernel", dense


ALWAYS: tuple[Rule, ...] = (_empty_range, _retired, _wide_strides)
ON_FAILURE: tuple[Rule, ...] = (_channels_last, _plain_conv3d)
