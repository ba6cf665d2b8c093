"""Run steps on dask.distributed. The workers see the models and the output folder under the same paths."""

from __future__ import annotations

import functools
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import Client, Future, WorkerPlugin

from migrate.errors import ConversionError, InputError, MigrateError, first_line
from migrate.zoo import ledger, machine
from migrate.zoo.jobs import ModelResult
from migrate.zoo.local import Done
from migrate.zoo.machine import Machine
from migrate.zoo.nursery import Tell
from migrate.zoo.steps import LOST, Bench, Step

GPU, CONVERTER, SLOT = "GPU", "trt-migrate-converter", "trt-migrate-slot"
CONNECT_SECONDS, PATIENCE = 15, 120
"""How long to wait for the scheduler, and for a worker that can take the work."""


class Offer(WorkerPlugin):
    """Makes each worker, also one that joins later, declare what it can do."""

    name = "trt-migrate"

    async def setup(self, worker: Any) -> None:
        here = machine.describe()
        slots = min(worker.state.nthreads, machine.default_jobs(None))
        offers = {SLOT: slots, CONVERTER: slots * here.converts, GPU: here.gpus}
        declared = worker.state.total_resources
        await worker.set_resources(**{name: count for name, count in offers.items() if count and name not in declared})


@functools.cache
def _bench() -> Bench:
    """One for each worker process. Its servers end when that process does."""
    return Bench()


def perform(step: Step) -> ModelResult:
    return _bench().perform(step, lambda stage: None)


def _look(paths: list[Path]) -> tuple[Machine, list[Path]]:
    return machine.describe(), [path for path in paths if not path.exists()]


class Cluster:
    def __init__(self, address: str, output: Path, zoo: Path, converts: bool) -> None:
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot reach a Dask scheduler at {address}: {first_line(error)}",
                "Start one with `dask scheduler`, and give the address that it prints.",
            ) from error
        self._futures: set[Future] = set()
        self._checked = self._last_able = time.monotonic()
        try:
            self._survey(output, zoo, converts)
        except BaseException:
            self.close()
            raise

    def _survey(self, output: Path, zoo: Path, converts: bool) -> None:
        token = output / ledger.STATE / f"token-{uuid.uuid4().hex}"
        token.touch()
        try:
            self._client.wait_for_workers(1, PATIENCE)
            self._client.register_plugin(Offer())
            found = self._client.run(_look, [token, zoo])
        except TimeoutError:
            raise ConversionError("the scheduler has no workers.", "Start some:  dask worker ADDRESS") from None
        except Exception as error:
            raise ConversionError(
                f"the cluster cannot run trt-migrate: {first_line(error)}",
                "Install the same trt-migrate and Dask on the scheduler and on every worker.",
            ) from error
        finally:
            token.unlink()
        self._workers = self._list_workers()
        self._needs = {"convert": CONVERTER, "build": GPU if self._offering(GPU) else SLOT}
        self._machines = {
            kind: [found[address][0] for address in self._offering(need) if address in found]
            for kind, need in self._needs.items()
        }
        own = machine.installed_versions().get("trt-migrate")
        for address, (there, missing) in found.items():
            if token in missing or (missing and (there.converts or not converts)):
                raise InputError(
                    f"the worker {address} cannot see {output if token in missing else zoo}.",
                    "Put the models and the output folder on a file system that all machines mount at the same path.",
                )
            if there.versions.get("trt-migrate") != own:
                raise ConversionError(f"the worker {address} has another trt-migrate.", f"Install {own} there.")
        if converts and not self._offering(CONVERTER):
            raise ConversionError("no worker has TensorFlow.", "Start one from the full install of trt-migrate.")

    def _list_workers(self) -> dict[str, dict[str, float]]:
        workers = self._client.scheduler_info(n_workers=-1).get("workers", {})
        return {address: worker["resources"] for address, worker in workers.items()}

    def _offering(self, resource: str) -> list[str]:
        return [address for address, resources in self._workers.items() if resources.get(resource)]

    def machines(self, kind: str) -> list[Machine]:
        return self._machines[kind]

    def has_room(self, kind: str, running: dict[str, int]) -> bool:
        """One more than can run, so that no worker idles, and few enough that a late worker gets its share."""
        return running[kind] <= sum(resources.get(self._needs[kind], 0) for resources in self._workers.values())

    def submit(self, step: Step, tell: Tell, done: Done) -> None:
        future = self._client.submit(
            perform,
            step,
            key=f"{step.kind}-{step.job.folder}-{uuid.uuid4().hex}",
            resources={SLOT: 1, self._needs[step.kind]: 1},
            priority=int(step.kind == "build"),
        )

        def ended(_: Future) -> None:
            try:
                done(future.result())
            except MigrateError as error:
                done(error)
            except BaseException as error:
                done(step.failure(LOST, f"the cluster did not finish it: {first_line(error)}\n  Run the batch again."))
            self._futures.discard(future)

        self._futures.add(future)
        future.add_done_callback(ended)

    def check(self, running: dict[str, int]) -> None:
        if (now := time.monotonic()) - self._checked < 2:
            return
        self._checked, again = now, "What is finished is kept: run the same command again."
        with suppress(OSError):
            self._workers = self._list_workers() if self._client.status == "running" else {}
        if self._client.status == "closed":
            raise ConversionError("the connection to the scheduler was lost.", again)
        if all(self._offering(self._needs[kind]) for kind, count in running.items() if count):
            self._last_able = now
        elif now - self._last_able > PATIENCE:
            raise ConversionError(f"for {PATIENCE} s there has been no worker that can do the rest.", again)

    def close(self) -> None:
        self._client.close()
