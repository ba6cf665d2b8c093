"""Nodes that hold a TensorFlow op which UFF had no name for, such as `_AddV2`. The old parser refused them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.export import eager
from migrate.frontends.tensorflow.export.tracer import Tracer
from migrate.frontends.tensorflow.graph import TfNode
from migrate.frontends.tensorflow.library import op_def_registry, tf, v1
from migrate.frontends.uff.graph import UffNode
from rewrites.ir.builder import Builder
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Value


def is_tensorflow_op(node: UffNode) -> bool:
    """Tell an op from a plugin that has an op's name and fields of its own, such as CropAndResize."""
    signature = op_def_registry.get(node.op[1:])
    return signature is not None and node.plugin_fields <= {attr.name for attr in signature.attr}


def most_inputs(node: UffNode) -> int | None:
    arguments = op_def_registry.get(node.op[1:]).input_arg
    return None if any(argument.number_attr or argument.type_list_attr for argument in arguments) else len(arguments)


def _restored(node: UffNode, types: Sequence[np.dtype[Any]]) -> TfNode:
    """Rebuild the TensorFlow node. Types and counts come from its inputs: edits leave the stored ones stale."""
    signature = op_def_registry.get(node.op[1:])
    if signature.is_stateful or node.op[1:] in ("Switch", "Merge", "Enter", "Exit", "NextIteration"):
        raise UnsupportedError("UFF cannot hold state or control flow; convert the frozen graph instead")
    attrs = {attr.name: node.fields[attr.name] for attr in signature.attr if attr.name in node.fields}
    spare, position = len(types) - len(signature.input_arg), 0
    if spare < 0:
        raise UnsupportedError(f"it has {len(types)} inputs, and TensorFlow's op takes {len(signature.input_arg)}")
    for argument in signature.input_arg:
        count = 1 + spare if argument.number_attr or argument.type_list_attr else 1
        names = [dtype.name for dtype in types[position : position + count]]
        attrs.update({argument.number_attr: count, argument.type_attr: names[0], argument.type_list_attr: names})
        position += count
    if "U" in (attr.name for attr in signature.attr):
        attrs.setdefault("U", "float32")
    proto = v1.NodeDef(name=node.name, op=signature.name)
    for attr in (attr for attr in signature.attr if attr.name in attrs):
        _store(proto.attr[attr.name], attr.name, attr.type, attrs[attr.name])
    return TfNode(proto, signature)


def _store(target: Any, name: str, declared: str, value: Any) -> None:
    kind = declared.removeprefix("list(").removesuffix(")")
    if kind == "shape" and kind == declared:
        target.shape.CopyFrom(tf.TensorShape([None if size < 0 else size for size in value]).as_proto())
        return
    items = [value] if kind == declared else list(value)
    if kind == "type" and "unknown" in items:
        raise UnsupportedError(f"its attribute {name!r} is a type that UFF could not store, such as bool or uint8")
    converters: dict[str, tuple[str, Callable[[Any], Any]]] = {
        "int": ("i", int),
        "float": ("f", float),
        "bool": ("b", bool),
        "string": ("s", str.encode),
        "type": ("type", lambda item: tf.as_dtype(item).as_datatype_enum),
    }
    if kind not in converters:
        raise UnsupportedError(f"UFF cannot hold its attribute {name!r}")
    slot, convert = converters[kind]
    if kind == declared:
        setattr(target, slot, convert(value))
    else:
        getattr(target.list, slot).extend(map(convert, items))


def lower(node: UffNode, b: Builder, inputs: list[Value], remark: Callable[[str], None]) -> list[Value]:
    restored = _restored(node, [x.dtype for x in inputs])
    b.label = node.name
    results = list(Tracer(b, {}, remark).convert(restored, inputs))
    if not all(isinstance(result, Value) for result in results):
        raise UnsupportedError("it gives strings, lists or complex numbers; convert the frozen graph instead")
    return results[:1] if node.op.startswith("_FusedBatchNorm") else results


def evaluate(node: UffNode, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Run TensorFlow's own kernel."""
    if node.op == "_Squeeze":
        return [arrays[0].squeeze(tuple(node.integers("squeeze_dims", [])) or None)]
    results = eager.compute(_restored(node, [array.dtype for array in arrays]), arrays)
    if results is None and node.fields.get("data_format") == "NCHW" and "Backprop" not in node.op:
        moved = {key: value for key, value in node.fields.items() if key != "explicit_paddings" or not value}
        for key in moved.keys() & {"strides", "ksize", "dilations"}:
            moved[key] = [moved[key][axis] for axis in (0, 2, 3, 1)]
        twin = UffNode(node.name, node.op, node.inputs, {**moved, "data_format": "NHWC"})  # The CPU has only this one.
        return [np.moveaxis(evaluate(twin, [np.moveaxis(arrays[0], 1, -1), *arrays[1:]])[0], -1, 1)]
    if results is None:
        raise ValueError(f"TensorFlow's {node.op[1:]} does not accept {[list(array.shape) for array in arrays]}")
    return results[:1] if node.op.startswith("_FusedBatchNorm") else results
