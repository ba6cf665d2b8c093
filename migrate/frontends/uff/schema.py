"""The protobuf messages of a UFF file, declared here because no package ships them any more."""

from __future__ import annotations

from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

TYPE_CODES = {
    "int8": 0x10008,
    "int16": 0x10010,
    "int32": 0x10020,
    "int64": 0x10040,
    "float16": 0x20010,
    "float32": 0x20020,
}
TYPES = {code: np.dtype(name) for name, code in TYPE_CODES.items()}
OWN_DESCRIPTOR, OWN_VERSION = "trt_migrate", 1
"""Marks what `migrate.legacy.uff` wrote. Such a file keeps the `:1` of an edge, and names the types that UFF lacks."""

_MESSAGES = {
    "MetaGraph": "1 version uint32, 2 descriptor_core_version uint32, 3 descriptors Descriptor*, 4 graphs Graph*, "
    "5 referenced_data string>Data, 100 extra_fields string>Data",
    "Descriptor": "1 id string, 2 version uint32, 3 optional bool",
    "Graph": "1 id string, 2 nodes Node*, 100 extra_fields string>Data",
    "Node": "1 id string, 2 inputs string*, 3 operation string, 4 fields string>Data, 100 extra_fields string>Data",
    "Data": "1 s string, 2 s_list ListString, 3 d double, 4 d_list ListDouble, 5 b bool, 6 b_list ListBool, 7 i int64, "
    "8 i_list ListINT64, 9 blob bytes, 100 ref string, 101 dtype DataType, 102 dtype_list ListDataType, "
    "103 dim_orders DimensionOrders, 104 dim_orders_list ListDimensionOrders",
    "ListString": "1 val string*",
    "ListDouble": "1 val double*",
    "ListBool": "1 val bool*",
    "ListINT64": "1 val int64*",
    "ListDataType": "1 val DataType*",
    "DimensionOrders": "1 orders int32>ListINT64",
    "ListDimensionOrders": "1 val DimensionOrders*",
}
"""Number, name and type of each field. `T*` is repeated, and `K>V` is a map."""


def _add_field(message: Any, number: int, name: str, kind: str) -> None:
    field = message.field.add(name=name, number=number)
    field.label = field.LABEL_REPEATED if kind.endswith("*") or ">" in kind else field.LABEL_OPTIONAL
    kind = kind.rstrip("*")
    if ">" in kind:
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        for position, (part, part_kind) in enumerate(zip(("key", "value"), kind.split(">"), strict=True), 1):
            _add_field(entry, position, part, part_kind)
        kind = f"{message.name}.{entry.name}"
    if kind.islower():
        field.type = getattr(field, f"TYPE_{kind.upper()}")
    else:
        field.type, field.type_name = field.TYPE_ENUM if kind == "DataType" else field.TYPE_MESSAGE, f".uff.{kind}"
    if message.name == "Data":
        field.oneof_index = 0


def _meta_graph_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="uff.proto", package="uff", syntax="proto3")
    types = file.enum_type.add(name="DataType")
    for name, code in {"invalid": 0, **TYPE_CODES}.items():
        types.value.add(name=f"DT_{name.upper()}", number=code)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if name == "Data":
            message.oneof_decl.add(name="data_oneof")
        for number, field, kind in map(str.split, fields.split(",")):
            _add_field(message, int(number), field, kind)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("uff.MetaGraph"))


MetaGraph = _meta_graph_class()
