"""`build` and `validate`: what is done with a finished bundle on the target machine."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from migrate.bundle import integrity
from migrate.bundle.folder import Bundle, next_command, sha256
from migrate.bundle.report import EngineRecord
from migrate.bundle.result import Result
from migrate.bundle.staging import Outcome, publish
from migrate.commands.finish import Run, add_engine, no_gpu
from migrate.errors import InputError
from migrate.events import Log, Progress
from migrate.options import Options, parse_bytes
from migrate.runtime import selection, witness
from migrate.runtime.backends.installed import machine
from migrate.runtime.plugins import check_plugins
from migrate.runtime.proof import Settings


def build(
    bundle: str | os.PathLike[str],
    *,
    workspace: int | str | None = Options.workspace,
    runs: int = Options.runs,
    rtol: float | None = Options.rtol,
    atol: float | None = Options.atol,
    require_gpu: bool = Options.require_gpu,
    plugins: Sequence[str | os.PathLike[str]] = Options.plugins,
    quick: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Build a bundle's engine with the TensorRT that is installed here, then validate it if there is a GPU.

    `quick` keeps the first variant that passes, and from TensorRT 8.6 on searches little for fast kernels.
    """
    opened, log = Bundle.open(bundle).usable(), Log(progress)
    size = opened.report.workspace if workspace is None else parse_bytes(workspace)
    settings = Settings.checked(opened.report.criteria, runs, rtol, atol, size, plugins)._replace(quick=quick)
    if opened.report.samples or require_gpu or not opened.report.plugins:
        integrity.require_discriminating(opened, settings.criteria, log)

    def fill(folder: Path) -> Outcome:
        work = integrity.without_stale_proof(Bundle(folder, opened.report._replace(workspace=size)), log)
        return add_engine(Run(work.report), folder, opened.path, settings, log, require_gpu=require_gpu).outcome(log)

    return Result(opened.path, publish(opened.path, fill, update=True))


def validate(
    bundle: str | os.PathLike[str],
    *,
    engine: str | os.PathLike[str] | None = None,
    against: str | os.PathLike[str] | None = None,
    runs: int = Options.runs,
    rtol: float | None = Options.rtol,
    atol: float | None = Options.atol,
    plugins: Sequence[str | os.PathLike[str]] = Options.plugins,
    progress: Progress | None = None,
) -> Result:
    """Run the bundle's engine, or one built elsewhere, against the stored outputs.

    `against` is a .uff file, whose old engine is then built and compared too. With it or `engine`, no file changes.
    """
    opened, log = Bundle.open(bundle).usable(), Log(progress)
    report, plan = opened.report, opened.engine_path if engine is None else Path(engine)
    settings = Settings.checked(report.criteria, runs, rtol, atol, report.workspace, plugins)._replace(timings=())
    if against is not None:
        witness.require_uff(Path(against))
    if not plan.is_file():
        raise InputError(f"there is no engine at {plan}.", f"Build one:  {next_command(opened.path)}")
    is_own = engine is None and integrity.is_own_engine(opened)  # Else model.onnx's inner tensors say nothing of it.
    integrity.require_discriminating(opened, settings.criteria, log, with_probes=is_own)
    if (here := machine()).gpu is None:
        raise no_gpu(opened.path)
    check_plugins(report, settings.plugins)
    record = report.engine or EngineRecord(here.library, report.precision)
    record = record._replace(warnings=(), sha256=(record.sha256 or "") if report.probes else sha256([plan]))
    built = selection.EngineResult(record, selection.default_variant(report), variants=report.candidates)

    def fill(_: Path) -> Outcome:
        with log.stage("run"):
            result = selection.examine(opened, built, plan, here, settings, with_probes=is_own)
        return Run.of(report, result, log).outcome(log)

    if engine is None and against is None and os.access(opened.path.resolve().parent, os.W_OK):
        return Result(opened.path, publish(opened.path, fill, update=True))
    if (outcome := fill(opened.path)).error is not None:
        raise outcome.error
    if against is None:
        return Result(opened.path, outcome.report)
    with log.stage("against"):
        old = witness.examine(Bundle(opened.path, outcome.report), Path(against), settings)
    return Result(opened.path, outcome.report, old)
