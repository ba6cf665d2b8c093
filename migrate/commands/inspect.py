"""`inspect`: what a conversion would choose and what would stop it, and a command that gets around it."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from migrate.bundle.plain import to_plain
from migrate.bundle.report import TensorSpec
from migrate.errors import InputError, MigrateError
from migrate.events import Log, Progress
from migrate.frontends.detect import detect
from migrate.options import Options, ShapeLike
from migrate.versions import require_converter


@dataclass
class Inspection:
    format: str
    inputs: list[TensorSpec]
    """As declared, with -1 for an open dimension. `opt_shape` is the size that `command` uses."""
    outputs: list[TensorSpec]
    pins: dict[str, Any]
    ops: dict[str, int]
    command: str = ""
    notes: list[str] = field(default_factory=list)
    problem: str | None = None
    """What `convert` would refuse the model with."""
    unconverted: list[dict[str, str]] = field(default_factory=list)
    remedy: str | None = None
    """How `command` gets around the problem, if it does. The inputs, outputs and pins are then the command's."""

    def to_json(self) -> str:
        return json.dumps(to_plain(vars(self)), indent=1)


def inspect(
    model: Any,
    *,
    inputs: Mapping[str, ShapeLike] | Sequence[str] | None = Options.inputs,
    outputs: Sequence[str] | None = Options.outputs,
    pins: Mapping[str, Any] | None = Options.pins,
    signature: str | None = Options.signature,
    allow_code: bool = Options.allow_code,
    progress: Progress | None = None,
) -> Inspection:
    """The likely inputs and outputs, the training switches, what will not convert, and the command to run."""
    options = Options(inputs=inputs, outputs=outputs, pins=pins, signature=signature, allow_code=allow_code)
    is_path = isinstance(model, str | os.PathLike)
    if is_path:
        detect(Path(model))
    require_converter()
    from migrate.frontends.alternatives import AmbiguousError
    from migrate.frontends.read import read
    from migrate.pipeline import advice
    from rewrites.ir.errors import UnsupportedError

    log = Log(lambda kind, text: progress(kind, text) if progress and kind == "stage" else None)
    problem = remedy = None
    with log.stage("read"):
        try:
            opened = read(model, options, log)
        except AmbiguousError as error:
            if (choice := next(advice.working_choices(model, options, error), None)) is None:
                raise
            opened, problem, remedy = choice.model, str(error), advice.describe(choice)
            for text in choice.notes:
                log.note(text)
    found = Inspection(opened.origin["format"], [], [], {}, opened.op_counts(), problem=problem, remedy=remedy)
    with log.stage("export"):
        try:
            results = advice.legal_outputs(opened, log)
        except (MigrateError, UnsupportedError) as error:
            if isinstance(error, InputError) and all(spec.name in options.input_ranges() for spec in opened.inputs):
                raise
            found.problem, found.unconverted, results = str(error), getattr(error, "nodes", []), {}
            if (other := next(advice.working(opened, error), None)) is not None:
                opened, found.remedy = other.model, advice.describe(other)
                results = advice.legal_outputs(opened, log)
                for text in other.notes:
                    log.note(text)

    for spec in opened.inputs:
        dtype = "string" if spec.dtype.kind == "O" else spec.dtype.name
        shape = spec.range.open_shape if spec.declared is None else spec.declared
        found.inputs.append(TensorSpec(spec.name, dtype, shape, opt_shape=list(spec.range.opt), source=spec.tensor))
    for name, tensor in opened.outputs.items():
        value = results.get(name)
        shape = [] if value is None else [size if isinstance(size, int) else -1 for size in value.shape]
        found.outputs.append(TensorSpec(name, "" if value is None else value.dtype.name, shape, source=tensor))
    found.pins = {name: value.tolist() for name, value in opened.pins.items() if value.dtype.kind != "O"}

    words = ["trt-migrate", "convert", str(model) if is_path else "MODEL"]
    words += ["--allow-code"] * allow_code
    found.command = shlex.join([*words, *advice.flags(opened)])
    found.notes = log.notes + log.warnings
    return found
