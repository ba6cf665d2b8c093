"""The stages of a conversion, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from migrate.errors import ConversionError, MismatchError
from migrate.frontends.model import Exported, Model, Releasable, UnconvertedError
from migrate.frontends.read import identify, read
from migrate.pipeline import bindings, editing, io_layout, state, variants
from migrate.pipeline.advice import offering_choices, refit_batch, settle_or_advise, with_advice
from migrate.pipeline.checking import check
from migrate.pipeline.legalising import check_range, legalised
from migrate.pipeline.precision.int8 import require_trained_ranges
from migrate.pipeline.precision.stage import lower
from migrate.pipeline.reference import gather
from migrate.pipeline.targeting import for_target, unsafe_targets, warn_of_fp16_loop
from migrate.pipeline.values import Check, Conversion, Evidence, Job, Proven, Variant
from migrate.samples.data import read_data, store_preprocessing
from migrate.samples.sampler import Sampler
from migrate.system import garbage
from migrate.validation.arrays import Tensors
from migrate.validation.compare import fault
from rewrites import driver
from rewrites.ir.graph import Graph
from rewrites.order import DEFAULT

OnRead = Callable[[Mapping[str, str]], None]


def run(source: Any, job: Job, on_read: OnRead) -> Conversion:
    """Return what the stages found, with the error that stopped them. `on_read` gets the model's name and hash."""
    done = Conversion()
    try:
        for done in _stages(source, job, on_read):
            if done.default and done.default.check and done.default.check.error:
                raise done.default.check.error
    except (ConversionError, MismatchError) as error:
        return replace(done, origin=done.origin or identify(source, job.options), error=error)
    return done


def _stages(source: Any, job: Job, on_read: OnRead) -> Iterator[Conversion]:
    options, log = job.options, job.log
    with log.stage("read"):
        with offering_choices(source, options):
            model = read(source, options, log)
        on_read(model.origin)
        preprocessing = store_preprocessing(options, state.fed_inputs(model), job.folder, log)
        data = read_data(options, state.fed_inputs(model), [*model.pins, *state.first_values(model)], log)
        data = state.with_state(model, data)
        settle_or_advise(model, data, log)
    yield (done := Conversion(model.origin, model, preprocessing))
    with log.stage("export"):
        exported = _export(model, data, job)
        check_range(exported, model.inputs)
        if options.precision == "int8" and not data:
            require_trained_ranges(Graph(exported.builder, exported.outputs))
    with log.stage("reference"):
        graph, evidence = gather(model, exported, data, job)
        if isinstance(model, Releasable):
            model.release()
        garbage.give_back()
    if options.edit is not None:
        with log.stage("edit"):
            yield _with(done, _prove(graph, [], evidence, exported, job))
            graph, evidence = editing.apply_edit(options.edit, graph, evidence)
    with log.stage("rewrite"):
        graph, evidence, moved = io_layout.apply(options.io_layout, graph, evidence, log)
        proven = replace(_prove(graph, DEFAULT, evidence, exported, job), moved=moved)
        yield _with(done, proven)
    lowered = lower(proven, model, job)
    with log.stage("target"):
        known = lowered.halved.results if lowered.halved and lowered.halved.graph is lowered.variant.graph else ()
        default = for_target(lowered.variant, lowered.evidence, job, known)
        done = _with(done, replace(proven, evidence=lowered.evidence, plain=default))
        yield done
        bindings.explain(done, proven.source, log)
        warn_of_fp16_loop(default, job)
        unsafe_on = unsafe_targets(default, job.target)
    fp32 = proven.plain.graph if default.precision in ("fp16", "int8") else None
    yield replace(done, fp32=fp32, others=variants.others(proven, lowered, job), unsafe_on=unsafe_on)


def _with(done: Conversion, proven: Proven) -> Conversion:
    assert done.model is not None
    inputs, outputs = bindings.describe(done.model, proven)
    ops = proven.legal.op_counts()
    return replace(
        done, evidence=proven.evidence, inputs=inputs, outputs=outputs, exported_ops=ops, default=proven.plain
    )


def _export(model: Model, data: list[tuple[str, Tensors]], job: Job) -> Exported:
    try:
        return model.export(keep_names=job.options.edit is not None)
    except UnconvertedError as error:
        if error.bad_shapes and not data and refit_batch(model, job.options, job.log):
            return _export(model, data, job)
        if error.bad_shapes:  # If the model itself rejects the shapes, the user must hear that.
            Sampler(model.inputs, model.reference(), [], data).first_samples()
        raise with_advice(model, error) from None


def _prove(graph: Graph, steps: list[driver.Rewrite], evidence: Evidence, exported: Exported, job: Job) -> Proven:
    """Legalise the graph, rewrite it, and check the result in fp32."""
    legal, compulsory = legalised(graph, exported, job.log.note if steps else lambda _: None)
    last: list[tuple[Graph, Check]] = []

    def find_fault(tried: Graph) -> str | None:
        last[:] = [(tried, found := check(tried, evidence, evidence.strict, job.folder))]
        return None if found.error is None else fault(found.comparisons) or str(found.error)

    result = driver.run(legal, steps, find_fault)
    if last[0][0] is not result.graph:
        find_fault(result.graph)
    for record in (record for record in result.records if record.rolled_back):
        job.log.warn(f"The rewrite {record.name} was rolled back: {record.rolled_back}")
    precision = "tf32" if job.options.precision == "tf32" else "fp32"
    plain = Variant(precision, precision, result.graph, [*compulsory, *result.records], last[0][1])
    return Proven(evidence, plain, legal, graph)
