"""Helpers that the workarounds share."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from rewrites.driver import Outcome, Record, Rewrite, rewrite
from rewrites.ir.graph import Graph
from rewrites.ir.values import Node, Value


def guard(find: Callable[[Iterable[Node]], set[Node]]) -> Callable[[Callable[[Node], Outcome]], Rewrite]:
    """Declare a rewrite that is applied once to each node that `find` picks from the graph's nodes, in their order."""

    def declare(function: Callable[[Node], Outcome]) -> Rewrite:
        def run(graph: Graph, record: Record) -> Graph:
            found = find(graph.walk())
            once = rewrite(*{node.op for node in found}, sweeps=1)
            return once(lambda node: function(node) if node in found else None).run(graph, record)

        return Rewrite(function.__name__, run)

    return declare


def recomputed(node: Node) -> Value:
    """Return the output of a copy of the node, on which the node's replacement can be built."""
    return node.y.builder.add_node(node.op, node.args, node.attrs, [(node.y.dtype, node.y.shape)], node.y.scope).y


def unfused(x: Value) -> Value:
    """Return x through a CumSum over an axis of size 1, which TensorRT fuses with nothing. It is slow if x is large."""
    return x.unsqueeze(-1).cumsum(x.rank).squeeze(-1)
