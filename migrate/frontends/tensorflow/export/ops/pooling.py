"""Pooling, morphology and image patches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.export.registry import Op, lowers
from migrate.frontends.tensorflow.export.windows import Layout, onnx_pads, padding, taps
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Value, count


def lowest(x: Value) -> Any:
    return np.finfo(x.dtype).min if x.is_float else np.iinfo(x.dtype).min


@lowers("MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D", "The window and the strides must be constant.")
def pool(op: Op, x: Value, *operands: Value) -> Value:
    layout = Layout.of(op, x, 5 if op.type.endswith("3D") else 4)
    window, steps = (operand.ints("the window") for operand in operands) if operands else (op["ksize"], op["strides"])
    return layout.leave(pooled(op, layout, layout.enter(x), layout.listed(window), layout.listed(steps)))


def pooled(op: Op, layout: Layout, x: Value, window: list[int], steps: list[int]) -> Value:
    is_max = "Max" in op.type
    if max(*window[:2], *steps[:2]) > 1 or not x.is_float:  # Across channels, as in maxout, or on integers.
        if not is_max:
            raise UnsupportedError("only floats are averaged, and only across space")
        x = x.pad(padding(op, layout, x.sizes, window, steps), lowest(x))
        for axis in range(x.rank):
            first, *others = taps(x, [axis], [window[axis]], [steps[axis]], [1])
            x = first.apply("Max", *others)
        return x
    kernel, strides = window[2:], steps[2:]
    amounts = padding(op, layout, x.sizes[2:], kernel, strides)
    kind, attrs = "MaxPool" if is_max else "AveragePool", {"kernel_shape": kernel, "strides": strides}
    pads = onnx_pads(amounts)
    if pads is not None and all(amount < k for amount, k in zip(pads, kernel * 2, strict=True)):
        return x.apply(kind, pads=pads, **attrs)
    if pads is None and all(k >= stride for k, stride in zip(kernel, strides, strict=True)):
        return x.apply(kind, auto_pad="SAME_UPPER", **attrs)
    around = [(0, 0), (0, 0), *amounts]
    y = x.pad(around, lowest(x) if is_max else 0).apply(kind, **attrs)
    return y if is_max else y / op.b.full([1, 1, *x.sizes[2:]], 1, x.dtype).pad(around).apply(kind, **attrs)


@lowers("MaxPoolWithArgmax")
def pool_with_indices(op: Op, x: Value) -> list[Value]:
    """Pool, and find the first of each window's places that holds the maximum."""
    layout = Layout.of(op, x, 4)
    kernel, strides = op["ksize"][1:3], op["strides"][1:3]
    best = layout.leave(pooled(op, layout, layout.enter(x), [1, 1, *kernel], [1, 1, *strides]))
    (n, h, w, c), amounts = x.sizes, padding(op, layout, x.sizes[1:3], kernel, strides)
    candidates = list(
        taps(x.pad([(0, 0), *amounts, (0, 0)], -np.inf if x.is_float else lowest(x)), (1, 2), kernel, strides, (1, 1))
    )
    offset = op.b.scalar(0)
    for place, tap in reversed(list(enumerate(candidates))):
        offset = tap.eq(best).where(op.b.scalar((place // kernel[1] * w + place % kernel[1]) * c), offset)
    rows, columns = ((op.b.arange(best.size(i + 1)) * strides[i] - amounts[i][0]).along(i + 1, 4) for i in (0, 1))
    index = offset + (rows * w + columns) * c + op.b.arange(c)
    if op["include_batch_in_index"]:
        index += (op.b.arange(n) * (h * w * c)).along(0, 4)
    return [best, index.expand(best.sizes).cast(op.dtype(1))]


def _padded(op: Op, x: Value, kernel: Sequence[int], rates: Sequence[int], fill: Any) -> tuple[Value, list[int]]:
    """Pad a channels-last tensor as the op says. Return it with the window's sizes, dilation included."""
    extents = [(k - 1) * rate + 1 for k, rate in zip(kernel, rates, strict=True)]
    amounts = padding(op, Layout.of(op, x, len(kernel) + 2), x.sizes[1:-1], extents, op["strides"][1:-1])
    return x.pad([(0, 0), *amounts, (0, 0)], fill), extents


@lowers("Dilation2D")
def dilate(op: Op, x: Value, w: Value) -> Value:
    rows, kernel, rates = w.reshape([-1, w.size(2)]), [w.fixed(0), w.fixed(1)], op["rates"][1:3]
    windows = list(taps(_padded(op, x, kernel, rates, -np.inf)[0], (1, 2), kernel, op["strides"][1:3], rates))
    sums = [tap + rows.gather(i) for i, tap in enumerate(windows)]
    return sums[0].apply("Max", *sums[1:]).maximum(lowest(x))


@lowers("ExtractImagePatches ExtractVolumePatches")
def patches(op: Op, x: Value) -> Value:
    """Extract patches with one gather per axis, so that the graph stays small for large ones."""
    kernel, strides = op["ksizes"][1:-1], op["strides"][1:-1]
    n, rates = len(kernel), op.get("rates", [1] * 5)[1:-1]
    x, extents = _padded(op, x, kernel, rates, 0)
    for i in reversed(range(n)):
        room = x.size(1 + i) - extents[i]
        starts = op.b.arange(room // strides[i] + 1) * strides[i]
        if n == 3 and op["padding"] == "SAME":  # For volumes alone, TensorFlow centres windows that leave pixels over.
            starts += room % strides[i] // 2
        x = x.gather(starts.unsqueeze(1) + np.arange(kernel[i]) * rates[i], 1 + i)
    x = x.transpose([0, *range(1, 2 * n, 2), *range(2, 2 * n + 1, 2), -1])
    return x.reshape([*x.sizes[: n + 1], count(x.sizes[n + 1 :])])
