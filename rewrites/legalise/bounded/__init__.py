"""Sizes that depend on the data, which TensorRT-RTX cannot have: pad each to its upper bound and carry the count."""

from __future__ import annotations

from rewrites.ir.graph import Graph
from rewrites.legalise.bounded.translate import Bounder, depends_on_data


def bound_sizes(graph: Graph) -> Graph:
    """An output whose size depends on the data comes padded with zeros, with its true shape in NAME_shape."""
    return Bounder(graph).run() if any(map(depends_on_data, graph.walk())) else graph
