"""Write a bundle beside its destination and move it into place in one step."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import glob
import json
import os
import re
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from migrate import supervisor
from migrate.bundle import REPORT, Bundle
from migrate.errors import InputError, MigrateError, MismatchError
from migrate.report.record import Report

OWN_FILES = re.compile(
    r"model\.(onnx|engine|weights)|report\.(json|html)|samples|candidate-[\w-]+\.onnx|check\.py|trtexec\.sh|diagnosis"
    r"|state\.npz|sequence"
)
"""What a bundle may hold. A folder with anything else in it is never replaced."""
WORK_FOLDERS = ".*.partial-*"


def failed_folder(destination: Path) -> Path:
    return destination.with_name(destination.name + ".failed")


def check_destination(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"the output {folder} is a file.", "Name a new folder with -o.")
    names = sorted(entry.name for entry in folder.iterdir() if not entry.match(WORK_FOLDERS))
    foreign = [name for name in names if not OWN_FILES.fullmatch(name)] if _is_bundle(folder) else names
    if not foreign and (folder / "samples").is_dir():
        foreign = [f"samples/{p.name}" for p in (folder / "samples").iterdir() if not re.fullmatch(r"\d+\.npz", p.name)]
    if foreign:
        raise InputError(
            f"the output folder {folder} holds other files ({', '.join(foreign[:3])}{', ...' * (len(foreign) > 3)}).",
            "A bundle replaces its whole folder. Name a new or empty one with -o, or move those files.",
        )


def _is_bundle(folder: Path) -> bool:
    try:
        return {"format_version", "verdict"} <= set(json.loads((folder / REPORT).read_bytes()))
    except (OSError, ValueError, TypeError):
        return False


@contextmanager
def staged(destination: Path, report: Report, *, update: bool = False) -> Iterator[Bundle]:
    """A bundle to fill, which becomes `destination`, or `destination.failed` if the run fails.

    With `update` it starts as the destination's files, hard-linked: replace them, never write into them.
    """
    typed = destination
    try:
        if not update:
            check_destination(destination)
        destination = destination.resolve()
        with _work_folder(destination) as work:
            bundle = Bundle(work / "bundle", report)
            if update:
                unfinished = shutil.ignore_patterns(WORK_FOLDERS)
                shutil.copytree(destination, bundle.path, True, unfinished, _link_or_copy)
            else:
                bundle.path.mkdir()
            try:
                yield bundle
            except MigrateError as error:
                if not isinstance(error, InputError):
                    _keep_failure(bundle, destination, error)
                raise
            bundle.write_report()
            if not update:
                check_destination(destination)
            with _uninterrupted():
                _move_into_place(bundle.path, destination, update)
            bundle.path = destination
            with suppress(InputError, OSError):
                check_destination(failed_folder(destination))
                shutil.rmtree(failed_folder(destination), ignore_errors=True)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = "a part of that path is a file" if error.errno in (errno.EEXIST, errno.ENOTDIR) else error.strerror
        raise InputError(
            f"cannot write {typed}: {cause or error}.",
            ("Free some space" if full else "Check the path and its permissions") + ", or use another folder.",
        ) from error


def _keep_failure(bundle: Bundle, destination: Path, error: MigrateError) -> None:
    bundle.report.status = "mismatch" if isinstance(error, MismatchError) else "failed"
    bundle.report.verdict = str(error)
    with suppress(OSError, InputError):  # The failure itself matters more than its record.
        check_destination(failed_folder(destination))
        bundle.write_report()
        _move_into_place(bundle.path, failed_folder(destination), False)
        error.failed_dir = failed_folder(destination)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM while the old bundle makes way for the new."""
    caught: list[int] = []
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, lambda got, _: caught.append(got)))
        yield
    for held in caught[:1]:
        signal.raise_signal(held)


def _must_stay(folder: Path) -> bool:
    """A mount point, the current folder and one whose parent is read-only cannot be swapped for another."""
    return folder.is_dir() and (
        os.path.ismount(folder) or Path.cwd().is_relative_to(folder) or not os.access(folder.parent, os.W_OK)
    )


@contextmanager
def _work_folder(destination: Path) -> Iterator[Path]:
    """A locked folder on the destination's disk. Those that a killed run left behind are no longer locked, and go."""
    home = destination if _must_stay(destination) else destination.parent
    home.mkdir(parents=True, exist_ok=True)
    prefix = f".{destination.name[:200]}.partial-"
    for entry in home.glob(glob.escape(prefix) + "*"):
        with suppress(OSError), (entry / "locked").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(entry)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=home) as name, Path(name, "new").open("w") as lock:
        supervisor.remove_after_crash(Path(name))
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
            Path(name, "new").rename(Path(name, "locked"))
        yield Path(name)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _move_into_place(new: Path, destination: Path, update: bool) -> None:
    if not destination.exists():
        shutil.move(new, destination)
    elif _must_stay(destination) or new.stat().st_dev != destination.stat().st_dev:
        _replace_files(new, destination, update)
    elif not _exchange(new, destination):
        old = new.with_name("old")
        destination.rename(old)
        try:
            new.rename(destination)
        except BaseException:
            old.rename(destination)
            raise


def _replace_files(new: Path, destination: Path, update: bool) -> None:
    """For a folder that cannot be swapped. The report goes first and comes back last."""
    (destination / REPORT).unlink(missing_ok=True)
    for entry in destination.iterdir():
        if OWN_FILES.fullmatch(entry.name):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    for entry in sorted(new.iterdir(), key=lambda path: path.name == REPORT):
        if not update or OWN_FILES.fullmatch(entry.name):
            shutil.move(entry, destination / entry.name)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders atomically, where the system can."""
    at_cwd, rename_exchange = -100, 2
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return renameat2 is not None and renameat2(at_cwd, bytes(a), at_cwd, bytes(b), rename_exchange) == 0
