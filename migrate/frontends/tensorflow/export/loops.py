"""Export a while loop as TensorRT can build it: unrolled, or as a Loop whose state has a fixed shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from migrate.frontends.tensorflow.export.decoders import GrowingLoop
from migrate.frontends.tensorflow.export.lists import TensorList, as_tensor, select
from migrate.frontends.tensorflow.export.traced import Failed, merge_failures
from rewrites.fuse.recurrent import is_lstm_state
from rewrites.ir.builder import Builder
from rewrites.ir.counting import Counter, parts, steps_allowed
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.graph import sorted_nodes
from rewrites.ir.guarded import Guard, is_positive, under
from rewrites.ir.kinds import PRIVATE
from rewrites.ir.retrace import choose
from rewrites.ir.values import Scope, Size, Value, larger, smaller

State: TypeAlias = list[Any]
MOST_SHORT_NODES = 1500
"""Unrolled steps fold and fuse better, but the time to build grows faster than the nodes."""
MOST_UNROLLED_NODES = 12_000
"""For an LSTM, whose steps become one node again, and for a loop whose count shows only as it is unrolled."""
MOST_FORCED_NODES = 200_000
"""For a loop that must be unrolled, because its state changes shape."""


def trace_loop(
    b: Builder,
    start: Sequence[Any],
    condition: Callable[[State], Any],
    body: Callable[[State], State],
    fixed: Sequence[bool],
) -> State:
    """Return the state after the loop. `fixed` marks the entries that the body hands on unchanged."""
    loop = _Loop(b, condition, body, fixed)
    state = list(start)
    first = condition(state)
    if isinstance(first, Failed):
        return [first] * len(state)
    if first.const is not None and not first.const.all():
        return state
    plan = loop.plan(state)
    while failing := [
        i for i, x in enumerate(plan.following) if isinstance(x, Failed) and not isinstance(state[i], Failed)
    ]:
        if isinstance(plan.trips, int):  # Unrolling may yet succeed, as it makes the counters constant.
            break
        state = [plan.following[i] if i in failing else x for i, x in enumerate(state)]
        if isinstance(first := condition(state), Failed):
            return [first] * len(state)
        plan = loop.plan(state)
    is_lstm = not plan.may_stop_early and any(isinstance(x, Value) and is_lstm_state(x) for x in plan.following)
    most = MOST_UNROLLED_NODES if is_lstm else MOST_SHORT_NODES
    is_short = isinstance(plan.trips, int) and plan.trips * plan.step_nodes <= most
    is_short = plan.trips == 1 or (is_short and not loop.maps_detections(state, plan))
    counts_too_far = plan.only_counts and plan.limit is None  # To NO_LIMIT or beyond, which no unrolling reaches.
    if is_short or (plan.trips is None and not counts_too_far):
        reached, finished = loop.unroll(state, plan)
        # A step past the end of a loop that stops early may not fit together, and a Loop does not trace it alone.
        if finished and not (plan.may_stop_early and _has_bad_shapes(reached)):
            return reached
        if not finished:
            if (grown := loop.grown(state, plan)) is not None:
                return grown
            state, plan = reached, loop.plan(reached)
    elif (grown := loop.grown(state, plan)) is not None:
        return grown
    try:
        result = loop.rolled(state, plan)
        if not isinstance(plan.trips, int) or merge_failures(result) is None:
            return result
    except UnsupportedError:
        if not isinstance(plan.trips, int):
            raise
    return loop.unroll(state, plan)[0]


def _has_bad_shapes(state: State) -> bool:
    failed = merge_failures(state)
    return failed is not None and any(failure.bad_shapes for failure in failed.failures)


@dataclass
class _Plan:
    """What one trial step, on unknown state, shows of a loop."""

    steps: dict[int, int]
    """The entries of the state that are counters, and what each step adds."""
    step_nodes: int
    following: State
    trial: State
    only_counts: bool
    """Each part of the condition compares a counter with a limit."""
    trips: Size | None = None
    """The most steps that the loop can take, where shapes alone decide that."""
    data_trips: Size | None = None
    """The same, where it depends on the data."""
    other_tests: bool = False

    @property
    def limit(self) -> Size | None:
        return self.data_trips if self.trips is None else self.trips

    @property
    def may_stop_early(self) -> bool:
        return self.other_tests or (self.trips is not None and self.data_trips is not None)


class _Loop:
    def __init__(
        self, b: Builder, condition: Callable[[State], Any], body: Callable[[State], State], fixed: Sequence[bool]
    ) -> None:
        self.b, self.condition, self.body, self.fixed = b, condition, body, fixed

    def plan(self, state: State) -> _Plan:
        b = self.b
        scope = Scope(b.scope, b.scope.depth + 1)
        trial = [
            b.variable(x.dtype, x.shape, scope) if isinstance(x, Value) and not f else x
            for x, f in zip(state, self.fixed, strict=True)
        ]
        scalars = {
            i: b.dims(x)[0] for i, x in enumerate(trial) if x is not state[i] and x.dtype.kind == "i" and not x.rank
        }
        made = b.made
        with b.inside(scope):
            test, following = self.condition(trial), self.body(trial)
        changes = {
            i: b.dims(following[i])[0] - before
            for i, before in scalars.items()
            if isinstance(following[i], Value) and not following[i].rank
        }
        steps = {i: step for i, step in changes.items() if isinstance(step, int)}
        plan = _Plan(steps, b.made - made, following, trial, only_counts=isinstance(test, Value))
        counters = [Counter(scalars[i], state[i], step) for i, step in steps.items()]
        for term in parts(test, "And") if isinstance(test, Value) else ():
            if (limits := steps_allowed(term, counters, scope)) is None:
                plan.other_tests, plan.only_counts = plan.other_tests or term.const is None, False
            for trips in limits or ():
                if isinstance(trips, Value) and trips.from_data:
                    plan.data_trips = trips if plan.data_trips is None else smaller(plan.data_trips, trips)
                else:
                    plan.trips = trips if plan.trips is None else smaller(plan.trips, trips)
        return plan

    def unroll(self, state: State, plan: _Plan) -> tuple[State, bool]:
        """Trace the steps, and say whether the loop ended. A run-time test keeps or drops its step's results."""
        made, step = self.b.made, 0
        active: Value | None = None
        final = state
        while not isinstance(plan.trips, int) or step < plan.trips:
            with under(self.b, [] if active is None else [Guard(active)]):
                test = self.condition(state)
            if isinstance(test, Failed):
                return [test] * len(state), True
            if test.const is not None and not test.const.all():
                break
            if plan.trips is None and (test.const is None or self.b.made - made > MOST_UNROLLED_NODES or step > 10_000):
                return state, False
            if self.b.made - made > MOST_FORCED_NODES:
                raise UnsupportedError(
                    f"the loop has to be unrolled, and would take more than {MOST_FORCED_NODES:,} nodes"
                )
            if test.const is None:
                active = test if active is None else active & test
            with under(self.b, [] if active is None else [Guard(active)]):
                following = self.body(state)
            if active is None:
                state = final = following
            else:  # Counters run on as constants, so that the next step's indices are known.
                final = [merge_failures(pair) or select(active, *pair) for pair in zip(following, final, strict=True)]
                state = [following[i] if i in plan.steps else x for i, x in enumerate(final)]
            step += 1
        return final, True

    def grown(self, state: State, plan: _Plan) -> State | None:
        """Return the result of a loop whose state grows, if it has a limit, and needs more than a count of steps."""
        changing = [i for i in self._changing(plan) if not isinstance(state[i], Failed)]
        if merge_failures(plan.following[i] for i in changing) is not None:
            return None
        appended = [i for i in changing if self._is_filled_in_order(state, plan, i) and plan.following[i].grows]
        following = {i: plan.following[i] for i in changing if i not in plan.steps}
        loop = GrowingLoop(self.b, self.condition, self.body, state, following, plan.steps, appended)
        if plan.limit is not None and not plan.may_stop_early:
            is_needed = isinstance(plan.trips, Value) and bool(loop.growth)
        else:
            is_needed = bool(loop.growth or appended)
        with suppress(UnsupportedError):
            return loop.run() if is_needed else None
        return None

    def rolled(self, state: State, plan: _Plan) -> State:
        b = self.b
        alive = [i for i, x in enumerate(state) if not isinstance(x, Failed)]
        if (failed := merge_failures(plan.following[i] for i in alive)) is not None:
            return [x if fixed else failed for x, fixed in zip(state, self.fixed, strict=True)]
        changing = [i for i in self._changing(plan) if i in alive]
        keeps_shape = all(isinstance(state[i], Value) and state[i].shape == plan.following[i].shape for i in changing)
        if plan.other_tests and keeps_shape:  # Its count is only a cap, and may be far more steps than it takes.
            plan = replace(plan, trips=None, data_trips=None)
        stacked = [i for i in changing if plan.limit is not None and self._is_filled_in_order(state, plan, i)]
        counted = list(plan.steps) if plan.limit is not None and not plan.may_stop_early else []
        carried = [i for i in changing if i not in (*stacked, *counted)]
        first = [as_tensor(state[i], plan.following[i]) for i in carried]
        flag = [b.constant(1, np.int32)] if plan.limit is not None and plan.may_stop_early else []
        entered = self.condition(state).reshape([])
        may_be_skipped = plan.limit is None or not is_positive(b.dims(b.scalar(plan.limit))[0])

        def restored(values: Sequence[Value]) -> State:
            result = list(state)
            for i, value in zip(carried, values, strict=False):
                result[i] = state[i].holding(value) if isinstance(state[i], TensorList) else value
            return result

        def step(counter: Value, values: list[Value]) -> tuple[Value | None, list[Value], list[Value]]:
            before = restored(values)
            for i in plan.steps if plan.limit is not None else ():  # Without a count, TensorRT gives no counter.
                before[i] = state[i] + counter.cast(state[i].dtype) * plan.steps[i]
            guards = [Guard(entered, above=b.scope.depth)] if may_be_skipped else []
            if flag:
                with under(b, [Guard(values[-1] > 0)]):
                    active = (values[-1] > 0) & self.condition(before).reshape([])
                guards.append(Guard(active))
            with under(b, guards):
                after = self.body(before)
            if (failed := merge_failures(after[i] for i in alive)) is not None:
                raise UnsupportedError(f"in its body, {failed.failures[0].node!r}: {failed.failures[0].reason}")
            following = [after[i].stack() if isinstance(after[i], TensorList) else after[i] for i in carried]
            results = [after[i].writes[0][1] for i in stacked]
            if plan.limit is None:
                return self.condition(after).reshape([]), following, results
            if flag:
                following = [_kept(active, new, old) for new, old in zip(following, values, strict=False)]
                following.append(active.cast(np.int32))
                results = [active.where(result, 0) for result in results]
            return None, following, results

        outputs = b.loop(plan.limit, [*first, *flag], step, entered if plan.limit is None else None)
        final = restored(outputs)
        for i in counted:
            final[i] = state[i] + b.scalar(0 if plan.limit is None else plan.limit).cast(state[i].dtype) * plan.steps[i]
        for i, value in zip(stacked, outputs[len(first) + len(flag) :], strict=True):
            size = larger(state[i].size, value.size(0)) if plan.following[i].grows else state[i].size
            final[i] = state[i].holding(value.pad_axis(0, 0, size - value.size(0)))
        return final

    def maps_detections(self, state: State, plan: _Plan) -> bool:
        """Tell whether the loop runs a suppression for each image. It then stays a Loop, to be vectorised."""
        changing = [i for i in self._changing(plan) if i not in plan.steps]
        can_map = not plan.may_stop_early and merge_failures(plan.following) is None
        if not (can_map and all(self._is_filled_in_order(state, plan, i) for i in changing)):
            return False
        nodes = sorted_nodes([plan.following[i].writes[0][1] for i in changing])
        return any(node.op in PRIVATE and node.y.scope.depth > self.b.scope.depth for node in nodes)

    def _changing(self, plan: _Plan) -> list[int]:
        return [i for i, x in enumerate(plan.following) if not self.fixed[i] and x is not plan.trial[i]]

    def _is_filled_in_order(self, state: State, plan: _Plan, index: int) -> bool:
        """Tell whether a list starts empty and gets element n in step n, as a Loop's own stacked results do."""
        before, after = state[index], plan.following[index]
        is_empty = isinstance(before, TensorList) and before.is_blank
        if not is_empty or len(after.writes) != 1 or after.items or after.dense is not None:
            return False
        position = self.b.dims(after.writes[0][0])[0]
        starts = {i: self.b.dims(state[i])[0] for i, step in plan.steps.items() if step == 1}
        return not before.reads and any(
            position - self.b.dims(plan.trial[i])[0] + start == 0 for i, start in starts.items()
        )


def _kept(active: Value, new: Value, old: Value) -> Value:
    """Keep a step's result only while the loop is active. Broadcasting would hide a change of size."""
    is_resized = any(isinstance(a - b, int) and a != b for a, b in zip(new.shape, old.shape, strict=False))
    return choose(active, new, old) if is_resized or new.sized_by_data else active.where(new, old)
