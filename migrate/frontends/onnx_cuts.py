"""Find the cuts that leave some nodes out of an ONNX graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from rewrites.legalise.imported.translate import all_nodes

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN", "Loop")


@dataclass(frozen=True)
class Cut:
    inputs: Sequence[str]
    outputs: Sequence[str]
    change: str
    lost_layers: int


def cuts_around(graph: gs.Graph, blocked: Sequence[gs.Node]) -> list[Cut]:
    """Return the cut after these nodes and the one before them, the one that keeps more layers first."""
    fed, ends = [t.name for t in graph.inputs], [t.name for t in graph.outputs]
    made = [t.name for node in blocked for t in node.outputs]
    data, lost = _following(graph, fed), _following(graph, made)
    entries = [name for node in blocked for name in _operands(node) if name in data and name not in fed]
    before = list(dict.fromkeys([*(name for name in ends if name not in lost), *entries]))
    layers, cuts = sum(node.op in LAYERS for node in graph.nodes), []
    for starts, outputs, change in (([*fed, *made], ends, "start after them"), (fed, before, "stop before them")):
        nodes = _needed(graph, outputs, starts)
        read = {name for node in nodes for name in _operands(node)}
        if nodes and not set(starts) & set(outputs):
            kept = sum(node.op in LAYERS for node in nodes)
            cuts.append(Cut([name for name in starts if name in read], outputs, change, layers - kept))
    return sorted(cuts, key=lambda cut: cut.lost_layers)


def _operands(node: gs.Node) -> list[str]:
    """List what a node reads, in its loops and branches too."""
    inner = (other for body in node.attrs.values() if isinstance(body, gs.Graph) for other in all_nodes(body))
    return [tensor.name for other in (node, *inner) for tensor in other.inputs]


def _following(graph: gs.Graph, starts: Iterable[str]) -> set[str]:
    found = set(starts)
    for node in graph.nodes:
        if node.op != "Shape" and found.intersection(_operands(node)):
            found.update(tensor.name for tensor in node.outputs)
    return found


def _needed(graph: gs.Graph, outputs: Iterable[str], starts: Collection[str]) -> list[gs.Node]:
    wanted, nodes = set(outputs), []
    for node in reversed(graph.nodes):
        if any(tensor.name in wanted and tensor.name not in starts for tensor in node.outputs):
            nodes.append(node)
            wanted.update(_operands(node))
    return nodes
