"""The three kinds of labels. Each has one entry for each sample, in the data set's order."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeAlias

import numpy as np

from migrate.errors import InputError
from migrate.frontends.detect import decode
from migrate.samples.arrays import require_content


@dataclass(frozen=True)
class ClassLabels:
    task: ClassVar[str] = "classification"
    typed: Sequence[str]
    """Numbers or names."""
    place: Callable[[int], str]
    """Where a sample's label stands, for messages."""
    folders: Sequence[str] = ()
    """The class folders, empty ones included."""


@dataclass(frozen=True)
class BoxLabels:
    task: ClassVar[str] = "detection"
    file: Path
    categories: Mapping[int, str]
    sizes: np.ndarray
    """Each image's width and height, or zeros."""
    boxes: np.ndarray
    """Rows of sample, category, left, top, width, height and whether it is a crowd, sorted by sample."""
    starts: np.ndarray
    """The first row of each sample, and the end."""

    def of(self, index: int) -> np.ndarray:
        return self.boxes[self.starts[index] : self.starts[index + 1], 1:]


@dataclass(frozen=True)
class MaskLabels:
    task: ClassVar[str] = "segmentation"
    count: int
    read: Callable[[int], np.ndarray]
    place: Callable[[int], str]


Labels: TypeAlias = ClassLabels | BoxLabels | MaskLabels


def read_text(path: Path) -> str:
    require_content(path)
    text = decode(path.read_bytes()).lstrip("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise InputError(f"{path} is no text file.", "Save it as text, in UTF-8.")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def composed(name: str) -> str:
    """Return a name in one form, whether it comes from a text, from macOS, or from a folder in an ASCII locale."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def some(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:5])) + f" and {len(names) - 5:,} more" * (len(names) > 5)
