"""Run steps on dask.distributed. The workers see the models and the output folder under the same paths.

The cluster may be shared, so nothing is registered with it: this side chooses a worker for each step.
"""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from distributed import Client, Future

from migrate.errors import ConversionError, InputError, MigrateError, first_line
from migrate.system.processes import Tell
from migrate.zoo import ledger, machine, remote
from migrate.zoo.jobs import ModelResult
from migrate.zoo.local import Done
from migrate.zoo.machine import Machine
from migrate.zoo.steps import LOST, Step

CONNECT_SECONDS, PATIENCE = 15, 120
"""How long to wait for the scheduler, and for a worker that can take the work."""
MOST_TRIES = 4
INSTALL = "Install the same trt-migrate and Dask on the scheduler and on the workers."


@dataclass(frozen=True)
class _Worker:
    machine: Machine
    slots: int
    declared_gpus: int
    """The resource GPU that it was started with, which other users' tasks count too."""

    @property
    def gpus(self) -> int:
        return self.declared_gpus or self.machine.gpus


@dataclass(eq=False)
class _Task:
    step: Step
    done: Done
    address: str | None = None
    future: Future | None = None
    tries: int = 0


class Cluster:
    def __init__(self, address: str, output: Path, zoo: Path, converts: bool, note: Callable[[str], None]) -> None:
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot reach a Dask scheduler at {address}: {first_line(error)}",
                "Start one with `dask scheduler`, and give the address that it prints.",
            ) from error
        self._output, self._zoo, self._converts, self._note = output, zoo, converts, note
        self._token = output / ledger.STATE / f"token-{uuid.uuid4().hex}"
        self._workers: dict[str, _Worker] = {}
        self._seen: set[str] = set()
        self._tasks: list[_Task] = []
        self._lock = threading.RLock()
        self._checked = self._last_able = time.monotonic()
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        self._token.touch()
        try:
            self._client.wait_for_workers(1, PATIENCE)
        except TimeoutError:
            raise ConversionError("the scheduler has no workers.", "Start some:  dask worker ADDRESS") from None
        problems = self._survey()
        self._needs_gpu = any(worker.gpus for worker in self._workers.values())
        if not self._able("convert" if self._converts else "build"):
            lack = ConversionError("no worker has TensorFlow.", "Start one from the full install of trt-migrate.")
            raise problems[0] if problems else lack
        self._machines = {kind: [w.machine for w in self._able(kind).values()] for kind in ("convert", "build")}

    def _survey(self) -> list[MigrateError]:
        """Forget the workers that have gone, and look at the new ones. Returns why some are of no use."""
        listed = self._client.scheduler_info(n_workers=-1).get("workers", {})
        self._workers = {address: worker for address, worker in self._workers.items() if address in listed}
        self._seen &= listed.keys()
        if not (new := sorted(listed.keys() - self._seen)):
            return []
        problems = []
        for address, answer in self._client.run(
            remote.look, [self._token, self._zoo], workers=new, on_error="return"
        ).items():
            self._seen.add(address)
            if problem := self._problem(address, answer):
                problems.append(problem)
                self._note(f"A worker is left out: {' '.join(str(problem).split())}")
            else:
                slots, declared = min(listed[address]["nthreads"], answer[1]), listed[address]["resources"]
                self._workers[address] = _Worker(answer[0], slots, int(declared.get("GPU", 0)))
        return problems

    def _problem(self, address: str, answer: tuple[Machine, int, list[Path]] | BaseException) -> MigrateError | None:
        if isinstance(answer, BaseException):
            return ConversionError(f"the worker {address} cannot run trt-migrate: {first_line(answer)}", INSTALL)
        there, _, missing = answer
        if self._token in missing or (missing and (there.converts or not self._converts)):
            return InputError(
                f"the worker {address} cannot see {self._output if self._token in missing else self._zoo}.",
                "Put the models and the output folder on a file system that all machines mount at the same path.",
            )
        if there.versions.get("trt-migrate") != (own := machine.installed_versions().get("trt-migrate")):
            return ConversionError(f"the worker {address} has another trt-migrate.", f"Install {own} there.")
        return None

    def _able(self, kind: str) -> dict[str, _Worker]:
        return {
            address: worker
            for address, worker in self._workers.items()
            if (worker.machine.converts if kind == "convert" else worker.gpus or not self._needs_gpu)
        }

    def _freest(self, kind: str) -> str | None:
        room = {}
        for address, worker in self._able(kind).items():
            kinds = [task.step.kind for task in self._tasks if task.address == address]
            if kind == "convert" or not 0 < worker.gpus <= kinds.count("build"):
                room[address] = worker.slots - len(kinds)
        return max((address for address in room if room[address] > 0), key=room.__getitem__, default=None)

    def machines(self, kind: str) -> list[Machine]:
        return self._machines[kind]

    def has_room(self, kind: str, running: dict[str, int]) -> bool:
        """One step is taken even with no worker for it, so that `check` notices the wait."""
        with self._lock:
            self._place()
            return not running[kind] or self._freest(kind) is not None

    def submit(self, step: Step, tell: Tell, done: Done) -> None:
        with self._lock:
            self._tasks.append(_Task(step, done))
            self._place()

    def _place(self) -> None:
        for task in list(self._tasks):
            if task.address is None and (address := self._freest(task.step.kind)) is not None:
                self._send(task, address)

    def _send(self, task: _Task, address: str) -> None:
        step, task.address, task.tries = task.step, address, task.tries + 1
        task.future = future = self._client.submit(
            remote.perform,
            self._token.name,
            step,
            key=f"{step.kind}-{step.job.folder}-{uuid.uuid4().hex}",
            workers=[address],
            resources={"GPU": 1} if step.kind == "build" and self._workers[address].declared_gpus else None,
        )

        def ended(_: Future) -> None:
            outcome: ModelResult | MigrateError
            try:
                outcome = future.result()
            except MigrateError as error:
                outcome = error
            except BaseException as error:
                outcome = _lost(step, first_line(error))
            with self._lock:
                if task.future is future:
                    self._tasks.remove(task)
                    task.done(outcome)

        future.add_done_callback(ended)

    def check(self, running: dict[str, int]) -> None:
        again = "What is finished is kept: run the same command again."
        if (now := time.monotonic()) - self._checked >= 2:
            self._checked = now
            if self._client.status == "closed":
                raise ConversionError("the connection to the scheduler was lost.", again)
            with suppress(OSError):
                if self._client.status == "running":
                    self._survey()
                    self._take_back()
            if self._client.status == "running" and all(self._able(kind) for kind, count in running.items() if count):
                self._last_able = now
            elif now - self._last_able > PATIENCE:
                raise ConversionError(f"for {PATIENCE} s there has been no worker that can do the rest.", again)
        with self._lock:
            self._place()

    def _take_back(self) -> None:
        """A step waits for its own worker for ever, so it is withdrawn when that has gone."""
        with self._lock:
            for task in list(self._tasks):
                if (future := task.future) is not None and task.address not in self._workers:
                    task.future = task.address = None
                    future.cancel()
                    if task.tries == MOST_TRIES:
                        self._tasks.remove(task)
                        task.done(_lost(task.step, f"{MOST_TRIES} workers were lost with it."))

    def close(self) -> None:
        with suppress(Exception):  # A worker that is not told ends its processes once they are idle.
            if self._client.status == "running":
                self._client.cancel([task.future for task in list(self._tasks) if task.future is not None])
                if self._workers:
                    self._client.run(remote.release, self._token.name, workers=list(self._workers), on_error="ignore")
        self._token.unlink(missing_ok=True)
        self._client.close()


def _lost(step: Step, cause: str) -> ModelResult:
    return step.failure(LOST, f"the cluster did not finish it: {cause}\n  Run the batch again.")
