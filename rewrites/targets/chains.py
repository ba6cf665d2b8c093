"""Long chains of gathers, in which each one's result is the next one's index, as in a Viterbi backtrace."""

from __future__ import annotations

from rewrites.driver import whole_graph
from rewrites.ir import kinds
from rewrites.ir.graph import Graph
from rewrites.ir.values import Value
from rewrites.targets.guards import unfused

GATHERS = ("Gather", "GatherElements", "GatherND")
LONGEST = 6


@whole_graph
def break_gather_chains(graph: Graph) -> Graph | None:
    """Break the chain, which TensorRT fuses into one kernel whose size doubles with each link.

    For 19 links, TensorRT-RTX writes 229 MB, and TensorRT 8.5 has not ended after six minutes.
    Before: 19 x Gather.  After: a CumSum over an axis of size 1, which nothing is fused across, after every sixth.
    """
    b, links, changed = graph.builder, dict[Value, int](), False
    b.in_order = False
    for node in list(graph.walk()):
        if node.op in GATHERS and (index := node.inputs[1]).from_data:
            if links.get(index, 0) >= LONGEST and index.rank < 8:
                b.label, changed = node.y.name.partition("#")[0], True
                with b.inside(node.y.scope):
                    node.inputs[1] = unfused(index)
            links[node.y] = max(links.get(node.x, 0), links.get(node.inputs[1], 0) + 1)
        elif node.op in kinds.ELEMENTWISE or node.op in kinds.MOVES:
            links.update(dict.fromkeys(node.outputs, max(links.get(x, 0) for x in node.inputs)))
    if changed:
        graph.tidy()
    return graph if changed else None
