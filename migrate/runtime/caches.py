"""TensorRT's caches, kept between runs: compiled kernels for TensorRT-RTX, and layer timings for `tensorrt`.

A cache only saves time, so one that cannot be read or written is done without.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from migrate.runtime import cuda
from migrate.runtime.backends import installed as library

VARIABLE = "TRT_MIGRATE_CACHE"
FORMAT = b"trt-migrate cache 1\n"
MOST_BYTES = 1 << 30


def _path(key: str) -> Path | None:
    chosen = os.environ.get(VARIABLE, "")
    if chosen.lower() == "off":
        return None
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = hashlib.sha256(f"{library.describe()} {cuda.gpu_name()} {key}".encode()).hexdigest()[:32]
    return Path(chosen or Path(home, "trt-migrate"), f"{name}.trt-cache")


def load(key: str) -> bytes:
    """Nothing, unless the file is whole."""
    with suppress(OSError):
        if (path := _path(key)) is not None:
            stored = path.read_bytes().removeprefix(FORMAT)
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                with suppress(OSError):
                    os.utime(path)
                return stored[32:]
    return b""


def save(key: str, data: bytes) -> None:
    """The caches that were used longest ago make room."""
    if (path := _path(key)) is None or not data:
        return
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, "new").write_bytes(FORMAT + hashlib.sha256(data).digest() + data)
            Path(folder, "new").replace(path)
        total = 0
        for file in sorted(path.parent.glob("*.trt-cache"), key=lambda file: -file.stat().st_mtime):
            if (total := total + file.stat().st_size) > MOST_BYTES and file != path:
                file.unlink()
