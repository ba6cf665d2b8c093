"""--precision auto on the target: build, prove and time each candidate, and keep the fastest that passes."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from migrate.bundle import Bundle
from migrate.compare import fault
from migrate.errors import ConversionError
from migrate.report.journal import Journal
from migrate.target import jobs
from migrate.target.child import isolated

MARGIN = 1.02
"""A later candidate must be this much faster, so that the noise of a timing does not decide."""


def choose(bundle: Bundle, journal: Journal, runs: int) -> bool:
    """Make the best candidate model.onnx and model.engine. False if none passes, and the first is model.onnx then."""
    report, trial = bundle.report, bundle.path / "trial.engine"
    best: dict[str, Any] | None = None
    with journal.stage("choose"):
        for candidate in report.candidates:
            candidate.update(chosen=False, latency_ms=None, passed=False, problem=None, steady=None)
            try:
                _try(bundle, candidate, trial, runs)
            except ConversionError as error:
                candidate["problem"] = str(error).splitlines()[0]
            if candidate["passed"] and (best is None or _beats(candidate, best)):
                best = candidate
                trial.replace(bundle.engine_path)
            trial.unlink(missing_ok=True)
    chosen = best or report.candidates[0]
    chosen["chosen"] = True
    bundle.onnx_path.unlink()
    shutil.copyfile(bundle.file(chosen["file"]), bundle.onnx_path)
    report.onnx_sha256 = bundle.model_hash()
    if best is not None:
        figures = [
            f"{c['name']} {c['latency_ms']['median']:.3g} ms" if c["passed"] else f"{c['name']} failed"
            for c in report.candidates
        ]
        journal.note(f"{CHOSEN} {best['name']}. Measured: {', '.join(figures)}.")
    return best is not None


CHOSEN = "--precision auto chose"


def _try(bundle: Bundle, candidate: dict[str, Any], engine: Path, runs: int) -> None:
    model, criteria, tf32 = bundle.file(candidate["file"]), bundle.report.criteria, candidate["precision"] == "tf32"
    isolated("building the engine", jobs.build, bundle, model, engine, tf32)
    proof = isolated("running the engine", jobs.prove, bundle, engine, criteria, runs)
    if bundle.report.probes:
        proof.comparisons += isolated("checking inner tensors", jobs.prove_probes, bundle, model, criteria, tf32)
    problem = fault(proof.comparisons)
    if problem is None and proof.odd_runs and candidate is not bundle.report.candidates[0]:
        problem = f"{proof.odd_runs} runs differed from the first run on the same input"
    candidate.update(latency_ms=proof.latency_ms, passed=problem is None, problem=problem, steady=not proof.odd_runs)


def _beats(candidate: dict[str, Any], best: dict[str, Any]) -> bool:
    return not best["steady"] or bool(candidate["latency_ms"]["median"] * MARGIN < best["latency_ms"]["median"])
