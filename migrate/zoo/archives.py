"""Read tar and zip archives without trusting them."""

from __future__ import annotations

import gzip
import lzma
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from migrate.errors import InputError, first_line

SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
MOST_MEMBERS = 100_000
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def is_archive(path: Path) -> bool:
    return SUFFIX.search(path.name) is not None and path.is_file()


def heads(archive: Path, most_bytes: int, length: int) -> dict[PurePosixPath, bytes]:
    """The first bytes of each file in the archive."""
    with _members(archive, most_bytes) as members:
        return {name: file.read(length) for name, file in members}


def unpack(archive: Path, folder: Path, most_bytes: int) -> None:
    """Write the plain files, and nothing else: no links, devices, owners or permissions."""
    with _members(archive, most_bytes) as members:
        for name, file in members:
            try:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                written = (folder / name).open("wb")
            except (FileExistsError, IsADirectoryError, NotADirectoryError):
                raise InputError(f"{archive} holds {str(name)!r} both as a file and as a folder.") from None
            with written:
                while block := file.read(1 << 20):
                    written.write(block)


@contextmanager
def _members(archive: Path, most_bytes: int) -> Iterator[Iterator[tuple[PurePosixPath, IO[bytes]]]]:
    """Both formats stop reading a member at its declared size, so the sum of those bounds what is unpacked."""

    def checked() -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
        total = 0
        for count, (text, size, file) in enumerate(_zip(archive) if is_zip else _tar(archive), 1):
            name, total = PurePosixPath(text.replace("\\", "/")), total + size
            if name.is_absolute() or ".." in name.parts:
                raise InputError(f"{archive} holds {text!r}, which points outside the archive.", "Do not unpack it.")
            if total > most_bytes:
                raise InputError(
                    f"{archive} unpacks to more than {most_bytes:,} bytes.", "If you trust it, raise --max-unpacked."
                )
            if count > MOST_MEMBERS:
                raise InputError(f"{archive} holds more than {MOST_MEMBERS:,} files.", "Unpack the model yourself.")
            if file is not None and name.parts:
                yield name, file

    with archive.open("rb") as start:
        is_zip = start.read(2) == b"PK"
    try:
        with closing(checked()) as members:  # type: ignore[type-var]
            yield members
    except DAMAGE as error:
        raise InputError(
            f"{archive} is damaged, encrypted or no archive: {first_line(error)}", "Download it again."
        ) from None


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
