"""Runs of narrow fp16 convolutions, on blocks of pixels. Other blocks cost a copy, so a run is planned whole."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rewrites.driver import Outcome, rewrite
from rewrites.fuse.matching import Window, readers
from rewrites.ir.values import Node, Value
from rewrites.tuning import costs
from rewrites.tuning.blocks import Block, Blocked, from_blocks, to_blocks
from rewrites.tuning.layers import MANY_PIXELS, SPREADS_NAN, activation, allows_zero_weights, count_pixels, plain

PIXEL: Block = (1, 1)
BLOCKS = (PIXEL, (1, 2), (2, 2), (1, 4), (2, 4), (1, 8), (4, 4), (4, 8))
NARROW, WIDEST = 48, 1024
LEAST_GAIN = 5.0


@dataclass(frozen=True)
class _Plan:
    cost: float
    steps: tuple[Blocked, ...] = ()


@rewrite("Conv", sweeps=1)
def convolve_runs_in_blocks(node: Node) -> Outcome:
    """Move neighbouring pixels into the channels of a run of Conv -> Relu -> Conv that has few channels."""
    run = list(_run_from(node))
    if not run or (plan := _best_plan(run)) is None:
        return None
    if not allows_zero_weights(*run[0]):  # The later layers of a run are finite if the first is.
        return SPREADS_NAN
    cells, block = node.x, PIXEL
    for (layer, _), step in zip(run, plan.steps, strict=True):
        outputs, inputs = step.conv.w.shape[:2]
        if step.taken != block:
            cells = to_blocks(from_blocks(cells, block, inputs), step.taken, _width(step.taken, inputs))
        last, finish = activation(layer)
        is_passed_on = layer is not run[-1][0]
        width = _width(step.given, outputs) if is_passed_on else 0
        cells, block = finish(step.convolve(cells, width)), step.given
    return {last.y: from_blocks(cells, block, outputs)}


def _run_from(node: Node) -> Iterator[tuple[Node, Window]]:
    while (conv := plain(node)) is not None and conv.w.dtype == np.float16 and len(conv.kernel) == 2:
        if (count_pixels(node.y) or 0) < MANY_PIXELS or min(conv.w.shape[:2]) > NARROW:
            return
        yield node, conv
        if len(after := readers(activation(node)[0].y)) != 1:
            return
        node = after[0]


def _width(block: Block, channels: int) -> int:
    return channels if block == PIXEL else costs.whole_groups(math.prod(block) * channels)


def _cells(x: Value, block: Block) -> int:
    return (count_pixels(x) or 0) // math.prod(block)


def _copy(x: Value, block: Block) -> float:
    width = _width(block, x.fixed(1))
    is_scattered = width > math.prod(block) * x.fixed(1) or (block[0] > 1 and block[1] * x.fixed(1) % 8 > 0)
    return costs.half_copy(_cells(x, block) * width, is_scattered)


def _convolution(step: Blocked, y: Value) -> float:
    widths = _width(step.taken, step.conv.w.shape[1]), _width(step.given, len(step.conv.w))
    return costs.half_convolution(_cells(y, step.given), step.taps, *widths) if max(widths) <= WIDEST else math.inf


def _best_plan(run: list[tuple[Node, Window]]) -> _Plan | None:
    """Return the cheapest blocks for every tensor of the run, if they are worth it."""
    plans, as_it_is = {PIXEL: _Plan(0.0)}, 0.0
    for node, conv in run:
        cheapest, following = min(plans.values(), key=lambda plan: plan.cost), dict[Block, _Plan]()
        for taken in BLOCKS:
            before = _Plan(cheapest.cost + _copy(conv.x, taken), cheapest.steps)
            before = plans[taken] if taken in plans and plans[taken].cost <= before.cost else before
            for step in filter(None, (Blocked.of(conv, node.y, taken, given) for given in BLOCKS)):
                cost = before.cost + _convolution(step, node.y)
                if step.given not in following or cost < following[step.given].cost:
                    following[step.given] = _Plan(cost, (*before.steps, step))
        if not (plans := following):
            return None
        as_it_is += costs.half_convolution(_cells(node.y, PIXEL), math.prod(conv.kernel), *conv.w.shape[1::-1])
    y = run[-1][0].y
    ends = (_Plan(plan.cost + (block != PIXEL) * _copy(y, PIXEL), plan.steps) for block, plan in plans.items())
    best = min(ends, key=lambda plan: plan.cost)
    return best if best.cost < 0.9 * as_it_is - LEAST_GAIN else None
