"""Loops as exporters write them: with weights and counters in the state, and the count hidden in the condition."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from rewrites.ir.builder import Builder
from rewrites.ir.counting import NO_LIMIT, Counter, limits_within, parts, steps_allowed
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.growing import Growth, growth_of, stand_in, stopping_loop, tightest
from rewrites.ir.guarded import Guard, under
from rewrites.ir.values import Scope, Size, Value, fixed_size, larger, smaller
from rewrites.legalise.imported.sequences import Items, Stack

MOST_SHORT_NODES = 1500
MOST_FORCED_NODES = 200_000


class ImportedLoop:
    """`trace` runs the source's body on (counter, going, state...), and gives (go on, state..., results...)."""

    def __init__(
        self, b: Builder, body: gs.Graph, args: Sequence[Any], trace: Callable[[list[Any]], list[Any]]
    ) -> None:
        self.b, self.trace = b, trace
        trips, start, *self.first = args
        self.has_condition = start is not None
        self.start: Value = b.constant(True) if start is None else start.reshape([])
        self.limits: list[Size] = []
        if trips is not None and (trips.const is None or trips.ints()[0] < NO_LIMIT):
            self.limits.append(larger(b.scalar(trips), 0))
        pairs = list(zip(body.inputs[2:], body.outputs[1:], strict=False))
        changing = [i for i, (before, after) in enumerate(pairs) if _source(after) is not before]
        self.lists = [i for i in changing if isinstance(self.first[i], Items) and _is_appended_to(*pairs[i], body)]
        """The sequences that are only added to. Any other that changes is carried as one tensor."""
        self.carried = [i for i in changing if i not in self.lists]
        self.steps: dict[int, int] = {}
        """The entries of the state that are counters, and what each step adds."""
        self.is_counted = False
        """The condition is known to do no more than the limits do."""
        self.appended: list[int] = []

    def run(self) -> list[Any]:
        if any(isinstance(self.first[i], Items) for i in self.carried):
            with suppress(UnsupportedError):
                return self._unrolled()
        try:
            return self._rolled()
        except UnsupportedError:
            if not isinstance(tightest(self.limits), int):
                raise
            with suppress(UnsupportedError):
                return self._unrolled()  # Shapes may then differ from step to step.
            raise

    def _rolled(self) -> list[Any]:
        b, made = self.b, self.b.made
        growth, results = self._study()
        first = self._tensors(self.first)
        if self.is_counted and self.limits:
            trips = fixed_size(self.start.where(b.scalar(functools.reduce(smaller, self.limits)), 0))
            is_short = isinstance(trips, int) and (trips == 1 or 0 < trips * (b.made - made) <= MOST_SHORT_NODES)
            if is_short or (growth and isinstance(trips, int) and trips):
                return self._unrolled()
            if not growth:
                outputs = b.loop(trips, first, lambda counter, values: (None, *self._step(counter, values)[1:]))
                return self._outputs(b.scalar(trips), outputs[: len(first)], outputs[len(first) :])

        def step(counter: Value, values: list[Value]) -> tuple[Value, list[Value], list[Value]]:
            go_on, following, rows = self._step(counter, values)
            for limit in self.limits:
                go_on = go_on & (counter + 1 < limit) if isinstance(limit, Value) and limit.from_data else go_on
            return go_on, following, rows

        stopped = stopping_loop(b, first, growth, results, step, self._is_entered(), tightest(self.limits))
        return self._outputs(stopped.steps, stopped.state, stopped.stacked)

    def _is_entered(self) -> Value:
        return functools.reduce(Value.__and__, (self.b.scalar(limit) > 0 for limit in self.limits), self.start)

    def _step(self, counter: Value, values: Sequence[Value]) -> tuple[Value, list[Value], list[Value]]:
        """Trace one step on the carried entries. Each list starts empty, so what it holds afterwards is new."""
        state = self._state(counter, values)
        for i in self.lists:
            state[i] = Items()
        with under(self.b, [Guard(self._is_entered(), above=self.b.scope.depth)]):
            go_on, *after = self.trace([counter, self.b.constant(True), *state])
        added = [after[i].listed() for i in self.lists]
        if any(self._is_uneven(x) for items in added for x in items):
            raise UnsupportedError("it collects tensors of different sizes, and its number of steps is not fixed")
        self.appended = [len(items) for items in added]
        results = [x for items in (*added, after[len(state) :]) for x in items]
        return go_on.reshape([]) if self.has_condition else self.b.constant(True), self._tensors(after), results

    def _is_uneven(self, x: Value) -> bool:
        """Return whether the size of a tensor can differ from step to step."""
        sources = (self.b.origins.get(size) for size in x.shape if isinstance(size, str))
        return x.sized_by_data and any(y is None or y.scope is self.b.scope for y in sources)

    def _tensors(self, state: Sequence[Any]) -> list[Value]:
        return [state[i].stacked(self.b) if isinstance(state[i], Items) else state[i] for i in self.carried]

    def _state(self, counter: Value, values: Sequence[Value]) -> list[Any]:
        state = list(self.first)
        for i, value in zip(self.carried, values, strict=False):
            state[i] = Items([Stack(value)]) if isinstance(state[i], Items) else value
        for i, step in self.steps.items():
            state[i] = state[i] + counter.cast(state[i].dtype) * step
        return state

    def _study(self) -> tuple[Growth, list[Value]]:
        """Find the counters and their limits by a step on unknown state. Return what grows, and what a step stacks."""
        b = self.b
        scope = Scope(b.scope, b.scope.depth + 1)
        counter = b.variable(np.int64, (), scope)
        if blank := [i for i in self.carried if isinstance(self.first[i], Items) and not self.first[i].parts]:
            filled = self.trace([b.scalar(0), b.constant(True), *self.first])[1:]
            for i in blank:
                self.first[i] = Items([Stack(self.first[i].stacked(b, filled[i]))])
        first, growth = self._tensors(self.first), dict[tuple[int, int], int]()
        while True:
            trial = [stand_in(b, x, k, growth, scope) for k, x in enumerate(first)]
            with b.inside(scope):
                go_on, following, results = self._step(counter, trial)
            found = growth_of(dict(enumerate(trial)), dict(enumerate(following)))
            if found == growth:
                break
            if not found.keys() > growth.keys():
                raise UnsupportedError("its state does not grow evenly")
            growth = dict(found)
        counters = [Counter(b.dims(counter)[0], 0, 1)]
        counters += [Counter(trial[k].shape[axis], first[k].size(axis), added) for (k, axis), added in growth.items()]
        for i, start, before, after in zip(self.carried, first, trial, following, strict=True):
            is_number = before.dtype in (np.int32, np.int64) and not before.rank and not after.rank
            if is_number and isinstance(step := b.dims(after)[0] - b.dims(before)[0], int):
                self.steps[i] = step
                counters.append(Counter(b.dims(before)[0], start, step))
        entries, self.carried = self.carried, [i for i in self.carried if i not in self.steps]
        self.limits += [steps + 1 for steps in limits_within(go_on, counters, scope)]
        terms = list(parts(go_on, "And"))
        self.limits += [1 for term in terms if term.const is not None and not term.const]
        self.is_counted = all(x.const is not None or steps_allowed(x, counters, scope) is not None for x in terms)
        return {(self.carried.index(entries[k]), axis): added for (k, axis), added in growth.items()}, results

    def _outputs(self, taken: Value, values: Sequence[Value], stacks: list[Value]) -> list[Any]:
        state = self._state(taken, values)
        for i, n in zip(self.lists, self.appended, strict=True):
            own, stacks = stacks[:n], stacks[n:]
            rows = own[0] if n == 1 else self.b.stack(own, 1).reshape([own[0].size(0) * n, *own[0].sizes[1:]])
            state[i] = Items([*state[i].parts, Stack(rows)])
        return [*state, *stacks]

    def _unrolled(self) -> list[Any]:
        b, state, go_on, made = self.b, self.first, self.start, self.b.made
        rows: list[list[Value]] = []
        while len(rows) not in (limit for limit in self.limits if isinstance(limit, int)):
            if go_on.const is not None and not go_on.const.all():
                break
            if go_on.const is None or any(isinstance(limit, Value) for limit in self.limits):
                raise UnsupportedError("its state changes shape, and its number of steps is not fixed")
            if b.made - made + len(rows) > MOST_FORCED_NODES:
                raise UnsupportedError(f"it has to be unrolled, and would take more than {MOST_FORCED_NODES:,} nodes")
            test, *after = self.trace([b.scalar(len(rows)), b.constant(True), *state])
            go_on = test if self.has_condition and not self.is_counted else go_on
            rows.append(after[len(state) :])
            state = after[: len(state)]
        return [*state, *(b.stack(column) for column in zip(*rows, strict=True))]


def _source(tensor: gs.Tensor) -> gs.Tensor:
    while tensor.inputs and tensor.inputs[0].op == "Identity":
        tensor = tensor.inputs[0].inputs[0]
    return tensor


def _is_appended_to(before: gs.Tensor, after: gs.Tensor, body: gs.Graph) -> bool:
    """Return whether a step only adds to the end of a sequence, and never reads it."""
    while before is not after:
        if len(before.outputs) != 1 or any(before is end for end in body.outputs):
            return False
        node = before.outputs[0]
        if node.op not in ("Identity", "SequenceInsert") or any(x.name for x in node.inputs[2:]):
            return False
        before = node.outputs[0]
    return not after.outputs
