"""Bitwise ops, as arithmetic: TensorRT has none."""

from __future__ import annotations

import numpy as np

from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Value


def _widened(x: Value) -> Value:
    """Return x in int32 if that holds its type, since TensorRT before 10 has no int64."""
    return x.cast(np.int32 if np.can_cast(x.dtype, np.int32) else np.int64)


def _bits(x: Value, width: int) -> Value:
    """Spread the bits of the two's complement along a new last axis, the lowest first."""
    wide = _widened(x).unsqueeze(-1)
    negative, digits = (wide < 0).cast(wide.dtype), 8 * wide.dtype.itemsize - 1
    shifted = (wide < 0).where(-1 - wide, wide) / (1 << np.arange(min(width, digits)))
    ones = (shifted - shifted / 2 * 2).pad_axis(-1, 0, max(width - digits, 0))
    return ones + negative - 2 * ones * negative


@lowers("BitwiseAnd BitwiseOr BitwiseXor")
def combine(op: Op, a: Value, b: Value) -> Value:
    for x, mask in ((a, b), (b, a)):
        if op.type == "BitwiseAnd" and mask.const is not None and not mask.rank:
            (low,) = mask.ints()
            if 0 <= low < 2**62 and not low & (low + 1):
                return (x.cast(np.int64) % (low + 1)).cast(x.dtype)
    width = 8 * a.dtype.itemsize
    left, right = _bits(a, width), _bits(b, width)
    both = left * right
    ones = both if op.type == "BitwiseAnd" else left + right - both * (1 + (op.type == "BitwiseXor"))
    total = ones * (1 << np.arange(width, dtype=np.uint64)).astype(ones.dtype)
    while (width := width // 2) > 0:  # Runtimes may reduce large integers in floats.
        total = total.slice(-1, 0, width) + total.slice(-1, width)
    return total.squeeze(-1).cast(a.dtype)


@lowers("Invert")
def invert(op: Op, x: Value) -> Value:
    return x.like(np.invert(np.zeros((), x.dtype))) - x


@lowers("LeftShift RightShift")
def shift(op: Op, x: Value, places: Value) -> Value:
    width = 8 * x.dtype.itemsize
    places, wide = places.clip(0, width - 1).cast(np.int32), _widened(x)
    powers = op.b.constant((1 << np.arange(width)).astype(wide.dtype)).gather(places)
    if op.type == "LeftShift":
        return (wide * powers).cast(x.dtype)
    y = wide // powers
    if wide.dtype.itemsize == x.dtype.itemsize:  # The last power is negative.
        y = places.eq(width - 1).where(-(wide < 0).cast(wide.dtype), y)
    return y.cast(x.dtype)


@lowers("Bitcast", "Between integer types of one width.")
def reinterpret(op: Op, x: Value) -> Value:
    target = op.dtype()
    if target != x.dtype and (x.dtype.itemsize != target.itemsize or not {x.dtype.kind, target.kind} <= set("iu")):
        raise UnsupportedError(f"an engine cannot read the bits of {x.dtype} as {target}")
    return x.cast(target)
