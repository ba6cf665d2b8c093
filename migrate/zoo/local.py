"""Run steps on this machine."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from migrate.system.processes import Tell
from migrate.versions import require_converter
from migrate.zoo import machine
from migrate.zoo.jobs import ModelResult
from migrate.zoo.machine import Machine
from migrate.zoo.pool import Pool
from migrate.zoo.steps import Step

Done = Callable[[ModelResult | BaseException], None]


class Executor(Protocol):
    def machines(self, kind: str) -> list[Machine]:
        """Those that steps of this kind may run on."""

    def has_room(self, kind: str, running: dict[str, int]) -> bool:
        """Whether to submit another step, given how many of each kind are under way."""

    def submit(self, step: Step, tell: Tell, done: Done) -> None:
        """`tell` and `done` may be called from any thread."""

    def check(self, running: dict[str, int]) -> None:
        """Called now and then. Raises if the steps under way can never end."""

    def close(self) -> None: ...


class Local:
    def __init__(self, jobs: int) -> None:
        self._jobs, self._machine, self._pool = jobs, machine.describe(), Pool()
        self._threads = ThreadPoolExecutor(jobs)

    def machines(self, kind: str) -> list[Machine]:
        return [self._machine]

    def has_room(self, kind: str, running: dict[str, int]) -> bool:
        would_wait = kind == "build" and 0 < self._machine.gpus <= running["build"]
        return sum(running.values()) < self._jobs and not would_wait

    def submit(self, step: Step, tell: Tell, done: Done) -> None:
        if step.kind == "convert":
            require_converter()
        future = self._threads.submit(self._pool.perform, step, tell)
        future.add_done_callback(lambda ended: done(ended.exception() or ended.result()))

    def check(self, running: dict[str, int]) -> None:
        pass

    def close(self) -> None:
        self._pool.close()
        self._threads.shutdown()
