"""Constant scales and shifts, folded into the weights of the layer before or after them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rewrites.driver import Outcome, Skipped, rewrite
from rewrites.fuse.matching import AFFINE, Affine, Window, affine_step, has_own_weights, per_axis, readers
from rewrites.ir import kinds
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.sizes import product
from rewrites.ir.values import Node, Value

NORMS = ("InstanceNormalization", "LayerNormalization")
LARGEST_SHIFT = 256
"""Centring by more is done first, as written: after a product, two large terms would cancel and leave few digits."""


@rewrite("BatchNormalization")
def spell_out_batch_norm(node: Node) -> Outcome:
    """Replace a BatchNormalization that has constant statistics with Mul -> Add, which fold like any others."""
    if node.attrs.get("training_mode") or len(node.outputs) > 1 or any(v.const is None for v in node.inputs[1:]):
        return None
    scale, shift, mean, variance = (value.array().astype(np.float64) for value in node.inputs[1:])
    with np.errstate(all="ignore"):
        factor, shape = scale / np.sqrt(variance + node.attrs.get("epsilon", 1e-5)), [-1] + [1] * (node.x.rank - 2)
        is_near_zero = (np.abs(mean * factor) <= LARGEST_SHIFT).all()  # False for a variance of 0, too.
    if not is_near_zero:
        return (node.x - mean.reshape(shape)) * factor.reshape(shape) + shift.reshape(shape)
    return node.x * factor.reshape(shape) + (shift - mean * factor).reshape(shape)


@rewrite(*AFFINE)
def fold_into_producer(node: Node) -> Outcome:
    """Fold a bias or a scale into the convolution, matrix product or norm before it, also across reshapes.

    Before: Conv[w] -> Add[C] -> Mul[C] -> Add[C].  After: Conv[w', b']
    """
    step, moves = affine_step(node), list[Node]()
    while step is not None and step.x.used_once and (move := step.x.made_by("Transpose", *kinds.RESHAPES)) is not None:
        step, moves = _before(move, step), [move, *moves]
    if step is None or step.x.node is None or not step.x.used_once:
        return None
    producer = step.x.node
    if producer.op in ("Conv", "ConvTranspose", *NORMS):
        y = _into_layer(producer, step)
    else:
        y = _into_product(producer, step, is_moved=bool(moves))
    for move in moves:
        y = y.apply(move.op, *move.args[1:], **move.attrs) if isinstance(y, Value) else y
    return y


def _before(move: Node, step: Affine) -> Affine | None:
    """Return the same map, applied before a transpose or a reshape."""

    def moved(array: np.ndarray) -> np.ndarray | None:
        if array.size == 1:
            return array.reshape(())
        array = array.reshape((1,) * (move.y.rank - array.ndim) + array.shape)
        if move.op == "Transpose":
            return array.transpose(np.argsort(move.attrs["perm"]))
        for axis in range(move.y.rank):  # The constant may vary only within what was the last axis.
            tail = move.y.shape[axis:]
            fixed = [size for size in tail if isinstance(size, int)]
            if move.x.rank and len(fixed) == len(tail) and product(tail) == move.x.shape[-1]:
                fits = all(size == 1 for size in array.shape[:axis])
                return np.broadcast_to(array.reshape(array.shape[axis:]), fixed).reshape(-1) if fits else None
        return None

    scale, shift = moved(step.scale), moved(step.shift)
    return None if scale is None or shift is None else Affine(move.x, scale, shift)


def _vectors(step: Affine, axis: int) -> tuple[np.ndarray, np.ndarray] | None:
    if not isinstance(size := step.x.shape[axis], int):
        return None
    scale, shift = (per_axis(array, axis, step.x.rank, size) for array in (step.scale, step.shift))
    return None if scale is None or shift is None else (scale, shift)


def _scaled(w: np.ndarray, factors: np.ndarray) -> np.ndarray:
    if (factors == 1).all():
        return w
    with np.errstate(all="ignore"):
        scaled = (w * factors.astype(np.promote_types(w.dtype, np.float32))).astype(w.dtype, copy=False)
    if not np.isfinite(scaled).all():
        raise UnsupportedError("the scaled weights would not be finite")
    return scaled


def _by_group(vector: np.ndarray, groups: int, kernel: np.ndarray) -> np.ndarray:
    """Spread a number per channel over a kernel whose second axis holds the channels of one group."""
    return vector.reshape([groups, -1] + [1] * (kernel.ndim - 2)).repeat(len(kernel) // groups, 0)


def _into_layer(layer: Node, step: Affine) -> Value | Skipped | None:
    is_layer_norm = layer.op == "LayerNormalization"
    if (vectors := _vectors(step, -1 if is_layer_norm else 1)) is None or len(layer.outputs) > 1:
        return None
    (scale, shift), (x, w), bias = vectors, layer.inputs[:2], layer.arg(2)
    if bias is not None and bias.const is None:
        return Skipped("the bias is computed at run time")
    if (scale != 1).any():
        if not has_own_weights(layer):
            return Skipped("the weights are shared, or computed at run time")
        kernel, groups = w.array(), layer.attrs.get("group", 1)
        if layer.op == "ConvTranspose":
            factors = _by_group(scale, groups, kernel)
        else:
            factors = scale if is_layer_norm else scale.reshape([-1] + [1] * (kernel.ndim - 1))
        w = w.like(_scaled(kernel, factors))
    total = (0 if bias is None else bias.array()) * scale + shift
    total = np.broadcast_to(total, w.array().shape) if is_layer_norm and w.const is not None else total
    return x.apply(layer.op, w, x.like(total), **layer.attrs)


def _into_product(node: Node, step: Affine, is_moved: bool) -> Value | None:
    """Fold a scale into a MatMul's weights. The bias stays an Add, directly after it."""
    bias = affine_step(node)
    if bias is not None and (bias.scale == 1).all() and bias.x.used_once and bias.x.node is not None:
        node, step, is_moved = bias.x.node, Affine(bias.x, step.scale, bias.shift * step.scale + step.shift), True
    if node.op != "MatMul" or node.inputs[1].const is None or node.inputs[1].rank != 2:
        return None
    if (vectors := _vectors(step, -1)) is None:
        return None
    scale, shift = vectors
    if (scale == 1).all():
        return node.y + shift if is_moved else None
    return node.x @ _scaled(node.inputs[1].array(), scale) + shift if has_own_weights(node) else None


@rewrite("Conv")
def fold_into_consumer(node: Node) -> Outcome:
    """Fold an input's normalisation into a convolution. If that pads, the shift stays: padding must not get it.

    Before: x -> Mul[C] -> Add[C] -> Conv[w].  After: x -> Conv[w', b'], or x -> Add[C] -> Conv[w']
    """
    conv, x, scale, shift = Window.of(node), node.x, np.ones(1), np.zeros(1)
    while len(readers(x)) == 1 and (step := affine_step(x.node)) and (vectors := _vectors(step, 1)):
        x, scale, shift = step.x, scale * vectors[0], shift + scale * vectors[1]
    if conv is None or x is node.x or not has_own_weights(node):
        return None
    if not 1e-3 <= np.abs(scale).min() <= np.abs(scale).max() <= 1e3:
        return Skipped("the scale would move the weights out of fp16's range")
    if np.abs(shift).max() > LARGEST_SHIFT:
        return Skipped("the shift is so large that the sums would lose their digits")

    bias = conv.bias
    if any(conv.pads):
        if (scale == 1).all() and shift.any() and node.x.inputs[0].inputs.count(x):
            return None
        x = x + (shift / scale).reshape([-1] + [1] * len(conv.kernel))
    elif shift.any():
        bias = bias + (conv.w * _by_group(shift, conv.groups, conv.w)).reshape(len(bias), -1).sum(1)
    return replace(conv, x=x, w=_scaled(conv.w, _by_group(scale, conv.groups, conv.w)), bias=bias).convolve()
