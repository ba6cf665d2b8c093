"""The last stages, shared by `convert`, `build` and `validate`: build the engine, run it, and give the verdict."""

from __future__ import annotations

import shlex
from pathlib import Path

from migrate.bundle.folder import Bundle, sha256
from migrate.errors import ConversionError, MismatchError
from migrate.events import Journal
from migrate.runtime import proof as jobs
from migrate.runtime import selection as choosing
from migrate.system.processes import isolated
from migrate.validation.compare import Comparison

OTHER_FORMS = "If model.onnx matches, the fault is TensorRT's: try another version of it, or another input size."


def build_and_prove(bundle: Bundle, journal: Journal, shown_as: Path, *, runs: int, require_gpu: bool) -> None:
    report = bundle.report
    machine = _choose(bundle, journal, runs) if report.candidates else None
    precision = report.precision if report.chosen is None else report.chosen["precision"]
    tf32 = precision == "tf32"
    if machine is None:
        with journal.stage("build"):
            machine = isolated("building the engine", jobs.build, bundle, bundle.onnx_path, bundle.engine_path, tf32)
    report.engine = {
        "library": machine.library,
        "precision": precision,
        "tf32": tf32,
        "sha256": sha256([bundle.engine_path]),
    }
    report.comparisons = [c for c in report.comparisons if c.subject != "engine"]
    if machine.library.startswith("tensorrt-rtx") and not tf32:
        journal.note(
            "Your own code must set NVIDIA_TF32_OVERRIDE=0 to load this engine. migrate.Engine does it for you."
        )
    if tf32:
        journal.warn(
            "TF32 engines have given different results for the same input. fp16 is usually faster, and steady."
        )
    if machine.gpu is not None:
        prove(bundle, journal, bundle.engine_path, machine, runs, with_probes=True)
    elif require_gpu:
        raise no_gpu(shown_as)
    else:
        report.status = "built"
        report.verdict = f"ONNX matches {report.reference}; engine built, not run"


def _choose(bundle: Bundle, journal: Journal, runs: int) -> jobs.Machine | None:
    """The machine, if the fastest candidate is now the bundle's engine."""
    report, machine = bundle.report, isolated("starting", jobs.machine)
    report.notes = [note for note in report.notes if not note.startswith(choosing.CHOSEN)]
    number = sum(not candidate.get("reserve") for candidate in report.candidates)
    if machine.gpu is None and number > 1 and report.chosen is not None:
        journal.note(
            f"{choosing.CHOSEN} {report.chosen['name']}, since nothing can be timed without a GPU. On the target, "
            f"`trt-migrate build` measures the {number} forms, and keeps the fastest that passes."
        )
    return machine if machine.gpu is not None and choosing.choose(bundle, journal, runs) else None


def prove(
    bundle: Bundle, journal: Journal, engine: Path, machine: jobs.Machine, runs: int, *, with_probes: bool
) -> None:
    report = bundle.report
    with journal.stage("run"):
        proof = isolated("running the engine", jobs.prove, bundle, engine, report.criteria, runs)
        if report.probes and with_probes:
            arguments = (bundle, bundle.onnx_path, report.criteria, report.engine.get("tf32", False))
            proof.comparisons += isolated("checking inner tensors", jobs.prove_probes, *arguments)
        elif report.probes:
            journal.warn(f"This engine does not expose {', '.join(report.probes)}, so only its outputs were compared.")
        report.comparisons = [c for c in report.comparisons if c.subject != "engine"] + proof.comparisons
        report.engine.update(gpu=machine.gpu, runs=runs, odd_runs=proof.odd_runs, latency_ms=proof.latency_ms)
        bundle.engine_results = proof.results
        unsteady = (
            f"{proof.odd_runs} of {runs * len(report.samples)} runs differed from the first run on the same input."
        )
        require_match(
            proof.comparisons,
            f"the engine's values differ from {report.reference}'s on the {machine.gpu}.",
            unsteady if proof.odd_runs else "",
            "Do not use this engine. `trt-migrate diagnose` finds the node.",
            "Convert with --precision fp32." if report.precision != "fp32" else OTHER_FORMS,
        )
    if proof.odd_runs:
        journal.warn(f"{unsteady} All of them were within the tolerance.")
    report.status = "validated"
    report.verdict = (
        f"Engine matches {report.reference} on the {machine.gpu} ({len(report.samples)} samples, {runs} runs each)"
    )


def require_match(comparisons: list[Comparison], problem: str, *advice: str) -> None:
    if failed := [comparison.describe() for comparison in comparisons if not comparison.passed]:
        raise MismatchError(problem, *failed[:10], *advice)


def no_gpu(bundle: Path, doing: str = "validated") -> ConversionError:
    return ConversionError(
        f"there is no GPU here, so the engine cannot be {doing}.",
        f"On the target, run:  {next_command(bundle)}",
        "If this machine has a GPU, `trt-migrate doctor` says what is missing.",
    )


def next_command(bundle: Path) -> str:
    return f"trt-migrate build {shlex.quote(str(bundle))}"
