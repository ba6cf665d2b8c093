"""Lower a proven graph to fp16 or INT8, and say what was done."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from migrate.errors import ConversionError, InputError
from migrate.events import Log
from migrate.frontends.model import Input, Model
from migrate.pipeline import state
from migrate.pipeline.io_layout import moved_sample
from migrate.pipeline.precision import fp16, int8
from migrate.pipeline.precision.accuracy import describe
from migrate.pipeline.precision.ranges import common_ranges
from migrate.pipeline.precision.trials import Trials
from migrate.pipeline.values import Evidence, Job, Proven, Variant
from migrate.samples.data import Unread, unused_data
from migrate.targets import Target
from migrate.validation.arrays import Tensors
from migrate.validation.compare import Sample
from rewrites.precision.trained import quantisers

INT8_FROM = 0.03
"""From this atol on, `auto` searches for INT8 layers however large the error is with all of them."""


@dataclass(frozen=True)
class Lowered:
    variant: Variant
    """The one that becomes model.onnx."""
    evidence: Evidence
    halved: fp16.Halved | None = None
    int8: Sequence[Variant] = ()
    """Further variants."""


def lower(proven: Proven, model: Model, job: Job) -> Lowered:
    precision, evidence, plain = job.options.precision, proven.evidence, proven.plain
    if precision in ("fp32", "tf32"):
        return Lowered(plain, evidence)
    if not evidence.is_discriminating and precision != "auto":
        raise InputError(
            f"within the tolerance of {precision}, one sample's answer passes for another's, so no check could fail.",
            "Give inputs that the model responds to with --data, a smaller --rtol and --atol, or use --precision fp32.",
        )
    if not evidence.is_discriminating:
        evidence = replace(evidence, criteria=evidence.strict)
        job.log.note("Within the fp16 tolerance no check could fail on these samples, so the fp32 tolerance applies.")
    with job.log.stage("precision"):
        trials = Trials(evidence.samples, evidence.criteria, job.folder)
        if precision == "int8":
            variant = _quantised(proven, model, trials, job)
            _explain_int8(variant, proven, job.log)
            mixed = _mixed(variant, proven, trials, job)
            return Lowered(replace(variant, records=[*plain.records, *variant.records]), evidence, None, mixed)
        halved = _halve(proven, trials, job)
        if evidence.criteria != evidence.strict:
            evidence = replace(evidence, samples=halved.trials.samples)
        if precision == "fp16":
            _explain_fp16(halved, job)
            return Lowered(Variant("fp16", "fp16", halved.graph, [*plain.records, halved.record]), evidence, halved)
        has_room = evidence.criteria.tolerance.atol >= INT8_FROM
        if (evidence.real or quantisers(proven.legal)) and (has_room or not job.target.is_rtx):
            found = _quantised(proven, model, halved.trials, job, is_sought=has_room)
            if found.records[-1].applied:
                return Lowered(plain, evidence, halved, [found, *_mixed(found, proven, halved.trials, job, halved)])
            job.log.note("INT8 is no variant, since it would leave the tolerance. --rtol and --atol widen it.")
        return Lowered(plain, evidence, halved)


def _mixed(
    quantised: Variant, proven: Proven, trials: Trials, job: Job, halved: fp16.Halved | None = None
) -> list[Variant]:
    """Return the variant whose layers that are not in INT8 run in fp16, if there are any and it stays within budget."""
    if job.target.is_rtx or not quantised.records[-1].skipped:
        return []
    islands = (halved or fp16.halve(proven.plain.graph, trials, (), ())).kept
    graph = int8.with_rest_in_half(quantised.graph, islands, trials)
    return [] if graph is None else [Variant("int8-fp16", "int8", graph, quantised.records)]


def _halve(proven: Proven, trials: Trials, job: Job) -> fp16.Halved:
    """Choose the fp16 graph. Without data it must hold on the common ranges too, whose samples join the bundle."""
    graph, evidence = proven.plain.graph, proven.evidence
    wider = [] if evidence.real else common_ranges(graph, trials, evidence.first_state)
    halved = fp16.halve(graph, trials, wider, _precise_ops(job.target))
    held, saturated = (", ".join(f"{a:g}..{b:g}" for a, b in spans) for spans in (halved.held, halved.saturated))
    if held:
        job.log.note(f"Without --data, fp16 is also held to inputs in {held}. With it, more layers may run in fp16.")
    if saturated:
        job.log.note(f"Inputs in {saturated} saturate the model, so there fp16 is only kept from overflowing.")
    return halved


def _precise_ops(target: Target) -> tuple[str, ...]:
    """Return the ops whose long sums are worth a rewrite. Before 10, a product between casts is just an fp32 layer."""
    return fp16.PRECISE_OPS if target.is_rtx else () if target.is_weakly_typed else ("MatMul",)


def _explain_fp16(halved: fp16.Halved, job: Job) -> None:
    share = f"{halved.lowered_layers} of the {halved.layers} convolutions and matrix products run in fp16"
    if 2 * halved.lowered_layers >= halved.layers > 0:
        job.log.note(f"{share}. The report lists what stays in fp32, and why.")
    elif halved.layers:
        job.log.warn(f"Only {share}: the others would overflow or leave the tolerance. --rtol and --atol widen it.")
    else:
        job.log.warn("The model has no fp32 convolution or matrix product, so fp16 changes nothing.")


def _quantised(proven: Proven, model: Model, trials: Trials, job: Job, is_sought: bool = True) -> Variant:
    is_for_later = not job.options.build and job.options.precision == "int8"
    convolutions = not job.target.is_rtx or is_for_later or int8.builds_convolutions(job.folder)
    unused, wanted = _unused(proven, model, job), job.options.calibration_samples
    if wanted is not None and wanted > (given := proven.evidence.real + len(unused)):
        job.log.warn(f"INT8 is calibrated on all {given} samples of --data, not on the {wanted} that were asked for.")
    elif wanted is not None:
        job.log.note(f"INT8 is calibrated on {wanted} samples, evenly spread.")
    return int8.quantise(proven, trials, convolutions, unused, wanted, is_sought)


def _unused(proven: Proven, model: Model, job: Job) -> list[Unread]:
    """List the data that the proof left out, in the engine's layout."""
    inputs = [Input(spec.name, spec.name, spec.dtype, list(spec.range.opt)) for spec in state.fed_inputs(model)]

    def moved(where: str, read: Callable[[], Tensors]) -> Tensors:
        feed = read()
        if wrong := [spec.name for spec in inputs if feed[spec.name].ndim != len(spec.declared or ())]:
            raise InputError(f"{where} gives {wrong[0]!r} another rank than the other samples do.", "Reshape it.")
        return moved_sample(Sample(feed, {}), proven.moved).inputs

    unused = unused_data(job.options, inputs, [*model.pins, *proven.evidence.first_state])
    return [(where, partial(moved, where, read)) for where, read in unused]


def _explain_int8(variant: Variant, proven: Proven, log: Log) -> None:
    record, is_trained = variant.records[-1], quantisers(proven.legal)
    better = "TensorRT-RTX 1.7 and tensorrt have one; for those, convert with --no-build or --target."
    coarser = "TensorRT's INT8 is symmetric, so a range such as 0..6 keeps only 128 of its 256 trained levels."
    is_costly = int8.COSTLY in record.skipped
    if not record.applied:
        raise ConversionError(
            "no layer of this model can run in INT8.",
            *(f"{number} layer(s): {reason}." for reason, number in record.skipped.items()),
            better if int8.UNSUPPORTED in record.skipped else "",
            coarser if is_trained and is_costly else "",
            "Use --precision fp16" + (", or a wider --rtol and --atol." if is_costly else "."),
        )
    if is_trained:
        log.note(f"The INT8 scales come from the model's fake quantisation. {coarser if is_costly else ''}".strip())
    if is_trained and (kept := variant.records[0].skipped.get(int8.NEEDED)):
        log.note(f"{kept} fake quantisation(s) are still computed in float, since the outputs depend on them.")
    log.note(f"{record.applied} layers run in INT8, and {record.skipped.get(int8.COSTLY, 0)} are too sensitive.")
    if left := record.skipped.get(int8.UNSUPPORTED):
        log.warn(f"{left} convolutions stay in fp32, because {int8.UNSUPPORTED}. {better}")
    for reason in (reason for reason in (int8.NO_KERNEL, int8.NO_RANGE) if reason in record.skipped):
        log.note(f"{record.skipped[reason]} layer(s) stay in fp32: {reason}.")
    for name, figures in variant.accuracy.items():
        log.note(f"INT8 {name!r}: {describe(figures)}.")
    if not proven.evidence.real:
        log.note("INT8's accuracy on real inputs is not known. --data measures it.")
