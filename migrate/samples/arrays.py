"""Read NumPy files, whole or a row at a time, and give their values the model's type."""

from __future__ import annotations

import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from migrate.errors import InputError, first_line, suggest
from migrate.frontends.model import engine_name

T = TypeVar("T")
SUFFIXES = (".npz", ".npy")
UNNAMED = "arr_0"
LABEL_KEYS = ("labels", "label", "y", "targets", "target", "masks", "mask")


@dataclass(frozen=True)
class Stack:
    """An array whose first axis may number the samples. Only the row that is asked for is in memory."""

    shape: tuple[int, ...]
    dtype: np.dtype
    row: Callable[[int], np.ndarray]

    @staticmethod
    def of(array: np.ndarray) -> Stack:
        return Stack(array.shape, array.dtype, lambda index: np.array(array[index]))

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 0


def split_key(typed: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Read FILE.npz:KEY, or any other path."""
    stem, found, key = os.fspath(typed).partition(".npz:")
    return (Path(f"{stem}.npz"), key) if found and not os.path.exists(typed) else (Path(typed), None)


def require_content(path: Path) -> None:
    try:
        with path.open("rb") as file:
            head = file.read(32)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from error
    if not head:
        raise InputError(f"{path} is empty.", "Copy or save it again.")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data.", "Fetch the real file:  git lfs pull")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        is_foreign = "pickle" in str(error) or "Python objects" in str(error)
        cause = "it is not a plain NumPy file" if is_foreign else first_line(error)
        advice = "Save the inputs with numpy.savez(path, NAME=array)."
        raise InputError(f"cannot read {path}: {cause}.", advice) from error


def load(path: Path, key: str | None = None) -> Any:
    """Return an .npy file's array, or an .npz file's arrays by name."""
    require_content(path)
    with _reading(path):
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded) if key is None else loaded[key]


def stacks(source: Any) -> dict[str, Stack]:
    """Open FILE.npy, FILE.npz, FILE.npz:KEY, an array or a mapping of arrays. One without a name is `UNNAMED`."""
    if not isinstance(source, str | os.PathLike):
        named = source if isinstance(source, Mapping) else {UNNAMED: source}
        try:
            return {name: Stack.of(np.asarray(value)) for name, value in named.items()}
        except ValueError as error:
            raise InputError(f"data is not an array: {first_line(error)}", "Give each input as one array.") from error
    path, key = split_key(source)
    require_content(path)
    with _reading(path):
        if isinstance(mapped := np.load(path, "r", allow_pickle=False), np.ndarray):
            return {UNNAMED: Stack(mapped.shape, mapped.dtype, lambda index: _mapped_row(path, index))}
        with mapped:
            names = list(mapped)
        if key is not None and key not in names:
            raise InputError(f"{path} has no array {key!r}.", suggest(key, names), f"It has {', '.join(names)}.")
        return {name: _member(path, name) for name in names} if key is None else {UNNAMED: _member(path, key)}


def _mapped_row(path: Path, index: int) -> np.ndarray:
    with _reading(path):  # A map that stayed open would keep every page that was read.
        return np.array(np.load(path, "r")[index])


def _member(path: Path, name: str) -> Stack:
    with zipfile.ZipFile(path) as archive:
        file = archive.open(name if name in archive.namelist() else f"{name}.npy")
    is_short = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if is_fortran or dtype.hasobject or not shape:
        return Stack.of(load(path, name))
    start, size = file.tell(), math.prod(shape[1:]) * dtype.itemsize

    def row(index: int) -> np.ndarray:
        with _reading(path):
            place = start + index * size
            for step in (*range(file.tell() if file.tell() <= place else 0, place, 1 << 20), place):
                file.seek(step)  # A seek reads what it skips, up to 16 MB at a time.
            return np.frombuffer(file.read(size), dtype).reshape(shape[1:])

    return Stack(shape, dtype, row)


def for_inputs(found: Mapping[str, T], names: Sequence[str]) -> dict[str, T] | None:
    """Pick each input's array by its name. A single input also takes the only array that holds no labels."""
    named = {engine_name(key): stack for key, stack in found.items()}
    if named.keys() >= set(names):
        return {name: named[name] for name in names}
    others = [stack for key, stack in found.items() if key.lower() not in LABEL_KEYS]
    return {names[0]: others[0]} if len(names) == len(others) == 1 else None


def typed(where: str, name: str, dtype: np.dtype, array: np.ndarray) -> np.ndarray:
    if dtype.kind not in "fiub":  # The export refuses such an input, and says where to cut.
        return array
    if array.dtype.kind not in {"f": "f", "b": "b"}.get(dtype.kind, "iu"):
        raise InputError(
            f"{where} gives {name!r} as {array.dtype}, and the model takes {dtype}.",
            f"Prepare the data as the model expects it, and save it as {dtype}.",
            "A stack of uint8 images can be prepared with --preprocess." * (array.dtype == np.uint8 and array.ndim > 1),
        )
    if not array.size:
        raise InputError(f"{where} gives {name!r} no values: its shape is {list(array.shape)}.", "Save it again.")
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    changed = np.isinf(result) != np.isinf(array) if dtype.kind == "f" else result != array
    if changed.any() or (array.any() and not result.any()):
        raise InputError(
            f"{where} gives {name!r} values that do not fit in {dtype}, the model's type.",
            f"They run from {array.min():g} to {array.max():g}. Scale them as the model expects.",
        )
    return result
