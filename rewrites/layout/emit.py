"""Rebuild a graph with ops in their chosen layouts. Any choice gives the same values: transposes come on demand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Node, Value
from rewrites.layout.table import ONE_AXIS, Order, follows, induced


@dataclass(frozen=True)
class Stored:
    value: Value
    order: Order


def _stored(tensor: Value | Stored) -> Stored:
    return tensor if isinstance(tensor, Stored) else Stored(tensor, tuple(range(tensor.rank)))


def _in_order(tensor: Value | Stored, order: Sequence[int] | None = None) -> Value:
    x = _stored(tensor)
    return x.value.transpose(x.order.index(axis) for axis in (sorted(x.order) if order is None else order))


class Relayout(Retracer):
    def __init__(self, source: Graph, orders: Mapping[Node, Order]) -> None:
        super().__init__(source)
        self.orders = orders

    def plain(self, translated: Any) -> Value:
        return _in_order(translated)

    def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        if node.op in ("Transpose", "Shape"):
            x = _stored(args[0])
            if node.op == "Transpose":
                return [Stored(x.value, tuple(node.attrs["perm"].index(axis) for axis in x.order))]
            sizes = [x.value.size(x.order.index(axis)) for axis in range(x.value.rank)]
            return [self.b.vector(sizes[node.attrs.get("start", 0) : node.attrs.get("end")])]
        rule, order = follows(node), self.orders.get(node)
        if rule is None or order is None:
            return super().node(node, [None if x is None else _in_order(x) for x in args])
        inputs: list[Any] = []
        for index, x in enumerate(args):
            axes = rule.inputs.get(index)
            inputs.append(None if x is None else _in_order(x, None if axes is None else induced(order, axes)))
            if axes is not None and node.op in kinds.ELEMENTWISE:  # Broadcasting would line it up with the wrong axes.
                inputs[-1] = inputs[-1].unsqueeze(*(place for place, axis in enumerate(order) if axis not in axes))
        return [Stored(y, induced(order, rule.output)) for y in self._reordered(node, inputs, order)]

    def _reordered(self, node: Node, inputs: list[Any], order: Order) -> Sequence[Value]:
        op, x, rank = node.op, inputs[0], len(order)

        def moved(axes: Any) -> list[int]:
            return [order.index(axis % rank) for axis in axes]

        if op in (*kinds.REDUCTIONS, "Squeeze", "Unsqueeze"):
            return [node.apply_along(x, moved(node.axes))]
        if op in ONE_AXIS:
            return node.apply_to(inputs, axis=order.index(node.axis))
        if op == "Slice":
            inputs += [None] * (5 - len(inputs))
            axes = range(inputs[1].fixed(0)) if inputs[3] is None else inputs[3].ints()
            inputs[3] = self.b.constant(moved(axes), inputs[1].dtype)
        elif op == "CumSum":
            inputs[1] = self.b.constant(moved(inputs[1].ints())[0])
        elif op == "Pad":
            inputs[1] = inputs[1].gather([*order, *np.add(order, rank)])
        elif op in ("Tile", "Expand"):
            inputs[1] = inputs[1].gather(order)
        return node.apply_to(inputs)
