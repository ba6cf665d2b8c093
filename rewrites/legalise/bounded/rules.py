"""What the rules for padded tensors share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rewrites.ir.builder import Builder
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Node, Size, Value, fixed_size, larger, smaller
from rewrites.legalise.bounded.intervals import Intervals
from rewrites.legalise.bounded.padded import Padded, resized
from rewrites.legalise.bounded.peaks import peak
from rewrites.legalise.bounded.uniform import from_sizes

Rule: TypeAlias = Callable[..., Any]
LARGEST_BOUND = 1 << 26


def by_data(size: Size) -> bool:
    return isinstance(size, Value) and size.from_data


@dataclass(frozen=True)
class Context:
    node: Node
    """In the source graph, where sizes are still exact."""
    b: Builder
    intervals: Intervals
    port: int = 0
    """The output that is being made."""

    def same_op(self, *inputs: Padded | Value | None) -> list[Value]:
        return self.node.apply_to([x.value if isinstance(x, Padded) else x for x in inputs])

    def room(self, size: Size, axis: int | None = None, at_most: Size | None = None) -> Size:
        """Return the capacity to set aside for a size, that of the output's `axis`. It is never 0, for TensorRT."""
        if axis is not None and isinstance(exact := self.node.outputs[self.port].shape[axis], int):
            return exact
        if not isinstance(size, Value) or not size.from_data:
            return fixed_size(size)
        bound = self.intervals.bound(self.b.scalar(size), True)
        found = (
            None if bound is None else fixed_size(from_sizes(bound)),
            peak(self.b.scalar(size), self.intervals),
            at_most,
        )
        limits = [limit for limit in found if limit is not None]
        room = functools.reduce(smaller, limits) if limits else None
        if room is None or (isinstance(room, int) and room > LARGEST_BOUND):
            raise UnsupportedError(
                "a size here depends on the data and has no upper bound; if an input sets it, pin that with --set"
            )
        return larger(room, 1)

    def padded(self, value: Value, sizes: Iterable[Size]) -> Padded:
        return Padded(value, {axis: self.b.scalar(size).maximum(0) for axis, size in enumerate(sizes) if by_data(size)})


def aligned(
    tensors: Sequence[Padded], skipped: int | None = None, broadcasts: Container[int] = ()
) -> tuple[list[Value], dict[int, Value]]:
    """Resize tensors whose true shapes fit so that their padded shapes do. Return them, and the result's counts.

    Along the axes in `broadcasts`, a tensor whose count turns out to be 1 is repeated.
    """
    rank = max(tensor.value.rank for tensor in tensors)
    values, counts = [tensor.value for tensor in tensors], {}
    for axis in set(range(rank)) - {skipped}:
        places = {i: axis - rank + value.rank for i, value in enumerate(values) if axis - rank + value.rank >= 0}
        ragged = {i: tensors[i].counts[own] for i, own in places.items() if own in tensors[i].counts}
        whole = [values[i].size(own) for i, own in places.items() if i not in ragged and values[i].shape[own] != 1]
        if not ragged:
            continue
        distinct = list(dict.fromkeys(ragged.values()))
        repeats = axis in broadcasts and bool(whole or len(distinct) > 1)
        rooms = [values[i].size(places[i]) for i in ragged]
        size = whole[0] if whole else functools.reduce(larger if repeats else smaller, rooms)
        if not whole:
            counts[axis] = functools.reduce(lambda a, b: a.eq(1).where(b, a), distinct) if repeats else distinct[0]
        for i, count in ragged.items():
            if not repeats:
                values[i] = resized(values[i], places[i], size)
            elif values[i].shape[places[i]] != 1:
                values[i] = count.eq(1).where(values[i].slice(places[i], 0, 1), resized(values[i], places[i], size))
    return values, counts
