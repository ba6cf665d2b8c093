"""Bounds on tensors that depend on the data, as tensors that do not."""

from __future__ import annotations

import numpy as np

from rewrites.core import kinds
from rewrites.core.values import Node, Size, Value

RISING = frozenset("Add Sum Min Max Floor Ceil Round Relu ReduceSum ReduceMax ReduceMin Concat CumSum".split())
"""Ops whose result grows with each of their data inputs."""
DEEPEST = 300


class Intervals:
    def __init__(self) -> None:
        self._found: dict[tuple[Value, bool, bool], Value | None] = {}
        self._declared: dict[Value, tuple[Size, Size]] = {}
        self._depth = 0

    def declare(self, value: Value, low: Size, high: Size) -> Value:
        self._declared.setdefault(value, (low, high))
        return value

    def bound(self, value: Value, upper: bool, fixed: bool = False) -> Value | None:
        """An elementwise bound of the same shape, or None. With `fixed` it is a constant; else it may follow shapes."""
        if value.const is not None or not (value.from_data or fixed):
            return value
        key = (value, upper, fixed)
        if key not in self._found and self._depth < DEEPEST:
            self._depth += 1
            self._found[key] = self._derive(value, upper, fixed)
            self._depth -= 1
        return self._found.get(key)

    def _filled(self, value: Value, size: Size, upper: bool, fixed: bool) -> Value | None:
        limit = self.bound(value.builder.scalar(size), upper, fixed)
        return None if limit is None else limit.cast(value.dtype).expand(value.sizes)

    def _derive(self, value: Value, upper: bool, fixed: bool) -> Value | None:
        node = value.node
        derived = None if node is None or value.dtype == bool else self._through(node, value, upper, fixed)
        if value in self._declared or value.dtype == bool:
            declared = self._filled(value, self._declared.get(value, (0, 1))[upper], upper, fixed)
            if derived is None or declared is None:
                return declared if derived is None else derived
            return derived.minimum(declared) if upper else derived.maximum(declared)
        return derived

    def _through(self, node: Node, value: Value, upper: bool, fixed: bool) -> Value | None:
        op, b = node.op, value.builder

        def same(x: Value) -> Value | None:
            return self.bound(x, upper, fixed)

        def opposite(x: Value) -> Value | None:
            return self.bound(x, not upper, fixed)

        if op == "Shape" and not upper:
            return b.full(value.sizes, 0, value.dtype)
        if op in ("ArgMax", "ArgMin") or (op == "TopK" and value is node.outputs[1]):
            return self._filled(
                value, node.x.size(node.attrs.get("axis", -(op == "TopK"))) - 1 if upper else 0, upper, fixed
            )
        if op in ("Gather", "GatherElements", "GatherND") and node.inputs[1].const is None:
            whole = same(node.x)
            return None if whole is None else whole.reduce("Max" if upper else "Min").expand(value.sizes)
        if op == ("Min" if upper else "Max"):  # One bounded operand is enough.
            known = [limit for x in node.inputs if (limit := same(x)) is not None]
            return b.op(op, *known).expand(value.sizes) if known else None
        if op == "Where":
            a, c = same(node.inputs[1]), same(node.inputs[2])
            return None if a is None or c is None else (a.maximum(c) if upper else a.minimum(c)).expand(value.sizes)
        if op in ("Mul", "Div", "ReduceProd"):
            return self._product(node, upper, fixed)
        if op == "Mod" and node.inputs[1].never_negative and not node.attrs.get("fmod"):
            divisor = self.bound(node.inputs[1], True, fixed)
            return None if divisor is None else ((divisor - 1) * int(upper)).expand(value.sizes)
        data = len(node.inputs) if op in kinds.BROADCASTING or op == "Concat" else 1
        if op not in (*RISING, *kinds.MOVES, "Sub", "Neg", "Cast") or any(
            x is not None and x.from_data for x in node.args[data:]
        ):
            return None
        limits = [
            opposite(x) if op == "Neg" or (op == "Sub" and i) else same(x) for i, x in enumerate(node.inputs[:data])
        ]
        if any(limit is None for limit in limits):
            return None
        result = b.ops(op, [*limits, *node.args[data:]], node.attrs, len(node.outputs))[node.outputs.index(value)]
        return result if result.const is not None or not fixed else None

    def _product(self, node: Node, upper: bool, fixed: bool) -> Value | None:
        operands = node.inputs[: 1 if node.op == "ReduceProd" else 2]
        lows = [self.bound(x, False, True) for x in operands]
        if not all(low is not None and low.never_negative for low in lows):
            return None
        limits = [self.bound(x, upper != (node.op == "Div" and i == 1), fixed) for i, x in enumerate(operands)]
        if any(limit is None for limit in limits):
            return None
        if node.op == "Div" and limits[1] is not None and not node.y.is_float:
            limits[1] = limits[1].maximum(1)
        return node.y.builder.op(node.op, *limits, *node.args[len(operands) :], **node.attrs)

    def decided(self, op: str, a: Value, b: Value) -> Value | None:
        """A comparison of counts whose answer follows from their bounds."""
        if a.dtype.kind != "i" or not (a.static and b.static) or max(int(np.prod(x.shape)) for x in (a, b)) > 8:
            return None
        small, large = (a, b) if op.startswith("Less") else (b, a)
        for holds in (True, False):
            x, y = self.bound(small, holds, True), self.bound(large, not holds, True)
            if x is not None and y is not None:
                answer = (x <= y if op.endswith("Equal") else x < y).array()
                if answer.all() if holds else not answer.any():
                    return a.builder.constant(answer)
        return None
