"""NVIDIA's stock plugins as standard ONNX ops. docs/migrating-from-uff.md lists them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from migrate.frontends.uff.graph import UffNode
from migrate.frontends.uff.plugin_fields import CORNER, CORNER_SIZE, TF_CENTER, Grid, Nms, Selection
from rewrites.ir.errors import ShapeError, UnsupportedError
from rewrites.ir.values import Value, count
from rewrites.legalise.detections import LOWEST, Detections, Rule, detect, rows_at


def grid_anchors(node: UffNode) -> list[np.ndarray]:
    """Return [1, 2, anchors * 4, 1] for each feature map: the corners, then the variances."""
    grid = Grid.of(node)
    scales = [*np.linspace(grid.min_size, grid.max_size, len(grid.maps)), 1.0]
    results = []
    for layer, (height, width) in enumerate(grid.maps):
        if layer:
            ratios = np.array([*grid.ratios, 1.0])
            sizes = np.array([scales[layer]] * len(grid.ratios) + [np.sqrt(scales[layer] * scales[layer + 1])])
        else:
            ratios, sizes = np.array(grid.ratios[:3]), np.array([0.1, scales[0], scales[0]])
        halves = np.stack([sizes * np.sqrt(ratios), sizes / np.sqrt(ratios)], -1) / 2
        centres = np.stack(np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height), -1)
        corners = np.concatenate([centres[:, :, None] - halves, centres[:, :, None] + halves], -1)
        planes = np.stack([corners, np.broadcast_to(grid.variances, corners.shape)])
        results.append(planes.reshape(1, 2, -1, 1).astype(np.float32))
    return results


def _flatten_concat(node: UffNode, *inputs: Value) -> Value:
    b, axis = inputs[0].builder, node.integer("axis", 1)
    if axis not in (1, 2, 3):
        raise ShapeError(f"its axis is {axis}, and not 1, 2 or 3")
    parts = inputs if axis == 1 else [b.concat(inputs, axis)]
    flat = b.concat([x.reshape([x.size(0), count(x.sizes[1:])]) for x in parts], 1)
    return flat.unsqueeze(*(other for other in (1, 2, 3) if other != axis))


def _count_priors(nms: Nms, inputs: Sequence[Value]) -> int:
    def priors(order: Sequence[int]) -> int | None:
        sizes = [size for index in order if isinstance(size := count(inputs[index].sizes[1:]), int)]
        if len(sizes) < 3 or inputs[order[2]].shape[1:2] != (2,):
            return None
        number = sizes[2] // 8
        wanted = [number * 4 * (1 if nms.shared else nms.classes), number * nms.classes, number * 8]
        return number if sizes == wanted else None

    if (found := priors(nms.order)) is not None:
        return found
    fitting = [list(order) for order in itertools.permutations(range(min(len(inputs), 8)), 3) if priors(order)]
    raise UnsupportedError(
        f"with inputOrder={nms.order} and numClasses={nms.classes}, its inputs {[list(x.shape) for x in inputs]} are "
        "not locations, confidences and priors of one fixed size; "
        + (f"inputOrder={fitting[0]} would fit" if fitting else "check numClasses, featureMapShapes and the image size")
    )


def _decoded(nms: Nms, offsets: Value, priors: Value) -> Value:
    """Return the boxes as [images, priors, 1 or classes, 4]: xmin, ymin, xmax, ymax."""
    corners, variances = (priors.gather(plane, 1).unsqueeze(2) for plane in (0, 1))
    low, high = corners.gather([0, 1, 0, 1], 3), corners.gather([2, 3, 2, 3], 3)

    def scaled(sides: list[int]) -> Value:
        own = offsets.gather([side ^ 1 for side in sides] if nms.code == TF_CENTER else sides, 3)
        return own * variances.gather(sides, 3) if nms.uses_variances else own

    if nms.code in (CORNER, CORNER_SIZE):
        return corners + scaled([0, 1, 2, 3]) * (1 if nms.code == CORNER else high - low)
    # All four sides come from one formula, which TensorRT makes one kernel of.
    centre = (low + high) / 2 + scaled([0, 1, 0, 1]) * (high - low)
    return centre + scaled([2, 3, 2, 3]).apply("Exp") * (
        (high - low) * np.reshape([-0.5, -0.5, 0.5, 0.5], (1, 1, 1, 4))
    )


def _nms(node: UffNode, *inputs: Value) -> list[Value]:
    """Return the rows of image, class, score, xmin, ymin, xmax, ymax, and their number."""
    nms = Nms.of(node)
    number = _count_priors(nms, inputs)
    locations, scores, priors = (x.cast(np.float32) for x in nms.pick(inputs))
    b, images, priors = scores.builder, scores.size(0), priors.reshape([-1, 2, number, 4])
    offsets = locations.reshape([images, number, 1 if nms.shared else nms.classes, 4])
    boxes = _decoded(nms, offsets, priors.slice(0, 0, 1) if nms.first_priors else priors)
    found = select(nms, boxes, scores.reshape([images, number, nms.classes]))
    index = b.arange(images).cast(np.float32).reshape([-1, 1, 1, 1]).expand([images, 1, nms.rows, 1])
    columns = [index, found.classes.unsqueeze(1, 3), found.scores.unsqueeze(1, 3), found.boxes.unsqueeze(1)]
    return [b.concat(columns, 3), found.number.reshape([-1, 1, 1, 1])]


def select(nms: Selection, boxes: Value, scores: Value) -> Detections:
    """Choose among boxes [images, n, 1 or C, 4] with scores [images, n, C]."""
    rule = Rule(**{field.name: getattr(nms, field.name) for field in fields(Rule)})
    return detect(boxes, scores, rule, None if nms.normalised else partial(_suppress_in_pixels, nms))


def _suppress_in_pixels(nms: Selection, boxes: Value, scores: Value) -> tuple[Value, Value]:
    """Take a box in each step. The plugin's overlap is not the plain overlap of any boxes."""
    b, (first, second) = boxes.builder, boxes.split([2, 2], 2)
    corners = b.concat([first.minimum(second), first.maximum(second)], 2)

    def area(sides: Value) -> Value:
        return sides.gather(0, 2) * sides.gather(1, 2)

    def step(_: Value, state: list[Value]) -> tuple[None, list[Value], list[Value]]:
        score, index = state[0].top_k(1)
        (low, high), (own_low, own_high) = corners.split([2, 2], 2), rows_at(corners, index).split([2, 2], 2)
        sides = high.minimum(own_high) - low.maximum(own_low)
        common = area((sides.reduce("Min", 2, True) < 0).where(0, sides) + int(nms.widens_overlap))
        overlap = common / (area(high - low + 1) + area(own_high - own_low + 1) - common)
        is_out = (overlap > nms.iou_threshold) | index.eq(np.arange(scores.fixed(1)))
        return None, [is_out.where(LOWEST, state[0])], [index.squeeze(1), score.squeeze(1)]

    _, kept, picked = b.loop(min(scores.fixed(1), nms.rows), [scores], step)
    return kept.transpose([1, 0]), picked.transpose([1, 0])


def _resize_nearest(node: UffNode, x: Value) -> Value:
    scale, last = node.number("scale"), node.integer("channels_last")
    if x.rank != 4 or not 1 <= scale <= 1024:
        raise ShapeError(f"it enlarges images, and gets rank {x.rank} and scale {scale}")
    x = x.move_axis(3, 1) if last else x
    if scale.is_integer():
        modes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        x = x.apply("Resize", None, x.builder.constant([1, 1, scale, scale], np.float32), **modes)
    else:
        for axis in (2, 3):
            x = x.gather((np.arange(int(x.fixed(axis, "the image's size") * scale)) / scale).astype(np.int64), axis)
    return x.move_axis(1, 3) if last else x


def _clip(node: UffNode, x: Value) -> Value:
    return x.clip(node.number("clipMin"), node.number("clipMax"))


PLUGINS: dict[str, Callable[..., Any]] = {
    "_BatchTilePlugin_TRT": lambda node, x, one: one.expand([x.size(0), *one.sizes[1:]]),
    "_Clip_TRT": _clip,
    "_CustomClipPlugin": _clip,
    "_FlattenConcat_TRT": _flatten_concat,
    "_GridAnchorRect_TRT": grid_anchors,
    "_GridAnchor_TRT": grid_anchors,
    "_LReLU_TRT": lambda node, x: x.apply("LeakyRelu", alpha=node.number("negSlope")),
    "_NMS_TRT": _nms,
    "_ResizeNearest_TRT": _resize_nearest,
    "_SpecialSlice_TRT": lambda node, x: x.slice(-1, 0, 4),
}
