"""--precision auto: write every form of the model that might be the fastest, for `build` to measure on the target."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import suppress

from migrate.bundle import WEIGHTS, Bundle
from migrate.checking import Checker
from migrate.errors import ConversionError
from migrate.precision import fp16, int8
from migrate.precision.stage import Proven
from migrate.precision.trials import Trials
from migrate.report.journal import Journal
from migrate.targets.fitting import fit
from migrate.targets.releases import Target
from migrate.tuning import respelled, tune, usual_steps
from rewrites.core.graph import Graph
from rewrites.core.serialise import WeightFile, to_model
from rewrites.fuse.convolutions import merge_siblings

INT8_FROM = 0.03
"""INT8 is tried where the user gives data, and an atol of at least this."""
Form = tuple[str, str, Graph]
"""A candidate's name, its precision and its graph."""


def write_candidates(proven: Proven, default: Graph, bundle: Bundle, journal: Journal) -> None:
    """`default` is the proven fp32 graph as fitted to the target. It is model.onnx until a GPU has chosen."""
    report, weights = bundle.report, WeightFile(bundle.path / WEIGHTS)
    if not proven.is_telling(report.criteria):
        report.criteria = proven.strict
        journal.note("Within the fp16 tolerance no check could fail on these samples, so the fp32 tolerance applies.")
    tuned = tune(default, proven, bundle, journal)
    with journal.stage("precision"):
        weights.share(proven.graph)
        _write(("fp32", "fp32", tuned), bundle, weights)
        checker, seen = Checker(proven.samples, report.criteria, bundle.path), {("fp32", _fingerprint(tuned))}
        for name, precision, graph in _forms(proven, bundle):
            if (key := (precision, _fingerprint(graph))) in seen:
                continue
            seen.add(key)
            with suppress(ConversionError):  # The target may lack what only this form needs.
                fitted = graph if report.target is None else fit(graph, Target.parse(report.target))[0]
                if fitted is proven.graph or checker(fitted) is None:
                    _write((name, precision, fitted), bundle, weights)
    shutil.copyfile(bundle.file(report.candidates[0]["file"]), bundle.onnx_path)
    report.candidates[0]["chosen"] = True
    report.onnx_sha256 = bundle.model_hash()


def _forms(proven: Proven, bundle: Bundle) -> Iterator[Form]:
    trials, steps = Trials(proven.samples, bundle.report.criteria, bundle.path), usual_steps(bundle.report)
    halved = fp16.halve(proven.graph, trials)
    if halved.lowered_layers:
        yield "fp16", "fp16", respelled(halved.graph, steps).graph
        yield "fp16-plain", "fp16", halved.graph
        yield "fp16-merged", "fp16", respelled(halved.graph, [merge_siblings, *steps]).graph
        if halved.bolder is not None:
            yield "fp16-bold", "fp16", respelled(halved.bolder, steps).graph
    if not halved.layers or halved.lowered_layers < halved.layers:  # Otherwise no fp32 form has a chance.
        yield "tf32", "tf32", proven.graph
        yield "fp32-plain", "fp32", proven.graph
    if proven.real and bundle.report.criteria.tolerance.atol >= INT8_FROM:
        convolutions = bundle.report.target is not None or int8.builds_convolutions(bundle.path)
        if (found := int8.quantise(proven.graph, trials, proven.real, convolutions)).record.applied:
            bundle.report.accuracy = found.accuracy
            yield "int8", "int8", found.graph


def _fingerprint(graph: Graph) -> str:
    """Equal for graphs that differ only in their names, or in the order of their nodes."""
    parts = sorted(repr((node.op, [(value.dtype, value.shape) for value in node.inputs])) for node in graph.walk())
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _write(form: Form, bundle: Bundle, weights: WeightFile) -> None:
    (name, precision, graph), report = form, bundle.report
    hidden = {value.name for value in graph.outputs} - {spec.name for spec in report.outputs}
    file = f"candidate-{name}.onnx"
    bundle.file(file).write_bytes(to_model(graph, weights, hidden).SerializeToString())
    report.candidates.append(
        {"name": name, "file": file, "precision": precision, "latency_ms": None, "passed": None, "chosen": False}
    )
