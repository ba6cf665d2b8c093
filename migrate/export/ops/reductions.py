"""Reductions, scans and rankings."""

from __future__ import annotations

import numpy as np

from migrate.export.ops.basics import checked_axes
from migrate.export.registry import Op, lowers
from rewrites.core.values import Value


@lowers("Sum Mean Max Min Prod All Any EuclideanNorm", "The axes must be constant.")
def reduce(op: Op, x: Value, axes: Value) -> Value:
    listed, keep = checked_axes(axes.ints("the axes"), x.rank), op["keep_dims"]
    if op.type in ("All", "Any"):
        return x.any(listed, keep) if op.type == "Any" else ~(~x).any(listed, keep)
    if op.type == "EuclideanNorm":
        return (x * x).reduce("Sum", listed, keep).apply("Sqrt")
    return x.reduce(op.type, listed, keep)


@lowers("L2Loss")
def half_sum_of_squares(op: Op, x: Value) -> Value:
    return (x * x).reduce("Sum") / 2


@lowers("Cumprod", "The axis must have a fixed size.")
def running_product(op: Op, x: Value, axis: Value) -> Value:
    along = axis.ints("the axis")[0]
    size = x.fixed(along, "the size of the axis")

    def shifted(value: Value, by: int) -> Value:
        return (
            value.pad_axis(along, 0, by, 1).slice(along, by)
            if op["reverse"]
            else value.pad_axis(along, by, 0, 1).slice(along, 0, size)
        )

    x = shifted(x, 1) if op["exclusive"] else x
    for power in range((size - 1).bit_length()):
        x = x * shifted(x, 1 << power)
    return x


@lowers("TopKV2 TopK", "A k above 3840 must be constant.")
def top_k(op: Op, x: Value, k: Value | None = None) -> list[Value]:
    values, indices = x.top_k(op["k"] if k is None else k)
    return [values, indices.cast(op.dtype(1))]


@lowers("InTopKV2 InTopK")
def in_top_k(op: Op, scores: Value, targets: Value, k: Value | None = None) -> Value:
    own = scores.apply("GatherElements", targets.cast(np.int64).unsqueeze(1), axis=1)
    return (scores > own).cast(targets.dtype).reduce("Sum", 1) < (op["k"] if k is None else k)


@lowers("OneHot")
def one_hot(op: Op, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    """A comparison with a range: ONNX's OneHot counts a negative index from the end, where TensorFlow gives no class."""
    axis = op["axis"] % (indices.rank + 1)
    return indices.cast(np.int64).unsqueeze(axis).eq(op.b.arange(depth).along(axis, indices.rank + 1)).where(on, off)
