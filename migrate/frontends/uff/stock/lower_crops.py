"""The plugins that crop boxes out of feature maps, as standard ONNX ops. Each gives [images, boxes, C, H, W]."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from migrate.frontends.uff.graph import UffNode
from migrate.frontends.uff.stock import fields
from migrate.frontends.uff.stock.fields import EDGE_SLACK, Align
from migrate.frontends.uff.stock.lower_boxes import as_rows
from migrate.frontends.uff.stock.lower_layers import image_shape
from rewrites.ir.errors import ShapeError
from rewrites.ir.values import Value


def _corners(boxes: Value) -> list[Value]:
    """Return the two corners, each [images, boxes, 2]."""
    return as_rows(boxes, boxes.fixed(1, "the number of boxes"), 4, "the boxes").split([2, 2], 2)


def _sizes(maps: Sequence[Value]) -> np.ndarray:
    shapes = np.array([image_shape(x) for x in maps])
    if np.ptp(shapes[:, 0]):
        raise ShapeError(f"its feature maps differ in their channels: {shapes[:, 0].tolist()}")
    return shapes[:, 1:]


def _level(extent: Value, first_area: float, count: int) -> Value:
    """Return which map each box is taken from, as [images, boxes]."""
    area = extent.slice(2, 0, 1) * extent.slice(2, 1)
    return (area > first_area * 4.0 ** np.arange(count - 1)).cast(np.float32).reduce("Sum", 2).cast(np.int32)


def _sampled(maps: Sequence[Value], level: Value, ys: Value, xs: Value) -> Value:
    """Interpolate at the points [images, boxes, n] in each box's map, and return [images, boxes, y, x, C].

    All maps form one table of pixels, so a box costs the same however many maps there are.
    """
    b, sizes, channels = level.builder, _sizes(maps), maps[0].fixed(1)
    areas = sizes.prod(1).tolist()
    parts = [x.cast(np.float32).move_axis(1, 3).reshape([-1, n, channels]) for x, n in zip(maps, areas, strict=True)]
    pixels, image = b.concat(parts, 1).reshape([-1, channels]), b.arange(ys.size(0)).cast(np.int32).unsqueeze(1)
    start = (b.constant(np.cumsum([0, *areas[:-1]]), np.int32).gather(level) + image * sum(areas)).unsqueeze(2, 3)

    def neighbours(points: Value, axis: int) -> tuple[list[Value], Value]:
        last = b.constant(sizes[:, axis] - 1, np.int32).gather(level).unsqueeze(2)
        points = points.clip(0, last.cast(np.float32))
        before = points.apply("Floor")
        indices = [(before.cast(np.int32) + step).clip(0, last).unsqueeze(3 - axis) for step in (0, 1)]
        return indices, (points - before).unsqueeze(3 - axis, 4)

    (rows, down), (columns, right) = neighbours(ys, 0), neighbours(xs, 1)
    width, lines = b.constant(sizes[:, 1], np.int32).gather(level).unsqueeze(2, 3), []
    for row in rows:
        left, other = (pixels.gather(start + row * width + column) for column in columns)
        lines.append(left + (other - left) * right)
    return lines[0] + (lines[1] - lines[0]) * down


def _points(start: Value, step: Value, places: Sequence[np.ndarray]) -> list[Value]:
    return [start.slice(2, axis, axis + 1) + step.slice(2, axis, axis + 1) * at for axis, at in enumerate(places)]


def crop_and_resize(node: UffNode, x: Value, boxes: Value) -> Value:
    (low, high), last = _corners(boxes), _sizes([x])[0] - 1
    shares = [np.linspace(0, 1, n) if n > 1 else np.array([0.5]) for n in fields.crop_size(node)]
    ys, xs = _points(low * last, (high - low) * last, shares)
    rows, columns = ((at >= -EDGE_SLACK) & (at <= end + EDGE_SLACK) for at, end in zip((ys, xs), last, strict=True))
    crops = _sampled([x], x.builder.constant([[0]], np.int32), ys, xs)
    return (rows.unsqueeze(3, 4) & columns.unsqueeze(2, 4)).where(crops, 0).move_axis(4, 2)


def multilevel_crops(node: UffNode, boxes: Value, *maps: Value) -> Value:
    """The plugin skips a box that is empty or leaves the image. Here its crop is 0."""
    (size, image), (low, high) = fields.multilevel_crop(node), _corners(boxes)
    level = _level(high - low, 224**2 / 4, len(maps))
    stride = low.like(4.0 * 2 ** np.arange(len(maps))).gather(level).unsqueeze(2)
    ys, xs = _points(low / stride, (high - low) / stride, [(np.arange(size) + 0.5) / size] * 2)
    is_flawed = ((low < 0) | (high > np.array(image)) | (high <= low)).any(2)
    return is_flawed.unsqueeze(2, 3, 4).where(0, _sampled(maps, level, ys, xs)).move_axis(4, 2)


def pyramid_align(node: UffNode, boxes: Value, *maps: Value) -> Value:
    align = Align.of(node)
    corners = [x if align.y_first else x.gather([1, 0], 2) for x in _corners(boxes)]
    first, second = ((x / np.array(align.image) if align.in_pixels else x).clip(0, 1) for x in corners)
    low, extent = first.minimum(second), abs(second - first)
    level = _level(extent + align.plus_one / np.array(align.image), align.first_area, len(maps))
    scale = low.like(_sizes(maps) - (align.transform < 0)).gather(level)
    start, cell = low * scale - (align.transform == 2) / 2, extent * scale / (align.size - (align.transform < 0))
    offset, n = (align.transform > 0) / 2, align.samples
    if not n:
        counts = (extent * scale / align.size).apply("Ceil").maximum(1)
        parts = (
            level.eq(index).unsqueeze(2, 3, 4).where(_averaged(x, start, cell, counts, offset, align.size), 0)
            for index, x in enumerate(maps)
        )
        return functools.reduce(operator.add, parts)
    crops = _sampled(maps, level, *_points(start, cell, [(np.arange(align.size * n) + offset) / n] * 2))
    if n > 1:
        crops = crops.reshape([-1, n, align.size, n, maps[0].fixed(1)]).reduce("Mean", (1, 3))
    return crops.reshape([-1, low.fixed(1), align.size, align.size, maps[0].fixed(1)]).move_axis(4, 2)


def _averaged(x: Value, start: Value, cell: Value, counts: Value, offset: float, size: int) -> Value:
    """Crop with as many samples as each box asks for. The mean of a cell's samples is a matrix for each axis."""
    (channels, height, width), boxes, matrices = image_shape(x), start.fixed(1), []
    for axis, length in enumerate((height, width)):
        first, step, n = (part.gather(axis, 2).unsqueeze(2, 3) for part in (start, cell, counts))
        turn = np.arange(-(-length // size))
        points = (first + step * (np.arange(size)[:, None] + (turn + offset) / n)).clip(0, length - 1)
        weights = (1 - abs(points.unsqueeze(4) - np.arange(length))).maximum(0)
        matrices.append((n > turn).unsqueeze(4).where(weights, 0).reduce("Sum", 3) / n)
    lines = matrices[0].reshape([-1, boxes * size, height]) @ x.cast(np.float32).move_axis(1, 2).reshape(
        [-1, height, channels * width]
    )
    crops = lines.reshape([-1, boxes, size * channels, width]) @ matrices[1].move_axis(2, 3)
    return crops.reshape([-1, boxes, size, channels, size]).move_axis(3, 2)
