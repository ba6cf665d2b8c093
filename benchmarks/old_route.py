"""Write a frozen graph as a .uff file, as NVIDIA's converter did, so that TensorRT 8's parser builds the old engine.

AddV2, FusedBatchNormV3 and IdentityN count as their older forms, since old scripts renamed them.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.uff.schema import TYPE_CODES, MetaGraph

RISING = 2**31 - 1
ORDERS = {"N+C": [0, 2, RISING, 1], "+CK": [2, RISING, 1, 0], "NC": [0, 1], "CK": [1, 0]}
BINARY = {"Add": "add", "AddV2": "add", "BiasAdd": "add", "Mul": "mul", "RealDiv": "div", "Sub": "sub"}


class NoUffError(Exception):
    """The graph has an op for which the UFF parser has no layer."""


def write(frozen: Path, source: str, outputs: Sequence[str], target: Path) -> None:
    with tf.Graph().as_default() as graph, v1.Session() as session:
        tf.import_graph_def(v1.GraphDef.FromString(frozen.read_bytes()), name="")
        writer, varying = _Writer(session), {graph.get_tensor_by_name(source).op}
        for op in _in_order([graph.get_tensor_by_name(name).op for name in outputs]):
            if op in varying or any(x.op in varying for x in op.inputs):
                varying.add(op)
                writer.add(op)
    for index, name in enumerate(outputs):
        writer.nodes.add(id=f"MarkOutput_{index}", operation="MarkOutput", inputs=[name.removesuffix(":0")])
    target.write_bytes(writer.meta.SerializeToString())


def _in_order(ends: list[Any]) -> list[Any]:
    needed, pending = set(ends), list(ends)
    while pending:
        new = {x.op for x in pending.pop().inputs} - needed
        needed |= new
        pending += new
    return [op for op in ends[0].graph.get_operations() if op in needed]


class _Writer:
    def __init__(self, session: Any) -> None:
        self.session, self.meta = session, MetaGraph(version=1, descriptor_core_version=1)
        self.meta.descriptors.add(id="tensorflow_extension", version=1)
        self.nodes, self.written = self.meta.graphs.add(id="main").nodes, set[str]()

    def add(self, op: Any) -> None:
        kind, x = op.type, list(op.inputs)
        if kind == "Placeholder":
            self.node(op.name, "Input", [], shape=op.outputs[0].shape.as_list(), dtype=np.dtype(np.float32))
        elif kind in ("Conv2D", "DepthwiseConv2dNative"):
            groups = {} if kind == "Conv2D" else {"number_groups": x[1].shape[2]}
            self.window(op, "Conv", x[1:], "N+C +CK", dilation=op.get_attr("dilations")[1:3], **groups)
        elif kind == "MaxPool":
            self.window(op, "Pool", [], "N+C", func="max", kernel=op.get_attr("ksize")[1:3])
        elif kind == "FusedBatchNormV3":
            self.node(op.name, "BatchNorm", x, "N+C", epsilon=op.get_attr("epsilon"))
        elif kind in BINARY:
            self.node(op.name, "Binary", x, func=BINARY[kind])
        elif kind in ("Relu", "Relu6", "Sigmoid", "Tanh"):
            self.node(op.name, "Activation", x, func=kind.lower())
        elif kind == "Mean":
            axes = self.session.run(x[1]).tolist()
            self.node(op.name, "Reduce", x[:1], func="mean", axes=axes, keepdims=op.get_attr("keep_dims"))
        elif kind == "MatMul":
            self.node(op.name, "FullyConnected", x, "NC CK")
        elif kind in ("Identity", "IdentityN"):
            self.node(op.name, "Identity", x[:1])
        elif kind in ("Pad", "Reshape"):
            self.node(op.name, kind, x)
        else:
            raise NoUffError(f"UFF has no {kind}")

    def window(self, op: Any, operation: str, others: list[Any], orders: str, **fields: Any) -> None:
        """A symmetric Pad before the window becomes its field."""
        x = op.inputs[0]
        if op.get_attr("padding") == b"SAME":
            fields["implicit_padding"] = "same"
        elif x.op.type == "Pad" and not np.diff(pads := self.session.run(x.op.inputs[1])).any():
            x, fields["padding"] = x.op.inputs[0], pads[1:3, 0].tolist()
        self.node(op.name, operation, [x, *others], orders, strides=op.get_attr("strides")[1:3], **fields)

    def source(self, tensor: Any) -> str:
        if (name := str(tensor.op.name)) not in self.written:
            values = self.session.run(tensor)
            values = values.ravel() if values.ndim > 1 and values.size == values.shape[-1] else values
            self.node(name, "Const", [], shape=list(values.shape), dtype=values.dtype)
            self.nodes[-1].fields["values"].ref = f"weights_{name}"
            self.meta.referenced_data[f"weights_{name}"].blob = values.tobytes()
        return name

    def node(self, name: str, operation: str, inputs: list[Any], orders: str = "", **fields: Any) -> None:
        sources = [self.source(x) for x in inputs]
        node = self.nodes.add(id=name, operation=operation, inputs=sources)
        self.written.add(name)
        if orders:
            node.fields["inputs_orders"].ref = key = "_".join(["orders", *orders.split()])
            listed = self.meta.referenced_data[key].dim_orders_list.val
            for order in () if listed else orders.split():
                listed.add().orders[-1].val.extend(ORDERS[order])
        for key, value in fields.items():
            if isinstance(value, np.dtype):
                node.fields[key].dtype = TYPE_CODES[value.name]
            elif isinstance(value, list):
                node.fields[key].i_list.SetInParent()
                node.fields[key].i_list.val.extend(value)
            else:
                setattr(node.fields[key], {bool: "b", int: "i", float: "d", str: "s"}[type(value)], value)
