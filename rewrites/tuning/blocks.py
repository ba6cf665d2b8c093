"""Convolutions with few channels, restated on blocks of pixels so that they fill a GPU's matrix units."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rewrites.fuse.matching import Window
from rewrites.ir.values import END, Value

Block = tuple[int, int]
Finish = Callable[[Value], Value]
"""An activation, applied while the pixels are still in their blocks."""


def to_blocks(x: Value, block: Block, width: int = 0) -> Value:
    """Rearrange [N, C, H, W] as [N, i*j*C, H/i, W/j], with channels of zeros up to `width`.

    The sizes must be fixed multiples of the block.
    """
    (i, j), (channels, rows, columns) = block, (x.fixed(axis) for axis in (1, 2, 3))
    if i == j == 1 and width <= channels:
        return x
    cells = x.transpose([0, 2, 3, 1]).reshape([-1, rows // i, i, columns // j, j * channels])
    cells = cells.transpose([0, 1, 3, 2, 4]) if i > 1 else cells
    cells = cells.reshape([-1, rows // i, columns // j, i * j * channels])
    return cells.pad_axis(3, 0, max(width - i * j * channels, 0)).transpose([0, 3, 1, 2])


def from_blocks(x: Value, block: Block, channels: int) -> Value:
    i, j = block
    x = x.slice(1, 0, i * j * channels)
    if i == j == 1:
        return x
    rows, columns, cells = x.fixed(2), x.fixed(3), x.transpose([0, 2, 3, 1])
    if i > 1:
        cells = cells.reshape([-1, rows, columns, i, j * channels]).transpose([0, 1, 3, 2, 4])
    return cells.reshape([-1, rows * i, columns * j, channels]).transpose([0, 3, 1, 2])


@dataclass(frozen=True)
class Blocked:
    """A convolution that reads blocks of `taken` pixels and writes blocks of `given`."""

    conv: Window
    taken: Block
    given: Block
    places: list[np.ndarray]
    """For each axis: the pixel of the new window that each pixel of `given` reads at each place of the old one."""
    strides: list[int]
    pads: list[int]

    @classmethod
    def of(cls, conv: Window, y: Value, taken: Block, given: Block) -> Blocked | None:
        """Plan the convolution that makes y on blocks. Return None if they do not fit its sizes or its strides."""
        strides, pads, places = [], [0] * 4, []
        for a in (0, 1):
            before, after = conv.x.shape[2 + a], y.shape[2 + a]
            if not (isinstance(before, int) and isinstance(after, int)) or after % given[a]:
                return None
            if before % taken[a] or conv.strides[a] * given[a] % taken[a]:
                return None
            pads[a] = math.ceil(conv.pads[a] / taken[a])
            reach = np.add.outer(np.arange(given[a]) * conv.strides[a], np.arange(conv.kernel[a]) * conv.rates[a])
            places.append(reach + pads[a] * taken[a] - conv.pads[a])
            span = int(places[a].max()) // taken[a] + 1
            strides.append(conv.strides[a] * given[a] // taken[a])
            pads[a + 2] = max((after // given[a] - 1) * strides[a] + span - pads[a] - before // taken[a], 0)
            if (before // taken[a] + pads[a] + pads[a + 2] - span) // strides[a] + 1 != after // given[a]:
                return None
        return cls(conv, taken, given, places, strides, pads)

    @property
    def cells(self) -> list[np.ndarray]:
        return [place // size for place, size in zip(self.places, self.taken, strict=True)]

    @property
    def rates(self) -> list[int]:
        return [max(math.gcd(*cell.ravel().tolist()), 1) for cell in self.cells]

    @property
    def taps(self) -> int:
        return math.prod(int(cell.max()) // rate + 1 for cell, rate in zip(self.cells, self.rates, strict=True))

    def convolve(self, x: Value, width: int = 0) -> Value:
        """Convolve blocks into blocks. x may have spare channels, and the result gets some up to `width`."""
        conv, taken, given, rates = self.conv, self.taken, self.given, self.rates
        (outputs, inputs), spans = conv.w.shape[:2], [int(cell.max()) + 1 for cell in self.cells]
        w = np.zeros((*given, outputs, inputs, spans[0] * taken[0], spans[1] * taken[1]), conv.w.dtype)
        for i, j in itertools.product(*map(range, given)):
            w[i, j][:, :, self.places[0][i][:, None], self.places[1][j]] = conv.w
        w = w.reshape(-1, inputs, spans[0], taken[0], spans[1], taken[1]).transpose(0, 3, 5, 1, 2, 4)
        w = w.reshape(len(w), -1, *spans)[:, :, :: rates[0], :: rates[1]]
        spare = max(width - len(w), 0)
        w = np.pad(w, [(0, spare), (0, x.fixed(1) - w.shape[1]), (0, 0), (0, 0)])
        bias = np.pad(np.tile(conv.bias, math.prod(given)), (0, spare))
        return Window(x, np.ascontiguousarray(w), bias, self.strides, rates, self.pads, 1).convolve()

    def on_pixels(self, finish: Finish) -> Value:
        """Convolve pixels into pixels, by way of blocks."""
        cells, (i, j) = finish(self.convolve(to_blocks(self.conv.x, self.taken))), self.given
        return cells.apply("DepthToSpace", blocksize=i) if i == j > 1 else from_blocks(cells, (i, j), len(self.conv.w))


def subpixel(conv: Window, y: Value, finish: Finish, may_add_zeros: bool) -> Value | None:
    """Compute the transposed convolution that makes y as a plain one with a block of pixels in its channels.

    A kernel that is a multiple of the stride needs no zero weights if the padding is cut off afterwards.
    """
    stride, (inputs, outputs) = conv.strides[0], conv.w.shape[:2]
    taps, pads, crops = [], [0] * 4, []
    for a in (0, 1):
        lead = 0 if may_add_zeros else conv.pads[a] % stride
        extra, pad = y.shape[2 + a] + lead - conv.x.shape[2 + a] * stride, conv.pads[a] - lead
        if not isinstance(extra, int):
            return None
        first, last = -((stride - 1 + pad) // stride), (conv.kernel[a] - 1 - pad) // stride
        pads[a], pads[a + 2] = last, math.ceil(extra / stride) - first
        crops.append((lead, -extra % stride))
        index = np.add.outer(np.arange(stride) + pad, stride * np.arange(last, first - 1, -1))
        taps.append(np.where((index >= 0) & (index < conv.kernel[a]), index, -1))  # -1 reads the added zero.
    if min(pads) < 0:
        return None
    w = np.pad(conv.w, [(0, 0), (0, 0), (0, 1), (0, 1)])[:, :, taps[0][:, None, :, None], taps[1][None, :, None, :]]
    w = w.transpose(2, 3, 1, 0, 4, 5).reshape(stride * stride * outputs, inputs, *w.shape[4:])
    cells = Window(conv.x, w, np.tile(conv.bias, stride * stride), [1, 1], [1, 1], pads, 1).convolve()
    result = finish(cells).apply("DepthToSpace", blocksize=stride)
    for axis, (lead, crop) in enumerate(crops, 2):
        result = result.slice(axis, lead, -crop or END) if lead or crop else result
    return result
