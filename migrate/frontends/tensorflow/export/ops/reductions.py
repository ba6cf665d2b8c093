"""Reductions, scans and rankings."""

from __future__ import annotations

import numpy as np

from migrate.frontends.tensorflow.export.ops.arithmetic import log_of_one_plus
from migrate.frontends.tensorflow.export.registry import Op, lowers
from migrate.frontends.tensorflow.export.squeezes import checked_axes
from rewrites.ir.sizes import may_be_empty
from rewrites.ir.values import Size, Value, count


@lowers("Sum Mean Max Min Prod All Any EuclideanNorm", "The axes must be constant.")
def reduce(op: Op, x: Value, axes: Value) -> Value:
    listed, keep = checked_axes(axes.ints("the axes"), x.rank), op["keep_dims"]
    if op.type in ("All", "Any"):
        return x.any(listed, keep) if op.type == "Any" else ~(~x).any(listed, keep)
    if op.type == "EuclideanNorm":
        return (x * x).reduce("Sum", listed, keep).apply("Sqrt")
    if op.type == "Mean" and not x.sized_by_data and any(may_be_empty(x.shape[axis]) for axis in listed):
        n = op.b.scalar(count(x.size(axis) for axis in listed))  # The mean of nothing is NaN, or 0 for integers.
        if not x.is_float:
            return x.reduce("Sum", listed, keep) / n.maximum(1).cast(x.dtype)
        return n.eq(0).where(np.nan, x.reduce("Mean", listed, keep))
    return x.reduce(op.type, listed, keep)


@lowers("L2Loss")
def half_sum_of_squares(op: Op, x: Value) -> Value:
    return (x * x).reduce("Sum") / 2


def _log_of_sum(a: Value, b: Value) -> Value:
    return a.maximum(b) + a.eq(b).where(np.log(2), log_of_one_plus((-abs(a - b)).apply("Exp")))


@lowers("Cumprod CumulativeLogsumexp")
def scan(op: Op, x: Value, axis: Value) -> Value:
    along = axis.ints("the axis")[0]
    size, place = x.size(along), op.b.arange(x.size(along))
    join, neutral = (Value.__mul__, 1) if op.type == "Cumprod" else (_log_of_sum, -np.inf)

    def shifted(value: Value, by: Size) -> Value:
        source = place + by if op["reverse"] else place - by
        inside = ((source >= 0) & (source < size)).along(along, x.rank)
        return inside.where(value.gather(source.clip(0, size - 1), along), neutral)

    def step(_: Value, state: list[Value]) -> tuple[None, list[Value], list[Value]]:
        return None, [join(state[0], shifted(*state)), state[1] * 2], []

    # A Loop even at a fixed size: TensorRT's time to build a chain of shifts doubles with each of them.
    doublings = (op.b.constant(1 << np.arange(31)) < size).cast(np.int32).reduce("Sum").maximum(1)
    return op.b.loop(doublings, [shifted(x, 1) if op["exclusive"] else x, op.b.scalar(1)], step)[0]


@lowers("ArgMax ArgMin", "The axis must be constant.")
def best_place(op: Op, x: Value, axis: Value) -> Value:
    (along,) = checked_axes(axis.ints("the axis"), x.rank)
    return (x.cast(np.int32) if x.dtype == bool else x).apply(op.type, axis=along, keepdims=0).cast(op.dtype())


@lowers("NthElement", "The rank must be constant.")
def nth_element(op: Op, x: Value, n: Value) -> Value:
    (place,) = n.ints("the rank")
    attrs = {"axis": x.rank - 1, "largest": int(op["reverse"])}
    return op.b.ops("TopK", [x, op.b.vector([place + 1])], attrs, 2)[0].gather(place, -1)


@lowers("TopKV2 TopK", "A k above 3840 must be constant.")
def top_k(op: Op, x: Value, k: Value | None = None) -> list[Value]:
    values, indices = x.top_k(op["k"] if k is None else k)
    return [values, indices.cast(op.dtype(1))]


@lowers("InTopKV2 InTopK")
def in_top_k(op: Op, scores: Value, targets: Value, k: Value | None = None) -> Value:
    chosen = targets.cast(np.int64).unsqueeze(1).eq(op.b.arange(scores.size(1)))
    above = (scores > chosen.where(scores, 0).reduce("Sum", 1, True)).cast(targets.dtype).reduce("Sum", 1)
    return (above < (op["k"] if k is None else k)) & chosen.any(1) & ~(~(abs(scores) < np.inf)).any(1)


@lowers("OneHot")
def one_hot(op: Op, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    """Compare with a range: ONNX's OneHot counts a negative index from the end, and TensorFlow gives no class."""
    axis = op["axis"] % (indices.rank + 1)
    return indices.cast(np.int64).unsqueeze(axis).eq(op.b.arange(depth).along(axis, indices.rank + 1)).where(on, off)
