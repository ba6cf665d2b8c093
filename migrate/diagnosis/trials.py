"""Run a piece of the graph, in ONNX Runtime or as an engine, and compare it with the reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from migrate.bundle.folder import ONNX, Sample
from migrate.bundle.report import Report, TensorSpec
from migrate.diagnosis import network
from migrate.runtime import cuda
from migrate.runtime.backends.common import build_engine
from migrate.runtime.proof import DIRT
from migrate.runtime.runner import Runner
from migrate.system.processes import isolated
from migrate.validation.compare import Comparison, Criteria, worst
from migrate.validation.cpu import CpuSession


@dataclass
class Piece:
    model: onnx.ModelProto
    inputs: list[TensorSpec]
    samples: Sequence[Sample]
    criteria: Criteria


Trial = Callable[[Piece], list[list[Comparison]]]
"""The comparisons for each sample. Raises ConversionError if the piece does not run."""


def in_onnx_runtime(scratch: Path) -> Trial:
    def trial(piece: Piece) -> list[list[Comparison]]:
        network.save(piece.model, scratch / ONNX)
        session = CpuSession(scratch / ONNX)
        return [piece.criteria.compare("onnx", session.run(s.inputs), s.outputs) for s in piece.samples]

    return trial


def as_engine(scratch: Path, report: Report, runs: int, plan: Path | None = None) -> Trial:
    """With `plan`, that engine runs in the place of one that is built from the piece."""

    def trial(piece: Piece) -> list[list[Comparison]]:
        network.save(piece.model, scratch / ONNX)
        arguments = (scratch / ONNX, plan, piece.inputs, piece.samples, piece.criteria, report, runs)
        return isolated("running a piece of the model", _build_and_run, *arguments)

    return trial


def _build_and_run(
    model: Path,
    plan: Path | None,
    inputs: list[TensorSpec],
    samples: Sequence[Sample],
    criteria: Criteria,
    report: Report,
    runs: int,
) -> list[list[Comparison]]:
    tf32 = report.engine.get("tf32", report.precision == "tf32")
    built = plan.read_bytes() if plan else build_engine(model, inputs, tf32=tf32, workspace=report.workspace)
    results = []
    with cuda.context(), closing(Runner(built)) as runner:
        for sample in samples:
            first = runner.run(sample.inputs, DIRT[0])
            found = criteria.compare("engine", first, sample.outputs)
            for index in range(1, runs):
                if not all(comparison.passed for comparison in found):
                    break
                got = runner.run(sample.inputs, DIRT[index % len(DIRT)])
                if not all(np.array_equal(got[name], first[name], equal_nan=True) for name in first):
                    found += criteria.compare("engine", got, sample.outputs)
            results.append(worst(found))
    return results
