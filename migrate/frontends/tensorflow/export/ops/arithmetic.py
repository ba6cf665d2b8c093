"""Elementwise ops that tf2onnx lacks or gets wrong."""

from __future__ import annotations

import numpy as np

from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.values import Value


@lowers("Select SelectV2")
def select(op: Op, condition: Value, chosen: Value, otherwise: Value) -> Value:
    if op.type == "Select" and condition.rank == 1:  # A vector chooses whole rows.
        condition = condition.along(0, chosen.rank)
    return condition.where(chosen, otherwise)


@lowers("Less LessEqual Greater GreaterEqual Equal NotEqual")
def compare(op: Op, a: Value, b: Value) -> Value:
    """Compare in the operands' type. tf2onnx uses floats, which lose integers above 2**24 and hide a loop's count."""
    if op.type == "NotEqual":
        return ~a.eq(b)
    return a.eq(b) if op.type == "Equal" else a.apply(op.type.replace("Equal", "OrEqual"), b)


@lowers("BiasAdd BiasAddV1")
def bias_add(op: Op, x: Value, bias: Value) -> Value:
    return x + (bias.along(1, x.rank) if op.get("data_format", "").startswith("NC") and x.rank > 2 else bias)


@lowers("AddN AccumulateNV2")
def add_all(op: Op, first: Value, *others: Value) -> Value:
    return sum(others, first)


@lowers("FloorDiv")
def floor_divide(op: Op, a: Value, b: Value) -> Value:
    return a // b


@lowers("Div TruncateDiv")
def divide(op: Op, a: Value, b: Value) -> Value:
    quotient = a / b
    return (
        quotient.apply("Sign") * abs(quotient).apply("Floor") if a.is_float and op.type == "TruncateDiv" else quotient
    )


@lowers("FloorMod Mod TruncateMod")
def remainder(op: Op, a: Value, b: Value) -> Value:
    if not a.is_float:
        return a % b if op.type == "FloorMod" else a - a / b * b
    rest = a.apply("Mod", b, fmod=1)
    return (rest * b.apply("Sign") < 0).where(rest + b, rest) if op.type == "FloorMod" else rest


@lowers("DivNoNan MulNoNan")
def zero_if_second_is_zero(op: Op, a: Value, b: Value) -> Value:
    return b.eq(0).where(0, a / b if op.type == "DivNoNan" else a * b)


@lowers("Xdivy Xlogy Xlog1py")
def zero_if_first_is_zero(op: Op, a: Value, b: Value) -> Value:
    return a.eq(0).where(
        0, a / b if op.type == "Xdivy" else a * (b.apply("Log") if op.type == "Xlogy" else log_of_one_plus(b))
    )


@lowers("Log")
def logarithm(op: Op, x: Value) -> Value:
    """Keep the type. tf2onnx takes float64 through float32, which hides that from `rewrites.legalise.integers`."""
    return x.apply("Log")


@lowers("Log1p")
def log1p(op: Op, x: Value) -> Value:
    return log_of_one_plus(x)


def log_of_one_plus(x: Value) -> Value:
    """Compute log(1 + x), by a series where the sum would lose a small x."""
    return (abs(x) < 0.01).where(x * (1 - x * (0.5 - x * (1 / 3))), (x + 1).apply("Log"))


@lowers("Expm1")
def expm1(op: Op, x: Value) -> Value:
    return (abs(x) < 0.01).where(x * (1 + x * (0.5 + x * (1 / 6))), x.apply("Exp") - 1)


@lowers("Softplus")
def softplus(op: Op, x: Value) -> Value:
    """Keep large inputs away from TensorRT's Softplus, whose exponential would overflow."""
    return x.minimum(10 if x.dtype == np.float16 else 20).apply("Softplus").maximum(x)


@lowers("Inv")
def reciprocal(op: Op, x: Value) -> Value:
    return 1 / x


@lowers("IsFinite IsInf")
def is_finite(op: Op, x: Value) -> Value:
    return abs(x) < np.inf if op.type == "IsFinite" else abs(x).eq(np.inf)


@lowers("ApproximateEqual")
def nearly_equal(op: Op, a: Value, b: Value) -> Value:
    return abs(a - b) < op["tolerance"]


@lowers("ClipByValue")
def clip(op: Op, x: Value, low: Value, high: Value) -> Value:
    return x.minimum(high).maximum(low)


@lowers("Atan2")
def atan2(op: Op, y: Value, x: Value) -> Value:
    """Compute the angle. Equal magnitudes are a case of their own, as 0 / 0 and inf / inf are NaN."""
    x_sign, y_sign = (((v < 0) | (1 / v < 0)).where(v.like(-1), 1) for v in (x, y))  # 1 / -0 is negative.
    angle = abs(x).eq(abs(y)).where(x.eq(0).where(0, x_sign * y_sign), y / x).apply("Atan")
    return (x_sign < 0).where(angle + y_sign * np.pi, angle)


@lowers("LinSpace")
def linspace(op: Op, start: Value, stop: Value, number: Value) -> Value:
    place = op.b.arange(number)
    steps = start + place.cast(start.dtype) * ((stop - start) / (number - 1).maximum(1).cast(start.dtype))
    return place.eq(0).where(start, place.eq(op.b.scalar(number) - 1).where(stop, steps))


def round_half_away(x: Value) -> Value:
    """Round as C does. Adding a whole half would carry the float just below a half up to 1."""
    return x.apply("Sign") * (abs(x) + np.nextafter(x.dtype.type(0.5), x.dtype.type(0))).apply("Floor")
