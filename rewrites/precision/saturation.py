"""Tell from measured ranges whether an input drives a graph's bounded activations far past their ends."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rewrites.ir.graph import Graph
from rewrites.ir.values import Node, Value

SQUASHING = frozenset("GRU HardSigmoid LSTM LogSoftmax Sigmoid Softmax Softsign Tanh".split())
WIDTH = 4.0
"""Beyond this, such an op's result hardly changes."""
FAR = 16


def saturates(graph: Graph, peaks: Mapping[str, float], usual: Mapping[str, float]) -> bool:
    """Tell whether `peaks` far exceed some activation's bound, and the `usual` ones too, which masks may raise."""
    return any(
        peaks[x.name] > FAR * max(bound, usual.get(x.name, 0) / FAR**0.5)
        for node in graph.walk()
        if (bound := _bound(node))
        for x in _measured(node.x, peaks)
    )


def _bound(node: Node) -> float | None:
    if node.op in SQUASHING:
        return WIDTH
    top = node.arg(2) if node.op == "Clip" else node.arg(1) if node.op == "Min" else None
    return None if top is None or top.const is None or not top.is_float else float(np.abs(top.const).max(initial=0))


def _measured(value: Value, peaks: Mapping[str, float]) -> list[Value]:
    """Return the value itself or, in a loop, where nothing is measured, those from outside that it comes from."""
    pending, seen, found = [value], set(), []
    while pending:
        if (value := pending.pop()).name in peaks:
            found.append(value)
        elif value.node is not None and value.is_float and value not in seen:
            seen.add(value)
            pending += [x for x in value.node.inputs if x.name]
    return found
