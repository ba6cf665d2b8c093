"""A graph in fp16, with the inputs and outputs that it had."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from rewrites.core import kinds
from rewrites.core.graph import Graph
from rewrites.core.retrace import Retracer
from rewrites.core.values import Node, Value

HEAVY = frozenset("Conv ConvTranspose Einsum Gemm LSTM MatMul".split())
"""The ops that fp16 speeds up. Any other op runs in fp16 only if an input of it already is."""
FOLLOWERS = (kinds.ELEMENTWISE - {"Cast", "IsInf", "IsNaN"}) | kinds.MOVES | kinds.REDUCTIONS
FOLLOWERS |= frozenset(
    "AveragePool BatchNormalization DepthToSpace GatherElements GatherND GlobalAveragePool GlobalMaxPool "
    "InstanceNormalization LayerNormalization LogSoftmax MaxPool Pad Resize Softmax SpaceToDepth".split()
)


def to_half(graph: Graph, keep_fp32: Collection[str] = ()) -> Graph:
    """`keep_fp32` names the first output of each node that stays as it is."""
    return _Halver(graph, frozenset(keep_fp32)).run()


def simulate_half(graph: Graph, keep_fp32: Collection[str] = ()) -> Graph:
    """What `to_half` computes if every op rounds its result. A CPU runs a true fp16 graph more exactly than that."""
    return _Simulator(graph, frozenset(keep_fp32)).run()


def half_nodes(graph: Graph, keep_fp32: Collection[str] = ()) -> list[Node]:
    """The nodes that `to_half` changes, in order."""
    chosen: dict[Node, None] = {}
    for node in graph.walk():
        if node.y.name in keep_fp32 or node.y.dtype != np.float32 or node.domain:
            continue
        if node.op in HEAVY or (node.op in FOLLOWERS and any(x.node in chosen for x in _operands(node))):
            chosen[node] = None
    return list(chosen)


def _operands(node: Node) -> list[Value]:
    return [x for x in node.inputs[: 1 if node.op == "Resize" else None] if x.name and x.dtype == np.float32]


class _Halver(Retracer):
    def __init__(self, source: Graph, keep_fp32: frozenset[str]) -> None:
        super().__init__(source)
        self.chosen = set(half_nodes(source, keep_fp32))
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
        return super().node(node, args)


class _Simulator(_Halver):
    def lower(self, value: Value) -> Value:
        return value.cast(np.float16).cast(np.float32)

    def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        results = list(super().node(node, args))
        if node in self.chosen:
            results[0] = results[0] if node.op in kinds.MOVES else self.lower(results[0])
            self.lowered.update((y, y) for y in results)
        return results
