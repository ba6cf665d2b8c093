"""Find fake quantisation by what it computes, and read the ranges that a graph was trained with."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rewrites.fuse.matching import affine_step
from rewrites.ir import kinds
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Node, Value

ROUNDING = ("Floor", "Round")
WITHIN_RANGE = (kinds.MOVES - {"Concat"}) | frozenset(
    "AveragePool DepthToSpace GlobalAveragePool GlobalMaxPool MaxPool ReduceMax ReduceMean Resize SpaceToDepth".split()
)
"""Their results lie within the range of their first input."""
UNBOUNDED = (-np.inf, np.inf)


class Ramp(NamedTuple):
    """clip(slope * x + offset, low, high), where each part is a number or an array."""

    slope: Any = 1.0
    offset: Any = 0.0
    low: Any = -np.inf
    high: Any = np.inf

    def then(self, after: Ramp) -> Ramp:
        with np.errstate(all="ignore"):
            a, b = (np.clip(end * after.slope + after.offset, after.low, after.high) for end in (self.low, self.high))
            offset = self.offset * after.slope + after.offset
            return Ramp(self.slope * after.slope, offset, np.minimum(a, b), np.maximum(a, b))


class Quantiser(NamedTuple):
    """`y` is `x`, clipped to a range and rounded to evenly spaced levels."""

    x: Value
    y: Value
    low: Any
    high: Any


def quantisers(graph: Graph) -> dict[str, Quantiser]:
    """Return the fake quantisations of activations, in order, by the names of their results."""
    found = (_quantiser(node) for node in graph.walk() if node.op in ROUNDING)
    return {quantiser.y.name: quantiser for quantiser in found if quantiser is not None}


def without_rounding(graph: Graph, dropped: Mapping[str, Quantiser]) -> Graph:
    """Keep only the ranges of these fake quantisations. The values move by up to half a step.

    Before: x -> Max[low] -> Min[high] -> Div[step] -> Round -> Mul[step].  After: x -> Max[low] -> Min[high]
    """

    class Dropper(Retracer):
        def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
            if (found := dropped.get(node.y.name)) is None:
                return super().node(node, args)
            return [self.get(found.x).clip(found.low, found.high)]

    return Dropper(graph).run()


def known_ranges(graph: Graph) -> dict[str, tuple[float, float]]:
    """Return the least and the largest value of each tensor that clips bound on both sides."""
    ranges: dict[Value, tuple[float, float]] = {}
    for node in graph.nodes:
        if (step := _ramp(node)) is not None:
            ramp = Ramp(1, 0, *ranges.get(step[0], UNBOUNDED)).then(step[1])
            ranges[node.y] = float(np.min(ramp.low)), float(np.max(ramp.high))
        elif node.op in WITHIN_RANGE or node.op == "Concat" or (node.op == "Pad" and node.arg(2) is None):
            parts = np.array([ranges.get(x, UNBOUNDED) for x in node.inputs[: None if node.op == "Concat" else 1]])
            ranges.update(dict.fromkeys(node.outputs, (min(parts.min(), 0), max(parts.max(), 0))))
    return {value.name: ends for value, ends in ranges.items() if 0 < ends[1] - ends[0] < np.inf}


def _quantiser(rounding: Node) -> Quantiser | None:
    """Find the steps around a rounding that cancel but for their clips. Clips just before them count too."""
    starts = [(x, ramp) for x, ramp in _before(rounding) if np.isfinite(ramp.high - ramp.low).all()]
    for y, after in _after(rounding):
        for x, before in reversed(starts):
            whole, step = before.then(after), np.abs(after.slope)
            cancels = np.allclose(whole.slope, 1, 1e-4) and (np.abs(whole.offset) < step / 100).all()
            if cancels and (step != 1).all():
                low, high = (np.where(np.abs(end) < step / 100, 0, end) for end in (whole.low, whole.high))
                return Quantiser(x, y, low, high)
    return None


def _before(rounding: Node) -> Iterator[tuple[Value, Ramp]]:
    """Yield ever earlier tensors, each with the ramp from it to the rounded one."""
    node, total = rounding, Ramp()
    while (step := _ramp(node)) is not None:
        yield step[0], (total := step[1].then(total))
        if step[0].node is None or step[0].node.op in ROUNDING:
            return
        node = step[0].node


def _after(rounding: Node) -> Iterator[tuple[Value, Ramp]]:
    """Yield ever later tensors, each with the ramp from the rounded one to it."""
    y, total = rounding.y, Ramp()
    while len(y.outputs) == 1 and y.outputs[0].op not in ROUNDING and (step := _ramp(y.outputs[0])) is not None:
        yield (y := y.outputs[0].y), (total := total.then(step[1]))


def _ramp(node: Node) -> tuple[Value, Ramp] | None:
    """Return the one computed operand of a node, and what the node does to it. A rounding counts as its mean."""
    computed = [x for x in node.args if x is not None and x.const is None]
    if len(computed) != 1 or not (x := computed[0]).dtype == node.y.dtype == np.float32 or x.shape != node.y.shape:
        return None
    if (affine := affine_step(node)) is not None:
        return x, Ramp(affine.scale.astype(np.float64), affine.shift.astype(np.float64))
    if node.op in ("Max", "Min") and len(node.inputs) == 2:
        limit = node.other(x).array()
        return x, Ramp(low=limit) if node.op == "Max" else Ramp(high=limit)
    if node.op == "Clip" and x is node.x:
        ends = (default if (end := node.arg(i)) is None else end.array() for i, default in enumerate(UNBOUNDED, 1))
        return x, Ramp(1, 0, *ends)
    if node.op == "Where" and (node.x.array() == (x is node.inputs[1])).all():
        return x, Ramp()
    plain = {"Floor": Ramp(offset=-0.5), "Identity": Ramp(), "Relu": Ramp(low=0.0), "Round": Ramp()}
    return (x, plain[node.op]) if node.op in plain else None
