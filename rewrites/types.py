"""Types that TensorRT cannot compute in are carried in wider ones, with the same wrapping."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rewrites.core.errors import UnsupportedError
from rewrites.core.graph import Graph
from rewrites.core.retrace import Retracer
from rewrites.core.values import Value

CARRIERS = {
    "float64": "float32",
    "bfloat16": "float32",
    "int8": "int32",
    "uint8": "int32",
    "int16": "int32",
    "uint16": "int32",
    "uint32": "int64",
    "uint64": "int64",
}
KEPT_AT_THE_BOUNDARY = ("int8", "uint8")
OVERFLOWING = frozenset("Abs Add CumSum Div MatMul Mul Neg Pow ReduceProd ReduceSum Sub Sum".split())
QUANTISING = ("QuantizeLinear", "DequantizeLinear")


def widen_types(graph: Graph) -> Graph:
    values = (value for node in graph.walk() for value in (*node.inputs, *node.outputs))
    needed = any(value.dtype.name in CARRIERS for value in (*graph.inputs, *values))
    return _Widener(graph).run() if needed else graph


def _carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind in "OSUc":
        raise UnsupportedError(f"an engine cannot hold {'complex numbers' if dtype.kind == 'c' else 'strings'}")
    return np.dtype(CARRIERS.get(dtype.name, dtype))


def _wrapped(value: Value, dtype: np.dtype[Any]) -> Value:
    if dtype.kind not in "iu" or dtype.name not in CARRIERS or dtype.itemsize == 8:
        return value
    low = int(np.iinfo(dtype).min)
    return (value - low) % (1 << 8 * dtype.itemsize) + low


class _Widener(Retracer):
    def input(self, tensor: Any) -> Value:
        dtype = tensor.dtype if tensor.dtype.name in KEPT_AT_THE_BOUNDARY else _carrier(tensor.dtype)
        return self.b.input(tensor.name, dtype, tensor.shape)

    def output(self, tensor: Any) -> Mapping[str, Value]:
        value = self.get(tensor)
        if tensor.dtype.name in KEPT_AT_THE_BOUNDARY:
            value = value.cast(np.float32).cast(tensor.dtype)  # The one cast to 8 bits that every TensorRT has.
        return {tensor.name: value}

    def _widened(self, value: Value | None) -> Value | None:
        if value is None or value.dtype.name not in CARRIERS:
            return value
        is_bytes = value.const is None and value.dtype.name in KEPT_AT_THE_BOUNDARY
        return (value.cast(np.float32) if is_bytes else value).cast(_carrier(value.dtype))

    def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        dtype = node.y.dtype
        if node.op in QUANTISING:
            return super().node(node, args)
        if node.op == "Cast":
            x: Any = args[0] if dtype.kind == "f" else self._widened(args[0])
            fits = node.x.dtype.kind != "f" and np.can_cast(node.x.dtype, dtype)
            return [x.cast(_carrier(dtype)) if fits else _wrapped(x.cast(_carrier(dtype)), dtype)]
        if node.op == "ConstantOfShape":
            return [self.b.full(args[0], node.attrs.get("value", np.zeros(1)).flat[0], _carrier(dtype))]
        results = super().node(node, [self._widened(x) for x in args])
        return [_wrapped(y, dtype) for y in results] if node.op in OVERFLOWING else results
