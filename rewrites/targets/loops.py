"""Count a loop's steps in its state.

Before 8.6 the parser makes the counter a vector, so all that it indexes gains an axis. Without a trip count, no parser
defines the counter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_graphsurgeon as gs

from rewrites.ir.graph import Graph, sorted_nodes
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Node


def reads_counter(loop: Node) -> bool:
    body = loop.attrs["body"]
    return any(body.inputs[0] in node.inputs for node in sorted_nodes(body.outputs))


def is_uncounted(loop: Node) -> bool:
    """Say whether the parser takes the loop for one without a trip count."""
    trips = loop.arg(0)
    return trips is None or (trips.const is not None and trips.ints()[0] >= 2**31 - 1)


def carry_counters(graph: Graph, loops: Sequence[Node]) -> Graph:
    """Before: Loop(i; h).  After: Loop(_; h, i), whose step adds 1 to i."""
    return _Counter(graph, loops).run()


class _Counter(Retracer):
    def __init__(self, source: Graph, loops: Sequence[Node]) -> None:
        super().__init__(source)
        self.bodies = {id(loop.attrs["body"]) for loop in loops}

    def loop(self, body: gs.Graph, args: list[Any]) -> Sequence[Any]:
        if id(body) not in self.bodies:
            return super().loop(body, args)
        results, entries = super().loop(body, [*args, self.b.scalar(0)]), len(args) - 2
        return [*results[:entries], *results[entries + 1 :]]

    def body(self, body: gs.Graph, inputs: Sequence[Any]) -> list[Any]:
        if id(body) not in self.bodies:
            return super().body(body, inputs)
        counter, going, *state, step = inputs
        step.known = counter.known
        results = super().body(body, [step, going, *state])
        results.insert(1 + len(state), step + 1)
        return results
