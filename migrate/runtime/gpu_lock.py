"""Take turns on a GPU, across processes: any number may run engines on it, and one that times has it to itself."""

from __future__ import annotations

import fcntl
import functools
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from migrate.runtime import cuda


def open_lock(name: str) -> int:
    """A lock file that every user of this machine can open."""
    path = Path(tempfile.gettempdir(), f"trt-migrate-gpu-{name}.lock")
    try:  # It may belong to another user, and Linux then refuses O_CREAT in a shared folder.
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        lock = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT)
        with suppress(OSError):
            os.fchmod(lock, 0o444)
        return lock


def gpu_id(index: int) -> str:
    return bytes(cuda.call("cuDeviceGetUuid", cuda.call("cuDeviceGet", index)).bytes).hex()


@contextmanager
def _turn(mode: int) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # Without locks the results are the same, and only a timing may suffer.
            stack.callback(os.close, gate := open_lock(f"{gpu_id(0)}-gate"))
            stack.callback(os.close, room := open_lock(f"{gpu_id(0)}-room"))
            fcntl.flock(gate, fcntl.LOCK_EX)  # Held while waiting, so that newcomers cannot keep a timer out for ever.
            fcntl.flock(room, mode)
            fcntl.flock(gate, fcntl.LOCK_UN)
        yield


running = functools.partial(_turn, fcntl.LOCK_SH)
alone = functools.partial(_turn, fcntl.LOCK_EX)
