"""Decide which tensors are held in INT8, so that TensorRT fuses each Q/DQ pair and stays in INT8 between layers.

A layer writes INT8 only if every reader of its result takes INT8, with one and the same scale. So shortcuts, pools and
concatenations between INT8 layers take INT8 too. A layer's own result gets no pair before its shortcut and activation.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from rewrites.ir import kinds
from rewrites.ir.graph import Graph
from rewrites.ir.values import Node, Value

SHUFFLES = kinds.RESHAPES | {"Transpose"}
"""TensorRT moves a pair across these by itself."""
COMMUTING = SHUFFLES | {"Concat", "GlobalMaxPool", "MaxPool"}
"""Rounding before these gives the same as rounding after them."""
AVERAGES = ("AveragePool", "GlobalAveragePool", "ReduceMean")
ACTIVATIONS = ("Clip", "LeakyRelu", "Relu")


def needing_scales(graph: Graph, layers: Collection[Node]) -> set[str]:
    """Return the names of the tensors whose scales a `Placement` of these layers may ask for."""
    joining = [node for node in graph.nodes if _is_shortcut(node) or _is_average(node)]
    return {node.x.name for node in layers} | {x.name for node in joining for x in node.inputs if x.from_data}


class Placement:
    """`operands` has what each node takes in INT8, and `steps` the scale of each such tensor."""

    def __init__(self, graph: Graph, scales: Mapping[str, float], chosen: Collection[str]) -> None:
        self.layers = {node for node in graph.nodes if node.y.name in chosen}
        self.operands: dict[Node, list[Value]] = {}
        self.steps: dict[Value, float] = {}
        ties = []
        for node in reversed(graph.nodes):
            data = node.inputs[: None if node.op == "Concat" else 1]
            if node.op in COMMUTING and self.is_int8(node.y) and all(x.from_data for x in data):
                self.operands[node] = list(data)
                ties += [(node.y, x) for x in data]
            elif (wanted := self._wanted(node)) and all(x.name in scales for x in wanted):
                self.operands[node] = wanted
                self.steps.update((x, scales[x.name]) for x in wanted)
        while any(self.steps.get(y) != self.steps.get(x) for y, x in ties):
            for y, x in ties:
                self.steps[y] = self.steps[x] = max(self.steps.get(y, 0), self.steps.get(x, 0))

    def is_int8(self, value: Value) -> bool:
        """Tell whether all that read the tensor take it in INT8."""
        readers = [node for node in value.outputs if node.op != "Shape"]
        return bool(readers) and all(value in self.operands.get(node, ()) for node in readers)

    def _wanted(self, node: Node) -> list[Value]:
        if node in self.layers:
            return [node.x]
        if _is_average(node):  # Beside a reader in float, the pair would be one more pass over the tensor.
            is_last = all(reader is node or reader in self.layers or reader.op == "Shape" for reader in node.x.outputs)
            return [node.x] if is_last and self.is_int8(node.y) else []
        if not _is_shortcut(node) or not any(_before_activation(x).node in self.layers for x in node.inputs):
            return []
        fused = next((x for x in node.inputs if x.node in self.layers and x.made_by("Conv") and x.used_once), None)
        wanted = [x for x in node.inputs if x is not fused]
        is_at_hand = fused is not None and all(self.layers.intersection(x.outputs) for x in wanted)
        return wanted if is_at_hand or self.is_int8(_after_activation(node.y)) else []


def _is_shortcut(node: Node) -> bool:
    return node.op == "Add" and node.y.rank > 3 and all(x.from_data and x.shape == node.y.shape for x in node.inputs)


def _is_average(node: Node) -> bool:
    return node.op in AVERAGES and node.x.rank == 4 and (node.op != "ReduceMean" or node.axes == [2, 3])


def _before_activation(value: Value) -> Value:
    return node.x if (node := value.made_by(*ACTIVATIONS)) is not None else value


def _after_activation(value: Value) -> Value:
    return value.outputs[0].y if len(value.outputs) == 1 and value.outputs[0].op in ACTIVATIONS else value
