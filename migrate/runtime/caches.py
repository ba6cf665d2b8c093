"""TensorRT's caches, kept between runs: compiled kernels for TensorRT-RTX, and layer timings for `tensorrt`.

A cache only saves time, so one that cannot be read or written is done without.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Optional

VARIABLE = "TRT_MIGRATE_CACHE"
FORMAT = b"trt-migrate cache 1\n"
MOST_BYTES = 1 << 30


def _path(key: str) -> Optional[Path]:
    chosen = os.environ.get(VARIABLE, "")
    if chosen.lower() == "off":
        return None
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = hashlib.sha256(key.encode()).hexdigest()[:32]
    return Path(chosen or Path(home, "trt-migrate"), f"{name}.trt-cache")


def load(key: str) -> bytes:
    """Return the stored cache if its file is whole, else nothing."""
    path = _path(key)
    with suppress(OSError):
        if path is not None:
            stored = path.read_bytes()[len(FORMAT) :]
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                with suppress(OSError):
                    os.utime(path)
                return stored[32:]
    return b""


def save(key: str, data: bytes) -> None:
    """Store a cache. Those that were used longest ago make room."""
    path = _path(key)
    if path is None or not data:
        return
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, "new").write_bytes(FORMAT + hashlib.sha256(data).digest() + data)
            Path(folder, "new").replace(path)
        total = 0
        for file in sorted(path.parent.glob("*.trt-cache"), key=lambda file: -file.stat().st_mtime):
            total += file.stat().st_size
            if total > MOST_BYTES and file != path:
                file.unlink()
