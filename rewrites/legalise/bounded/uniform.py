"""Compute a bound from sizes alone. TensorRT cannot compute a shape with tensors whose own shape is open."""

from __future__ import annotations

import functools

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.graph import reachable
from rewrites.ir.values import Value, count

PICKING = kinds.MOVES | {"GatherElements", "GatherND", "Pad", "ReduceMax", "ReduceMin"}
RISING = frozenset("Add Cast Ceil Floor Max Min Relu Round Sum".split())


def from_sizes(bound: Value) -> Value:
    """Return an upper bound at least as large, in which one number stands for each tensor of an open shape."""

    @functools.cache
    def found(x: Value, upper: bool) -> Value | None:
        if (node := x.node) is None or _is_closed(x):
            numbers = x.cast(np.int32) if x.dtype == bool else x
            return numbers.reduce("Max" if upper else "Min") if x.static and 0 not in x.shape else None
        if x.dtype == bool:
            return x.builder.constant(upper, np.int32)
        if node.op == "Range":
            return node.inputs[upper] if node.inputs[2].never_negative else None
        if node.op == "Mul":
            a, b = ([found(y, side) for side in (False, True)] for y in node.inputs)
            products = [p * q for p in a for q in b if p is not None and q is not None]
            return x.builder.op("Max" if upper else "Min", *products) if len(products) == 4 else None
        ends = [found(y, upper != (i == 1 and node.op == "Sub")) for i, y in enumerate(node.operands)]
        if node.op == "Pad":
            ends.append(x.like(0) if node.arg(2) is None else found(node.inputs[2], upper))
        if len(known := [end for end in ends if end is not None]) < len(ends):
            return None
        if node.op in PICKING:
            return x.builder.op("Max" if upper else "Min", *known)
        if node.op in ("CumSum", "ReduceSum"):
            axes = node.inputs[1].ints() if node.op == "CumSum" else node.axes or []
            total = known[0] * x.builder.scalar(count(map(node.x.size, axes))).cast(x.dtype)
            return total.maximum(0) if upper else total.minimum(0)
        is_scaling = node.op == "Div" and _is_plain_factor(node.inputs[1])
        return node.apply_to(known)[0] if node.op in RISING or node.op == "Sub" or is_scaling else None

    return bound if _is_closed(bound) or (simpler := found(bound, True)) is None else simpler


def _is_plain_factor(x: Value) -> bool:
    return x.shape == (1,) * x.rank and x.never_negative


def _is_closed(x: Value) -> bool:
    earlier = reachable([x], lambda y: () if y.node is None or y.node.op in ("Shape", "Size") else y.node.inputs)
    return all(y.static for y in earlier)
