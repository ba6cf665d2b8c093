"""Take every job through its steps, leaving out those that an earlier run has done."""

from __future__ import annotations

import functools
import json
import queue
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from migrate.bundle.folder import REPORT, WEIGHTS
from migrate.runtime.backends.packages import TENSORRT_PACKAGES
from migrate.zoo import archives, summary
from migrate.zoo.jobs import Job, ModelResult, digest
from migrate.zoo.ledger import Fingerprints
from migrate.zoo.local import Executor
from migrate.zoo.steps import Step, build_options

BUILD_ONLY = ("build", "runs", "require_gpu")
"""Options whose change does not call for a new conversion."""
TARGET_PACKAGES = ("trt-migrate", *TENSORRT_PACKAGES)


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
        self._results: dict[str, ModelResult] = {}
        self._waiting: dict[str, deque[Step]] = {"build": deque(), "convert": deque()}
        for job in self.jobs:
            self.watch(ModelResult(job.name, job.source, "waiting"))
        for job in self.jobs:
            self._offer(self._first_step(job))
        self.prints.save()
        if any(self._waiting.values()):
            summary.remove(self.output)  # If this run is killed, they would describe bundles that it has replaced.
        self._work()
        return [self._results[job.folder] for job in self.jobs]

    def _work(self) -> None:
        events: queue.SimpleQueue[tuple[Step, str | ModelResult | BaseException]] = queue.SimpleQueue()
        running = dict.fromkeys(self._waiting, 0)

        def post(step: Step, event: str | ModelResult | BaseException) -> None:
            events.put((step, event))

        while any(running.values()) or any(self._waiting.values()):
            for kind, steps in self._waiting.items():
                while steps and self.executor.has_room(kind, running):
                    running[kind] += 1
                    report = functools.partial(post, steps[0])
                    report(kind)
                    self.executor.submit(steps.popleft(), report, report)
            self.executor.check(running)
            try:
                step, event = events.get(timeout=1)
            except queue.Empty:
                continue
            if isinstance(event, BaseException):
                raise event
            if isinstance(event, str):
                self.watch(ModelResult(step.job.name, step.job.source, "running", event))
            else:
                running[step.kind] -= 1
                self._accept(step, event)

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
            following = replace(step, kind="build", key=key, seconds=step.seconds - result.seconds)
            if not result.reused:
                self.watch(ModelResult(job.name, job.source, "waiting"))
            self._offer(following, fresh=not result.reused)
        else:
            self.watch(result)

    def _can_build(self, job: Job, converted: ModelResult) -> bool:
        """A conversion that was to build, and did not, has made an INT8 model that only its target can build."""
        was_tried = all(job.builds_while_converting(m.versions) for m in self.executor.machines("convert"))
        return not was_tried or converted.status != "checked" or "require_gpu" in job.options

    @functools.cached_property
    def _builders(self) -> list[str]:
        machines = self.executor.machines("build")
        return sorted({digest(m.gpu, [m.versions.get(name) for name in TARGET_PACKAGES]) for m in machines})

    @functools.cached_property
    def _converters(self) -> list[str]:
        return sorted({digest(machine.versions) for machine in self.executor.machines("convert")})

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
        """What a build reads and does not change."""
        files = [*folder.glob("*.onnx"), folder / WEIGHTS, *folder.glob("samples/*")]
        described: Any = None
        with suppress(OSError, ValueError, KeyError, TypeError):
            report = json.loads((folder / REPORT).read_bytes())
            described = [report["inputs"], report["criteria"]["noise"]]
        return sorted(set(map(self.prints.file, files))), described
