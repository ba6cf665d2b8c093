"""Run steps on dask.distributed. The workers see the models and the output folder under the same paths.

The cluster may be shared, so nothing is registered with it: the schedule chooses a worker for each step.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from distributed import Client, Future

from migrate.errors import ConversionError, InputError, MigrateError, first_line
from migrate.system.processes import Tell
from migrate.versions import installed_versions
from migrate.zoo import ledger, remote
from migrate.zoo.jobs import ModelResult
from migrate.zoo.machine import Machine
from migrate.zoo.schedule import PATIENCE, RUN_AGAIN
from migrate.zoo.steps import Step

CONNECT_SECONDS, SURVEY_SECONDS = 15, 2
INSTALL = "Install the same trt-migrate and Dask on the scheduler and on the workers."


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
        self._workers: dict[str, Machine] = {}
        self._listed: dict[str, Any] = {}
        self._futures: dict[Future, str] = {}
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
        if not self.machines("convert" if self._converts else "build"):
            lack = ConversionError("no worker has TensorFlow.", "Start one from the full install of trt-migrate.")
            raise problems[0] if problems else lack

    def _survey(self) -> list[MigrateError]:
        """Forget the workers that have gone, and look at the new ones. Return why some are of no use."""
        self._surveyed, problems = time.monotonic(), []
        listed = self._client.scheduler_info(n_workers=-1).get("workers", {})
        self._workers = {address: worker for address, worker in self._workers.items() if address in listed}
        for future, address in self._futures.copy().items():
            if address not in listed:  # The step would wait for that worker for ever.
                future.cancel()
        new, paths = sorted(listed.keys() - self._listed.keys()), [self._token, self._zoo]
        answers = self._client.run(remote.look, paths, workers=new, on_error="return") if new else {}
        self._listed = {address: listed[address] for address in listed if address in answers or address not in new}
        for address, answer in answers.items():
            if problem := self._problem(address, answer):
                problems.append(problem)
                self._note(f"A worker is left out: {' '.join(str(problem).split())}")
            else:
                slots, gpus = min(listed[address]["nthreads"], answer[0].slots), self._declared_gpus(address)
                self._workers[address] = replace(answer[0], slots=slots, gpus=gpus or answer[0].gpus)
        return problems

    def _declared_gpus(self, address: str) -> int:
        """Return the resource GPU that a worker was started with, which other users' tasks count too."""
        return int(self._listed.get(address, {}).get("resources", {}).get("GPU", 0))

    def _problem(self, address: str, answer: tuple[Machine, list[Path]] | BaseException) -> MigrateError | None:
        if isinstance(answer, BaseException):
            return ConversionError(f"the worker {address} cannot run trt-migrate: {first_line(answer)}", INSTALL)
        there, missing = answer
        if self._token in missing or (missing and (there.converts or not self._converts)):
            return InputError(
                f"the worker {address} cannot see {self._output if self._token in missing else self._zoo}.",
                "Put the models and the output folder on a file system that all machines mount at the same path.",
            )
        if there.versions.get("trt-migrate") != (own := installed_versions().get("trt-migrate")):
            return ConversionError(f"the worker {address} has another trt-migrate.", f"Install {own} there.")
        return None

    def machines(self, kind: str) -> dict[str, Machine]:
        if self._client.status == "closed":
            raise ConversionError("the connection to the scheduler was lost.", RUN_AGAIN)
        if self._client.status == "running" and time.monotonic() - self._surveyed >= SURVEY_SECONDS:
            with suppress(OSError):
                self._survey()
        return {
            address: worker
            for address, worker in (self._workers.items() if self._client.status == "running" else ())
            if (worker.converts if kind == "convert" else worker.gpus or not self._needs_gpu)
        }

    def perform(self, step: Step, tell: Tell) -> ModelResult | None:
        future = self._client.submit(
            remote.perform,
            self._token.name,
            step,
            key=f"{step.kind}-{step.job.folder}-{uuid.uuid4().hex}",
            workers=[step.address],
            resources={"GPU": 1} if step.kind == "build" and self._declared_gpus(step.address) else None,
        )
        self._futures[future] = step.address
        try:
            result: ModelResult = future.result()
        except MigrateError:
            raise
        except BaseException as error:
            return step.lost(first_line(error)) if step.address in self._workers else None
        finally:
            del self._futures[future]
        return result

    def close(self) -> None:
        with suppress(Exception):  # A worker that is not told ends its processes once they are idle.
            if self._client.status == "running":
                self._client.cancel(list(self._futures.copy()))
                if self._workers:
                    self._client.run(remote.release, self._token.name, workers=list(self._workers), on_error="ignore")
        self._token.unlink(missing_ok=True)
        self._client.close()
