"""Types that TensorRT cannot compute in are carried in wider ones, with the same wrapping."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Node, Value
from rewrites.legalise.narrowing import check_narrowing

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
OVERFLOWING = frozenset(
    "Abs Add BitShift BitwiseNot Conv CumSum Div Einsum Gemm MatMul Mul Neg Pow ReduceL1 ReduceProd ReduceSum "
    "ReduceSumSquare ScatterElements ScatterND Sub Sum".split()
)
ORDERING = kinds.COMPARISONS | frozenset("ArgMax ArgMin Clip Max Min ReduceMax ReduceMin TopK".split())
SIGN_BIT = -(2**63)
QUANTISING = ("QuantizeLinear", "DequantizeLinear")


def widen_types(graph: Graph) -> Graph:
    values = (value for node in graph.walk() for value in (*node.inputs, *node.outputs))
    if not any(value.dtype.name in CARRIERS for value in (*graph.inputs, *values)):
        return graph
    check_narrowing(graph)
    return _Widener(graph).run()


def _carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind in "OSUc":
        raise UnsupportedError(f"an engine cannot hold {'complex numbers' if dtype.kind == 'c' else 'strings'}")
    return np.dtype(CARRIERS.get(dtype.name, dtype))


def _wrapped(value: Value, dtype: np.dtype[Any]) -> Value:
    if dtype.kind not in "iu" or dtype.name not in CARRIERS or dtype.itemsize == 8:
        return value
    low = int(np.iinfo(dtype).min)
    return (value - low) % (1 << 8 * dtype.itemsize) + low


def _on_unsigned(node: Node, args: list[Any]) -> Sequence[Value] | None:
    """Compute an op that would misread the sign of the int64 that carries a uint64. Return None for any other."""
    op, x = node.op, args[0]
    if op in ORDERING:
        moved = [a + SIGN_BIT if a is not None and i < len(node.operands) else a for i, a in enumerate(args)]
        results = node.apply_to(moved)
        return [y + SIGN_BIT if old.dtype == np.uint64 else y for y, old in zip(results, node.outputs, strict=True)]
    if op in ("Abs", "Relu", "Sign"):
        return [(~x.eq(0)).cast(x.dtype) if op == "Sign" else x]
    if op == "Cast" and node.y.is_float:
        return [(x.cast(np.float32) + (x < 0).where(2.0**64, 0)).cast(_carrier(node.y.dtype))]
    if op not in ("Div", "Mod"):
        return None
    divisor = args[1]
    half = (x < 0).where((x + SIGN_BIT) / 2 + 2**62, x / 2)
    quotient = (divisor < 0).where(0, half / divisor * 2)
    quotient = quotient + (x - quotient * divisor + SIGN_BIT >= divisor + SIGN_BIT).cast(x.dtype)
    return [quotient if op == "Div" else x - quotient * divisor]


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
        if node.inputs and node.x.dtype == np.uint64:
            unsigned = _on_unsigned(node, [self._widened(x) for x in args])
            if unsigned is not None:
                return unsigned
        if node.op == "Cast":
            x: Any = args[0] if dtype.kind == "f" else self._widened(args[0])
            fits = node.x.dtype.kind != "f" and np.can_cast(node.x.dtype, dtype)
            return [x.cast(_carrier(dtype)) if fits else _wrapped(x.cast(_carrier(dtype)), dtype)]
        if node.op == "ConstantOfShape":
            return [self.b.full(args[0], node.attrs.get("value", np.zeros(1)).flat[0], _carrier(dtype))]
        results = super().node(node, [self._widened(x) for x in args])
        return [_wrapped(y, dtype) for y in results] if node.op in OVERFLOWING else results
