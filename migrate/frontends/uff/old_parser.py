"""Find the nodes at which NVIDIA's UFF parser computed something other than TensorFlow, so that results will change.

The parser held images as CHW and transposed them back only for some operations. It never dropped an axis, and gave
each tensor at least three besides the batch. tests/frontends/uff/drawn.py has a graph for each rule here.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from migrate.frontends.uff import layouts
from migrate.frontends.uff.graph import UffNode
from migrate.frontends.uff.subgraph import Subgraph
from rewrites.ir.values import Value

ORDERS = PLANAR, LOST, OTHER, FED_PLANAR, FED = "planar", "lost", "other", "fed planar", "fed"
"""PLANAR is an NHWC image held as CHW, and LOST a reduced or reshaped tensor. The last two have passed no layer."""
KEEP_SHAPE = layouts.ELEMENTWISE | {"Flatten", "Softmax", "Squeeze"}
KEEP_ORDER = layouts.ELEMENTWISE | layouts.NORMALISERS | {"Concat", "Pad", "StridedSlice"}
OPEN_SIZE = 1009
"""It stands for a size that is not fixed."""


class Held(NamedTuple):
    """How the parser held a tensor. The shapes are in TensorFlow's order, without the batch."""

    order: str
    shape: list[int]
    true_shape: list[int]


def warnings(model: Subgraph, find: Callable[[str], Value | None]) -> list[str]:
    """Return one warning for each kind of difference. `find` gives a node's exported value."""
    held: dict[str, Held] = {}
    nodes = defaultdict(list)
    for node in model.order:
        if (value := find(node.name)) is None or value.const is not None or not value.from_data:
            continue
        shape = [size if isinstance(size, int) else OPEN_SIZE for size in value.shape[1:]]
        data = [] if node.name in model.cuts else [held[edge.node] for edge in node.inputs if edge.node in held]
        if spec := next((spec for spec in model.inputs if spec.name == node.name), None):
            is_planar = layouts.is_planar(model.graph, node, spec.range.open_shape)
            held[node.name] = Held(FED_PLANAR if is_planar else FED, shape, shape)
        elif data:
            held[node.name] = _held(node, data, shape)
            constants = [x.const for edge in node.inputs if (x := find(edge.node)) is not None and x.const is not None]
            for difference in () if node.per_box else _differences(model, node, data, shape, constants):
                nodes[difference].append(node.name)
    return [
        f"Results will differ from the old engine's: at {names[0]!r}"
        + (f" and {len(names) - 1} more node(s)" if len(names) > 1 else "")
        + f", TensorRT's UFF parser {difference}. The new engine computes what TensorFlow did. "
        "With TensorRT 8, `trt-migrate validate BUNDLE --against FILE.uff` measures the change."
        for difference, names in nodes.items()
    ]


def _held(node: UffNode, data: Sequence[Held], shape: list[int]) -> Held:
    x, old = data[0], shape
    if node.op in KEEP_SHAPE and (node.op != "Binary" or x.true_shape == shape):
        old = x.shape
    elif node.op == "Reduce" and len(x.shape) == len(x.true_shape):
        axes = [axis % (len(x.shape) + 1) for axis in node.integers("axes", [])]
        old = [1 if axis in axes else size for axis, size in enumerate(x.shape, 1)]
    if node.op in layouts.SPATIAL:
        return Held(PLANAR if layouts.is_channels_last(node) else OTHER, old, shape)
    if node.op in KEEP_ORDER:
        return Held(min((part.order for part in data), key=ORDERS.index), old, shape)
    return Held(LOST if node.op in ("Reduce", "Reshape") else OTHER, old, shape)


def _differences(
    model: Subgraph, node: UffNode, data: Sequence[Held], shape: list[int], constants: Sequence[np.ndarray]
) -> Iterator[str]:
    x, op = data[0], node.op
    has_order = len(x.shape) == 3 and x.shape[2] > 1 and x.shape[0] * x.shape[1] > 1  # Else CHW and HWC are the same.
    if op == "Softmax" and shape:
        axis = 0 if node.order(0, ("N+C", "NC+", "NC")) == "NC+" else len(shape) - 1
        if _groups(x.shape, max(len(x.shape) - 3, 0)) != _groups(shape, axis):
            yield "took the softmax over another axis"
    if op in ("ArgMax", "ArgMin") and x.shape[: len(x.true_shape)] != x.true_shape:
        yield "counted the axis in a tensor that still had its dropped or flattened axes"
    if op == "_NMS_TRT" and len(data) >= 3 and "isBatchAgnostic" not in node.fields:
        yield "may have given all images of a batch the first one's priors, as NMS_TRT does in TensorRT 8.5"
    if op == "LRN":
        yield "normalised along the height, with another window"
    if op == "Gather":
        yield "gathered along the second axis"
    if op == "Concat" and node.integer("axis", 0) < 0 and len(shape) == 3:
        yield "read the negative axis as the one before it"
    if op == "StridedSlice" and x.order == PLANAR and shape != x.true_shape:
        yield "applied NHWC bounds to a CHW tensor"
    elif op == "StridedSlice" and any((bound < 0).any() for bound in constants):
        yield "did not count negative bounds from the end"
    if op == "Pad" and x.order in (FED, FED_PLANAR) and layouts.channels_last(model.graph, node) and shape != x.shape:
        yield "padded other axes, since no layer had told it the input's order"
    if (
        op == "Pool"
        and node.fields["func"] == "max"
        and any(node.pair("padding", 0))
        and not _is_rectified(model, node)
    ):
        yield "left the padding's zeros out of the maximum, which matters where a window is negative"
    if op == "ConvTranspose" and node.is_same_padded and constants and _is_shifted(node, x, shape, constants[0]):
        yield "cropped the transposed convolution on the other side"
    if op == "Binary" and x.order == PLANAR and has_order and any(c.size == math.prod(shape) for c in constants):
        yield "applied an NHWC constant to a CHW tensor"
    if op == "Binary" and {PLANAR, LOST} <= {part.order for part in data}:
        yield "lost the order of an image that meets a reduced or reshaped tensor"
    if op == "Flatten" and x.order == PLANAR and has_order and not layouts.feeds_dense_layer(model.graph, node):
        yield "flattened the axes in another order"
    if op in ("Flatten", "Reshape") and x.order == FED_PLANAR and has_order:
        yield "read the planar input as if it were interleaved"


def _groups(shape: Sequence[int], axis: int) -> tuple[int, int]:
    """Return how many elements an operation along the axis combines, and how far apart they are."""
    return shape[axis], math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 1


def _is_rectified(model: Subgraph, node: UffNode) -> bool:
    return model.graph.nodes[node.inputs[0].node].fields.get("func") in ("relu", "relu6", "sigmoid")


def _is_shifted(node: UffNode, x: Held, shape: Sequence[int], kernel: np.ndarray) -> bool:
    """The parser cropped as if the output's size were the input's times the stride."""
    spatial = slice(2) if layouts.is_channels_last(node) else slice(1, 3)
    sizes = zip(x.true_shape[spatial], shape[spatial], kernel.shape, node.pair("strides", 1), strict=False)
    return any(
        OPEN_SIZE not in (size, out) and max(k - stride, 0) // 2 != max((size - 1) * stride + k - out, 0) // 2
        for size, out, k, stride in sizes
    )
