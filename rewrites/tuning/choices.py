"""Which convolutions get which spelling."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from rewrites.core.values import Node, Value
from rewrites.driver import Outcome, rewrite
from rewrites.fuse.matching import Window, has_own_weights, readers
from rewrites.tuning import blocks, costs, products

ACTIVATIONS = ("Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh")
FEW_CHANNELS, NARROW = 4, 32
"""TensorRT has a fast kernel for an image's few channels only up to NARROW outputs."""
MANY_PIXELS, MOST_TAPS, LEAST_GAIN, OPEN_BATCH = 1 << 14, 25, 10.0, 4
Block = tuple[int, int]
BLOCKS: tuple[tuple[Block, Block], ...] = (
    *(((1, 1), given) for given in ((1, 2), (2, 2), (4, 4))),
    ((1, 2), (1, 2)),
)
"""The pixels that are read as one, and those that are written as one."""


def _plain(node: Node, op: str = "Conv") -> Window | None:
    conv = Window.of(node, op)
    fits = conv is not None and conv.groups == 1 and has_own_weights(node) and node.y.from_data
    return conv if fits and node.y.dtype in (np.float32, np.float16) else None


def _pixels(y: Value) -> int | None:
    """Of a whole batch, if the height and width are fixed."""
    batch, _, *sizes = y.shape
    fixed = [size for size in sizes if isinstance(size, int)]
    return math.prod(fixed) * (batch if isinstance(batch, int) else OPEN_BATCH) if fixed == sizes else None


def _with_activation(node: Node, spell: Callable[[Callable[[Value], Value]], Value | None]) -> Outcome:
    """The activation moves up to the new convolution, where TensorRT fuses it."""
    after = readers(node.y)
    last = after[0] if len(after) == 1 and after[0].op in ACTIVATIONS and after[0].x is node.y else node
    y = spell(lambda cells: cells if last is node else cells.apply(last.op, *last.args[1:], **last.attrs))
    return None if y is None else {last.y: y}


@rewrite("ConvTranspose")
def convolve_into_subpixels(node: Node) -> Outcome:
    """Before: ConvTranspose[stride s].  After: Conv[s * s times the channels] -> DepthToSpace[s]"""
    conv = _plain(node, "ConvTranspose")
    if conv is None or len(conv.kernel) != 2 or max(conv.rates) > 1 or not conv.strides[0] == conv.strides[1] > 1:
        return None
    if (_pixels(node.y) or 0) < MANY_PIXELS:
        return None
    return _with_activation(node, partial(blocks.subpixel, conv, node.y))


@rewrite("Conv", sweeps=1)
def convolve_in_blocks(node: Node) -> Outcome:
    """Before: Conv with few channels in or out.  After: Conv that has neighbouring pixels among its channels."""
    conv, pixels = _plain(node), _pixels(node.y)
    if conv is None or pixels is None or pixels < MANY_PIXELS or len(conv.kernel) != 2 or max(conv.kernel) == 1:
        return None
    spellings = (partial(blocks.blocked, conv, node.y, *block) for block in _blocks(conv, pixels))
    return next(filter(None, (_with_activation(node, spell) for spell in spellings)), None)


def _blocks(conv: Window, pixels: int) -> list[tuple[Block, Block]]:
    """Those that are worth it, best first."""
    (outputs, inputs), stride = conv.w.shape[:2], conv.strides
    if inputs <= FEW_CHANNELS:
        if outputs <= NARROW or _is_short_stem(conv):
            return []
        return [((2, 4), (1, 2)), ((2, 2), (1, 1))] if stride == [2, 2] else [((1, 4), (1, 4))] * (stride == [1, 1])
    if stride != [1, 1]:
        return []
    if conv.w.dtype == np.float16:
        return [((1, 1), (4, 4)), ((1, 1), (2, 2))] * (
            outputs <= FEW_CHANNELS and inputs >= 16 and max(conv.rates) == 1
        )

    def cost(block: tuple[Block, Block]) -> float:
        taken, given = block
        places = (
            np.add.outer(np.arange(g), np.arange(k) * r) // t
            for t, g, k, r in zip(taken, given, conv.kernel, conv.rates, strict=True)
        )
        taps = math.prod(int(p.max()) // max(math.gcd(*p.ravel().tolist()), 1) + 1 for p in places)
        taps += conv.kernel[0] * (taken[1] > 1 and conv.rates[1] % 2)  # Odd padding straddles a block.
        each = math.prod(given)
        return costs.convolution(pixels // each, taps, inputs * math.prod(taken), outputs * each)

    limit = 0.9 * min(cost(((1, 1), (1, 1))), _product_cost(conv, pixels)) - LEAST_GAIN
    return sorted((block for block in BLOCKS if cost(block) < limit), key=cost)


def _is_short_stem(conv: Window) -> bool:
    return conv.w.shape[1] <= FEW_CHANNELS and len(conv.w) > NARROW and conv.w[0].size <= 32


def _is_joined(y: Value) -> bool:
    """Models in which such products fed a Concat came out wrong on the GPU."""
    return any(r.op == "Concat" or (r.op in ACTIVATIONS and _is_joined(r.y)) for r in readers(y))


def _multiplies_first(conv: Window) -> bool:
    return max(conv.strides) == 1 and len(conv.w) <= conv.w.shape[1] and max(conv.kernel) > 1


def _product_cost(conv: Window, pixels: int) -> float:
    (outputs, inputs), taps = conv.w.shape[:2], math.prod(conv.kernel)
    spread = outputs if _multiplies_first(conv) else inputs
    return costs.product(pixels, taps, inputs, outputs, spread) if taps <= MOST_TAPS else math.inf


@rewrite("Conv")
def multiply_instead_of_convolving(node: Node) -> Outcome:
    """Before: x -> Conv.  After: x -> Transpose -> MatMul -> Transpose, with shifted slices for a wider window."""
    if (conv := _plain(node)) is None:
        return None
    (outputs, inputs), taps, pixels = conv.w.shape[:2], math.prod(conv.kernel), _pixels(node.y)
    if taps > 1 and _is_short_stem(conv):
        is_faster = (pixels or 0) >= MANY_PIXELS
    elif conv.w.dtype == np.float16:
        is_one_pixel = all(size == 1 for size in node.x.shape[2:])
        is_faster = taps == 1 and (is_one_pixel or bool(inputs > 8 and inputs % 8))
    elif taps == 1:
        is_faster = costs.convolution(pixels or MANY_PIXELS, 1, inputs, outputs) > LEAST_GAIN / 2
    else:
        gain = pixels and costs.convolution(pixels, taps, inputs, outputs) - _product_cost(conv, pixels)
        is_faster = (gain or 0) > LEAST_GAIN
    if not is_faster or _is_joined(node.y):
        return None
    return products.multiply_first(conv) if _multiplies_first(conv) else products.gather_first(conv)


@rewrite("Conv")
def multiply_pixels(node: Node) -> Outcome:
    """Before: x -> Conv[1x1].  After: x -> Transpose -> MatMul -> Add -> Transpose"""
    conv = _plain(node)
    return products.gather_first(conv) if conv is not None and conv.is_pixelwise else None
