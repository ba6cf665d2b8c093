"""Rough microseconds of a layer in TensorRT-RTX 1.6, fitted to single layers on an H100 and an H200.

In strict fp32, a convolution gives a tile of 128 pixels by 128 channels to one multiprocessor, which walks the whole
sum alone. A layer with few tiles leaves most of the GPU idle, and one with few channels most of each tile. Matrix
products do neither. In fp16, the fast kernel reads channels in groups of 32, and writes at least 64.
"""

from __future__ import annotations

import math

TILE = 128
STEP = 0.092
"""For each term of the sum."""
FLOPS, BYTES, LAUNCH = 36e6, 2e6, 3.0
"""The first two for each microsecond."""
GROUP, MULTIPROCESSORS = 32, 132


def convolution(pixels: int, taps: int, inputs: int, outputs: int) -> float:
    tiles = math.ceil(pixels / TILE) * math.ceil(outputs / TILE)
    at_once = MULTIPROCESSORS if outputs > TILE // 2 else 170
    return STEP * taps * (inputs if inputs <= 4 else math.ceil(inputs / 16) * 16) * max(1.0, tiles / at_once)


def product(pixels: int, taps: int, inputs: int, outputs: int, spread: int) -> float:
    """Estimate a convolution as a MatMul, where `spread` channels are written once for each tap and read again."""
    return 2 * pixels * taps * inputs * outputs / FLOPS + 8 * pixels * taps * spread / BYTES + 2 * LAUNCH


def half_convolution(pixels: int, taps: int, inputs: int, outputs: int) -> float:
    if max(inputs, outputs) <= GROUP:
        return LAUNCH + pixels * (taps * (4 + 0.35 * inputs) + 20) / 1e6
    if inputs < GROUP // 2:
        return LAUNCH + pixels * math.ceil(outputs / TILE) * (25 * taps + 130) / 1e6
    results = max(pixels * math.ceil(outputs / 64) * 64, MULTIPROCESSORS * 64 * TILE)
    work = results / 1e6 + results * taps * whole_groups(inputs) / 400e6
    return LAUNCH + work * (2.4 if inputs < GROUP else 1.45 if inputs % GROUP else 1)


def half_copy(elements: int, is_scattered: bool) -> float:
    """Estimate the copy that a reshape between convolutions is. It is slower if it pads, or reads tiny pieces."""
    return 1.5 + elements / 1e6 * (2.2 if is_scattered else 1)


def whole_groups(channels: int) -> int:
    return math.ceil(channels / GROUP) * GROUP
