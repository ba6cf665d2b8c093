"""The files that every kind of deployment has: templates, and the bundle that its engine is built from."""

from __future__ import annotations

import hashlib
import re
import shutil
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from migrate.bundle.folder import AGAIN, ONNX, PAGE, REPORT, STATE, TIMINGS, WEIGHTS, Bundle
from migrate.bundle.report import TensorSpec
from migrate.deployment.board import write_board_files
from migrate.errors import InputError

TEMPLATES = Path(__file__).with_name("templates")
BUILDER = "build_engine.py"


def quoted(text: str) -> str:
    """Return a string literal that C++ and protobuf's text format both read as the UTF-8 bytes of `text`."""
    raw = text.encode("utf-8", "backslashreplace")
    return '"' + re.sub(rb"[^\w ./:,;'()=+-]", lambda found: b"\\%03o" % found[0][0], raw).decode() + '"'


def render(template: str, folder: Path, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quoted"] = quoted
    write(folder / Path(template).name, environment.get_template(f"{template}.jinja").render(values).encode())


def copy_templates(folder: Path, *names: str) -> None:
    for name in names:
        shutil.copyfile(TEMPLATES / name, folder / Path(name).name)


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def as_bound(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Samples have TensorFlow's types, and a binding may have another."""
    return np.asarray(array, spec.dtype)


def padded_outputs(bundle: Bundle) -> list[str]:
    return [spec.name.removesuffix("_shape") for spec in bundle.report.outputs if not spec.source]


def engine_stem(bundle: Bundle) -> str:
    """Name an engine after its model and ranges, so that one built for an earlier deployment is never loaded."""
    report = bundle.report
    ranges = [
        (spec.name, spec.min_shape, spec.opt_shape, spec.max_shape, list(spec.profiles)) for spec in report.inputs
    ]
    return "model-" + hashlib.sha256(repr((report.onnx_sha256, report.precision, ranges)).encode()).hexdigest()[:8]


def carry(bundle: Bundle, folder: Path) -> None:
    """Copy what check.py needs to build and validate an engine."""
    report = bundle.report
    needed = [REPORT, ONNX, *report.samples, *report.sequence, *(variant.file for variant in report.candidates)]
    optional = [name for name in (PAGE, WEIGHTS, STATE, TIMINGS) if (bundle.path / name).exists()]
    for name in dict.fromkeys(needed + optional):
        source = bundle.file(name)
        if not source.is_file():
            raise InputError(f"{source} is missing.", AGAIN)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
    write_board_files(folder, report)


def keep_private(folder: Path, bundle: Bundle) -> None:
    """The subfolders hold the bundle's weights and samples, so nobody reads them who could not read the bundle."""
    allowed = bundle.path.stat().st_mode | 0o7700
    for inner in (path for path in folder.iterdir() if path.is_dir()):
        inner.chmod(inner.stat().st_mode & allowed & 0o7777)
