"""Settle each input's range of shapes, from the flags, the model's declaration and the data."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from migrate.errors import InputError
from migrate.events import Log
from migrate.frontends.model import Input
from migrate.options import ShapeRange
from migrate.validation.arrays import Tensors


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
    declared = [-1, -1, -1, 3] if spec.declared is None else spec.declared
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
        return ShapeRange.parse(spec.name, [1] * len(declared or ()))
    if declared is None or -1 in declared[1:]:
        one, several = (
            shlex.quote(f"{spec.name}={text}") for text in (example(spec), f"{example(spec)}..{example(spec, 8, 640)}")
        )
        raise InputError(
            f"input {spec.name!r} has " + ("no declared shape." if declared is None else f"shape {_show(declared)}."),
            "TensorRT needs a size or a range for every open dimension.",
            f"Give one size:  --input {one}",
            f"or a range:     --input {several}",
        )
    if -1 in declared:
        wider = shlex.quote(f"{spec.name}={example(spec)}..{example(spec, 8)}")
        log.note(f"Input {spec.name!r} has an open batch dimension: using 1. For more:  --input {wider}")
    return ShapeRange.parse(spec.name, [max(size, 1) for size in declared])
