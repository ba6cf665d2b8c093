"""The output folder: its files, and reading and writing them. `staging` makes it appear whole or not at all."""

from __future__ import annotations

import hashlib
import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from migrate.bundle.report import FORMAT_VERSION, Report, from_plain
from migrate.errors import InputError, first_line
from migrate.validation.compare import Tensors

ONNX, ENGINE, WEIGHTS, REPORT, PAGE = "model.onnx", "model.engine", "model.weights", "report.json", "report.html"
STATE = "state.npz"


@dataclass
class Sample:
    """One set of inputs, with what the reference computes from it."""

    inputs: Tensors
    outputs: Tensors
    probes: Tensors = field(default_factory=dict)


@dataclass
class Bundle:
    path: Path
    report: Report
    engine_results: tuple[int, Tensors] | None = None
    """A sample's number and what the engine gave for it in this run, for the page to show."""

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Bundle:
        folder = Path(path)
        if not (folder / REPORT).is_file():
            problem = (
                f"it has no {REPORT}" if folder.is_dir() else "it is a file" if folder.exists() else "it does not exist"
            )
            raise InputError(
                f"{folder} is not a bundle: {problem}.", "Name the folder that `trt-migrate convert` wrote."
            )
        try:
            plain = json.loads((folder / REPORT).read_text(encoding="utf-8-sig"))
            if plain["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{folder} was written by a newer trt-migrate.", "Upgrade trt-migrate on this machine."
                )
            return cls(folder, from_plain(Report, plain))
        except (ValueError, KeyError, TypeError) as error:
            raise _damaged(folder / REPORT, error) from error

    @property
    def onnx_path(self) -> Path:
        return self.path / ONNX

    @property
    def engine_path(self) -> Path:
        return self.path / ENGINE

    def file(self, name: str) -> Path:
        """A file that the report names. A report from elsewhere cannot point outside its folder."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise _damaged(self.path / REPORT, ValueError(f"it names {name!r}, which is outside the bundle"))
        return self.path / name

    def model_hash(self, name: str = ONNX) -> str:
        """Covers the weights too, where they are in a file of their own."""
        return sha256([path for path in (self.file(name), self.path / WEIGHTS) if path.exists()])

    def samples(self) -> Iterator[Sample]:
        if not self.report.samples:
            raise InputError(f"{self.path} holds no samples to validate against.", "Convert the model again.")
        return self._read(self.report.samples)

    def sequence(self) -> Iterator[Sample]:
        return self._read(self.report.sequence)

    def first_state(self) -> Tensors:
        if not self.report.state:
            return {}
        try:
            with np.load(self.path / STATE, allow_pickle=False) as stored:
                return {name: stored[name] for name in self.report.state}
        except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise _damaged(self.path / STATE, error) from error

    def _read(self, names: Sequence[str]) -> Iterator[Sample]:
        for name in names:
            try:
                with np.load(self.file(name), allow_pickle=False) as stored:
                    kinds = ("in:", "out:", "probe:")
                    sample = Sample(
                        *({k.removeprefix(kind): stored[k] for k in stored if k.startswith(kind)} for kind in kinds)
                    )
                if not sample.outputs:
                    raise ValueError("it holds no outputs")
            except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
                raise _damaged(self.path / name, error) from error
            yield sample

    def write_samples(self, samples: Sequence[Sample]) -> None:
        self.report.samples = [f"samples/{index:03}.npz" for index in range(len(samples))]
        self._write(self.report.samples, samples)

    def write_state(self, first: Tensors, sequence: Sequence[Sample]) -> None:
        self.report.state = list(first)
        self.report.sequence = [f"sequence/{index:03}.npz" for index in range(len(sequence))]
        with zipfile.ZipFile(self.path / STATE, "w") as archive:  # np.savez takes no array that is called "file".
            for name, value in first.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, value, allow_pickle=False)
        self._write(self.report.sequence, sequence)

    def _write(self, names: Sequence[str], samples: Sequence[Sample]) -> None:
        for name, sample in zip(names, samples, strict=True):
            (self.path / name).parent.mkdir(exist_ok=True)
            sides = {"in": sample.inputs, "out": sample.outputs, "probe": sample.probes}
            arrays = {f"{kind}:{key}": value for kind, side in sides.items() for key, value in side.items()}
            np.savez(self.path / name, allow_pickle=False, **arrays)

    def write_report(self) -> None:
        from migrate.report import html

        for name, text in ((REPORT, self.report.to_json()), (PAGE, html.render(self))):
            (self.path / name).unlink(missing_ok=True)  # It may be a link to the file of the bundle being replaced.
            (self.path / name).write_text(text, encoding="utf-8", errors="backslashreplace")


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged: {first_line(error)}.", "Copy the bundle again, or convert the model again.")


def sha256(paths: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
