"""Bounds on tensors that depend on the data, as tensors that do not."""

from __future__ import annotations

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.builder import is_small
from rewrites.ir.values import Node, Size, Value

RISING = frozenset("Add Sum Min Max Floor Ceil Round Relu ReduceSum ReduceMax ReduceMin Concat CumSum".split())
"""Ops whose result grows with each of their data inputs."""
FALLING = (("Neg", 0), ("Sub", 1), ("Div", 1))  # The result shrinks as this operand grows.
UNIT_RANGES = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1), "Sign": (-1, 1)}
DEEPEST = 200
MOST_WIDENINGS = 4
LARGEST = 1 << 30
"""A larger bound counts as none, since arithmetic on it could wrap around."""


class Intervals:
    def __init__(self) -> None:
        self._found: dict[tuple[Value, bool, bool], Value | None] = {}
        self.declared: dict[Value, tuple[Size, Size]] = {}
        self._depth = 0

    def declare(self, value: Value, low: Size, high: Size) -> Value:
        self.declared.setdefault(value, (low, high))
        return value

    def bound(self, value: Value, upper: bool, fixed: bool = False) -> Value | None:
        """Return an elementwise bound, or None. With `fixed` it is a constant; else it may depend on shapes."""
        if value.const is not None or not (value.from_data or fixed):
            return value
        key = (value, upper, fixed)
        if key not in self._found and self._depth < DEEPEST:
            self._depth += 1
            limit = self._derive(value, upper, fixed)
            self._found[key] = None if limit is None or (not limit.is_float and _is_huge(limit)) else limit
            self._depth -= 1
        return self._found.get(key)

    def _filled(self, value: Value, size: Size, upper: bool, fixed: bool) -> Value | None:
        limit = self.bound(value.builder.scalar(size), upper, fixed)
        return None if limit is None or (fixed and not value.static) else limit.cast(value.dtype).expand(value.sizes)

    def _derive(self, value: Value, upper: bool, fixed: bool) -> Value | None:
        node = value.node
        derived = None if node is None or _is_narrow(value) else self._through(node, value, upper, fixed)
        if (ends := self.declared.get(value) or _natural_range(value)) is not None:
            declared = self._filled(value, ends[upper], upper, fixed)
            if derived is None or declared is None:
                return declared if derived is None else derived
            return derived.minimum(declared) if upper else derived.maximum(declared)
        return derived

    def _through(self, node: Node, value: Value, upper: bool, fixed: bool) -> Value | None:
        op, b = node.op, value.builder

        def same(x: Value) -> Value | None:
            return self.bound(x, upper, fixed)

        if op == "Shape" and not upper:
            return b.full(value.sizes, 0, value.dtype)
        if op in ("ArgMax", "ArgMin") or (op == "TopK" and value is node.outputs[1]):
            return self._filled(value, node.x.size(node.axis) - 1 if upper else 0, upper, fixed)
        if op in ("Gather", "GatherElements", "GatherND") and node.inputs[1].const is None:
            whole = same(node.x)
            if whole is not None and op == "Gather":  # Each column of a table keeps its own bound.
                rows = whole.reduce("Max" if upper else "Min", node.axis)
                return rows.unsqueeze(*range(node.axis, node.axis + node.inputs[1].rank)).expand(value.sizes)
            return None if whole is None else whole.reduce("Max" if upper else "Min").expand(value.sizes)
        if op == "Loop":
            return self._after_loop(node, node.outputs.index(value), upper)
        if op == ("Min" if upper else "Max"):  # One bounded operand is enough.
            known = [limit for x in node.inputs if (limit := same(x)) is not None]
            return b.op(op, *known).expand(value.sizes) if known else None
        if op == "Pad" and node.attrs.get("mode", "constant") != "constant":
            return None
        if op == "Where":
            a, c = same(node.inputs[1]), same(node.inputs[2])
            return None if a is None or c is None else (a.maximum(c) if upper else a.minimum(c)).expand(value.sizes)
        if op in ("Mul", "Div", "ReduceProd"):
            return self._product(node, upper, fixed)
        if op == "Clip" and len(node.inputs) == 3 and all(x.const is not None for x in node.inputs[1:]):
            return node.inputs[1 + upper].expand(value.sizes)
        if op == "Mod" and node.inputs[1].never_negative and not node.attrs.get("fmod"):
            divisor = self.bound(node.inputs[1], True, fixed)
            return None if divisor is None else ((divisor - 1) * int(upper)).expand(value.sizes)
        options = node.args[len(node.operands) :]
        is_monotonic = op in (*RISING, *kinds.MOVES, "Sub", "Neg", "Cast", "Pad")
        if not is_monotonic or any(x is not None and x.from_data for x in options):
            return None
        limits = [self.bound(x, upper != ((op, i) in FALLING), fixed) for i, x in enumerate(node.operands)]
        if op == "Concat" and value.is_float and value.static and any(limit is not None for limit in limits):
            endless = (b.full(x.sizes, np.inf if upper else -np.inf, x.dtype) for x in node.inputs)
            limits = [other if limit is None else limit for limit, other in zip(limits, endless, strict=True)]
        if any(limit is None or (op == "Cast" and not value.is_float and _is_huge(limit)) for limit in limits):
            return None
        result = node.apply_to([*limits, *options])[node.outputs.index(value)]
        return result if result.const is not None or not fixed else None

    def _after_loop(self, node: Node, port: int, upper: bool) -> Value | None:
        """Return a bound that holds for a loop's state at the start, and after a step if it held before."""
        body, value = node.attrs["body"], node.outputs[port]
        if port >= len(body.inputs) - 2:
            each = self.bound(body.outputs[1 + port], upper, fixed=True)
            return None if each is None or not value.static else each.expand(value.sizes)
        claim = self.bound(node.inputs[2 + port], upper, fixed=True)
        for _ in range(MOST_WIDENINGS):
            if claim is None or claim.const is None:
                break
            assuming = Intervals()
            assuming.declared, assuming._depth = self.declared, self._depth
            assuming._found[body.inputs[2 + port], upper, True] = claim
            after = assuming.bound(body.outputs[1 + port], upper, fixed=True)
            if after is None or after.const is None:
                break
            if (after.const <= claim.const if upper else after.const >= claim.const).all():
                return claim
            claim = claim.maximum(after) if upper else claim.minimum(after)
        return None

    def _product(self, node: Node, upper: bool, fixed: bool) -> Value | None:
        operands = node.operands
        signed = [i for i, x in enumerate(operands) if not self.never_negative(x)]
        if signed and (not upper or signed not in {"Mul": ([0], [1]), "Div": ([0],)}.get(node.op, ())):
            return None
        limits = [self.bound(x, upper != ((node.op, i) in FALLING), fixed) for i, x in enumerate(operands)]
        if any(limit is None for limit in limits):
            return None
        # Where one operand is negative, the result is at most 0.
        limits = [x.maximum(0) if x is not None and i in signed else x for i, x in enumerate(limits)]
        if node.op == "Div" and limits[1] is not None and not node.y.is_float:
            limits[1] = limits[1].maximum(1)
        wide = [x if x is None or x.is_float else x.cast(np.int64) for x in limits]
        result = node.y.builder.op(node.op, *wide, *node.args[len(operands) :], **node.attrs)
        return None if _is_huge(result) else result.cast(node.y.dtype)

    def never_negative(self, value: Value) -> bool:
        least = self.bound(value, False, fixed=True)
        return least is not None and least.never_negative

    def decided(self, op: str, a: Value, b: Value) -> Value | None:
        """Return a comparison of counts whose answer follows from their bounds."""
        if a.dtype.kind != "i" or not (is_small(a.shape) and is_small(b.shape)):
            return None
        small, large = (a, b) if op.startswith("Less") else (b, a)
        for holds in (True, False):
            x, y = self.bound(small, holds, True), self.bound(large, not holds, True)
            if x is not None and y is not None:
                answer = (x <= y if op.endswith("Equal") else x < y).const
                if answer is not None and (answer.all() if holds else not answer.any()):
                    return a.builder.constant(answer)
        return None


def _is_narrow(value: Value) -> bool:
    return not value.is_float and value.dtype.itemsize <= 2


def _natural_range(value: Value) -> tuple[int, int] | None:
    if _is_narrow(value):
        return (0, 1) if value.dtype == bool else (int(np.iinfo(value.dtype).min), int(np.iinfo(value.dtype).max))
    return None if value.node is None else UNIT_RANGES.get(value.node.op)


def _is_huge(limit: Value) -> bool:
    array = limit.const
    return array is not None and array.size > 0 and not -LARGEST < float(array.min()) <= float(array.max()) < LARGEST
