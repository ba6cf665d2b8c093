"""The ops that read and assign TensorFlow's variables, and the plain ops that compute the same from a value."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode, callees, depth_first
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.nodes import make_node, replaced

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
UPDATE = re.compile(
    r"(?:Resource)?(?P<kind>Assign(?:Add|Sub)?|Scatter(?:Nd)?(?:Update|Add|Sub|Min|Max|Mul|Div)|StridedSliceAssign|"
    r"CountUpTo|(?:Sparse)?Apply\w+)(?:VariableOp)?"
)
"""The ops that change the variable at their first input."""
MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def target_of(graph: TfGraph, update: TfNode) -> TfNode:
    """Find the variable that an op changes, or the constant that it became when the graph was frozen."""
    return graph.source_of(update.inputs[0], "Switch", "RefSwitch", "Enter", "RefEnter", "Assign", "AssignAdd")


def assigning_nodes(graph: TfGraph, nodes: Iterable[TfNode]) -> Iterator[TfNode]:
    """Yield those of the nodes that change a variable, themselves or in a function that they call."""

    def inside(name: str) -> list[str]:
        return [c for node in graph.functions[name].node_def for c in callees(node)] if name in graph.functions else []

    @functools.cache
    def assigns(name: str) -> bool:
        return any(UPDATE.fullmatch(op) and op not in graph.functions for op in depth_first([name], inside))

    return (node for node in nodes if any(map(assigns, callees(node.proto) if graph.functions else [node.op])))


def updates_in(graph: TfGraph) -> list[TfNode]:
    return [node for node in graph.nodes.values() if UPDATE.fullmatch(node.op) and node.inputs]


def make_variable(name: str, op: str, value: np.ndarray) -> v1.NodeDef:
    return make_node(name, op, dtype=tf.as_dtype(value.dtype), shape=tf.TensorShape(value.shape), shared_name=name)


@dataclass(frozen=True)
class Access:
    """The ops that read a variable, and that write the placeholder `new` to it."""

    read: tf.Tensor
    write: tf.Operation
    new: tf.Tensor

    @classmethod
    def of(cls, graph: tf.Graph, root: str) -> Access:
        handle = graph.get_tensor_by_name(f"{root}:0")
        new = v1.placeholder(dtype := handle.op.get_attr("dtype"))
        copy = tf.raw_ops.DeepCopy(x=new)  # Else the variable may take over the memory of the array that is fed.
        if handle.dtype != tf.resource:
            return cls(handle, tf.raw_ops.Assign(ref=handle, value=copy, validate_shape=False).op, new)
        read = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        return cls(read, tf.raw_ops.AssignVariableOp(resource=handle, value=copy), new)


class Emitter:
    """Collects the nodes that are added to a graph."""

    def __init__(self) -> None:
        self.nodes: list[v1.NodeDef] = []
        self.prefix = ""

    def add(self, op: str, *inputs: Ref | str, **attrs: Any) -> Ref:
        self.nodes.append(make_node(f"{self.prefix}/as_value_{len(self.nodes)}", op, *inputs, **attrs))
        return Ref(self.nodes[-1].name)

    def integers(self, values: Any, beside: Ref) -> Ref:
        """Add a constant in the same loop and branch as `beside`, which is no Switch."""
        return self.add("Const", f"^{beside.node}", dtype=tf.int32, value=np.asarray(values, np.int32))

    def read(self, node: TfNode, inputs: list[Ref], like: np.ndarray) -> Ref | None:
        """Compute what an op that takes a handle gives, with the variable's value as its first input."""
        dtype, index = tf.as_dtype(like.dtype), node.attrs.get("Tindices")
        if node.op == "ResourceGather":
            value, batch = self.add("Identity", inputs[0], T=dtype), node.attrs["batch_dims"]
            types = {"Tparams": dtype, "Tindices": index, "Taxis": tf.int32}
            return self.add("GatherV2", value, inputs[1], self.integers(batch, value), batch_dims=batch, **types)
        if node.op == "ResourceGatherNd":
            return self.add("GatherNd", *inputs, Tparams=dtype, Tindices=index)
        if node.op == "VariableShape":
            return self.add("Shape", *inputs, T=dtype, out_type=node.attrs["out_type"])
        if node.op in ("VarIsInitializedOp", "IsVariableInitialized"):
            value = self.add("Identity", *inputs, T=dtype)
            return self.add("Const", f"^{value.node}", dtype=tf.bool, value=np.array(True))
        return inputs[0] if node.op in ("ReadVariableOp", "DisableCopyOnRead") else None

    def update(self, node: TfNode, kind: str, inputs: list[Ref], like: np.ndarray) -> Ref | None:
        """Compute the variable's value after an op, with its value before as the first input."""
        dtype, index = tf.as_dtype(like.dtype), node.attrs.get("Tindices")
        if kind == "Assign":
            return inputs[1]
        if kind in ("AssignAdd", "AssignSub"):
            return self.add("AddV2" if kind == "AssignAdd" else "Sub", *inputs, T=dtype)
        if kind == "StridedSliceAssign":
            return self.add(
                "TensorStridedSliceUpdate", *inputs, T=dtype, **{k: node.attrs[k] for k in ("Index", *MASKS)}
            )
        if kind.startswith("ScatterNd"):
            return self.add(f"TensorScatter{kind.removeprefix('ScatterNd')}", *inputs, T=dtype, Tindices=index)
        if not kind.startswith("Scatter"):
            return None
        old, indices, updates = self.add("Identity", inputs[0], T=dtype), *inputs[1:]
        types = {"Tparams": dtype, "Tindices": index, "Taxis": tf.int32}
        chosen = self.add("GatherV2", old, indices, self.integers(0, old), **types)
        updates = self.add("BroadcastTo", updates, self.add("Shape", chosen, T=dtype), T=dtype)  # It may be a scalar.
        updates = self.add("Reshape", updates, self.integers([-1, *like.shape[1:]], old), T=dtype)
        if kind in ("ScatterMul", "ScatterDiv"):
            rows = self.add("Reshape", indices, self.integers([-1], old), T=index)
            count = self.integers(len(like), old)
            factors = self.add("UnsortedSegmentProd", updates, rows, count, T=dtype, Tindices=index)
            return self.add(kind.removeprefix("Scatter"), old, factors, T=dtype)
        rows = self.add("Reshape", indices, self.integers([-1, 1], old), T=index)
        return self.add(f"Tensor{kind}", old, rows, updates, T=dtype, Tindices=index)


def thawed(frozen: v1.GraphDef, graph: TfGraph) -> tuple[v1.GraphDef, dict[str, np.ndarray]]:
    """Turn the constants that a frozen graph still assigns to back into variables. Return their values too."""
    changed: dict[str, v1.NodeDef] = {}
    values = {}
    for update in updates_in(graph):
        root = target_of(graph, update)
        if root.op != "Const" or root.name in values:
            continue
        values[root.name] = tf.make_ndarray(root.attrs["value"])
        is_resource = update.op.startswith("Resource") or update.op.endswith("VariableOp")
        changed[root.name] = make_variable(root.name, "VarHandleOp" if is_resource else "VariableV2", values[root.name])
        for name in graph.downstream([root.name], lambda n: n.op in ("Switch", "Enter")) if is_resource else ():
            if graph.source_of(Ref(name), "Switch", "Enter") is not root:
                continue
            if name != root.name:
                changed[name] = v1.NodeDef.FromString(graph.nodes[name].proto.SerializeToString())
                changed[name].attr["T"].type = tf.resource.as_datatype_enum
            for read in (reader for reader in graph.consumers[name] if reader.op == "Identity"):
                changed[read.name] = make_node(read.name, "ReadVariableOp", *read.proto.input, dtype=read.attrs["T"])
    return replaced(frozen, {name: [node] for name, node in changed.items()}), values
