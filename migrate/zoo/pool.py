"""Run steps on this machine, each in a process of its own and within its limits."""

from __future__ import annotations

import shutil
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from migrate.bundle.replacing import work_folders
from migrate.system.processes import ClosedError, Ending, ForkServer, Limits, Tell, cause
from migrate.versions import require_converter
from migrate.zoo import ledger, machine, worker
from migrate.zoo.jobs import ModelResult
from migrate.zoo.steps import BUG, CRASH, LOST, MEMORY, TIME, Step


class Pool:
    """Any number of threads may run steps at once."""

    def __init__(self, slots: int | None = None) -> None:
        self._machine = machine.describe(slots)
        self._servers = {kind: ForkServer(modules, detached=True) for kind, modules in worker.PRELOAD.items()}

    def machines(self, kind: str) -> dict[str, machine.Machine]:
        return {"": self._machine}

    def close(self) -> None:
        for server in self._servers.values():
            server.close()

    def perform(self, step: Step, tell: Tell = lambda stage: None) -> ModelResult:
        """Run a step under its model's lock, and record the result."""
        if step.kind == "convert":
            require_converter()
        with ledger.locked(step.file("lock")), _tidy(step):
            # From here on the bundle may change, so no earlier record of it may outlive a kill.
            for record in (step.record, *([step.file("build.json")] if step.kind == "convert" else [])):
                record.unlink(missing_ok=True)
            if step.kind == "convert":
                ending = self._run(worker.convert, step, tell)
            else:
                with machine.one_gpu(machine.gpu_ids(), self._check_open) as gpu:
                    ending = self._run(partial(worker.build, gpu=gpu), step, tell)
            result: ModelResult = ending.value if ending.how == "returned" else _explain(step, ending)
            result = replace(result, seconds=round(ending.seconds, 3), peak_memory=ending.peak_memory)
            if not {LOST, worker.NO_DISK} & set(result.causes):  # Those say nothing about the model.
                step.remember(result)
        return result

    def inspect(self, step: Step, tell: Tell = lambda stage: None) -> dict[str, Any] | str:
        with _tidy(step):
            ending = self._run(worker.inspect, step, tell)
        found: dict[str, Any] | str = ending.value if ending.how == "returned" else _explain(step, ending).verdict
        return found

    def _run(self, function: Callable[[Step], Any], step: Step, tell: Tell) -> Ending:
        limits = Limits(step.seconds, step.job.memory or machine.default_memory_limit(), machine.memory_in_use)
        return self._servers[step.kind].run(partial(function, step), limits, tell)

    def _check_open(self) -> None:
        if self._servers["build"].closed:
            raise ClosedError


@contextmanager
def _tidy(step: Step) -> Iterator[None]:
    """Clear up after a process that was killed."""
    shutil.rmtree(step.scratch, ignore_errors=True)
    step.scratch.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        for folder in (step.scratch, *work_folders(step.bundle)):
            shutil.rmtree(folder, ignore_errors=True)


def _explain(step: Step, ending: Ending) -> ModelResult:
    doing = "converting" if step.kind == "convert" else "building"
    if ending.how == "time":
        problem = f"it passed its time limit of {step.job.timeout:g} s while {doing}."
        return step.failure(TIME, problem, "Raise --timeout.")
    if ending.how == "memory":
        limit = (step.job.memory or machine.default_memory_limit()) / 2**30
        advice = "Raise --memory, or give a smaller shape range."
        return step.failure(MEMORY, f"it passed its memory limit of {limit:.3g} GiB while {doing}.", advice)
    if ending.how == "raised":
        return step.failure(BUG, f"this is a bug in trt-migrate; please report it with these lines.\n{ending.details}")
    if ending.how == "lost":
        return step.failure(LOST, f"the process that watched it was killed while {doing}.", "Run the batch again.")
    if ending.value == -signal.SIGKILL:
        advice = "Run again with --retry-failed and fewer --jobs."
        return step.failure(MEMORY, f"it was killed while {doing}, most likely for lack of memory.", advice)
    problem = f"its process crashed while {doing} ({cause(ending)})."
    return step.failure(CRASH, problem, ending.details, "Convert it alone, with -v.")
