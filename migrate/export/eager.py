"""Let TensorFlow itself compute an op whose inputs are all constant, whether or not it has an ONNX form."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence

import numpy as np

from migrate.sources.graph import TfNode
from migrate.sources.tensorflow import eager_mode, tf


@functools.cache
def _parameters(op: str) -> list[str]:
    return list(inspect.signature(getattr(tf.raw_ops, op)).parameters)


def evaluate(node: TfNode, arrays: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """The node's outputs, or None if it has state or TensorFlow cannot compute it."""
    signature = node.signature
    if signature is None or signature.is_stateful or not hasattr(tf.raw_ops, node.op):
        return None
    if not all(dtype.is_numpy_compatible for dtype in node.output_types):
        return None
    parameters, remaining = _parameters(node.op), iter(arrays)
    arguments = {key: value for key, value in node.attrs.items() if key in parameters}
    if node.op == "Squeeze":  # The one attribute that `tf.raw_ops` renames.
        arguments["axis"] = node.attrs["squeeze_dims"]
    try:
        with eager_mode(), tf.device("/CPU:0"):
            for parameter, declared in zip(parameters, signature.input_arg, strict=False):
                tensors = [tf.constant(next(remaining), dtype) for dtype in node.argument_types(declared)]
                arguments[parameter] = tensors if declared.number_attr or declared.type_list_attr else tensors[0]
            return [np.asarray(tensor) for tensor in tf.nest.flatten(getattr(tf.raw_ops, node.op)(**arguments))]
    except (tf.errors.OpError, TypeError, ValueError, StopIteration):
        return None
