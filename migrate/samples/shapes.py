"""Settle each input's range of shapes, from the flags, the model's declaration and the data."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence

from migrate.errors import InputError
from migrate.events import Log
from migrate.frontends.model import Input, Model
from migrate.options import ShapeRange
from migrate.samples.fitting import Fit, fit
from migrate.validation.arrays import Tensors


class OpenSizeError(InputError):
    """An input needs a size from the user."""

    name, others = "", ""
    """The input, and a sentence on the further shapes that fit."""
    ranges: Sequence[str] = ()
    """Ranges that may work for it, the widest first."""


def settle_shapes(inputs: Sequence[Input], data: Sequence[tuple[str, Tensors]], log: Log) -> None:
    for spec in inputs:
        if spec.given is not None:
            _check_declared(spec, spec.given)
        elif data and (spec.declared is None or -1 in spec.declared):
            spec.given = _from_data(spec, data)
            log.note(
                f"Input {spec.name!r} takes its shape from the data: {spec.given}. "
                "--input gives another size or a range."
            )
        else:
            spec.given = _from_declaration(spec, log)
        for where, sample in data:
            if not spec.range.holds(sample[spec.name].shape):
                raise _misfit(where, spec, sample, spec.range.open_shape, f"the engine is to take {spec.range}")
    for where, sample in data:
        shapes = [sample[spec.name].shape for spec in inputs]
        if not any(all(map(ShapeRange.holds, ranges, shapes)) for ranges in profiles(inputs)):
            raise InputError(
                f"the shapes in {where} lie in different profiles.", "Give ranges that hold them together."
            )


def derive_shapes(model: Model, log: Log) -> None:
    """Give the inputs the open sizes that the weights decide. Refuse where those leave a choice."""
    opened = [spec for spec in model.inputs if spec.given is None and is_open(spec)]
    fits = fit(model) if opened else {}
    of_opened = {spec.name: fits[spec.name] for spec in opened if spec.name in fits}
    for spec in (spec for spec in opened if spec.name in fits and fits[spec.name].is_guess):
        raise _needs_size(spec, fits[spec.name])
    _take(model, of_opened | {name: found for name, found in fits.items() if found.shapes[0][:1] > (1,)}, log)


def guess_shapes(model: Model, log: Log) -> None:
    """Give every input a shape: the likeliest that fits the weights, or else a usual one."""
    _take(model, fit(model), log)
    for spec in (spec for spec in model.inputs if spec.given is None):
        spec.given = ShapeRange.parse(spec.name, example(spec))
        if is_open(spec):
            log.note(_guess(spec))


def is_open(spec: Input) -> bool:
    """Tell whether the model leaves more of an input's shape open than its batch."""
    return spec.dtype.kind != "O" and (spec.declared is None or -1 in spec.declared[1:])


def _take(model: Model, fits: Mapping[str, Fit], log: Log) -> None:
    is_guess = any(found.is_guess for found in fits.values())  # The others may follow from it.
    for spec in (spec for spec in model.inputs if spec.name in fits):
        found = fits[spec.name]
        spec.given = ShapeRange.parse(spec.name, found.shapes[0])
        if is_open(spec) or _text(found.shapes[0]) != (example(spec) or "[]"):
            decided = f"Input {spec.name!r} takes its shape from the weights: {spec.given}."
            log.note(f"{_guess(spec) if is_guess else decided} {_others(found)}".strip())


def _guess(spec: Input) -> str:
    return f"The model leaves the size of {spec.name!r} open. {spec.given} is a guess: put in your own."


def _others(found: Fit) -> str:
    return f"These fit too: {', '.join(map(_text, found.shapes[1:]))}." if found.shapes[1:] else ""


def _text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "[]"


def _needs_size(spec: Input, found: Fit | None) -> OpenSizeError:
    declared = spec.declared
    error = OpenSizeError(
        f"input {spec.name!r} has " + ("no declared shape." if declared is None else f"shape {_show(declared)}."),
        "TensorRT needs a size or a range for every open dimension.",
    )
    error.name = spec.name
    if found is None:
        error.ranges = [f"{example(spec)}..{example(spec, batch, 640)}" for batch in (8, 1)]
        return error
    shape, error.others = found.shapes[0], _others(found)
    larger = [640 if axis in found.free and size > 3 else size for axis, size in enumerate(shape)]
    batches = [max(8, shape[0]), shape[0]] if (declared or [-1])[0] < 0 else shape[:1]
    error.ranges = [f"{_text(shape)}..{_text([batch, *larger[1:]])}" for batch in batches if found.free]
    return error


def profiles(inputs: Sequence[Input]) -> list[list[ShapeRange]]:
    """Return each input's range in each of the engine's optimisation profiles."""
    count = max((len(spec.range.profiles) for spec in inputs), default=0) or 1
    return [[spec.range.profile(index) for spec in inputs] for index in range(count)]


def _fits(shape: Sequence[int], declared: Sequence[int]) -> bool:
    return len(shape) == len(declared) and all(d in (-1, size) for d, size in zip(declared, shape, strict=True))


def _is_channels_first(shape: Sequence[int], declared: Sequence[int]) -> bool:
    """Return whether the shape fits with its channels last. It may lack the batch axis, as UFF's did."""
    rest = list(shape[len(shape) == len(declared) :])
    return len(declared) > 3 and not _fits(rest, declared[1:]) and _fits(rest[1:] + rest[:1], declared[1:])


def _misfit(where: str, spec: Input, sample: Tensors, wanted: Sequence[int], expected: str) -> InputError:
    shape = sample[spec.name].shape
    if _is_channels_first(shape, wanted):
        advice = "Move the channels to the last axis: --data is in the model's own layout, whatever --io-layout says."
    elif len(shape) + 1 == len(wanted):
        advice = "Add the batch axis, as in array[None]."
    elif len(shape) > len(wanted) > 0 or (shape and _fits(shape[1:], wanted[1:]) and shape[0] > wanted[0] > 0):
        advice = "A file holds one sample. Save one file for each, and name their folder."
    else:
        advice = "Reshape the data, or give its shape with --input."
    return InputError(f"{where} gives {spec.name!r} the shape {list(shape)}, and {expected}.", advice)


def _show(shape: Sequence[int]) -> str:
    return "[" + ", ".join("?" if size < 0 else str(size) for size in shape) + "]"


def example(spec: Input, batch: int = 1, size: int = 224) -> str:
    """Return the text of --input for a plausible size."""
    declared = spec.declared
    if spec.dtype.kind == "O":
        return _text([max(d, 1) for d in declared or ()])
    declared = [-1] * 4 if declared is None else declared
    declared = [*declared[:3], 3] if declared[1:] == [-1] * 3 else declared
    return "x".join(str(d if d >= 0 else size if axis else batch) for axis, d in enumerate(declared))


def _check_declared(spec: Input, given: ShapeRange) -> None:
    declared = spec.declared
    if declared is None:
        return
    advice = [f"For example:  --input {shlex.quote(f'{spec.name}={example(spec)}')}"]
    if _is_channels_first(given.min, declared):
        advice.append("Give the model's own order. --io-layout nchw then makes the engine take channels first.")
    if len(declared) != len(given.min):
        problem = f"input {spec.name!r} has rank {len(declared)}, {_show(declared)}, and the given shape is {given}."
        raise InputError(problem, "The shape includes the batch axis." * (len(declared) > len(given.min)), *advice)
    # A graph that was frozen with batch 1 often works for more. TensorFlow is asked about that later.
    loose = [-1, *declared[1:]] if len(declared) > 1 else declared
    if not (_fits(given.min, loose) and _fits(given.max, loose)):
        raise InputError(
            f"input {spec.name!r} is declared as {_show(declared)}, and the given shape is {given}.", *advice
        )


def _from_data(spec: Input, data: Sequence[tuple[str, Tensors]]) -> ShapeRange:
    shapes = [sample[spec.name].shape for _, sample in data]
    declared = [-1] * len(shapes[0]) if spec.declared is None else spec.declared
    for where, sample in data:
        if not _fits(sample[spec.name].shape, declared):
            source = f"{data[0][0]} gives it" if spec.declared is None else "the model declares"
            raise _misfit(where, spec, sample, declared, f"{source} {_show(declared)}")
    ends = [tuple(map(pick, zip(*shapes, strict=True))) for pick in (min, max)]
    return ShapeRange.parse(spec.name, ends)


def _from_declaration(spec: Input, log: Log) -> ShapeRange:
    declared = spec.declared
    if spec.dtype.kind == "O":  # The export refuses it, and says where to cut.
        return ShapeRange.parse(spec.name, example(spec))
    if declared is None or -1 in declared[1:]:
        raise _needs_size(spec, None)
    if -1 in declared:
        wider = shlex.quote(f"{spec.name}={example(spec)}..{example(spec, 8)}")
        log.note(f"Input {spec.name!r} has an open batch dimension: using 1. For more:  --input {wider}")
    return ShapeRange.parse(spec.name, [max(size, 1) for size in declared])
