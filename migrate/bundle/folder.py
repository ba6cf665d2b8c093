"""Read a bundle's files."""

import hashlib
import json
import os
import shlex
import tempfile
import zipfile
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence, Union

import numpy as np

from migrate.bundle import delta
from migrate.bundle.report import FORMAT_VERSION, Report, VariantRecord
from migrate.errors import InputError, first_line
from migrate.validation.arrays import Tensors
from migrate.validation.compare import Sample

ONNX, ENGINE, WEIGHTS, REPORT, PAGE = "model.onnx", "model.engine", "model.weights", "report.json", "report.html"
STATE, BOARD_ENGINE = "state.npz", "target.engine"
TIMINGS, BOARD_TIMINGS = "timing.cache", "target.cache"
FP32, FP32_WEIGHTS, PREPROCESS = "fp32.onnx", "fp32.weights", "preprocess.py"
PREFIXES = ("in:", "out:", "probe:")
AGAIN = "Copy the bundle again, or convert the model again."


class Bundle(NamedTuple):
    path: Path
    report: Report

    @staticmethod
    def open(path: Union[str, "os.PathLike[str]"]) -> "Bundle":
        folder = Path(path)
        if not (folder / REPORT).is_file():
            cause = f"has no {REPORT}" if folder.is_dir() else "is a file" if folder.exists() else "does not exist"
            raise InputError(
                f"{folder} is not a bundle: it {cause}.", "Name the folder that `trt-migrate convert` wrote."
            )
        with _reading(folder / REPORT):
            plain = json.loads((folder / REPORT).read_text(encoding="utf-8-sig"))
            if plain["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{folder} was written by a newer trt-migrate.", "Upgrade trt-migrate on this machine."
                )
            return Bundle(folder, Report.from_json(plain))

    def usable(self) -> "Bundle":
        if self.report.failed:
            advice = "Mend the cause that its report gives, and convert again."
            raise InputError(f"{self.path} is the record of a failed run.", advice)
        return self

    @property
    def onnx_path(self) -> Path:
        return self.path / ONNX

    @property
    def engine_path(self) -> Path:
        return self.path / ENGINE

    def engine_for(self, library: str) -> Path:
        """Return model.engine or, if another TensorRT built that, the engine that check.py has built here."""
        is_own = self.report.engine is not None and self.report.engine.library == library
        for name in (ENGINE, BOARD_ENGINE) if is_own else (BOARD_ENGINE, ENGINE):
            if (self.path / name).is_file():
                return self.path / name
        raise InputError(f"{self.path} has no engine.", f"Build it:  {next_command(self.path)}")

    def file(self, name: str) -> Path:
        """Return a file that the report names. A report from elsewhere cannot point outside its folder."""
        with _reading(self.path / REPORT):
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise ValueError(f"it names {name!r}, which is outside the bundle")
        return self.path / name

    @contextmanager
    def whole(self, variant: VariantRecord, near: Path) -> Iterator[Path]:
        """Yield a variant's ONNX file. A delta is expanded for that time, in a temporary folder inside `near`."""
        path = self.file(variant.file)
        if path.suffix != delta.SUFFIX:
            yield path
            return
        with tempfile.TemporaryDirectory(prefix=".variant.partial-", dir=str(near)) as folder:
            with _reading(path):
                delta.expand(path, {v.name: self.file(v.file) for v in self.report.candidates}, Path(folder, ONNX))
            yield Path(folder, ONNX)

    def model_hash(self) -> str:
        return model_hash(self.path)

    def samples(self) -> Iterator[Sample]:
        if not self.report.samples:
            raise InputError(f"{self.path} holds no samples to validate against.", "Convert the model again.")
        return map(self._sample, self.report.samples)

    def sequence(self) -> Iterator[Sample]:
        return map(self._sample, self.report.sequence)

    def _sample(self, name: str) -> Sample:
        with _reading(self.path / name), np.load(str(self.file(name)), allow_pickle=False) as stored:
            sample = Sample(*({k[len(p) :]: stored[k] for k in stored.files if k.startswith(p)} for p in PREFIXES))
            if not sample.outputs:
                raise ValueError("it holds no outputs")
            return sample

    def first_state(self) -> Tensors:
        if not self.report.state:
            return {}
        with _reading(self.path / STATE), np.load(str(self.path / STATE), allow_pickle=False) as stored:
            return {name: stored[name] for name in self.report.state}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}.", AGAIN) from error


def next_command(bundle: Path) -> str:
    return f"trt-migrate build {shlex.quote(str(bundle))}"


def model_hash(folder: Path) -> str:
    """Hash model.onnx, and its weights where they are in a file of their own."""
    return sha256([path for path in (folder / ONNX, folder / WEIGHTS) if path.exists()])


def sha256(paths: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            for block in iter(lambda: file.read(1 << 20), b""):
                digest.update(block)
    return digest.hexdigest()
