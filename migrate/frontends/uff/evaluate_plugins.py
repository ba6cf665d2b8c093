"""The arithmetic of NVIDIA's stock plugins in NumPy, box by box. Nothing here is shared with `lower_plugins`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from migrate.frontends.uff.graph import UffNode
from migrate.frontends.uff.plugin_fields import CENTER_SIZE, CORNER, CORNER_SIZE, Grid, Nms, Selection


def _grid_anchors(node: UffNode) -> list[np.ndarray]:
    grid = Grid.of(node)
    last = len(grid.maps) - 1

    def scale(layer: int) -> float:
        return 1.0 if layer > last else grid.min_size + (grid.max_size - grid.min_size) * layer / last

    results = []
    for layer, (height, width) in enumerate(grid.maps):
        kinds = [(scale(layer), ratio) for ratio in grid.ratios] + [(math.sqrt(scale(layer) * scale(layer + 1)), 1.0)]
        if layer == 0:
            kinds = [(0.1, grid.ratios[0]), *kinds[1:3]]
        corners = []
        for row, column, (size, ratio) in itertools.product(range(height), range(width), kinds):
            x, y, w, h = (column + 0.5) / width, (row + 0.5) / height, size * ratio**0.5, size / ratio**0.5
            corners += [x - w / 2, y - h / 2, x + w / 2, y + h / 2]
        results.append(np.array([corners, grid.variances * (len(corners) // 4)], np.float32)[None, :, :, None])
    return results


def _flatten_concat(node: UffNode, *inputs: np.ndarray) -> np.ndarray:
    axis = node.integer("axis", 1)
    joined = np.concatenate([x.reshape(len(x), -1) for x in inputs] if axis == 1 else inputs, axis)
    return np.moveaxis(joined.reshape(len(joined), -1, 1, 1), 1, axis)


def decode(nms: Nms, t: np.ndarray, priors: np.ndarray, variances: np.ndarray) -> np.ndarray:
    v = variances if nms.uses_variances else np.ones_like(variances)
    pw, ph = priors[:, 2] - priors[:, 0], priors[:, 3] - priors[:, 1]
    if nms.code == CORNER:
        return priors + v * t
    if nms.code == CORNER_SIZE:
        return priors + v * t * np.stack([pw, ph, pw, ph], 1)
    if nms.code == CENTER_SIZE:
        tx, ty, tw, th = t.T
    else:
        ty, tx, th, tw = t.T
    x, y = priors[:, 0] + pw / 2 + v[:, 0] * tx * pw, priors[:, 1] + ph / 2 + v[:, 1] * ty * ph
    w, h = pw * np.exp(v[:, 2] * tw), ph * np.exp(v[:, 3] * th)
    return np.stack([x - w / 2, y - h / 2, x + w / 2, y + h / 2], 1)


def _overlaps(nms: Selection, boxes: np.ndarray) -> np.ndarray:
    """Return the IoU of each pair. A box may be given by any two opposite corners."""
    low, high = np.sort(boxes.reshape(-1, 2, 2), 1).swapaxes(0, 1)
    areas = (high - low + (not nms.normalised)).prod(1)
    sides = np.minimum(high[:, None], high) - np.maximum(low[:, None], low)
    sides[(sides < 0).any(2)] = 0
    common = (sides + (nms.widens_overlap and not nms.normalised)).prod(2)
    return np.where(common > 0, common / (areas[:, None] + areas - common), 0)


def selected(nms: Selection, all_boxes: np.ndarray, raw: np.ndarray) -> np.ndarray:
    """Return one image's rows of class, score and box, of boxes [n, 1 or classes, 4] and scores [n, classes]."""
    scores, found = 1 / (1 + np.exp(-raw)) if nms.sigmoid else raw, []
    for label in (label for label in range(nms.classes) if label != nms.background):
        best = np.argsort(-raw[:, label], kind="stable")[: nms.candidates]
        best = best[scores[best, label] > nms.score_threshold]
        boxes = all_boxes[best, 0 if nms.shared else label]
        clashes, alive = _overlaps(nms, boxes) > nms.iou_threshold, np.ones(len(best), bool)
        for index, prior in enumerate(best):
            if alive[index]:
                found.append([label, scores[prior, label], *(boxes[index].clip(0, 1) if nms.clips else boxes[index])])
                alive &= ~clashes[index]
    return np.reshape(sorted(found, key=lambda row: -row[1])[: nms.rows], (-1, 6))


def _nms(node: UffNode, *inputs: np.ndarray) -> list[np.ndarray]:
    nms = Nms.of(node)
    locations, confidences, all_priors = nms.pick(inputs)
    table = np.zeros((len(confidences), 1, nms.rows, 7), np.float32)
    counts = np.zeros((len(confidences), 1, 1, 1), np.int32)
    for image, flat in enumerate(confidences):
        priors, variances = all_priors[0 if nms.first_priors else image % len(all_priors)].reshape(2, -1, 4)
        offsets = locations[image].reshape(len(priors), -1, 4).swapaxes(0, 1)
        boxes = np.stack([decode(nms, own, priors, variances) for own in offsets], 1)
        found = selected(nms, boxes, flat.reshape(len(priors), nms.classes))
        table[image, 0, :, :2], counts[image] = (image, -1), len(found)
        table[image, 0, : len(found), 1:] = found
    return [table, counts]


def _resize_nearest(node: UffNode, x: np.ndarray) -> np.ndarray:
    scale = node.number("scale")
    for axis in (1, 2) if node.integer("channels_last") else (2, 3):
        x = x.take([math.floor(index / scale) for index in range(math.floor(x.shape[axis] * scale))], axis)
    return x


def _clip(node: UffNode, x: np.ndarray) -> np.ndarray:
    return np.clip(x, node.number("clipMin"), node.number("clipMax"))


PLUGINS: dict[str, Callable[..., Any]] = {
    "_BatchTilePlugin_TRT": lambda node, x, one: np.repeat(one, len(x), 0),
    "_Clip_TRT": _clip,
    "_CustomClipPlugin": _clip,
    "_FlattenConcat_TRT": _flatten_concat,
    "_GridAnchorRect_TRT": _grid_anchors,
    "_GridAnchor_TRT": _grid_anchors,
    "_LReLU_TRT": lambda node, x: np.where(x > 0, x, x * node.number("negSlope")),
    "_NMS_TRT": _nms,
    "_ResizeNearest_TRT": _resize_nearest,
    "_SpecialSlice_TRT": lambda node, x: x[..., :4],
}
