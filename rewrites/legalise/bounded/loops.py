"""Loops whose number of steps, or the size of whose state, depends on the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rewrites.ir.builder import Builder
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Node, Size, Value
from rewrites.legalise.bounded.intervals import Intervals
from rewrites.legalise.bounded.padded import Padded, resized
from rewrites.legalise.bounded.peaks import peak
from rewrites.legalise.bounded.rules import LARGEST_BOUND

MOST_ATTEMPTS = 6


@dataclass
class _Room:
    """A claim about one axis of the state, proven by induction: before step i it holds at most `first + i * growth`."""

    entry: int
    axis: int
    first: Size
    is_kept: bool
    """A step never changes the true size."""
    growth: int = 0
    misses: int = 0

    def before(self, step: Size) -> Size:
        return self.first + step * self.growth if self.growth else self.first


class BoundedLoop:
    """`body` traces the source's body on (counter, going, state...)."""

    def __init__(
        self, node: Node, args: Sequence[Any], body: Callable[[list[Any]], list[Any]], b: Builder, intervals: Intervals
    ) -> None:
        self.body, self.b, self.intervals = body, b, intervals
        trips, self.start, *state = args
        self.firsts = [Padded.of(x) for x in state]
        self.wanted = b.scalar(trips) if trips is not None and trips.from_data else None
        self.most = trips if self.wanted is None else intervals.bound(self.wanted, True)
        self.stacks = len(node.outputs) > len(state)
        if self.stacks and self.most is None:
            raise UnsupportedError("the number of its steps depends on the data, and has no upper bound")
        # Without results to stack, the loop can simply stop. TensorRT then gives no counter, so one is carried.
        self.stops = self.wanted is not None and not self.stacks
        self.has_spare_steps = self.wanted is not None and self.stacks
        self.rooms = [
            _Room(entry, axis, first.value.size(axis), size == node.attrs["body"].outputs[1 + entry].shape[axis])
            for entry, (first, inner) in enumerate(zip(self.firsts, node.attrs["body"].inputs[2:], strict=True))
            for axis, size in enumerate(inner.shape)
            if axis in first.counts or (inner.sized_by_data and size != node.inputs[2 + entry].shape[axis])
        ]
        self.stacked: list[Padded] = []
        self.proven = False

    def run(self) -> list[Padded]:
        for _ in range(MOST_ATTEMPTS):
            start, carried = self.start, self._flat(self.firsts)
            if self.wanted is not None and self.stops:
                carried.append(self.b.scalar(0))
                start = self.wanted > 0 if start is None else (self.wanted > 0) & start
            outputs = self.b.loop(None if self.stops else self.most, carried, self._step, start)
            if self.proven:
                return [*self._grouped(outputs, None), *self._stacked_results(outputs[len(carried) :])]
        raise UnsupportedError("its state grows with the data, and no bound on that growth could be proven")

    def _size(self, room: _Room) -> Size:
        return room.before(self.most.ints()[0] if self.most is not None and room.growth else 0)

    def _flat(self, tensors: Sequence[Padded]) -> list[Value]:
        """Return the loop's state: each tensor padded to its capacity, and then the counts."""
        values = [tensor.value for tensor in tensors]
        for room in self.rooms:
            values[room.entry] = resized(values[room.entry], room.axis, self._size(room))
        for entry, (tensor, first) in enumerate(zip(tensors, self.firsts, strict=True)):
            for axis in tensor.counts.keys() - {room.axis for room in self.rooms if room.entry == entry}:
                values[entry] = resized(values[entry], axis, first.value.size(axis))  # In truth it keeps its size.
        return [*values, *(self.b.scalar(tensors[room.entry].sizes[room.axis]) for room in self.rooms)]

    def _grouped(self, values: Sequence[Value], counter: Value | None) -> list[Padded]:
        counts: list[dict[int, Value]] = [{} for _ in self.firsts]
        for room, count in zip(self.rooms, values[len(counts) :], strict=False):
            high = self._size(room) if counter is None else room.before(counter)
            counts[room.entry][room.axis] = self.intervals.declare(count, 0, high)
        return [Padded(value, own) for value, own in zip(values, counts, strict=False)]

    def _step(self, counter: Value, carried: list[Value]) -> tuple[Value | None, list[Value], list[Value]]:
        counter = carried[-1] if self.stops else counter
        if self.most is not None:
            self.intervals.declare(counter, 0, self.b.scalar(self.most).maximum(1) - 1)
        before = self._grouped(carried, counter)
        go_on, *results = self.body([counter, self.b.constant(True), *(x if x.counts else x.value for x in before)])
        after = [Padded.of(x) for x in results[: len(before)]]
        self.stacked = [Padded.of(x) for x in results[len(before) :]]
        following = self._flat(after)
        self.proven = all([self._holds(room, before[room.entry], after[room.entry], counter) for room in self.rooms])  # noqa: C419
        if self.stops:
            return go_on & (counter + 1 < self.wanted), [*following, counter + 1], []
        if self.wanted is not None:  # It runs to its bound, and the spare steps change nothing.
            following = [(counter < self.wanted).where(new, old) for new, old in zip(following, carried, strict=True)]
        counts = [count for tensor in self.stacked for count in tensor.counts.values()]
        return None if go_on.const is not None else go_on, following, [*(x.value for x in self.stacked), *counts]

    def _holds(self, room: _Room, before: Padded, after: Padded, counter: Value) -> bool:
        """Return whether the claim holds after a step. If not, it is widened for the next attempt."""
        if room.is_kept:
            return True
        if after.value.shape[room.axis] == before.value.shape[room.axis] and not room.growth:
            return True
        count = self.b.scalar(after.sizes[room.axis])
        needed = peak(count - (counter + 1) * room.growth if room.growth else count, self.intervals)
        if needed is None or not isinstance(room.first, int):
            raise UnsupportedError("its state grows with the data, which needs inputs of a fixed shape")
        if needed <= room.first:
            return True
        room.misses += 1
        if room.misses == 1:  # It may level off.
            room.first = needed
        elif self.most is None or self.most.const is None:
            raise UnsupportedError("its state grows with the data, and the number of its steps has no fixed bound")
        else:
            room.growth = max(room.growth + 1, peak(count - before.counts[room.axis], self.intervals) or 0)
        if self._size(room) > LARGEST_BOUND:
            raise UnsupportedError("its state grows with the data, and may become too large to set room aside for")
        return False

    def _stacked_results(self, outputs: Sequence[Value]) -> list[Padded]:
        columns, results = iter(outputs[len(self.stacked) :]), []
        for value, tensor in zip(outputs, self.stacked, strict=False):
            counts = {axis + 1: next(columns).gather(0) for axis in tensor.counts}  # Stacked results share one shape.
            steps = {} if self.wanted is None else {0: self.wanted.maximum(np.int64(0))}
            results.append(Padded(value, {**steps, **counts}))
        return results
