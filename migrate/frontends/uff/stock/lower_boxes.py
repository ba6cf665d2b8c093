"""The plugins that decode and suppress boxes, as standard ONNX ops. Mask R-CNN's boxes are y1, x1, y2, x2."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from migrate.frontends.uff.graph import UffNode
from migrate.frontends.uff.lower_plugins import select
from migrate.frontends.uff.plugin_fields import LARGEST_TOP_K
from migrate.frontends.uff.stock import fields
from migrate.frontends.uff.stock.fields import LARGEST_GROWTH, LOWEST_SCORE, MOST_BOXES, Rpn, Stage, bounded
from migrate.frontends.uff.stock.lower_layers import image_shape
from rewrites.ir.errors import ShapeError
from rewrites.ir.values import Value, count
from rewrites.legalise.detections import rows_at
from rewrites.legalise.suppression import suppress, suppress_by_class

LEVELS = range(2, 7)
LAST_PLACE = -1e6
"""Proposal keeps boxes that are too small, behind all others and in their own order."""


def as_rows(x: Value, rows: int, width: int, what: str) -> Value:
    """Return [images, rows, width], whatever axes of size 1 the tensor has."""
    if not isinstance(size := count(x.sizes[1:]), int) or size != rows * width:
        raise ShapeError(
            f"{what} should be {rows} x {width} numbers for each image, and have the shape {list(x.shape)}"
        )
    return x.cast(np.float32).reshape([-1, rows, width])


def batched_nms(node: UffNode, boxes: Value, scores: Value) -> list[Value]:
    """Return the number of detections, and their boxes, scores and classes."""
    selection, number = fields.batched_nms(node), boxes.fixed(1, "the number of boxes")
    kinds = 1 if selection.shared else selection.classes
    boxes = as_rows(boxes, number, kinds * 4, "the boxes").reshape([-1, number, kinds, 4])
    found = select(selection, boxes, as_rows(scores, number, selection.classes, "the scores"))
    return [found.number.squeeze(1), *found[1:]]


def _survivors(boxes: Value, scores: Value, rows: int, iou: float, floor: float, extra: int = 0) -> tuple[Value, Value]:
    """Return the boxes and scores that suppression leaves, padded with zeros. An inverted box overlaps nothing."""
    (low, high), limit = boxes.split([2, 2], 2), min(rows, scores.fixed(1))
    kept, scores, valid = suppress(low.builder.concat([low, (high + extra).maximum(low)], 2), scores, limit, iou, floor)
    boxes = valid.unsqueeze(2).where(rows_at(boxes, kept), 0)
    return boxes.pad_axis(1, 0, rows - limit), valid.where(scores, 0).pad_axis(1, 0, rows - limit)


def proposal(node: UffNode, scores: Value, deltas: Value) -> Value:
    rpn, (kinds, height, width), b = Rpn.of(node), image_shape(scores), scores.builder
    if kinds != len(rpn.sizes) * len(rpn.ratios) or image_shape(deltas) != (4 * kinds, height, width):
        wanted = len(rpn.sizes) * len(rpn.ratios)
        raise ShapeError(
            f"it has {wanted} anchors, the scores {list(scores.shape)} and the deltas {list(deltas.shape)}"
        )
    number, last = kinds * height * width, np.array(rpn.image[::-1]) - 1
    shapes = np.multiply.outer(rpn.sizes, np.power.outer(rpn.ratios, [0.5, -0.5])).reshape(kinds, 1, 2)
    centres = (np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).reshape(-1, 2) + 0.5) * rpn.stride
    shift, growth = deltas.cast(np.float32).reshape([-1, kinds, 4, height * width]).move_axis(2, 3).split([2, 2], 3)
    centre, half = shift * shapes + centres, growth.apply("Exp") * (shapes / 2)
    low, high = (corner.clip(0, last).reshape([-1, number, 2]) for corner in (centre - half, centre + half))
    is_large = (high - low).reduce("Min", 2) > rpn.smallest
    scores = is_large.where(scores.cast(np.float32).reshape([-1, number]), LAST_PLACE - np.arange(number))
    scores, best = scores.top_k(min(rpn.candidates, number))
    boxes, _ = _survivors(rows_at(b.concat([low, high], 2), best), scores, rpn.rows, rpn.iou_threshold, -np.inf, 1)
    return (boxes / np.tile(last, 2)).gather([1, 0, 3, 2], 2)


def _refined(stage: Stage, anchors: Value, deltas: Value, weights: Sequence[float]) -> Value:
    """In pixels, a box holds its last row and column, and its growth is limited."""
    extra, last = int(stage.in_pixels), np.array(stage.image * 2) - 1 if stage.in_pixels else 1
    (low, high), (shift, growth) = anchors.split([2, 2], 2), (deltas / np.array(weights)).split([2, 2], 2)
    size = high - low + extra
    grown = (growth.minimum(LARGEST_GROWTH) if stage.in_pixels else growth).apply("Exp") * size
    start = low + (shift + 0.5) * size - grown * 0.5
    return low.builder.concat([start, start + grown - extra], 2).clip(0, last)


def _grid(stage: Stage, level: int) -> list[range]:
    return [range(2**level // 2 * stage.in_pixels, size, 2**level) for size in stage.image]


def _count_anchors(stage: Stage, levels: Sequence[int]) -> int:
    return sum(3 * len(ys) * len(xs) for ys, xs in (_grid(stage, level) for level in levels))


def _anchors(stage: Stage, level: int) -> np.ndarray:
    centres = np.stack(np.meshgrid(*_grid(stage, level), indexing="ij"), -1).reshape(-1, 1, 2)
    shapes = np.array([[1, 1], [0.7, 1.4], [1.4, 0.7]]) if stage.in_pixels else np.power.outer([0.5, 1, 2], [-0.5, 0.5])
    halves = shapes * (4 * 2**level)
    corners = np.concatenate([centres - halves, centres + halves], 2).reshape(-1, 4)
    return corners if stage.in_pixels else (corners - [0, 0, 1, 1]) / (np.array(stage.image * 2) - 1)


def _proposed(node: UffNode, levels: Sequence[int], scores: Value, deltas: Value) -> tuple[Value, Value]:
    stage = Stage.of(node)
    number, size = _count_anchors(stage, levels), "with image_size=[3, {}, {}], ".format(*stage.image)
    deltas = as_rows(deltas, number, 4, f"{size}the deltas")
    scores = as_rows(scores, number, 1 if stage.in_pixels else 2, f"{size}the scores").gather(
        int(not stage.in_pixels), 2
    )
    scores, best = scores.top_k(min(bounded(node, "prenms_topk", LARGEST_TOP_K), number))
    anchors = scores.like(np.concatenate([_anchors(stage, level) for level in levels])).gather(best)
    boxes = _refined(stage, anchors, rows_at(deltas, best), [1] * 4 if stage.in_pixels else [10, 10, 5, 5])
    scores = (scores >= stage.score_threshold).where(scores, 0)
    return _survivors(boxes, scores, stage.rows, stage.iou_threshold, 0 if stage.in_pixels else LOWEST_SCORE)


def proposal_layer(node: UffNode, scores: Value, deltas: Value) -> Value:
    return _proposed(node, LEVELS, scores, deltas)[0]


def multilevel_proposals(node: UffNode, *inputs: Value) -> Value:
    """Each level has its deltas and then its scores, and is suppressed alone."""
    levels = zip(LEVELS, inputs[1::2], inputs[::2], strict=True)
    parts = zip(*(_proposed(node, [level], scores, deltas) for level, scores, deltas in levels), strict=True)
    boxes, scores = (inputs[0].builder.concat(part, 1) for part in parts)
    return rows_at(boxes, scores.top_k(Stage.of(node).rows)[1])


def detections(node: UffNode, deltas: Value, scores: Value, rois: Value) -> Value:
    """Return rows of box, class and score. Each proposal has its best class only; in TAO, never the background."""
    stage, classes, b = Stage.of(node), bounded(node, "num_classes", MOST_BOXES, 2), rois.builder
    number, first = rois.fixed(1, "the number of proposals"), int(stage.in_pixels)
    deltas = as_rows(deltas, number, classes * 4, "the deltas").reshape([-1, classes, 4])
    score, label = as_rows(scores, number, classes, "the scores").slice(2, first).top_k(1)
    label = label + first
    deltas = rows_at(deltas, label.reshape([-1, 1])).reshape([-1, number, 4])
    boxes = _refined(stage, as_rows(rois, number, 4, "the proposals"), deltas, [10, 10, 5, 5])
    low, high = boxes.split([2, 2], 2)
    outlines = b.concat([low, high.maximum(low)], 2).unsqueeze(2)
    by_class = (label.eq(np.arange(1, classes)) & (score >= stage.score_threshold)).where(score, 0)
    kept, column, best, valid = suppress_by_class(
        outlines, by_class, stage.rows, stage.rows, stage.iou_threshold, LOWEST_SCORE
    )
    rows = b.concat([rows_at(boxes, kept), (column + 1).cast(np.float32).unsqueeze(2), best.unsqueeze(2)], 2)
    return valid.unsqueeze(2).where(rows, np.array([0, 0, 0, 0, -1, 0]))
