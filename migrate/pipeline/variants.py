"""Write the model, and beside it the other forms that might be faster, for `build` to prove and time on the target.

TensorRT computes some valid graphs wrongly. So a form that only serves speed becomes model.onnx only on a GPU.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from migrate.bundle.folder import ONNX, WEIGHTS, Bundle
from migrate.bundle.report import Report
from migrate.errors import ConversionError
from migrate.events import Journal
from migrate.pipeline.checking import Checker
from migrate.pipeline.precision import fp16, int8
from migrate.pipeline.precision.stage import Proven, halve
from migrate.targets import Target
from rewrites import driver, tuning
from rewrites.fuse.convolutions import merge_siblings
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import LARGEST_INLINE, WeightFile, save, weight_bytes
from rewrites.order import DEFAULT
from rewrites.precision.half import with_roundings
from rewrites.targets import rtx
from rewrites.targets.fitting import fit, objections

INT8_FROM = 0.03
"""INT8 is tried where the user gives data, and an atol of at least this."""


@dataclass
class Form:
    name: str
    precision: str
    graph: Graph
    records: list[driver.Record] = field(default_factory=list)
    reserve: bool = False
    """It is tried only if no earlier form of its precision passes."""


def write_model(bundle: Bundle, graph: Graph) -> None:
    """As the bundle's only form."""
    graph = _guard_default(bundle, graph)
    _write(bundle, graph, _weight_file(bundle, graph), ONNX)
    bundle.report.onnx_sha256 = bundle.model_hash()


def write_forms(proven: Proven, default: Graph, bundle: Bundle, journal: Journal) -> None:
    """`default` is proven, and fitted to the target."""
    report, is_auto = bundle.report, bundle.report.precision == "auto"
    if is_auto and not proven.is_telling(report.criteria):
        report.criteria = proven.strict
        journal.note("Within the fp16 tolerance no check could fail on these samples, so the fp32 tolerance applies.")
    weights = WeightFile(bundle.path / WEIGHTS) if is_auto else _weight_file(bundle, default)
    precision, entries = "fp32" if is_auto else report.precision, []

    def add(form: Form, file: str) -> None:
        if is_auto and weights is not None:
            weights.share(form.graph)
        _write(bundle, form.graph, weights or _weight_file(bundle, form.graph), file)
        entries.append(_entry(form, file))

    with journal.stage("write"):
        add(Form(precision, precision, _guard_default(bundle, default)), ONNX)
    with journal.stage("candidates"):
        if is_auto:
            halve(proven, bundle, journal)
        checker, seen = Checker(proven.samples, report.criteria, bundle.path), {(precision, _fingerprint(default))}
        for form in _forms(proven, default, bundle):
            if (key := (form.precision, _fingerprint(form.graph))) in seen:
                continue
            seen.add(key)
            with suppress(ConversionError):  # The target may lack what only this form needs.
                form.graph = form.graph if report.target is None else fit(form.graph, Target.parse(report.target))[0]
                form.graph, records = _guard(report, form.graph)
                form.records += records
                is_proven = form.graph is proven.graph or form.graph is proven.legal
                if is_proven or checker(with_roundings(form.graph) if form.precision == "fp16" else form.graph) is None:
                    add(form, f"candidate-{form.name}.onnx")
        report.onnx_sha256 = bundle.model_hash()  # Last, since every form may add to the weights.
    report.candidates = entries if len(entries) > 1 or is_auto else []


def _guard(report: Report, source: Graph) -> tuple[Graph, list[driver.Record]]:
    """Apply TensorRT-RTX's workarounds, in ops that the target has. No other rewrite may follow."""
    graph, records = rtx.workarounds(source)
    if records and report.target is not None and objections(graph, target := Target.parse(report.target)):
        graph = fit(graph, target)[0]
    return graph, records


def _guard_default(bundle: Bundle, source: Graph) -> Graph:
    """Guard the graph that becomes model.onnx, check it again if that changed it, and note both in the report."""
    report = bundle.report
    graph, records = _guard(report, source)
    if records:
        checker = Checker(list(bundle.samples()), report.criteria, bundle.path)
        as_run = with_roundings if report.precision == "fp16" else lambda plain: plain
        if (fault := checker(as_run(graph))) is not None and checker(as_run(source)) is None:
            names = ", ".join(record.name for record in records)
            raise ConversionError(
                f"the workarounds for TensorRT-RTX ({names}) change the model's values: {fault}",
                "This is a bug in trt-migrate. Until it is fixed, cut the graph before that layer with --output.",
            )
    stale = {step.name for step in rtx.WORKAROUNDS} - {step.name for step in DEFAULT}  # From an earlier model.onnx.
    report.rewrites = [*(record for record in report.rewrites if record["name"] not in stale), *map(asdict, records)]
    report.ops["final"] = graph.op_counts()
    return graph


def _weight_file(bundle: Bundle, graph: Graph) -> WeightFile | None:
    return WeightFile(bundle.path / WEIGHTS) if weight_bytes(graph) > LARGEST_INLINE else None


def _write(bundle: Bundle, graph: Graph, weights: WeightFile | None, file: str) -> None:
    hidden = {value.name for value in graph.outputs} - {spec.name for spec in bundle.report.outputs}
    save(graph, bundle.file(file), weights, hidden)


def _forms(proven: Proven, default: Graph, bundle: Bundle) -> Iterator[Form]:
    report, steps = bundle.report, _usual_steps(bundle.report)
    if report.precision in ("fp32", "auto") and steps:
        yield _respelled("fp32-tuned", "fp32", default, steps)
    if report.precision in ("fp32", "auto") and report.target is None:
        yield Form("fp32-unrewritten", "fp32", proven.legal, reserve=True)
    if (halved := proven.halved) is None or (report.precision == "fp16" and report.target is not None):
        return
    if halved.lowered_layers:
        yield Form("fp16", "fp16", halved.graph)
        yield _respelled("fp16-tuned", "fp16", halved.graph, steps)
        if report.precision == "auto":
            yield _respelled("fp16-merged", "fp16", halved.graph, [merge_siblings, *steps])
        if (careful := fp16.careful(proven.graph, halved)) is not None:
            yield _respelled("fp16-careful-tuned", "fp16", careful, steps, reserve=True)
            yield Form("fp16-careful", "fp16", careful, reserve=True)
    if report.precision != "auto":
        return
    if not halved.layers or halved.lowered_layers < halved.layers:  # Otherwise TF32 has no chance.
        yield Form("tf32", "tf32", proven.graph)
    if proven.real and report.criteria.tolerance.atol >= INT8_FROM:
        convolutions = report.target is not None or int8.builds_convolutions(bundle.path)
        found = int8.quantise(proven.graph, halved.trials, proven.real, convolutions, proven.unused)
        if found.record.applied:
            report.accuracy = found.accuracy
            yield Form("int8", "int8", found.graph)


def _usual_steps(report: Report) -> list[driver.Rewrite]:
    """`tensorrt` times its own kernels, and nothing here was measured with it, so it gets plain convolutions."""
    if report.target is not None or "tensorrt" in report.versions:
        return []
    return tuning.CHANNELS_FIRST if report.io_layout == "nchw" else tuning.TUNING


def _respelled(name: str, precision: str, graph: Graph, steps: list[driver.Rewrite], reserve: bool = False) -> Form:
    """With the graph itself, unless some layer has a faster spelling."""
    result = driver.run(graph, steps)
    records = [record for record in result.records if record.applied and record.name not in tuning.TIDYING]
    if not records:
        return Form(name.removesuffix("-tuned"), precision, graph, reserve=reserve)
    return Form(name, precision, result.graph, records, reserve)


def _fingerprint(graph: Graph) -> str:
    """Equal for graphs that differ only in their names, or in the order of their nodes."""
    parts = sorted(repr((node.op, [(value.dtype, value.shape) for value in node.inputs])) for node in graph.walk())
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _entry(form: Form, file: str) -> dict[str, Any]:
    return {
        "name": form.name,
        "file": file,
        "precision": form.precision,
        "reserve": form.reserve,
        "rewrites": list(map(asdict, form.records)),
        "ops": form.graph.op_counts(),
        "latency_ms": None,
        "passed": None,
        "chosen": file == ONNX,
    }
