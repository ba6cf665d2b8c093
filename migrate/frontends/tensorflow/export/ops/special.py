"""Special functions, from series and polynomial fits that hold to about float32's precision."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from migrate.frontends.tensorflow.export.registry import Op, lowers
from migrate.frontends.tensorflow.graph import Ref
from rewrites.ir.values import Value

SHIFT = 6
"""The asymptotic series of the gamma function are used from here on, and a recurrence below."""


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial whose constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _widened(x: Value) -> Value:
    return x.cast(np.float32) if x.dtype == np.float16 else x


def _scaled_tail() -> list[float]:
    """Fit log(erfc(z) / t) + z * z by a polynomial in t = 2 / (2 + z), up to where erfc underflows."""
    z = np.linspace(0, 11, 400)
    t = 2 / (2 + z)
    return list(np.polynomial.polynomial.polyfit(2 * t - 1, np.log([math.erfc(v) for v in z] / t) + z * z, 9))


def _is_gelu(op: Op) -> bool:
    """Tell whether erfc(c * x) is only ever multiplied by x, as in GELU. Its far tail is then a rounding error."""
    if (graph := op.graph) is None:
        return False

    def unscaled(ref: Ref) -> Ref:
        node = graph.nodes[ref.node]
        varying = [x for x in node.inputs if graph.source_of(x, "Cast").op != "Const"]
        return unscaled(varying[0]) if node.op in ("Mul", "RealDiv", "Neg") and len(varying) == 1 else ref

    x, readers = unscaled(op.node.inputs[0]), graph.consumers.get(op.name, [])
    return bool(readers) and all(node.op == "Mul" and x in map(unscaled, node.inputs) for node in readers)


@lowers("Erfc")
def erfc(op: Op, x: Value) -> Value:
    scaling = x.made_by("Mul", "Div")
    factors = [abs(c.const) for c in (scaling.inputs if scaling else ()) if c.const is not None and c.const.size == 1]
    if any(np.isclose(factor, root, 1e-3) for factor in factors for root in (2**0.5, 0.5**0.5)) and _is_gelu(op):
        return 1 - x.apply("Erf")
    z = abs(_widened(x))
    t = 2 / (2 + z)
    tail = (t * (_polynomial(2 * t - 1, _scaled_tail()) - z * z).apply("Exp")).cast(x.dtype)
    return (x < 0).where(2 - tail, tail)


def _normal_quantile(p: Value, centred: Value) -> Value:
    """Compute erfinv(centred), given the tail probability p = (1 - |centred|) / 2 too."""
    reach = np.linspace(1e-3, 9.2, 2000)
    tails = np.array([math.erfc(v) for v in reach])
    depth, ratio = np.sqrt(-np.log(tails * (2 - tails))), reach / (1 - tails)
    root = (-(4 * p * (1 - p)).apply("Log")).maximum(0).apply("Sqrt")
    result = root
    for low, high in ((4.0, 9.4), (2.0, 4.0), (0.0, 2.0)):  # erfinv(y) / y is smooth in sqrt(-log(1 - y * y)).
        inside = (depth >= low) & (depth <= high)
        fit = np.polynomial.polynomial.polyfit((2 * depth[inside] - low - high) / (high - low), ratio[inside], 10)
        piece = _polynomial((2 * root - (low + high)) / (high - low), list(fit))
        result = piece if result is root else (root <= high).where(piece, result)
    return (p < 0).where(np.nan, p.eq(0).where(np.inf, result)) * centred


@lowers("Erfinv Ndtri")
def inverse_error(op: Op, x: Value) -> Value:
    y = _widened(x)
    if op.type == "Erfinv":
        return _normal_quantile((1 - abs(y)) / 2, y).cast(x.dtype)
    return (_normal_quantile(y.minimum(1 - y), 2 * y - 1) * 2**0.5).cast(x.dtype)


@lowers("Lgamma Digamma")
def gamma(op: Op, given: Value) -> Value:
    x = _widened(given)
    positive = (x < 0).where(1 - x, x)
    small = positive < SHIFT
    z = small.where(positive + SHIFT, positive)
    steps = [positive + step for step in range(SHIFT)]
    turn = (x - x.apply("Floor")) * np.pi
    if op.type == "Digamma":
        y = z.apply("Log") - 0.5 / z - _polynomial(1 / (z * z), (0, 1 / 12, -1 / 120, 1 / 252))
        y -= small.where(sum((1 / step for step in steps[1:]), 1 / positive), 0)
        return (turn.eq(0) & (x <= 0)).where(np.nan, (x < 0).where(y - np.pi / turn.apply("Tan"), y)).cast(given.dtype)
    series = _polynomial(1 / (z * z), (1 / 12, -1 / 360, 1 / 1260)) / z
    y = (z - 0.5) * z.apply("Log") - z + math.log(2 * np.pi) / 2 + series
    y -= small.where(math.prod(steps[1:], start=positive).apply("Log"), 0)
    y = (positive.eq(1) | positive.eq(2)).where(0, y)
    y = (x < 0).where((np.pi / turn.apply("Sin")).apply("Log") - y, y)
    return abs(x).eq(np.inf).where(np.inf, y).cast(given.dtype)
