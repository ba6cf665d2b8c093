"""Convolutions with few channels, restated on blocks of pixels so that they fill a GPU's matrix units."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from rewrites.core.values import Value
from rewrites.fuse.matching import Window

Finish = Callable[[Value], Value]
"""An activation, applied while the pixels are still in their blocks."""


def to_blocks(x: Value, block: Sequence[int]) -> Value:
    """Channels-first [N, C, H, W] as [N, i*j*C, H/i, W/j]. The sizes must be fixed multiples of the block."""
    (i, j), (channels, height, width) = block, (x.fixed(axis) for axis in (1, 2, 3))
    if i == j == 1:
        return x
    cells = x.transpose([0, 2, 3, 1]).reshape([-1, height // i, i, width // j, j * channels])
    cells = cells.transpose([0, 1, 3, 2, 4]) if i > 1 else cells
    return cells.reshape([-1, height // i, width // j, i * j * channels]).transpose([0, 3, 1, 2])


def from_blocks(x: Value, block: Sequence[int]) -> Value:
    i, j = block
    if i == j:
        return x.apply("DepthToSpace", blocksize=i) if i > 1 else x
    channels, height, width = x.fixed(1) // (i * j), x.fixed(2), x.fixed(3)
    cells = x.transpose([0, 2, 3, 1])
    if i > 1:
        cells = cells.reshape([-1, height, width, i, j * channels]).transpose([0, 1, 3, 2, 4])
    return cells.reshape([-1, height * i, width * j, channels]).transpose([0, 3, 1, 2])


def blocked(conv: Window, y: Value, taken: Sequence[int], given: Sequence[int], finish: Finish) -> Value | None:
    """The convolution that makes y, reading blocks of `taken` pixels and writing blocks of `given`."""
    sizes = [(conv.x.shape[2 + a], y.shape[2 + a]) for a in (0, 1)]
    kernel, strides, pads, places = [], [], [0] * 4, []
    for a, (before, after) in enumerate(sizes):
        if not (isinstance(before, int) and isinstance(after, int)) or after % given[a]:
            return None
        if before % taken[a] or conv.strides[a] * given[a] % taken[a]:
            return None
        pads[a] = math.ceil(conv.pads[a] / taken[a])
        reach = np.add.outer(np.arange(given[a]) * conv.strides[a], np.arange(conv.kernel[a]) * conv.rates[a])
        places.append(reach + pads[a] * taken[a] - conv.pads[a])
        kernel.append(int(places[a].max()) // taken[a] + 1)
        strides.append(conv.strides[a] * given[a] // taken[a])
        pads[a + 2] = max((after // given[a] - 1) * strides[a] + kernel[a] - pads[a] - before // taken[a], 0)
        if (before // taken[a] + pads[a] + pads[a + 2] - kernel[a]) // strides[a] + 1 != after // given[a]:
            return None
    outputs, inputs = conv.w.shape[:2]
    w = np.zeros((*given, outputs, inputs, kernel[0] * taken[0], kernel[1] * taken[1]), conv.w.dtype)
    for i, j in itertools.product(*map(range, given)):
        w[i, j][:, :, places[0][i][:, None], places[1][j]] = conv.w
    w = w.reshape(-1, inputs, kernel[0], taken[0], kernel[1], taken[1]).transpose(0, 3, 5, 1, 2, 4)
    bias = np.tile(conv.bias, math.prod(given))
    rates = [max(math.gcd(*(place // size).ravel().tolist()), 1) for place, size in zip(places, taken, strict=True)]
    w = w.reshape(len(bias), -1, *kernel)[:, :, :: rates[0], :: rates[1]]
    cells = Window(to_blocks(conv.x, taken), np.ascontiguousarray(w), bias, strides, rates, pads, 1)
    return from_blocks(finish(cells.convolve()), given)


def subpixel(conv: Window, y: Value, finish: Finish) -> Value | None:
    """The transposed convolution that makes y, as a plain one that writes each block of pixels into its channels."""
    stride, (inputs, outputs) = conv.strides[0], conv.w.shape[:2]
    taps, pads, crops = [], [0] * 4, []
    for a in (0, 1):
        extra = y.shape[2 + a] - conv.x.shape[2 + a] * stride
        if not isinstance(extra, int):
            return None
        first, last = -((stride - 1 + conv.pads[a]) // stride), (conv.kernel[a] - 1 - conv.pads[a]) // stride
        pads[a], pads[a + 2] = last, math.ceil(extra / stride) - first
        crops.append(-extra % stride)
        index = np.add.outer(np.arange(stride) + conv.pads[a], stride * np.arange(last, first - 1, -1))
        taps.append(np.where((index >= 0) & (index < conv.kernel[a]), index, -1))  # -1 reads the added zero.
    if min(pads) < 0:
        return None
    w = np.pad(conv.w, [(0, 0), (0, 0), (0, 1), (0, 1)])[:, :, taps[0][:, None, :, None], taps[1][None, :, None, :]]
    w = w.transpose(2, 3, 1, 0, 4, 5).reshape(stride * stride * outputs, inputs, *w.shape[4:])
    cells = Window(conv.x, w, np.tile(conv.bias, stride * stride), [1, 1], [1, 1], pads, 1).convolve()
    result = from_blocks(finish(cells), [stride, stride])
    for axis, crop in enumerate(crops, 2):
        result = result.slice(axis, 0, -crop) if crop else result
    return result
