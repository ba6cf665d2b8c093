"""Fake quantisation and TensorFlow 1's eight-bit ops, computed in float on the same integer codes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.export.ops.arithmetic import round_half_away
from migrate.frontends.tensorflow.export.ops.convolution import convolve
from migrate.frontends.tensorflow.export.ops.linalg import matmul
from migrate.frontends.tensorflow.export.ops.pooling import pooled
from migrate.frontends.tensorflow.export.ops.resize import pixel_ratio
from migrate.frontends.tensorflow.export.registry import Op, carrier, lowers
from migrate.frontends.tensorflow.export.windows import Layout
from migrate.frontends.tensorflow.library import session, tf, v1
from rewrites.ir.values import Value


def _unfused(product: Value) -> Value:
    """Keep a product that is never negative out of a fused multiply-add, which would skip its rounding."""
    return product.maximum(0)


def _limits(dtype: Any) -> tuple[int, int]:
    info = np.iinfo(dtype if isinstance(dtype, np.dtype) else carrier(dtype))
    return int(info.min), int(info.max)


def _on_axis(op: Op, x: Value, *ranges: Value) -> list[Value]:
    axis = op.get("axis", -1)
    return [r.reshape([]) if axis == -1 else r.along(axis, x.rank) for r in ranges]


@lowers("FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel")
def fake_quantise(op: Op, x: Value, *bounds: Value) -> Value:
    low, high = bounds or (x.like(op["min"]), x.like(op["max"]))
    first, last = int(op["narrow_range"]), (1 << op["num_bits"]) - 1
    step = (high - low) / (last - first)
    zero = round_half_away((first - low / step).clip(first, last))  # The range moves so that 0 is a level.
    start, stop = (first - zero) * step, (last - zero) * step
    inverse, shifted = (last - first) / (high - low), x.clip(start, stop) - start
    # Each kernel has its own order of roundings, which decides the values at the edge of a step.
    levels = shifted / step if op.type.endswith("Vars") else _unfused(shifted * inverse)
    y = (levels - (-start * inverse + 0.5).apply("Floor") + 0.5).apply("Floor") * step
    return (low.eq(0) & high.eq(0)).where(0, y) if bounds else y


def _symmetric_scale(low: Value, high: Value, first: int, last: int) -> Value:
    """Return the most levels per unit at which both ends of the range fit."""
    sides = [
        (end * level > 0).where(level / end, np.finfo(np.float32).max) for end, level in ((low, first), (high, last))
    ]
    return sides[0].minimum(sides[1])


@lowers("QuantizeAndDequantize QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4")
def quantise_and_back(op: Op, x: Value, *operands: Value) -> Value:
    low, high, *bits = operands or (x.like(op["input_min"]), x.like(op["input_max"]))
    width = bits[0].ints("the number of bits")[0] if bits else op["num_bits"]
    half = 1 << width - 1
    first, last = (op.get("narrow_range", 0) - half, half - 1) if op["signed_input"] else (0, 2 * half - 1)
    others = [axis for axis in range(x.rank) if axis != op.get("axis")]
    low, high = _on_axis(op, x, low, high) if op["range_given"] else (x.reduce(k, others, True) for k in ("Min", "Max"))
    scale = _symmetric_scale(low, high, first, last)
    scaled = (x * scale).clip(first, last) if op["range_given"] else x * scale
    return ((scaled + 0.5).apply("Floor") if op.get("round_mode") == "HALF_UP" else scaled.apply("Round")) / scale


def _step(dtype: Any, low: Value, high: Value) -> Value:
    first, last = _limits(dtype)
    return (high - low) / float(last - first)


def _to_float(codes: Value, low: Value, high: Value, exact: bool = False) -> Value:
    """Dequantise by MIN_FIRST, the scheme of all the Quantized ops."""
    step = _step(codes.dtype, low, high)
    start = (abs(step) < np.finfo(np.float32).tiny).where(low, round_half_away(low / step) * step)
    scaled = codes.cast(np.float32) * step
    scaled = _unfused(scaled) if exact and codes.dtype.kind == "u" else scaled
    return scaled + (start - step * float(_limits(codes.dtype)[0]))


def _to_codes(
    x: Value, low: Value, high: Value, dtype: np.dtype[Any], clamp: bool = True, double: bool = False
) -> Value:
    """Quantise by MIN_FIRST. A range often starts half a step from zero, where a kernel in `double` differs."""
    first, last = _limits(dtype)
    scale = high.eq(low).where(0, float(last - first) / (high - low))
    start = round_half_away(low * scale)
    if double and (width := high - low).const is not None and width.const.all():
        levels = float(last - first + 1)
        start = round_half_away(
            low.cast(np.float64) * (levels / (width.cast(np.float64) * (levels / (levels - 1))))
        ).cast(x.dtype)
    codes = round_half_away(x * scale) - (start - float(first))
    return codes.clip(first, min(last, 2**31 - 128)) if clamp else codes


@lowers("Dequantize", "A range so narrow that TensorFlow's step underflows gives its minimum.", cheap=True)
def dequantise(op: Op, codes: Value, low: Value, high: Value) -> Value:
    (first, last), (low, high) = _limits(codes.dtype), _on_axis(op, codes, low, high)
    if op["mode"] == "MIN_FIRST":
        return _to_float(codes, low, high)
    if op["mode"] == "MIN_COMBINED":
        return (codes.cast(np.float32) - float(first)) * _step(codes.dtype, low, high) + low
    step = high / float(last) if first == 0 else (low / float(first + op["narrow_range"])).maximum(high / float(last))
    return codes.cast(np.float32) * step


@functools.cache
def _runs_on_onednn() -> bool:
    """Tell whether TensorFlow uses oneDNN, which rounds the gap to the range's start and not both its ends."""
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32)
        codes = tf.raw_ops.QuantizeV2(input=x, min_range=-0.4, max_range=254.6, T=tf.quint8, mode="MIN_FIRST").output
    with session(graph) as running:
        return bool(running.run(codes, {x: [0.4]}).view(np.uint8)[0] == 1)


@lowers("QuantizeV2", "MIN_FIRST rounds as the installed TensorFlow does, with or without oneDNN.", cheap=True)
def quantise(op: Op, x: Value, given_low: Value, given_high: Value) -> list[Value]:
    (first, last), dtype = _limits(op["T"]), op.dtype()
    low, high = _on_axis(op, x, given_low, given_high)
    least = abs(low).maximum(abs(high)).maximum(1) * op["ensure_minimum_range"]
    low = low.minimum(0)
    high = high.maximum(low + least).maximum(0)
    is_plain = dtype == np.uint8 and op["axis"] == -1 and not op["narrow_range"] and x.const is None
    if op["mode"] == "MIN_FIRST" and is_plain and _runs_on_onednn():
        codes = ((x - low) * (255 / (high - low))).apply("Round").clip(0, 255)
    elif op["mode"] == "MIN_FIRST":
        codes = _to_codes(x, low, high, dtype)
    elif op["mode"] == "MIN_COMBINED":
        codes = round_half_away((x.clip(low, high) - low) * (float(last - first) / (high - low)) + float(first))
    else:
        first += op["narrow_range"]
        scale = _symmetric_scale(low, high, first, last)
        low, high = float(first) / scale, float(last) / scale
        scaled = x.clip(low, high) * scale
        codes = scaled.apply("Round") if op["round_mode"] == "HALF_TO_EVEN" else round_half_away(scaled)
    return [codes.cast(dtype), *(end.reshape([] if op["axis"] == -1 else [-1]) for end in (low, high))]


def _centred(codes: Value, low: Value, high: Value) -> Value:
    return codes.cast(np.float32) - _to_codes(low.like(0), low, high, codes.dtype, clamp=False, double=True)


@lowers("QuantizedMatMul QuantizedConv2D QuantizedMul", "The sums are computed in float32.", cheap=True)
def multiply(op: Op, a: Value, b: Value, *ranges: Value) -> list[Value]:
    a_range, b_range = [r.reshape([]) for r in ranges[:2]], [r.reshape([]) for r in ranges[2:]]
    left, right = _centred(a, *a_range), _centred(b, *b_range)
    product = matmul if "MatMul" in op.type else convolve
    total = left * right if op.type == "QuantizedMul" else product(op, left, right)
    step = _step(a.dtype, *a_range) * _step(b.dtype, *b_range)
    return [total.apply("Round").cast(op.dtype()), *(step * float(limit) for limit in _limits(op.dtype()))]


@lowers("QuantizedBiasAdd QuantizedAdd", cheap=True)
def add(op: Op, a: Value, b: Value, *ranges: Value) -> list[Value]:
    a_low, a_high, b_low, b_high = (r.reshape([]) for r in ranges)
    headroom = float(1 << (17 if op.type == "QuantizedBiasAdd" else 14))
    reach = a_high.maximum(-a_low).maximum(b_high.maximum(-b_low)) * headroom
    codes = [round_half_away(_to_float(*side) * (2.0**31 / reach)) for side in ((a, a_low, a_high), (b, b_low, b_high))]
    return [(codes[0] + codes[1]).cast(op.dtype()), -reach, reach]


def _wide_to_float(codes: Value, low: Value, high: Value) -> Value:
    """Dequantise 32-bit codes from the middle of the range, so that float32 keeps their precision."""
    return codes.cast(np.float32) * _step(codes.dtype, low, high) + (low + high) / 2


@lowers("RequantizationRange", cheap=True)
def used_range(op: Op, codes: Value, low: Value, high: Value) -> list[Value]:
    low, high = low.reshape([]), high.reshape([])
    values = _wide_to_float(codes, low, high) + _step(codes.dtype, low, high) / 2  # Zero lies between two levels.
    return [values.reduce("Min").minimum(0), values.reduce("Max")]


@lowers("Requantize QuantizeDownAndShrinkRange", cheap=True)
def requantise(op: Op, codes: Value, low: Value, high: Value, *wanted: Value) -> list[Value]:
    start, stop = (end.reshape([]) for end in wanted or used_range(op, codes, low, high))
    first, last = _limits(op.dtype())
    scale = stop.eq(start).where(0, float(last - first) / (stop - start))
    levels = ((_wide_to_float(codes, low.reshape([]), high.reshape([])) - start) * scale + 0.5).apply("Floor") + first
    return [levels.clip(first, last).cast(op.dtype()), start, stop]


@lowers("QuantizedRelu QuantizedRelu6", cheap=True)
def relu(op: Op, codes: Value, low: Value, high: Value) -> list[Value]:
    zero, six = (
        _to_codes(low.like(level), low.reshape([]), high.reshape([]), codes.dtype, double=True).cast(np.int32)
        for level in (0, 6)
    )
    y = codes.cast(np.int32).maximum(zero)
    return [(y.minimum(six) if op.type.endswith("6") else y).cast(op.dtype()), low, high]


@lowers("QuantizedMaxPool QuantizedAvgPool", cheap=True)
def pool(op: Op, codes: Value, low: Value, high: Value) -> list[Value]:
    layout = Layout.of(op, codes, 4)
    y = pooled(
        op, layout, layout.enter(codes.cast(np.float32)), layout.listed(op["ksize"]), layout.listed(op["strides"])
    )
    margin = 0.25 / int(np.prod(op["ksize"]))  # Without oneDNN, the average is an integer division.
    y = (y * 1024).apply("Round") / 1024 if _runs_on_onednn() else y + margin
    return [layout.leave(y).apply("Round" if _runs_on_onednn() else "Floor").cast(op.dtype()), low, high]


@lowers("QuantizedResizeBilinear", "Eight-bit codes.", cheap=True)
def resize(op: Op, codes: Value, size: Value, low: Value, high: Value) -> list[Value]:
    """Interpolate in TensorFlow's fixed point, with seven bits after the point."""
    y, centres = codes.cast(np.int32), 0.5 * op["half_pixel_centers"]
    for axis, new in reversed(list(enumerate(size.items(), 1))):
        source = (op.b.arange(new).cast(np.float32) + centres) * pixel_ratio(op, y.size(axis), new) - centres
        share = ((source - source.apply("Floor")) * 128).cast(np.int32).along(axis, 4)
        a, b = (y.gather(source.apply(end).cast(np.int64).clip(0, y.size(axis) - 1), axis) for end in ("Floor", "Ceil"))
        y = a * 128 + (b - a) * share if axis == 2 else a + (b - a) / 128 * share
    return [((y + 64) / 128).cast(op.dtype()), low, high]


@lowers("QuantizedReshape", cheap=True)
def reshape(op: Op, codes: Value, shape: Value, low: Value, high: Value) -> list[Value]:
    return [codes.reshape(shape.items()), low, high]


@lowers("QuantizedConcat", cheap=True)
def concat(op: Op, axis: Value, *operands: Value) -> list[Value]:
    n = op["N"]
    parts, lows, highs = operands[:n], *([r.reshape([]) for r in operands[i * n : i * n + n]] for i in (1, 2))
    low, high = lows[0].apply("Min", *lows[1:]).minimum(0), highs[0].apply("Max", *highs[1:])
    if _limits(op.dtype())[0] < 0:
        high = abs(low).maximum(abs(high))
        low = -high
    codes = [
        (start.eq(low) & stop.eq(high)).where(
            part.cast(np.float32), _to_codes(_to_float(part, start, stop, exact=True), low, high, op.dtype())
        )
        for part, start, stop in zip(parts, lows, highs, strict=True)
    ]
    return [op.b.concat(codes, axis.ints("the axis")[0]).cast(op.dtype()), low, high]
