"""Bound a range by how it is used. The mask of `tf.sequence_mask` is as wide as the largest length that is fed."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from rewrites.ir import kinds
from rewrites.ir.counting import parts
from rewrites.ir.graph import Graph, replace, sorted_nodes
from rewrites.ir.retrace import retrace
from rewrites.ir.sizes import Dim, product
from rewrites.ir.values import Node, Size, Value, count, larger
from rewrites.legalise.bounded.intervals import Intervals

IN_PLACE = kinds.ELEMENTWISE | {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
"""Where the output still has the axis, each of its places comes from the same place of the input."""
DEEPEST = 30


def cap_ranges(source: Graph) -> Graph | None:
    """Remove each Range(0, n) that has no bound, or make it Range(0, min(n, cap)). Return None if none allows it."""
    graph, changed = retrace(source), False
    graph.builder.in_order = False
    for node in [node for node in graph.walk() if node.op == "Range" and node.y.sized_by_data]:
        start, stop, step = node.inputs
        counts_up = all(x.const is not None and x.const == value for x, value in ((start, 0), (step, 1)))
        if not counts_up or Intervals().bound(stop, True) is not None:
            continue
        graph.builder.label = node.y.label
        changed |= _compute_what_is_read(graph, node)
        if node in graph.walk() and (caps := list(_sizes_that_it_meets(graph, node))):
            limit = graph.builder.scalar(larger(functools.reduce(larger, caps), 1)).cast(stop.dtype)
            replace(node.y, node.apply_to([start, stop.minimum(limit), step])[0])
            graph.tidy()
            changed = True
    return retrace(graph) if changed else None


def _compute_what_is_read(graph: Graph, made: Node) -> bool:
    """Replace (Range(n) < lengths)[i] with i < lengths, as each step of a recurrent layer reads its mask."""
    length, changed = made.y.shape[0], False
    n = graph.builder.scalar(made.inputs[1]).maximum(0)

    def at(x: Value, index: Value, depth: int = DEEPEST) -> Value | None:
        """Return x with the range's axis cut down to one place."""
        if length not in x.shape:
            return x
        if (node := x.node) is made:
            return index.cast(x.dtype).unsqueeze(0)
        if node is None or not depth or x.shape.count(length) > 1:
            return None
        if node.op == "Slice" and node.has_constant_options and len(node.inputs) == 5 and node.x.shape == x.shape:
            is_reversal = node.inputs[4].ints() == [-1] and x.shape[node.inputs[3].ints()[0]] == length
            return at(node.x, n - 1 - index, depth - 1) if is_reversal else None
        args = [at(operand, index, depth - 1) for operand in node.inputs] if node.op in IN_PLACE else [None]
        return None if None in args or None in node.args or not node.has_constant_options else node.apply_to(args)[0]

    for node in list(graph.walk()):
        if node.op == "Gather" and node.x.shape[node.axis] == length and product(node.inputs[1].shape) == 1:
            index = graph.builder.scalar(node.inputs[1])
            if (read := at(node.x, index if index.never_negative else (index < 0).where(index + n, index))) is not None:
                replace(node.y, read.squeeze(node.axis).unsqueeze(*range(node.axis, node.axis + node.inputs[1].rank)))
                changed = True
    graph.tidy()
    return changed


def _sizes_that_it_meets(graph: Graph, made: Node) -> Iterator[Size]:
    """Yield the sizes of the axes that must be as long as the range. The original fails on any longer range."""
    length = made.y.shape[0]
    for node in graph.walk():
        for tensors, axes in _matched_axes(node):
            having = [(x, axis) for x, axis in zip(tensors, axes, strict=True) if x.rank >= -axis]
            if any(x.shape[axis] == length for x, axis in having):
                others = (_room(x, axis, made) for x, axis in having if x.shape[axis] not in (1, length))
                yield from (room for room in others if room is not None)
        if node.op == "Gather" and (mask := _mask_behind(node.inputs[1])) is not None and mask.shape.count(length) == 1:
            rest = [_room(mask, axis, made) for axis, size in enumerate(mask.shape) if size != length]
            if (room := _room(node.x, node.axis, made)) is not None and None not in rest:
                yield room // larger(count(size for size in rest if size is not None), 1)


def _matched_axes(node: Node) -> Iterator[tuple[list[Value], list[int]]]:
    """Yield operands with an axis of each, counted from the end, that the op lines up."""
    given, rank = [x for x in node.args if x is not None], node.y.rank
    if node.op in kinds.BROADCASTING or node.op == "Concat":
        axes = (axis for axis in range(-rank, 0) if node.op != "Concat" or axis + rank != node.axis)
        yield from ((given, [axis] * len(given)) for axis in axes)
    elif node.op == "MatMul":
        yield given, [-1, -min(given[1].rank, 2)]


def _mask_behind(indices: Value) -> Value | None:
    """Return the mask if these are the indices of `tf.boolean_mask`, which demands that its shape is the data's."""
    while (node := indices.made_by("Squeeze", "Transpose")) is not None:
        indices = node.x
    found = indices.made_by("NonZero")
    return None if found is None else found.x if (flat := found.x.made_by("Reshape")) is None else flat.x


def _room(x: Value, axis: int, made: Node) -> Size | None:
    """Return the size of an axis if shapes alone decide it, or what it is cut from, as in x[:, :longest] * mask."""
    size: Dim = x.shape[axis]
    if isinstance(size, int):
        return size
    earlier = (y for node in sorted_nodes([x]) for y in (*node.inputs, *node.outputs))
    first = next((y for y in earlier if size in y.shape), x)
    axis, b = first.shape.index(size), x.builder
    if (cut := first.made_by("Slice")) is not None and first.sized_by_data:
        stops = {b.dims(stop)[0] for stop in parts(made.inputs[1], "Max") if stop.const is None}
        first = cut.x if stops & set(b.dims(cut.inputs[2])) else first
    return None if first.sized_by_data or not first.scope.encloses(made.y.scope) else first.size(axis)
