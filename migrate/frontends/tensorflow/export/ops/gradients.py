"""Gradient ops that inference graphs use: unpooling, saliency maps and class activation maps."""

from __future__ import annotations

import itertools

import numpy as np

from migrate.frontends.tensorflow.export.ops.pooling import lowest
from migrate.frontends.tensorflow.export.registry import Op, lowers
from migrate.frontends.tensorflow.export.windows import Layout, padding, taps
from rewrites.ir.segments import combine_rows
from rewrites.ir.values import Size, Value, count


@lowers("ReluGrad Relu6Grad LeakyReluGrad EluGrad")
def rectifier_slope(op: Op, gradient: Value, x: Value) -> Value:
    if op.type == "EluGrad":
        return (x < 0).where(gradient * (x + 1), gradient)
    passes = (x > 0) & (x < 6) if op.type == "Relu6Grad" else x > 0
    return passes.where(gradient, gradient * op["alpha"] if op.type == "LeakyReluGrad" else 0)


@lowers("SigmoidGrad TanhGrad")
def squashing_slope(op: Op, y: Value, gradient: Value) -> Value:
    return gradient * (y * (1 - y) if op.type == "SigmoidGrad" else 1 - y * y)


def _spread(y: Value, axis: int, size: Size, first: Size, stride: int) -> Value:
    """Put element i at place first + i * stride of an axis of this size, and zeros elsewhere."""
    place = y.builder.arange(size) - first
    hit = (place >= 0) & (place % stride).eq(0) & (place // stride < y.size(axis))
    return y.pad_axis(axis, 0, 1).gather(hit.where(place // stride, y.size(axis)), axis)


@lowers("MaxPoolGrad MaxPoolGradV2 AvgPoolGrad", "The window and the strides must be constant.")
def unpool(op: Op, x: Value, *operands: Value) -> Value:
    is_max = op.type.startswith("Max")
    layout = Layout.of(op, operands[is_max], 4)
    gradient = layout.enter(operands[is_max])
    window, steps = [o.ints("the window") for o in operands[2:]] or (op["ksize"], op["strides"])
    kernel, strides = layout.listed(window)[2:], layout.listed(steps)[2:]
    sizes = layout.listed(x.sizes if is_max else x.items())[2:]
    amounts = padding(op, layout, sizes, kernel, strides)
    around = [(0, 0), (0, 0), *amounts]
    if is_max:  # All of it goes to the first place that holds the window's maximum.
        candidates = list(taps(layout.enter(x).pad(around, lowest(x)), (2, 3), kernel, strides, (1, 1)))
        best, shares = candidates[0].apply("Max", *candidates[1:]), []
        for tap in candidates:
            shares.append(tap.eq(best).where(gradient, 0))
            gradient = tap.eq(best).where(0, gradient)
    else:
        first, *others = taps(op.b.full([1, 1, *sizes], 1, gradient.dtype).pad(around), (2, 3), kernel, strides, (1, 1))
        shares = [gradient / sum(others, first)] * (1 + len(others))
    parts = []
    for share, offsets in zip(shares, itertools.product(*map(range, kernel)), strict=True):
        for i, offset in enumerate(offsets):
            share = _spread(share, 2 + i, sizes[i], offset - amounts[i][0], strides[i])
        parts.append(share)
    return layout.leave(sum(parts[1:], parts[0]))


@lowers("MaxPoolGradWithArgmax")
def unpool_by_indices(op: Op, x: Value, gradient: Value, places: Value) -> Value:
    places = places.cast(np.int64)
    if not op["include_batch_in_index"]:
        places += (op.b.arange(x.size(0)) * count(x.sizes[1:])).along(0, 4)
    return combine_rows(gradient.reshape([-1, 1]), places.reshape([-1]), count(x.sizes), "Add", 0).reshape(x.sizes)
