"""Write an edited TensorFlow graph in the UFF container. Ops keep TensorFlow's names and meaning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from migrate.errors import InputError
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.uff.file import NAMED_TYPES, UNREAD_INPUTS
from migrate.frontends.uff.graph import ORIGINAL, UNEDITED
from migrate.frontends.uff.schema import OWN_DESCRIPTOR, OWN_VERSION, TYPE_CODES, MetaGraph
from migrate.legacy import originals
from migrate.legacy.originals import node_of

OPERATIONS = {"Placeholder": "Input", "PlaceholderWithDefault": "Identity", "Const": "Const", "Identity": "Identity"}


def write(graph: v1.GraphDef, outputs: Sequence[str]) -> Any:
    """Return a MetaGraph with the nodes that the outputs depend on."""
    meta = MetaGraph(version=1, descriptor_core_version=1)
    meta.descriptors.add(id=OWN_DESCRIPTOR, version=OWN_VERSION)
    written, nodes = meta.graphs.add(id="main").nodes, {node.name: node for node in graph.node}
    pending, seen = [(node_of(name), "an output") for name in outputs], set()
    while pending:
        name, reader = pending.pop()
        if name in seen:
            continue
        if name not in nodes:
            raise InputError(
                f"{reader} reads {name!r}, which is not in the graph.", "If an edit removed it, connect its readers."
            )
        seen.add(name)
        node = written.add()
        _translate(nodes[name], node, meta)
        original, replaced = originals.recall(nodes[name], nodes)
        if original is not None:
            node.fields[ORIGINAL].s = original
            nodes.update({other.name: other for other in replaced})
        pending += [(node_of(text), repr(name)) for text in (*node.inputs, *filter(None, [original]))]
    for index, name in enumerate(outputs):
        written.add(id=f"MarkOutput_{index}", operation="MarkOutput", inputs=[name])
    return meta


def _translate(source: v1.NodeDef, node: Any, meta: Any) -> None:
    node.id, node.operation = source.name, OPERATIONS.get(source.op, f"_{source.op}")
    if source.op == "ConcatV2" and {"axis", "axis_u_int"} & set(source.attr):
        node.operation = "Concat"
    if node.operation not in UNREAD_INPUTS:
        counts_controls = source.op == "NMS_TRT"  # Its inputOrder is a list of positions.
        node.inputs.extend(text.lstrip("^") for text in source.input if counts_controls or text[0] != "^")
    if source.op == "Const":
        _store_weights(source.attr["value"].tensor, node, meta)
        return
    for key in (key for key in source.attr if not key.startswith("_") and key not in (ORIGINAL, UNEDITED)):
        _store(source.attr[key], node.fields[key])
    if UNEDITED in source.attr:
        node.fields[UNEDITED].ref = key = f"unedited_{node.id}"
        meta.referenced_data[key].blob = source.attr[UNEDITED].s


def _store_weights(tensor: Any, node: Any, meta: Any) -> None:
    name = tf.as_dtype(tensor.dtype).name if tensor.dtype else "unknown"
    _store_type(name, node.fields["dtype"])
    node.fields["shape"].i_list.val[:] = [dim.size for dim in tensor.tensor_shape.dim]
    node.fields["values"].ref = key = f"weights_{node.id}"
    meta.referenced_data[key].blob = tf.make_ndarray(tensor).tobytes() if name in (*TYPE_CODES, *NAMED_TYPES) else b""


def _store_type(name: str, data: Any) -> None:
    if name in TYPE_CODES:
        data.dtype = TYPE_CODES[name]
    else:
        data.s = name


def _store(attr: v1.AttrValue, data: Any) -> None:
    kind = attr.WhichOneof("value")
    if kind in ("i", "b", "f"):
        setattr(data, kind.replace("f", "d"), getattr(attr, kind))
    elif kind == "s":
        data.s = attr.s.decode(errors="replace")
    elif kind == "type" and attr.type:
        _store_type(tf.as_dtype(attr.type).name, data)
    elif kind == "shape":
        data.i_list.val[:] = [dim.size for dim in attr.shape.dim]
    elif kind == "tensor" and (array := tf.make_ndarray(attr.tensor)).dtype.kind in "fiu":
        (data.d_list if array.dtype.kind == "f" else data.i_list).val[:] = array.ravel().tolist()
    elif kind == "list" and (attr.list.s or attr.list.type):
        data.s_list.val[:] = [
            *(s.decode(errors="replace") for s in attr.list.s),
            *(tf.as_dtype(t).name for t in attr.list.type),
        ]
    elif kind == "list":
        listed = data.d_list if attr.list.f else data.b_list if attr.list.b else data.i_list
        listed.val[:] = attr.list.f or attr.list.b or attr.list.i
