"""RoiAlign from standard ops, as ONNX Runtime computes it. TensorRT has it only as a plugin."""

from __future__ import annotations

import functools

import numpy as np

from rewrites.ir.values import Attrs, Value

MOST_UNROLLED = 3
"""Up to this many samples along each side of a bin need no loop."""


def roi_align(attrs: Attrs, x: Value, boxes: Value, images: Value) -> Value:
    """Pool boxes [R, 4], as x1, y1, x2, y2, from the images [R] of x [N, C, H, W]. Return [R, C, height, width]."""
    b, ratio, is_max = x.builder, attrs.get("sampling_ratio", 0), attrs.get("mode") == "max"
    bins, sizes = (attrs.get("output_height", 1), attrs.get("output_width", 1)), x.sizes[2:]
    is_centred = attrs.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    corners = boxes.cast(np.float32) * attrs.get("spatial_scale", 1.0) - 0.5 * is_centred
    starts = [corners.slice(1, side, side + 1) for side in (1, 0)]
    spans = [corners.slice(1, side, side + 1) - start for side, start in zip((3, 2), starts, strict=True)]
    widths = [(span if is_centred else span.maximum(1)) / n for span, n in zip(spans, bins, strict=True)]
    grids = [
        b.constant([[ratio]], np.float32) if ratio > 0 else ((w > 0) & (w < 2**31)).where(w.apply("Ceil"), 0)
        for w in widths
    ]
    pixels = x.cast(np.float32).transpose([0, 2, 3, 1]).reshape([-1, x.size(1)])
    first_rows = images.cast(np.int64).unsqueeze(1, 2) * sizes[0]
    join = Value.maximum if is_max else Value.__add__

    def neighbours(axis: int, number: Value | int) -> tuple[list[tuple[Value, Value]], Value]:
        """Return the index and the weight of the two pixels beside each bin's sample, and whether it is inside."""
        size, width, other = b.scalar(sizes[axis]).cast(np.float32), widths[axis], 2 - axis
        at = starts[axis] + width * np.arange(bins[axis]) + width * (number + 0.5) / grids[axis].maximum(1)
        inside = (at >= -1) & (at <= size)
        at = inside.where(at, 0).clip(0, size - 1).unsqueeze(other)
        low = at.apply("Floor")
        pairs = [(low, 1 - (at - low)), ((low + 1).minimum(size - 1), at - low)]
        return [(index.cast(np.int64), weight.unsqueeze(3)) for index, weight in pairs], inside.unsqueeze(other, 3)

    def sample(row: Value | int, column: Value | int) -> Value:
        (ys, y_inside), (xs, x_inside) = neighbours(0, row), neighbours(1, column)
        terms = (pixels.gather((first_rows + i) * sizes[1] + j) * (p * q) for i, p in ys for j, q in xs)
        return (y_inside & x_inside).where(functools.reduce(join, terms), 0)

    rows, columns = (grid.unsqueeze(2, 3) for grid in grids)
    if 0 < ratio <= MOST_UNROLLED:
        total = functools.reduce(join, (sample(i, j) for i in range(ratio) for j in range(ratio)))
    else:
        high, wide = (grid.reduce("Max") for grid in grids)

        def step(_: Value, state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
            total, i, j = state
            total = ((i < rows) & (j < columns)).where(join(total, sample(i, j)), total).reshape(total.sizes)
            i, j = (j + 1 < wide).where(i, i + 1), (j + 1 < wide).where(j + 1, 0)
            return i < high, [total, i, j], []

        zero = b.constant(0, np.float32)
        start = b.full([boxes.size(0), *bins, x.size(1)], -np.inf if is_max else 0, np.float32)
        total = (rows * columns > 0).where(b.loop(None, [start, zero, zero], step)[0], 0)
    return (total if is_max else total / (rows * columns).maximum(1)).transpose([0, 3, 1, 2]).cast(x.dtype)
