"""Add what a machine without trt-migrate needs to a bundle: check.py with the runtime's source, and trtexec's line."""

from __future__ import annotations

import shlex
import zipfile
from collections.abc import Sequence
from pathlib import Path

from migrate.bundle.folder import BOARD_ENGINE, ONNX
from migrate.bundle.report import Report
from migrate.targets import OLD_WORKSPACE, Target
from migrate.validation.arrays import TOLERANCES

CHECKER, RUNTIME, SCRIPT = "check.py", "runtime.zip", "trtexec.sh"
PACKAGE = Path(__file__).parents[1]
MODULES = """
    errors events targets system/__init__ system/processes runtime/* runtime/backends/*
    validation/__init__ validation/arrays validation/compare validation/detections validation/limits validation/strength
    bundle/__init__ bundle/delta bundle/folder bundle/integrity bundle/old_engine
    bundle/plain bundle/report bundle/verdict
""".split()
"""They must run on Python 3.6 with NumPy 1.13."""
EXPORTS = """\
from migrate.errors import ConversionError, InputError, MigrateError, MismatchError
from migrate.runtime.engine import Engine
"""
LAUNCHER = f'''\
#!/usr/bin/env python3
"""Build and validate this bundle's engine: see --help. A program runs that engine with `from check import Engine`."""

import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
if not os.path.isfile(os.path.join(HERE, "{RUNTIME}")):
    print("Error: {RUNTIME} is not beside {CHECKER}.\\n  Copy the whole bundle.", file=sys.stderr)
    sys.exit(2)
sys.path.insert(0, os.path.join(HERE, "{RUNTIME}"))

from migrate import Engine
from migrate.runtime.checker import main

if __name__ == "__main__":
    sys.exit(main(HERE))
'''


def runtime_sources() -> list[Path]:
    return sorted(path for pattern in MODULES for path in PACKAGE.glob(f"{pattern}.py"))


def write_board_files(folder: Path, report: Report, libraries: Sequence[str] = ()) -> None:
    sources = {path.relative_to(PACKAGE.parent).as_posix(): path.read_bytes() for path in runtime_sources()}
    with zipfile.ZipFile(folder / RUNTIME, "w") as archive:
        for name, source in {"migrate/__init__.py": EXPORTS.encode(), **sources}.items():
            undated = zipfile.ZipInfo(name)  # So that two conversions give the same bytes.
            archive.writestr(undated, source, zipfile.ZIP_DEFLATED)
    _write_program(folder / CHECKER, LAUNCHER)
    write_trtexec_script(folder, report, libraries)


def write_trtexec_script(folder: Path, report: Report, libraries: Sequence[str] = ()) -> None:
    target = Target(Target.parse(report.made_for).version)
    words = trtexec_line(report, target, libraries)
    _write_program(
        folder / SCRIPT,
        f"#!/bin/sh\n# Build with {target}. Then validate:  python3 {CHECKER} --engine {BOARD_ENGINE}\n"
        + f"# --fp16 lets trtexec run the fp32 layers in fp16 too. {CHECKER} alone keeps them.\n" * ("--fp16" in words)
        + f'cd "$(dirname "$0")" || exit\nPATH="$PATH:/usr/src/tensorrt/bin"\nexec {shlex.join(words)} "$@"\n',
    )


def _write_program(path: Path, text: str) -> None:
    path.unlink(missing_ok=True)  # It may be a link to the file of the bundle being replaced.
    path.write_text(text, encoding="utf-8")
    path.chmod(path.stat().st_mode | (path.stat().st_mode & 0o444) >> 2)


def trtexec_line(report: Report, target: Target, libraries: Sequence[str] = ()) -> list[str]:
    words = ["trtexec", f"--onnx={ONNX}", f"--saveEngine={BOARD_ENGINE}"]
    ranged = [spec for spec in report.inputs if -1 in spec.shape]
    for end in ("min", "opt", "max") if ranged else ():
        shapes = [
            (f"'{spec.name}'" if ":" in spec.name else spec.name, "x".join(map(str, getattr(spec, f"{end}_shape"))))
            for spec in ranged
        ]
        words.append(f"--{end}Shapes=" + ",".join(f"{name}:{shape}" for name, shape in shapes))
    if target.version < (8, 4):
        words.append(f"--workspace={max((report.workspace or OLD_WORKSPACE) >> 20, 1)}")
    elif report.workspace is not None:
        words.append(f"--memPoolSize=workspace:{max(report.workspace >> 20, 1)}")
    precision = (report.chosen or report).precision
    if target.is_weakly_typed:
        # A source that computes in float16 is converted as fp32, and held to the fp16 tolerance.
        is_half_source = report.precision != "auto" and report.criteria.tolerance.ties == TOLERANCES["fp16"].ties
        words += ["--fp16"] * (precision == "fp16" or is_half_source or "fp16" in getattr(report.chosen, "name", ""))
        words += ["--int8"] * ("DequantizeLinear" in report.ops.get("final", ()))
    elif target.version < (11, 0):
        words.append("--stronglyTyped")
    words += ["--noTF32"] * (not report.chosen.allows_tf32 if report.chosen else precision != "tf32")
    return words + [f"--{'plugins' if target.version < (10, 0) else 'staticPlugins'}={path}" for path in libraries]
