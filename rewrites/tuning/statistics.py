"""Means over an image, rewritten so that TensorRT-RTX generates better kernels for them."""

from __future__ import annotations

import math

import numpy as np

from rewrites.driver import Outcome, rewrite
from rewrites.fuse.matching import has_own_weights
from rewrites.ir.values import Node, Value

LARGE_IMAGE = 1 << 15
"""From about this size on, TensorRT gives up its norm kernel for two slow reductions."""
STRIP = 4096
"""So many values stay in registers while both their mean and their variance are taken."""
MOST_POOLED = 8
MOST_PRODUCTS, FEWEST_TERMS = 1 << 21, 8


@rewrite("InstanceNormalization")
def normalise_in_strips(node: Node) -> Outcome:
    """Replace the InstanceNormalization of a large image or a whole batch with moments of strips -> Mul -> Add."""
    if node.x.rank != 4 or not node.x.static:
        return None
    if (batch := _stacked(node.x)) is None:
        return _normalised(node.x, node, False) if node.x.fixed(2) * node.x.fixed(3) >= LARGE_IMAGE else None
    y = _normalised(batch.move_axis(-1, 1), node, True).move_axis(1, -1)
    return y.reshape(node.x.move_axis(1, -1).sizes).move_axis(-1, 1)


def _stacked(x: Value) -> Value | None:
    """Return the channels-last batch whose images x holds one below the other."""
    turn = x.made_by("Transpose")
    stack = turn.x.made_by("Reshape") if turn and turn.attrs["perm"] == [0, 3, 1, 2] and x.shape[0] == 1 else None
    return stack.x if stack and stack.x.rank == 4 and stack.x.static and stack.x.shape[3] == x.shape[1] else None


def _normalised(x: Value, norm: Node, is_one_image: bool) -> Value:
    """Normalise x. Its variance is the mean of the strips' variances plus that of their means, so nothing cancels."""
    spread = x.made_by("DepthToSpace")
    source = spread.x if spread and spread.attrs.get("mode", "DCR") == "DCR" else x  # The same values, unmoved.
    batch, channels, rows, columns = x.fixed(0), x.fixed(1), source.fixed(2), source.fixed(3)
    tall = max(n for n in range(1, max(STRIP // columns, 1) + 1) if rows % n == 0)
    strips = source.reshape([batch, -1, channels, rows // tall, tall * columns]).cast(np.float32)
    means = strips.reduce("Mean", 4, keep=True)
    variances = ((strips - means) * (strips - means)).reduce("Mean", 4, keep=True)
    axes = [0, 1, 3, 4] if is_one_image else [1, 3, 4]
    mean = means.reduce("Mean", axes)
    apart = means - mean.reshape([-1, 1, channels, 1, 1])
    variance = (variances + apart * apart).reduce("Mean", axes)
    mean, variance, gain, shift = (
        v.cast(np.float32).reshape([-1, channels, 1, 1]) for v in (mean, variance, *norm.inputs[1:])
    )
    scale = gain / (variance + norm.attrs.get("epsilon", 1e-5)).apply("Sqrt")
    return ((x.cast(np.float32) - mean) * scale + shift).cast(x.dtype)


@rewrite("ReduceMean", sweeps=1)
def pool_before_mean(node: Node) -> Outcome:
    """Put an AveragePool before the Mean in Conv -> swish -> Mean[2, 3].

    Otherwise TensorRT takes the activation out of the convolution's kernel, and computes it twice, slowly.
    """
    x, gated = node.x, node.x.made_by("Mul")
    if gated is None or x.rank != 4 or node.axes != [2, 3] or not all(isinstance(n, int) for n in x.shape[2:]):
        return None
    if not any(factor.made_by("Conv") for factor in gated.inputs):
        return None
    rows, columns = ([n for n in range(1, MOST_POOLED + 1) if x.fixed(axis) % n == 0] for axis in (2, 3))
    window = max(([i, j] for i in rows for j in columns if i * j <= MOST_POOLED), key=math.prod)
    if window == [1, 1]:
        return None
    return x.apply("AveragePool", kernel_shape=window, strides=window).apply(node.op, *node.args[1:], **node.attrs)


@rewrite("MatMul")
def sum_small_products(node: Node) -> Outcome:
    """Replace a small MatMul in a squeeze-and-excitation gate with Mul -> Sum, which fuses with its neighbours."""
    x, w = node.x, node.inputs[1]
    if w.rank != 2 or not has_own_weights(node) or not x.static or x.rank != 4 or x.shape[1:3] != (1, 1):
        return None
    if x.fixed(0) * w.array().size > MOST_PRODUCTS or w.fixed(0) < FEWEST_TERMS or not x.is_float:
        return None
    products = x.reshape([x.fixed(0), 1, -1]).cast(np.float32) * np.ascontiguousarray(w.array().T)
    return products.reduce("Sum", 2).cast(x.dtype).reshape(node.y.sizes)
