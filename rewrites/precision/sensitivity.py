"""Measure, in one run, how much of an fp16 graph's error each node causes.

The simulation runs beside the fp32 graph. A tensor's squared error is its node's own rounding plus what the operands
brought along, since the two are nearly independent. So the outputs' error can be handed back, node by node.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Node, Value
from rewrites.precision.half import HEAVY, Simulator

PRODUCTS = frozenset("Conv ConvTranspose Div Einsum Gemm MatMul Mul Pow".split())
"""An operand's relative error becomes the result's. In any other op, its absolute error does."""
Run = Callable[[Graph], Mapping[str, np.ndarray]]


def error_shares(graph: Graph, kept: Collection[str], precise: Collection[str], run: Run) -> dict[str, float] | None:
    """Return the share of the squared error that each fp16 node causes. None for layers in loops, or an overflow."""
    simulator = Simulator(graph, kept, precise)
    if any(node.y.scope.depth and node.op in HEAVY for node in simulator.chosen):
        return None
    sums = {key: float(value) for key, value in run(_measuring(graph, simulator)).items()}
    if not all(map(math.isfinite, sums.values())):
        return None

    def error(x: Value) -> float:
        return sums.get(f"error:{x.name}", 0.0)

    def relative(x: Value) -> float:
        return error(x) / (sums.get(f"size:{x.name}") or 1.0)

    def weight(node: Node, x: Value) -> float:
        copies = _count(node.y) / _count(x) if node.op in kinds.ELEMENTWISE else 1
        return relative(x) if node.op in PRODUCTS else error(x) * copies

    blame, shares = defaultdict[Value, float](float), dict[str, float]()
    for y in graph.results.values():
        blame[y] += 1.0 if y.dtype != np.float32 else relative(y) / (max(map(relative, graph.results.values())) or 1.0)
    for node in reversed(graph.nodes):
        total = sum(blame[y] for y in node.outputs)
        if rounding := [part for part in _parts(graph, node) if part in simulator.chosen]:
            y = max(node.outputs, key=blame.__getitem__) if node.op == "Loop" else node.y
            own = min(sums.get(f"own:{y.name}", 0.0) / (error(y) or 1.0), 1.0)
            shares.update((part.y.name, total * own / len(rounding)) for part in rounding)
            total *= 1 - own
        weights = {x: weight(node, x) for x in _read_by(graph, node)}
        whole = sum(weights.values())
        for x, part in weights.items():
            blame[x] += total * (part / whole if whole else 1 / len(weights))
    whole = sum(shares.values())
    return {name: share / whole for name, share in shares.items()} if whole else None


def _parts(graph: Graph, node: Node) -> list[Node]:
    """A loop is measured as one node."""
    return [node, *graph.walk(node.attrs["body"])] if node.op == "Loop" else [node]


def _read_by(graph: Graph, node: Node) -> list[Value]:
    return [x for part in _parts(graph, node) for x in part.inputs if x.from_data and not x.scope.depth]


def _count(x: Value) -> int:
    return max(math.prod(size for size in x.shape if isinstance(size, int)), 1)


def _measuring(graph: Graph, simulator: Simulator) -> Graph:
    """Return a graph that gives sums of squares: of each tensor, of its error, and of its node's own error."""
    simulator.run()
    exact = Retracer(graph)
    exact.b, exact.values = simulator.b, {id(x): simulator.get(x) for x in graph.inputs}
    exact.trace(graph)
    ends, measured = set(graph.results.values()), {}
    for node in graph.nodes:
        unrounded: Sequence[Value] = ()
        for y in (y for y in node.outputs if y.dtype == np.float32 and y.from_data and id(y) in exact.values):
            if (rounded := simulator.get(y)) is (true := exact.get(y)):
                continue
            parts = {"error": rounded - true}
            if y in ends or any(reader.op in PRODUCTS and _has_two_operands(reader) for reader in y.outputs):
                parts["size"] = true
            if (y is node.y or node.op == "Loop") and not simulator.chosen.isdisjoint(_parts(graph, node)):
                unrounded = unrounded or _exact_once(graph, simulator, node)
                parts["own"] = rounded - unrounded[node.outputs.index(y)]
            measured.update({f"{kind}:{y.name}": x.reduce("SumSquare") for kind, x in parts.items()})
    return Graph(exact.b, measured or {"none": exact.b.constant(0.0, np.float32)})


def _exact_once(graph: Graph, simulator: Simulator, node: Node) -> Sequence[Value]:
    """Return what the node gives in fp32 for the simulated operands."""
    tracer, outer = Retracer(graph), (x for part in _parts(graph, node) for x in part.inputs if not x.scope.depth)
    tracer.b, tracer.values = simulator.b, {id(x): simulator.get(x) for x in outer}
    return tracer.node(node, list(map(tracer.get, node.inputs)))


def _has_two_operands(node: Node) -> bool:
    return sum(x.from_data for x in node.inputs) > 1
