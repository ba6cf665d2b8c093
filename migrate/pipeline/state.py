"""Prove a model that keeps state over a sequence of calls, against the model with its real variables."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from migrate.bundle.folder import Bundle, Sample
from migrate.commands.finish import require_match
from migrate.errors import ConversionError, InputError
from migrate.frontends.model import NEXT, Input, Model, Reference, RejectedError, State, jittered
from migrate.pipeline.checking import session_for
from migrate.pipeline.io_layout import moved_sample
from migrate.validation.compare import TOLERANCES, Comparison, Criteria, Tensors, compare_arrays, trimmed, worst
from rewrites.ir.graph import Graph

FEWEST_CALLS, USUAL_CALLS, MOST_CALLS = 3, 8, 100
MOST_BYTES = 1 << 23
"""A sequence is longer than USUAL_CALLS only while it stays below this size."""
LOWERED = "Rounding errors add up in the state. Use --precision fp32."
UNORDERED = "If a variable is read and assigned in no set order, give them one with tf.control_dependencies."


@dataclass(frozen=True)
class Stream:
    first: Tensors = field(default_factory=dict)
    calls: Sequence[Sample] = ()
    """Consecutive calls from the first state, each with the state that it takes and gives."""

    def in_layout(self, moved: Collection[str]) -> Stream:
        first = moved_sample(Sample(self.first, {}), moved).inputs
        return Stream(first, [moved_sample(call, moved) for call in self.calls])

    def without_state(self) -> list[Sample]:
        hidden = {*self.first, *(name + NEXT for name in self.first)}
        return [
            Sample(*({k: v for k, v in side.items() if k not in hidden} for side in (call.inputs, call.outputs)))
            for call in self.calls
        ]


def _state(model: Model) -> State | None:
    return getattr(model, "state", None)


def first_values(model: Model) -> Tensors:
    return dict(state.first) if (state := _state(model)) else {}


def fed_inputs(model: Model) -> list[Input]:
    """The inputs that are no state."""
    return [spec for spec in model.inputs if spec.name not in first_values(model)]


def with_state(model: Model, data: Sequence[tuple[str, Tensors]], run: bool = False) -> list[tuple[str, Tensors]]:
    """The user's samples, each with the first state, or with `run` the state that the samples before it leave."""
    first, reached = first_values(model), list[Sample]()
    if run and data and first and (state := _state(model)):
        with suppress(RejectedError):  # The sampler then says which sample it was.
            reached = _calls(state, [feed for _, feed in data], 1)
    fed = [call.inputs for call in reached]
    return [(where, fed[index] if index < len(fed) else feed | first) for index, (where, feed) in enumerate(data)]


def record(model: Model, samples: Sequence[Sample]) -> Stream:
    """Calls the real model with the samples' inputs: first in their order, then in a random one."""
    if (state := _state(model)) is None:
        return Stream()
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
    return Stream(dict(state.first), calls[: max(steady, FEWEST_CALLS)])


def _calls(state: State, feeds: Sequence[Tensors], fewest: int) -> list[Sample]:
    """As many calls as the model accepts: one that fills a buffer may accept only so many."""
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


def reached_samples(stream: Stream, reference: Reference, probes: Sequence[str]) -> list[Sample]:
    """The first and the last call as ordinary samples, so that precisions are fitted to state that really occurs."""
    found = []
    for call in (stream.calls[0], stream.calls[-1]) if stream.first else ():
        with suppress(RejectedError):
            inner = reference.run(call.inputs, probes) if probes else {}
            found.append(Sample(call.inputs, call.outputs, {name: inner[name] for name in probes}))
    return found


def replayed(graph: Graph, stream: Stream, bundle: Bundle) -> Stream:
    """The same calls with the outputs that the graph gives when it carries its own state."""
    calls, held = [], stream.first
    if not stream.calls:
        return stream
    with session_for(graph, bundle.path) as session:
        for call in stream.calls:
            results = session.run(call.inputs | held)
            calls.append(
                Sample(call.inputs | held, {k: v for k, v in results.items() if k not in bundle.report.probes})
            )
            held = {name: trimmed(results, name + NEXT) for name in held}
    return Stream(stream.first, calls)


def prove(graph: Graph, stream: Stream, criteria: Criteria, bundle: Bundle) -> list[Comparison]:
    """Holds the graph's outputs and state against each call's, or raises. Gives the worst comparison of each output."""
    found: list[Comparison] = []
    for number, (got, want) in enumerate(zip(replayed(graph, stream, bundle).calls, stream.calls, strict=True), 1):
        where = f"in call {number} of {len(stream.calls)}"
        for comparison in criteria.compare("onnx", got.outputs, want.outputs):
            note = f"{where}, {comparison.describe().removeprefix(f'{comparison.output}: ')}"
            found.append(comparison if comparison.passed else dataclasses.replace(comparison, note=note))
        if not all(comparison.passed for comparison in found):
            bundle.report.comparisons = worst(found)
            problem = f"over a sequence of calls, the values differ from {bundle.report.reference}'s."
            is_lowered = any(value.dtype in (np.float16, np.int8) for node in graph.walk() for value in node.inputs)
            require_match(worst(found), problem, LOWERED if is_lowered else UNORDERED)
    return worst([*bundle.report.comparisons, *found])
