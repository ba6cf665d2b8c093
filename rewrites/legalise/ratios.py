"""Floats that are really quotients of integers, as a numerator and a denominator that are computed in int64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from fractions import Fraction

import numpy as np
from numpy.typing import DTypeLike

from rewrites.ir import kinds
from rewrites.ir.values import Node, Size, Value, count

LARGEST = 2**63
USUAL = 2**24
"""Sizes, counts and indices stay below this, and float32 holds every integer up to it."""
MOST_FRACTIONS = 4096
ROUNDINGS = ("Floor", "Ceil", "Round")


class Fidelity(IntEnum):
    """How closely the float64 of the original follows the ratio."""

    NEAR = 0
    AT_TIES = 1
    """It is exact wherever the ratio is a whole number or a half, so both round alike."""
    EXACT = 2


@dataclass(frozen=True)
class Ratio:
    above: Value
    below: Size
    """Never negative."""
    reach: float
    """A bound on the numerator's magnitude."""
    fidelity: Fidelity = Fidelity.EXACT

    @property
    def is_whole(self) -> bool:
        return isinstance(self.below, int) and self.below == 1

    @property
    def divides_by_data(self) -> bool:
        """Return whether the data may make the denominator zero, which only floats can divide by."""
        return isinstance(self.below, Value) and self.below.from_data

    def as_float(self, dtype: DTypeLike) -> Value:
        self.above.unbounded &= self.reach > USUAL
        return self.above.cast(dtype) / (self.below if isinstance(self.below, int) else self.below.cast(dtype))


def of_integers(x: Value) -> Ratio:
    bits = 8 * x.dtype.itemsize
    return Ratio(x.cast(np.int64), 1, 2.0 ** min(bits, 61) if x.unbounded else min(2.0**bits, USUAL))


def of_constant(x: Value, short: bool = False) -> Ratio | None:
    """Return the simplest fractions that round to the elements, over one denominator.

    With `short`, a float64 that was widened from float32 is rounded to as a float32, which keeps the terms small.
    """
    array = x.array()
    if not array.size or array.size > MOST_FRACTIONS or not (np.abs(array) < 2**62).all():
        return None
    if short and (array.astype(np.float32) == array).all():
        array = array.astype(np.float32)
    below, fidelity, fractions = 1, Fidelity.EXACT, []
    for element in array.flat:
        exact = Fraction(float(element))
        simple = (exact.limit_denominator(10**digits) for digits in range(10))
        fraction = next((f for f in simple if array.dtype.type(float(f)) == element), None)
        if fraction is None or (below := math.lcm(below, fraction.denominator)) >= 2**31:
            return None
        if fraction != exact:  # A product with an error this small still rounds to the whole number that it should be.
            fidelity = min(fidelity, Fidelity.AT_TIES if abs(exact / fraction - 1) * 2**54 <= 1 else Fidelity.NEAR)
        fractions.append(fraction)
    above = [int(fraction * below) for fraction in fractions]
    if (reach := max(map(abs, above))) >= LARGEST:
        return None
    return Ratio(x.builder.constant(np.array(above, np.int64).reshape(array.shape)), below, reach, fidelity)


def of_operands(operands: Sequence[Value], ratio_of: Callable[[Value], Ratio | None]) -> list[Ratio] | None:
    if any(x.const is None and ratio_of(x) is None for x in operands):
        return None
    parts = [part for x in operands if (part := ratio_of(x)) is not None]
    return parts if len(parts) == len(operands) else None


def _reach(below: Size) -> float:
    return below if isinstance(below, int) else USUAL


def aligned(parts: Sequence[Ratio]) -> tuple[list[Value], Size, list[float]]:
    """Return the numerators over a common denominator, that denominator, and the numerators' bounds."""
    fixed = [part.below for part in parts if isinstance(part.below, int)]
    if len(fixed) == len(parts) and (below := math.lcm(*fixed)) < 2**62:
        scaled = [
            (part.above * (below // own), part.reach * below / own) for part, own in zip(parts, fixed, strict=True)
        ]
        return [above for above, _ in scaled], below, [reach for _, reach in scaled]
    if all(part.below is parts[0].below for part in parts):
        return [part.above for part in parts], parts[0].below, [part.reach for part in parts]
    others = [[other.below for other in (*parts[:i], *parts[i + 1 :])] for i in range(len(parts))]
    return (
        [functools.reduce(Value.__mul__, rest, part.above) for part, rest in zip(parts, others, strict=True)],
        count(part.below for part in parts),
        [part.reach * math.prod(map(_reach, rest)) for part, rest in zip(parts, others, strict=True)],
    )


def _times(a: Ratio, b: Ratio) -> Ratio:
    exact, other = (a, b) if a.fidelity == Fidelity.EXACT else (b, a)
    is_constant = other.above.const is not None and isinstance(other.below, int)
    keeps = exact.fidelity == Fidelity.EXACT and (other.fidelity == Fidelity.EXACT or is_constant)
    return _reduced(a, b, other.fidelity if keeps else Fidelity.NEAR)


def _reduced(a: Ratio, b: Ratio, fidelity: Fidelity) -> Ratio:
    """Return the product, without the factors that a constant shares with the other's denominator."""
    for _ in range(2):
        if b.above.const is not None and isinstance(a.below, int):
            shared = math.gcd(a.below, *b.above.ints())
            a, b = replace(a, below=a.below // shared), replace(b, above=b.above / shared, reach=b.reach / shared)
        a, b = b, a
    return Ratio(a.above * b.above, a.below * b.below, a.reach * b.reach, fidelity)


def _divided(a: Ratio, b: Ratio) -> Ratio | None:
    fidelity = min(a.fidelity, Fidelity.AT_TIES) if b.fidelity == Fidelity.EXACT else Fidelity.NEAR
    if b.above.const is not None:
        divisors = b.above.ints()
        if 0 in divisors or (below := math.lcm(*divisors)) >= 2**62 or not isinstance(b.below, int):
            return None
        if below * b.below // min(map(abs, divisors)) >= LARGEST:
            return None
        above = below // b.above.const * b.below
        if b.fidelity == Fidelity.EXACT and below & (below - 1) == 0:
            fidelity = a.fidelity
        return _reduced(a, Ratio(b.above.like(above), below, float(np.abs(above).max())), fidelity)
    is_positive = b.above.never_negative
    above = a.above * b.below
    return Ratio(
        above if is_positive else (b.above < 0).where(-above, above),
        (b.above if is_positive else b.above.maximum(-b.above)) * a.below,
        a.reach * _reach(b.below),
        fidelity,
    )


def rounded(ratio: Ratio, op: str) -> Value:
    """Return the integers that Floor, Ceil, Round (to even) or a Cast makes of the ratio."""
    above, below = ratio.above, ratio.below
    if ratio.is_whole:
        return above
    below = below if isinstance(below, int) else below.maximum(1)
    if op == "Cast":
        return above / below
    towards_zero = above / below
    rest = above - towards_zero * below
    if op == "Ceil":
        return (rest > 0).where(towards_zero + 1, towards_zero)
    if above.never_negative:
        floor = towards_zero
    else:
        floor, rest = (rest < 0).where(towards_zero - 1, towards_zero), (rest < 0).where(rest + below, rest)
    if op == "Floor":
        return floor
    is_odd = floor - floor / 2 * 2
    return (rest * 2 + is_odd * is_odd > below).where(floor + 1, floor)


def follow(node: Node, ratio_of: Callable[[Value], Ratio | None]) -> Ratio | None:
    """Return the ratio of a node's result, where its float operands are ratios. It does not take the roundings."""
    data = node.inputs[1:] if node.op == "Where" else node.operands
    if len(node.outputs) > 1 or not all(x.name and x.dtype == node.y.dtype for x in data):
        return None
    if (parts := of_operands(data, ratio_of)) is None or any(part.divides_by_data for part in parts):
        return None
    try:
        result = _follow(node, parts)
    except OverflowError:
        return None
    if result is None or (isinstance(result.below, int) and result.below >= 2**62):
        return None
    if result.reach >= LARGEST:  # The sweep over the sizes tells whether they do get that large.
        return None if node.y.from_data else replace(result, fidelity=Fidelity.NEAR)
    return result


def _follow(node: Node, parts: list[Ratio]) -> Ratio | None:
    op, first, b = node.op, parts[0], node.y.builder
    fidelity = min(part.fidelity for part in parts)
    if op == "Mul":
        return _times(*parts)
    if op == "Div":
        return _divided(*parts)
    if op == "Reciprocal":
        return _divided(Ratio(first.above.like(1), 1, 1), first)
    if op == "Pow":
        is_square = (exponent := node.inputs[1].const) is not None and not exponent.ndim and exponent == 2
        return _times(first, first) if is_square else None
    if op == "Sign":
        return Ratio(first.above.clip(-1, 1), 1, 1, fidelity)
    if op in ("Neg", "Abs", "Relu"):
        above = -first.above if op == "Neg" else first.above.maximum(0 if op == "Relu" else -first.above)
        return replace(first, above=above)
    if op in kinds.MOVES - {"Concat"}:
        below = first.below
        if isinstance(below, Value) and below.rank:
            (below,) = node.apply_to([below.expand(node.x.sizes), *node.args[1:]])
        return replace(first, above=node.apply_to([first.above.expand(node.x.sizes), *node.args[1:]])[0], below=below)
    if op in ("ReduceMin", "ReduceMax", "ReduceSum", "ReduceMean") and (axes := node.axes) is not None:
        return _reduction(node, first, axes)
    if op == "Concat":
        if all(isinstance(part.below, int) for part in parts):
            aboves, below, reaches = aligned(parts)
        else:
            aboves, reaches = [part.above for part in parts], [part.reach for part in parts]
            belows = [p.above.like(p.below).expand(x.sizes) for p, x in zip(parts, node.inputs, strict=True)]
            below = b.op(op, *belows, **node.attrs)
        whole = (above.expand(x.sizes) for above, x in zip(aboves, node.inputs, strict=True))
        return Ratio(b.op(op, *whole, **node.attrs), below, max(reaches), fidelity)
    if op in ("Where", "Min", "Max") and len(parts) == 2 and any(isinstance(part.below, Value) for part in parts):
        (x, y), _, reaches = aligned(parts)
        chosen, second = node.x if op == "Where" else x < y if op == "Min" else x > y, parts[1]
        if max(reaches) >= LARGEST:
            fidelity = Fidelity.NEAR
        above, below = chosen.where(first.above, second.above), chosen.where(first.below, second.below)
        return Ratio(above, below, max(first.reach, second.reach), fidelity)
    if op not in ("Add", "Sub", "Min", "Max", "Clip", "Where", "Mod"):
        return None
    aboves, below, reaches = aligned(parts)
    if op in ("Add", "Sub", "Mod") and all(part.fidelity < Fidelity.EXACT for part in parts):
        fidelity = Fidelity.NEAR
    if op == "Mod":
        x, divisor = aboves
        if divisor.const is None or not divisor.const.all() or max(reaches) >= LARGEST:
            return None
        fidelity = fidelity if parts[1].fidelity == Fidelity.EXACT else Fidelity.NEAR
        return Ratio(x - x / divisor * divisor, below, reaches[1], fidelity)
    above = node.x.where(*aboves) if op == "Where" else b.op(op, *aboves)
    return Ratio(above, below, sum(reaches) if op in ("Add", "Sub") else max(reaches), fidelity)


def _reduction(node: Node, ratio: Ratio, axes: list[int]) -> Ratio | None:
    keep, kind = bool(node.attrs.get("keepdims", 1)), node.op.removeprefix("Reduce")
    if isinstance(ratio.below, Value) and ratio.below.rank:
        return None
    above = ratio.above.expand(node.x.sizes)
    if kind in ("Min", "Max"):
        return replace(ratio, above=above.reduce(kind, axes, keep))
    terms = count(node.x.size(axis) for axis in axes)
    fidelity = Fidelity.EXACT if ratio.fidelity == Fidelity.EXACT else Fidelity.NEAR
    total = Ratio(above.reduce("Sum", axes, keep), ratio.below, ratio.reach * _reach(terms), fidelity)
    return total if kind == "Sum" else _divided(total, Ratio(above.like(terms), 1, _reach(terms)))
