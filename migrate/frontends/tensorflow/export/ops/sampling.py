"""Reading an image at computed positions: crops and warps."""

from __future__ import annotations

import numpy as np

from migrate.frontends.tensorflow.export.ops.arithmetic import round_half_away
from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.values import Value


def _pixels(x: Value, image: Value, row: Value, column: Value) -> Value:
    """Read x[image, row, column], for whole-numbered floats that are clamped to the image."""
    _, h, w, c = x.sizes
    rows, columns = (
        place.cast(np.int32).clip(0, x.builder.scalar(size - 1).cast(np.int32))
        for place, size in ((row, h), (column, w))
    )
    height, width = (x.builder.scalar(size).cast(np.int32) for size in (h, w))
    return x.reshape([-1, c]).gather((image.cast(np.int32) * height + rows) * width + columns)


@lowers("CropAndResize", "The size of the crops must be constant.")
def crop_and_resize(op: Op, x: Value, boxes: Value, image: Value, size: Value) -> Value:
    x, image = x.cast(np.float32), image.along(0, 3)
    places, inside = [], op.b.constant(True)
    for axis, points in enumerate(size.ints("the size of the crops")):
        last = op.b.scalar(x.size(axis + 1) - 1).cast(np.float32)
        low, high = boxes.gather(axis, 1).unsqueeze(1), boxes.gather(axis + 2, 1).unsqueeze(1)
        place = (
            low * last + (high - low) * last / (points - 1) * np.arange(points)
            if points > 1
            else (low + high) * 0.5 * last
        )
        places.append(place.unsqueeze(2 - axis))
        inside &= (places[-1] >= 0) & (places[-1] <= last)
    row, column = places
    if op["method"] == "nearest":
        crops = _pixels(x, image, round_half_away(row), round_half_away(column))
    else:
        top, left = row.apply("Floor"), column.apply("Floor")
        lines = []
        for line in (top, row.apply("Ceil")):
            a, b = _pixels(x, image, line, left), _pixels(x, image, line, column.apply("Ceil"))
            lines.append(a + (b - a) * (column - left).unsqueeze(3))
        crops = lines[0] + (lines[1] - lines[0]) * (row - top).unsqueeze(3)
    return inside.unsqueeze(3).where(crops, op["extrapolation_value"])


def _folded(place: Value, size: Value, mode: str) -> Value:
    """Bring a position outside the image inside, as the fill mode says."""
    if mode == "CONSTANT":
        return place
    if mode == "REFLECT":
        wrapped = place - (place / (2 * size)).apply("Floor") * (2 * size)
        before = place + (-place / (2 * size)).apply("Floor") * (2 * size)
        above = (wrapped >= size).where(2 * size - wrapped - 1, wrapped)
        place = (place < 0).where(
            (before < -size).where(before + 2 * size, -before - 1), (place > size - 1).where(above, place)
        )
    elif mode == "WRAP":
        period = (size - 1).maximum(1)
        below = place + size * ((-place / period).apply("Floor") + 1)
        place = (place < 0).where(
            below, (place > size - 1).where(place - size * (place / period).apply("Floor"), place)
        )
    return place.clip(0, size - 1)


@lowers("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def projective_transform(op: Op, x: Value, transforms: Value, size: Value, fill: Value | float = 0.0) -> Value:
    pixels, image = x.cast(np.float32), op.b.arange(x.size(0)).along(0, 3)
    h, w = (op.b.scalar(x.size(axis)).cast(np.float32) for axis in (1, 2))
    out_y, out_x = (op.b.arange(n).cast(np.float32).along(axis, 3) for axis, n in enumerate(size.items(), 1))
    t = [transforms.gather(index, 1).along(0, 3) for index in range(8)]
    depth = t[6] * out_x + t[7] * out_y + 1
    column = _folded((t[0] * out_x + t[1] * out_y + t[2]) / depth, w, op["fill_mode"])
    row = _folded((t[3] * out_x + t[4] * out_y + t[5]) / depth, h, op["fill_mode"])

    def read(r: Value, c: Value) -> Value:
        inside = (r >= 0) & (r < h) & (c >= 0) & (c < w) & ~depth.eq(0)
        return inside.unsqueeze(3).where(_pixels(pixels, image, r, c), fill)

    if op["interpolation"] == "NEAREST":
        return read(round_half_away(row), round_half_away(column)).cast(x.dtype)
    top, left = row.apply("Floor"), column.apply("Floor")
    down, right = (row - top).unsqueeze(3), (column - left).unsqueeze(3)
    upper, lower = ((1 - right) * read(r, left) + right * read(r, left + 1) for r in (top, top + 1))
    return depth.eq(0).unsqueeze(3).where(fill, (1 - down) * upper + down * lower).cast(x.dtype)
