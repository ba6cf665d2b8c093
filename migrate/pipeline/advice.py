"""Try a model's alternatives, so that only flags that convert are suggested."""

from __future__ import annotations

import itertools
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from migrate.errors import InputError, MigrateError
from migrate.events import Log
from migrate.frontends.alternatives import Alternative, AmbiguousError, HasAlternatives
from migrate.frontends.model import Model, UnconvertedError, engine_name
from migrate.frontends.read import read
from migrate.options import Options, ShapeRange
from migrate.pipeline.legalising import check_range
from migrate.samples.fitting import fit
from migrate.samples.sampler import Sampler
from migrate.samples.shapes import OpenSizeError, derive_shapes, example, guess_shapes, is_open, settle_shapes
from migrate.validation.arrays import Tensors
from rewrites.ir.errors import NodeError, UnsupportedError
from rewrites.ir.graph import Graph
from rewrites.ir.values import Value
from rewrites.legalise.steps import legalise

MOST_TRIALS = 8
MOST_ROUNDS = 3
"""A cut may bring further nodes to light that do not convert."""


def flags(model: Model) -> list[str]:
    """Return the words that give a model this signature and these inputs, pins and outputs."""
    pins = {name: value.tolist() for name, value in model.pins.items()}
    return [
        *(("--signature", model.origin["signature"]) if "signature" in model.origin else ()),
        *(word for spec in model.inputs for word in ("--input", f"{spec.name}={spec.range}")),
        *(word for name in pins for word in ("--set", f"{name}={json.dumps(pins[name], default=bytes.decode)}")),
        *(word for name in model.outputs for word in ("--output", name)),
    ]


def legal_outputs(model: Model, log: Log) -> Mapping[str, Value]:
    """Export and legalise a model, after a guess at the shapes that it lacks."""
    unsettled = [spec for spec in model.inputs if spec.given is None]
    if unsettled and not any(map(is_open, unsettled)):  # Most take a batch of 1, which saves the search.
        for spec in unsettled:
            spec.given = ShapeRange.parse(spec.name, example(spec))
        try:
            return legal_outputs(model, log)
        except (InputError, UnconvertedError) as error:
            if not getattr(error, "bad_shapes", True):
                raise
        for spec in unsettled:
            spec.given = None
    guess_shapes(model, log)
    exported = model.export()
    check_range(exported, model.inputs)
    return legalise(Graph(exported.builder, exported.outputs)).results


def _trial(model: Model, log: Log) -> Exception | None:
    """Return what stops the model from being exported, legalised or run by its reference."""
    try:
        legal_outputs(model, log)
        Sampler(model.inputs, model.reference(), [], []).first_samples()
    except (MigrateError, UnsupportedError) as failure:
        return failure
    return None


def working_choices(source: Any, options: Options, error: AmbiguousError) -> Iterator[Alternative]:
    """Yield the model with each choice that converts, with a cut if it needs one."""
    for choice in error.choices[:MOST_TRIALS]:
        log, change = Log(), f"convert {choice}"
        chosen = replace(
            options, outputs=choice.outputs or options.outputs, signature=choice.signature or options.signature
        )
        try:
            model = read(source, chosen, log)
        except MigrateError:
            continue
        failure = _trial(model, log)
        for found in [Alternative(model, ())] if failure is None else itertools.islice(working(model, failure), 1):
            yield replace(found, changes=(change, *found.changes), notes=(*log.notes, *found.notes))


def working(model: Model, error: Exception) -> Iterator[Alternative]:
    """Yield alternatives that are exported and legalised, and that the reference runs. Each changes other things."""
    trials, done = itertools.count(), set[tuple[str, ...]]()

    def tried(start: Alternative, error: Exception, rounds: int) -> Iterator[Alternative]:
        if getattr(error, "bad_shapes", False):  # Then the shapes are to blame, and no node.
            return
        blocked = [error.node] if isinstance(error, NodeError) else [n["node"] for n in getattr(error, "nodes", ())]
        if not (blocked and rounds and isinstance(start.model, HasAlternatives)):
            return
        for other in start.model.alternatives(blocked):
            if start.changes and (other.lost_layers or other.model.outputs.keys() != start.model.outputs.keys()):
                continue  # The nodes that stop a cut may be those that it has fed with nonsense.
            changes, log = tuple(dict.fromkeys((*start.changes, *other.changes))), Log()
            if changes in done or next(trials) >= MOST_TRIALS:
                continue
            failure = _trial(other.model, log)
            lost = start.lost_layers + other.lost_layers
            whole = Alternative(other.model, changes, lost, (*start.notes, *log.notes))
            for found in [whole] if failure is None else itertools.islice(tried(whole, failure, rounds - 1), 1):
                done.update((changes, found.changes))
                yield found

    return tried(Alternative(model, ()), error, MOST_ROUNDS)


def describe(found: Alternative) -> str:
    is_cut = any(change.startswith(("start", "stop")) for change in found.changes)
    lost = f", with {found.lost_layers} layer(s) that have weights" * bool(found.lost_layers)
    return f"To {' and '.join(found.changes)}{', and do that work yourself' * is_cut}{lost}"


def with_advice(model: Model, error: UnconvertedError) -> UnconvertedError:
    """Return the error with the flags of up to two different ways on."""
    return UnconvertedError(str(error), *_lines(working(model, error))).at(error.nodes)


@contextmanager
def offering_choices(source: Any, options: Options) -> Iterator[None]:
    """Where a file holds several models, add the flags of up to two choices to the error."""
    try:
        yield
    except AmbiguousError as error:
        raise InputError(str(error), *_lines(working_choices(source, options, error))) from None


def settle_or_advise(model: Model, data: Sequence[tuple[str, Tensors]], log: Log) -> None:
    """Settle the inputs' shapes. If the user must choose, the error has tried sizes, and any cut that they need."""
    opened = [spec for spec in model.inputs if spec.given is None and is_open(spec)]
    try:
        if not data:
            derive_shapes(model, log)
        settle_shapes(model.inputs, data, log)
    except OpenSizeError as error:
        for spec in opened:
            spec.given = None
        raise InputError(str(error), *_tried_sizes(model, error), error.others) from None


def refit_batch(model: Model, options: Options, log: Log) -> bool:
    """Give the inputs whose batch was taken as 1 the one that the graph has built in. Return whether it has one."""
    chosen = {engine_name(name) for name, given in options.input_ranges().items() if given}
    specs = [spec for spec in model.inputs if spec.name not in chosen and (spec.declared or [0])[0] < 0]
    before = [spec.range for spec in specs]
    for spec in specs:
        spec.given = None
    fits = fit(model)
    for spec, given in zip(specs, before, strict=True):
        spec.given = ShapeRange.parse(spec.name, fits[spec.name].shapes[0]) if spec.name in fits else given
        if spec.given != given and fits[spec.name].free:
            log.note(f"A batch of 1 does not fit the graph, so {spec.name!r} is {spec.given}, which is a guess.")
        elif spec.given != given:
            log.note(f"The graph works with one batch size only, so {spec.name!r} is {spec.given} after all.")
    return before != [spec.given for spec in specs]


def _tried_sizes(model: Model, error: OpenSizeError) -> list[str]:
    unsettled = [spec for spec in model.inputs if spec.given is None]
    failure = _trial(model, Log())
    named = [spec for spec in unsettled if spec.given and (is_open(spec) or spec.given.opt[:1] > (1,))]
    sizes = shlex.join(word for spec in named for word in ("--input", f"{spec.name}={spec.range}"))
    if failure is not None:
        return [f"With the guess  {sizes}  it stops too: {failure}", *_lines(working(model, failure))]
    lines = [f"Give one size:  {sizes}"]
    for text in error.ranges if len(named) == 1 else ():
        named[0].given = ShapeRange.parse(error.name, text)
        if _trial(model, Log()) is None:
            return [*lines, f"or a range:     --input {shlex.quote(f'{error.name}={text}')}"]
    return lines


def _lines(ways: Iterator[Alternative]) -> list[str]:
    lines = []
    for found in itertools.islice(ways, 2):
        lines += [f"{describe(found)}:  {shlex.join(flags(found.model))}", *found.notes]
    closing = "These flags were tried. They take the place of your own --input, --set and --output." * bool(lines)
    return [*lines, closing]
