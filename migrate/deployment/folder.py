"""Move what `deploy` has made into the user's folder. It replaces only its own, unchanged files."""

import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from migrate.bundle import replacing
from migrate.bundle.folder import sha256
from migrate.bundle.ownership import OccupiedError, entries
from migrate.bundle.plain import from_plain, to_plain
from migrate.errors import InputError
from migrate.events import Log

RECORD, FORMAT_VERSION = "deployment.json", 1


class Engine(NamedTuple):
    """What build_engine.py builds. Both paths are relative to the folder."""

    bundle: str
    file: str


class Record(NamedTuple):
    format_version: int = FORMAT_VERSION
    to: str = ""
    engines: Mapping[str, Engine] = {}
    """By the model's name."""
    files: Mapping[str, str] = {}
    """The SHA-256 of each file as it was written."""


def publish(
    destination: Path, to: str, fill: Callable[[Path], Mapping[str, Engine]], inputs: Collection[Path], log: Log
) -> Record:
    """Let `fill` write a folder, and merge that into `destination`. The other models of a Triton repository stay."""
    if destination.exists() and not destination.is_dir():
        raise OccupiedError(f"the output {destination} is a file.", "Name a folder with -o.")
    real, protected = destination.resolve(), [path.resolve() for path in inputs]
    _require_outside([real], protected)
    try:
        _earlier(destination, to)
        with replacing.work_folder(real) as new:
            engines = fill(new)
            written = {name: sha256([new / name]) for name in sorted(entries(new))}
            earlier = _earlier(destination, to)
            others = {name: engine for name, engine in earlier.engines.items() if name not in engines}
            others = others if to == "triton" else {}
            theirs = {name: digest for name, digest in earlier.files.items() if Path(name).parts[0] in others}
            found = {name: _digest(real, name) for name in (written.keys() | earlier.files.keys()) - theirs.keys()}
            own = {name for name, digest in found.items() if digest and digest == earlier.files.get(name)}
            same = {name for name, digest in written.items() if found[name] == digest}
            foreign = {name for name in written if found[name] is not None} - own - same
            edited = {name for name in foreign if written[name] == earlier.files.get(name)}
            _require_free(destination, sorted(foreign - edited), earlier)
            _require_outside([real / name for name in (written.keys() | own) - same - edited], protected)
            for name in sorted(edited):
                log.note(f"{destination / name} keeps your changes.")
            files = {**theirs, **{name: digest for name, digest in written.items() if name not in same - own}}
            record = Record(to=to, engines={**others, **engines}, files=files)
            (new / RECORD).write_text(json.dumps(to_plain(record), indent=1), encoding="utf-8")
            replacing.replace(new, real, own | {RECORD}, untouched=same | edited)
    except OSError as error:
        raise InputError(
            f"cannot write {destination}: {error.strerror or error} ({error.filename or destination}).",
            "Check the path, its permissions and the free space, or use another folder.",
        ) from error
    return record


def _earlier(folder: Path, to: str) -> Record:
    if not os.path.lexists(path := folder / RECORD):
        return Record()
    try:
        record: Record = from_plain(Record, json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        record = Record()
    if not record.to or not all(Path(name).parts for name in record.files):
        raise OccupiedError(f"{path} is damaged, or is not trt-migrate's.", "Name another folder with -o.")
    if record.format_version > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a newer trt-migrate.", "Upgrade trt-migrate on this machine.")
    if record.to != to:
        raise OccupiedError(f"{folder} holds the files for {record.to}.", "Name another folder with -o.")
    return record


def _digest(folder: Path, name: str) -> str | None:
    """Return a plain file's hash, None if its place is free, or "" if something else is in the way."""
    path, parents = folder / name, [folder / parent for parent in Path(name).parents][:-1]
    if any(parent.is_symlink() or parent.is_file() for parent in parents):
        return ""
    if not os.path.lexists(path):
        return None
    return sha256([path]) if path.is_file() and not path.is_symlink() else ""


def _require_free(folder: Path, taken: list[str], earlier: Record) -> None:
    if taken:
        causes = (f"{name} {'was changed' if name in earlier.files else 'is in the way'}" for name in taken[:5])
        listed = "; ".join(causes) + "; ..." * (len(taken) > 5)
        raise OccupiedError(
            f"deploy would overwrite what it did not write in {folder}: {listed}.",
            "Nothing was written. Move those files, or name another folder with -o.",
        )


def _require_outside(paths: Collection[Path], inputs: Collection[Path]) -> None:
    for source in (source for source in inputs if any(path.is_relative_to(source) for path in paths)):
        raise OccupiedError(f"the output would change {source}, which is an input.", "Name another folder with -o.")
