"""Make the other variants of the model that might be faster, for `build` to validate and time on the target.

TensorRT computes some valid graphs wrongly. So a variant that only serves speed becomes model.onnx only on a GPU.
"""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from migrate.errors import ConversionError
from migrate.pipeline.plugin_variants import with_plugin
from migrate.pipeline.precision import fp16
from migrate.pipeline.precision.stage import Lowered
from migrate.pipeline.targeting import for_target
from migrate.pipeline.values import Job, Proven, Variant
from rewrites import driver, tuning
from rewrites.fuse.convolutions import merge_siblings
from rewrites.fuse.finite import finite_inputs
from rewrites.order import FOLDING
from rewrites.tuning.layers import SPREADS_NAN


def others(proven: Proven, lowered: Lowered, job: Job) -> Iterator[Variant]:
    """Yield each variant that differs from those before it and, unless it is a reserve, matches the reference."""
    seen = [_fingerprint(lowered.variant)]
    for variant in _candidates(proven, lowered, job):
        if (fingerprint := _fingerprint(variant)) not in seen:
            seen.append(fingerprint)
            with suppress(ConversionError):  # The target may lack what only this variant needs.
                variant = for_target(variant, lowered.evidence, job)
                if variant.check is None or variant.check.error is None:
                    yield variant
        del variant


def _candidates(proven: Proven, lowered: Lowered, job: Job) -> Iterator[Variant]:
    asked, plain, halved, target = job.options.precision, proven.plain, lowered.halved, job.target
    steps = tuning.steps_for(target.is_rtx, target.is_weakly_typed, job.options.io_layout != "nchw")
    if asked in ("fp32", "auto"):
        yield from _all_tuned(plain, steps, job)
    if asked in ("fp32", "tf32", "auto"):
        gc.collect()  # The tuned variant's weights go before these come.
        failed = {record.name for record in plain.records if record.rolled_back}
        folded = driver.run(proven.legal, [step for step in FOLDING if step.name not in failed]).graph
        yield Variant(f"{plain.name}-unrewritten", plain.precision, folded, reserve=True)
    if halved is not None and halved.lowered_layers:
        halves = [half := Variant("fp16", "fp16", halved.graph), *_all_tuned(half, steps, job)]
        yield from halves
        if not target.is_rtx and fp16.has_only_costly_islands(plain.graph, halved):
            yield from (replace(each, name=f"{each.name}-tf32", tf32_islands=True) for each in halves[1:] or halves)
        if asked == "auto" and not target.is_weakly_typed:  # TensorRT 8 merges siblings itself.
            yield _tuned("fp16-merged", half, [merge_siblings, *steps])[0]
        if (graph := fp16.careful(plain.graph, halved)) is not None:
            careful = Variant("fp16-careful", "fp16", graph, reserve=True)
            yield from (_tuned("fp16-careful-tuned", careful, steps)[0], careful)
    for variant in with_plugin(proven, halved, job):
        yield from (variant, *_all_tuned(variant, steps, job))
    if asked == "auto" and halved is not None and halved.lowered_layers < max(halved.layers, 1):
        yield Variant("tf32", "tf32", plain.graph, check=plain.check)
    yield from lowered.int8


def _all_tuned(plain: Variant, steps: list[driver.Rewrite], job: Job) -> Iterator[Variant]:
    """Yield the tuned variant that holds for any input, and with --finite the one that holds for finite ones."""
    exact, could_gain = _tuned(f"{plain.name}-tuned", plain, steps)
    if exact is not plain:
        yield exact
    if could_gain and job.options.finite:
        with finite_inputs():
            variant, _ = _tuned(f"{plain.name}-finite", plain, steps)
        job.log.note("The variants named `finite` rest on --finite: they spread a NaN or an infinity in an input.")
        yield from [variant] * (variant is not plain)
    elif could_gain:
        job.log.note("If no input ever holds NaN or infinity, --finite adds a variant that may be faster.")


def _tuned(name: str, plain: Variant, steps: list[driver.Rewrite]) -> tuple[Variant, bool]:
    """Return the tuned variant, or the plain one if no layer changed, and whether finite inputs would change more."""
    result = driver.run(plain.graph, steps)
    records = [record for record in result.records if record.applied and record.name not in tuning.TIDYING]
    variant = Variant(name, plain.precision, result.graph, records, reserve=plain.reserve) if records else plain
    return variant, any(SPREADS_NAN.reason in record.skipped for record in result.records)


def _fingerprint(variant: Variant) -> object:
    """Return what is equal for variants that differ only in their names, or in the order of their nodes."""
    nodes = (repr((node.op, [(value.dtype, value.shape) for value in node.inputs])) for node in variant.graph.walk())
    return variant.precision, variant.tf32_islands, Counter(nodes)
