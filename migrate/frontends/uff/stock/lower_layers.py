"""The plugins that are one layer of a network, as standard ONNX ops. Images are NCHW."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from migrate.frontends.uff.graph import UffNode
from migrate.frontends.uff.plugin_fields import MOST_ANCHORS
from migrate.frontends.uff.stock.fields import LARGEST_CROP, MOST_BOXES, Priors, bounded, floats
from rewrites.ir.errors import ShapeError
from rewrites.ir.values import Value


def image_shape(x: Value) -> tuple[int, int, int]:
    if x.rank != 4:
        raise ShapeError(f"it takes a batch of images, of rank 4, and gets rank {x.rank}")
    channels, height, width = (x.fixed(axis, "the size of a plugin's image") for axis in (1, 2, 3))
    return channels, height, width


def _per_channel(x: Value, numbers: Sequence[float], key: str) -> Value:
    if x.rank < 3 or len(numbers) != x.fixed(1, "the number of channels"):
        raise ShapeError(f"it has {len(numbers)} {key} for the channels of {list(x.shape)}")
    return x.like(numbers).along(1, x.rank)


def normalise(node: UffNode, x: Value) -> Value:
    weights, axes = floats(node, "weights"), range(1, x.rank if node.integer("acrossSpatial") else 2)
    scale = weights[0] if node.integer("channelShared") else _per_channel(x, weights, "weights")
    y = x / ((x * x).reduce("Sum", axes, True) + node.number("eps")).apply("Sqrt")
    divides = node.integer("acrossSpatial") and not node.integer("channelShared")  # The plugin does, unlike Caffe.
    return y / scale if divides else y * scale


def normalise_instances(node: UffNode, x: Value) -> Value:
    scales, bias = (_per_channel(x, floats(node, key), key) for key in ("scales", "bias"))
    x = x - x.reduce("Mean", range(2, x.rank), True)
    deviation = ((x * x).reduce("Mean", range(2, x.rank), True) + node.number("epsilon", 0.0)).apply("Sqrt")
    y = x / deviation * scales + bias
    return y.apply("LeakyRelu", alpha=node.number("alpha", 0.0)) if node.integer("relu", 0) > 0 else y


def reorganise(node: UffNode, x: Value) -> Value:
    """Darknet's reorg is no space_to_depth: it reads the buffer as a larger image with fewer channels."""
    (c, h, w), s = image_shape(x), bounded(node, "stride", LARGEST_CROP)
    if c % (s * s) or h % s or w % s:
        raise ShapeError(f"stride={s} does not divide {list(x.shape)}")
    parts = x.reshape([-1, c // (s * s) * h, s, w, s])
    return parts.transpose([0, 2, 4, 1, 3]).reshape([-1, c * s * s, h // s, w // s])


def region(node: UffNode, x: Value) -> Value:
    (c, h, w), boxes, classes = image_shape(x), bounded(node, "num", MOST_BOXES), bounded(node, "classes", MOST_BOXES)
    if c != boxes * (bounded(node, "coords", 4, 4) + 1 + classes):
        raise ShapeError(f"{c} channels do not hold {boxes} boxes of {classes} classes")
    centre, size, presence, logits = x.reshape([-1, boxes, 5 + classes, h * w]).split([2, 2, 1, classes], 2)
    parts = centre.apply("Sigmoid"), size, presence.apply("Sigmoid"), logits.apply("Softmax", axis=2)
    return x.builder.concat(parts, 2).reshape([-1, c, h, w])


def prior_boxes(node: UffNode, features: Value, image: Value) -> np.ndarray:
    """Return [1, 2, priors * 4, 1]: the corners, then the variances."""
    priors = Priors.of(node, cells := image_shape(features)[1:], image_shape(image)[1:])
    ratios = [1.0]
    for ratio in priors.ratios:
        if np.abs(np.subtract(ratios, ratio)).min() >= 1e-6:
            ratios += [ratio, 1 / ratio][: 1 + priors.flips]
    sizes = np.multiply.outer(priors.smallest, np.power.outer(ratios, [0.5, -0.5]))
    if priors.largest:
        sizes = np.insert(sizes, 1, np.sqrt(np.multiply(priors.smallest, priors.largest))[:, None], 1)
    if cells[0] * cells[1] * sizes.size > 2 * MOST_ANCHORS:
        raise ShapeError(f"{list(features.shape)} would have an absurd number of priors")
    ys, xs = ((np.arange(n) + priors.offset) * step for n, step in zip(cells, priors.step, strict=True))
    centres, halves = np.stack(np.meshgrid(xs, ys), -1)[:, :, None], sizes.reshape(-1, 2) / 2
    corners = np.concatenate([centres - halves, centres + halves], -1) / (priors.image[::-1] * 2)
    planes = [corners.clip(0, 1) if priors.clips else corners, np.broadcast_to(priors.variances, corners.shape)]
    return np.reshape(planes, (1, 2, -1, 1)).astype(np.float32)
