"""Make the nodes of a GraphDef, and changed copies of one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.graph import Ref
from migrate.frontends.tensorflow.library import tf, v1


def make_node(name: str, op: str, *inputs: Ref | str, **attrs: Any) -> v1.NodeDef:
    node = v1.NodeDef(name=name, op=op, input=[ref.short if isinstance(ref, Ref) else ref for ref in inputs])
    for key, value in attrs.items():
        if isinstance(value, tf.DType):
            node.attr[key].type = value.as_datatype_enum
        elif isinstance(value, tf.TensorShape):
            node.attr[key].shape.CopyFrom(value.as_proto())
        elif isinstance(value, np.ndarray):
            node.attr[key].tensor.CopyFrom(tf.make_tensor_proto(value, attrs.get("dtype")))
        elif isinstance(value, str):
            node.attr[key].s = value.encode()
        elif isinstance(value, list):
            node.attr[key].list.i[:] = value
        else:
            node.attr[key].i = value
    return node


def make_constant(name: str, value: np.ndarray, *controls: str) -> v1.NodeDef:
    return make_node(name, "Const", *controls, dtype=tf.as_dtype(value.dtype), value=value)


def with_nodes(graph: v1.GraphDef, nodes: Iterable[v1.NodeDef]) -> v1.GraphDef:
    return v1.GraphDef(node=nodes, library=graph.library, versions=graph.versions)


def replaced(graph: v1.GraphDef, by_name: Mapping[str, Sequence[v1.NodeDef]]) -> v1.GraphDef:
    """Return a copy with these nodes in place of the named ones, or the graph itself if none is named."""
    return with_nodes(graph, (new for old in graph.node for new in by_name.get(old.name, [old]))) if by_name else graph


def with_ranks(graph: v1.GraphDef, ranks: Mapping[str, int]) -> v1.GraphDef:
    """Return a copy in which the named placeholders declare a rank."""
    copy = with_nodes(graph, graph.node)
    for node in (node for node in copy.node if node.name in ranks):
        node.attr["shape"].shape.CopyFrom(tf.TensorShape([None] * ranks[node.name]).as_proto())
    return copy
