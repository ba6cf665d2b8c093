"""The plugins' arithmetic in NumPy, a box or an element at a time. Nothing here is shared with the lowerings."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from migrate.frontends.uff.graph import UffNode
from migrate.frontends.uff.stock import evaluate_boxes, fields
from migrate.frontends.uff.stock.fields import EDGE_SLACK, Align, Priors, floats


def _normalise(node: UffNode, x: np.ndarray) -> np.ndarray:
    flat, weights = x.reshape(*x.shape[:2], -1), np.array(floats(node, "weights"), np.float32)
    squares = np.square(flat).sum((1, 2) if node.integer("acrossSpatial") else 1, keepdims=True)
    if node.integer("channelShared"):
        weights = weights[:1]
    elif node.integer("acrossSpatial"):
        weights = np.reciprocal(weights)
    return (flat * weights[:, None] / np.sqrt(squares + node.number("eps"))).reshape(x.shape)


def _normalise_instances(node: UffNode, x: np.ndarray) -> np.ndarray:
    y, scales, bias = np.empty_like(x), floats(node, "scales"), floats(node, "bias")
    for image, channel in np.ndindex(x.shape[:2]):
        plane = x[image, channel].astype(np.float64)
        standard = (plane - plane.mean()) / np.sqrt(plane.var() + node.number("epsilon", 0.0))
        y[image, channel] = standard * scales[channel] + bias[channel]
    return np.where(y < 0, y * node.number("alpha", 0.0), y) if node.integer("relu", 0) > 0 else y


def _reorganise(node: UffNode, x: np.ndarray) -> np.ndarray:
    (n, c, h, w), s = x.shape, node.integer("stride")
    channel, row, column = np.indices((c, h, w))
    offset, source = np.divmod(channel, c // s**2)
    places = (source * h * s + row * s + offset // s) * w * s + column * s + offset % s
    return x.reshape(n, -1)[:, places].reshape(n, c * s**2, h // s, w // s)


def _region(node: UffNode, x: np.ndarray) -> np.ndarray:
    y, each = x.copy(), 5 + node.integer("classes")
    for first in range(0, node.integer("num") * each, each):
        squashed, logits = [first, first + 1, first + 4], x[:, first + 5 : first + each]
        powers = np.exp(logits - logits.max(1, keepdims=True))
        y[:, squashed] = 1 / (1 + np.exp(-x[:, squashed]))
        y[:, first + 5 : first + each] = powers / powers.sum(1, keepdims=True)
    return y


def _prior_boxes(node: UffNode, features: np.ndarray, image: np.ndarray) -> list[np.ndarray]:
    priors = Priors.of(node, (features.shape[2], features.shape[3]), (image.shape[2], image.shape[3]))
    ratios, shapes, corners = list[float](), [], []
    for ratio in priors.ratios:
        if not any(abs(ratio - known) < 1e-6 for known in (1, *ratios)):
            ratios += [ratio, 1 / ratio] if priors.flips else [ratio]
    for size, larger in itertools.zip_longest(priors.smallest, priors.largest):
        shapes += [(size, size)] if larger is None else [(size, size), (math.sqrt(size * larger),) * 2]
        shapes += [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios]
    height, width = priors.image
    for (row, column), (w, h) in itertools.product(np.ndindex(features.shape[2:]), shapes):
        x, y = (column + priors.offset) * priors.step[1], (row + priors.offset) * priors.step[0]
        corners += [(x - w / 2) / width, (y - h / 2) / height, (x + w / 2) / width, (y + h / 2) / height]
    planes = [np.clip(corners, 0, 1) if priors.clips else corners, priors.variances * (len(corners) // 4)]
    return [np.array(planes, np.float32)[None, :, :, None]]


def _bilinear(planes: np.ndarray, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
    """Interpolate [C, H, W] at each pair of a y and an x. Points outside take the nearest edge."""
    (y, top, bottom), (x, left, right) = (
        (at, np.floor(at).astype(int), np.ceil(at).astype(int))
        for at in (np.nan_to_num(ys).clip(0, planes.shape[1] - 1), np.nan_to_num(xs).clip(0, planes.shape[2] - 1))
    )
    rows, columns = ((top, 1 - y + top), (bottom, y - top)), ((left, 1 - x + left), (right, x - left))
    corners = [planes[:, i[:, None], j] * np.outer(a, b) for (i, a), (j, b) in itertools.product(rows, columns)]
    return np.asarray(np.sum(corners, 0), np.float32)


def _each_box(crop: Callable[[int, Sequence[float]], np.ndarray], boxes: np.ndarray) -> list[np.ndarray]:
    images = enumerate(boxes.reshape(len(boxes), -1, 4).tolist())
    return [np.array([[crop(image, box) for box in listed] for image, listed in images], np.float32)]


def _crop_and_resize(node: UffNode, x: np.ndarray, boxes: np.ndarray) -> list[np.ndarray]:
    def crop(image: int, box: Sequence[float]) -> np.ndarray:
        points, inside = [], []
        for low, high, n, length in zip(box[:2], box[2:], fields.crop_size(node), x.shape[2:], strict=True):
            points.append((np.linspace(low, high, n) if n > 1 else np.array([low + high]) / 2) * (length - 1))
            inside.append(np.abs(points[-1] - points[-1].clip(0, length - 1)) <= EDGE_SLACK)
        return np.where(np.outer(*inside), _bilinear(x[image], *points), 0)

    return _each_box(crop, boxes)


def _level(area: float, threshold: float, last: int) -> int:
    level = 0
    while level < last and area > threshold:
        level, threshold = level + 1, threshold * 4
    return level


def _multilevel_crops(node: UffNode, boxes: np.ndarray, *maps: np.ndarray) -> list[np.ndarray]:
    size, (height, width) = fields.multilevel_crop(node)

    def crop(image: int, box: Sequence[float]) -> np.ndarray:
        y1, x1, y2, x2 = box
        if not (0 <= y1 < y2 <= height and 0 <= x1 < x2 <= width):
            return np.zeros((maps[0].shape[1], size, size))
        level = _level((y2 - y1) * (x2 - x1), 224 * 224 / 4, 4)
        ys, xs = (np.linspace(*ends, 2 * size + 1)[1::2] / 2 ** (level + 2) for ends in ((y1, y2), (x1, x2)))
        return _bilinear(maps[level][image], ys, xs)

    return _each_box(crop, boxes)


def _pyramid_align(node: UffNode, boxes: np.ndarray, *maps: np.ndarray) -> list[np.ndarray]:
    align = Align.of(node)

    def points(low: float, high: float, length: int) -> np.ndarray:
        """Return [cells, samples] along one axis."""
        if align.transform == -1:
            start, end, cells = low * (length - 1), high * (length - 1), align.size - 1
        else:
            shift = 0.5 if align.transform == 2 else 0
            start, end, cells = low * length - shift, high * length - shift, align.size
        n = align.samples or max(1, math.ceil((end - start) / align.size))
        within = (np.arange(n) + (0.5 if align.transform in (1, 2) else 0)) / n
        return start + (end - start) / cells * np.add.outer(np.arange(align.size), within)

    def crop(image: int, box: Sequence[float]) -> np.ndarray:
        sides = np.sort([box[0::2], box[1::2]] if align.y_first else [box[1::2], box[0::2]])
        sides = (sides / np.c_[list(align.image)] if align.in_pixels else sides).clip(0, 1)
        area = math.prod(high - low + align.plus_one / n for (low, high), n in zip(sides, align.image, strict=True))
        planes = maps[_level(area, align.first_area, 3)][image]
        ys, xs = (points(low, high, n) for (low, high), n in zip(sides, planes.shape[1:], strict=True))
        return _bilinear(planes, ys.ravel(), xs.ravel()).reshape(-1, *ys.shape, *xs.shape).mean((2, 4))

    return _each_box(crop, boxes)


STOCK: dict[str, Callable[..., Any]] = {
    "_BatchedNMS_TRT": evaluate_boxes.batched_nms,
    "_CropAndResize": _crop_and_resize,
    "_DetectionLayer_TRT": evaluate_boxes.detections,
    "_GenerateDetection_TRT": evaluate_boxes.detections,
    "_InstanceNormalization_TRT": _normalise_instances,
    "_MultilevelCropAndResize_TRT": _multilevel_crops,
    "_MultilevelProposeROI_TRT": evaluate_boxes.multilevel_proposals,
    "_Normalize_TRT": _normalise,
    "_PriorBox_TRT": _prior_boxes,
    "_Proposal": evaluate_boxes.proposal,
    "_ProposalLayer_TRT": evaluate_boxes.proposal_layer,
    "_PyramidROIAlign_TRT": _pyramid_align,
    "_Region_TRT": _region,
    "_Reorg_TRT": _reorganise,
}
