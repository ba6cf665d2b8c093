"""Write a bundle beside its destination, and move it into place once it is whole."""

from __future__ import annotations

import errno
import itertools
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from migrate.bundle import ownership
from migrate.bundle import replacing as folders
from migrate.bundle.folder import PAGE, REPORT, Bundle
from migrate.bundle.ownership import entries
from migrate.bundle.report import Report
from migrate.bundle.writing import write_report
from migrate.errors import InputError, MigrateError

Stamps = dict[str, tuple[int, int, int]]
"""By a file's name, what changes when it is written or replaced."""


@dataclass(frozen=True)
class Outcome:
    report: Report
    page: Callable[[Bundle], str]
    error: MigrateError | None = None


def publish(
    destination: Path, fill: Callable[[Path], Outcome], *, update: bool = False, inputs: Collection[Path] = ()
) -> Report:
    """Let `fill` write a folder, which becomes `destination` or, if it returns an error, `destination.failed`.

    With `update` it starts as the destination's files, hard-linked: replace them, never write into them.
    A folder that holds any of the run's `inputs` is left as it is.
    """
    typed = destination
    try:
        for path in _inside(destination, inputs):
            problem = f"the output folder {destination} holds {path}, and would be replaced."
            raise ownership.OccupiedError(problem, "Name another with -o.")
        if not update:
            ownership.require_replaceable(destination)
        destination = destination.resolve()
        with folders.work_folder(destination) as new:
            before = _stamps(destination) if update else {}
            for name in before:
                _link_or_copy(destination / name, new / name)
            linked, foreign = _stamps(new), before.keys() - ownership.of_bundle(destination)
            outcome = fill(new)
            folders.remove(new, foreign & _unchanged(new, linked))
            if outcome.error is not None:
                with suppress(OSError, InputError):  # The failure itself matters more than its record.
                    outcome.error.failed_dir = _keep_failure(new, outcome, destination, inputs)
                raise outcome.error
            report = _finish(new, outcome, destination, before, linked)
        for failed in itertools.takewhile(os.path.lexists, _failed_folders(destination)):
            with suppress(OSError):
                if ownership.record(failed) and _is_spent(failed, inputs):
                    folders.remove(failed, ownership.of_bundle(failed))
                    for name in (*ownership.SUBFOLDERS, "."):
                        with suppress(OSError):
                            (failed / name).rmdir()
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = "a part of that path is a file" if error.errno in (errno.EEXIST, errno.ENOTDIR) else error.strerror
        raise InputError(
            f"cannot write {typed}: {cause or error}.",
            ("Free some space" if full else "Check the path and its permissions") + ", or use another folder.",
        ) from error
    return report


def write_record(folder: Path, outcome: Outcome) -> Report:
    """Write the report of a bundle in a work folder, where every file is its own. A diagnosis lists its own files."""
    files = sorted(name for name in entries(folder) | {REPORT, PAGE} if not name.startswith("diagnosis/"))
    bundle = Bundle(folder, outcome.report._replace(files=files))
    write_report(bundle, outcome.page(bundle))
    return bundle.report


def _finish(new: Path, outcome: Outcome, destination: Path, before: Stamps, linked: Stamps) -> Report:
    warnings = list(outcome.report.warnings)
    for name in sorted(((entries(new) | {REPORT, PAGE}) & entries(destination)) - ownership.of_bundle(destination)):
        spare = ownership.spare_name(destination / name).relative_to(destination)
        warnings.append(f"The {name} that was here is no file of this bundle. It is kept as {spare}.")
    report = write_record(new, replace(outcome, report=outcome.report._replace(warnings=warnings)))
    # What was saved during an update is newer than its link, unless another run has replaced the whole bundle.
    same = _unchanged(destination, before)
    was_edited = REPORT in same and same != entries(destination) | before.keys()
    untouched = _unchanged(new, linked) | (entries(destination) - before.keys() - entries(new))
    folders.replace(new, destination, ownership.of_bundle(destination), untouched if was_edited else ())
    return report


def _keep_failure(new: Path, outcome: Outcome, destination: Path, inputs: Collection[Path]) -> Path:
    write_record(new, outcome)
    failed = next(f for f in _failed_folders(destination) if not os.path.lexists(f) or _is_spent(f, inputs))
    if failed.exists():  # It shows no more than either folder did.
        mode = stat.S_IMODE(failed.stat().st_mode & new.stat().st_mode)
        for folder in (failed, new):
            with suppress(OSError):
                folder.chmod(mode)
    folders.inherit_permissions(new, destination)
    folders.replace(new, failed, ownership.of_bundle(failed))
    return failed


def _failed_folders(destination: Path) -> Iterator[Path]:
    yield destination.with_name(f"{destination.name}.failed")
    yield from (destination.with_name(f"{destination.name}.failed-{number}") for number in itertools.count(2))


def _is_spent(folder: Path, inputs: Collection[Path]) -> bool:
    """Tell whether a folder holds only the record of a failed run, none of which this run reads."""
    if folder.is_symlink() or not folder.is_dir() or _inside(folder, inputs):
        return False
    is_failure = ownership.record(folder).get("status") in ("failed", "mismatch")
    return entries(folder) <= (ownership.of_bundle(folder) if is_failure else set())


def _inside(folder: Path, paths: Collection[Path]) -> list[Path]:
    real = os.path.realpath(folder)
    return [path for path in paths if Path(os.path.realpath(path)).is_relative_to(real)]


def _stamps(folder: Path) -> Stamps:
    found = {}
    for name in entries(folder):
        with suppress(FileNotFoundError):
            status = (folder / name).lstat()
            found[name] = status.st_ino, status.st_size, status.st_mtime_ns
    return found


def _unchanged(folder: Path, earlier: Stamps) -> set[str]:
    return {name for name, stamp in _stamps(folder).items() if earlier.get(name) == stamp}


def _link_or_copy(source: Path, target: Path) -> None:
    """The user's files come along too, since an edited model.onnx may keep its weights in one."""
    if source.is_symlink() or source.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target, follow_symlinks=False)
        except OSError:
            shutil.copy2(source, target, follow_symlinks=False)
