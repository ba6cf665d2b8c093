"""Constants, ops that hand on their input, shapes and casts."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.export.registry import Op, lowers
from migrate.frontends.tensorflow.export.squeezes import checked_axes, squeeze
from migrate.frontends.tensorflow.export.traced import Complex, from_array
from migrate.frontends.tensorflow.library import tf
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Value, count

LARGEST_REPEATED = 1 << 27


@lowers("Const")
def constant(op: Op) -> Any:
    tensor = op["value"]
    count = math.prod(dim.size for dim in tensor.tensor_shape.dim)
    if count > LARGEST_REPEATED and count > tensor.ByteSize():  # A file stores a repeated value once.
        raise UnsupportedError(
            f"it repeats a value {count:,} times, and the limit is {LARGEST_REPEATED:,}; use tf.fill"
        )
    array = op.node.floats
    return from_array(op.b, tf.make_ndarray(tensor) if array is None else array)


@lowers(
    "Identity StopGradient PreventGradient Snapshot CheckNumerics CheckNumericsV2 EnsureShape Print "
    "PlaceholderWithDefault "
    "GuaranteeConst DeepCopy DebugGradientIdentity",
    "Checks and printing are dropped.",
    any_input=True,
    cheap=True,
)
def identity(op: Op, x: Any, *_: Any) -> Any:
    return x


@lowers("IdentityN", any_input=True, cheap=True)
def identities(op: Op, *inputs: Any) -> Sequence[Any]:
    return inputs


@lowers("NoOp Assert PrintV2 ControlTrigger", "Dropped.", any_input=True, cheap=True)
def nothing(op: Op, *_: Any) -> Sequence[Any]:
    return []


@lowers("Shape ShapeN", cheap=True)
def shapes(op: Op, *inputs: Value) -> list[Value]:
    return [x.apply("Shape").cast(op.dtype()) for x in inputs]


@lowers("Size", cheap=True)
def size(op: Op, x: Value) -> Value:
    return op.b.scalar(count(x.sizes)).cast(op.dtype())


@lowers("Rank", cheap=True)
def rank(op: Op, x: Value) -> Value:
    return op.b.constant(x.rank, np.int32)


@lowers("Cast", "bfloat16 is rounded as in TensorFlow, and then carried as float32.")
def cast(op: Op, x: Value) -> Value | Complex:
    if op["DstT"].is_complex:
        real = x.cast(op["DstT"].real_dtype.as_numpy_dtype)
        return Complex(real, op.b.full(x.sizes, 0, real.dtype))
    if op["DstT"] == tf.bfloat16 and op["SrcT"] != tf.bfloat16:
        x = x.cast(np.float32)
        spread = x * 65536 + x  # Veltkamp's splitting, which keeps the first 8 of the 24 bits.
        return (abs(x) < 1e33).where(spread - (spread - x), x)
    return ~x.eq(0) if op.dtype() == np.bool_ and x.dtype != np.bool_ else x.cast(op.dtype())


@lowers("Empty", cheap=True)
def empty(op: Op, shape: Value) -> Value:
    return op.b.full(shape.items(), 0, op.dtype())


@lowers("ConjugateTranspose", "The order must be constant.", any_input=True)
def conjugate_transpose(op: Op, x: Value | Complex, order: Value) -> Value | Complex:
    axes = order.ints("the order of the axes")
    return x.transpose(axes) if isinstance(x, Value) else Complex(x.real.transpose(axes), -x.imag.transpose(axes))


@lowers("ZerosLike OnesLike", cheap=True)
def filled_like(op: Op, x: Value) -> Value:
    return op.b.full(x.sizes, op.type == "OnesLike", x.dtype)


@lowers("BroadcastTo Fill", cheap=True)
def broadcast_to(op: Op, a: Value, b: Value) -> Value:
    x, shape = (b, a) if op.type == "Fill" else (a, b)
    return x.expand(shape.items())


@lowers("BroadcastArgs")
def broadcast_shapes(op: Op, a: Value, b: Value) -> Value:
    length = max(a.fixed(0), b.fixed(0))
    a, b = (shape.pad_axis(0, length - shape.fixed(0), 0, 1) for shape in (a, b))
    return a.eq(1).where(b, a)


@lowers("Reshape", cheap=True)
def reshape(op: Op, x: Value, shape: Value) -> Value:
    return x.reshape(shape.items())


@lowers("ExpandDims", cheap=True)
def expand_dims(op: Op, x: Value, axis: Value) -> Value:
    return x.unsqueeze(*checked_axes(axis.ints("the axis"), x.rank + 1))


@lowers("Squeeze", "Without axes, it is refused where an open size of 1 would change a result.", cheap=True)
def drop_axes(op: Op, x: Value) -> Value:
    return squeeze(op, x)


@lowers("DataFormatVecPermute DataFormatDimMap")
def change_format(op: Op, x: Value) -> Value:
    """Reorder sizes, or renumber axes. The layout pass of TF-TRT leaves these ops around tensors of open size."""
    source, target = op["src_format"], op["dst_format"]
    if op.type == "DataFormatDimMap":
        return x.like([target.index(axis) for axis in source]).gather(x % len(source))
    if x.fixed(0, "the number of sizes") < len(source):
        source, target = (re.sub("[NC]", "", axes) for axes in (source, target))
    return x.gather([source.index(axis) for axis in target])
