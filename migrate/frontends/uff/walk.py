"""Follow a UFF graph's edges. Only this is common to the export and to the evaluation: it computes nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from migrate.frontends.uff.graph import ANCHORS, UffGraph, UffNode, damaged
from rewrites.ir.errors import UnsupportedError

T = TypeVar("T")
ARITY = {
    **dict.fromkeys("Binary Conv FullyConnected Gather GatherV2 Pad Reshape _BatchTilePlugin_TRT".split(), 2),
    **dict.fromkeys(ANCHORS, 0),
    **dict.fromkeys(["Concat", "Stack", "_FlattenConcat_TRT", "_NMS_TRT"]),
    "ConvTranspose": 3,
    "StridedSlice": 4,
    "BatchNorm": 5,
}
"""None for any number. The other standard operations and stock plugins take one input."""


def drop_control_edges(node: UffNode, wanted: int | None) -> None:
    """Keep only the first inputs. The writer dropped the `^` of control edges, which stand after them."""
    if len(node.inputs) < (1 if wanted is None else wanted):
        raise damaged(f"node {node.name!r} ({node.op}) has {len(node.inputs)} inputs, and needs {wanted or 1}")
    node.inputs = node.inputs[:wanted]


def operands(graph: UffGraph, node: UffNode, results: Mapping[str, Sequence[T]]) -> list[T]:
    found: list[T] = []
    for edge in node.inputs:
        given, source = results[edge.node], graph.nodes[edge.node]
        if source.op in ANCHORS and node.op == "Concat":
            found += given
        elif edge.port is None and len(given) > 1 and source.op != "_NMS_TRT":
            raise UnsupportedError(
                f"it reads one of the {len(given)} outputs of {edge.node!r}, and a UFF file does not record which; "
                "convert the frozen graph instead"
            )
        elif (edge.port or 0) >= len(given):
            raise UnsupportedError(f"it reads output {edge.port} of {edge.node!r}, which has {len(given)}")
        else:
            found.append(given[edge.port or 0])
    return found
