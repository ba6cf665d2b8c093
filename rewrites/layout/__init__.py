"""Choose an order of axes for every tensor at once, so that transposes move the fewest bytes."""

from __future__ import annotations

from rewrites.driver import whole_graph
from rewrites.ir.graph import Graph
from rewrites.layout.assign import choose_orders
from rewrites.layout.emit import Relayout


@whole_graph
def choose_layout(graph: Graph) -> Graph | None:
    """Let ops between transposes work in the transposed layout, where that is cheaper.

    Before: Conv -> Transpose -> Add[C] -> Mean[1, 2] -> Unsqueeze[1, 2] -> Transpose -> Conv
    After:  Conv -> Add[1, C, 1, 1] -> Mean[2, 3] -> Unsqueeze[2, 3] -> Conv
    """
    orders = choose_orders(graph)
    return Relayout(graph, orders).run() if orders else None
