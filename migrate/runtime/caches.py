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
FORMAT = b"trt-migrate cache 2\n"
MOST_BYTES = 1 << 30


def _path(key: str) -> Optional[Path]:
    chosen = os.environ.get(VARIABLE, "")
    if chosen.lower() == "off":
        return None
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = hashlib.sha256(key.encode()).hexdigest()[:32]
    return Path(chosen or Path(home, "trt-migrate"), f"{name}.trt-cache")


def _header(key: str, data: bytes) -> bytes:
    return FORMAT + hashlib.sha256(key.encode() + data).digest()


def read(path: Path, key: str) -> bytes:
    """Return a file's cache if it is whole and was stored under this key, else nothing."""
    with suppress(OSError):
        stored, size = path.read_bytes(), len(_header(key, b""))
        if stored[:size] == _header(key, stored[size:]):
            return stored[size:]
    return b""


def write(path: Path, key: str, data: bytes) -> None:
    with suppress(OSError), tempfile.TemporaryDirectory(prefix=".partial-", dir=str(path.parent)) as folder:
        Path(folder, "new").write_bytes(_header(key, data) + data)
        Path(folder, "new").replace(path)


def load(key: str) -> bytes:
    """Return this machine's cache for the key."""
    path = _path(key)
    if path is None:
        return b""
    with suppress(OSError):
        os.utime(path)
    return read(path, key)


def save(key: str, data: bytes) -> None:
    """Store a cache on this machine. Those that were used longest ago make room."""
    path = _path(key)
    if path is None or not data:
        return
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        write(path, key, data)
        total = 0
        for file in sorted(path.parent.glob("*.trt-cache"), key=lambda file: -file.stat().st_mtime):
            total += file.stat().st_size
            if total > MOST_BYTES and file != path:
                file.unlink()
