"""Keep the reference's inner values in the bundle, so that a machine without TensorFlow can diagnose."""

from __future__ import annotations

import dataclasses
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from migrate.bundle import replacing as folders
from migrate.bundle.folder import Bundle
from migrate.bundle.ownership import INDEX
from migrate.errors import InputError, first_line
from migrate.validation.arrays import Tensors

FORMAT_VERSION = 1
FOLDER = "diagnosis/reference"


@dataclass
class Origin:
    """A tensor of the original model that depends on its inputs."""

    node: str
    op: str
    parents: list[str]
    depth: int
    """The most nodes that lie between an input and it."""
    peak: float = 0.0
    """Its largest finite magnitude in the stored samples."""


@dataclass(frozen=True)
class Anchor:
    """A tensor of the ONNX graph that should hold what a tensor of the original holds."""

    origin: str
    dtype: str


@dataclass
class Stored:
    graph: str
    """The fingerprint of the ONNX graph that the anchors belong to."""
    origins: dict[str, Origin]
    anchors: dict[str, dict[str, Anchor]] = field(default_factory=dict)
    """By the name of the sample's file, then by the ONNX tensor."""
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, bundle: Bundle, graph: str) -> Stored | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored: Stored = TypeAdapter(cls).validate_json((bundle.path / FOLDER / INDEX).read_bytes())
            if (stored.format_version, stored.graph) == (FORMAT_VERSION, graph):
                return stored
        return None

    def write_index(self, folder: Path) -> None:
        (folder / INDEX).write_text(json.dumps(dataclasses.asdict(self)))

    def values(self, bundle: Bundle, sample: str) -> Tensors:
        """Return what each anchor should hold, in the ONNX graph's own order of axes."""
        path = bundle.path / FOLDER / Path(sample).name
        try:
            with np.load(path, allow_pickle=False) as arrays:
                return {name: arrays[f"arr_{index}"] for index, name in enumerate(self.anchors[sample])}
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{path} is damaged: {first_line(error)}", "Store it again:  trt-migrate diagnose BUNDLE --store"
            ) from error


@contextmanager
def replacing(folder: Path, owned: Callable[[Path], set[str]]) -> Iterator[Path]:
    """Yield a new folder whose files take the place of the `owned` ones in `folder`, once it is complete."""
    with folders.work_folder(folder) as new:
        yield new
        folders.replace(new, folder, owned(folder))
