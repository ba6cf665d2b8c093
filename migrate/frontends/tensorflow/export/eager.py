"""Let TensorFlow itself compute an op whose inputs are all constant, whether or not it has an ONNX equivalent."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.analysis.scalars import ARITHMETIC
from migrate.frontends.tensorflow.graph import TfNode, callees
from migrate.frontends.tensorflow.library import eager_mode, tf
from migrate.frontends.tensorflow.safety import allowed

LARGEST_GROWTH = 1 << 24
"""The most elements that folding one op may add to those of its inputs. A larger result is left to the engine."""
NOT_GROWING = frozenset(
    """Identity Cast Reshape Transpose Squeeze ExpandDims Pack Unpack ConcatV2 Slice StridedSlice Split Sqrt Rsqrt Neg
    Dequantize Where Unique UniqueV2 UniqueWithCounts ListDiff DynamicPartition""".split()
)
LARGEST_SIZE_INPUT = 64
FAILURES = (tf.errors.OpError, TypeError, ValueError, StopIteration)


@functools.cache
def _parameters(op: str) -> list[str]:
    return list(inspect.signature(getattr(tf.raw_ops, op)).parameters)


def evaluate(node: TfNode, arrays: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """Return the node's outputs as constants, or None if `compute` gives none or they would be huge."""
    return compute(node, arrays) if _is_pure(node) and _stays_small(node, arrays) else None


def compute(node: TfNode, arrays: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """Return the node's outputs, or None if it does more than compute or TensorFlow cannot compute it."""
    if not _is_pure(node):
        return None
    try:
        with eager_mode(), tf.device("/CPU:0"):
            return [np.asarray(tensor) for tensor in _apply(node, arrays, tf.constant)]
    except FAILURES:
        return None


def _is_pure(node: TfNode) -> bool:
    """Tell whether an op only computes. One that calls a function may do anything, or never end."""
    if node.signature is None or node.signature.is_stateful or not hasattr(tf.raw_ops, node.op):
        return False
    if allowed.has_side_effect(node.proto) or callees(node.proto)[1:]:
        return False
    return all(dtype.is_numpy_compatible for dtype in node.output_types)


def _stays_small(node: TfNode, arrays: Sequence[np.ndarray]) -> bool:
    """Ask TensorFlow's shape inference, which needs the values of small inputs alone."""
    if node.op in NOT_GROWING or (node.op in ARITHMETIC and math.prod(x.size for x in arrays) <= LARGEST_GROWTH):
        return True

    def declare(array: np.ndarray, dtype: tf.DType) -> Any:
        if array.size <= LARGEST_SIZE_INPUT:
            return tf.constant(array, dtype)
        return tf.raw_ops.Placeholder(dtype=dtype, shape=array.shape)

    try:
        with tf.Graph().as_default():
            shapes = [tensor.shape for tensor in _apply(node, arrays, declare)]
    except FAILURES:
        return False
    given = sum(array.size for array in arrays)
    # A size that the values decide, as the number of segments, is at most about the largest of them.
    largest = max((int(array.max()) for array in arrays if array.size and array.dtype.kind in "iu"), default=1)
    sizes = (math.prod(shape) if shape.is_fully_defined() else given * max(largest, 1) for shape in shapes)
    return sum(sizes) <= given + LARGEST_GROWTH


def _apply(node: TfNode, arrays: Sequence[np.ndarray], declare: Callable[[np.ndarray, tf.DType], Any]) -> list[Any]:
    parameters, remaining = _parameters(node.op), iter(arrays)
    arguments = {key: value for key, value in node.attrs.items() if key in parameters}
    if node.op == "Squeeze":  # The one attribute that `tf.raw_ops` renames.
        arguments["axis"] = node.attrs["squeeze_dims"]
    for parameter, declared in zip(parameters, node.signature.input_arg, strict=False):
        tensors = [declare(next(remaining), dtype) for dtype in node.argument_types(declared)]
        arguments[parameter] = tensors if declared.number_attr or declared.type_list_attr else tensors[0]
    return list(tf.nest.flatten(getattr(tf.raw_ops, node.op)(**arguments)))
