"""Run a piece of the graph, in ONNX Runtime or as an engine, and compare it with the reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from migrate.bundle.folder import ONNX
from migrate.bundle.report import Report, TensorSpec
from migrate.diagnosis import network
from migrate.runtime.backends.installed import backend
from migrate.runtime.backends.interface import BuildRequest
from migrate.runtime.proof import Settings, compare_runs
from migrate.runtime.runner import loaded
from migrate.system.processes import isolated
from migrate.validation.arrays import Comparison
from migrate.validation.compare import Criteria, Sample
from migrate.validation.cpu import CpuSession


@dataclass
class Piece:
    model: onnx.ModelProto
    inputs: Sequence[TensorSpec]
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
    """Return a trial that builds an engine from each piece, or runs `plan` if that is given."""

    def trial(piece: Piece) -> list[list[Comparison]]:
        network.save(piece.model, scratch / ONNX)
        precision = (report.engine or report).precision
        request = BuildRequest(scratch / ONNX, piece.inputs, precision == "tf32", report.workspace)
        settings = Settings(piece.criteria, runs)
        return isolated("running a piece of the model", _run, request, plan, piece.samples, settings)

    return trial


def _run(
    request: BuildRequest, plan: Path | None, samples: Sequence[Sample], settings: Settings
) -> list[list[Comparison]]:
    with loaded(backend(), plan.read_bytes() if plan else backend().build(request)) as runner:
        return [compare_runs(runner, sample.inputs, sample.outputs, settings)[0] for sample in samples]
