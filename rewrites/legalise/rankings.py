"""Sorts of which only the beginning is used."""

from __future__ import annotations

from rewrites.driver import Outcome, rewrite
from rewrites.ir import kinds
from rewrites.ir.values import Node, Value


@rewrite("Gather", "Slice")
def shorten_top_k(node: Node) -> Outcome:
    """Replace TopK[9000] -> Gather -> the first 100 with TopK[100] -> Gather."""
    if node.x.rank != node.y.rank or not node.x.static or any(x.const is None for x in node.inputs[1:]):
        return None
    if node.op == "Gather":
        axis, picked = node.attrs.get("axis", 0), node.inputs[1].ints()
        is_beginning = picked == list(range(len(picked)))
    else:
        is_beginning = len(node.inputs) == 5 and (node.inputs[1].ints(), node.inputs[4].ints()) == ([0], [1])
        axis = node.inputs[3].ints()[0] if is_beginning else 0
    if not is_beginning or node.y.shape[axis] == node.x.shape[axis]:
        return None
    return _Beginning(node.y.fixed(axis)).of(node.x, axis % node.x.rank, 24)


class _Beginning:
    def __init__(self, length: int) -> None:
        self.length = length
        self._found: dict[tuple[Value, int], Value | None] = {}

    def of(self, value: Value, axis: int, depth: int) -> Value | None:
        """Return the first elements along an axis, if a shorter TopK can supply them."""
        if (value, axis) not in self._found:
            node = value.node
            self._found[value, axis] = self._shortened(node, value, axis, depth - 1) if node and depth else None
        return self._found[value, axis]

    def _shortened(self, node: Node, value: Value, axis: int, depth: int) -> Value | None:
        if node.op == "TopK" and node.axis == axis:
            return node.apply_to([node.x, value.builder.vector([self.length])])[node.outputs.index(value)]
        if node.op == "Gather" and node.inputs[1].rank == 1 and node.axis == axis:
            indices = self.of(node.inputs[1], 0, depth)
            return None if indices is None else node.x.gather(indices, axis)
        if node.op in ("Split", "Concat") and node.axis == axis:
            return None
        if node.op not in (*kinds.ELEMENTWISE, "Split", "Concat") or None in node.args:
            return None
        long = {x: own for x in node.operands if (own := axis - value.rank + x.rank) >= 0 and x.shape[own] != 1}
        short = {x: self.of(x, own, depth) for x, own in long.items()}
        if all(found is None for found in short.values()):
            return None
        inputs = [
            x if x not in long else x.slice(long[x], 0, self.length) if short[x] is None else short[x]
            for x in node.inputs
        ]
        return node.apply_to(inputs)[node.outputs.index(value)]
