"""Take every job through its steps, leaving out those that an earlier run has done."""

from __future__ import annotations

import functools
import json
import queue
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from migrate.bundle.folder import REPORT, WEIGHTS
from migrate.errors import ConversionError
from migrate.runtime.backends.packages import TENSORRT_PACKAGES
from migrate.system.processes import Tell
from migrate.zoo import archives, summary
from migrate.zoo.jobs import Job, ModelResult, digest
from migrate.zoo.ledger import Fingerprints
from migrate.zoo.machine import Machine
from migrate.zoo.steps import Step, build_options

BUILD_ONLY = ("build", "runs", "require_gpu")
"""A change of these options does not call for a new conversion."""
TARGET_PACKAGES = ("trt-migrate", *TENSORRT_PACKAGES)
PATIENCE, MOST_TRIES = 120, 4
"""A step waits this many seconds for a machine that can run it, and outlasts the loss of fewer machines than this."""
RUN_AGAIN = "What is finished is kept: run the same command again."


class Executor(Protocol):
    def machines(self, kind: str) -> dict[str, Machine]:
        """Return, by address, the machines that can run steps of this kind now."""

    def perform(self, step: Step, tell: Tell) -> ModelResult | None:
        """Run a step on the machine at its address. Return None if that machine has gone. Any thread may call this."""

    def close(self) -> None: ...


@dataclass
class Schedule:
    jobs: list[Job]
    output: Path
    executor: Executor
    prints: Fingerprints
    most_unpacked: int
    retry_failed: bool
    watch: Callable[[ModelResult], None]

    def run(self) -> list[ModelResult]:
        """Return each job's result, and close the executor."""
        self._results: dict[str, ModelResult] = {}
        self._waiting: dict[str, deque[Step]] = {"build": deque(), "convert": deque()}
        self._running: list[Step] = []
        with ThreadPoolExecutor(len(self.jobs)) as threads, closing(self.executor):
            self._machines = {kind: list(self.executor.machines(kind).values()) for kind in self._waiting}
            for job in self.jobs:
                self.watch(ModelResult(job.name, job.source, "waiting"))
            for job in self.jobs:
                self._offer(self._first_step(job))
            self.prints.save()
            if any(self._waiting.values()):
                summary.remove(self.output)  # If this run is killed, they would describe bundles that it has replaced.
            self._work(threads)
        return [self._results[job.folder] for job in self.jobs]

    def _work(self, threads: ThreadPoolExecutor) -> None:
        events: queue.SimpleQueue[tuple[Step, str | Future[ModelResult | None]]] = queue.SimpleQueue()
        last_able = time.monotonic()
        while kinds := {step.kind for step in self._running} | {kind for kind, steps in self._waiting.items() if steps}:
            for kind, steps in self._waiting.items():
                while steps and (address := self._freest(kind)) is not None:
                    self._running.append(step := replace(steps.popleft(), address=address))
                    post = functools.partial(lambda step, event: events.put((step, event)), step)
                    post(kind)
                    threads.submit(self.executor.perform, step, post).add_done_callback(post)
            if all(map(self.executor.machines, kinds)):
                last_able = time.monotonic()
            elif time.monotonic() - last_able > PATIENCE:
                raise ConversionError(f"for {PATIENCE} s there has been no worker that can do the rest.", RUN_AGAIN)
            try:
                step, event = events.get(timeout=1)
            except queue.Empty:
                continue
            if isinstance(event, str):
                self.watch(ModelResult(step.job.name, step.job.source, "running", event))
                continue
            self._running.remove(step)
            if (result := event.result()) is None and step.tries < MOST_TRIES:
                self._waiting[step.kind].appendleft(replace(step, tries=step.tries + 1))
            else:
                self._accept(step, result or step.lost(f"{MOST_TRIES} workers were lost with it."))

    def _freest(self, kind: str) -> str | None:
        """Return the address of the machine with the most free slots. A build needs a free GPU, where there are any."""
        room = {}
        for address, machine in self.executor.machines(kind).items():
            kinds = [step.kind for step in self._running if step.address == address]
            if len(kinds) < machine.slots and not (kind == "build" and 0 < machine.gpus <= kinds.count("build")):
                room[address] = machine.slots - len(kinds)
        return max(room, key=room.__getitem__, default=None)

    def _offer(self, step: Step, fresh: bool = False) -> None:
        if not fresh and (earlier := step.recalled(self.retry_failed)) is not None:
            self._accept(step, earlier)
        else:
            self._waiting[step.kind].append(step)

    def _accept(self, step: Step, result: ModelResult) -> None:
        job = step.job
        if (before := self._results.get(job.folder)) is not None:
            seconds, peak = round(before.seconds + result.seconds, 3), max(before.peak_memory, result.peak_memory)
            result = replace(result, seconds=seconds, peak_memory=peak)
        self._results[job.folder] = result
        if step.kind == "convert" and result.ok and job.options.get("build", True) and self._can_build(job, result):
            key = digest(step.key, build_options(job.options), self._builders)
            following = replace(step, kind="build", key=key, seconds=step.seconds - result.seconds, tries=1)
            if not result.reused:
                self.watch(ModelResult(job.name, job.source, "waiting"))
            self._offer(following, fresh=not result.reused)
        else:
            self.watch(result)

    def _can_build(self, job: Job, converted: ModelResult) -> bool:
        """A conversion that was to build, and did not, has made an INT8 model that only its target can build."""
        was_tried = all(job.builds_while_converting(m.versions) for m in self._machines["convert"])
        return not was_tried or converted.status != "checked" or "require_gpu" in job.options

    @functools.cached_property
    def _builders(self) -> list[str]:
        machines = self._machines["build"]
        return sorted({digest(m.gpu, [m.versions.get(name) for name in TARGET_PACKAGES]) for m in machines})

    @functools.cached_property
    def _converters(self) -> list[str]:
        return sorted({digest(machine.versions) for machine in self._machines["convert"]})

    def _first_step(self, job: Job) -> Step:
        assert job.timeout is not None
        if job.is_bundle:
            key = digest(self._bundle_content(job.path), build_options(job.options), self._builders)
            return Step("build", job, self.output, key, job.timeout, self.most_unpacked)
        options = {name: value for name, value in job.options.items() if name not in BUILD_ONLY}
        if options.get("precision") == "int8":
            options["build"] = job.options.get("build", True)
        readers: dict[str, Callable[[Any], Any]] = {
            "data": self.prints.tree,
            "reference": self.prints.model,
            "plugins": lambda paths: list(map(self.prints.file, paths)),
        }
        options.update({name: read(options[name]) for name, read in readers.items() if name in options})
        options["inputs"] = list(options.get("inputs", {}).items())  # Their order is that of the engine's inputs.
        if archives.is_archive(job.path):
            content = [self.prints.file(job.path), job.member or self.most_unpacked]
        else:
            content = self.prints.model(job.path)
        key = digest(content, options, self._converters)
        return Step("convert", job, self.output, key, job.timeout, self.most_unpacked)

    def _bundle_content(self, folder: Path) -> Any:
        """Return what a build reads and does not change."""
        files = [*folder.glob("*.onnx"), folder / WEIGHTS, *folder.glob("samples/*")]
        described: Any = None
        with suppress(OSError, ValueError, KeyError, TypeError):
            report = json.loads((folder / REPORT).read_bytes())
            described = [report["inputs"], report["criteria"]["noise"]]
        return sorted(set(map(self.prints.file, files))), described
