"""The changes without which TensorRT builds no engine. Unlike rewrites, they cannot be left out."""

from __future__ import annotations

from rewrites.bounded import bound_sizes
from rewrites.core.errors import NodeError
from rewrites.core.graph import Graph
from rewrites.core.retrace import retrace
from rewrites.driver import Record
from rewrites.limits import LIMITS
from rewrites.rankings import shorten_top_k
from rewrites.suppression import MOST_UNROLLED_PICKS, expand_suppression
from rewrites.types import widen_types
from rewrites.vectorise.classes import merge_suppressions
from rewrites.vectorise.loops import vectorise_maps

MOST_PICKS = 4000
"""Steps of suppression in the whole graph, beyond which building would take hours."""


def legalise(source: Graph, records: list[Record] | None = None) -> Graph:
    """A new graph, or UnsupportedError. What each step did is added to `records`."""
    graph = widen_types(bound_sizes(source))
    graph = retrace(source) if graph is source else graph
    for step in (merge_suppressions, shorten_top_k, vectorise_maps, expand_suppression, *LIMITS):
        if step is expand_suppression:
            _refuse_endless_suppression(graph)
        graph = step.run(graph, record := Record(step.name))
        if records is not None and (record.applied or record.skipped):
            records.append(record)
    return graph


def _refuse_endless_suppression(graph: Graph) -> None:
    nodes = [node for node in graph.walk() if node.op == "Suppress"]
    if sum(node.attrs["limit"] for node in nodes if node.attrs["limit"] <= MOST_UNROLLED_PICKS) > MOST_PICKS:
        reason = f"it is one of {len(nodes)} suppressions that are not recognised as copies for each class, so cannot be merged"
        raise NodeError(nodes[1].y.name.partition("#")[0], reason)
