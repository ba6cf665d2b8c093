"""The changes without which TensorRT builds no engine. Unlike rewrites, they cannot be left out."""

from __future__ import annotations

from rewrites.core.graph import Graph
from rewrites.core.retrace import retrace
from rewrites.driver import Record
from rewrites.limits import LIMITS
from rewrites.types import widen_types


def legalise(source: Graph) -> Graph:
    """A new graph, or UnsupportedError."""
    graph = widen_types(source)
    graph = retrace(source) if graph is source else graph
    for step in LIMITS:
        graph = step.run(graph, Record(step.name))
    return graph
