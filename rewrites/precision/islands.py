"""Decide which nodes stay in fp32. Each rule is named, so that the report can say why."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.graph import Graph, sorted_nodes
from rewrites.ir.values import Node
from rewrites.precision.half import HEAVY

LARGEST = float(np.finfo(np.float16).max) / 4
"""Inputs that were not sampled may reach further than those that were."""
SMALLEST = float(np.finfo(np.float16).smallest_normal)
DECIDING = kinds.COMPARISONS | frozenset("ArgMax ArgMin Ceil Floor Mod Round TopK".split())
SUMMING = frozenset("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd ReduceSumSquare".split())
SQUARING = frozenset(["InstanceNormalization", "LayerNormalization"])


def islands(graph: Graph, peaks: Mapping[str, float], furthest: Mapping[str, float]) -> dict[str, list[str]]:
    """Return the nodes to keep, by reason.

    `peaks` holds each tensor's largest magnitude on the samples, and `furthest` the same with wider ranges included.
    """
    rules = {
        "comes after the last convolution or product": _tail(graph),
        "decides an index or a threshold": _deciding(graph),
        "has a constant outside fp16's range": _extreme_constants(graph),
        "may overflow on the way to its result": _overflowing_inside(graph, furthest),
        "has values too large for fp16": _beyond(graph, furthest, LARGEST, np.inf),
        "has values too small for fp16": _beyond(graph, peaks, 0, 16 * SMALLEST),
    }
    found = {reason: [node.y.name for node in nodes if node.y.dtype == np.float32] for reason, nodes in rules.items()}
    return {reason: names for reason, names in found.items() if names}


def _overflowing_inside(graph: Graph, peaks: Mapping[str, float]) -> Iterator[Node]:
    for node in graph.walk():
        if node.op in SUMMING or (node.op in SQUARING and peaks.get(node.x.name, 0) ** 2 > LARGEST):
            yield node


def _tail(graph: Graph) -> Iterator[Node]:
    heavy = [node for node in graph.walk() if node.op in HEAVY]
    before, scopes = set(sorted_nodes([node.y for node in heavy])), {node.y.scope for node in heavy}
    return (node for node in graph.walk() if node not in before and not (node.y.scope.depth and node.y.scope in scopes))


def _deciding(graph: Graph) -> Iterator[Node]:
    """Yield the arithmetic that leads to an index or a threshold, which needs more than fp16's eleven bits."""
    pending = [x for node in graph.walk() if node.op in DECIDING for x in node.inputs]
    pending += [node.x for node in graph.walk() if node.op == "Cast" and not node.y.is_float]
    pending += [node.inputs[1] for node in graph.walk() if node.op == "GridSample"]
    seen: set[Node] = set()
    while pending:
        value = pending.pop()
        if value.is_float and (node := value.node) is not None and node not in seen and node.op not in HEAVY:
            seen.add(node)
            pending += node.inputs
            yield node


def _extreme_constants(graph: Graph) -> Iterator[Node]:
    peaks: dict[int, float] = {}
    for node in graph.walk():
        for value in node.inputs:
            if value.const is not None and value.is_float and value.const.size:
                if id(value) not in peaks:
                    peaks[id(value)] = float(np.abs(value.const[np.isfinite(value.const)]).max(initial=0))
                is_bias = node.op in HEAVY and value.rank == 1
                if peaks[id(value)] > 4 * LARGEST or (0 < peaks[id(value)] < SMALLEST and not is_bias):
                    yield node
                    break


def _beyond(graph: Graph, peaks: Mapping[str, float], low: float, high: float) -> Iterator[Node]:
    for node in graph.walk():
        if any(low < peaks.get(value.name, 0) <= high for value in (*node.inputs, *node.outputs)):
            yield node
