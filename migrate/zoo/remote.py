"""These functions run on a Dask worker. Each batch has its own processes there, which end with it."""

from __future__ import annotations

import threading
from collections import Counter
from pathlib import Path

from migrate.zoo import machine
from migrate.zoo.jobs import ModelResult
from migrate.zoo.pool import Pool
from migrate.zoo.steps import Step

IDLE_SECONDS = 60
"""After this long without work the processes end, in case their batch was killed."""
_pools: dict[str, Pool] = {}
_started: Counter[str] = Counter()
_ended: Counter[str] = Counter()
_lock = threading.Lock()


def look(paths: list[Path]) -> tuple[machine.Machine, list[Path]]:
    """Describe this machine, and list the paths that it cannot see."""
    return machine.describe(), [path for path in paths if not path.exists()]


def perform(batch: str, step: Step) -> ModelResult:
    with _lock:
        pool = _pools[batch] = _pools.get(batch) or Pool()
        _started[batch] += 1
    try:
        return pool.perform(step)
    finally:
        with _lock:
            _ended[batch] += 1
            timer = threading.Timer(IDLE_SECONDS, release, (batch, _ended[batch]))
        timer.daemon = True
        timer.start()


def release(batch: str, steps: int | None = None) -> None:
    """End a batch's processes. With `steps`, that happens only if it has started no more than so many."""
    with _lock:
        if batch in _pools and steps in (None, _started[batch]):
            _pools.pop(batch).close()
