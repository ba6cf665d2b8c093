"""Lower a graph to INT8: symmetric QuantizeLinear and DequantizeLinear pairs before convolutions and products."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rewrites.ir.graph import Graph
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Node, Value, count

LEVELS = 127
DRAWN = 8192
"""How many of a tensor's elements are looked at, in each sample."""


def quantisable(graph: Graph, convolutions: bool = True) -> list[Node]:
    """Return the nodes that can run in INT8. Those in loops cannot, because their inputs cannot be measured."""

    def is_layer(node: Node) -> bool:
        if node.op == "MatMul":
            return node.inputs[1].rank == 2
        return convolutions and (node.op == "Conv" or (node.op == "ConvTranspose" and node.attrs.get("group", 1) == 1))

    return [
        node
        for node in graph.nodes
        if is_layer(node) and node.y.dtype == np.float32 and node.inputs[1].const is not None and node.x.from_data
    ]


def draw(x: Value) -> Value:
    """Return the tensor's largest magnitude, then the magnitudes of elements from all over it."""
    magnitudes = abs(x).reshape([-1])
    places = x.builder.constant(np.random.default_rng(0).integers(0, 2**31, DRAWN)) % x.builder.scalar(count(x.sizes))
    return x.builder.concat([magnitudes.reduce("Max", keep=True), magnitudes.gather(places)])


def scale_from(draws: Sequence[np.ndarray]) -> float:
    """Return the step with the least squared error: a smaller one clips large values, and resolves others better."""
    values = np.nan_to_num(np.concatenate(draws).astype(np.float64), posinf=0)
    steps = max(values.max(), 1e-12) * np.geomspace(1, 1 / 8, 25) / LEVELS
    return float(min(steps, key=lambda s: np.square(np.minimum(np.round(values / s), LEVELS) * s - values).sum()))


def to_int8(graph: Graph, scales: Mapping[str, float], chosen: Collection[str]) -> Graph:
    """Quantise the chosen nodes. `scales` has the step of each one's input, by its name. Biases stay float."""
    return _Quantiser(graph, scales, frozenset(chosen)).run()


class _Quantiser(Retracer):
    def __init__(self, source: Graph, scales: Mapping[str, float], chosen: frozenset[str]) -> None:
        super().__init__(source)
        self.scales, self.chosen = scales, chosen
        self.rounded: dict[Value, Value] = {}

    def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        if node.y.name in self.chosen:
            x, w = args[:2]
            if x not in self.rounded:
                self.rounded[x] = self._pair(x, np.array(self.scales[node.x.name]))
            if w not in self.rounded:
                axis = 0 if node.op == "Conv" else 1
                peaks = np.abs(np.moveaxis(w.const, axis, 0)).reshape(w.shape[axis], -1).max(1)
                self.rounded[w] = self._pair(w, np.maximum(peaks, 1e-12) / LEVELS, axis=axis)
            args[:2] = self.rounded[x], self.rounded[w]
        elif node.op == "Add" and any(x.name in self.chosen for x in node.inputs):
            args = [self.rounded.get(x, x) for x in args]  # TensorRT adds a shortcut inside the convolution then.
        return super().node(node, args)

    def _pair(self, x: Value, scale: np.ndarray, **attrs: int) -> Value:
        arguments = (x.like(scale), self.b.constant(np.zeros(scale.shape, np.int8)))
        return x.apply("QuantizeLinear", *arguments, **attrs).apply("DequantizeLinear", *arguments, **attrs)
