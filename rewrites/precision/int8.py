"""Lower a graph to INT8, as symmetric QuantizeLinear and DequantizeLinear pairs. Weights and biases stay float."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rewrites.fuse.matching import number
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Node, Value, count
from rewrites.precision.placement import SHUFFLES, Placement

LEVELS = 127
DRAWN = 8192
"""How many of a tensor's elements are looked at, in each sample."""
VECTOR = 4
"""TensorRT's INT8 kernels read this many channels at once."""
SMALLEST_SHARE = 2.0**-20
"""A channel's scale is at least this share of its layer's largest. TensorRT multiplies and divides by it in fp32."""
SMALLEST_RANGE = 1e-12


def layers(graph: Graph) -> list[Node]:
    """Return the fp32 convolutions and products with constant weights. Inputs in a loop cannot be measured."""
    weighted = (node for node in graph.nodes if node.op in ("Conv", "ConvTranspose", "Gemm", "MatMul"))
    return [
        node
        for node in weighted
        if node.y.dtype == np.float32 and node.x.from_data and (w := node.inputs[1].const) is not None
        if (w.ndim == 2 or node.op != "MatMul") and w.size and np.isfinite(w).all()
    ]


def has_kernel(layer: Node) -> bool:
    """Tell whether each TensorRT from 8.2 on has an INT8 kernel for the layer's channels and groups."""
    shape, groups = layer.inputs[1].array().shape, layer.attrs.get("group", 1)
    if layer.op == "ConvTranspose":
        return groups == 1 and min(shape[:2]) >= VECTOR
    sizes = (shape[0] // groups, shape[1])
    return bool(groups == 1 or sizes == (1, 1) or not any(size % VECTOR for size in sizes))


def draw(x: Value) -> Value:
    """Return the tensor's largest magnitude, then the magnitudes of elements from all over it."""
    magnitudes = abs(x).reshape([-1])
    places = x.builder.constant(np.random.default_rng(0).integers(0, 2**31, DRAWN)) % x.builder.scalar(count(x.sizes))
    return x.builder.concat([magnitudes.reduce("Max", keep=True), magnitudes.gather(places)])


def scale_from(draws: Sequence[np.ndarray]) -> float:
    """Return the step with the least squared error: a smaller one clips large values, and resolves others better."""
    values = np.nan_to_num(np.concatenate(draws).astype(np.float64), posinf=0)
    steps = max(values.max(), SMALLEST_RANGE) * np.geomspace(1, 1 / 8, 25) / LEVELS
    return float(min(steps, key=lambda s: np.square(np.minimum(np.round(values / s), LEVELS) * s - values).sum()))


def scale_for(low: float, high: float) -> float:
    """Return the smallest step at which -128..127 covers a range. One that starts at 0 gets half of the levels."""
    return max(high / LEVELS, -low / (LEVELS + 1), SMALLEST_RANGE)


def weight_scales(rows: np.ndarray) -> np.ndarray:
    """Return a step for each row. A row that training left on a grid keeps that grid, and loses nothing."""
    peaks = np.abs(rows).max(1).astype(np.float64)
    peaks = np.maximum(peaks, max(peaks.max() * SMALLEST_SHARE, SMALLEST_RANGE))
    levels = np.arange(LEVELS, LEVELS // 2, -1)
    codes = (rows[:, :32] / peaks[:, None])[..., None] * levels
    fits = (np.abs(codes - np.round(codes)) < 1e-3).all(1)
    return np.asarray(peaks / levels[fits.argmax(1)])


def to_int8(graph: Graph, scales: Mapping[str, float], chosen: Collection[str]) -> Graph:
    """Quantise the chosen layers, and what joins them. `scales` has the steps of tensors, by their names."""
    return _Quantiser(graph, Placement(graph, scales, chosen)).run()


class _Quantiser(Retracer):
    def __init__(self, source: Graph, placement: Placement) -> None:
        super().__init__(source)
        self.placement = placement
        self.weights: dict[tuple[Value, str, int], Value] = {}

    def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        placement = self.placement
        if node.op == "Clip" and placement.is_int8(node.y) and (y := self._unclipped(node, args[0])) is not None:
            return [y]
        for index, x in enumerate(node.inputs if node.op not in SHUFFLES else ()):
            if x in placement.operands.get(node, ()):
                args[index] = self._pair(args[index], np.array(placement.steps[x]))
        if node in placement.layers:
            key = args[1], node.op, node.attrs.get("transB", 0)
            args[1] = self.weights[key] = self.weights[key] if key in self.weights else self._weights(node, args[1])
        return super().node(node, args)

    def _unclipped(self, clip: Node, x: Value) -> Value | None:
        """Leave a bound to the saturation of INT8. A Relu6 becomes a Relu, which each INT8 kernel has built in."""
        low, high, reach = number(clip.arg(1)), number(clip.arg(2)), (LEVELS - 0.5) * self.placement.steps[clip.y]
        if low is None or high is None or high < reach:
            return None
        return x.apply("Relu") if low == 0 else x if low <= -reach else None

    def _weights(self, layer: Node, w: Value) -> Value:
        if layer.op == "ConvTranspose":  # TensorRT 8 has misread the axis of their channels.
            return self._pair(w, weight_scales(w.array().reshape(1, -1))[0])
        axis = 0 if layer.op == "Conv" or layer.attrs.get("transB") else 1
        return self._pair(w, weight_scales(np.moveaxis(w.array(), axis, 0).reshape(w.fixed(axis), -1)), axis=axis)

    def _pair(self, x: Value, scale: np.ndarray, **attrs: int) -> Value:
        """Add a pair, or find the one that is there: the builder shares equal nodes."""
        arguments = (x.like(scale), self.b.constant(np.zeros(scale.shape, np.int8)))
        return x.apply("QuantizeLinear", *arguments, **attrs).apply("DequantizeLinear", *arguments, **attrs)
