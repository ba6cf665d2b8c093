"""Sizes that are not known until run time, as polynomials over named unknowns.

Two sizes with the same text are equal for every input. An unknown whose name starts with "?" may be negative.
Nothing here uses the range of an optimisation profile, so a graph stays right outside its profile.
"""

from __future__ import annotations

import functools
import hashlib
import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeAlias

Terms: TypeAlias = dict[tuple[str, ...], int]
MEANINGS: dict[str, tuple[str, tuple[Any, ...]]] = {}
"""The function and the arguments that each `opaque` unknown stands for."""


class Sym(str):
    """A size as text, which is how graphsurgeon and ONNX hold it, with exact integer arithmetic."""

    terms: Terms

    def __new__(cls, name: str, terms: Terms | None = None) -> Sym:
        self = super().__new__(cls, name)
        self.terms = terms or {(name,): 1}
        return self

    def __add__(self, other: Dim) -> Dim:  # type: ignore[override]
        total = Counter(self.terms)
        total.update(_terms(other))
        return _from_terms(total)

    def __mul__(self, other: Dim) -> Dim:  # type: ignore[override]
        total: Counter[tuple[str, ...]] = Counter()
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                total[tuple(sorted(left + right))] += a * b
        return _from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__  # type: ignore[assignment]

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)


Dim: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Dim, ...]


def _terms(size: Dim) -> Terms:
    return size.terms if isinstance(size, Sym) else {(): int(size)}


def _from_terms(terms: Terms) -> Dim:
    terms = {names: factor for names, factor in sorted(terms.items()) if factor}
    if set(terms) <= {()}:
        return terms.get((), 0)
    parts = ("*".join(names if factor == 1 and names else (str(factor), *names)) for names, factor in terms.items())
    return Sym("+".join(parts), terms)


def opaque(function: str, *arguments: object, signed: bool = False) -> Sym:
    """Return an unknown that stands for a function of sizes. Equal arguments give the same unknown."""
    digest = hashlib.blake2b(repr(arguments).encode(), digest_size=6).hexdigest()
    name = f"{'?' * signed}{function}_{digest}"
    MEANINGS[name] = function, arguments
    return Sym(name)


def never_negative(size: Dim) -> bool:
    return all(factor >= 0 and not any(n[0] == "?" for n in names) for names, factor in _terms(size).items())


def may_be_empty(size: Dim) -> bool:
    """Return whether a size can be 0. Inputs are never empty, so only the number 0 or a slice makes it so."""
    return size == 0 or any(name.startswith(("slice_", "min_", "max_")) for names in _terms(size) for name in names)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """Return a / b if b is a single term that divides every term of a."""
    (names, factor), *others = _terms(b).items()
    if a == b and b != 0:
        return 1
    if others or not factor:
        return None
    result: Terms = {}
    for own, own_factor in _terms(a).items():
        if own_factor % factor or Counter(names) - Counter(own):
            return None
        result[tuple(sorted((Counter(own) - Counter(names)).elements()))] = own_factor // factor
    return _from_terms(result)


def floor_divide(a: Dim, b: Dim) -> Dim:
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    if isinstance(b, Sym) or b <= 0:
        if isinstance(a, int) and isinstance(b, int) and b:
            return a // b
        return opaque("div", a, b, signed=not (never_negative(a) and never_negative(b)))
    whole = _from_terms({names: f // b for names, f in _terms(a).items() if not names or f % b == 0})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    return whole + opaque("slice_div" if may_be_empty(rest) else "div", rest, b, signed=not never_negative(rest))


def minimum(a: Dim, b: Dim) -> Dim:
    if never_negative(b - a):
        return a
    if never_negative(a - b):
        return b
    return opaque("min", *sorted((a, b), key=str), signed=not (never_negative(a) and never_negative(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    if never_negative(b - a):
        return b
    if never_negative(a - b):
        return a
    return opaque("max", *sorted((a, b), key=str), signed=not (never_negative(a) or never_negative(b)))


def product(sizes: Iterable[Dim]) -> Dim:
    return functools.reduce(operator.mul, sizes, 1)


def is_static(sizes: Iterable[object]) -> bool:
    return not any(isinstance(size, Sym) for size in sizes)


def describe(shape: Iterable[object]) -> str:
    return "[" + ", ".join("?" if isinstance(size, str) or size is None else str(size) for size in shape) + "]"
