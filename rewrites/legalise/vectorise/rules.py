"""One op applied to many classes or steps ("lanes") at once. A `Lanes` stacks them; a Value is the same for all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.values import Node, Size, Value

ONE_AXIS = "ArgMax ArgMin Concat GatherElements LogSoftmax ScatterElements Softmax Split TopK".split()


@dataclass(frozen=True)
class Lanes:
    value: Value


def spread(x: Lanes | Value, n: Size) -> Value:
    return x.value if isinstance(x, Lanes) else x.unsqueeze(0).expand([n, *x.sizes])


def _with_rank(x: Value, rank: int) -> Value:
    return x.unsqueeze(*range(1, rank + 2 - x.rank))


def across_lanes(node: Node, args: Sequence[Lanes | Value | None], n: Size) -> list[Value] | None:
    """Compute the node's outputs for every lane, or return None if there is no rule. Some input must be a Lanes."""
    op = node.op
    if op in kinds.ELEMENTWISE or op == "MatMul":
        has_own_limits = op == "Clip" and any(isinstance(x, Lanes) for x in args[1:])
        if has_own_limits or (op == "MatMul" and min(x.rank for x in node.inputs) < 2):
            return None
        return node.apply_to([_with_rank(x.value, node.y.rank) if isinstance(x, Lanes) else x for x in args])
    given = [x for x in args if x is not None]
    if op == "Gather":
        return [_gather(given[0], given[1], node.axis, n)]
    if op == "Suppress":
        return _suppress(node, given, n)
    data = len(args) if op in ("Concat", "GatherElements", "ScatterElements") else 1
    if any(isinstance(x, Lanes) for x in args[data:]):
        return None
    x, *more = (spread(item, n) for item in given[:data])
    rest = [item for item in args[data:] if not isinstance(item, Lanes)]
    if op in ONE_AXIS:
        return node.apply_to([x, *more, *rest], axis=node.axis + 1)
    result = _with_shifted_axes(node, x, rest, n)
    return None if result is None else [result]


def _with_shifted_axes(node: Node, x: Value, rest: list[Value | None], n: Size) -> Value | None:
    op, attrs, b = node.op, node.attrs, x.builder
    operand = rest[0] if rest else None
    if op == "Shape":
        return spread(b.vector(x.sizes[1:][attrs.get("start", 0) : attrs.get("end")]), n)
    if op == "Transpose":
        return x.transpose([0, *(axis + 1 for axis in attrs["perm"])])
    if op in (*kinds.REDUCTIONS, "Squeeze", "Unsqueeze") and node.axes is not None:
        return node.apply_along(x, [axis + 1 for axis in node.axes])
    if op in (*kinds.IMAGE_OPS, "InstanceNormalization") and len(node.outputs) == 1:
        images = x.reshape([-1, *x.sizes[2:]])
        if op == "Resize" and len(rest) > 2 and rest[2] is not None:
            rest[2] = b.vector([images.size(0), *rest[2].items()[1:]])
        y = b.op(op, images, *rest, **attrs)
        return y.reshape([n, x.size(1), *y.sizes[1:]])
    if operand is None:
        return None
    if op == "Reshape":
        sizes = [a if isinstance(a, int) else b for a, b in zip(node.y.shape, operand.items(), strict=True)]
        return x.reshape([n, *(x.size(i) if isinstance(s, int) and not s else s for i, s in enumerate(sizes, 1))])
    if op == "Expand":
        return _with_rank(x, node.y.rank).expand(operand)
    if op == "Tile":
        return x.apply(op, b.vector([1, *operand.items()]))
    if op == "CumSum" and operand.const is not None:
        return x.cumsum(operand.ints()[0] % node.x.rank + 1, **attrs)
    if op == "Pad" and len(rest) < 3:
        amounts = operand.items()
        return x.apply(op, b.vector([0, *amounts[: node.x.rank], 0, *amounts[node.x.rank :]]), *rest[1:], **attrs)
    if op == "Slice":
        starts, stops, axes_given, steps = [*rest, None, None][:4]
        listed = range(operand.fixed(0)) if axes_given is None else axes_given.ints()
        return x.apply(op, starts, stops, b.constant([axis % node.x.rank + 1 for axis in listed], operand.dtype), steps)
    return None


def _gather(x: Lanes | Value, indices: Lanes | Value, axis: int, n: Size) -> Value:
    if not isinstance(indices, Lanes):
        return spread(x, n).gather(indices, axis + 1)
    index = indices.value
    if not isinstance(x, Lanes):
        b, source = index.builder, index
        while (cast := source.made_by("Cast")) is not None and source.dtype in (np.int32, np.int64):
            source = cast.x
        steps = None if source.is_float else source.made_by("Range")
        counts_up = steps is not None and [b.dims(v)[0] for v in steps.inputs] == [0, x.shape[axis], 1]
        is_listed = index.const is not None and index.shape == (x.shape[axis],)
        is_whole = counts_up or (is_listed and index.ints() == list(range(index.fixed(0))))
        return (x if is_whole else x.gather(index, axis)).move_axis(axis, 0)
    moved = x.value.move_axis(axis + 1, 1)
    size = index.builder.scalar(moved.size(1)).cast(index.dtype)
    offsets = (index.builder.arange(n).cast(index.dtype) * size).along(0, index.rank)
    picked = moved.reshape([-1, *moved.sizes[2:]]).gather((index < 0).where(index + size, index) + offsets)
    before = range(index.rank, index.rank + axis)
    return picked.transpose([0, *before, *range(1, index.rank), *range(before.stop, picked.rank)])


def _suppress(node: Node, args: Sequence[Lanes | Value], n: Size) -> list[Value]:
    scores = spread(args[1], n)
    groups = scores.size(1)

    def merged(x: Lanes | Value) -> Value:
        if not isinstance(x, Lanes) and x.shape[0] == 1:
            return x
        value = spread(x, n)
        return value.expand([n, groups, *value.sizes[2:]]).reshape([-1, *value.sizes[2:]])

    inputs = [merged(args[0]), scores.reshape([-1, scores.size(2)]), *map(merged, args[2:])]
    return [y.reshape([n, groups, node.attrs["limit"]]) for y in node.apply_to(inputs)]
