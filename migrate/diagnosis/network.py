"""Find what each tensor of a bundle's ONNX graph depends on, and cut pieces out of the graph."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from migrate.bundle.folder import WEIGHTS
from migrate.errors import InputError, first_line

LARGEST_INLINE = 1_900_000_000


class Network:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.producers = {name: node for node in model.graph.node for name in node.output if name}
        self.position = {name: index for index, name in enumerate(self.producers)}
        self.reads = {name: list(dict.fromkeys(_reads(node))) for name, node in self.producers.items()}
        self.inputs = {value.name: value for value in model.graph.input}
        self.outputs = [value.name for value in model.graph.output]

    @classmethod
    def load(cls, path: Path) -> Network:
        try:
            return cls(onnx.load(path, format="protobuf"))
        except (DecodeError, OSError, ValueError, onnx.checker.ValidationError) as error:
            raise InputError(f"cannot read {path}: {first_line(error)}", "Copy the bundle again.") from error

    def fingerprint(self) -> str:
        """Hash the tensors' names, and not the weights."""
        return hashlib.sha256(repr(sorted(self.producers)).encode()).hexdigest()

    def label(self, tensor: str) -> str:
        """Return the node of the original model that the tensor's producer was made for."""
        node = self.producers[tensor]
        return str(node.name if "#" in node.name else tensor).partition("#")[0]

    @property
    def uses_half(self) -> bool:
        casts = (a.i for node in self.model.graph.node if node.op_type == "Cast" for a in node.attribute)
        return TensorProto.FLOAT16 in (*casts, *(tensor.data_type for tensor in self.model.graph.initializer))

    def upstream(self, ends: Iterable[str], stops: Collection[str] = ()) -> set[str]:
        """Return these tensors and all that they depend on, up to and including the stops."""
        found = set(pending := list(ends))
        while pending:
            if (tensor := pending.pop()) not in stops:
                pending += (fresh := [name for name in self.reads.get(tensor, ()) if name not in found])
                found.update(fresh)
        return found

    def cut(self, ends: Mapping[str, Any], starts: Mapping[str, np.ndarray]) -> onnx.ModelProto:
        """Return the part that computes `ends` (with their types, or None) from `starts`, which are fixed in shape."""
        needed, graph = self.upstream(ends, starts), self.model.graph
        model = onnx.ModelProto(ir_version=self.model.ir_version, opset_import=self.model.opset_import)
        model.functions.extend(self.model.functions)
        model.graph.name = "piece"
        for node in graph.node:
            if any(name in needed and name not in starts for name in node.output):
                model.graph.node.append(node)
                model.graph.node[-1].output[:] = [f"{n}/unused" if n in starts else n for n in node.output]
        model.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name in needed)
        for name in (name for name in {**self.inputs, **starts} if name in needed):
            model.graph.input.append(
                _typed(name, starts[name].dtype, starts[name].shape) if name in starts else self.inputs[name]
            )
        declared = {value.name: value for value in graph.output}
        for name, dtype in ends.items():
            untyped = declared.get(name, helper.make_empty_tensor_value_info(name))
            model.graph.output.append(untyped if dtype is None else _typed(name, dtype, None))
        return model

    def with_shapes(self, ends: Mapping[str, Any], tensors: list[str]) -> tuple[onnx.ModelProto, dict[str, str]]:
        """Return the part that computes `ends` and the shapes of `tensors`, with the output for each shape."""
        model = self.cut({**ends, **dict.fromkeys(tensors)}, {})
        del model.graph.output[len(ends) :]
        shapes = {tensor: f"{tensor}/measured_shape" for tensor in tensors}
        # ONNX Runtime starts with the last node that nothing reads. In this order no tensor waits for its Shape.
        for tensor in reversed(tensors):
            model.graph.node.append(helper.make_node("Shape", [tensor], [shapes[tensor]]))
            model.graph.output.append(_typed(shapes[tensor], np.int64, None))
        return model, shapes

    def widened(self) -> Network:
        """Return a copy with float32 in place of float16."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        _widen(model.graph)
        return Network(model)


def _typed(name: str, dtype: Any, shape: tuple[int, ...] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the node's inputs, and the tensors that its subgraphs read."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _widen(graph: onnx.GraphProto) -> None:
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
        elif attribute.HasField("g"):
            _widen(attribute.g)


def save(model: onnx.ModelProto, path: Path) -> None:
    """Write the model. One that needs an external weights file loses its weights, and cannot be saved again."""
    sizes = (np.prod(t.dims) * helper.tensor_dtype_to_np_dtype(t.data_type).itemsize for t in model.graph.initializer)
    (path.parent / WEIGHTS).unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=bool(sum(sizes) > LARGEST_INLINE), location=WEIGHTS)
