"""The last steps of `convert`, `build` and `validate`: the engine, the verdict and the page."""

from __future__ import annotations

import importlib.util
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from migrate.bundle.folder import ONNX, REPORT, Bundle, next_command
from migrate.bundle.report import Report
from migrate.bundle.staging import Outcome
from migrate.bundle.verdict import judged
from migrate.deployment.board import SCRIPT, write_trtexec_script
from migrate.errors import ConversionError, InputError, MigrateError, first_line
from migrate.events import Log
from migrate.report import html, pictures
from migrate.runtime import selection
from migrate.runtime.backends.installed import Machine, machine
from migrate.runtime.plugins import check_plugins
from migrate.runtime.proof import Settings
from migrate.validation.arrays import Tensors
from migrate.validation.compare import Criteria, mismatch
from migrate.validation.cpu import CpuSession


@dataclass(frozen=True)
class Run:
    """How far a command has come."""

    report: Report
    error: MigrateError | None = None
    shown: tuple[str, Tensors] | None = None
    """Whose outputs for the first sample the page draws, and those outputs."""

    @classmethod
    def of(cls, report: Report, result: selection.EngineResult, log: Log) -> Run:
        selection.announce(result, log)
        return cls(
            selection.with_engine(report, result), result.error, result.proof and ("Engine", result.proof.outputs)
        )

    def outcome(self, log: Log) -> Outcome:
        """Add the log and the verdict to the report."""
        earlier = self.report
        report = earlier._replace(
            notes=list(dict.fromkeys([*log.notes, *earlier.notes])),
            warnings=list(dict.fromkeys([*log.warnings, *earlier.warnings])),
            stages=list({stage.name: stage for stage in (*earlier.stages, *log.stages)}.values()),
        )
        return Outcome(judged(report, self.error), partial(html.render, shown=self.shown), self.error)


def add_engine(
    run: Run, folder: Path, shown_as: Path, settings: Settings, log: Log, *, require_gpu: bool, is_new: bool = False
) -> Run:
    """Build in a work folder, and validate if there is a GPU. `is_new` says that `convert` has just filled it."""
    bundle, report = Bundle(folder, run.report), run.report
    bundle.engine_path.unlink(missing_ok=True)
    try:
        here = machine()
        is_unsafe = here.target.name in report.unsafe_on
        if report.plugins and (here.gpu is None or here.target.is_rtx) and not require_gpu:
            log.warn("Plugins need a GPU and `tensorrt`, not TensorRT-RTX.")
            return run
        if require_gpu and (is_unsafe or here.gpu is None):
            raise ConversionError(selection.unsafe(here)) if here.gpu else no_gpu(shown_as)
        check_plugins(report, settings.plugins)
        if is_unsafe and here.gpu and not is_new:
            log.warn(selection.unsafe(here))
        is_foreign = report.target not in (None, here.target.name) and (is_new or here.gpu is None)
        here = here if report.samples else here._replace(gpu=None)  # Nothing says what its plugins should compute.
        if is_unsafe or is_foreign:
            built = _build_as_a_check(bundle, here._replace(gpu=None) if is_unsafe else here, settings, log)
        else:
            built = _promote(bundle, selection.select(bundle, here, settings, bundle.engine_path, log), log)
        run = replace(built, shown=built.shown or run.shown)
        is_validated = judged(run.report).status == "validated"
        if report.plugins and not is_validated:  # ONNX Runtime cannot run them.
            return run
        if run.error is None and not is_validated and not any(c.subject == "onnx" for c in run.report.comparisons):
            run = _check_on_cpu(Bundle(folder, run.report), settings.criteria, log)
    except ConversionError as error:
        return replace(run, error=error)
    # A pass within a tolerance that holds for this run only is no proof of a changed model.
    if (report.comparisons and is_validated) or (run.error is None and settings.criteria == report.criteria):
        run = replace(run, report=run.report._replace(onnx_sha256=bundle.model_hash()))
    return run if run.shown else replace(run, shown=_onnx_outputs(Bundle(folder, run.report)))


def _promote(bundle: Bundle, result: selection.EngineResult, log: Log) -> Run:
    """Make the chosen variant's file model.onnx."""
    report, new = bundle.report, result.variant
    if (old := report.chosen) is None or old.name == new.name:
        return Run.of(report, result, log)
    files = {old.name: f"candidate-{old.name}.onnx", new.name: ONNX}
    with bundle.whole(new, bundle.path) as model:
        bundle.onnx_path.replace(bundle.file(files[old.name]))
        model.replace(bundle.onnx_path)
    bundle.file(new.file).unlink(missing_ok=True)
    variants = [variant._replace(file=files.get(variant.name, variant.file)) for variant in result.variants]
    comparisons = report.comparisons if result.proof else ()
    report = report._replace(ops={**report.ops, "final": new.ops}, comparisons=comparisons)
    run = Run.of(report, result._replace(variants=variants), log)
    if SCRIPT in report.files or not (bundle.path / REPORT).exists():  # Else it is the user's, or there is none.
        write_trtexec_script(bundle.path, run.report)
    return run


def _build_as_a_check(bundle: Bundle, here: Machine, settings: Settings, log: Log) -> Run:
    """Build model.onnx with another TensorRT than its target. The engine would not load there, so it is not kept."""
    report = bundle.report
    alone = report._replace(candidates=[report.chosen] if report.chosen else ())
    result = selection.select(Bundle(bundle.path, alone), here, settings, bundle.engine_path, log)
    record = result.record._replace(sha256=None, notes=())
    bundle.engine_path.unlink(missing_ok=True)
    is_excused = here.target.name in report.unsafe_on or report.precision == "int8"
    if isinstance(result.error, ConversionError) and is_excused:
        log.note(f"No engine was built as a check: {first_line(result.error)}")
        return Run(report._replace(engine=None, comparisons=[c for c in report.comparisons if c.subject == "onnx"]))
    return Run.of(report, result._replace(record=record, variants=report.candidates), log)


def _check_on_cpu(bundle: Bundle, criteria: Criteria, log: Log) -> Run:
    """Check in ONNX Runtime a model.onnx that has not been proven, with its inner tensors and its sequence of calls."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        advice = "Use a GPU, or:  pip install onnx onnxruntime"
        raise InputError("model.onnx is not the file that was proven, and nothing here can check it.", advice)
    from migrate.pipeline.stored_model import check_file

    with log.stage("check"):
        comparisons = check_file(bundle, criteria)
    problem = f"model.onnx has changed, and its values differ from {bundle.report.reference}'s."
    return Run(bundle.report._replace(comparisons=comparisons), mismatch(comparisons, problem, "Convert it again."))


def _onnx_outputs(bundle: Bundle) -> tuple[str, Tensors] | None:
    with suppress(MigrateError, ImportError, KeyError):
        if any(pictures.drawable(bundle.report)):
            return "ONNX model", CpuSession(bundle.onnx_path).run(next(bundle.samples()).inputs)
    return None


def no_gpu(bundle: Path, doing: str = "validated") -> ConversionError:
    return ConversionError(
        f"there is no GPU here, so the engine cannot be {doing}.",
        f"On the target, run:  {next_command(bundle)}",
        "If this machine has a GPU, `trt-migrate doctor` says what is missing.",
    )
