"""Write a graph as ONNX, with its weights inside the model or in a file beside it."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from rewrites.ir import kinds
from rewrites.ir.graph import Graph
from rewrites.ir.infer import make_node, value_info
from rewrites.ir.values import Node, Value

LARGEST_INLINE = 1_900_000_000
"""Bytes of weights that fit in one protobuf message, with room for the graph."""
SMALLEST_EXTERNAL, SMALLEST_FED = 1024, 1 << 16
PLUGIN_DOMAIN, FIRST_IR_WITH_FUNCTIONS = "trt.plugins", 8


@dataclass(frozen=True, eq=False)
class Function:
    """What a plugin computes. TensorRT finds the plugin by its name, and other runtimes run this."""

    body: Graph


class WeightFile:
    """ONNX external data. Models that are written with the same file share their equal weights."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets: dict[Hashable, int] = {}
        self._originals: dict[bytes, np.ndarray] = {}

    def share(self, graph: Graph) -> None:
        """Write every later float16 copy of one of the graph's weights as a Cast of the original.

        A transposed copy is not shared: TensorRT-RTX 1.6 computes MatMul(x, Reshape(Transpose(w))) wrongly.
        """
        arrays = (value.array() for value in constants(graph) if value.dtype == np.float32)
        for array in (array for array in arrays if array.nbytes >= SMALLEST_EXTERNAL):
            with np.errstate(over="ignore"):
                self._originals.setdefault(_digest(array.astype(np.float16)), array)

    def original(self, array: np.ndarray) -> np.ndarray | None:
        """Return the shared array that this one is a rounded copy of."""
        found = self._originals.get(_digest(array)) if array.dtype == np.float16 and array.size else None
        return None if found is None else found.reshape(array.shape)

    def store(self, tensor: onnx.TensorProto, array: np.ndarray) -> None:
        if (identity := self._identity(array)) not in self._offsets:
            with self.path.open("ab") as file:
                file.write(bytes(-file.tell() % 64))
                self._offsets[identity] = file.tell()
                file.write(_bytes(array))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", self.path.name), ("offset", self._offsets[identity]), ("length", array.nbytes)):
            tensor.external_data.add(key=key, value=str(value))

    def _identity(self, array: np.ndarray) -> Hashable:
        return _digest(array)


class ScratchWeightFile(WeightFile):
    """Shares only weights that are the same memory. Hashing them takes longer than writing a file that is read once."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._held: list[np.ndarray] = []

    def _identity(self, array: np.ndarray) -> Hashable:
        self._held.append(array)  # Else a later array could be given the same address.
        return array.ctypes.data, array.shape, array.strides, array.dtype


def _digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(_bytes(array)).digest()


def _bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def constants(graph: Graph) -> list[Value]:
    return list({value: None for node in graph.walk() for value in node.inputs if value.const is not None})


def weight_bytes(graph: Graph) -> int:
    return sum(value.array().nbytes for value in constants(graph))


def to_model(graph: Graph, weights: WeightFile | None = None, hidden: Collection[str] = ()) -> onnx.ModelProto:
    """Return the graph as a model. `hidden` outputs are computed under their names, but are not its outputs."""
    model, inline = _without_inline_weights(graph, weights, hidden)
    for tensor, array in inline:
        _add_initializer(model, tensor, array)
    return model


def with_fed_weights(graph: Graph) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Return a model that takes its large weights as inputs, and their values. A runtime then copies none of them.

    Those of recurrent layers stay in it, since a runtime lays them out once for all steps.
    """
    model, inline = _without_inline_weights(graph, None, ())
    steps = (node for node in graph.walk() if node.op in ("GRU", "LSTM", "RNN") or node.y.scope.depth)
    recurrent, fed = {value.name for node in steps for value in node.inputs}, {}
    for tensor, array in inline:
        if array.nbytes >= SMALLEST_FED and tensor.name not in recurrent:
            model.graph.input.append(value_info(tensor.name, array.dtype, array.shape))
            fed[tensor.name] = array
        else:
            _add_initializer(model, tensor, array)
    return model, fed


def _add_initializer(model: onnx.ModelProto, tensor: onnx.TensorProto, array: np.ndarray) -> None:
    model.graph.initializer.append(tensor)
    model.graph.initializer[-1].raw_data = array.tobytes()


def save(graph: Graph, path: Path, weights: WeightFile | None = None, hidden: Collection[str] = ()) -> None:
    with path.open("wb") as file:
        file.writelines(x if isinstance(x, bytes) else _bytes(x) for x in pieces(graph, weights, hidden))


def pieces(
    graph: Graph, weights: WeightFile | None = None, hidden: Collection[str] = ()
) -> Iterator[bytes | np.ndarray]:
    """Yield the file of `to_model`. Each weight is a piece of its own, where protobuf would copy it five times."""
    model, inline = _without_inline_weights(graph, weights, hidden)
    nodes, heads = model.graph.SerializeToString(), []
    for tensor, array in inline:
        head = tensor.SerializeToString() + _field_start(tensor.RAW_DATA_FIELD_NUMBER, array.nbytes)
        heads.append(_field_start(model.graph.INITIALIZER_FIELD_NUMBER, len(head) + array.nbytes) + head)
    length = len(nodes) + sum(map(len, heads)) + sum(array.nbytes for _, array in inline)
    model.ClearField("graph")
    yield model.SerializeToString() + _field_start(model.GRAPH_FIELD_NUMBER, length) + nodes
    for head, (_, array) in zip(heads, inline, strict=True):
        yield head
        yield array


def _field_start(number: int, length: int) -> bytes:
    """Encode, in protobuf's wire format, the tag of a length-delimited field below 16, and its length."""
    start = bytearray([number << 3 | 2])
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*start, length])


def _without_inline_weights(
    graph: Graph, weights: WeightFile | None, hidden: Collection[str]
) -> tuple[onnx.ModelProto, list[tuple[onnx.TensorProto, np.ndarray]]]:
    """Return the model, and the initializers that are still to be added to it, with their values."""
    inline = []
    opset = helper.make_opsetid("", graph.opset)
    model = onnx.ModelProto(producer_name="trt-migrate", opset_import=[opset])
    model.ir_version = helper.find_min_ir_version_for([opset])
    model.graph.name = "model"
    for value in constants(graph):
        array, name = value.array(), value.name
        if (stored := _stored_as(graph, value, weights)) is not None:
            to = helper.np_dtype_to_tensor_dtype(array.dtype)
            array, name = stored, f"{name}/fp{8 * stored.itemsize}"
            model.graph.node.append(make_node("Cast", [name], [value.name], {"to": to}))
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
        if weights is not None and array.nbytes >= SMALLEST_EXTERNAL:
            weights.store(tensor, array)
            model.graph.initializer.append(tensor)
        else:
            inline.append((tensor, array))
    _write(graph, model.graph, _output_names(graph), hidden)
    if functions := [_function(node) for node in graph.nodes if node.op in kinds.PLUGINS]:
        model.functions.extend(functions)
        model.opset_import.append(helper.make_opsetid(PLUGIN_DOMAIN, 1))
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_FUNCTIONS)
    return model, inline


def _function(node: Node) -> onnx.FunctionProto:
    model = to_model(node.attrs["function"].body)
    inputs, outputs = ([value.name for value in side] for side in (model.graph.input, model.graph.output))
    nodes = [helper.make_node("Constant", [], [t.name], t.name, value=t) for t in model.graph.initializer]
    fields = [key for key in node.attrs if key != "function"]
    return helper.make_function(
        PLUGIN_DOMAIN, node.op, inputs, outputs, [*nodes, *model.graph.node], model.opset_import, fields
    )


def _stored_as(graph: Graph, value: Value, weights: WeightFile | None) -> np.ndarray | None:
    """Return the array of another type that the constant is written as a Cast of, if there is one."""
    array = value.array()
    if array.dtype == np.uint8 and value in graph.results.values():  # TensorRT reads such constants as int32.
        return array.astype(np.float32)
    if array.dtype == np.float32 and all(map(_multiplies_halves, value.outputs)):
        with np.errstate(over="ignore"):
            rounded = array.astype(np.float16)
        return rounded if np.array_equal(rounded, array) else None
    return None if weights is None else weights.original(array)


def _multiplies_halves(node: Node) -> bool:
    """Return whether the node is a MatMul of a cast from fp16. TensorRT runs two such casts on fp16 matrix units."""
    return node.op == "MatMul" and (cast := node.x.made_by("Cast")) is not None and cast.x.dtype == np.float16


def _output_names(graph: Graph) -> dict[Value, str]:
    """Let a producer write an output itself, where that makes the output's Identity needless."""
    names: dict[Value, str] = {}
    for name, value in graph.results.items():
        if value.node is not None and value.node.op != "Identity":
            names.setdefault(value, name)
    return names


def _only_counts(loop: Node) -> bool:
    """Return whether a Loop's condition is always true. Given one, TensorRT waits for the GPU at every step."""
    body, start = loop.attrs["body"], loop.inputs[1].const
    return loop.arg(0) is not None and start is not None and bool(start) and body.outputs[0].node.x is body.inputs[1]


def _write(graph: gs.Graph, proto: onnx.GraphProto, names: dict[Value, str], hidden: Collection[str]) -> None:
    def name(value: Value) -> str:
        return names.get(value, value.name)

    for node in graph.nodes:
        if node.op == "Identity" and name(node.x) == node.y.name:
            continue
        attrs, inputs = dict(node.attrs), list(map(name, node.inputs))
        if node.op == "Loop":
            attrs["body"] = onnx.GraphProto(name=node.attrs["body"].name)
            _write(node.attrs["body"], attrs["body"], names, ())
            if _only_counts(node):
                ending = next(inner for inner in attrs["body"].node if attrs["body"].output[0].name in inner.output)
                ending.input[0], inputs[1] = inputs[1], ""
        domain = PLUGIN_DOMAIN if attrs.pop("function", None) else node.domain or ""
        written = make_node(node.op, inputs, list(map(name, node.outputs)), attrs)
        written.name, written.domain = node.name, domain
        proto.node.append(written)
    for values, listed in ((graph.inputs, proto.input), (graph.outputs, proto.output)):
        for value in values:
            if value.name not in hidden:
                # Only an input's own unknowns are named: TensorRT takes equal names as a promise.
                plain = [size if isinstance(size, int) or listed is proto.input else None for size in value.shape]
                shape = [s if isinstance(s, int) or isinstance(graph, Graph) else None for s in plain]
                listed.append(value_info(value.name, value.dtype, shape))
