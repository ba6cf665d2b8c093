"""`inspect`: what a conversion would choose and what would stop it, without running the model."""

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
from migrate.errors import ConversionError
from migrate.events import Log, Progress
from migrate.frontends.detect import detect
from migrate.options import Options, ShapeLike, ShapeRange
from migrate.samples.shapes import example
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
    from migrate.frontends.read import read
    from migrate.pipeline.legalising import check_range
    from rewrites.ir.errors import UnsupportedError
    from rewrites.ir.graph import Graph
    from rewrites.legalise.steps import legalise

    log = Log(lambda kind, text: progress(kind, text) if progress and kind == "stage" else None)
    with log.stage("read"):
        opened = read(model, options, log)
    pinned = {name: value.tolist() for name, value in opened.pins.items() if value.dtype.kind != "O"}
    found = Inspection(opened.origin["format"], [], [], pinned, opened.op_counts())
    for spec in opened.inputs:
        if spec.given is None:
            spec.given = ShapeRange.parse(spec.name, example(spec))
            if spec.declared is None or -1 in spec.declared[1:]:
                log.note(f"The model leaves the size of {spec.name!r} open. {spec.given} is a guess: put in your own.")
        dtype = "string" if spec.dtype.kind == "O" else spec.dtype.name
        shape = spec.range.open_shape if spec.declared is None else spec.declared
        found.inputs.append(TensorSpec(spec.name, dtype, shape, opt_shape=list(spec.range.opt), source=spec.tensor))
    found.outputs = [TensorSpec(name, "", [], source=tensor) for name, tensor in opened.outputs.items()]
    try:
        with log.stage("export"):
            exported = opened.export()
            check_range(exported, opened.inputs)
            results = legalise(Graph(exported.builder, exported.outputs)).results
    except (ConversionError, UnsupportedError) as error:
        found.problem, found.unconverted = str(error), getattr(error, "nodes", [])
    else:
        for index, listed in enumerate(found.outputs):
            value = results[listed.name]
            shape = [size if isinstance(size, int) else -1 for size in value.shape]
            found.outputs[index] = listed._replace(dtype=value.dtype.name, shape=shape)

    words = ["trt-migrate", "convert", str(model) if is_path else "MODEL"]
    words += ["--signature", signature] if signature else []
    words += ["--allow-code"] * allow_code
    words += [word for spec in opened.inputs for word in ("--input", f"{spec.name}={spec.range}")]
    words += [word for name, value in pinned.items() for word in ("--set", f"{name}={json.dumps(value)}")]
    found.command = shlex.join([*words, *(word for name in opened.outputs for word in ("--output", name))])
    found.notes = log.notes + log.warnings
    return found
