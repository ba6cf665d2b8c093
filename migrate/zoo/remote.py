"""What runs on a Dask worker. Each batch has its own processes there, which end with it."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from pathlib import Path

from migrate.zoo import machine
from migrate.zoo.jobs import ModelResult
from migrate.zoo.pool import Pool
from migrate.zoo.steps import Step

IDLE_SECONDS = 60
"""After this long without work the processes end, in case their batch was killed."""


@dataclass
class _Use:
    pool: Pool = field(default_factory=Pool)
    started: int = 0
    ended: int = 0


_uses: dict[str, _Use] = {}
_lock = threading.Lock()


def look(paths: list[Path]) -> tuple[machine.Machine, int, list[Path]]:
    """Describe this machine, how many models it has room for, and which of the paths it cannot see."""
    return machine.describe(), machine.default_jobs(None), [path for path in paths if not path.exists()]


def perform(batch: str, step: Step) -> ModelResult:
    with _lock:
        use = _uses[batch] = _uses.get(batch) or _Use()
        use.started += 1
    try:
        return use.pool.perform(step)
    finally:
        with _lock:
            use.ended += 1
            timer = threading.Timer(IDLE_SECONDS, release, (batch, use.ended))
        timer.daemon = True
        timer.start()


def release(batch: str, steps: int | None = None) -> None:
    """End a batch's processes. With `steps`, that happens only if it has started no more than so many."""
    with _lock:
        if batch not in _uses or steps not in (None, _uses[batch].started):
            return
        use = _uses.pop(batch)
    use.pool.close()
