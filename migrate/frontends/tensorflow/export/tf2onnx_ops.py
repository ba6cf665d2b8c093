"""Convert one node with tf2onnx's handler for its op.

tf2onnx sees a graph of that node alone, and no large constant. So it copies no weights, a failure names one node, and
its pattern rewriters and optimisers, which can miscompile, never run.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import tf2onnx.onnx_opset  # noqa: F401 - registers the handlers
from onnx import helper, numpy_helper
from onnx.helper import np_dtype_to_tensor_dtype as onnx_type
from tf2onnx.graph import Graph
from tf2onnx.handler import tf_op
from tf2onnx.tf_utils import TF_IGNORED_NODE_ATTRS
from tf2onnx.tfonnx import tensorflow_onnx_mapping

from migrate.errors import first_line
from migrate.frontends.tensorflow.export.registry import carrier
from migrate.frontends.tensorflow.graph import TfNode
from migrate.frontends.tensorflow.library import tf
from rewrites.ir.builder import OPSET, SMALL, Builder
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Value

logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)

TRUSTED = frozenset(
    """Abs Acos Acosh Add AddV2 Asin Asinh Atan Atanh Ceil Concat ConcatV2 Cos Cosh Cumsum Elu Erf Exp
    Floor GatherNd IsNan LeakyRelu LogSoftmax LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul Neg Pack Pow
    Range RealDiv Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softmax Softsign Split Sqrt Square
    SquaredDifference Sub Tan Tanh TensorScatterUpdate Tile Transpose Unpack""".split()
)
"""The handlers that the differential tests compare with TensorFlow. Only a conversion's validation checks others."""
NEVER = frozenset(
    """AsString CudnnRNN FIFOQueueV2 IteratorGetNext IteratorV2 Multinomial QueueDequeueManyV2 QueueDequeueUpToV2
    QueueDequeueV2 SampleDistortedBoundingBoxV2
    RandomShuffle RandomStandardNormal RandomUniform RandomUniformInt SampleDistortedBoundingBox
    StringLower StringToNumber StringUpper Unique UniqueWithCounts DenseToDenseSetOperation RaggedTensorToVariant
    RaggedTensorFromVariant Placeholder PlaceholderV2""".split()
)
"""Ops that tf2onnx converts into something that TensorRT cannot build or that cannot be validated."""


@dataclass(frozen=True)
class Step:
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any]


@functools.cache
def handlers() -> dict[str, Any]:
    mapping = tf_op.create_mapping(OPSET, None)
    return {op: handler for op, handler in mapping.items() if op not in NEVER and hasattr(tf.raw_ops, op)}


class Tf2onnx:
    def __init__(self, builder: Builder) -> None:
        self.b = builder
        self._recipes: dict[Hashable, list[Step]] = {}

    def convert(self, node: TfNode, inputs: Sequence[Value]) -> list[Value]:
        shown = [x.const if x.const is not None and x.const.size <= SMALL else None for x in inputs]
        seen = tuple((x.dtype, x.shape, None if c is None else c.tobytes()) for x, c in zip(inputs, shown, strict=True))
        key = (node.op, repr(sorted(node.attrs.items())), seen)
        if key not in self._recipes:
            self._recipes[key] = _recipe(node, inputs, shown)
        values: dict[str, Any] = {"": None, **{f"in{index}:0": x for index, x in enumerate(inputs)}}
        for step in self._recipes[key]:
            if step.op == "Const":
                values[step.outputs[0]] = self.b.constant(step.attrs["value"])
            else:
                results = self.b.ops(step.op, [values[name] for name in step.inputs], step.attrs, len(step.outputs))
                values.update(zip(step.outputs, results, strict=True))
        return [values[f"op:{port}"].cast(carrier(dtype)) for port, dtype in enumerate(node.output_types)]


def _recipe(node: TfNode, inputs: Sequence[Value], shown: Sequence[np.ndarray | None]) -> list[Step]:
    names = [f"in{index}:0" for index in range(len(inputs))]
    outputs = [f"op:{port}" for port in range(len(node.output_types))]
    protos = [
        helper.make_node("Placeholder", [], [name], name[:-2])
        if const is None
        else helper.make_node("Const", [], [name], name[:-2], value=numpy_helper.from_array(const, name))
        for name, const in zip(names, shown, strict=True)
    ]
    attrs: dict[str, Any] = {
        key: onnx_type(carrier(value)) if isinstance(value, tf.DType) else value
        for key, value in node.attrs.items()
        if key not in TF_IGNORED_NODE_ATTRS and value not in (None, [])
    }
    protos.append(helper.make_node(node.op, names, outputs, "op", **attrs))
    shapes = {
        name: [size if isinstance(size, int) else -1 for size in x.shape] for name, x in zip(names, inputs, strict=True)
    }
    types = {name: onnx_type(x.dtype) for name, x in zip(names, inputs, strict=True)}
    types.update((name, onnx_type(carrier(dtype))) for name, dtype in zip(outputs, node.output_types, strict=True))
    graph = Graph(protos, shapes, types, opset=OPSET, output_names=outputs)
    _, _, errors = tensorflow_onnx_mapping(graph, {node.op: handlers()[node.op]})
    if errors:
        raise UnsupportedError(f"tf2onnx says: {first_line(errors[0])}")
    graph.delete_unused_nodes(graph.outputs)
    graph.topological_sort(graph.get_nodes())
    return [_step(made) for made in graph.get_nodes() if not made.is_graph_input()]


def _step(made: Any) -> Step:
    if made.is_const():
        return Step("Const", (), tuple(made.output), {"value": made.get_tensor_value(as_list=False)})
    if made.get_body_graphs() or made.domain or not onnx.defs.has(made.type):
        raise UnsupportedError(f"tf2onnx converts it with {made.type}, in a way that TensorRT cannot build")
    declared = onnx.defs.get_schema(made.type, OPSET).attributes
    attrs = {}
    for key in made.attr.keys() & declared.keys():
        value = helper.get_attribute_value(made.attr[key])
        is_tensor = isinstance(value, onnx.TensorProto)
        attrs[key] = (
            numpy_helper.to_array(value) if is_tensor else value.decode() if isinstance(value, bytes) else value
        )
    return Step(made.type, tuple(made.input), tuple(made.output), attrs)
