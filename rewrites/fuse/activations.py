"""Activations that are written out in arithmetic. Each is recognised by what it computes, however it is written."""

from __future__ import annotations

import math

import numpy as np

from rewrites.driver import Outcome, Skipped, rewrite
from rewrites.fuse.finite import Holds, may_hold
from rewrites.fuse.matching import affine_step, is_magnified, number, scalar_affine
from rewrites.ir.sweep import ELEMENTWISE
from rewrites.ir.values import Node, Value

DEEPEST = 5
PIECEWISE = ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Relu", "Max", "Min", "Where")


@rewrite("Min", "Max")
def fuse_clip(node: Node) -> Outcome:
    """Replace Max[0] -> Min[6], or Relu -> Min[6], with Clip[0, 6], and Max[0] alone with Relu."""
    if not node.y.is_float or (outer := _bound(node)) is None:
        return None
    x, low, high = outer
    if x.used_once and (inner := _bound(x.node)) is not None and max(low, inner[1]) <= min(high, inner[2]):
        x, low, high = inner[0], max(low, inner[1]), min(high, inner[2])
    if (low, high) == (0, math.inf):
        return x.apply("Relu")
    return x.apply("Clip", x.like(low), x.like(high)) if math.isfinite(high - low) else None


@rewrite("Relu")
def drop_idle_relu(node: Node) -> Outcome:
    """Remove a Relu that follows a Clip[0, 6] or another Relu."""
    clip = node.x.made_by("Clip")
    is_clipped = clip is not None and all((end := number(clip.arg(i))) is not None and end >= 0 for i in (1, 2))
    return node.x if is_clipped or node.x.made_by("Relu") else None


def _bound(node: Node | None) -> tuple[Value, float, float] | None:
    if node is not None and node.op == "Relu":
        return node.x, 0, math.inf
    if node is None or node.op not in ("Min", "Max") or len(node.inputs) != 2:
        return None
    for x, other in (node.inputs, node.inputs[::-1]):
        if (limit := number(other)) is not None and math.isfinite(limit) and x.shape == node.y.shape:
            return (x, limit, math.inf) if node.op == "Max" else (x, -math.inf, limit)
    return None


@rewrite("Add", "Sub", "Max", "Where")
def fuse_leaky_relu(node: Node) -> Outcome:
    """Replace Max(x, a * x), Relu(x) - a * Relu(-x), Relu(x) + a * (x - |x|) / 2 and the like with PRelu[a].

    Equal slopes are not enough: Where(x > 0, x, 0) removes NaN, and x - |x| makes one of infinity.
    """
    if not node.y.is_float or not node.y.from_data:
        return None
    for x in _ancestors(node.y, DEEPEST):
        found = _slopes(node.y, x, DEEPEST)
        if found is not None and np.allclose(found[0], 1, rtol=1e-7, atol=0) and not (found[1] == 1).all():
            below = found[1]
            if (reason := _differs(node.y, x, below)) is not None:
                return Skipped(reason)
            if (below == below.flat[0]).all():
                return x.apply("LeakyRelu", alpha=float(below.flat[0])) if below.any() else x.apply("Relu")
            return x.apply("PRelu", x.like(below).with_rank(x.rank))
    return None


def _differs(y: Value, x: Value, below: np.ndarray) -> str | None:
    """Return why y is not the activation of x with this slope, although it equals it on ordinary numbers."""

    def at(value: Value, probe: np.ndarray) -> np.ndarray:
        if value is x or value.node is None:
            return probe if value is x else value.array()
        return ELEMENTWISE[value.node.op](*(at(operand, probe) for operand in value.node.inputs))

    def both(element: float) -> tuple[np.ndarray, np.ndarray]:
        probe = np.array(element, x.dtype)
        with np.errstate(all="ignore"):
            fused = np.where(probe < 0, probe * below.astype(x.dtype) if below.any() else 0, probe)
            written, fused = np.broadcast_arrays(at(y, probe), fused)
        return written, fused

    for element, level in ((np.nan, Holds.NAN), (np.inf, Holds.INFINITY), (-np.inf, Holds.INFINITY)):
        if not np.array_equal(*both(element), equal_nan=True) and may_hold(x) >= level:
            return f"the fused activation would give another value for {element}"
    if any(not np.array_equal(*np.signbit(both(element))) for element in (-1, -0.0, 0.0)) and is_magnified(y):
        return "the fused activation would give a zero of the other sign"
    return None


def _ancestors(value: Value, depth: int) -> list[Value]:
    """Return the tensors that several nodes read, nearest first: where the two arms of an activation may part."""
    found: dict[Value, None] = {}
    level = [value]
    for _ in range(depth):
        nodes = [node for y in level if (node := y.made_by(*PIECEWISE)) is not None]
        level = list({x: None for node in nodes for x in node.inputs if x.const is None and x.shape == value.shape})
        found.update((x, None) for x in level if not x.used_once and x.dtype == value.dtype)
    return list(found)


def _slopes(value: Value, x: Value, depth: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the slopes for x > 0 and for x < 0, if the tensor is linear in x on each side of 0."""
    if value is x or number(value) == 0:
        return np.array(float(value is x)), np.array(float(value is x))
    node = value.made_by(*PIECEWISE)
    if node is None or not depth:
        return None
    if (step := affine_step(node)) is not None:
        inner = None if step.shift.any() else _slopes(step.x, x, depth - 1)
        return inner and (inner[0] * step.scale, inner[1] * step.scale)
    parts = [part for y in node.inputs[node.op == "Where" :] if (part := _slopes(y, x, depth - 1)) is not None]
    if len(parts) != len(node.inputs) - (node.op == "Where") or len(parts) > 2:
        return None
    (a_above, a_below), (b_above, b_below) = parts[0], parts[-1]
    if node.op == "Where":
        test = node.x.made_by("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
        if test is None or test.x is not x or number(test.inputs[1]) != 0:
            return None
        return (a_above, b_below) if test.op.startswith("Greater") else (b_above, a_below)
    return {
        "Add": (a_above + b_above, a_below + b_below),
        "Sub": (a_above - b_above, a_below - b_below),
        "Max": (np.maximum(a_above, b_above), np.minimum(a_below, b_below)),
        "Min": (np.minimum(a_above, b_above), np.maximum(a_below, b_below)),
        "Relu": (np.maximum(a_above, 0), np.minimum(a_below, 0)),
        "Abs": (np.abs(a_above), -np.abs(a_below)),
    }.get(node.op)


@rewrite("Mul", "Div")
def fuse_gates(node: Node) -> Outcome:
    """Rewrite the product of a tensor and a gate as the hard swish, GELU or swish that TensorRT recognises.

    Before: x * Clip(x + 3, 0, 6) / 6,  0.5 * x * (1 - Erf(-x / sqrt(2))),  x / (1 + Exp(-x))
    After:  x * HardSigmoid(x),  x * (Erf(x / sqrt(2)) + 1) * 0.5,  x * Sigmoid(x)
    """
    if not node.y.is_float:
        return None
    inner, factor, offset = scalar_affine(node.y)
    if offset:
        return None
    if (gate := _hard_sigmoid(inner, factor)) is not None:
        return gate
    if node.op == "Div" and (logit := _logit(node.inputs[1])) is not None:
        # A Sigmoid may be off by 1e-7 where it is near 0, which a large factor or a logarithm would bring out.
        is_gate = node.x.const is not None or scalar_affine(node.x)[0] is scalar_affine(logit)[0]
        if not is_gate or is_magnified(node.y):
            return Skipped("a Sigmoid would lose the digits of small values")
        return node.x * logit.apply("Sigmoid")
    if (product := inner.made_by("Mul")) is None:
        return None
    for left, right in (product.inputs, product.inputs[::-1]):
        curve, scale, shift = scalar_affine(right)
        for x, weight, bias in ((left, 1.0, 0.0), scalar_affine(left)):
            total = factor * weight * scale
            if not bias and not shift and (gate := _hard_sigmoid(curve, total)) is not None:
                return x * gate
            if not bias and (erf := curve.made_by("Erf")) is not None and abs(shift) == abs(scale) != 0:
                source, slope, moved = scalar_affine(erf.x, x)
                sign = shift / scale
                if source is x and not moved and _near(slope * sign, 0.5**0.5) and _near(total * sign, 0.5):
                    return None if _is_usual_gelu(node, erf) else x * ((x / 2**0.5).apply("Erf") + 1) * 0.5
    return None


def _near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)


def _is_usual_gelu(last: Node, erf: Node) -> bool:
    return erf.x.made_by("Div") is not None and any(number(value) == 0.5 for value in last.inputs)


def _hard_sigmoid(value: Value, factor: float) -> Value | None:
    """Return `value * factor` as a HardSigmoid, if it is a line that is clipped to [0, 1]."""
    clip = value.made_by("Clip")
    if clip is None or factor <= 0 or number(clip.arg(1)) != 0 or not _near((number(clip.arg(2)) or 0) * factor, 1):
        return None
    step = affine_step(clip.x.node)
    if step is None or step.scale.size != 1 or step.shift.size != 1:
        return None
    return step.x.apply("HardSigmoid", alpha=step.scale.item() * factor, beta=step.shift.item() * factor)


def _logit(divisor: Value) -> Value | None:
    """Return the x for which the divisor is 1 + Exp(-x)."""
    power, scale, shift = scalar_affine(divisor)
    exp = power.made_by("Exp")
    negation = None if exp is None else exp.x.made_by("Neg")
    return negation.x if negation is not None and scale == shift == 1 else None
