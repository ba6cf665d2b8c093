"""Read tar and zip archives without trusting them."""

from __future__ import annotations

import gzip
import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from migrate.errors import InputError, first_line

SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
MOST_MEMBERS = 100_000
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def is_archive(path: Path) -> bool:
    return SUFFIX.search(path.name) is not None and path.is_file()


def unpack(archive: Path, folder: Path, most_bytes: int) -> None:
    """Write the plain files, and nothing else: no links, devices, owners or permissions."""

    def write(name: PurePosixPath, file: IO[bytes]) -> None:
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as written:
                shutil.copyfileobj(file, written)
        except (FileExistsError, IsADirectoryError, NotADirectoryError):
            raise InputError(f"{archive} holds {str(name)!r} both as a file and as a folder.") from None

    read(archive, most_bytes, write)


def read(archive: Path, most_bytes: int, use: Callable[[PurePosixPath, IO[bytes]], Any]) -> dict[PurePosixPath, Any]:
    """Return what `use` makes of each plain file. Neither format reads a member past its declared size."""
    with archive.open("rb") as start:
        members = _zip(archive) if start.read(2) == b"PK" else _tar(archive)
    total, results = 0, {}
    try:
        for count, (text, size, file) in enumerate(members, 1):
            name, total = PurePosixPath(text.replace("\\", "/")), total + size
            if name.is_absolute() or ".." in name.parts:
                raise InputError(f"{archive} holds {text!r}, which points outside the archive.", "Do not unpack it.")
            if total > most_bytes:
                advice = "If you trust it, raise --max-unpacked."
                raise InputError(f"{archive} unpacks to more than {most_bytes:,} bytes.", advice)
            if count > MOST_MEMBERS:
                raise InputError(f"{archive} holds more than {MOST_MEMBERS:,} files.", "Unpack the model yourself.")
            if file is not None and name.parts:
                results[name] = use(name, file)
    except DAMAGE as error:
        problem = f"{archive} is damaged, encrypted or no archive: {first_line(error)}"
        raise InputError(problem, "Download it again.") from None
    return results


def _zip(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    with zipfile.ZipFile(archive) as opened:
        for info in opened.infolist():
            if info.is_dir() or stat.S_ISLNK(info.external_attr >> 16):
                yield info.filename, 0, None
            else:
                with opened.open(info) as file:
                    yield info.filename, info.file_size, file


def _tar(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    with tarfile.open(archive, "r:*") as opened:
        for info in opened:
            yield info.name, max(info.size, 0), opened.extractfile(info) if info.isreg() else None
