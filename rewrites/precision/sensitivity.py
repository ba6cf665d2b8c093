"""Measure, in one run, how much of an fp16 graph's error each node causes.

The simulation runs beside the fp32 graph. A tensor's squared error is its node's own rounding plus what the operands
brought along, since the two are nearly independent. So the outputs' error can be handed back, node by node.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Node, Value
from rewrites.precision.half import Simulator

PRODUCTS = frozenset("Conv ConvTranspose Div Einsum Gemm MatMul Mul Pow".split())
"""An operand's relative error becomes the result's. In any other op, its absolute error does."""
Run = Callable[[Graph], Mapping[str, np.ndarray]]


def error_shares(graph: Graph, kept: Collection[str], precise: Collection[str], run: Run) -> dict[str, float] | None:
    """Return the share of the squared error that each fp16 node causes. None for nodes in loops, or an overflow."""
    simulator = Simulator(graph, kept, precise)
    if any(node.y.scope.depth for node in simulator.chosen):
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

    blame, shares = defaultdict[Value, float](float), {}
    for y in graph.results.values():
        blame[y] += 1.0 if y.dtype != np.float32 else relative(y) / (max(map(relative, graph.results.values())) or 1.0)
    for node in reversed(graph.nodes):
        total = sum(blame[y] for y in node.outputs)
        if node in simulator.chosen:
            own = min(sums.get(f"own:{node.y.name}", 0.0) / (error(node.y) or 1.0), 1.0)
            shares[node.y.name], total = total * own, total * (1 - own)
        weights = {x: weight(node, x) for x in node.inputs if x.from_data}
        whole = sum(weights.values())
        for x, part in weights.items():
            blame[x] += total * (part / whole if whole else 1 / len(weights))
    whole = sum(shares.values())
    return {name: share / whole for name, share in shares.items()} if whole else None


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
        for y in (y for y in node.outputs if y.dtype == np.float32 and y.from_data and id(y) in exact.values):
            if (rounded := simulator.get(y)) is (true := exact.get(y)):
                continue
            parts = {"error": rounded - true}
            if y in ends or any(reader.op in PRODUCTS and _has_two_operands(reader) for reader in y.outputs):
                parts["size"] = true
            if node in simulator.chosen and y is node.y:
                parts["own"] = rounded - exact.node(node, [simulator.get(x) for x in node.inputs])[0]
            measured.update({f"{kind}:{y.name}": x.reduce("SumSquare") for kind, x in parts.items()})
    return Graph(exact.b, measured or {"none": exact.b.constant(0.0, np.float32)})


def _has_two_operands(node: Node) -> bool:
    return sum(x.from_data for x in node.inputs) > 1
