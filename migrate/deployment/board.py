"""The pipeline's stage for --target: fit the graph, prove it again, and add what the board needs to the bundle."""

from __future__ import annotations

import dataclasses
import shlex
import shutil
from pathlib import Path

from migrate.bundle.folder import ONNX, Bundle
from migrate.bundle.report import Report
from migrate.commands.finish import require_match
from migrate.errors import ConversionError
from migrate.events import Journal
from migrate.pipeline.checking import Checker
from migrate.targets import Target
from rewrites.ir.graph import Graph
from rewrites.targets.fitting import fit

CHECKER, SCRIPT, ENGINE = "check.py", "trtexec.sh", "target.engine"
OLD_WORKSPACE = 1 << 28
"""8.2's trtexec allows only 16 MiB unless it is told otherwise. This much fits on a Jetson Nano."""


def for_target(graph: Graph, bundle: Bundle, journal: Journal) -> Graph:
    report = bundle.report
    if report.target is None:
        return graph
    target = Target.parse(report.target)
    with journal.stage("target"):
        fitted, changed = fit(graph, target)
        types = {value.name: value.dtype.name for value in (*fitted.inputs, *fitted.outputs)}
        for specs in (report.inputs, report.outputs):
            for index, spec in enumerate(specs):
                if types[spec.name] != spec.dtype:
                    journal.warn(f"{target} has no {spec.dtype} binding: {spec.name!r} is {types[spec.name]} instead.")
                    specs[index] = dataclasses.replace(spec, dtype=types[spec.name])
        checker = Checker(list(bundle.samples()), report.criteria, bundle.path)
        checker(fitted)
        if checker.cannot_run:
            raise ConversionError(f"the model for {target} cannot be checked: {checker.cannot_run}")
        report.comparisons, report.ops["final"] = checker.comparisons, fitted.op_counts()
        problem = f"in the form for {target}, the model's values differ from {report.reference}'s."
        require_match(checker.comparisons, problem, "Before 10, TensorRT has no integers above 32 bits.")
    if changed:
        listed = ", ".join(f"{number} {op}" for op, number in sorted(changed.items()))
        journal.note(f"Spelled anew for {target}, at opset {fitted.opset}: {listed}.")
    journal.note(f"{target} was not run here. To build and prove the engine there, run:  python3 {CHECKER}")
    write_board_files(bundle, target)
    return fitted


def write_board_files(bundle: Bundle, target: Target, libraries: tuple[str, ...] = ()) -> None:
    shutil.copyfile(Path(__file__).with_name(CHECKER), bundle.path / CHECKER)
    (bundle.path / SCRIPT).write_text(
        f"#!/bin/sh\n# Build with {target}. Then validate:  python3 {CHECKER} --engine {ENGINE}\n"
        'cd "$(dirname "$0")" || exit\nPATH="$PATH:/usr/src/tensorrt/bin"\n'
        f'exec {shlex.join(trtexec_line(bundle.report, target, libraries))} "$@"\n',
        encoding="utf-8",
    )
    (bundle.path / SCRIPT).chmod(0o755)


def trtexec_line(report: Report, target: Target, libraries: tuple[str, ...] = ()) -> list[str]:
    words = ["trtexec", f"--onnx={ONNX}", f"--saveEngine={ENGINE}"]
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
    if target.version < (10, 0):
        words += {"fp16": ["--fp16"], "int8": ["--int8", "--fp16"]}.get(report.precision, [])
    elif target.version < (11, 0):
        words.append("--stronglyTyped")
    words += ["--noTF32"] * (report.precision != "tf32")
    return words + [f"--{'plugins' if target.version < (10, 0) else 'staticPlugins'}={path}" for path in libraries]
