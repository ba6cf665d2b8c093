"""`build` and `validate`: what is done with a finished bundle on the target machine."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
from pathlib import Path

from migrate.bundle import integrity as trust
from migrate.bundle.folder import Bundle, sha256
from migrate.bundle.result import Result
from migrate.bundle.staging import staged
from migrate.commands import finish
from migrate.errors import InputError
from migrate.events import Journal, Progress
from migrate.options import Options, check_numbers, parse_bytes
from migrate.runtime import proof as jobs
from migrate.runtime import selection as choosing
from migrate.system.processes import isolated


def build(
    bundle: str | os.PathLike[str],
    *,
    workspace: int | str | None = Options.workspace,
    runs: int = Options.runs,
    rtol: float | None = Options.rtol,
    atol: float | None = Options.atol,
    require_gpu: bool = Options.require_gpu,
    progress: Progress | None = None,
) -> Result:
    """Build a bundle's engine with the TensorRT that is installed here, then validate it if there is a GPU."""
    opened = _open(bundle, runs, rtol, atol)
    report = opened.report
    if not opened.onnx_path.is_file():
        raise InputError(f"{opened.path} has no model.onnx.", "Copy the bundle again, or convert the model again.")
    report.workspace = report.workspace if workspace is None else parse_bytes(workspace)
    journal = Journal(report, progress)
    trust.require_telling_samples(opened, journal)
    with staged(opened.path, report, update=True) as work:
        if work.model_hash() != report.onnx_sha256:
            _check_again(work, journal)
        finish.build_and_prove(work, journal, opened.path, runs=runs, require_gpu=require_gpu)
    return Result(opened.path, report)


def validate(
    bundle: str | os.PathLike[str],
    *,
    engine: str | os.PathLike[str] | None = None,
    runs: int = Options.runs,
    rtol: float | None = Options.rtol,
    atol: float | None = Options.atol,
    progress: Progress | None = None,
) -> Result:
    """Run the bundle's engine, or one built elsewhere, against the stored outputs. Another engine changes no file."""
    opened = _open(bundle, runs, rtol, atol)
    plan = opened.engine_path if engine is None else Path(engine)
    if not plan.is_file():
        raise InputError(f"there is no engine at {plan}.", f"Build one:  {finish.next_command(opened.path)}")
    journal = Journal(opened.report, progress)
    is_own = engine is None and trust.is_own_engine(opened)  # Else model.onnx's inner tensors say nothing about it.
    trust.require_telling_samples(opened, journal, with_probes=is_own)
    machine = isolated("starting", jobs.machine)
    if machine.gpu is None:
        raise finish.no_gpu(opened.path)
    if engine is not None or not os.access(opened.path.resolve().parent, os.W_OK):
        finish.prove(opened, journal, plan, machine, runs, with_probes=is_own)
    else:
        with staged(opened.path, opened.report, update=True) as work:
            finish.prove(work, journal, plan, machine, runs, with_probes=is_own)
            if not opened.report.probes:
                opened.report.engine["sha256"] = sha256([plan])
    return Result(opened.path, opened.report)


def _open(path: str | os.PathLike[str], runs: int, rtol: float | None, atol: float | None) -> Bundle:
    check_numbers(runs, rtol, atol)
    bundle = Bundle.open(path)
    report = bundle.report
    if report.failed:
        raise InputError(
            f"{path} is the record of a failed run.", "Mend the cause that its report gives, and convert again."
        )
    report.criteria = dataclasses.replace(report.criteria, tolerance=report.criteria.tolerance.overridden(rtol, atol))
    return bundle


def _check_again(bundle: Bundle, journal: Journal) -> None:
    """model.onnx is not the file that was proven, so the old proof says nothing about it."""
    report = bundle.report
    journal.warn("model.onnx has changed since it was converted.")
    report.comparisons = []
    if report.chosen is not None:
        report.precision = report.chosen["precision"]
        report.notes = [note for note in report.notes if not note.startswith(choosing.CHOSEN)]
        report.candidates = []  # Choosing among them would overwrite the change.
    if isolated("starting", jobs.machine).gpu is not None:
        return
    if importlib.util.find_spec("onnxruntime") is None:
        raise InputError("model.onnx has changed, and nothing here can check it.", "Install onnxruntime, or use a GPU.")
    with journal.stage("check"):
        report.comparisons = trust.compare_on_cpu(bundle)
        problem = f"model.onnx has changed, and its values differ from {report.reference}'s."
        finish.require_match(report.comparisons, problem, "Convert the model again.")
    report.onnx_sha256 = bundle.model_hash()
