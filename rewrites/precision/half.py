"""Lower a graph to fp16, with the inputs and outputs that it had."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from rewrites.fuse.matching import Window
from rewrites.ir import kinds
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Node, Value
from rewrites.precision import sums

HEAVY = frozenset("Conv ConvTranspose Einsum Gemm LSTM MatMul".split())
"""The ops that fp16 speeds up. Any other op runs in fp16 only if an input of it already is."""
FOLLOWERS = (kinds.ELEMENTWISE - {"Cast", "IsInf", "IsNaN"}) | kinds.MOVES | kinds.REDUCTIONS
FOLLOWERS |= frozenset(
    "AveragePool BatchNormalization DepthToSpace GatherElements GatherND GlobalAveragePool GlobalMaxPool "
    "InstanceNormalization LayerNormalization LogSoftmax MaxPool Pad Resize Softmax SpaceToDepth".split()
)
EXACT = kinds.MOVES | frozenset("Abs Clip DepthToSpace Max MaxPool Min Neg Pad Relu SpaceToDepth Where".split())
"""Each element of their result is one of their operands', but for its sign. So they round nothing."""


def to_half(graph: Graph, keep_fp32: Collection[str] = (), precise: Collection[str] = ()) -> Graph:
    """Lower all nodes but `keep_fp32`. Those in `precise` get more exact sums. Nodes go by their first outputs."""
    return _Halver(graph, keep_fp32, precise).run()


def simulate_half(graph: Graph, keep_fp32: Collection[str] = (), precise: Collection[str] = ()) -> Graph:
    """Simulate what a GPU makes of `to_half`: every op rounds its result, and a long sum also rounds on the way.

    A CPU runs a true fp16 graph more exactly than that.
    """
    return Simulator(graph, keep_fp32, precise).run()


def with_roundings(graph: Graph) -> Graph:
    """Write an fp16 graph as fp32 ops whose results are cast to fp16, so that they round and overflow as written.

    ONNX Runtime computes a run of fp16 nodes in fp32 throughout, which hides both.
    """
    return _Rounder(graph).run()


def half_nodes(graph: Graph, keep_fp32: Collection[str] = ()) -> list[Node]:
    """Return the nodes that `to_half` changes, in order."""
    chosen: dict[Node, None] = {}
    for node in graph.walk():
        if node.y.name in keep_fp32 or node.y.dtype != np.float32 or node.domain:
            continue
        if node.op in HEAVY or (node.op in FOLLOWERS and any(x.node in chosen for x in _operands(node))):
            chosen[node] = None
    return list(chosen)


def _operands(node: Node) -> list[Value]:
    return [x for x in node.inputs[: 1 if node.op == "Resize" else None] if x.name and x.dtype == np.float32]


class _Rounder(Retracer):
    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self.exact: dict[Value, Value] = {}
        """The fp32 tensors that hold the same numbers as these in fp16, and so spare two casts."""

    def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        if node.op in ("Cast", "Loop", "Shape") or not any(x is not None and x.dtype == np.float16 for x in args):
            return super().node(node, [self.exact.get(args[0], args[0])] if node.op == "Cast" else args)
        wide = [self.exact.get(x, x).cast(np.float32) if x is not None and x.dtype == np.float16 else x for x in args]
        pairs = [
            (y, y.cast(old.dtype) if old.name else y)
            for y, old in zip(super().node(node, wide), node.outputs, strict=False)
        ]
        self.exact.update((rounded, y) for y, rounded in pairs if node.op in EXACT)
        return [rounded for _, rounded in pairs]


class _Halver(Retracer):
    def __init__(self, source: Graph, keep_fp32: Collection[str], precise: Collection[str]) -> None:
        super().__init__(source)
        self.chosen = set(half_nodes(source, keep_fp32))
        self.precise = {node for node in self.chosen if node.y.name in precise and sums.can_be_precise(node)}
        self.widened: dict[Value, Value] = {}
        self.lowered: dict[Value, Value] = {}
        """Constants are folded anew each time that they are cast, so weights that steps share are cast once, here."""

    def output(self, tensor: Any) -> Mapping[str, Value]:
        return {tensor.name: self.get(tensor).cast(tensor.dtype)}

    def body(self, body: gs.Graph, inputs: Sequence[Any]) -> list[Any]:
        return [y.cast(tensor.dtype) for y, tensor in zip(super().body(body, inputs), body.outputs, strict=True)]

    def lower(self, value: Value) -> Value:
        return value.cast(np.float16)

    def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        lowered = _operands(node) if node in self.chosen else []
        for index, (old, new) in enumerate(zip(node.inputs, args, strict=True)):
            if old in lowered:
                args[index] = self.lowered[new] = self.lowered[new] if new in self.lowered else self.lower(new)
            elif new is not None and node.op != "Shape":
                args[index] = new.cast(old.dtype)
        return self.emit(node, args)

    def emit(self, node: Node, args: list[Any]) -> Sequence[Any]:
        if node not in self.precise:
            return super().node(node, args)
        x, w = args[:2]
        if (conv := Window.of(node)) is not None:
            return [sums.precise_convolution(replace(conv, x=x, w=w.array(), bias=conv.bias.astype(np.float16)))]
        self.widened[w] = self.widened[w] if w in self.widened else w.cast(np.float32)
        return [sums.precise_product(x, self.widened[w])]


class Simulator(_Halver):
    def lower(self, value: Value) -> Value:
        return value.cast(np.float16).cast(np.float32)

    def emit(self, node: Node, args: list[Any]) -> Sequence[Any]:
        results = list(Retracer.node(self, node, args))
        if node in self.chosen:
            exact = results[0]
            if sums.terms(node) > 1:  # The bias comes after the sum, and may cancel most of it.
                has_bias = node.op.startswith("Conv") and node.arg(2) is not None
                total = exact - args[2].along(1, exact.rank) if has_bias else exact
                results[0] = exact + (self.lower(total) - total) * sums.error_growth(node, node in self.precise)
            results[0] = exact if node.op in EXACT else self.lower(results[0])
            self.lowered.update((y, y) for y in results)
        return results
