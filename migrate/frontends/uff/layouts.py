"""Deduce from a node's neighbours what a UFF file lacks: input shapes, channel order and kept axes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

from migrate.frontends.uff.graph import REGISTERED_ORDER, UffGraph, UffNode

ELEMENTWISE = frozenset(
    "Identity Binary Unary Activation LeakyRelu _Add _AddV2 _Sub _Mul _RealDiv _Maximum _Minimum _Cast _Relu _Relu6 "
    "_LeakyRelu _Sigmoid _Tanh _BiasAdd _LReLU_TRT _Clip_TRT _CustomClipPlugin".split()
)
CONVOLUTIONS = ("Conv", "_Conv2D", "_DepthwiseConv2dNative")
SPATIAL = frozenset(
    [*CONVOLUTIONS, *"ConvTranspose Pool BatchNorm _Conv2DBackpropInput _MaxPool _AvgPool".split()]
    + [f"_FusedBatchNorm{version}" for version in ("", "V2", "V3")]
)
NORMALISERS = frozenset(["_Normalize_TRT", "_InstanceNormalization_TRT"])
KEEPS_AXES = ELEMENTWISE | SPATIAL | NORMALISERS | {"Pad", "LRN", "_Pad", "_MirrorPad", "_LRN", "_ResizeNearest_TRT"}


def _around(graph: UffGraph, start: UffNode, forward: bool, through: frozenset[str]) -> Iterator[UffNode]:
    """Yield the neighbours, nearest first, and look past the ops in `through`."""
    seen, queue = {start.name}, deque([start])
    while queue:
        node = queue.popleft()
        sources = [graph.nodes[edge.node] for edge in node.inputs if edge.node in graph.nodes]
        for other in graph.consumers[node.name] if forward else sources:
            if other.name not in seen:
                seen.add(other.name)
                yield other
                queue.extend([other] * (other.op in through))


def is_channels_last(node: UffNode) -> bool:
    if node.op.startswith("_"):
        return bool(node.fields.get("data_format", "NHWC") == "NHWC")
    return node.order(0, ("N+C", "NC+")) == "N+C"


def channels_last(graph: UffGraph, node: UffNode) -> bool | None:
    """Return whether the images at a node are NHWC, going by the nearest layer that says."""
    for forward in (False, True):
        for other in _around(graph, node, forward, KEEPS_AXES | {"Concat"}):
            if other.op in SPATIAL:
                return is_channels_last(other)
    return None


def _weight_shape(graph: UffGraph, layer: UffNode) -> list[int]:
    if len(layer.inputs) < 2 or layer.inputs[1].node not in graph.nodes:
        return []
    weights = graph.nodes[layer.inputs[1].node]
    sources = [weights, *(_around(graph, weights, False, frozenset(["Identity"])) if weights.op == "Identity" else ())]
    return next((source.integers("shape", []) for source in sources if source.op == "Const"), [])


def _channels(graph: UffGraph, node: UffNode) -> int | None:
    """Return how many channels the first convolution after a node takes."""
    layers = (other for other in _around(graph, node, True, KEEPS_AXES) if other.op in CONVOLUTIONS)
    return next((shape[2] for layer in layers if len(shape := _weight_shape(graph, layer)) == 4), None)


def is_planar(graph: UffGraph, node: UffNode, shape: Sequence[int]) -> bool:
    """Return whether an input of this shape is NCHW in front of NHWC layers, as the old parser allowed."""
    if len(shape) != 4 or (is_last := channels_last(graph, node)) is False:
        return False
    if (order := node.fields.get(REGISTERED_ORDER)) in ("NHWC", "NC") or (is_last and order == "NCHW"):
        return bool(order == "NCHW")
    if is_last and (channels := _channels(graph, node)) is not None:
        return shape[1] == channels != shape[3]
    stored = node.integers("shape", [])[1:] if node.op == "Input" else []
    return [*shape[2:], shape[1]] == stored and (order == "NCHW" or stored != list(shape[1:]))


def likely_shape(graph: UffGraph, node: UffNode) -> list[int] | None:
    """Deduce an input's shape. The stored one is often empty or lacks the batch: the old parser never read it."""
    stored = [max(size, -1) or -1 for size in node.integers("shape", [])] if node.op == "Input" else []
    if (channels := _channels(graph, node)) is not None and len(stored) != 4:
        if len(stored) == 3 and channels in (stored[0], stored[2]):
            return [-1, *stored]
        return [-1, -1, -1, channels] if channels_last(graph, node) else [-1, channels, -1, -1]
    for layer in () if stored else _around(graph, node, True, ELEMENTWISE):
        if layer.op == "FullyConnected" and len(shape := _weight_shape(graph, layer)) == 2:
            return [-1, shape[layer.order(1, ("CK", "KC")) == "KC"]]
    return stored or None


def feeds_dense_layer(graph: UffGraph, node: UffNode) -> bool:
    return any(other.op == "FullyConnected" for other in _around(graph, node, True, ELEMENTWISE | {"Concat"}))


def kept_axes(graph: UffGraph, reduce: UffNode) -> bool:
    """Return whether the readers of a Reduce need the reduced axes. Old files have no `keepdims`."""
    if any(other.op in SPATIAL | {"Squeeze"} for other in _around(graph, reduce, True, ELEMENTWISE)):
        return True
    readers = (other for other in _around(graph, reduce, True, ELEMENTWISE) if other.op == "Binary")
    return any(edge in reduce.inputs for reader in readers for edge in reader.inputs)  # As in x - mean(x).
