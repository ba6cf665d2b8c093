"""The stages of a conversion, in order."""

from __future__ import annotations

import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from migrate.bundle.folder import WEIGHTS, Bundle, Sample
from migrate.bundle.report import TensorSpec
from migrate.commands import finish
from migrate.deployment.board import for_target
from migrate.errors import ConversionError
from migrate.events import Journal
from migrate.frontends.model import Exported, Model
from migrate.frontends.read import read
from migrate.options import Options, parse_bytes
from migrate.pipeline import editing, io_layout, state
from migrate.pipeline.checking import Checker
from migrate.pipeline.legalising import check_range, legal_form
from migrate.pipeline.precision.stage import Proven, lower
from migrate.pipeline.sigmoids import spell_out_small_sigmoids
from migrate.pipeline.variants import write_forms, write_model
from migrate.samples.data import read_data
from migrate.samples.evidence import Sampler, gather_evidence
from migrate.samples.shapes import settle_shapes
from migrate.targets import Target
from migrate.validation.compare import TOLERANCES, Criteria, Tensors, Tolerance
from migrate.versions import installed_versions
from rewrites import driver
from rewrites.ir.graph import Graph
from rewrites.order import DEFAULT


def run(
    source: Any, bundle: Bundle, destination: Path, options: Options, journal: Journal, *, one_form: bool = False
) -> None:
    """Fill the bundle, or raise. What a failed run has written stays in it."""
    report = bundle.report
    report.versions, report.precision, report.io_layout = installed_versions(), options.precision, options.io_layout
    report.workspace = None if options.workspace is None else parse_bytes(options.workspace)
    report.target = None if options.target is None else Target.parse(options.target).name
    proven, stream = prove_in_fp32(source, bundle, options, journal)
    graph, buildable = lower(proven, bundle, options, journal)
    graph = for_target(graph, bundle, journal)
    report.comparisons = state.prove(graph, stream, report.criteria, bundle)
    if one_form:
        with journal.stage("write"):
            write_model(bundle, graph)
    else:
        write_forms(proven, graph, bundle, journal)
    report.status, report.verdict = "checked", f"ONNX matches {report.reference}; engine not built"
    if options.require_gpu and not buildable:
        raise ConversionError("the engine cannot be built here, so it has not run.", "Leave out --require-gpu.")
    if options.build and buildable:
        _build(bundle, destination, options, journal, proven, stream)


def _build(
    bundle: Bundle, destination: Path, options: Options, journal: Journal, proven: Proven, stream: state.Stream
) -> None:
    """TensorRT fails to build a few valid graphs. The graph before the rewrites may then work."""
    report = bundle.report
    attempt = partial(
        finish.build_and_prove, bundle, journal, destination, runs=options.runs, require_gpu=options.require_gpu
    )
    try:
        attempt()
    except ConversionError as error:
        checker = Checker(proven.samples, report.criteria, bundle.path)
        has_another = options.precision in ("fp32", "tf32") and not options.target and proven.legal is not proven.graph
        if not has_another or report.stages[-1].ok or checker(proven.legal) is not None:
            raise
        journal.warn(f"A form with fewer rewrites is used, since with them {str(error).splitlines()[0]}")
        report.comparisons, report.ops["final"], report.candidates = checker.comparisons, proven.legal.op_counts(), []
        report.comparisons = state.prove(proven.legal, stream, report.criteria, bundle)
        for record in report.rewrites:
            if record["name"] in {step.name for step in DEFAULT}:
                record.update(applied=0, rolled_back="TensorRT failed on the result")
        for path in (bundle.path / WEIGHTS, *bundle.path.glob("candidate-*.onnx")):
            path.unlink(missing_ok=True)
        write_model(bundle, proven.legal)
        attempt()


def prove_in_fp32(source: Any, bundle: Bundle, options: Options, journal: Journal) -> tuple[Proven, state.Stream]:
    report = bundle.report
    with journal.stage("read"):
        model = read(source, options, journal)
        data = read_data(options, state.fed_inputs(model), [*model.pins, *state.first_values(model)], journal)
        data = state.with_state(model, data)
        settle_shapes(model.inputs, data, journal)
        report.pinned = {
            name: value.tolist() if value.dtype.kind != "O" else str(value) for name, value in model.pins.items()
        }
        report.ops = {"original": model.op_counts()}
    with journal.stage("export"):
        exported = _export(model, data, keep_names=options.edit is not None)
        check_range(exported, model.inputs)
    with journal.stage("reference"):
        reference = model.reference()
        report.reference = reference.name
        is_exact = options.precision in ("fp32", "tf32")  # Else the user's tolerance is for the lowered model only.
        exact_options = options if is_exact else dataclasses.replace(options, rtol=None, atol=None)
        tolerance = _tolerance(exact_options, exported, "fp32", journal)
        data = state.with_state(model, data, run=True)
        evidence = gather_evidence(model, exported, reference, data, tolerance, journal)
        stream, report.probes = state.record(model, evidence.samples), evidence.probes
        samples = evidence.samples + state.reached_samples(stream, reference, evidence.probes)
        del reference
        criteria = Criteria(tolerance, evidence.noise, exported.detections)
        probes = {name: value for name in evidence.probes if (value := exported.find(name)) is not None}
        graph = Graph(exported.builder, {**exported.outputs, **probes})
        spell_out_small_sigmoids(graph, samples)
        report.criteria = dataclasses.replace(
            criteria, tolerance=_tolerance(options, exported, options.precision, journal)
        )
    if options.edit is not None:
        with journal.stage("edit"):
            state.prove(_rewritten(graph, [], samples, criteria, bundle, model, exported)[0], stream, criteria, bundle)
            graph, samples = editing.apply_edit(options.edit, graph, samples, report, stream.first)
            stream = state.replayed(graph, stream, bundle)
    with journal.stage("rewrite"):
        graph, samples, moved = io_layout.apply(
            options.io_layout, graph, samples, report.probes, criteria.detections, journal, stream.first
        )
        legal, graph = _rewritten(graph, DEFAULT, samples, criteria, bundle, model, exported, moved, journal)
        if (stream := stream.in_layout(moved)).first:
            state.prove(graph, stream, criteria, bundle)
            bundle.write_state(stream.first, stream.without_state())
    return Proven(graph, legal, samples, criteria, len(data)), stream


def _export(model: Model, data: list[tuple[str, Tensors]], keep_names: bool) -> Exported:
    try:
        return model.export(keep_names)
    except ConversionError as error:
        if getattr(
            error, "bad_shapes", False
        ):  # If the model itself rejects the shapes, that is what the user must hear.
            Sampler(model.inputs, model.reference(), [], data).first_samples()
        raise


def _tolerance(options: Options, exported: Exported, precision: str, journal: Journal) -> Tolerance:
    nodes = Graph(exported.builder, exported.outputs).walk()
    if precision in ("fp32", "tf32") and any(
        value.dtype == np.float16 and value.const is None for n in nodes for value in n.inputs
    ):
        journal.note("The model itself computes in float16, so the fp16 tolerance applies.")
        precision = "fp16"
    return TOLERANCES[precision].overridden(options.rtol, options.atol)


def _rewritten(
    graph: Graph,
    steps: list[driver.Rewrite],
    samples: list[Sample],
    criteria: Criteria,
    bundle: Bundle,
    model: Model,
    exported: Exported,
    moved: frozenset[str] = frozenset(),
    journal: Journal | None = None,
) -> tuple[Graph, Graph]:
    """The graph in a form that TensorRT takes, and the same rewritten and proven."""
    report = bundle.report
    legal, compulsory = legal_form(graph, exported, journal.note if journal else lambda _: None)
    checker = Checker(samples, criteria, bundle.path)
    result = driver.run(legal, steps, checker)
    if checker.graph is not result.graph:
        checker(result.graph)
    report.rewrites = [dataclasses.asdict(record) for record in (*compulsory, *result.records)]
    report.comparisons = checker.comparisons
    report.ops.update(exported=legal.op_counts(), final=result.graph.op_counts())
    _describe(bundle, model, graph, result.graph, moved, journal or Journal(report))
    bundle.write_samples(samples)
    if result.fault is not None:
        write_model(bundle, result.graph)
        if checker.cannot_run:
            raise ConversionError(
                checker.cannot_run, "Without that check nothing is proven. Cut before that node with --output."
            )
        finish.require_match(
            checker.comparisons,
            f"the converted model's values differ from {report.reference}'s.",
            "No engine was built.",
        )
    for record in result.records:
        if record.rolled_back and journal is not None:
            journal.warn(f"The rewrite {record.name} was rolled back: {record.rolled_back}")
    return legal, result.graph


def _describe(
    bundle: Bundle, model: Model, before: Graph, graph: Graph, moved: frozenset[str], journal: Journal
) -> None:
    report, given = bundle.report, {spec.name: spec for spec in model.inputs}
    report.inputs, report.outputs = [], []
    for value in (*graph.inputs, *graph.outputs):
        shape = [size if isinstance(size, int) else -1 for size in value.shape]
        spec = TensorSpec(value.name, value.dtype.name, shape, channels_first=value.name in moved)
        if value in graph.inputs:
            found = given[value.name]
            ends = [
                io_layout.moved_shape(s) if value.name in moved else list(s) for s in dataclasses.astuple(found.range)
            ]
            report.inputs.append(
                dataclasses.replace(spec, min_shape=ends[0], opt_shape=ends[1], max_shape=ends[2], source=found.tensor)
            )
        elif value.name in before.results and value.name not in report.probes:
            report.outputs.append(dataclasses.replace(spec, source=model.outputs.get(value.name, value.name)))
        elif value.name not in before.results and value.name.removesuffix("_shape") not in report.probes:
            report.outputs.append(spec)
            padded = value.name.removesuffix("_shape")
            journal.note(f"The size of {padded!r} depends on the data: it is padded, and {value.name!r} is its shape.")
    types = {value.name: value.dtype for value in (*before.inputs, *before.outputs)}
    for spec in (*report.inputs, *report.outputs):
        if types.get(spec.name, spec.dtype) != spec.dtype:
            journal.warn(f"TensorRT has no {types[spec.name]}: {spec.name!r} is {spec.dtype} in the engine.")
