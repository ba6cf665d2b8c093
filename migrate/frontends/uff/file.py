"""Read and check a UFF file, binary or text. Memory stays in proportion to the file, whatever sizes it declares."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from migrate.errors import InputError, first_line
from migrate.frontends.detect import decode
from migrate.frontends.uff.graph import ANCHORS, Edge, UffGraph, UffNode, damaged
from migrate.frontends.uff.schema import OWN_DESCRIPTOR, OWN_VERSION, TYPES, MetaGraph

RISING = 2**31 - 1
DATA_ORDERS = {(0, 2, RISING, 1): "N+C", (0, 1, 2, RISING): "NC+", (0, 1): "NC", (1, 0): "CN"}
WEIGHT_ORDERS = {
    (2, RISING, 1, 0): "+CK",
    (2, RISING, 0, 1): "+KC",
    (0, 1, 2, RISING): "KC+",
    (1, 0): "CK",
    (0, 1): "KC",
}
NAMED_TYPES = ("bool", "uint8", "uint16", "uint32", "uint64", "float64")
UNREAD_INPUTS = ("Input", "Const", *ANCHORS)
"""Collapsing a namespace leaves edges into these nodes, which carry nothing."""
PLUGIN_SUFFIX = re.compile(r"_u_(int|float|str|bool|ilist|flist)$")
MOST_AXES, MOST_REFERENCES = 8, 16


def read_message(source: Path | bytes, text: bool) -> Any:
    path, raw = ("the buffer", source) if isinstance(source, bytes) else (source, source.read_bytes())
    try:
        meta = text_format.Parse(decode(raw), MetaGraph()) if text else MetaGraph.FromString(raw)
    except (text_format.ParseError, DecodeError, ValueError) as error:
        cause = first_line(error, 200) if text else "it is cut short or damaged."
        raise InputError(f"{path} is not a whole UFF file: {cause}", "Copy or download it again.") from error
    return meta


def read_uff(source: Path | bytes, text: bool = False) -> UffGraph:
    meta = read_message(source, text)
    versions = {descriptor.id: descriptor.version for descriptor in meta.descriptors}
    if meta.version != 1 or versions.get(OWN_DESCRIPTOR, 0) > OWN_VERSION:
        raise InputError("the file is of a UFF version that this trt-migrate does not know.", "Upgrade trt-migrate.")
    if len(meta.graphs) != 1 or not meta.graphs[0].nodes:
        raise damaged("it holds several graphs" if len(meta.graphs) > 1 else "it holds no node")
    nodes: dict[str, UffNode] = {}
    data = _Data(meta)
    for proto in meta.graphs[0].nodes:
        if proto.id in nodes or not proto.id or not proto.operation:
            raise damaged(f"the node {proto.id!r} is there twice, or lacks its name or its operation")
        texts = () if proto.operation in UNREAD_INPUTS else proto.inputs
        edges = [Edge.parse(text) if OWN_DESCRIPTOR in versions else Edge(text) for text in texts]
        node = UffNode(proto.id, proto.operation, edges)
        for key in sorted(proto.fields):
            if (value := data.plain(proto.fields[key], node.name)) is not None:
                name = PLUGIN_SUFFIX.sub("", key)
                node.fields[name] = value
                node.plugin_fields |= {name} - {key}
        if node.op == "Const":
            _attach_weights(node)
        nodes[node.name] = node
    return UffGraph(nodes)


class _Data:
    """Turns fields into Python values. What many nodes refer to is converted once."""

    def __init__(self, meta: Any) -> None:
        self._referenced = meta.referenced_data
        self._known: dict[str, Any] = {}

    def plain(self, data: Any, owner: str, depth: int = 0) -> Any:
        kind = data.WhichOneof("data_oneof")
        if kind == "ref":
            if data.ref not in self._referenced:
                raise damaged(f"node {owner!r} refers to {data.ref!r}, which is missing")
            if depth > MOST_REFERENCES:
                raise damaged(f"the references of node {owner!r} go round in a cycle")
            if data.ref not in self._known:
                self._known[data.ref] = self.plain(self._referenced[data.ref], owner, depth + 1)
            return self._known[data.ref]
        if kind == "dim_orders_list":
            return [_order(orders, index) for index, orders in enumerate(data.dim_orders_list.val)]
        if kind is None or kind == "dim_orders":
            return None
        if kind.endswith("_list"):
            return [_item(kind.removesuffix("_list"), item) for item in getattr(data, kind).val]
        return _item(kind, getattr(data, kind))


def _item(kind: str, value: Any) -> Any:
    if kind == "dtype":
        return TYPES[value].name if value in TYPES else "unknown"
    return re.sub(r"^b'(.*)'$", r"\1", value) if kind == "s" else value  # Python 3 wrote the repr of bytes.


def _order(orders: Any, index: int) -> str:
    listed = tuple(orders.orders[-1].val) if -1 in orders.orders else ()
    return (WEIGHT_ORDERS if index == 1 else DATA_ORDERS).get(listed, str(list(listed[:8])))


def element_type(node: UffNode) -> np.dtype[Any] | None:
    """Return the node's type, or None where the writer had no name for it."""
    name = node.fields.get("dtype", "float32")
    known = (*(dtype.name for dtype in TYPES.values()), *NAMED_TYPES)
    return np.dtype(name) if isinstance(name, str) and name in known else None


def _attach_weights(node: UffNode) -> None:
    blob, shape, dtype = node.fields.pop("values", None), node.integers("shape", []), element_type(node)
    if not isinstance(blob, bytes):
        raise damaged(f"the constant {node.name!r} has no weights")
    count = math.prod(shape[:MOST_AXES])
    if len(shape) > MOST_AXES or not all(0 <= size < 2**31 for size in (*shape, math.prod(filter(None, shape[:9])))):
        raise damaged(f"the constant {node.name!r} declares the absurd shape {shape[:12]}")
    if dtype is None or (shape == [0] and dtype.name in ("int64", "float16")):
        node.absent = "lost"
        return
    skipped = re.fullmatch(rb"\(\.\.\.(\d{1,18}) bytes skipped\.\.\.\)", blob)
    if (size := int(skipped[1]) if skipped else len(blob)) != count * dtype.itemsize:
        raise damaged(
            f"the constant {node.name!r} is {dtype}{shape}, which takes {count * dtype.itemsize} bytes, and has {size}"
        )
    if skipped:
        node.absent = "skipped"
    else:
        node.array = np.frombuffer(blob, dtype).reshape(shape)
