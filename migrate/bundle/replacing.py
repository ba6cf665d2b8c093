"""Put a finished folder in the place of an earlier one, keeping its permissions and the user's files."""

from __future__ import annotations

import ctypes
import glob
import os
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from migrate.bundle.folder import REPORT
from migrate.bundle.ownership import INDEX, entries, spare_name
from migrate.system import supervisor

RECORDS = (REPORT, INDEX)


@contextmanager
def work_folder(destination: Path) -> Iterator[Path]:
    """Yield an empty folder with the destination's permissions, inside a private and locked one on the same disk."""
    for left in work_folders(destination):  # Those of a killed run are no longer locked.
        with suppress(OSError):
            if (left / "locked").exists():
                with FileLock(left / "locked", blocking=False, preserve_lock_file=True):
                    shutil.rmtree(left)
    home = destination if _must_stay(destination) else destination.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_prefix(destination), dir=home) as name, ExitStack() as stack:
        supervisor.remove_after_crash(Path(name))
        with suppress(OSError):  # Some network file systems have no locks.
            stack.enter_context(FileLock(Path(name, "new"), preserve_lock_file=True))
            Path(name, "new").rename(Path(name, "locked"))
        (new := Path(name, "bundle")).mkdir()
        if destination.is_dir():
            copy_permissions(destination, new)
        yield new


def work_folders(destination: Path) -> list[Path]:
    patterns = (glob.escape(str(home / _prefix(destination))) + "*" for home in (destination, destination.parent))
    return [Path(name) for pattern in patterns for name in glob.glob(pattern)]


def _prefix(destination: Path) -> str:
    return f".{destination.name[:200]}.partial-"


def copy_permissions(source: Path, target: Path) -> None:
    """Give `target` the owner, group, access lists and mode of `source`, as far as the system allows."""
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    with suppress(OSError):
        os.chown(target, status.st_uid, -1)
    try:
        os.chown(target, -1, status.st_gid)
    except OSError:
        mode &= ~0o070 | (mode & 0o007) << 3  # Another group gets no more than everyone had.
    for name in ("system.posix_acl_access", "system.posix_acl_default"):
        with suppress(OSError, AttributeError):
            os.setxattr(target, name, os.getxattr(source, name))
    with suppress(OSError):  # FAT and some network file systems have no modes.
        target.chmod(mode)


def inherit_permissions(new: Path, earlier: Path) -> None:
    """Give each file and folder in `new` the permissions of its namesake in `earlier`."""
    for path in new.rglob("*"):
        old = earlier / path.relative_to(new)
        if old.exists() and not path.is_symlink() and old.is_dir() == path.is_dir() and not old.samefile(path):
            copy_permissions(old, path)


def replace(new: Path, destination: Path, owned: Collection[str], untouched: Collection[str] = ()) -> None:
    """Move the files of `new` to `destination`, where only the `owned` ones go. The `untouched` stay as they are.

    A folder that holds nothing else is swapped in one step. The user's files are never moved out of theirs.
    """
    inherit_permissions(new, destination)
    with _uninterrupted():
        if not destination.exists():
            shutil.move(new, destination)
        elif untouched or not _can_swap(new, destination) or entries(destination).difference(owned):
            _replace_files(new, destination, owned, untouched)
        else:
            old = _swap(new, destination)
            move_files(old, destination, entries(old).difference(owned))  # Those saved since the look above.


def remove(folder: Path, names: Collection[str]) -> None:
    """Delete these files, the records last, and the subfolders that this leaves empty."""
    for name in sorted(entries(folder).intersection(names), key=lambda name: name in RECORDS):
        (folder / name).unlink()
        for parent in list(Path(name).parents)[:-1]:
            with suppress(OSError):
                (folder / parent).rmdir()


def _replace_files(new: Path, destination: Path, owned: Collection[str], untouched: Collection[str]) -> None:
    """The record goes first and comes back last, so that it never describes a mixture."""
    going = set(owned).difference(untouched)
    remove(destination, going.intersection(RECORDS))
    remove(destination, going)
    move_files(new, destination, entries(new).difference(untouched))


def move_files(source: Path, destination: Path, names: Collection[str]) -> None:
    """Move files one by one. Whatever is in the way is kept under another name."""
    for name in sorted(names, key=lambda name: name in RECORDS):
        for parent in reversed(list(Path(name).parents)[:-1]):
            folder = destination / parent
            if folder.is_symlink() or folder.is_file():
                folder.rename(spare_name(folder))
            if not folder.exists():
                folder.mkdir()
                copy_permissions(source / parent, folder)
        if os.path.lexists(target := destination / name):
            target.rename(spare_name(target))
        shutil.move(source / name, target)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM while the old folder makes way for the new."""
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


def _can_swap(new: Path, destination: Path) -> bool:
    first, second = ((s.st_dev, s.st_uid, s.st_gid, s.st_mode) for s in (new.stat(), destination.stat()))
    return first == second and not _must_stay(destination) and not destination.is_symlink()


def _swap(new: Path, destination: Path) -> Path:
    """Swap two folders, atomically where the system can, and return where the old one is."""
    at_cwd, rename_exchange = -100, 2
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is not None and renameat2(at_cwd, bytes(new), at_cwd, bytes(destination), rename_exchange) == 0:
        return new
    old = destination.rename(new.with_name("old"))
    try:
        new.rename(destination)
    except BaseException:
        old.rename(destination)
        raise
    return old
