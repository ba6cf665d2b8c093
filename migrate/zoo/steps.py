"""A model's work is two steps, "convert" and "build". Each is done under the model's lock, and then recorded."""

from __future__ import annotations

import dataclasses
import inspect
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from migrate.bundle.folder import ENGINE, ONNX, REPORT
from migrate.commands.build import build
from migrate.zoo import ledger
from migrate.zoo.jobs import Job, ModelResult

TIME, MEMORY, CRASH, BUG, LOST = "time limit", "memory limit", "crash", "bug in trt-migrate", "worker lost"


def build_options(options: dict[str, Any]) -> dict[str, Any]:
    accepted = inspect.signature(build).parameters
    return {key: value for key, value in options.items() if key in accepted}


@dataclass(frozen=True)
class Step:
    kind: str
    job: Job
    output: Path
    key: str
    """The key covers everything that the result depends on."""
    seconds: float
    """This much of the model's time limit is left."""
    most_unpacked: int
    address: str = ""
    """It names the machine that runs the step."""
    tries: int = 1

    @property
    def bundle(self) -> Path:
        return self.output / self.job.folder

    @property
    def scratch(self) -> Path:
        return self.file("scratch")

    @property
    def record(self) -> Path:
        return self.file("bundle.json" if self.job.is_bundle else f"{self.kind}.json")

    def file(self, suffix: str) -> Path:
        return ledger.model_file(self.output, self.job.folder, suffix)

    def failure(self, cause: str, *lines: str) -> ModelResult:
        return ModelResult(self.job.name, self.job.source, "failed", "\n  ".join(filter(None, lines)), [cause])

    def lost(self, cause: str) -> ModelResult:
        return self.failure(LOST, f"the cluster did not finish it: {cause}", "Run the batch again.")

    def remember(self, result: ModelResult) -> None:
        limits = {"timeout": self.job.timeout, "memory": self.job.memory}
        state = _bundle_state(self) if result.ok else None
        ledger.store(self.record, {"key": self.key, **limits, "bundle": state, "result": dataclasses.asdict(result)})

    def recalled(self, retry_failed: bool) -> ModelResult | None:
        """Return the result of an earlier run, if it still stands."""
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
    """Return what changes when a bundle is deleted, cut short or replaced, but not when it is validated."""
    report = json.loads((step.bundle / REPORT).read_bytes())
    sizes = [(step.bundle / name).stat().st_size for name in report["samples"]]
    state = [report["model"], (step.bundle / ONNX).is_file(), sizes]
    if step.kind == "build":
        state += [report["onnx_sha256"], *((step.bundle / name).stat().st_size for name in (ONNX, ENGINE))]
    return state
