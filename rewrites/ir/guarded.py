"""Keep the ops of an untaken branch from failing.

An engine computes both sides of a condition, and the steps of a loop that has already stopped, and then drops what it
does not need. So under a condition, an op gets operands that it always accepts. Operands that were valid stay the same.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.builder import OPSET, Builder
from rewrites.ir.graph import sorted_nodes
from rewrites.ir.sizes import Dim, exact_quotient, never_negative, product
from rewrites.ir.values import Attrs, Size, Value, count, fixed_size, larger

Operands: TypeAlias = list[Any]
Rule: TypeAlias = Callable[[Operands, Attrs], Operands]


@dataclass(frozen=True)
class Guard:
    """A run-time condition, and the side of it on which TensorFlow runs an op."""

    condition: Value
    side: bool = True
    above: int | None = None
    """If given, the guard covers only the ops that move out of the loop body at this depth."""

    @property
    def holds(self) -> Value:
        return (self.condition if self.side else ~self.condition).reshape([])


class GuardedBuilder(Builder):
    guards: tuple[Guard, ...] = ()

    def __init__(self, opset: int = OPSET) -> None:
        super().__init__(opset)
        self._tests_sizes = functools.cache(_tests_sizes)

    def ops(self, op: str, inputs: Sequence[Value | None], attrs: Attrs, count: int) -> list[Value]:
        if not self.guards:
            return super().ops(op, inputs, attrs, count)
        guards, self.guards = self.guards, ()
        try:
            args: Operands = list(inputs)
            if covering := _covering(guards, args):
                if op in ON_VALUES:
                    args = ON_VALUES[op](args, attrs)
                if not any(x is not None and x.sized_by_data for x in args):  # `rewrites.legalise.bounded` pads those.
                    if op == "Reshape":
                        args, attrs = _reshape(args, attrs)
                    elif op in ON_SIZES and any(self._tests_sizes(guard.condition) for guard in covering):
                        args = _with_lengths(args[0], attrs, count) if op == "Split" and len(args) == 1 else args
                        args = ON_SIZES[op](args, attrs)
            return super().ops(op, args, attrs, count)
        finally:
            self.guards = guards

    def loop(self, trips: Size | None, state: Sequence[Value], step: Any, start: Value | None = None) -> list[Value]:
        """Add a Loop that ends at once in an untaken branch, where its own test may never end it."""
        if holding := [guard.holds for guard in self.guards if guard.above is None]:
            taken = functools.reduce(operator.and_, holding)
            if trips is None:
                start = taken if start is None else start & taken
            elif isinstance(trips, Value) and trips.from_data:
                trips = taken.where(trips, trips.minimum(1))
        return super().loop(trips, state, step, start)


@contextmanager
def under(b: Builder, guards: Iterable[Guard]) -> Iterator[None]:
    """Tell a GuardedBuilder that the ops which are added meanwhile matter only where all of these guards hold."""
    if not isinstance(b, GuardedBuilder):
        yield
        return
    before = b.guards
    b.guards = (*before, *(guard for guard in guards if guard.condition.const is None))
    try:
        yield
    finally:
        b.guards = before


def _covering(guards: Sequence[Guard], args: Operands) -> list[Guard]:
    depth = max((x.scope.depth for x in args if x is not None), default=0)
    return [guard for guard in guards if guard.above is None or depth < guard.above]


def _tests_sizes(condition: Value) -> bool:
    """Tell whether a condition, or a part of it, follows from the inputs' sizes alone."""
    if not condition.from_data:
        return condition.const is None and any(node.op in ("Shape", "Size") for node in sorted_nodes([condition]))
    node = condition.made_by("And", "Or", "Not", "Identity", "Reshape", "Squeeze")
    return node is not None and any(_tests_sizes(x) for x in node.inputs if x.dtype == bool)


def is_positive(size: Dim) -> bool:
    """Tell whether a size is at least 1 for every input. Inputs are never empty."""
    if isinstance(size, int):
        return size > 0
    return never_negative(size) and any(all(name.startswith("input") for name in names) for names in size.terms)


def _at_least(x: Value, axis: int, least: Size) -> Value:
    """Pad an axis to a size that it may fall short of."""
    size, wanted = x.shape[axis], x.builder.dims(x.builder.scalar(least))[0]
    if never_negative(size - wanted) or is_positive(size - wanted + 1) or x.sized_by_data:
        return x
    return x.pad_axis(axis, 0, larger(least - x.size(axis), 0))


def _fitted(x: Value, axis: int, size: Size) -> Value:
    """Cut or lengthens an axis to a size."""
    if x.shape[axis] == x.builder.dims(x.builder.scalar(size))[0]:
        return x
    x = _at_least(x, axis, 1)
    return x.gather(x.builder.arange(size).minimum(x.size(axis) - 1), axis)


def _within(indices: Value, sizes: Value) -> Value:
    places, ends = indices.const, sizes.const
    if places is not None and ends is not None and ((-ends <= places) & (places < ends)).all():
        return indices
    sizes = sizes.cast(indices.dtype).maximum(1)
    return (indices if indices.never_negative else indices.maximum(-sizes)).minimum(sizes - 1)


def _gather(args: Operands, attrs: Attrs) -> Operands:
    (x, indices), axis = args, attrs.get("axis", 0)
    if not x.rank or 0 in indices.shape:
        return args
    x = _at_least(x, axis, 1)
    return [x, _within(indices, x.builder.scalar(x.size(axis)))]


def _gather_nd(args: Operands, attrs: Attrs) -> Operands:
    (x, indices), first = args, attrs.get("batch_dims", 0)
    axes = range(first, first + indices.fixed(-1, "the length of an index"))
    for axis in axes:
        x = _at_least(x, axis, 1)
    return [x, _within(indices, x.builder.vector(x.size(axis) for axis in axes))]


def _scatter(args: Operands, attrs: Attrs) -> Operands:
    x, indices, updates = args
    return [x, _within(indices, x.builder.scalar(x.size(attrs.get("axis", 0)))), updates]


def _scatter_nd(args: Operands, attrs: Attrs) -> Operands:
    x, indices, updates = args
    return [x, _within(indices, x.builder.vector(x.sizes[: indices.fixed(-1, "the length of an index")])), updates]


def _divide(args: Operands, attrs: Attrs) -> Operands:
    """Replace the divisors on which integers trap: zero, and -1 under the lowest integer."""
    a, b = args
    if b.is_float or (b.const is not None and b.const.all()):
        return args
    if b.known is not None and all(map(is_positive, b.known.flat)):
        return args
    if b.never_negative or b.dtype.kind == "u":
        return [a, b.maximum(1)]
    return [a, (b.eq(0) | (b.eq(-1) & a.eq(np.iinfo(a.dtype).min))).where(1, b)]


def _reshape(args: Operands, attrs: Attrs) -> tuple[Operands, Attrs]:
    """Give the tensor as many elements as the new shape holds."""
    x, shape = args
    if not attrs.get("allowzero") and shape.static and 0 in x.builder.dims(shape):  # ONNX copies those sizes.
        shape = x.builder.vector(x.size(i) if isinstance(n, int) and not n else n for i, n in enumerate(shape.items()))
    if shape.from_data or (x.static and shape.const is not None):
        return args, attrs
    b, total = x.builder, product(x.shape)
    given = [size for size in b.dims(shape) if size != -1]
    is_whole = len(given) == shape.shape[0]
    fits = product(given) == total if is_whole else exact_quotient(total, product(given)) is not None
    if fits and all(size in x.shape or never_negative(size) for size in given):
        return args, attrs
    sizes = [size if isinstance(size, int) else _not_negative(size, x) for size in shape.items()]
    if not is_whole:
        open_axis = b.dims(shape).index(-1)
        others = count(size for axis, size in enumerate(sizes) if axis != open_axis)
        sizes[open_axis] = fixed_size(b.scalar(count(x.sizes)) / larger(others, 1))
    flat = _fitted(x.reshape([count(x.sizes)]), 0, count(sizes))
    return [flat, b.vector(sizes)], {"allowzero": 1}


def _not_negative(size: Value, x: Value) -> Size:
    return size if size.never_negative or x.builder.dims(size)[0] in x.shape else larger(size, 0)


def _sizes_from(position: int, least: int = 0) -> Rule:
    """Make the rule for an op whose operand at this position holds sizes."""

    def rule(args: Operands, attrs: Attrs) -> Operands:
        if position < len(args) and (sizes := args[position]).const is None:
            args[position] = sizes.builder.vector(larger(size, least) for size in sizes.items())
        return args

    return rule


def _broadcast(args: Operands, attrs: Attrs) -> Operands:
    for axis in range(-max(x.rank for x in args if x is not None), 0):
        having = [i for i, x in enumerate(args) if x is not None and x.rank >= -axis and x.shape[axis] != 1]
        having.sort(key=lambda i: not isinstance(args[i].shape[axis], int))
        if len({args[i].shape[axis] for i in having}) > 1:
            b = args[having[0]].builder
            common = b.scalar(args[having[0]].size(axis))
            for i in having[1:]:
                if isinstance(own := args[i].size(axis), Value):
                    args[i] = _fitted(args[i], axis, (own.eq(1) | common.eq(1)).where(own, common))
                    common = common.eq(1).where(own, common)
    return args


def _expand(args: Operands, attrs: Attrs) -> Operands:
    x, shape = _sizes_from(1)(args, attrs)
    for axis, size in zip(range(-1, -x.rank - 1, -1), reversed(shape.items()), strict=False):
        own, wanted = x.builder.scalar(x.size(axis)), x.builder.scalar(size)
        if x.shape[axis] not in (1, x.builder.dims(wanted)[0]):
            x = _fitted(x, axis, (own.eq(1) | wanted.eq(1)).where(own, wanted))
    return [x, shape]


def _concat(args: Operands, attrs: Attrs) -> Operands:
    for axis in range(args[0].rank):
        if axis != attrs["axis"] % args[0].rank:
            model = next((x for x in args if isinstance(x.shape[axis], int)), args[0])
            args = [x if isinstance(x.shape[axis], int) else _fitted(x, axis, model.size(axis)) for x in args]
    return args


def _matmul(args: Operands, attrs: Attrs) -> Operands:
    (a, b), inner = args, max(args[1].rank - 2, 0)
    return [a, _fitted(b, inner, a.size(-1))] if isinstance(a.shape[-1], int) else [_fitted(a, -1, b.size(inner)), b]


def _squeeze(args: Operands, attrs: Attrs) -> Operands:
    for axis in args[1].ints() if len(args) > 1 else ():
        if not isinstance(args[0].shape[axis], int):
            args[0] = _fitted(args[0], axis, 1)
    return args


def _with_lengths(x: Value, attrs: Attrs, parts: int) -> Operands:
    return [x, x.builder.vector([x.size(attrs.get("axis", 0)) // parts] * parts)]


def _split(args: Operands, attrs: Attrs) -> Operands:
    x, lengths = _sizes_from(1)(args, attrs)
    return [_fitted(x, attrs.get("axis", 0), fixed_size(lengths.reduce("Sum"))), lengths]


def _windows(args: Operands, attrs: Attrs) -> Operands:
    """Give a convolution or a pooling room for one window."""
    x, kernel = args[0], attrs.get("kernel_shape") or args[1].shape[2:]
    rates, pads = attrs.get("dilations", [1] * len(kernel)), attrs.get("pads", [0] * 2 * len(kernel))
    for i, (k, rate) in enumerate(zip(kernel, rates, strict=True)):
        least = (
            1 if attrs.get("auto_pad", "").startswith("SAME") else (k - 1) * rate + 1 - pads[i] - pads[i + len(kernel)]
        )
        x = _at_least(x, 2 + i, max(least, 1))
    if len(args) > 1 and not isinstance(x.shape[1], int):
        x = _fitted(x, 1, args[1].size(1) * attrs.get("group", 1))
    return [x, *args[1:]]


def _pad(args: Operands, attrs: Attrs) -> Operands:
    if len(args) > 3:
        return args
    x, amounts, *rest = _sizes_from(1)(args, attrs)
    if attrs.get("mode") == "reflect":
        listed = amounts.items()
        for axis in range(x.rank):
            x = _at_least(x, axis, larger(listed[axis], listed[axis + x.rank]) + 1)
    return [x, amounts, *rest]


def _resize(args: Operands, attrs: Attrs) -> Operands:
    x, *rest = _sizes_from(3, 1)(args, attrs)
    for axis in range(x.rank):
        x = _at_least(x, axis, 1)
    return [x, *rest]


def _top_k(args: Operands, attrs: Attrs) -> Operands:
    x, k = _sizes_from(1, 1)(args, attrs) if not args[1].never_negative else args
    return [_at_least(x, attrs.get("axis", -1), k.items()[0]), k]


def _blocks(args: Operands, attrs: Attrs) -> Operands:
    x, block = args[0], attrs["blocksize"]
    for axis in (2, 3):
        x = _fitted(x, axis, x.size(axis) // block * block)
    return [x]


ON_VALUES: dict[str, Rule] = {
    "Div": _divide,
    "Gather": _gather,
    "GatherElements": _gather,
    "GatherND": _gather_nd,
    "Mod": _divide,
    "ScatterElements": _scatter,
    "ScatterND": _scatter_nd,
}
"""The rules that apply under any condition."""
ON_SIZES: dict[str, Rule] = {
    **dict.fromkeys(kinds.BROADCASTING, _broadcast),
    **dict.fromkeys(["AveragePool", "Conv", "MaxPool"], _windows),
    **dict.fromkeys(["ArgMax", "ArgMin"], lambda args, attrs: [_at_least(args[0], attrs.get("axis", 0), 1)]),
    "Concat": _concat,
    "ConstantOfShape": _sizes_from(0),
    "Expand": _expand,
    "MatMul": _matmul,
    "Pad": _pad,
    "Resize": _resize,
    "SpaceToDepth": _blocks,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _sizes_from(1),
    "TopK": _top_k,
}
"""The rules that apply under a condition on sizes."""
