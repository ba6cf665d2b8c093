"""Share a GPU across processes: any number may run engines on it, and one that times has it to itself."""

import fcntl
import os
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from typing import Iterator


def open_lock(name: str) -> int:
    """Open a lock file that every user of this machine can open."""
    path = os.path.join(tempfile.gettempdir(), f"trt-migrate-gpu-{name}.lock")
    try:  # It may belong to another user, and Linux then refuses O_CREAT in a shared folder.
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        lock = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT)
        with suppress(OSError):
            os.fchmod(lock, 0o444)
        return lock


@contextmanager
def gpu_lock(uuid: str, *, exclusive: bool = False) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # Without locks the results are the same, and only a timing may suffer.
            queue = open_lock(f"{uuid}-gate")
            stack.callback(os.close, queue)
            lock = open_lock(f"{uuid}-room")
            stack.callback(os.close, lock)
            fcntl.flock(queue, fcntl.LOCK_EX)  # Held while waiting, so that newcomers cannot keep a timer out for ever.
            fcntl.flock(lock, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            fcntl.flock(queue, fcntl.LOCK_UN)
        yield
