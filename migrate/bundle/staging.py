"""Write a bundle beside its destination, and move it into place once it is whole."""

from __future__ import annotations

import errno
import itertools
import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from migrate.bundle import ownership
from migrate.bundle import replacing as folders
from migrate.bundle.folder import PAGE, REPORT, Bundle
from migrate.bundle.ownership import entries
from migrate.bundle.report import Report
from migrate.errors import InputError, MigrateError, MismatchError

Stamps = dict[str, tuple[int, int, int]]
"""By a file's name, what changes when it is written or replaced."""


@contextmanager
def staged(
    destination: Path, report: Report, *, update: bool = False, inputs: Collection[Path] = ()
) -> Iterator[Bundle]:
    """Yield a bundle to fill, which becomes `destination`, or `destination.failed` if the run fails.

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
            bundle, before = Bundle(new, report), _stamps(destination) if update else {}
            for name in before:
                _link_or_copy(destination / name, new / name)
            linked, foreign = _stamps(new), before.keys() - ownership.of_bundle(destination)
            try:
                yield bundle
            except MigrateError as error:
                if not isinstance(error, InputError):
                    with suppress(OSError, InputError):  # The failure itself matters more than its record.
                        folders.remove(new, foreign & _unchanged(new, linked))
                        _keep_failure(bundle, destination, error, inputs)
                raise
            folders.remove(new, foreign & _unchanged(new, linked))
            _finish(bundle, destination, before, linked)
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


def write_record(bundle: Bundle) -> None:
    """Write the report of a bundle in a work folder, where every file is its own. A diagnosis lists its own files."""
    bundle.report.files = sorted(n for n in entries(bundle.path) | {REPORT, PAGE} if not n.startswith("diagnosis/"))
    bundle.write_report()


def _finish(bundle: Bundle, destination: Path, before: Stamps, linked: Stamps) -> None:
    owned = ownership.of_bundle(destination)
    for name in sorted(((entries(bundle.path) | {REPORT, PAGE}) & entries(destination)) - owned):
        spare = ownership.spare_name(destination / name).relative_to(destination)
        bundle.report.warnings.append(f"The {name} that was here is no file of this bundle. It is kept as {spare}.")
    write_record(bundle)
    # What was saved during an update is newer than its link, unless another run has replaced the whole bundle.
    same = _unchanged(destination, before)
    was_edited = REPORT in same and same != entries(destination) | before.keys()
    untouched = _unchanged(bundle.path, linked) | (entries(destination) - before.keys() - entries(bundle.path))
    folders.replace(bundle.path, destination, ownership.of_bundle(destination), untouched if was_edited else ())
    bundle.path = destination


def _keep_failure(bundle: Bundle, destination: Path, error: MigrateError, inputs: Collection[Path]) -> None:
    bundle.report.status = "mismatch" if isinstance(error, MismatchError) else "failed"
    bundle.report.verdict = str(error)
    write_record(bundle)
    failed = next(f for f in _failed_folders(destination) if not os.path.lexists(f) or _is_spent(f, inputs))
    if failed.exists():  # It shows no more than either folder did.
        mode = stat.S_IMODE(failed.stat().st_mode & bundle.path.stat().st_mode)
        for folder in (failed, bundle.path):
            with suppress(OSError):
                folder.chmod(mode)
    folders.inherit_permissions(bundle.path, destination)
    folders.replace(bundle.path, failed, ownership.of_bundle(failed))
    error.failed_dir = failed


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
