"""Store what an output folder remembers between runs. Each file is replaced in one step, or not at all."""

from __future__ import annotations

import errno
import json
import mmap
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from migrate.bundle.folder import sha256
from migrate.bundle.replacing import copy_permissions
from migrate.errors import InputError
from migrate.frontends.detect import detect
from migrate.frontends.read import model_files

STATE = ".trt-migrate"
FORMAT_VERSION = 1
SETTLED = 2.0
"""After this many seconds a further change to a file is sure to change its time stamp."""


def model_file(output: Path, folder: str, suffix: str) -> Path:
    return output / STATE / "models" / f"{folder.replace('/', '%')}.{suffix}"


def write_whole(path: Path, text: str, encoding: str = "utf-8") -> None:
    """Replace a file in one step. The caller holds the lock that covers `path`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            if path.is_file():
                copy_permissions(path, partial)
            file.write(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def store(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps({"format_version": FORMAT_VERSION, **content}))


def recall(path: Path) -> dict[str, Any]:
    """Read a stored file. It is empty if it is missing, damaged or of another version: the work is then done again."""
    with suppress(OSError, ValueError, AttributeError):
        content: dict[str, Any] = json.loads(path.read_bytes())
        if content.get("format_version") == FORMAT_VERSION:
            return content
    return {}


def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> AbstractContextManager[object]:
    """Hold a lock, which the system frees when its holder dies, however that happens."""
    lock = FileLock(path, preserve_lock_file=True)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        on_wait()
        held = lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        problem = f"the file system of {path.parent} has no locks, so runs could not be kept apart."
        raise InputError(problem, "Use another output folder, or mount this one with locking.") from error
    return held


class Fingerprints:
    """Hash files. A file is read again only if its size, inode or time stamps have changed."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._old: dict[str, Any] = recall(path).get("files", {}) if path else {}
        self._new: dict[str, Any] = {}

    def remembered(self, path: Path, what: str, compute: Callable[[Path], Any]) -> Any:
        status, key = path.stat(), f"{what}:{path}"
        stamp = [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
        known = self._new.get(key) or self._old.get(key)
        value = known[1] if known and known[0] == stamp else compute(path)
        if time.time() - status.st_ctime > SETTLED:
            self._new[key] = [stamp, value]
        return value

    def save(self) -> None:
        if self._path is not None and self._new != self._old:
            store(self._path, {"files": self._new})

    def file(self, path: Path) -> str:
        try:
            return str(self.remembered(path, "sha256", lambda path: sha256([path]))) if path.is_file() else "missing"
        except OSError as error:
            return f"unreadable: {error.strerror}"

    def tree(self, path: Path) -> Any:
        if not path.is_dir():
            return self.file(path)
        return {str(file.relative_to(path)): self.file(file) for file in path.rglob("*") if file.is_file()}

    def model(self, path: Path) -> Any:
        """Hash every file that the model's reader opens."""
        try:
            kind, found = detect(path)
            files = model_files(kind, found)
            if kind == "saved_model":
                return [self.tree(found / "assets"), *map(self.file, files)]
            if kind == "onnx":
                files += [found.parent / name for name in self.remembered(found, "weights", _external_weights)]
            return list(map(self.file, files))
        except (InputError, OSError) as error:
            return [str(error).replace(str(path), ""), self.file(path)]


def _external_weights(path: Path) -> list[str]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(b"location") < 0:  # A model that holds its weights may be gigabytes, and need not be parsed.
            return []
    try:
        from migrate.frontends.onnx_file import weight_files
    except ImportError:  # Only a cluster's workers need onnx.
        return sorted(os.listdir(path.parent))
    return weight_files(path)
