"""Compute a graph's size arithmetic at many input sizes at once, without running the graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rewrites.ir import fold, kinds
from rewrites.ir.builder import Builder
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.infer import infer, with_size
from rewrites.ir.sizes import MEANINGS, Dim, Sym, product
from rewrites.ir.values import Node, Value

MOST_POINTS = 1 << 24
MOST_ELEMENTS = 4096
DRAWN_POINTS = 2048
USUAL_RANGE = (1, 1024)
"""For a graph that has not been told the range of an open size."""


class NotSweptError(Exception):
    """A value does not follow from the inputs' sizes alone, or there are too many combinations of them."""


def _slice_length(size: Any, start: Any, stop: Any, step: Any) -> Any:
    if np.ndim(step) or step <= 0:
        return np.vectorize(lambda n, a, b, c: len(range(max(n, 0))[a : b : c or 1]))(size, start, stop, step)
    first, last = (np.clip(np.where(end < 0, end + size, end), 0, size) for end in (start, stop))
    return (np.maximum(last - first, 0) + step - 1) // step


UNKNOWNS: dict[str, Callable[..., Any]] = {
    "broadcast": lambda *sizes: functools.reduce(lambda a, b: np.where(a == 1, b, a), sizes),
    "div": np.floor_divide,
    "max": np.maximum,
    "min": np.minimum,
    "slice": _slice_length,
    "slice_div": np.floor_divide,
    "truncate": fold.truncate,
}
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **fold.ARITHMETIC,
    "Clip": np.clip,
    "Exp": np.exp,
    "Log": np.log,
    "Mod": np.mod,
    "Pow": np.power,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Sign": np.sign,
    "Xor": np.logical_xor,
}
REDUCTIONS = {**fold.SYMBOLIC_REDUCTIONS, "ReduceMean": "Add"}


def input_ranges(b: Builder) -> dict[str, tuple[int, int]]:
    return {s: b.ranges.get(s, USUAL_RANGE) for x in b.inputs for s in x.shape if isinstance(s, Sym)}


class Sweep:
    """Each size, and each element of a tensor, is an array with an entry for every point that it varies over."""

    def __init__(self, b: Builder, points: Mapping[str, np.ndarray], narrow: bool = False) -> None:
        """Prepare to compute at these values of the open sizes. With `narrow`, float64 is computed in float32."""
        self.b, self.points, self.narrow = b, points, narrow
        self.peak = 0.0
        """The largest integer product so far, as it would be without wrapping around."""
        self._sizes: dict[str, np.ndarray] = dict(points)
        self._elements: dict[Value, np.ndarray] = {}

    @classmethod
    def everywhere(cls, b: Builder) -> Sweep:
        """Sweep every combination of sizes. Each has an axis, so a value only spreads over those that it depends on."""
        ranges = dict(list(input_ranges(b).items())[:31])
        ranges = {name: ends for name, ends in ranges.items() if ends[1] - ends[0] < MOST_POINTS}
        axes = np.ix_(*(np.arange(low, high + 1) for low, high in ranges.values()))
        return cls(b, dict(zip(ranges, axes, strict=True)))

    @classmethod
    def sampled(cls, b: Builder) -> Sweep:
        """Sweep the largest sizes, the smallest, other corners and points between, to find how large values get."""
        rng, points = np.random.default_rng(0), {}
        for name, (low, high) in input_ranges(b).items():
            corners, between = rng.choice([low, high], DRAWN_POINTS), rng.integers(low, high + 1, DRAWN_POINTS)
            mixed = np.where(rng.random(DRAWN_POINTS) < 0.5, corners, between)
            points[name] = np.concatenate([[high, low], corners, mixed])
        return cls(b, points)

    def size(self, size: Dim) -> np.ndarray:
        total = np.asarray(0 if isinstance(size, Sym) else size, np.int64)
        for names, factor in size.terms.items() if isinstance(size, Sym) else ():
            term = np.asarray(max(min(factor, 2**63 - 1), -(2**63)), np.int64)
            for name in names:
                term = combine(np.multiply, term, self._unknown(name))
            total = combine(np.add, total, term)
        return total

    def elements(self, value: Value) -> np.ndarray:
        """Return an array of the tensor's shape that holds arrays."""
        if value not in self._elements:
            if value.from_data or not value.static or int(product(value.shape)) > MOST_ELEMENTS:
                raise NotSweptError
            if value.const is not None:
                self._elements[value] = _each(np.asarray, value.const.astype(self._type(value)))
            elif value.node is None:
                raise NotSweptError
            else:
                try:
                    self._elements.update(zip(value.node.outputs, self._compute(value.node), strict=True))
                except RecursionError as error:
                    raise NotSweptError from error
        return self._elements[value]

    def _type(self, value: Value) -> np.dtype[Any]:
        return np.dtype(np.float32) if self.narrow and value.dtype == np.float64 else value.dtype

    def _unknown(self, name: str) -> np.ndarray:
        if name not in self._sizes:
            if name in MEANINGS and MEANINGS[name][0] in UNKNOWNS:
                function, arguments = MEANINGS[name]
                self._sizes[name] = combine(UNKNOWNS[function], *map(self.size, arguments))
            elif (origin := self.b.origins.get(name)) is None or origin.node is None:
                raise NotSweptError
            elif origin.known is not None and name in (listed := list(origin.known.flat)):
                self._sizes[name] = self.elements(origin).flat[listed.index(name)].astype(np.int64)
            elif name in origin.shape:
                self._sizes[name] = self._inferred(origin.node, origin, origin.shape.index(Sym(name)))
            else:
                raise NotSweptError
        return self._sizes[name]

    def _inferred(self, node: Node, y: Value, axis: int) -> np.ndarray:
        """Compute a size that has no formula, by ONNX's inference for each size of the input's own axis."""
        if node.op == "Range":
            start, stop, step = (self.elements(x).flat[0] for x in node.inputs)
            return combine(lambda a, b, c: np.maximum(np.ceil((b - a) / c), 0).astype(np.int64), start, stop, step)
        if node.op == "OneHot":
            return combine(lambda depth: depth.astype(np.int64), self.elements(node.inputs[1]).flat[0])
        if y.sized_by_data or node.op == "Loop" or not node.inputs or node.x.rank != y.rank:
            raise NotSweptError
        given = self.size(node.x.shape[axis])
        scales = node.arg(2) if node.op == "Resize" and "axes" not in node.attrs else None
        if scales is not None and scales.shape == (y.rank,):
            return combine(
                lambda n, by: (n.astype(np.float32) * by).astype(np.int64), given, self.elements(scales)[axis]
            )
        distinct, places = np.unique(given, return_inverse=True)
        found, scratch = [], Builder(self.b.opset)
        for size in distinct:
            x = scratch.variable(node.x.dtype, with_size(node.x.shape, axis, int(size)), scratch.root)
            try:
                result = infer(scratch, node.op, [x, *node.args[1:]], node.attrs, len(node.outputs))
            except UnsupportedError as error:
                raise NotSweptError from error
            if isinstance(length := result[node.outputs.index(y)][1][axis], Sym):
                raise NotSweptError
            found.append(length)
        return np.array(found, np.int64)[places.ravel()].reshape(given.shape)

    def _compute(self, node: Node) -> list[np.ndarray]:
        op, y = node.op, node.y
        if op in ("Shape", "Size"):
            assert y.known is not None
            return [_each(self.size, y.known)]
        if op in kinds.MOVES and node.has_constant_options:
            return fold.move_like(node, [self.elements(x) for x in node.operands])
        if op in REDUCTIONS and (axes := node.axes) is not None and 0 not in node.x.shape:
            x = self.elements(node.x)
            rows = np.moveaxis(x, axes, range(len(axes))).reshape(-1, int(product(y.shape)))
            total = functools.reduce(lambda a, b: self._apply(REDUCTIONS[op], y, a, b), rows)
            if op == "ReduceMean":
                total = self._apply("Div", y, total, _each(np.asarray, np.asarray(len(rows), self._type(y))))
            return [total.reshape([int(size) for size in y.shape])]
        if op == "Cast":
            return [_each(lambda x: combine(lambda a: a.astype(self._type(y)), x), self.elements(node.x))]
        if op not in ELEMENTWISE or None in node.args or (op == "Clip" and len(node.inputs) < 3):
            raise NotSweptError
        operands = [self.elements(x) for x in node.inputs]
        if node.attrs.get("fmod"):
            return [_each(lambda a, b: combine(np.fmod, a, b), *operands)]
        return [self._apply(op, y, *operands)]

    def _apply(self, op: str, y: Value, *operands: np.ndarray) -> np.ndarray:
        def one(*parts: np.ndarray) -> np.ndarray:
            if op == "Mul" and not y.is_float:
                exact = combine(lambda a, b: np.multiply(a, b, dtype=np.float64), *parts)
                self.peak = max(self.peak, float(exact.max()), -float(exact.min()))
            return combine(ELEMENTWISE[op], *parts).astype(self._type(y), copy=False)

        return _each(one, *operands)


def combine(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """Return the function at every point that any of the arrays varies over."""
    if math.prod(np.broadcast_shapes(*(array.shape for array in arrays))) > MOST_POINTS:
        raise NotSweptError
    with np.errstate(all="ignore"):
        return np.asarray(function(*arrays))


def _each(function: Callable[..., np.ndarray], *tensors: np.ndarray) -> np.ndarray:
    spread = np.broadcast_arrays(*tensors)
    result, points = np.empty(spread[0].shape, object), 0
    for place in np.ndindex(result.shape):
        result[place] = entry = function(*(tensor[place] for tensor in spread))
        if (points := points + entry.size) > 4 * MOST_POINTS:
            raise NotSweptError
    return result
