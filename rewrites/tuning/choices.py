"""Which convolutions get which rewrite."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from rewrites.driver import Outcome, rewrite
from rewrites.fuse import as_products as products
from rewrites.fuse.matching import Window, readers
from rewrites.ir.values import Node, Value
from rewrites.tuning import blocks, costs, layers
from rewrites.tuning.blocks import Block, Blocked
from rewrites.tuning.layers import MANY_PIXELS, SPREADS_NAN, activation, allows_zero_weights, count_pixels, plain

FEW_CHANNELS, NARROW = 4, 32
"""TensorRT has a fast kernel for an image's few channels only up to NARROW outputs."""
MOST_TAPS, LEAST_GAIN = 25, 10.0
FEW_RESULTS, LONG_SUM, WIDE = 1 << 19, 2048, 72
BLOCKS: tuple[tuple[Block, Block], ...] = (
    *(((1, 1), given) for given in ((1, 2), (2, 2), (4, 4))),
    ((1, 2), (1, 2)),
)
"""The pixels that are read as one, and those that are written as one."""
STEM_BLOCKS: dict[tuple[int, ...], list[tuple[Block, Block]]] = {
    (1, 1): [((1, 4), (1, 4))],
    (2, 2): [((2, 4), (1, 2)), ((2, 2), (1, 1))],
}
"""The same for an image's few channels, by stride, best first."""


@rewrite("ConvTranspose")
def convolve_into_subpixels(node: Node) -> Outcome:
    """Replace ConvTranspose[stride s] with Conv[s * s times the channels] -> DepthToSpace[s]."""
    conv = plain(node, "ConvTranspose")
    if conv is None or len(conv.kernel) != 2 or max(conv.rates) > 1 or not conv.strides[0] == conv.strides[1] > 1:
        return None
    if (count_pixels(node.y) or 0) < MANY_PIXELS:
        return None
    has_zeros = allows_zero_weights(node, conv)
    if not has_zeros and any(size % conv.strides[0] for size in conv.kernel):
        return SPREADS_NAN
    last, finish = activation(node)
    y = blocks.subpixel(conv, node.y, finish, has_zeros)
    return None if y is None else {last.y: y}


@rewrite("Conv", sweeps=1)
def convolve_in_blocks(node: Node) -> Outcome:
    """Move neighbouring pixels into the channels of an fp32 Conv that has few channels in or out."""
    conv, pixels = plain(node), count_pixels(node.y)
    if conv is None or pixels is None or pixels < MANY_PIXELS or len(conv.kernel) != 2 or max(conv.kernel) == 1:
        return None
    if conv.w.dtype != np.float32 or (blocked := _best_blocks(conv, node.y, pixels)) is None:
        return None
    if not allows_zero_weights(node, conv):
        return SPREADS_NAN
    last, finish = activation(node)
    return {last.y: blocked.on_pixels(finish)}


def _best_blocks(conv: Window, y: Value, pixels: int) -> Blocked | None:
    (outputs, inputs), stride = conv.w.shape[:2], conv.strides

    def fitting(pairs: Iterable[tuple[Block, Block]]) -> list[Blocked]:
        return [blocked for pair in pairs if (blocked := Blocked.of(conv, y, *pair)) is not None]

    def cost(blocked: Blocked) -> float:
        each = math.prod(blocked.given)
        return costs.convolution(pixels // each, blocked.taps, inputs * math.prod(blocked.taken), outputs * each)

    if inputs <= FEW_CHANNELS:
        is_slow = outputs > NARROW and not _is_short_stem(conv)
        return next(iter(fitting(STEM_BLOCKS.get(tuple(stride), ()))), None) if is_slow else None
    best = min(fitting(BLOCKS), key=cost, default=None) if stride == [1, 1] else None
    unblocked = costs.convolution(pixels, math.prod(conv.kernel), inputs, outputs)
    return best if best and cost(best) < 0.9 * min(unblocked, _product_cost(conv, pixels)) - LEAST_GAIN else None


def _is_short_stem(conv: Window) -> bool:
    return conv.w.shape[1] <= FEW_CHANNELS and len(conv.w) > NARROW and conv.w[0].size <= 32


def _is_joined(y: Value) -> bool:
    """Return whether a Concat reads the tensor. Models in which such products fed one came out wrong on the GPU."""
    return any(r.op == "Concat" or (r.op in layers.ACTIVATIONS and _is_joined(r.y)) for r in readers(y))


def _multiplies_first(conv: Window) -> bool:
    return max(conv.strides) == 1 and len(conv.w) <= conv.w.shape[1] and max(conv.kernel) > 1


def _product_cost(conv: Window, pixels: int) -> float:
    (outputs, inputs), taps = conv.w.shape[:2], math.prod(conv.kernel)
    spread = outputs if _multiplies_first(conv) else inputs
    return costs.product(pixels, taps, inputs, outputs, spread) if taps <= MOST_TAPS else math.inf


@rewrite("Conv")
def multiply_instead_of_convolving(node: Node) -> Outcome:
    """Replace a Conv with Transpose -> MatMul -> Transpose, and shifted slices for a wider window, if faster."""
    if (conv := plain(node)) is None:
        return None
    (outputs, inputs), taps, pixels = conv.w.shape[:2], math.prod(conv.kernel), count_pixels(node.y)
    if conv.w.dtype == np.float16:
        is_one_pixel = all(size == 1 for size in node.x.shape[2:])
        is_faster = taps == 1 and (is_one_pixel or bool(inputs > 8 and inputs % 8))
    elif taps > 1 and _is_short_stem(conv):
        is_faster = (pixels or 0) >= MANY_PIXELS
    elif taps == 1:
        is_faster = costs.convolution(pixels or MANY_PIXELS, 1, inputs, outputs) > LEAST_GAIN / 2
    else:
        gain = pixels and costs.convolution(pixels, taps, inputs, outputs) - _product_cost(conv, pixels)
        is_faster = (gain or 0) > LEAST_GAIN
    if not is_faster or _is_joined(node.y):
        return None
    return products.multiply_first(conv) if _multiplies_first(conv) else products.gather_first(conv)


@rewrite("Conv", sweeps=1)
def convolve_rows_apart(node: Node) -> Outcome:
    """Replace an fp16 Conv with long sums and few results with a Conv for each row of the kernel at once -> Add."""
    conv, pixels = plain(node), count_pixels(node.y)
    if conv is None or pixels is None or conv.w.dtype != np.float16 or conv.kernel[0] == 1 or conv.strides[0] > 1:
        return None
    is_idle = pixels * len(conv.w) <= FEW_RESULTS and conv.w[0].size >= LONG_SUM
    return products.by_rows(conv) if is_idle else None


@rewrite("Conv", sweeps=1)
def widen_window(node: Node) -> Outcome:
    """Replace an fp16 Conv[1x1] from few channels to many with a Conv[1x2] whose second column is zero.

    TensorRT-RTX's kernel loses about 4 microseconds if the whole sum fits into one of its steps.
    """
    conv = plain(node)
    if conv is None or conv.w.dtype != np.float16 or conv.kernel != [1, 1] or not conv.is_pixelwise:
        return None
    if conv.w.shape[1] > costs.GROUP or len(conv.w) < WIDE or (count_pixels(node.y) or 0) < 256:
        return None
    reach = 1 if allows_zero_weights(node, conv) else node.x.fixed(3)  # So far off, the zeros meet only padding.
    w = np.pad(conv.w, [(0, 0), (0, 0), (0, 0), (0, 1)])
    return replace(conv, w=w, rates=[1, reach], pads=[0, 0, 0, reach]).convolve()


@rewrite("Conv")
def multiply_pixels(node: Node) -> Outcome:
    """Replace Conv[1x1] with Transpose -> MatMul -> Add -> Transpose."""
    conv = plain(node)
    return products.gather_first(conv) if conv is not None and conv.is_pixelwise else None
