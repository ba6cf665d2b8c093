"""Refuse, from its headers alone, a Keras file that would unpack to far more than its size or read other files."""

from __future__ import annotations

import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO

from migrate.errors import InputError

MOST_UNPACKED = 1 << 30
MOST_GROWTH = 4
"""A file may unpack to `MOST_UNPACKED`, or to this many times its size. Trained weights barely compress."""
MOST_TEXT = 1 << 26
SAVE_AGAIN = "If you trust it, load it in Keras and save it again with model.save(), which writes one plain file."


def check_packed(path: Path) -> None:
    """Refuse a file that unpacks to too much. A damaged file passes, since its reader says more about it."""
    limit = max(MOST_UNPACKED, MOST_GROWTH * path.stat().st_size)
    damage = (OSError, EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)
    if not zipfile.is_zipfile(path):
        with suppress(*damage), path.open("rb") as file:
            _require(path, "it", _array_bytes(path, file), limit)
        return
    with suppress(*damage), zipfile.ZipFile(path) as archive:
        members, arrays = archive.infolist(), 0
        _require(path, "it", sum(member.file_size for member in members), limit)
        for member in members:
            if member.filename.endswith(".json"):
                _require(path, f"its {member.filename!r}", member.file_size, MOST_TEXT)
            elif member.filename.endswith(".h5"):
                with suppress(*damage), archive.open(member) as inner:
                    arrays += _array_bytes(path, inner)
            elif member.filename.endswith(".npz"):
                with suppress(*damage), archive.open(member) as inner, zipfile.ZipFile(inner) as nested:
                    arrays += sum(item.file_size for item in nested.infolist())
        _require(path, "it", arrays, limit)


def _require(path: Path, what: str, size: int, limit: int) -> None:
    if size > limit:
        sizes = f"{what} unpacks to {size >> 20:,} MiB, and the limit is {limit >> 20:,} MiB"
        raise InputError(f"{path} is too large to open: {sizes}.", SAVE_AGAIN)


def _array_bytes(path: Path, file: IO[bytes]) -> int:
    """Return the size of an HDF5 file's arrays once they are read."""
    import h5py

    total = 0
    with h5py.File(file, "r") as root:
        links: list[tuple[str, object]] = []
        root.visititems_links(lambda name, link: links.append((name, link)))
        outside = [name for name, link in links if isinstance(link, h5py.ExternalLink)]
        for name, _ in () if outside else links:
            if isinstance(item := root.get(name), h5py.Dataset):
                total += (item.size or 0) * item.dtype.itemsize
                outside += [name] if item.external or item.is_virtual else []
    if outside:
        raise InputError(f"{path} takes {outside[0]!r} from another file, which a model may not read.", SAVE_AGAIN)
    return total
