"""Make the other variants of the model that might be faster, for `build` to validate and time on the target.

TensorRT computes some valid graphs wrongly. So a variant that only serves speed becomes model.onnx only on a GPU.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from migrate.errors import ConversionError
from migrate.pipeline.plugin_variants import with_plugin
from migrate.pipeline.precision import fp16
from migrate.pipeline.precision.stage import Lowered
from migrate.pipeline.targeting import for_target
from migrate.pipeline.values import Job, Proven, Variant
from rewrites import driver, tuning
from rewrites.fuse.convolutions import merge_siblings
from rewrites.order import FOLDING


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


def _candidates(proven: Proven, lowered: Lowered, job: Job) -> Iterator[Variant]:
    asked, plain, halved, steps = job.options.precision, proven.plain, lowered.halved, _tuning_steps(job)
    if asked in ("fp32", "auto"):
        yield _tuned("fp32-tuned", plain, steps)
    if asked in ("fp32", "tf32", "auto"):
        failed = {record.name for record in plain.records if record.rolled_back}
        folded = driver.run(proven.legal, [step for step in FOLDING if step.name not in failed]).graph
        yield Variant(f"{plain.name}-unrewritten", plain.precision, folded, reserve=True)
    if halved is not None and halved.lowered_layers:
        yield (half := Variant("fp16", "fp16", halved.graph))
        yield _tuned("fp16-tuned", half, steps)
        if asked == "auto":
            yield _tuned("fp16-merged", half, [merge_siblings, *steps])
        if (graph := fp16.careful(plain.graph, halved)) is not None:
            careful = Variant("fp16-careful", "fp16", graph, reserve=True)
            yield from (_tuned("fp16-careful-tuned", careful, steps), careful)
    for variant in with_plugin(proven, halved, job):
        yield from (variant, _tuned(f"{variant.name}-tuned", variant, steps))
    if asked == "auto" and halved is not None and halved.lowered_layers < max(halved.layers, 1):
        yield Variant("tf32", "tf32", plain.graph, check=plain.check)
    yield from lowered.int8


def _tuning_steps(job: Job) -> list[driver.Rewrite]:
    """Return the rewrites for speed. They were measured with TensorRT-RTX, and `tensorrt` times its own kernels."""
    if not job.target.is_rtx:
        return []
    return tuning.CHANNELS_FIRST if job.options.io_layout == "nchw" else tuning.TUNING


def _tuned(name: str, plain: Variant, steps: list[driver.Rewrite]) -> Variant:
    """Return the tuned variant, or the plain one if no layer changed."""
    result = driver.run(plain.graph, steps) if steps else driver.Result(plain.graph, [])
    records = [record for record in result.records if record.applied and record.name not in tuning.TIDYING]
    return Variant(name, plain.precision, result.graph, records, reserve=plain.reserve) if records else plain


def _fingerprint(variant: Variant) -> object:
    """Return what is equal for variants that differ only in their names, or in the order of their nodes."""
    nodes = (repr((node.op, [(value.dtype, value.shape) for value in node.inputs])) for node in variant.graph.walk())
    return variant.precision, Counter(nodes)
