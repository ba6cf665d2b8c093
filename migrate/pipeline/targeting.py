"""Apply the passes that the target chooses to a variant, and prove the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from migrate.errors import ConversionError
from migrate.pipeline.checking import check
from migrate.pipeline.values import Check, Evidence, Job, Variant
from migrate.targets import RTX, Target
from migrate.validation.arrays import Tensors
from migrate.validation.compare import Sample
from rewrites.driver import Record
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import retrace
from rewrites.precision.half import with_roundings
from rewrites.targets import rtx
from rewrites.targets.fitting import UnfitError, describe, fit, lower_objected, objections


def for_target(variant: Variant, evidence: Evidence, job: Job, known: Sequence[tuple[Sample, Tensors]] = ()) -> Variant:
    """Return the variant as it is written, with its check. No rewrite may follow. For `known`, see `check`."""
    target = job.target
    graph, records = rewritten(variant.graph, target, job.log.warn)
    if variant.reserve or (graph is variant.graph and variant.check is not None):  # Who takes a reserve proves it then.
        return replace(variant, graph=graph, records=[*variant.records, *records])

    def checked(tried: Graph, which: str, advice: str) -> Check:
        tried = with_roundings(tried) if "fp16" in (variant.precision, *variant.name.split("-")) else tried
        return check(
            tried, evidence, evidence.criteria, job.folder, which, advice, known if graph is variant.graph else ()
        )

    advice = "Before 10, TensorRT has no integers above 32 bits." if target.is_weakly_typed else ""
    if variant.precision in ("fp16", "int8"):
        found = checked(graph, f"in {variant.precision}, ", "Use --precision fp32.")
    else:
        found = checked(graph, f"as rewritten for {target}, ", advice)
    return replace(variant, graph=graph, records=[*variant.records, *records], check=found)


def rewritten(graph: Graph, target: Target, warn: Callable[[str], None]) -> tuple[Graph, list[Record]]:
    """Fit the graph to the target. One for TensorRT-RTX suits TensorRT 10 too, but for the nodes that `warn` gets."""
    if not target.is_rtx:
        try:
            return fit(graph, target)
        except UnfitError as error:
            raise ConversionError(*error.args) from error
    classic, records = Target(target.version), list[Record]()
    if objections(graph, classic):
        lowered, records = lower_objected(retrace(graph), classic)
        graph = lowered if records else graph
        for line in describe(objections(graph, classic)):
            warn(f"{classic} cannot take this model, so it is for {target} only. {line}")
    graph, guards = rtx.workarounds(graph)
    return graph, [*records, *guards]


def warn_of_fp16_loop(variant: Variant, job: Job) -> None:
    """TensorRT 8.5 cannot time a loop that has no trip count, and then takes it in fp16 against its pinned layers."""
    if not job.target.is_weakly_typed or variant.precision != "fp16":
        return
    if loops := [node.y.label for node in variant.graph.uncounted_loops()]:
        job.log.warn(
            f"{job.target} may fail to build the loop at {loops[0]!r} in an fp16 model. `build` then tries the other "
            "variants, such as one with the suppression in a plugin. With --precision auto it can also take fp32."
        )


def unsafe_targets(variant: Variant, target: Target) -> list[str]:
    """List the other targets whose workarounds the variant would need."""
    return [RTX.name] if not target.is_rtx and rtx.workarounds(variant.graph)[1] else []
