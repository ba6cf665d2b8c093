"""The variants of a detector that leave its suppression to one of TensorRT's stock plugins."""

from __future__ import annotations

from collections.abc import Iterator

from migrate.pipeline.precision.fp16 import Halved
from migrate.pipeline.values import Job, Proven, Variant
from rewrites import driver
from rewrites.ir import kinds
from rewrites.ir.graph import Graph
from rewrites.legalise.steps import legalise
from rewrites.order import DEFAULT
from rewrites.precision.half import half_nodes, to_half
from rewrites.targets.plugins import PLUGIN, REMOVED_IN, suppress_in_plugin


def with_plugin(proven: Proven, halved: Halved | None, job: Job) -> Iterator[Variant]:
    """Yield none if the target lacks the plugin, or if the plugin would choose other boxes for some input."""
    target, asked, step = job.target, job.options.precision, suppress_in_plugin(job.target)
    suppresses = any(node.op in (*kinds.PRIVATE, "NonMaxSuppression") for node in proven.source.walk())
    if not suppresses or target.is_rtx or target.version >= REMOVED_IN or asked == "int8":
        return
    records: list[driver.Record] = []
    legal = legalise(proven.source, records, before_expanding=[step])
    if not (records := [record for record in records if record.name == step.name and record.applied]):
        return
    job.log.note(
        f"`build` uses TensorRT's {PLUGIN} if that is faster. "
        "A program of your own must then call init_libnvinfer_plugins before it loads the engine."
    )
    failed = {record.name for record in proven.plain.records if record.rolled_back}
    graph = driver.run(legal, [step for step in DEFAULT if step.name not in failed]).graph
    if asked != "fp16":
        yield Variant(f"{proven.plain.precision}-plugin", proven.plain.precision, graph, records)
    if halved is not None and halved.lowered_layers:
        yield Variant("fp16-plugin", "fp16", _halved_alike(graph, proven.plain.graph, halved), records)


def _halved_alike(graph: Graph, model: Graph, halved: Halved) -> Graph:
    """Lower the nodes that `model` lowers. The two graphs number their tensors differently, so labels stand in."""
    lowered = {(node.y.label, node.op) for node in half_nodes(model, halved.kept)}
    lowered -= {(node.y.label, node.op) for node in model.walk() if node.y.name in halved.kept}
    return to_half(graph, {node.y.name for node in graph.walk() if (node.y.label, node.op) not in lowered})
