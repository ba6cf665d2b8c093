"""Compute in integers what the original computes from integers in floats, such as the size of a crop.

TensorFlow divides integers in float64, which TensorRT lacks. Nor need TensorRT round float32 as TensorFlow does.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.builder import SMALL
from rewrites.ir.errors import NodeError
from rewrites.ir.graph import Graph, reachable
from rewrites.ir.retrace import Retracer
from rewrites.ir.sizes import product
from rewrites.ir.sweep import ELEMENTWISE, NotSweptError, Sweep, combine
from rewrites.ir.values import Node, Value
from rewrites.legalise import ratios
from rewrites.legalise.ratios import ROUNDINGS, USUAL, Fidelity, Ratio

MOST_EXCEPTIONS = 512 * SMALL
FEW_EXCEPTIONS = 4 * SMALL
"""The limit for float32, which can stay as it is."""
NEAR_TIE = 1e-5
LONGEST_SHAPE = 8


def compute_in_integers(graph: Graph) -> Graph:
    """Replace Cast(int(h) * 0.8) with h * 4 / 5, and a table of the sizes at which floats give another answer."""
    nodes = (node for node in graph.walk() if node.inputs)
    if not any(node.x.dtype == np.float64 or (_is_discrete(node) and not node.y.from_data) for node in nodes):
        return graph
    try:  # Small terms come first, since TensorRT before 10 has only 32 bits for them.
        result = (exact := _Exact(graph, short=True)).run()
    except NodeError:
        result = (exact := _Exact(graph, short=False)).run()
    return result if exact.changed else graph


def _is_discrete(node: Node) -> bool:
    """Return whether the node turns the smallest error of a float into a whole step."""
    rounds = node.op in (*ROUNDINGS, *kinds.COMPARISONS) or (node.op == "Cast" and node.y.dtype.kind in "iu")
    return rounds and node.x.dtype in (np.float32, np.float64)


class _Exact(Retracer):
    """Each node is copied as it is, and the copy is then followed in integers. What nothing reads falls away."""

    def __init__(self, source: Graph, short: bool) -> None:
        super().__init__(source)
        self.short, self.on_data = short, False
        self.ratios: dict[Value, Ratio | None] = {}
        self.changed = False

    def ratio_of(self, x: Value) -> Ratio | None:
        return self.ratios.get(x) if x.const is None else ratios.of_constant(x, self.short and not self.on_data)

    def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        results = super().node(node, args)
        y, copy = results[0], results[0].node
        if copy is None or copy.op != node.op or y in args or not copy.inputs or node.op == "Loop":
            return results
        self.on_data = y.from_data
        if _is_discrete(copy):
            return [self._discrete(copy)]
        if y.dtype != np.float64 and (y.dtype != np.float32 or y.from_data):
            return results
        if node.op == "Cast":
            ratio = self.ratio_of(copy.x) if copy.x.is_float else ratios.of_integers(copy.x)
            if ratio is not None and copy.x.is_float and (not ratio.is_whole or ratio.reach > USUAL):
                ratio = Ratio(ratio.above, ratio.below, ratio.reach, Fidelity.NEAR)
        else:
            ratio = ratios.follow(copy, self.ratio_of)
        self.ratios[y] = ratio
        if ratio is None or not y.from_data or node.op not in ("Add", "Sub", "Mod"):
            return results
        operands = [part for x in copy.inputs if (part := self.ratio_of(x)) is not None]
        if all(part.reach <= USUAL for part in operands) or (node.op == "Mod" and ratio.fidelity == Fidelity.NEAR):
            return results
        self.changed, result = True, ratio.as_float(y.dtype).expand(y.sizes)
        self.ratios[result] = ratio
        return [result]

    def _discrete(self, node: Node) -> Value:
        y, is_double = node.y, node.x.dtype == np.float64
        if y.from_data and not is_double:
            return y
        ratio = self._argument(node)
        if ratio is None and y.from_data:
            return y  # These are true floats, which `narrowing` judges.
        if ratio is not None and is_double and ratio.fidelity >= Fidelity.AT_TIES:
            whole: Value | None = _decided(node, ratio)
        elif y.from_data:
            whole = None
        elif any(x.dtype == np.float64 for x in _under(node)):
            whole = None if ratio is None else self._swept(node, ratio, np.float64)
            whole = self._swept(node, None, np.float64) if whole is None else whole
        elif ratio is None or (whole := self._swept(node, ratio, np.float32)) is None:
            return y  # It stays the float32 arithmetic that the original has.
        if whole is None:
            raise NodeError(
                self.b.label,
                "a float64 that is computed from integers is rounded or compared, and neither integers nor float32 "
                f"are shown to give the same result at every {'value' if y.from_data else 'size of the range'}",
            )
        self.changed = True
        if not y.is_float:
            return whole.cast(y.dtype)
        below = 1 if ratio is None else ratio.below
        reach = ratio.reach / (below if isinstance(below, int) else 1) + 1 if ratio and y.from_data else USUAL
        result = (exact := Ratio(whole, 1, reach)).as_float(y.dtype)
        if isinstance(below, Value) and below.from_data:
            result = below.eq(0).where(node.x, result)
        self.ratios[result] = exact
        return result

    def _argument(self, node: Node) -> Ratio | None:
        """Return what is rounded, or the difference between what is compared, as a ratio."""
        if (parts := ratios.of_operands(node.inputs, self.ratio_of)) is None:
            return None
        if node.op not in kinds.COMPARISONS:
            return parts[0]
        if any(part.divides_by_data for part in parts):
            return None
        (a, b), _, reaches = ratios.aligned(parts)
        computed = [part.fidelity for part, x in zip(parts, node.inputs, strict=True) if x.const is None]
        if sum(reaches) >= ratios.LARGEST:
            return None if node.y.from_data else Ratio(a - b, 1, sum(reaches), Fidelity.NEAR)
        if node.y.from_data and min(computed) == Fidelity.NEAR and max(part.reach for part in parts) <= USUAL:
            return None  # A threshold on scaled pixels is as good in float32 as any other.
        return Ratio(a - b, 1, sum(reaches), min(computed))

    def _swept(self, node: Node, ratio: Ratio | None, widest: type) -> Value | None:
        """Return the node's result at every size of the ranges: that of the ratio, except where the floats differ."""
        most, largest = (MOST_EXCEPTIONS, 2**62) if widest is np.float64 else (FEW_EXCEPTIONS, 2**31)
        sweep, y, leaves = Sweep.everywhere(self.b), node.y, [x for x in _under(node) if x.dtype.kind == "i"]
        try:
            wanted = list(sweep.elements(y).flat)
            if ratio is None:  # float32 will do, except near a tie.
                whole, choices = y, [leaves]
                narrowed = Sweep(self.b, sweep.points, narrow=True).elements(y).flat
                points = zip(_near_ties(node, sweep), narrowed, wanted, strict=True)
                wrong = [combine(lambda near, a, b: near | (a != b), *arrays) for arrays in points]
            else:
                parts = [part for x in node.inputs if (part := self.ratio_of(x)) is not None]
                terms = [x for part in parts for x in (part.above, part.below) if isinstance(x, Value)]
                whole, choices = _decided(node, ratio), [[x.expand(y.sizes) for x in terms if x.const is None], leaves]
                wrong = [combine(np.not_equal, *pair) for pair in zip(sweep.elements(whole).flat, wanted, strict=True)]
            if sweep.peak >= largest:
                return None
            whole = whole.cast(np.int64) if whole.is_float else whole
            if not any(mask.any() for mask in wrong):
                return whole
            if len(wanted) > 4 * SMALL:
                return None
            flat, corrected = whole.reshape([-1]), []
            for index, (mask, values) in enumerate(zip(wrong, wanted, strict=True)):
                keyed = (_keys(keys, y, index) for keys in choices)
                tables = ((keys, _exceptions(sweep, keys, mask, values, most)) for keys in keyed)
                keys, table = next((pair for pair in tables if pair[1] is not None), ([], None))
                if table is None:
                    return None
                corrected.append(_overridden(flat.gather(index), keys, table))
                most -= len(table)
            return self.b.stack(corrected).reshape(y.sizes)
        except NotSweptError:
            return None


def _decided(node: Node, ratio: Ratio) -> Value:
    """Return what the node makes of the ratio that `_argument` gives."""
    if node.op in kinds.COMPARISONS:
        return ratio.above.apply(node.op, ratio.above.like(0)).expand(node.y.sizes)
    return ratios.rounded(ratio, node.op).expand(node.y.sizes)


def _under(node: Node) -> list[Value]:
    """List the floats that the node's operands are computed with, and the integers that those start from."""
    found = reachable(node.inputs, lambda x: () if x.node is None or x.dtype.kind == "i" else x.node.inputs)
    return [x for x in found if x.node is not None]


def _keys(tensors: Sequence[Value], y: Value, index: int) -> list[Value]:
    """Return the scalars among the tensors' elements that may decide one element of `y`."""
    if any(not x.static or (x.shape != y.shape and int(product(x.shape)) > LONGEST_SHAPE) for x in tensors):
        raise NotSweptError
    keys = (key for x in tensors for key in (x.items() if x.shape != y.shape else [x.items()[index]]))
    return list(dict.fromkeys(key for key in keys if isinstance(key, Value)))


def _near_ties(node: Node, sweep: Sweep) -> Sequence[np.ndarray]:
    """Mark, for each element, the points at which an error of float32's size could change the result."""
    function = np.trunc if node.op == "Cast" else ELEMENTWISE[node.op]

    def is_near(x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        margin = NEAR_TIE * np.maximum(np.abs(x), 1)
        if node.op == "Equal":
            return np.asarray(np.abs(x - others[0]) <= margin)
        return np.asarray(function(x - margin, *others) != function(x + margin, *others))

    operands = np.broadcast_arrays(*map(sweep.elements, node.inputs))
    return [combine(is_near, *parts) for parts in zip(*(x.flat for x in operands), strict=True)]


def _exceptions(sweep: Sweep, keys: list[Value], wrong: np.ndarray, wanted: np.ndarray, most: int) -> np.ndarray | None:
    """List the keys and the wanted value of each wrong point. None if they are too many, or keys do not decide."""
    if not wrong.any():
        return np.zeros((0, len(keys) + 1), np.int64)
    columns = [sweep.elements(key).flat[0] for key in keys]
    wrong = combine(lambda *arrays: np.broadcast_arrays(*arrays)[0], wrong, wanted, *columns)
    *columns, wanted = (np.broadcast_to(array, wrong.shape) for array in (*columns, wanted))
    if not keys or not np.isfinite(wanted[wrong]).all():
        return None
    mixed = functools.reduce(lambda a, b: a * 0x9E3779B97F4A7C1 + b, columns)  # One number for each row of keys.
    listed, first = np.unique(mixed[wrong], return_index=True)
    table = np.stack([array[wrong][first].astype(np.int64) for array in (*columns, wanted)], 1)
    hit = np.isin(mixed, listed)
    if len(table) > most or (table[np.searchsorted(listed, mixed[hit]), -1] != wanted[hit]).any():
        return None
    return table


def _overridden(usual: Value, keys: list[Value], table: np.ndarray) -> Value:
    """Look the keys up in the table, a few rows at a time: TensorRT's shape tensors have at most 64 elements."""
    if not len(table):
        return usual
    least = int(table[:, -1].min()) - 1
    found = []
    for start in range(0, len(table), SMALL):
        *columns, values = table[start : start + SMALL].T
        matches = functools.reduce(Value.__and__, map(Value.eq, keys, columns))
        found.append(matches.where(keys[0].like(values - least), 0).reduce("Max"))
    while len(found) > 1:
        found = [functools.reduce(Value.maximum, found[i : i + 2]) for i in range(0, len(found), 2)]
    is_listed, listed = found[0] > 0, found[0] + least
    return is_listed.where(listed, usual.where(1, 0)) > 0 if usual.dtype == bool else is_listed.where(listed, usual)
