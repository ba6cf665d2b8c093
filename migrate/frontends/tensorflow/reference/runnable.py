"""The least changes that let TensorFlow run a graph on a CPU. They serve the reference alone, never the export."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from migrate.frontends.tensorflow.cut import constant_node
from migrate.frontends.tensorflow.graph import TfGraph, TfNode
from migrate.frontends.tensorflow.library import tf, v1


class Patch:
    """The nodes that replace one node. The last one takes its name."""

    def __init__(self, node: TfNode) -> None:
        self.node = node
        self.nodes: list[v1.NodeDef] = []

    def add(self, op: str, *inputs: Any, like: bool = False) -> str:
        added = v1.NodeDef(name=f"{self.node.name}/mended_{len(self.nodes)}", op=op, input=list(map(str, inputs)))
        for key in self.node.proto.attr if like else ["T"]:
            added.attr[key].CopyFrom(self.node.proto.attr[key])
        self.nodes.append(added)
        return str(added.name)

    def constant(self, value: Any, dtype: tf.DType = tf.int32) -> str:
        self.nodes.append(constant_node(f"{self.node.name}/mended_{len(self.nodes)}", np.asarray(value), dtype))
        self.nodes[-1].input.append(f"^{self.node.inputs[0].node}")  # Keeps it in the same loop or branch.
        return str(self.nodes[-1].name)


Mend: TypeAlias = Callable[[TfGraph, TfNode, Patch], str | None]


def mend(graph_def: v1.GraphDef, rules: Sequence[Mend]) -> tuple[v1.GraphDef, list[str]]:
    """The mended graph, and what was changed. The graph itself is returned if nothing was."""
    changes: dict[str, None] = {}
    for rule in rules:
        graph, patches = TfGraph.of(graph_def), {}
        for node in graph.nodes.values():
            if (change := rule(graph, node, patch := Patch(node))) is not None:
                patch.nodes[-1].name = node.name
                patches[node.name], changes[change] = patch.nodes, None
        if patches:
            nodes = [new for old in graph_def.node for new in patches.get(old.name, [old])]
            graph_def = v1.GraphDef(node=nodes, library=graph_def.library, versions=graph_def.versions)
    return graph_def, list(changes)


def _constant(graph: TfGraph, node: TfNode, index: int) -> np.ndarray | None:
    source = graph.source_of(node.inputs[index])
    return tf.make_ndarray(source.attrs["value"]) if source.op == "Const" else None


def _empty_range(graph: TfGraph, node: TfNode, patch: Patch) -> str | None:
    if node.op != "Dequantize" or node.attrs["mode"] != "MIN_FIRST":
        return None
    low, high = _constant(graph, node, 1), _constant(graph, node, 2)
    if low is None or high is None or low.size > 1 or (codes := _constant(graph, node, 0)) is None:
        return None
    if high - low > 256 * np.finfo(np.float32).tiny:  # Below that, the step between two codes is flushed to zero.
        return None
    patch.constant(np.full(codes.shape, low), tf.float32)
    return "weights that were quantised over an empty range take its minimum, where TensorFlow gives NaN"


def _retired_batch_norm(graph: TfGraph, node: TfNode, patch: Patch) -> str | None:
    if node.op != "BatchNormWithGlobalNormalization":
        return None
    x, mean, variance, beta, gamma = node.inputs
    scale = patch.add(
        "Rsqrt", patch.add("Add", variance, patch.constant(node.attrs["variance_epsilon"], node.attrs["T"]))
    )
    if node.attrs["scale_after_normalization"]:
        scale = patch.add("Mul", scale, gamma)
    patch.add("Add", patch.add("Mul", patch.add("Sub", x, mean), scale), beta)
    return "the retired BatchNormWithGlobalNormalization is written out"


def _retired_top_k(graph: TfGraph, node: TfNode, patch: Patch) -> str | None:
    if node.op != "TopK":
        return None
    patch.add("TopKV2", node.inputs[0], patch.constant(node.attrs["k"]))
    return "the retired TopK is TopKV2"


CHANNELS_FIRST_DATA = {
    **dict.fromkeys(
        """Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPoolV2 AvgPool MaxPool3D AvgPool3D DepthToSpace
        SpaceToDepth""".split(),
        0,
    ),
    **dict.fromkeys("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput".split(), 2),
}


def _channels_last(graph: TfGraph, node: TfNode, patch: Patch) -> str | None:
    layout = node.attrs.get("data_format", "") if node.op in CHANNELS_FIRST_DATA else ""
    if layout not in ("NCHW", "NCDHW"):
        return None
    order = [0, *range(2, len(layout)), 1]
    inputs: list[Any] = list(node.inputs)
    data = CHANNELS_FIRST_DATA[node.op]
    inputs[data] = patch.add("Transpose", inputs[data], patch.constant(order))
    for index in (0,) if data else (1, 2) if node.op == "MaxPoolV2" else ():  # These have an element for each axis.
        inputs[index] = patch.add("Gather", inputs[index], patch.constant(order))
        del patch.nodes[-1].attr["T"]
        patch.nodes[-1].attr["Tparams"].type = patch.nodes[-1].attr["Tindices"].type = tf.int32.as_datatype_enum
    result = patch.add(node.op, *inputs, like=True)
    attr = patch.nodes[-1].attr
    attr["data_format"].s = "".join(layout[axis] for axis in order).encode()
    for key in {"strides", "ksize", "dilations", "explicit_paddings"}.intersection(attr):
        if node.attrs[key]:
            attr[key].list.i[:] = np.reshape(node.attrs[key], (len(order), -1))[order].ravel().tolist()
    patch.add("Transpose", result, patch.constant(np.argsort(order)))
    return "channels-first ops run channels-last between transposes"


def _plain_conv3d(graph: TfGraph, node: TfNode, patch: Patch) -> str | None:
    """Groups become a block-diagonal kernel, and dilations become zeros between its taps."""
    if node.op != "Conv3D" or (kernel := _constant(graph, node, 1)) is None:
        return None
    rates = node.attrs["dilations"][1:4]
    spread = np.zeros(
        [(k - 1) * r + 1 for k, r in zip(kernel.shape, rates, strict=False)] + list(kernel.shape[3:]), kernel.dtype
    )
    spread[:: rates[0], :: rates[1], :: rates[2]] = kernel

    def integer(op: str, *inputs: Any) -> str:
        name = patch.add(op, *inputs)
        patch.nodes[-1].attr["T"].type = tf.int32.as_datatype_enum
        return name

    def untyped(op: str, *inputs: Any) -> str:
        name = patch.add(op, *inputs)
        del patch.nodes[-1].attr["T"]
        return name

    # The number of groups follows from the input's channels, which are known only when the graph runs.
    channels = integer("Slice", patch.add("Shape", node.inputs[0]), patch.constant([4]), patch.constant([1]))
    patch.nodes[-1].attr["Index"].type = tf.int32.as_datatype_enum
    channels = integer("Squeeze", channels)
    each, filters = kernel.shape[3:]
    groups = integer("FloorDiv", channels, patch.constant(each))
    rows = untyped("Range", patch.constant(0), channels, patch.constant(1))
    row_group = integer("ExpandDims", integer("FloorDiv", rows, patch.constant(each)), patch.constant(1))
    column_group = integer(
        "FloorDiv", integer("Mul", patch.constant(np.arange(filters)), groups), patch.constant(filters)
    )
    repeats = integer("Add", patch.constant([1, 1, 1, 0, 1]), integer("Mul", patch.constant([0, 0, 0, 1, 0]), groups))
    tiled = patch.add("Tile", patch.constant(spread, node.attrs["T"]), repeats)
    dense = patch.add("SelectV2", integer("Equal", row_group, column_group), tiled, patch.constant(0, node.attrs["T"]))
    patch.add("Conv3D", node.inputs[0], dense, like=True)
    patch.nodes[-1].attr["dilations"].list.i[:] = [1] * 5
    return "3-D convolutions have their groups and dilations written into the kernel"


ALWAYS: tuple[Mend, ...] = (_empty_range, _retired_batch_norm, _retired_top_k)
ON_FAILURE: tuple[Mend, ...] = (_channels_last, _plain_conv3d)
