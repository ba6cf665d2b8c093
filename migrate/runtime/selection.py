"""On the target: build, prove and time each form of the model, and keep the fastest that passes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from migrate.bundle.folder import ONNX, Bundle
from migrate.errors import ConversionError
from migrate.events import Journal
from migrate.runtime import proof as jobs
from migrate.system.processes import isolated
from migrate.validation.compare import fault

CHOSEN = "The engine is built from the form"
MARGIN = 1.02
"""A later candidate must be this much faster, so that the noise of a timing does not decide."""


def choose(bundle: Bundle, journal: Journal, runs: int) -> bool:
    """Make the best candidate model.onnx and model.engine. False if none passes, and the first is model.onnx then."""
    report, trial = bundle.report, bundle.path / "trial.engine"
    best: dict[str, Any] | None = None
    with journal.stage("choose"):
        for candidate in report.candidates:
            candidate.update(latency_ms=None, passed=None, problem=None, steady=None)
        for candidate in report.candidates:
            peers = (other for other in report.candidates if other["precision"] == candidate["precision"])
            if candidate.get("reserve") and any(other["passed"] for other in peers):
                continue
            try:
                _try(bundle, candidate, trial, runs)
            except ConversionError as error:
                candidate.update(passed=False, problem=str(error).splitlines()[0])
            if candidate["passed"] and (best is None or _beats(candidate, best)):
                best = candidate
                trial.replace(bundle.engine_path)
            trial.unlink(missing_ok=True)
    _promote(bundle, best or report.candidates[0])
    if best is not None:
        figures = [
            f"{c['name']} {c['latency_ms']['median']:.3g} ms" if c["passed"] else f"{c['name']} failed"
            for c in report.candidates
            if c["passed"] is not None
        ]
        journal.note(f"{CHOSEN} {best['name']}. Measured: {', '.join(figures)}.")
    return best is not None


def _promote(bundle: Bundle, chosen: dict[str, Any]) -> None:
    """The chosen form's file is model.onnx."""
    report = bundle.report
    if (old := report.chosen) is not None and old is not chosen:
        old.update(chosen=False, file=f"candidate-{old['name']}.onnx")
        bundle.onnx_path.replace(bundle.file(old["file"]))
    bundle.file(chosen["file"]).replace(bundle.onnx_path)
    chosen.update(chosen=True, file=ONNX)
    report.ops["final"], report.onnx_sha256 = chosen.get("ops", {}), bundle.model_hash()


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
