"""Measure this machine's cores, memory and GPUs."""

from __future__ import annotations

import fcntl
import importlib.util
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from migrate.runtime.cuda import find_gpu
from migrate.runtime.gpu_lock import open_lock
from migrate.versions import installed_versions

USUAL_MEMORY = 2 << 30
"""A job without a limit is taken to need this much."""
CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Machine:
    versions: dict[str, str]
    converts: bool
    gpu: str | None
    gpus: int
    slots: int
    """It runs this many steps at once."""


def describe(slots: int | None = None) -> Machine:
    converts, name = importlib.util.find_spec("tensorflow") is not None, gpu.name if (gpu := find_gpu()) else None
    return Machine(installed_versions(), converts, name, len(gpu_ids()), slots or default_jobs(None))


def _container(*names: str) -> list[int]:
    """Read the numbers in a container's limit files, of either cgroup version. There are none without a limit."""
    with suppress(OSError, ValueError):
        numbers = [int(word) for name in names for word in (CGROUP / name).read_text().split()]
        return numbers if min(numbers) > 0 else []
    return []


def cores() -> int:
    quota = _container("cpu.max") or _container("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    usable = len(os.sched_getaffinity(0))
    return min(usable, math.ceil(quota[0] / quota[1])) if quota else usable


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *_container("memory.max"), *_container("memory/memory.limit_in_bytes")])


def default_memory_limit() -> int:
    return total_memory() * 4 // 5


def memory_in_use(pid: int) -> Iterator[int]:
    """Yield the resident bytes of a process and its descendants. To list those reads all of /proc, so that is rare."""
    family = [psutil.Process(pid)]
    for count in itertools.count(1):
        total = 0
        with suppress(psutil.Error):
            family = family if count % 5 else [family[0], *family[0].children(recursive=True)]
        for process in family:
            with suppress(psutil.Error):
                total += process.memory_info().rss
        yield total


def default_jobs(memory_each: int | None) -> int:
    free = min(psutil.virtual_memory().available, total_memory())
    return max(1, min(cores(), free // (memory_each or USUAL_MEMORY)))


def gpu_ids() -> list[str]:
    return gpu.uuids() if (gpu := find_gpu()) else []


@contextmanager
def one_gpu(ids: list[str], check: Callable[[], None]) -> Iterator[str | None]:
    """Wait for a GPU that no job of any run on this machine holds. Yield its CUDA_VISIBLE_DEVICES, if that is needed.

    `check` is called while waiting, and may raise.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(ids))))).split(",")
    with ExitStack() as stack:
        locks = list(map(open_lock, ids))
        for lock in locks:
            stack.callback(os.close, lock)
        while (free := next((i for i, lock in enumerate(locks) if _take(lock)), None)) is None and ids:
            check()
            time.sleep(0.05)
        yield visible[free].strip() if free is not None and len(ids) > 1 else None


def _take(lock: int) -> bool:
    """filelock cannot do this: other users own these files, and may have made them read-only."""
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
