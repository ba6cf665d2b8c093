"""The layers for which TensorRT 8.5 has slow kernels. No zero weight is added, so NaN does not spread."""

from __future__ import annotations

import functools
import operator
from dataclasses import replace

import numpy as np

from rewrites.driver import Outcome, rewrite
from rewrites.fuse import as_products as products
from rewrites.fuse.matching import Window
from rewrites.ir.sizes import is_static
from rewrites.ir.values import END, Node
from rewrites.precision.islands import LARGEST
from rewrites.tuning.layers import MANY_PIXELS, count_pixels, plain

FEW_CHANNELS, WIDE_WINDOW = 4, 5
NARROW, LEAST_INPUTS = 32, 16
"""The kernels compute 16 or 32 output channels, however few are wanted."""
FEW_PIXELS, LEAST_TERMS = 128, 512
FEW_TILES, LONG_SUM = 512, 4096
"""In pixels and in terms."""


def _image_convolution(node: Node) -> Window | None:
    conv = plain(node)
    return conv if conv is not None and len(conv.kernel) == 2 and is_static(node.x.shape[1:]) else None


@rewrite("Conv", sweeps=1)
def gather_window_rows(node: Node) -> Outcome:
    """Replace a wide Conv on an image's few channels with Gather -> Conv[k x 1], whose channels are a window's row.

    Each place of the window takes as long as if it had eight channels or more.
    """
    conv = _image_convolution(node)
    if conv is None or (count_pixels(node.y) or 0) < MANY_PIXELS or max(conv.strides + conv.rates) > 1:
        return None
    outputs, inputs, rows, columns = conv.w.shape
    if inputs > FEW_CHANNELS or columns < WIDE_WINDOW:
        return None
    padded = conv.x.move_axis(1, -1).pad_axis(2, conv.pads[1], conv.pads[3])
    lines = padded.reshape([-1, padded.fixed(1), padded.fixed(2) * inputs])
    places = np.add.outer(np.arange(columns * inputs), np.arange(node.y.fixed(3)) * inputs)
    w = conv.w.transpose(0, 3, 1, 2).reshape(outputs, columns * inputs, rows, 1)
    x = lines.gather(places, 2).transpose([0, 2, 1, 3])
    return replace(conv, x=x, w=w, pads=[conv.pads[0], 0, conv.pads[2], 0]).convolve()


@rewrite("Conv", sweeps=1)
def add_window_rows(node: Node) -> Outcome:
    """Replace a Conv with few results with a Conv[1 x k] for all rows of its window at once -> Slice -> Add.

    They are few if they fill only part of a kernel's channels or, in fp32, of the GPU.
    """
    conv = _image_convolution(node)
    if conv is None or conv.kernel[0] == 1 or conv.strides[0] > 1:
        return None
    (outputs, inputs, rows, columns), pixels, rate = conv.w.shape, count_pixels(node.y) or 0, conv.rates[0]
    is_narrow = pixels >= MANY_PIXELS and rows * outputs <= NARROW and inputs >= LEAST_INPUTS
    is_idle = conv.w.dtype == np.float32 and pixels <= FEW_TILES and conv.w[0].size >= LONG_SUM
    if not is_narrow and not is_idle:
        return None
    w, bias = np.moveaxis(conv.w, 2, 0).reshape(-1, inputs, 1, columns), np.pad(conv.bias, (0, (rows - 1) * outputs))
    sums = replace(conv, w=w, bias=bias, rates=[1, conv.rates[1]]).convolve()
    boxes = (([i * outputs, i * rate], [(i + 1) * outputs, (i + 1 - rows) * rate or END], [1, 2]) for i in range(rows))
    return functools.reduce(operator.add, (sums.apply("Slice", *map(sums.builder.vector, box)) for box in boxes))


@rewrite("Conv", sweeps=1)
def multiply_few_pixels(node: Node) -> Outcome:
    """Replace an fp32 Conv with long sums and few pixels with Gather -> MatMul.

    The convolution takes 25 nanoseconds for each term of the sum, however few the results are.
    """
    conv, pixels = _image_convolution(node), count_pixels(node.y)
    if conv is None or pixels is None or conv.w.dtype != np.float32:
        return None
    is_dense = node.x.shape[2:] == (1, 1)  # TensorRT multiplies that anyway.
    is_idle = pixels <= FEW_PIXELS and conv.w[0].size >= max(LEAST_TERMS, 8 * pixels)
    return products.gather_columns(conv) if is_idle and not is_dense else None


@rewrite("Add")
def add_bias_before_cast(node: Node) -> Outcome:
    """Replace an fp16 MatMul -> Cast -> Add[bias] with MatMul -> Add -> Cast, whose first two are one kernel."""
    for x, bias in (node.inputs, node.inputs[::-1]):
        cast = x.made_by("Cast")
        if cast is None or bias.const is None or bias.rank != 1 or not (x.used_once and cast.x.used_once):
            continue
        if cast.x.made_by("MatMul") and cast.x.dtype == np.float16 and np.abs(bias.const).max() < LARGEST:
            return (cast.x + bias.cast(np.float16)).cast(x.dtype)
    return None
