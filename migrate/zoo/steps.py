"""A model's work is two steps, "convert" and "build". Each is done under the model's lock, and then recorded."""

from __future__ import annotations

import dataclasses
import glob
import inspect
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

import migrate
from migrate.bundle.folder import ENGINE, ONNX, REPORT
from migrate.zoo import ledger, machine, worker
from migrate.zoo.jobs import Job, ModelResult
from migrate.zoo.pool import ClosedError, Ending, Nursery, Tell

TIME, MEMORY, CRASH, BUG, LOST = "time limit", "memory limit", "crash", "bug in trt-migrate", "worker lost"


def build_options(options: dict[str, Any]) -> dict[str, Any]:
    accepted = inspect.signature(migrate.build).parameters
    return {key: value for key, value in options.items() if key in accepted}


@dataclass(frozen=True)
class Step:
    kind: str
    job: Job
    output: Path
    key: str
    """Covers everything that the result depends on."""
    seconds: float
    """What is left of the model's time limit."""
    most_unpacked: int
    gpu: str | None = None

    @property
    def bundle(self) -> Path:
        return self.output / self.job.folder

    @property
    def build_options(self) -> dict[str, Any]:
        return build_options(self.job.options)

    @property
    def scratch(self) -> Path:
        return self.file("scratch")

    @property
    def record(self) -> Path:
        return self.file("bundle.json" if self.job.is_bundle else f"{self.kind}.json")

    def file(self, suffix: str) -> Path:
        return ledger.model_file(self.output, self.job.folder, suffix)

    def failure(self, cause: str, verdict: str) -> ModelResult:
        return ModelResult(self.job.name, self.job.source, "failed", verdict, [cause])

    def recalled(self, retry_failed: bool) -> ModelResult | None:
        """The result of an earlier run, if it still stands."""
        record = ledger.recall(self.record)
        if record.get("key") != self.key:
            return None
        try:
            result: ModelResult = TypeAdapter(ModelResult).validate_python(record["result"])
            if result.ok:
                stands = record["bundle"] == _bundle_state(self)
            else:
                has_more = {
                    TIME: (self.job.timeout or 0) > record["timeout"],
                    MEMORY: self.job.memory != record["memory"],
                }
                stands = not retry_failed and not any(has_more.get(cause) for cause in result.causes)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        kept = result.bundle if result.bundle and (self.output / result.bundle).is_dir() else None
        return replace(result, name=self.job.name, model=self.job.source, bundle=kept, reused=True) if stands else None


def _bundle_state(step: Step) -> list[Any]:
    """Enough to notice a bundle that was deleted, cut short or replaced. What `validate` changes is not in it."""
    report = json.loads((step.bundle / REPORT).read_bytes())
    sizes = [(step.bundle / name).stat().st_size for name in report["samples"]]
    state = [report["model"], (step.bundle / ONNX).is_file(), sizes]
    if step.kind == "build":
        state += [report["onnx_sha256"], *((step.bundle / name).stat().st_size for name in (ONNX, ENGINE))]
    return state


class Bench:
    """Where one machine performs steps, from any number of threads."""

    def __init__(self) -> None:
        self._converting, self._building = Nursery(worker.FOR_CONVERTING), Nursery(worker.FOR_BUILDING)
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._converting.close()
        self._building.close()

    def perform(self, step: Step, tell: Tell) -> ModelResult:
        with ledger.locked(step.file("lock")), _tidy(step):
            # From here on the bundle may change, so no earlier record of it may outlive a kill.
            for record in (step.record, *([step.file("build.json")] if step.kind == "convert" else [])):
                record.unlink(missing_ok=True)
            if step.kind == "convert":
                ending = self._run(self._converting, worker.convert, step, tell)
            else:
                with machine.one_gpu(machine.gpu_ids(), self._check_open) as gpu:
                    ending = self._run(self._building, worker.build, replace(step, gpu=gpu), tell)
            result = ending.value if ending.how == "returned" else explain(step, ending)
            result = replace(result, seconds=round(ending.seconds, 3), peak_memory=ending.peak_memory)
            if not {LOST, worker.NO_DISK} & set(result.causes):  # Those say nothing about the model.
                limits = {"timeout": step.job.timeout, "memory": step.job.memory}
                state = _bundle_state(step) if result.ok else None
                ledger.store(
                    step.record, {"key": step.key, **limits, "bundle": state, "result": dataclasses.asdict(result)}
                )
        return result

    def inspect(self, step: Step, tell: Tell) -> dict[str, Any] | str:
        with _tidy(step):
            ending = self._run(self._converting, worker.inspect, step, tell)
        found: dict[str, Any] | str = ending.value if ending.how == "returned" else explain(step, ending).verdict
        return found

    def _run(self, nursery: Nursery, function: Any, step: Step, tell: Tell) -> Ending:
        return nursery.run(function, step, step.seconds, step.job.memory or machine.default_memory_limit(), tell)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError


@contextmanager
def _tidy(step: Step) -> Iterator[None]:
    """A worker that is killed cannot clear up after itself."""
    shutil.rmtree(step.scratch, ignore_errors=True)
    step.scratch.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        shutil.rmtree(step.scratch, ignore_errors=True)
        with suppress(OSError):
            for path in step.bundle.parent.glob(f".{glob.escape(step.bundle.name)}.partial-*"):
                shutil.rmtree(path, ignore_errors=True)


def explain(step: Step, ending: Ending) -> ModelResult:
    doing = "converting" if step.kind == "convert" else "building"
    if ending.how == "time":
        return step.failure(
            TIME, f"it passed its time limit of {step.job.timeout:g} s while {doing}.\n  Raise --timeout."
        )
    if ending.how == "memory":
        limit = (step.job.memory or machine.default_memory_limit()) / 2**30
        advice = "Raise --memory, or give a smaller shape range."
        return step.failure(MEMORY, f"it passed its memory limit of {limit:.3g} GiB while {doing}.\n  {advice}")
    if ending.how == "raised":
        return step.failure(BUG, f"this is a bug in trt-migrate; please report it with these lines.\n{ending.value}")
    if ending.how == "killed" and ending.value is None:
        return step.failure(LOST, f"the process that watched it was killed while {doing}.\n  Run the batch again.")
    if ending.how == "killed":
        advice = "Run again with --retry-failed and fewer --jobs."
        return step.failure(MEMORY, f"it was killed while {doing}, most likely for lack of memory.\n  {advice}")
    lines = (f"its process crashed while {doing} ({ending.value}).", ending.last_words, "Convert it alone, with -v.")
    return step.failure(CRASH, "\n  ".join(filter(None, lines)))
