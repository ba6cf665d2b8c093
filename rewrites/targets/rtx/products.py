"""Matrix products so short that TensorRT-RTX 1.6 computes them elementwise, as in an LSTM with a few units.

It fuses several of them, and all that lies between, into one very large kernel, which can give wrong values.
"""

from __future__ import annotations

from collections.abc import Iterable

from rewrites.driver import Outcome
from rewrites.ir import kinds
from rewrites.ir.values import Node, Value
from rewrites.targets.guards import guard

SHORTEST = 8
"""A sum of this many terms gets a kernel of its own."""
FUSIBLE = kinds.ELEMENTWISE | kinds.MOVES


def affected(nodes: Iterable[Node]) -> set[Node]:
    """Find the short products that are in a loop, or that could be fused with an earlier one."""
    fused: set[Value] = set()
    found: set[Node] = set()
    for node in nodes:
        follows = not fused.isdisjoint(node.inputs)
        if _is_short(node):
            fused.add(node.y)
            if follows or node.y.scope.depth:
                found.add(node)
        elif follows and node.op in FUSIBLE:
            fused.update(node.outputs)
    return found


def _is_short(node: Node) -> bool:
    if node.op != "MatMul" or not node.y.from_data or any(x.rank < 2 for x in node.inputs):
        return False
    return isinstance(terms := node.x.shape[-1], int) and 0 < terms < SHORTEST


@guard(affected)
def lengthen_short_product(node: Node) -> Outcome:
    """Add terms that are zero.

    Before: [1, 3] @ [3, 12].  After: [1, 8] @ [8, 12].
    """
    (x, w), extra = node.inputs, SHORTEST - node.x.fixed(-1)
    return x.pad_axis(-1, 0, extra) @ w.pad_axis(-2, 0, extra)
