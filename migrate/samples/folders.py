"""List the files of a data folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from migrate.errors import InputError

LITTER = ("__MACOSX", "Thumbs.db", "desktop.ini")


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            entries = [entry for entry in found if not entry.name.startswith(".") and entry.name not in LITTER]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}.", "Check the path and its permissions.") from error
    return sorted(entries, key=lambda entry: entry.name)


def files_below(folder: str | Path, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield each file's path from the folder, in order. Links are followed, but not in a circle."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in visible(folder):
            if entry.is_dir():
                yield from (f"{entry.name}/{name}" for name in files_below(entry.path, (*above, real)))
            else:
                yield entry.name
