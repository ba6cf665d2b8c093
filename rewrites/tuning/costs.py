"""Rough microseconds of a strict fp32 convolution in TensorRT-RTX 1.6, fitted to single layers on an H100.

Its kernel gives a tile of 128 pixels by 128 channels to one multiprocessor, which walks the whole sum alone. A layer
with few tiles leaves most of the GPU idle, and one with few channels most of each tile. Its matrix products do neither.
"""

from __future__ import annotations

import math

TILE = 128
STEP = 0.092
"""For each term of the sum."""
FLOPS, BYTES, LAUNCH = 36e6, 2e6, 3.0
"""The first two for each microsecond."""


def convolution(pixels: int, taps: int, inputs: int, outputs: int) -> float:
    tiles = math.ceil(pixels / TILE) * math.ceil(outputs / TILE)
    at_once = 132 if outputs > TILE // 2 else 170
    return STEP * taps * (inputs if inputs <= 4 else math.ceil(inputs / 16) * 16) * max(1.0, tiles / at_once)


def product(pixels: int, taps: int, inputs: int, outputs: int, spread: int) -> float:
    """`spread` channels are written once for each tap, and read again."""
    return 2 * pixels * taps * inputs * outputs / FLOPS + 8 * pixels * taps * spread / BYTES + 2 * LAUNCH
