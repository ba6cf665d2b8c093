"""Record a sequence of calls of a model that keeps state, with its real variables."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from migrate.errors import ConversionError, InputError
from migrate.frontends.model import NEXT, Input, Model, Reference, RejectedError, State, jittered
from migrate.validation.arrays import TOLERANCES, Tensors, compare_arrays
from migrate.validation.compare import Sample

FEWEST_CALLS, USUAL_CALLS, MOST_CALLS = 3, 8, 100
MOST_BYTES = 1 << 23
"""A sequence is longer than USUAL_CALLS only while it stays below this size."""


def first_values(model: Model) -> Tensors:
    return dict(model.state.first) if model.state else {}


def fed_inputs(model: Model) -> list[Input]:
    """Return the inputs that are no state."""
    return [spec for spec in model.inputs if spec.name not in first_values(model)]


def with_state(model: Model, data: Sequence[tuple[str, Tensors]], run: bool = False) -> list[tuple[str, Tensors]]:
    """Add to each of the user's samples the first state or, with `run`, the state that those before it leave."""
    first, reached = first_values(model), list[Sample]()
    if run and data and first and (state := model.state):
        with suppress(RejectedError):  # The sampler then says which sample it was.
            reached = _calls(state, [feed for _, feed in data], 1)
    fed = [call.inputs for call in reached]
    return [(where, fed[index] if index < len(fed) else feed | first) for index, (where, feed) in enumerate(data)]


def record(model: Model, samples: Sequence[Sample]) -> list[Sample]:
    """Call the real model with the samples' inputs: first in their order, then in a random one."""
    if (state := model.state) is None:
        return []
    rng = np.random.default_rng(0)
    size = max(sum(array.nbytes for array in (*s.inputs.values(), *s.outputs.values())) for s in samples)
    count = max(len(samples), int(np.clip(MOST_BYTES // max(size, 1), USUAL_CALLS, MOST_CALLS)) if state.first else 0)
    feeds = [sample.inputs for sample in (*samples, *(samples[i] for i in rng.integers(len(samples), size=count)))]
    try:
        calls = _calls(state, feeds[:count], 2)
        moved = _calls(state, [{k: jittered(v, rng) for k, v in feed.items()} for feed in feeds[: len(calls)]], 0)
    except RejectedError as error:
        raise InputError(
            f"the model assigns variables, and TensorFlow cannot call it twice in a row: {error}",
            "Give the inputs of consecutive calls with --data.",
        ) from error
    # A recurrence may amplify rounding errors without bound. Past that point TensorFlow does not repeat itself either.
    steady = sum(1 for _ in itertools.takewhile(bool, map(_agree, moved, calls)))
    return calls[: max(steady, FEWEST_CALLS)]


def _calls(state: State, feeds: Sequence[Tensors], fewest: int) -> list[Sample]:
    """Make as many calls as the model accepts: one that fills a buffer may accept only so many."""
    calls, held = list[Sample](), dict(state.first)
    try:
        for results, feed in zip(state.replay(feeds), feeds, strict=False):
            calls.append(Sample(feed | held, results))
            held = {name: results[name + NEXT] for name in held}
            for name in (name for name in held if held[name].shape != state.first[name].shape):
                raise ConversionError(
                    f"the variable {name!r} changes its shape from call to call: "
                    f"{list(state.first[name].shape)} becomes {list(held[name].shape)}.",
                    "An engine's state has one shape. Give the inputs shapes that keep it, or pass it in as a tensor.",
                )
    except RejectedError:
        if len(calls) < fewest:
            raise
    return calls


def _agree(a: Sample, b: Sample) -> bool:
    exact = TOLERANCES["fp32"]
    tight = exact.overridden(exact.rtol / 4, exact.atol / 4)
    return all(compare_arrays("", name, a.outputs[name], want, tight).passed for name, want in b.outputs.items())


def reached_samples(calls: Sequence[Sample], reference: Reference, probes: Sequence[str]) -> list[Sample]:
    """Return the first and the last call as samples, so that precisions are fitted to state that really occurs."""
    found = []
    for call in (calls[0], calls[-1]) if calls else ():
        with suppress(RejectedError):
            inner = reference.run(call.inputs, probes) if probes else {}
            found.append(Sample(call.inputs, call.outputs, {name: inner[name] for name in probes}))
    return found


def without_state(calls: Sequence[Sample], state: Collection[str]) -> list[Sample]:
    hidden = {*state, *(name + NEXT for name in state)}
    return [Sample(*({k: v for k, v in side.items() if k not in hidden} for side in call[:2])) for call in calls]
