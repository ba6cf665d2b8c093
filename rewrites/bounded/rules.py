"""What the rules for padded tensors share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rewrites.bounded.intervals import Intervals
from rewrites.bounded.padded import Padded, resized
from rewrites.core.builder import Builder
from rewrites.core.errors import UnsupportedError
from rewrites.core.values import Node, Size, Value, fixed_size, larger, smaller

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

    def same_op(self, *inputs: Padded | Value | None) -> list[Value]:
        values = [x.value if isinstance(x, Padded) else x for x in inputs]
        return self.b.ops(self.node.op, values, self.node.attrs, len(self.node.outputs))

    def axis(self, default: int, rank: int) -> int:
        return int(self.node.attrs.get("axis", default)) % rank

    def room(self, size: Size, axis: int | None = None, at_most: Size | None = None) -> Size:
        """How much to set aside for a size, which is that of the output's `axis`. Never 0, as TensorRT dislikes that."""
        if axis is not None and isinstance(exact := self.node.y.shape[axis], int):
            return exact
        if not isinstance(size, Value) or not size.from_data:
            return fixed_size(size)
        bound = self.intervals.bound(size, True)
        limits = [limit for limit in (None if bound is None else fixed_size(bound), at_most) if limit is not None]
        room = smaller(limits[0], limits[-1]) if limits else None
        if room is None or (isinstance(room, int) and room > LARGEST_BOUND):
            raise UnsupportedError(
                "a size here depends on the data and has no upper bound; if an input sets it, pin that with --set"
            )
        return larger(room, 1)

    def padded(self, value: Value, sizes: Iterable[Size]) -> Padded:
        return Padded(value, {axis: self.b.scalar(size).maximum(0) for axis, size in enumerate(sizes) if by_data(size)})


def aligned(tensors: Sequence[Padded], skipped: int | None = None) -> tuple[list[Value], dict[int, Value]]:
    """Tensors that broadcast in truth, cut so that they do with their padding, and the counts of the result."""
    rank = max(tensor.value.rank for tensor in tensors)
    values, counts = [tensor.value for tensor in tensors], {}
    for axis in set(range(rank)) - {skipped}:
        places = {i: axis - rank + value.rank for i, value in enumerate(values) if axis - rank + value.rank >= 0}
        ragged = [i for i, own in places.items() if own in tensors[i].counts]
        whole = [i for i, own in places.items() if i not in ragged and values[i].shape[own] != 1]
        if not ragged:
            continue
        size = values[(whole or ragged)[0]].size(places[(whole or ragged)[0]])
        for i in ragged if not whole else ():
            size = smaller(size, values[i].size(places[i]))
            counts[axis] = tensors[ragged[0]].counts[places[ragged[0]]]
        for i in ragged:
            values[i] = resized(values[i], places[i], size)
    return values, counts
