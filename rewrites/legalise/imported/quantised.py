"""Ops on 8-bit codes, computed in float32, which holds the codes exactly. TensorRT has no kernels for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import DTypeLike

from rewrites.ir import kinds
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Attrs, Value

BYTES = (np.int8, np.uint8)
KEEPING = kinds.MOVES | {"DepthToSpace", "GatherElements", "MaxPool", "ReduceMax", "ReduceMin", "SpaceToDepth"}
"""Ops whose results are codes that their operands hold."""
_EXACT_CASTS: WeakSet[Value] = WeakSet()


def floats(x: Value) -> Value:
    """Return codes as float32. Those that were rounded here are taken from before their cast."""
    cast = x.made_by("Cast")
    return cast.x if cast is not None and x in _EXACT_CASTS else x.cast(np.float32)


def _codes(whole: Value, dtype: DTypeLike) -> Value:
    _EXACT_CASTS.add(codes := whole.cast(dtype))
    return codes


def on_codes(op: str, attrs: Attrs, args: list[Any], count: int) -> list[Value]:
    """Apply one of `KEEPING`."""
    dtype = args[0].dtype
    operands = [floats(x) if x is not None and (not i or op == "Concat") else x for i, x in enumerate(args)]
    return [_codes(y, dtype) if y.is_float else y for y in args[0].builder.ops(op, operands, attrs, count)]


def resize(attrs: Attrs, x: Value, *options: Value | None) -> Value:
    """Resize codes. ONNX Runtime drops the fraction of an interpolated one."""
    y = floats(x).apply("Resize", *options, **attrs)
    return _codes(y if attrs.get("mode", "nearest") == "nearest" else y.apply("Sign") * abs(y).apply("Floor"), x.dtype)


def _filled(args: Sequence[Any], count: int) -> list[Any]:
    """Return the inputs, with None for the optional ones at the end."""
    return [*args, *[None] * (count - len(args))]


def _spread(parameter: Value, axis: int, rank: int) -> Value:
    if parameter.shape == (1,) * parameter.rank:
        return parameter.reshape([])
    return parameter.along(axis, rank) if parameter.rank == 1 else parameter


def _centred(x: Value, zero: Value | None, axis: int = 1) -> Value:
    return floats(x) if zero is None else floats(x) - _spread(floats(zero), axis, x.rank)


def _real(x: Value, scale: Value, zero: Value | None = None, axis: int = 1) -> Value:
    return _centred(x, zero, axis) * _spread(scale.cast(np.float32), axis, x.rank)


def _rounded(steps: Value, zero: Value | None, dtype: DTypeLike, axis: int = 1) -> Value:
    """Round to even and saturate. NaN becomes the lowest code, as in ONNX Runtime."""
    ends = np.iinfo(np.dtype(dtype).name)
    y = steps.apply("Round") + (0 if zero is None else _spread(floats(zero), axis, steps.rank))
    return _codes((y > ends.min).where(y, ends.min).minimum(ends.max), dtype)


def _quantise(attrs: Attrs, x: Value, scale: Value, zero: Value | None = None) -> Value:
    if attrs.get("block_size") or attrs.get("output_dtype") or (zero is not None and zero.dtype.kind not in "iu"):
        raise UnsupportedError("among ops on integer codes, only integer codes for a tensor or an axis are converted")
    axis = attrs.get("axis", 1)
    steps = x.cast(np.float32) / _spread(scale.cast(np.float32), axis, x.rank)
    return _rounded(steps, zero, np.uint8 if zero is None else zero.dtype, axis)


def _dequantise(attrs: Attrs, x: Value, scale: Value, zero: Value | None = None) -> Value:
    if attrs.get("block_size"):
        raise UnsupportedError("among ops on integer codes, scales for blocks are not converted")
    return _real(x, scale, zero, attrs.get("axis", 1)).cast(scale.dtype)


def _conv(attrs: Attrs, *args: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = _filled(args, 9)
    total = _centred(x, x_zero).apply("Conv", _centred(w, w_zero, 0), None if bias is None else floats(bias), **attrs)
    return _rounded(total * _spread(x_scale * w_scale / scale, 1, total.rank), zero, zero.dtype)


def _quantise_by_range(attrs: Attrs, x: Value) -> list[Value]:
    low, high = x.reduce("Min").minimum(0), x.reduce("Max").maximum(0)
    scale = high.eq(low).where(1, (high - low) / 255)
    zero = _rounded(-low / scale, None, np.uint8)
    return [_rounded(x / scale, zero, np.uint8), scale, zero]


def _integer_conv(attrs: Attrs, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None) -> Value:
    return _codes(_centred(x, x_zero).apply("Conv", _centred(w, w_zero, 0), **attrs).apply("Round"), np.int32)


def _integer_product(
    attrs: Attrs, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return _codes(_centred(a, a_zero, -2) @ _centred(b, b_zero, -1), np.int32)


def _matmul(attrs: Attrs, *args: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = args
    total = _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)
    factor = _spread(a_scale, -2, total.rank) * _spread(b_scale, -1, total.rank) / _spread(scale, -2, total.rank)
    return _rounded(total * factor.cast(np.float32), zero, zero.dtype, -2)


def _gemm(attrs: Attrs, *args: Any) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = _filled(args, 9)
    a, b = (x.transpose([1, 0]) if attrs.get(key) else x for x, key in ((a, "transA"), (b, "transB")))
    total = _centred(a, a_zero) @ _centred(b, b_zero) + (0 if bias is None else floats(bias))
    factor = a_scale * attrs.get("alpha", 1.0) * b_scale
    return total * factor if scale is None else _rounded(total * (factor / scale), zero, a.dtype)


def _binary(op: str) -> Callable[..., Value]:
    def lower(attrs: Attrs, *args: Any) -> Value:
        scale, zero = _filled(args, 8)[6:]
        return _rounded(_real(*args[:3]).apply(op, _real(*args[3:6])) / _spread(scale, 0, 1), zero, args[0].dtype)

    return lower


def _unary(op: str) -> Callable[..., Value]:
    def lower(attrs: Attrs, *args: Any) -> Value:
        attrs, x, (scale, zero) = dict(attrs), _real(*args[:3]), _filled(args, 5)[3:]
        is_last = attrs.pop("channels_last", 0)
        if op == "Softmax" and attrs.pop("opset", 13) < 13:
            y = x.apply("Flatten", axis=attrs.get("axis", -1) % x.rank).apply(op, axis=1).reshape(x.sizes)
        else:
            y = x.move_axis(-1, 1).apply(op, **attrs).move_axis(1, -1) if is_last else x.apply(op, **attrs)
        return _rounded(y / _spread(scale, 0, 1), zero, args[0].dtype)

    return lower


def _concat(attrs: Attrs, scale: Value, zero: Value, *args: Any) -> Value:
    parts = [_real(*args[i : i + 3]) for i in range(0, len(args), 3)]
    return _rounded(scale.builder.concat(parts, attrs["axis"]) / _spread(scale, 0, 1), zero, zero.dtype)


def _where(attrs: Attrs, condition: Value, *args: Any) -> Value:
    return _rounded(condition.where(_real(*args[:3]), _real(*args[3:6])) / args[6], args[7], args[0].dtype)


UNARY = "AveragePool GlobalAveragePool LeakyRelu Sigmoid Softmax".split()
OPERATORS: dict[str, Callable[..., Any]] = {
    "ConvInteger": _integer_conv,
    "DynamicQuantizeLinear": _quantise_by_range,
    "MatMulInteger": _integer_product,
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "com.microsoft.QGemm": _gemm,
    "com.microsoft.QLinearConcat": _concat,
    "com.microsoft.QLinearWhere": _where,
    **{f"com.microsoft.QLinear{op}": _binary(op) for op in ("Add", "Mul")},
    **{f"com.microsoft.QLinear{op}": _unary(op) for op in UNARY},
}
"""What ONNX Runtime's quantisers write, other than Q/DQ pairs."""
LOWERINGS = {**OPERATORS, "DequantizeLinear": _dequantise, "QuantizeLinear": _quantise}
