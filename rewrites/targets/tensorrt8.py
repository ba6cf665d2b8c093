"""Work around faults of TensorRT 8's builder. docs/limits.md lists them. A retrace may undo these rewrites."""

from __future__ import annotations

from functools import cache

import numpy as np

from rewrites.driver import Outcome, rewrite, run_unchecked, whole_graph
from rewrites.fuse.matching import readers
from rewrites.ir import kinds
from rewrites.ir.graph import Graph, reachable
from rewrites.ir.sizes import is_static
from rewrites.ir.values import Node, Value
from rewrites.targets import lowerings
from rewrites.targets.device import recompute_on_device
from rewrites.targets.guards import recomputed
from rewrites.tuning.recurrent import unmarked

LONGEST_CHAIN = 16
"""Of elementwise nodes between a Concat and the reader of one column."""
MANY_PARTS = 4
MOST_POOLED = 128 * 128


@rewrite("Gather", "Slice", sweeps=1)
def take_column_before_concat(node: Node) -> Outcome:
    """Compute one column of reductions -> Concat -> elementwise nodes from its own part, if the whole is read too.

    Otherwise 8.5 may write only that part of the whole, and leave the others as it found the memory.
    """
    place = _place(node)
    if place is None or not node.x.is_float or not node.x.made_by(*kinds.ELEMENTWISE):
        return None
    if all(reader.x is node.x and _place(reader) for reader in node.x.outputs):
        return None
    (axis, index), parts = place, list[Value]()

    @cache
    def column(x: Value, depth: int) -> Value:
        if x.rank < -axis or x.shape[axis] == 1:
            return x
        if concat := _joins_reductions(x, axis):
            starts = np.cumsum([0, *(part.fixed(axis) for part in concat.inputs)])
            which = int(np.searchsorted(starts, index, "right")) - 1
            parts.append(concat.inputs[which])
            return parts[-1].slice(axis, index - int(starts[which]), index - int(starts[which]) + 1)
        if (step := x.made_by(*kinds.ELEMENTWISE)) and any(_joins_reductions(y, axis) for y in _sources(x, depth)):
            return step.apply_to([arg if arg is None else column(arg, depth - 1) for arg in step.args])[0]
        return x.slice(axis, index, index + 1)

    found = column(node.x, LONGEST_CHAIN)
    return found.reshape(node.y.sizes) if parts else None


def _place(node: Node) -> tuple[int, int] | None:
    """Return the axis, counted from the end, and the index, if the node reads one fixed place of an axis."""
    x = node.x
    if not (node.op in ("Gather", "Slice") and x.static and node.has_constant_options):
        return None
    if node.op == "Gather":
        axis, indices = node.axis, node.inputs[1].array()
        return (axis - x.rank, int(indices.item()) % x.fixed(axis)) if indices.size == 1 else None
    starts, axes = node.inputs[1].ints(), node.arg(3)
    axis = axes.ints()[0] % x.rank if axes is not None else 0
    is_one = len(starts) == 1 and node.y.shape[axis] == 1 and -x.fixed(axis) <= starts[0] < x.fixed(axis)
    return (axis - x.rank, starts[0] % x.fixed(axis)) if is_one else None


def _joins_reductions(x: Value, axis: int) -> Node | None:
    concat = x.made_by("Concat")
    if concat is None or concat.axis - x.rank != axis or not x.static:
        return None
    sources = (y for part in concat.inputs for y in _sources(part, LONGEST_CHAIN, kinds.ELEMENTWISE | kinds.RESHAPES))
    return concat if any(y.made_by(*kinds.REDUCTIONS) for y in sources) else None


def _sources(x: Value, depth: int, through: frozenset[str] = kinds.ELEMENTWISE) -> set[Value]:
    """Return x and the floats that it is computed from, by at most `depth` of these ops."""
    found, latest = {x}, {x}
    for _ in range(depth):
        latest = {arg for y in latest if (step := y.made_by(*through)) for arg in step.operands if arg.is_float} - found
        found |= latest
    return found


@rewrite("Equal", sweeps=1)
def compare_with_infinity(node: Node) -> Outcome:
    """Replace x == inf with x == inf or x > the largest float, since 8.5 can read an infinite constant as 1e38."""
    for x, limit in (node.inputs, node.inputs[::-1]):
        if x.is_float and limit.const is not None and np.isinf(limit.const).any():
            largest, ends = np.finfo(x.dtype).max, limit.array()
            beyond = ((x > largest) & np.isposinf(ends)) | ((x < -largest) & np.isneginf(ends))
            return recomputed(node) | beyond
    return None


@rewrite("Where")
def drop_fp16_nan_marks(node: Node) -> Outcome:
    """Leave out the NaN marks that ONNX Runtime's LSTM needs. They are fp32 nodes: see `cut_after_fp16_loop`."""
    return unmarked(node) if node.y.dtype == np.float16 else None


@whole_graph
def compile_fp32_nodes_together(graph: Graph) -> Graph | None:
    """Keep few tensors on the borders of what the builder compiles into one node, such as a detector's post-processing.

    In a model with fp16 layers, 8.5 offers a node with more than about 13 inputs and outputs only in fp16. A Clip is
    not compiled, so all that passes it is on a border: it becomes Max and Min. And a Concat of many fp16 results, as of
    a detector's heads, is cut off by a pooling of single elements.
    """
    nodes = list(graph.walk())
    if not any(node.y.dtype == np.float16 for node in nodes) or not any(map(_must_be_compiled, nodes)):
        return None
    graph, records = run_unchecked(graph, [_split_clip, _cut_after_concat])
    return graph if records else None


def _must_be_compiled(node: Node) -> bool:
    return node.op == "Loop" or (node.y.dtype == bool and node.y.from_data)


@rewrite("Clip", sweeps=1)
def _split_clip(node: Node) -> Outcome:
    is_fused = node.x.made_by(*kinds.IMAGE_OPS) is not None
    return lowerings.LOWERINGS["Clip"](node) if node.y.dtype == np.float32 and not is_fused else None


@rewrite("Concat", sweeps=1)
def _cut_after_concat(node: Node) -> Outcome:
    def is_widened(x: Value) -> bool:
        return any(y.dtype == np.float16 for y in _sources(x, 4, kinds.RESHAPES | {"Cast", "Transpose"}))

    y = node.y
    if y.dtype != np.float32 or y.scope.depth or not is_static(y.shape[1:]):
        return None
    if sum(map(is_widened, node.inputs)) < MANY_PARTS:
        return None
    return _pooled(recomputed(node))


def _pooled(x: Value) -> Value:
    """Return the same values, from a layer that the builder does not compile together with its neighbours."""
    rows = x.reshape([1, 1, -1, x.sizes[-1] if x.rank > 1 else 1])
    return rows.apply("AveragePool", kernel_shape=[1, 1]).reshape([-1, *x.sizes[1:]] if x.rank else [])


@rewrite("Cast", sweeps=1)
def cut_after_fp16_loop(node: Node) -> Outcome:
    """Put a pooling of single elements between an fp16 LSTM or Loop and the fp32 nodes that follow it.

    If 8.5 compiles them into one node, its builder crashes, or runs the loop in fp32.
    """
    if node.x.dtype != np.float16 or node.y.dtype != np.float32 or node.y.scope.depth:
        return None
    if all(reader.op == "Identity" for reader in readers(node.y)):  # It is an output.
        return None
    halves = reachable([node.x], _fp16_operands)
    return _pooled(recomputed(node)) if any(x.made_by("LSTM", "Loop") for x in halves) else None


def _fp16_operands(x: Value) -> list[Value]:
    return [y for y in x.node.inputs if y.dtype == np.float16] if x.node and x.node.op not in kinds.IMAGE_OPS else []


@rewrite("ReduceMean", sweeps=1)
def keep_axes_of_image_mean(node: Node) -> Outcome:
    """Let the mean of a small image keep its axes. Only then is it a pooling, which takes the channels last.

    Otherwise the layers around it are slower, or their tensors are reformatted. A large image is faster as it is.
    """
    x = node.x
    if x.rank != 4 or node.y.rank != 2 or node.axes != [2, 3] or not is_static(x.shape[1:]):
        return None
    if x.fixed(2) * x.fixed(3) > MOST_POOLED:
        return None
    mean = x.reduce("Mean", [2, 3], keep=True)
    restored = [reader.y for reader in readers(node.y) if reader.op in kinds.RESHAPES and reader.y.shape == mean.shape]
    return {**dict.fromkeys(restored, mean), node.y: mean.squeeze(2, 3)}


WORKAROUNDS = [
    take_column_before_concat,
    compare_with_infinity,
    recompute_on_device,
    compile_fp32_nodes_together,
    cut_after_fp16_loop,
    keep_axes_of_image_mean,
]
