"""Complex numbers as pairs of real tensors, and Fourier transforms as matrix products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.export.ops.arithmetic import atan2
from migrate.frontends.tensorflow.export.registry import Op, lowers
from migrate.frontends.tensorflow.export.traced import Complex
from migrate.frontends.tensorflow.graph import TfNode
from migrate.frontends.tensorflow.library import tf
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Value

LINEAR = frozenset(
    "Add AddV2 AddN Sub Neg Sum Mean Reshape Squeeze ExpandDims Transpose StridedSlice Slice GatherV2 ConcatV2 "
    "Pack Unpack Split "
    "SplitV Pad Tile ReverseV2 Roll Select SelectV2 ZerosLike BroadcastTo".split()
)
"""Ops that treat the real and imaginary parts alike."""
LONGEST_TRANSFORM = 8192


def on_complex(node: TfNode, inputs: list[Any], convert: Callable[[TfNode, list[Any]], Sequence[Any]]) -> Sequence[Any]:
    """Convert an ordinary op that has complex inputs."""
    if node.op == "Mul":
        return [_times(*inputs)]
    if node.op in ("RealDiv", "Div"):
        a, b = inputs
        norm = b.real * b.real + b.imag * b.imag
        return [_times(a, Complex(b.real / norm, -b.imag / norm))]
    if node.op == "Square":
        return [_times(inputs[0], inputs[0])]
    if node.op in ("MatMul", "BatchMatMul", "BatchMatMulV2"):
        flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
        a, b = (
            Complex(z.real.move_axis(-1, -2), z.imag.move_axis(-1, -2) * (1 if node.op == "MatMul" else -1))
            if node.attrs[flag]
            else z
            for z, flag in zip(inputs, flags, strict=True)
        )
        return [Complex(a.real @ b.real - a.imag @ b.imag, a.real @ b.imag + a.imag @ b.real)]
    if node.op == "Exp":
        size, angle = inputs[0].real.apply("Exp"), inputs[0].imag
        return [Complex(size * angle.apply("Cos"), size * angle.apply("Sin"))]
    if node.op not in (*LINEAR, "Shape", "Size", "Rank", "Cast"):
        raise UnsupportedError("it is not converted for complex numbers")
    twin = TfNode(node.proto, node.signature)
    twin.attrs = {key: value.real_dtype if isinstance(value, tf.DType) else value for key, value in node.attrs.items()}
    real, imag = (
        convert(twin, [getattr(x, part) if isinstance(x, Complex) else x for x in inputs]) for part in ("real", "imag")
    )
    return [Complex(a, b) if dtype.is_complex else a for a, b, dtype in zip(real, imag, node.output_types, strict=True)]


def _times(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@lowers("Complex", "Complex numbers cannot be an engine's input or output.")
def make_complex(op: Op, real: Value, imag: Value) -> Complex:
    shape = (real + imag).sizes
    return Complex(real.expand(shape), imag.expand(shape))


@lowers("Real Imag ComplexAbs Angle Conj", any_input=True)
def part(op: Op, z: Complex) -> Value | Complex:
    if op.type == "ComplexAbs":
        return (z.real * z.real + z.imag * z.imag).apply("Sqrt")
    if op.type == "Angle":
        return atan2(op, z.imag, z.real)
    return Complex(z.real, -z.imag) if op.type == "Conj" else z.real if op.type == "Real" else z.imag


def fourier_matrix(points: int, rows: int, columns: int) -> np.ndarray:
    if points > LONGEST_TRANSFORM:
        raise UnsupportedError(f"transforms of more than {LONGEST_TRANSFORM} points are not converted")
    roots: np.ndarray = np.exp(-2j * np.pi * np.arange(points) / points).round(12)
    return roots[np.outer(np.arange(rows), np.arange(columns)) % points]


def _apply(z: Value | Complex, matrix: np.ndarray, axis: int) -> Complex:
    """Multiply the first len(matrix) elements along an axis by the matrix."""

    def times(x: Value, m: np.ndarray) -> Value:
        return (x.slice(axis, 0, len(m)).move_axis(axis, -1) @ m).move_axis(-1, axis)

    if isinstance(z, Value):
        return Complex(times(z, matrix.real), times(z, matrix.imag))
    a, b = _apply(z.real, matrix, axis), _apply(z.imag, matrix, axis)
    return Complex(a.real - b.imag, a.imag + b.real)


def _length(z: Value | Complex, axis: int) -> int:
    return (z if isinstance(z, Value) else z.real).fixed(axis, "the length of the signal")


def _transform(z: Value | Complex, axis: int, points: int, inverse: bool, kept: int | None = None) -> Complex:
    matrix = fourier_matrix(points, min(_length(z, axis), points), kept or points)
    return _apply(z, matrix.conj() / points if inverse else matrix, axis)


LIMITS = f"A fixed length of up to {LONGEST_TRANSFORM}."


@lowers("FFT IFFT FFT2D IFFT2D FFT3D IFFT3D", LIMITS, any_input=True)
def transform(op: Op, z: Complex) -> Complex:
    for axis in range(-int(op.type[-2]) if op.type.endswith("D") else -1, 0):
        z = _transform(z, axis, _length(z, axis), op.type.startswith("I"))
    return z


@lowers("RFFT RFFT2D", LIMITS)
def real_transform(op: Op, x: Value, lengths: Value) -> Complex:
    *outer, points = lengths.ints("the length of the transform")
    x = x.slice(-2, 0, outer[0]) if outer else x  # TensorRT-RTX 1.6 gets a slice between the two products wrong.
    z = _transform(x, -1, points, False, points // 2 + 1)
    return _transform(z, -2, outer[0], False) if outer else z


@lowers("IRFFT IRFFT2D", LIMITS, any_input=True)
def inverse_real_transform(op: Op, z: Complex, lengths: Value) -> Value:
    *outer, points = lengths.ints("the length of the transform")
    z = _transform(z, -2, outer[0], True) if outer else z
    bins = np.arange(min(_length(z, -1), points // 2 + 1))
    mirrored = np.where((bins == 0) | (2 * bins == points), 1, 2)[:, None]  # The other bins stand for two frequencies.
    return _apply(z, fourier_matrix(points, len(bins), points).conj() * mirrored / points, -1).real
