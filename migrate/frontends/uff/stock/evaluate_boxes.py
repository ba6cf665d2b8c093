"""The plugins that decode and suppress boxes, in NumPy and image by image. Nothing is shared with the lowerings."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from migrate.frontends.uff.evaluate_plugins import selected
from migrate.frontends.uff.graph import UffNode
from migrate.frontends.uff.stock import fields
from migrate.frontends.uff.stock.fields import LARGEST_GROWTH, LOWEST_SCORE, Rpn, Stage


def batched_nms(node: UffNode, boxes: np.ndarray, scores: np.ndarray) -> list[np.ndarray]:
    selection, number = fields.batched_nms(node), boxes.shape[1]
    pairs = zip(boxes.reshape(len(boxes), number, -1, 4), scores.reshape(len(boxes), number, -1), strict=True)
    found = [selected(selection, *pair) for pair in pairs]
    table = _padded(found, selection.rows, [-1, 0, 0, 0, 0, 0])
    return [np.array(list(map(len, found)), np.int32), table[..., 2:], table[..., 1], table[..., 0]]


def _padded(images: Sequence[np.ndarray], rows: int, unused: Sequence[float]) -> np.ndarray:
    table = np.tile(np.array(unused, np.float32), (len(images), rows, 1))
    for target, found in zip(table, images, strict=True):
        target[: len(found)] = found[:rows]
    return table


def _best_first(scores: np.ndarray) -> np.ndarray:
    return np.argsort(-scores, kind="stable")


def _greedy(boxes: np.ndarray, order: np.ndarray, iou: float, most: int, extra: int = 0) -> list[int]:
    """Take the boxes in this order, unless an earlier one overlaps them too much."""
    areas, kept = (boxes[:, 2:] - boxes[:, :2] + extra).prod(1), list[int]()
    while len(order) and len(kept) < most:
        best, order = order[0], order[1:]
        kept.append(best)
        sides = np.minimum(boxes[order, 2:], boxes[best, 2:]) - np.maximum(boxes[order, :2], boxes[best, :2]) + extra
        common = sides.clip(min=0).prod(1)
        order = order[~(common / (areas[order] + areas[best] - common) > iou)]
    return kept


def proposal(node: UffNode, all_scores: np.ndarray, all_deltas: np.ndarray) -> list[np.ndarray]:
    rpn, found = Rpn.of(node), []
    bottom, right = rpn.image[0] - 1, rpn.image[1] - 1
    row, column = np.indices(all_scores.shape[2:]) + 0.5
    for scores, deltas in zip(all_scores, all_deltas, strict=True):
        parts = []
        for kind, (size, ratio) in enumerate(itertools.product(rpn.sizes, rpn.ratios)):
            (tx, ty, tw, th), w, h = deltas[4 * kind : 4 * kind + 4], size * math.sqrt(ratio), size / math.sqrt(ratio)
            x, y, w, h = column * rpn.stride + w * tx, row * rpn.stride + h * ty, w * np.exp(tw), h * np.exp(th)
            parts.append(np.stack([y - h / 2, x - w / 2, y + h / 2, x + w / 2], -1))
        boxes = np.reshape(parts, (-1, 4)).clip(0, [bottom, right, bottom, right])
        is_small = (boxes[:, 2:] - boxes[:, :2] <= rpn.smallest).any(1)
        order = _best_first(np.where(is_small, -np.inf, scores.ravel()))[: rpn.candidates]
        found.append(boxes[_greedy(boxes, order, rpn.iou_threshold, rpn.rows, 1)] / [bottom, right, bottom, right])
    return [_padded(found, rpn.rows, [0] * 4)]


def _moved(boxes: np.ndarray, deltas: np.ndarray) -> np.ndarray:
    """Apply the sample's deltas to normalised boxes."""
    (y1, x1, y2, x2), (dy, dx, dh, dw) = boxes.T, (deltas * [0.1, 0.1, 0.2, 0.2]).T
    y, x = (y1 + y2) / 2 + dy * (y2 - y1), (x1 + x2) / 2 + dx * (x2 - x1)
    h, w = (y2 - y1) * np.exp(dh), (x2 - x1) * np.exp(dw)
    return np.stack([y - h / 2, x - w / 2, y + h / 2, x + w / 2], 1).clip(0, 1)


def _moved_pixels(boxes: np.ndarray, deltas: np.ndarray, image: tuple[int, int]) -> np.ndarray:
    (y1, x1, y2, x2), (dy, dx, dh, dw) = boxes.T, deltas.T
    h, w = y2 - y1 + 1, x2 - x1 + 1
    y, x = y1 + h / 2 + dy * h, x1 + w / 2 + dx * w
    h, w = h * np.exp(dh.clip(max=LARGEST_GROWTH)), w * np.exp(dw.clip(max=LARGEST_GROWTH))
    return np.stack([y - h / 2, x - w / 2, y + h / 2 - 1, x + w / 2 - 1], 1).clip(0, np.tile(image, 2) - 1)


def _anchors(image: tuple[int, int], stride: int, first: int, shapes: Iterable[tuple[float, float]]) -> np.ndarray:
    places = itertools.product(range(first, image[0], stride), range(first, image[1], stride), shapes)
    return np.array([(y - h / 2, x - w / 2, y + h / 2, x + w / 2) for y, x, (h, w) in places]).reshape(-1, 4)


def proposal_layer(node: UffNode, all_scores: np.ndarray, all_deltas: np.ndarray) -> list[np.ndarray]:
    stage, found = Stage.of(node), []
    levels = [
        _anchors(stage.image, stride, 0, [(scale / math.sqrt(r), scale * math.sqrt(r)) for r in (0.5, 1, 2)])
        for stride, scale in ((4, 32), (8, 64), (16, 128), (32, 256), (64, 512))
    ]
    anchors = (np.concatenate(levels) - [0, 0, 1, 1]) / (np.tile(stage.image, 2) - 1)
    for pairs, deltas in zip(all_scores, all_deltas, strict=True):
        scores, boxes = pairs.reshape(len(anchors), 2)[:, 1], _moved(anchors, deltas.reshape(-1, 4))
        kept = _greedy(boxes, _best_first(scores)[: node.integer("prenms_topk")], stage.iou_threshold, stage.rows)
        found.append(boxes[kept][scores[kept] > LOWEST_SCORE])
    return [_padded(found, stage.rows, [0] * 4)]


def multilevel_proposals(node: UffNode, *inputs: np.ndarray) -> list[np.ndarray]:
    stage, images = Stage.of(node), list[list[np.ndarray]]([] for _ in inputs[0])
    for index, stride in enumerate((4, 8, 16, 32, 64)):
        shapes = [(8 * stride * h, 8 * stride * w) for w, h in ((1, 1), (1.4, 0.7), (0.7, 1.4))]
        anchors = _anchors(stage.image, stride, stride // 2, shapes)
        for parts, deltas, column in zip(images, inputs[2 * index], inputs[2 * index + 1], strict=True):
            scores, boxes = column.ravel(), _moved_pixels(anchors, deltas.reshape(-1, 4), stage.image)
            order = _best_first(scores)[: node.integer("prenms_topk")]
            order = order[(scores[order] >= np.float32(stage.score_threshold)) & (scores[order] > 0)]
            parts.append(np.column_stack([boxes, scores])[_greedy(boxes, order, stage.iou_threshold, stage.rows)])
    found = [rows[_best_first(rows[:, 4]), :4] for rows in map(np.concatenate, images)]
    return [_padded(found, stage.rows, [0] * 4)]


def detections(node: UffNode, *inputs: np.ndarray) -> list[np.ndarray]:
    stage, classes, found = Stage.of(node), node.integer("num_classes"), []
    for deltas, table, rois in zip(*inputs, strict=True):
        table, rois = table.reshape(-1, classes), rois.reshape(-1, 4)
        labels, each = table[:, 1:].argmax(1) + 1 if stage.in_pixels else table.argmax(1), np.arange(len(rois))
        scores, own = table[each, labels], deltas.reshape(-1, classes, 4)[each, labels]
        boxes = _moved_pixels(rois, own / [10, 10, 5, 5], stage.image) if stage.in_pixels else _moved(rois, own)
        order, kept = _best_first(scores), []
        order = order[scores[order] >= np.float32(stage.score_threshold)]
        for label in range(1, classes):
            kept += _greedy(boxes, order[labels[order] == label], stage.iou_threshold, stage.rows)
        rows = np.column_stack([boxes, labels, scores])[kept]
        rows = rows[_best_first(rows[:, 5])]
        found.append(rows[rows[:, 5] > LOWEST_SCORE])
    return [_padded(found, stage.rows, [0, 0, 0, 0, -1, 0])]
