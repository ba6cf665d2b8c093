"""Model the error of long sums on TensorRT-RTX, which keeps the running sum in fp16, and rewrite them for less."""

from __future__ import annotations

import functools
import math

import numpy as np

from rewrites.fuse.as_products import by_rows, gather_first
from rewrites.fuse.matching import Window, has_own_weights
from rewrites.ir.values import Node, Value

AT_ONCE = 16
"""A matrix unit adds this many products exactly, and then rounds the running sum."""
FEWEST_TERMS = 96
"""A shorter sum is not worth a rewrite."""


def terms(node: Node) -> int:
    """Count the products in each element of the result; 1 if the op is no sum, or its length is not fixed."""
    if node.op not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return 1
    w = node.inputs[1].shape
    if node.op == "Conv":
        sizes = w[1:] if w[1] != 1 or node.attrs.get("group", 1) == 1 else ()  # Depthwise kernels sum in fp32.
    elif node.op == "ConvTranspose":
        sizes = (w[0], *w[2:])
    else:
        sizes = (node.x.shape[0 if node.attrs.get("transA") else -1],)
    count = math.prod(size for size in sizes if isinstance(size, int))
    if node.op == "ConvTranspose":
        count //= node.attrs.get("group", 1) * math.prod(node.attrs.get("strides", [1]))
    return max(count, 1)


def error_growth(node: Node, is_precise: bool = False) -> float:
    """Return the node's error, in roundings of its result. For 1,152 terms this gives 6.0, as an H200 does."""
    count = _precise_terms(node) if is_precise else terms(node)
    return math.sqrt((math.ceil(count / AT_ONCE) + 1) / 2)


def gain_of_precision(node: Node) -> float:
    """Return how much a plain sum adds to the squared error of a precise one, as a multiple of that.

    Either also rounds its weights and its result.
    """
    return (error_growth(node) ** 2 + 2) / (error_growth(node, is_precise=True) ** 2 + 2) - 1


def _precise_terms(node: Node) -> int:
    """Return the length of a plain sum that has the error of the precise one."""
    if (conv := Window.of(node)) is None:
        return 1
    of_row = 1 if _is_gathered(conv) else terms(node) // conv.kernel[0]
    return of_row + (conv.kernel[0] - 1) * AT_ONCE


def can_be_precise(node: Node) -> bool:
    """Tell whether `precise_product` or `precise_convolution` applies, and is worth it."""
    if node.op == "MatMul":
        return node.inputs[1].const is not None and terms(node) >= FEWEST_TERMS
    conv = Window.of(node)
    if conv is None or conv.groups > 1 or not has_own_weights(node) or terms(node) < FEWEST_TERMS * conv.kernel[0]:
        return False
    return _is_gathered(conv) or (conv.kernel[0] > 1 and conv.strides[0] == 1)


def precise_product(x: Value, w: Value) -> Value:
    """Multiply an fp16 tensor by fp32 weights that hold fp16 numbers. That is as fast as in fp16, and sums in fp32.

    TensorRT must see both operands as casts from fp16: `to_model` writes the weights so.
    """
    return (x.cast(np.float32) @ w).cast(np.float16)


def precise_convolution(conv: Window) -> Value:
    """Write an fp16 convolution as a product where that pays. Casts around it would only make it a slow fp32 one."""

    def multiply(x: Value, w: np.ndarray) -> Value:
        return precise_product(x, x.builder.constant(w, np.float32))

    convolve = functools.partial(gather_first, multiply=multiply) if _is_gathered(conv) else Window.convolve
    return convolve(conv) if conv.kernel[0] == 1 else by_rows(conv, convolve)


def _is_gathered(conv: Window) -> bool:
    """Tell whether the window is small. Laying out a wide or strided one takes longer than an fp32 convolution."""
    return max(conv.kernel) == 1 or (max(conv.kernel) <= 3 and max(conv.strides) == 1 and len(conv.kernel) <= 2)
