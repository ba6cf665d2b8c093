"""A convolution as a matrix product on channels-last pixels, or as shorter sums."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rewrites.fuse.matching import Window
from rewrites.ir.values import END, Value


def _taps(conv: Window, x: Value) -> list[Value]:
    """Return, for each place in the kernel, the slice of a channels-last tensor that this place reads."""
    n = len(conv.kernel)
    padded, taps = x.pad([(0, 0), *zip(conv.pads[:n], conv.pads[n:], strict=True), (0, 0)]), []
    for place in itertools.product(*map(range, conv.kernel)):
        tap = padded
        for axis, (at, k, rate, stride) in enumerate(zip(place, conv.kernel, conv.rates, conv.strides, strict=True), 1):
            tap = tap.slice(axis, at * rate, (at + 1 - k) * rate or END, stride)
        taps.append(tap)
    return taps


def gather_first(conv: Window, multiply: Callable[[Value, np.ndarray], Value] = operator.matmul) -> Value:
    """Convolve by laying each window out as a row (im2col), and multiplying the rows."""
    rows, w = conv.x.builder.concat(_taps(conv, conv.x.move_axis(1, -1)), -1), np.moveaxis(conv.w, (0, 1), (-1, -2))
    w = w.reshape(-1, len(conv.w))
    spare = -len(w) % 8 if len(w) > conv.w.shape[1] else 0  # Whole groups of eight reach the matrix units.
    w = np.pad(w, [(0, spare), (0, 0)]) if spare else np.ascontiguousarray(w)
    return (multiply(rows.pad_axis(-1, 0, spare), w) + conv.bias).move_axis(-1, 1)


def gather_columns(conv: Window) -> Value:
    """Convolve an image of fixed size by gathering each window as a column (im2col), with the channels left first."""
    x = conv.x.pad([(0, 0), (0, 0), *zip(conv.pads[:2], conv.pads[2:], strict=True)])
    channels, rows, columns = (x.fixed(axis) for axis in (1, 2, 3))
    down, across = (
        np.add.outer(np.arange(size) * rate, np.arange(0, length - (size - 1) * rate, stride))
        for length, size, rate, stride in zip((rows, columns), conv.kernel, conv.rates, conv.strides, strict=True)
    )
    pixels, sizes = x.reshape([-1, channels, rows * columns]), (down.shape[1], across.shape[1])
    if not conv.is_pixelwise:
        pixels = pixels.gather((down[:, None, :, None] * columns + across[None, :, None, :]).ravel(), 2)
    sums = x.like(conv.w.reshape(1, len(conv.w), -1)) @ pixels.reshape([-1, conv.w[0].size, sizes[0] * sizes[1]])
    return sums.reshape([-1, len(conv.w), *sizes]) + conv.bias.reshape(1, -1, 1, 1)


def multiply_first(conv: Window) -> Value:
    """Convolve by multiplying each pixel with the whole kernel at once, then shifting and adding the results."""
    outputs, inputs = conv.w.shape[:2]
    products = conv.x.move_axis(1, -1) @ np.ascontiguousarray(np.moveaxis(conv.w, 0, -1)).reshape(inputs, -1)
    parts = [tap.slice(-1, i * outputs, (i + 1) * outputs) for i, tap in enumerate(_taps(conv, products))]
    return (functools.reduce(operator.add, parts) + conv.bias).move_axis(-1, 1)


def by_rows(conv: Window, convolve: Callable[[Window], Value] = Window.convolve) -> Value:
    """Convolve with each row of the kernel into channels of its own, then shift and add those."""
    (outputs, inputs, rows), n = conv.w.shape[:3], len(conv.kernel)
    w = np.moveaxis(conv.w, 2, 0).reshape(rows * outputs, inputs, 1, *conv.kernel[1:])
    w = np.pad(w, [(0, -len(w) % 8), *[(0, 0)] * (n + 1)])
    row = replace(conv, w=w, bias=np.zeros(len(w), w.dtype), strides=[1, *conv.strides[1:]], rates=[1, *conv.rates[1:]])
    sums, rate = convolve(row).move_axis(1, -1), conv.rates[0]
    parts = (
        sums.slice(1, i * rate, (i + 1 - rows) * rate or END, conv.strides[0]).slice(-1, i * outputs, (i + 1) * outputs)
        for i in range(rows)
    )
    return (functools.reduce(operator.add, parts) + conv.bias).move_axis(-1, 1)
