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
from rewrites import driver
from rewrites.core.graph import Graph, sorted_nodes
from rewrites.core.serialise import WeightFile, to_model
from rewrites.order import variants

INT8_FROM = 0.03
"""INT8 is tried where the user gives data, and an atol of at least this."""
Form = tuple[str, str, Graph]
"""A candidate's name, its precision and its graph."""


def write_candidates(proven: Proven, default: Graph, bundle: Bundle, journal: Journal) -> None:
    """`default` is the proven fp32 graph as fitted to the target. It is model.onnx until a GPU has chosen."""
    report, weights = bundle.report, WeightFile(bundle.path / WEIGHTS, share_halves=True)
    if not proven.is_telling(report.criteria):
        report.criteria = proven.strict
        journal.note("Within the fp16 tolerance no check could fail on these samples, so the fp32 tolerance applies.")
    with journal.stage("precision"):
        _write(("fp32", "fp32", default), bundle, weights)
        checker = Checker(proven.samples, report.criteria, bundle.path)
        for name, precision, graph in _forms(proven, bundle):
            with suppress(ConversionError):  # The target may lack what only this form needs.
                fitted = graph if report.target is None else fit(graph, Target.parse(report.target))[0]
                if graph is proven.graph or checker(fitted) is None:
                    _write((name, precision, fitted), bundle, weights)
    shutil.copyfile(bundle.file(report.candidates[0]["file"]), bundle.onnx_path)
    report.candidates[0]["chosen"] = True
    report.onnx_sha256 = bundle.model_hash()


def _forms(proven: Proven, bundle: Bundle) -> Iterator[Form]:
    trials = Trials(proven.samples, bundle.report.criteria, bundle.path)
    strict, seen = Checker(proven.samples, proven.strict, bundle.path), set[str]()
    is_all_half = False
    for name, steps in variants("fp16").items():
        if (fingerprint := _fingerprint(graph := driver.run(proven.legal, steps).graph)) in seen:
            continue
        is_first = not seen
        seen.add(fingerprint)
        if strict(graph) is not None or not (halved := fp16.halve(graph, trials)).lowered_layers:
            continue
        yield f"fp16{name}", "fp16", halved.graph
        if is_first:
            is_all_half = halved.lowered_layers == halved.layers
            if halved.bolder is not None:
                yield "fp16-bold", "fp16", halved.bolder
    if not is_all_half:  # Otherwise no other fp32 form has a chance.
        yield "tf32", "tf32", proven.graph
        seen = {_fingerprint(proven.graph)}
        for name, steps in variants("fp32").items():
            if (fingerprint := _fingerprint(graph := driver.run(proven.legal, steps).graph)) not in seen:
                seen.add(fingerprint)
                if strict(graph) is None:
                    yield f"fp32{name}", "fp32", graph
    if proven.real and bundle.report.criteria.tolerance.atol >= INT8_FROM:
        convolutions = bundle.report.target is not None or int8.builds_convolutions(bundle.path)
        if (found := int8.quantise(proven.graph, trials, proven.real, convolutions)).record.applied:
            bundle.report.accuracy = found.accuracy
            yield "int8", "int8", found.graph


def _fingerprint(graph: Graph) -> str:
    """Equal for graphs that differ only in their names."""
    parts = [(node.op, [value.shape for value in node.inputs]) for node in sorted_nodes(graph.outputs)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _write(form: Form, bundle: Bundle, weights: WeightFile) -> None:
    (name, precision, graph), report = form, bundle.report
    hidden = {value.name for value in graph.outputs} - {spec.name for spec in report.outputs}
    file = f"candidate-{name}.onnx"
    bundle.file(file).write_bytes(to_model(graph, weights, hidden).SerializeToString())
    report.candidates.append(
        {"name": name, "file": file, "precision": precision, "latency_ms": None, "passed": None, "chosen": False}
    )
