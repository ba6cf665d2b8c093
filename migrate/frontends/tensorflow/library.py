"""Import TensorFlow, and those of its private names that have no public equal. No other module imports one."""

from __future__ import annotations

import logging
import math
import os
from typing import Any

import numpy as np

from migrate.system import garbage, imports

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

# TensorFlow imports all of Keras for this module, if it can. That takes a third of its time, and Keras 3 registers
# nothing by it. `tf.keras` still loads when it is used.
with garbage.importing(), imports.without("keras.src.optimizers"):
    import tensorflow as tf
    from tensorflow.python.eager.context import eager_mode
    from tensorflow.python.framework import convert_to_constants as freezer
    from tensorflow.python.framework import op_def_registry
    from tensorflow.python.grappler import tf_optimizer
    from tensorflow.python.util.tf_export import get_symbol_from_name

__all__ = ["eager_mode", "freezer", "get_symbol_from_name", "op_def_registry", "tf", "tf_optimizer", "v1"]

v1 = tf.compat.v1
ALIGNMENT = 64
if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
    tf.get_logger().setLevel(logging.ERROR)


def float_content(tensor: Any) -> np.ndarray | None:
    """Read a packed float32 TensorProto as a read-only array. A large one is aligned, so no session copies it."""
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    content = tensor.tensor_content if tensor.dtype == tf.float32 else b""
    if not 0 < len(content) == 4 * math.prod(shape):
        return None
    array = np.frombuffer(content, np.uint8)
    if array.size > 1 << 16:
        spare = np.empty(array.size + ALIGNMENT, np.uint8)
        aligned = spare[-spare.ctypes.data % ALIGNMENT :][: array.size]
        aligned[:], aligned.flags.writeable = array, False
        array = aligned
    return array.view(np.float32).reshape(shape)


def plain_array(value: Any) -> np.ndarray:
    """Convert to an array of NumPy's own types: quantised values become their codes, and bfloat16 float32."""
    array = np.asarray(value)
    array = array[array.dtype.names[0]] if array.dtype.names else array
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def imported(graph_def: Any) -> tf.Graph:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return graph


def session(graph: tf.Graph) -> tf.compat.v1.Session:
    """Return a CPU session that runs the graph as written."""
    config = v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return v1.Session(graph=graph, config=config)
