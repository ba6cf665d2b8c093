"""The changes without which TensorRT builds no engine. Unlike rewrites, they cannot be left out."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rewrites.driver import Record, Rewrite
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import retrace
from rewrites.legalise.bounded.translate import bound_sizes
from rewrites.legalise.detections import expand_detections
from rewrites.legalise.integers import compute_in_integers
from rewrites.legalise.limits import LIMITS
from rewrites.legalise.rankings import shorten_top_k
from rewrites.legalise.suppression import describe_suppressions, expand_suppression
from rewrites.legalise.types import widen_types
from rewrites.legalise.vectorise.classes import merge_suppressions
from rewrites.legalise.vectorise.loops import vectorise_maps

MOST_NOTES = 6


def legalise(
    source: Graph,
    records: list[Record] | None = None,
    note: Callable[[str], None] | None = None,
    before_expanding: Sequence[Rewrite] = (),
) -> Graph:
    """Return a graph that TensorRT can build, or raise UnsupportedError. Report to `records` and `note`."""
    records = [] if records is None else records
    graph = source
    for convert in (bound_sizes, compute_in_integers, widen_types):
        before, graph = graph, convert(graph)
        records += [Record(convert.__name__, applied=1)] if graph is not before else []
    graph = retrace(source) if graph is source else graph
    expanding = (expand_detections, expand_suppression)
    for step in (merge_suppressions, shorten_top_k, vectorise_maps, *before_expanding, *expanding, *LIMITS):
        if step is expanding[0] and note is not None:
            for sentence in describe_suppressions(graph)[:MOST_NOTES]:
                note(sentence)
        graph = step.run(graph, record := Record(step.name))
        records += [record] if record.applied or record.skipped else []
    return graph
