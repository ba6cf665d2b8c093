"""A loop whose state grows with each step. TensorRT's Loop keeps its shapes, so the state has room for the last step.

The step sees the state at its true size. That size depends on the data, so `rewrites.legalise.bounded` pads it again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from rewrites.ir.builder import Builder
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Scope, Size, Value, fixed_size, larger, smaller

Growth: TypeAlias = Mapping[tuple[int, int], int]
"""For an entry of the state and one of its axes, how much each step adds."""
Step: TypeAlias = Callable[[Value, list[Value]], tuple[Value, list[Value], list[Value]]]
"""Takes the counter and the state. Returns whether to go on, the next state, and the results to stack."""


def growth_of(before: Mapping[int, Value], after: Mapping[int, Value]) -> Growth:
    return {
        (entry, axis): change
        for entry, x in before.items()
        for axis, (old, new) in enumerate(zip(x.shape, after[entry].shape, strict=False))
        if isinstance(change := new - old, int) and change > 0
    }


def stand_in(b: Builder, x: Value, entry: int, growth: Growth, scope: Scope) -> Value:
    """Return an unknown tensor for a trial step, with an unknown size on each axis that grows."""
    shape = tuple(b.unknown() if (entry, axis) in growth else size for axis, size in enumerate(x.shape))
    return b.variable(x.dtype, shape, scope)


def tightest(limits: Sequence[Size]) -> Size | None:
    """Return the least of the limits that shapes alone decide or, without one, of the others."""
    fixed = [limit for limit in limits if isinstance(limit, int) or not limit.from_data]
    return functools.reduce(smaller, fixed or limits) if limits else None


@dataclass(frozen=True)
class Stopped:
    state: list[Value]
    stacked: list[Value]
    steps: Value


def stopping_loop(
    b: Builder,
    first: Sequence[Value],
    growth: Growth,
    results: Sequence[Value],
    step: Step,
    start: Value,
    most: Size | None,
    runs_to_the_end: bool = False,
) -> Stopped:
    """Add a Loop that takes at most `most` steps, and leaves as soon as it may. `results` show what a step stacks."""
    if most is None and (growth or results):
        raise UnsupportedError("it collects results, and the number of its steps has no upper bound")
    sizes = [size for x in results for size in x.sizes]
    if any(isinstance(size, Value) and not size.scope.encloses(b.scope) for size in sizes):
        raise UnsupportedError("it may stop early, and collects results whose size it computes itself")
    room, n = 1 if most is None else larger(most, 1), len(first)

    def size_after(steps: Size, entry: int, axis: int) -> Size:
        return fixed_size(first[entry].size(axis) + steps * growth[entry, axis])

    def padded(values: Sequence[Value]) -> list[Value]:
        values = list(values)
        for entry, axis in growth:
            values[entry] = _lengthened(values[entry], axis, size_after(room, entry, axis))
        return values

    def cut(values: Sequence[Value], steps: Size) -> list[Value]:
        values = list(values[:n])
        for entry, axis in growth:
            values[entry] = values[entry].slice(axis, 0, size_after(steps, entry, axis))
        return values

    def whole_step(_: Value, values: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        taken = values[-1]
        counter = taken.maximum(0) if most is None else taken.clip(0, room - 1)  # This shows what it sizes a bound.
        go_on, following, rows = step(counter, cut(values, counter))
        here = (b.arange(room).eq(counter).along(0, x.rank + 1) for x in rows)
        buffers = [mask.where(x, old) for mask, x, old in zip(here, rows, values[n:-1], strict=True)]
        return go_on if most is None else go_on & (taken + 1 < most), [*padded(following), *buffers, taken + 1], []

    state = [*padded(first), *(b.full([room, *x.sizes], 0, x.dtype) for x in results), b.scalar(0)]
    *outputs, taken = b.loop(None, state, whole_step, start if most is None else start & (b.scalar(most) > 0))
    if most is not None:
        taken = b.scalar(most) if runs_to_the_end else taken.clip(0, most)
    return Stopped(cut(outputs, fixed_size(taken)), [x.slice(0, 0, taken) for x in outputs[n:]], taken)


def _lengthened(x: Value, axis: int, size: Size) -> Value:
    b = x.builder
    if x.shape[axis] == 0:
        return b.full([size if a == axis else own for a, own in enumerate(x.sizes)], 0, x.dtype)
    if isinstance(own := x.size(axis), int) or not x.sized_by_data:
        return x.pad_axis(axis, 0, size - own)
    return x.gather(b.arange(size).minimum(own - 1).maximum(0), axis)
