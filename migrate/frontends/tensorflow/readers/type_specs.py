"""Let a SavedModel load without the library that defines its structured types, such as TensorFlow Probability."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message
from tensorflow.core.protobuf.struct_pb2 import StructuredValue, TypeSpecProto
from tensorflow.python.framework import type_spec_registry


def replace_unknown(objects: Any) -> bool:
    """Put the tuple of its tensors in the place of each unknown type. Return whether there was one."""
    unknown = [value for value in _values(objects) if _is_unknown(value)]
    for value in reversed(unknown):  # The inner ones come first.
        parts = [
            StructuredValue(tensor_spec_value=v.tensor_spec_value)
            for v in _values(value)
            if v.HasField("tensor_spec_value")
        ]
        value.CopyFrom(StructuredValue(tuple_value={"values": parts}))
    return bool(unknown)


def _values(message: Message) -> Iterator[Any]:
    for field, content in message.ListFields():
        if field.message_type is None:
            continue
        is_map = field.message_type.GetOptions().map_entry
        items = (
            [content]
            if isinstance(content, Message)
            else [content[key] for key in sorted(content)]
            if is_map
            else content
        )
        for item in (item for item in items if isinstance(item, Message)):
            yield from [item] * isinstance(item, StructuredValue)
            yield from _values(item)


def _is_unknown(value: Any) -> bool:
    if value.type_spec_value.type_spec_class != TypeSpecProto.REGISTERED_TYPE_SPEC:
        return False
    try:
        type_spec_registry.lookup(value.type_spec_value.type_spec_class_name)
    except ValueError:
        return True
    return False
