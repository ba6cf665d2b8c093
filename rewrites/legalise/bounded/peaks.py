"""The largest value of a sum of counts, found as an integer programme.

Intervals forget that `i` and `n - i` are related, so a list that is cut and joined again would double in size.
"""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np

from rewrites.ir import fold, kinds
from rewrites.ir.builder import is_small
from rewrites.ir.sizes import product
from rewrites.ir.values import Node, Value
from rewrites.legalise.bounded.intervals import Intervals

Linear: TypeAlias = dict[int, int]
"""A linear expression: a factor for each variable. Variable 0 is the number 1."""
DEEPEST = 60
MOST_VARIABLES = 200
LARGEST = 1 << 24
"""Beyond this, the solver's floating-point tolerances could add up to a whole element."""


class _UnboundedError(Exception):
    pass


def peak(value: Value, intervals: Intervals) -> int | None:
    """Return an upper bound of an integer scalar, or None."""
    programme = _Programme(intervals)
    try:
        return programme.maximum(programme.element(value, 0, DEEPEST))
    except _UnboundedError:
        return None


def _combined(a: Linear, b: Linear, factor: int = 1) -> Linear:
    return {key: total for key in {*a, *b} if (total := a.get(key, 0) + factor * b.get(key, 0))}


class _Programme:
    def __init__(self, intervals: Intervals) -> None:
        self.intervals = intervals
        self.ranges = [(1, 1)]
        self.at_most_zero: list[Linear] = []
        self.relates = False
        """Something is subtracted or chosen. Otherwise the ranges alone are as good as the solver."""
        self._known: dict[tuple[Value, int], Linear] = {}

    def maximum(self, term: Linear) -> int:
        highest = self._range(term)[1]
        if not self.relates or not self.at_most_zero:
            return highest
        from scipy.optimize import Bounds, LinearConstraint, milp

        goal, *rows = ([f.get(key, 0) for key in range(len(self.ranges))] for f in (term, *self.at_most_zero))
        result = milp(
            -np.array(goal),
            integrality=1,
            bounds=Bounds(*np.transpose(self.ranges)),
            constraints=LinearConstraint(rows, ub=0),
            options={"node_limit": 5000, "mip_rel_gap": 0},
        )
        return min(highest, math.floor(0.5 - result.fun)) if result.status == 0 else highest

    def element(self, value: Value, index: int, depth: int) -> Linear:
        if value.const is not None:
            return {0: int(value.const.flat[index])}
        if (value, index) not in self._known:
            node = value.node
            follows = node is not None and depth > 0 and len(self.ranges) < MOST_VARIABLES and value.static
            try:
                term = self._through(node, value, index, depth - 1) if node is not None and follows else None
            except _UnboundedError:
                term = None
            self._known[value, index] = self._free(value, index, depth) if term is None else term
        return self._known[value, index]

    def _free(self, value: Value, index: int, depth: int) -> Linear:
        ends = [self.intervals.bound(value, upper, fixed=True) for upper in (False, True)]
        low, high = (end.ints()[index] for end in ends if end is not None) if None not in ends else (-LARGEST, LARGEST)
        term = self._variable(low, high)
        limit = self.intervals.declared.get(value, (0, 0))[1]
        if isinstance(limit, Value) and limit.from_data and depth > 0:
            self._known[value, index], self.relates = term, True
            self.at_most_zero.append(_combined(term, self.element(limit, 0, depth - 1), -1))
        return term

    def _variable(self, low: int, high: int) -> Linear:
        if max(-low, high) >= LARGEST:
            raise _UnboundedError
        self.ranges.append((low, high))
        return {len(self.ranges) - 1: 1}

    def _range(self, term: Linear) -> tuple[int, int]:
        ends = [sorted(factor * end for end in self.ranges[key]) for key, factor in term.items()]
        return sum(end[0] for end in ends), sum(end[1] for end in ends)

    def _implies(self, flag: Linear, term: Linear) -> None:
        """Require the expression to be at most 0 where the flag is 1."""
        if (slack := self._range(term)[1]) >= 4 * LARGEST:
            raise _UnboundedError
        if slack > 0:
            self.at_most_zero.append(_combined(term, _combined(flag, {0: -1}), slack))

    def _is_negative(self, term: Linear) -> Linear:
        low, high = self._range(term)
        if high < 0 or low >= 0:
            return {0: int(high < 0)}
        flag = self._variable(0, 1)
        self._implies(flag, _combined(term, {0: 1}))
        self._implies(_combined({0: 1}, flag, -1), _combined({}, term, -1))
        return flag

    def _choice(self, flag: Linear, a: Linear, b: Linear) -> Linear:
        if flag.keys() <= {0}:
            return a if flag.get(0) else b
        result = self._variable(min(self._range(a)[0], self._range(b)[0]), max(self._range(a)[1], self._range(b)[1]))
        for taken, term in ((flag, a), (_combined({0: 1}, flag, -1), b)):
            self._implies(taken, _combined(result, term, -1))
            self._implies(taken, _combined(term, result, -1))
        return result

    def _through(self, node: Node, value: Value, index: int, depth: int) -> Linear | None:
        op, data = node.op, node.operands
        if not all(is_small(x.shape) and x.dtype.kind in "ib" for x in (*data, value)):
            return None
        *places, own = (np.arange(int(product(x.shape))).reshape([*map(int, x.shape)]) for x in (*data, value))
        if op in kinds.MOVES and node.has_constant_options:
            coded = [place * len(data) + operand for operand, place in enumerate(places)]
            moved = fold.move_like(node, coded)
            place, operand = divmod(int(moved[node.outputs.index(value)].flat[index]), len(data))
            return self.element(data[operand], place, depth)
        widens = op == "Cast" and value.dtype in (np.int32, np.int64)
        if not widens and op not in ("Add", "Sub", "Mul", "Min", "Max", "Where", "Not", *kinds.COMPARISONS - {"Equal"}):
            return None
        a, *others = (
            self.element(x, int(np.broadcast_to(place, own.shape).flat[index]), depth)
            for x, place in zip(data, places, strict=True)
        )
        self.relates |= op in ("Sub", "Where")
        if op == "Where":
            return self._choice(a, *others)
        if len(others) != 1:
            return a if widens else _combined({0: 1}, a, -1) if op == "Not" else None
        b = others[0]
        if op in ("Add", "Sub"):
            return _combined(a, b, 1 if op == "Add" else -1)
        if op == "Mul":
            return next((_combined({}, x, k.get(0, 0)) for x, k in ((a, b), (b, a)) if k.keys() <= {0}), None)
        if op in ("Min", "Max"):
            return self._extreme(a, b, op == "Max")
        gap = _combined(a, b, -1) if op.startswith("Less") else _combined(b, a, -1)
        return self._is_negative(_combined(gap, {0: -op.endswith("Equal")}))

    def _extreme(self, a: Linear, b: Linear, largest: bool) -> Linear:
        gap = _combined(b, a, -1) if largest else _combined(a, b, -1)
        if self._range(gap)[1] <= 0:
            return a
        result = self._choice(self._is_negative(gap), a, b)
        if result is not a and result is not b:
            pick = max if largest else min
            low, high = map(pick, self._range(a), self._range(b))
            self.ranges[next(iter(result))] = (low, high)
        return result
