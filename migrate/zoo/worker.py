"""These functions run in a model's own process."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from migrate.bundle import ownership
from migrate.bundle.folder import Bundle
from migrate.bundle.report import Report
from migrate.bundle.result import Result
from migrate.bundle.staging import Outcome, publish
from migrate.commands.build import build as build_bundle
from migrate.commands.convert import convert as convert_model
from migrate.commands.inspect import inspect as inspect_model
from migrate.errors import InputError, MigrateError, MismatchError, suggest
from migrate.report import html
from migrate.system.processes import tell
from migrate.versions import installed_versions
from migrate.zoo import archives, discover
from migrate.zoo.jobs import ModelResult
from migrate.zoo.steps import Step, build_options

FOR_BUILDING = ("migrate.report.html:warm_up", __name__)
FOR_CONVERTING = (
    *FOR_BUILDING,
    "migrate.pipeline.stages",
    "migrate.frontends.tensorflow.prepare",
    "migrate.frontends.tensorflow.export.export",
    "migrate.frontends.tensorflow.export.ops:entries",
    "migrate.frontends.tensorflow.export.tf2onnx_ops:handlers",
    "onnxruntime",
)
PRELOAD = {"build": FOR_BUILDING, "convert": FOR_CONVERTING}
INSPECT_OPTIONS = ("inputs", "outputs", "pins", "signature", "allow_code")
BAD_INPUT, DIFFERENT, NO_CONVERSION, NO_ENGINE = "bad input", "values differ", "does not convert", "does not build"
NO_DISK = "cannot read or write"


def convert(step: Step) -> ModelResult:
    def work() -> Result:
        with _model(step) as model:
            if builds := step.job.builds_while_converting(installed_versions()):
                os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Only the step "build" waits for a GPU.
            options = {**step.job.options, "build": builds, "require_gpu": False}
            return convert_model(model, step.bundle, progress=_tell_stage, **options)

    return _outcome(step, work, NO_CONVERSION)


def build(step: Step, gpu: str | None) -> ModelResult:
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu

    def work() -> Result:
        if step.job.is_bundle and step.job.path.resolve() != step.bundle.resolve():
            _copy(Bundle.open(step.job.path), step.bundle)
        return build_bundle(step.bundle, progress=_tell_stage, **build_options(step.job.options))

    return _outcome(step, work, NO_ENGINE)


def _copy(source: Bundle, destination: Path) -> None:
    """Copy a bundle's own files. A new folder shows no more than the source does."""

    def fill(folder: Path) -> Outcome:
        if not destination.exists():
            folder.chmod(folder.stat().st_mode & (source.path.stat().st_mode | 0o7700))
        for name in ownership.of_bundle(source.path):
            if ".." not in Path(name).parts and not Path(name).is_absolute() and (source.path / name).is_file():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source.path / name, folder / name)
        return Outcome(source.report, html.render)

    publish(destination, fill, inputs=[source.path])


def inspect(step: Step) -> dict[str, Any] | str:
    """Return what `inspect` finds, or why it cannot read the model."""
    try:
        with _model(step) as model:
            options = {key: value for key, value in step.job.options.items() if key in INSPECT_OPTIONS}
            return dict(json.loads(inspect_model(model, progress=_tell_stage, **options).to_json()))
    except MigrateError as error:
        return _as_the_user_knows_it(str(error), step)


def _tell_stage(kind: str, text: str) -> None:
    if kind == "stage":
        tell(text)


@contextmanager
def _model(step: Step) -> Iterator[Path]:
    job = step.job
    tempfile.tempdir = os.environ["TMPDIR"] = str(step.scratch)
    if not archives.is_archive(job.path):
        yield job.path
        return
    unpacked = step.scratch / "archive"
    if job.member is None:
        discover.list_models(job.path, step.most_unpacked)
        raise InputError(f"{job.path} holds no model.", "Check the archive.")
    try:
        archives.unpack(job.path, unpacked, step.most_unpacked)
    except OSError as error:
        raise InputError(f"cannot unpack {job.path}: {error.strerror or error}.", "Check the free space.") from error
    if not (unpacked / job.member).resolve().is_relative_to(unpacked.resolve()) or not (unpacked / job.member).exists():
        members = discover.list_models(job.path, step.most_unpacked)[0]
        raise InputError(f"{job.path} has no member {job.member!r}.", suggest(job.member, members))
    yield unpacked / job.member


def _as_the_user_knows_it(message: str, step: Step) -> str:
    return message.replace(str(step.scratch / "archive"), str(step.job.path))


def _outcome(step: Step, work: Callable[[], Result], refusal: str) -> ModelResult:
    try:
        return _described(step, Bundle.open(work().path).report, step.bundle)
    except MigrateError as error:
        report = Bundle.open(error.failed_dir).report if error.failed_dir else Report()
        result = _described(step, report, error.failed_dir)
        if isinstance(error, InputError):
            is_disk = isinstance(error, ownership.OccupiedError) or isinstance(error.__cause__, OSError)
            cause = NO_DISK if is_disk else BAD_INPUT
        else:
            cause = DIFFERENT if isinstance(error, MismatchError) else refusal
        causes = [f"op {op}" for op in result.unconverted_ops] or [cause]
        return dataclasses.replace(result, verdict=_as_the_user_knows_it(str(error), step), causes=causes)


def _described(step: Step, report: Report, folder: Path | None) -> ModelResult:
    last = [c for c in report.comparisons if c.subject == "engine"] or report.comparisons
    return ModelResult(
        step.job.name,
        step.job.source,
        report.status,
        report.verdict,
        unconverted_ops=sorted({node["op"] for node in report.unconverted}),
        bundle=None if folder is None else os.path.relpath(folder, step.output),
        relative_error=max((c.relative_error for c in last), default=None),
        latency_ms=report.engine.latency_ms.get("median") if report.engine and report.engine.latency_ms else None,
        warnings=list(report.warnings),
    )
