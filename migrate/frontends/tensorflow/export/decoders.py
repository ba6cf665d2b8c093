"""While loops whose state grows with each step, as a decoder's tokens and caches do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.export.lists import TensorList
from migrate.frontends.tensorflow.export.traced import merge_failures
from rewrites.ir.builder import Builder
from rewrites.ir.counting import Counter, limits_within, parts, steps_allowed
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.growing import growth_of, stand_in, stopping_loop, tightest
from rewrites.ir.guarded import Guard, under
from rewrites.ir.values import Scope, Size, Value, fixed_size, larger


class GrowingLoop:
    """`following` has what a step changes, but for the counters. `appended` are the lists that it only fills."""

    def __init__(
        self,
        b: Builder,
        condition: Callable[[list[Any]], Any],
        body: Callable[[list[Any]], list[Any]],
        state: list[Any],
        following: Mapping[int, Any],
        steps: Mapping[int, int],
        appended: Sequence[int],
    ) -> None:
        self.b, self.condition, self.body, self.state = b, condition, body, state
        self.following, self.steps, self.appended = following, steps, appended
        self.carried = [i for i in following if i not in appended]
        tensors = {k: state[i] for k, i in enumerate(self.carried) if isinstance(state[i], Value)}
        self.growth = dict(growth_of(tensors, {k: following[self.carried[k]] for k in tensors}))
        for k, i in enumerate(self.carried):
            if isinstance(state[i], TensorList) and following[i].grows and following[i].size is not state[i].size:
                self.growth[k, 0] = 1  # A guess, which the trial step has to bear out.

    def run(self) -> list[Any]:
        b, state = self.b, self.state
        if not all(isinstance(state[i], Value | TensorList) for i in self.carried):
            raise UnsupportedError("the loop carries values that are not numbers")
        pairs = ((state[i], self.following[i]) for i in self.carried)
        first = [x if isinstance(x, Value) else x.shaped_like(after).stack() for x, after in pairs]
        most, is_counted, rows = self._study(first)
        entered = self.condition(state).reshape([])

        def step(counter: Value, values: list[Value]) -> tuple[Value, list[Value], list[Value]]:
            with under(b, [Guard(entered, above=b.scope.depth)]):
                after = self._step(self._restored(values, counter))
            return self._test(after), *self._tensors(after)

        stopped = stopping_loop(b, first, self.growth, rows, step, entered, most, is_counted)
        final = self._restored(stopped.state, stopped.steps)
        for i, x in zip(self.appended, stopped.stacked, strict=True):
            is_empty = isinstance(state[i].size, int) and not state[i].size
            final[i] = state[i].holding(x if is_empty else x.pad_axis(0, 0, final[i].size - x.size(0)))
        return final

    def _study(self, first: list[Value]) -> tuple[Size | None, bool, list[Value]]:
        """Take a step on unknown state. Return the most steps, whether it takes them all, and what it appends."""
        b = self.b
        scope = Scope(b.scope, b.scope.depth + 1)
        taken = b.variable(np.int64, (), scope)
        taken.known = np.array(number := b.unknown(), object)
        values = [stand_in(b, x, k, self.growth, scope) for k, x in enumerate(first)]
        counters = [Counter(number, 0, 1)]
        for (k, axis), added in self.growth.items():
            if isinstance(self.state[self.carried[k]], TensorList):
                values[k] = b.variable(first[k].dtype, (number + first[k].shape[0], *first[k].shape[1:]), scope)
            else:
                counters.append(Counter(values[k].shape[axis], first[k].size(axis), added))
        trial = self._restored(values, taken)
        for i, added in self.steps.items():
            if added != 1 or trial[i].known is None or self.state[i].const is None:
                trial[i] = b.variable(trial[i].dtype, (), scope)
                counters.append(Counter(b.dims(trial[i])[0], self.state[i], added))
        with b.inside(scope):
            test, after = self._test(trial), self._step(trial)
            next_test, (following, rows) = self._test(after), self._tensors(after)
        if growth_of(dict(enumerate(values)), dict(enumerate(following))) != self.growth:
            raise UnsupportedError("the state of the loop does not grow evenly")
        limits = limits_within(test, counters, scope)
        if tightest(limits) is None:  # A limit that the step writes into the state acts one step later.
            limits = [steps + 1 for steps in limits_within(next_test, counters, scope)]
        only_counts = all(steps_allowed(term, counters, scope) is not None for term in parts(test, "And"))
        return tightest(limits), only_counts and not any(isinstance(n, Value) and n.from_data for n in limits), rows

    def _restored(self, values: Sequence[Value], taken: Value) -> list[Any]:
        """Return the whole state after a number of steps. The lists that are only filled stay blank."""
        state = list(self.state)
        for i, value in zip(self.carried, values, strict=True):
            state[i] = state[i].holding(value) if isinstance(state[i], TensorList) else value
        for i, added in self.steps.items():
            state[i] = state[i] + taken.cast(state[i].dtype) * added
        for i in self.appended:
            state[i] = replace(state[i], size=larger(fixed_size(taken), state[i].size))
        return state

    def _step(self, state: list[Any]) -> list[Any]:
        after = self.body(state)
        if merge_failures(after[i] for i in (*self.following, *self.steps)) is not None:
            raise UnsupportedError("the body of the loop needs sizes that are fixed")
        return after

    def _test(self, state: list[Any]) -> Value:
        if not isinstance(test := self.condition(state), Value):
            raise UnsupportedError("the condition of the loop needs sizes that are fixed")
        return test.reshape([])

    def _tensors(self, state: list[Any]) -> tuple[list[Value], list[Value]]:
        carried = [state[i].stack() if isinstance(state[i], TensorList) else state[i] for i in self.carried]
        return carried, [state[i].writes[0][1] for i in self.appended]
