"""Settle each input's range of shapes, from the flags, the model's declaration and the data."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from migrate.compare import Tensors
from migrate.errors import InputError
from migrate.options import ShapeRange
from migrate.report.journal import Journal
from migrate.sources.model import Input


def settle_shapes(inputs: Sequence[Input], data: Sequence[tuple[str, Tensors]], journal: Journal) -> None:
    for spec in inputs:
        if spec.given is not None:
            _check_declared(spec, spec.given, "the given shape is")
        elif data and (spec.declared is None or -1 in spec.declared):
            spec.given = _from_data(spec, data)
            _check_declared(spec, spec.given, "the data has shape")
            journal.note(
                f"Input {spec.name!r} takes its shape from the data: {spec.given}. "
                "--input gives another size or a range."
            )
        else:
            spec.given = _from_declaration(spec, journal)
        for where, sample in data:
            if not spec.range.holds(shape := sample[spec.name].shape):
                batch = (
                    "Add the batch axis."
                    if len(shape) + 1 == len(spec.range.min)
                    else "Reshape the data, or widen --input."
                )
                raise InputError(
                    f"{where} gives {spec.name!r} the shape {list(shape)}, and the engine is to take {spec.range}.",
                    batch,
                )


def _show(shape: Sequence[int]) -> str:
    return "[" + ", ".join("?" if size < 0 else str(size) for size in shape) + "]"


def example(spec: Input, batch: int = 1, size: int = 224) -> str:
    """The text of --input for a plausible size."""
    declared = [-1, -1, -1, 3] if spec.declared is None else spec.declared
    return "x".join(str(d if d >= 0 else size if axis else batch) for axis, d in enumerate(declared))


def _check_declared(spec: Input, given: ShapeRange, subject: str) -> None:
    declared = spec.declared
    if declared is None:
        return
    advice = f"For example:  --input {shlex.quote(f'{spec.name}={example(spec)}')}"
    if len(declared) != len(given.min):
        raise InputError(
            f"input {spec.name!r} has rank {len(declared)}, {_show(declared)}, and {subject} {given}.", advice
        )
    # A graph that was frozen with batch 1 often works for more. TensorFlow is asked about that later.
    if any(
        d >= 0 and (a, b) != (d, d)
        for d, a, b in list(zip(declared, given.min, given.max, strict=True))[len(declared) > 1 :]
    ):
        raise InputError(f"input {spec.name!r} is declared as {_show(declared)}, and {subject} {given}.", advice)


def _from_data(spec: Input, data: Sequence[tuple[str, Tensors]]) -> ShapeRange:
    shapes = [sample[spec.name].shape for _, sample in data]
    if len(set(map(len, shapes))) > 1:
        raise InputError(f"the samples give {spec.name!r} different ranks.", "Save them all with the same axes.")
    return ShapeRange.parse(
        spec.name, [tuple(map(min, zip(*shapes, strict=True))), tuple(map(max, zip(*shapes, strict=True)))]
    )


def _from_declaration(spec: Input, journal: Journal) -> ShapeRange:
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
        journal.note(f"Input {spec.name!r} has an open batch dimension: using 1. For more:  --input {wider}")
    return ShapeRange.parse(spec.name, [max(size, 1) for size in declared])
