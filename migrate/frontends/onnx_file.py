"""ONNX files as a `Model`. Their reference is ONNX Runtime on the original."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError, EncodeError, Message

from migrate.errors import ConversionError, InputError, MigrateError, first_line
from migrate.events import Log
from migrate.frontends.alternatives import Alternative
from migrate.frontends.detect import SUPPORTED
from migrate.frontends.earlier import walk_back
from migrate.frontends.model import (
    Exported,
    Input,
    Reference,
    State,
    UnconvertedError,
    check_distinct,
    engine_name,
    no_such_tensor,
    pinned_value,
)
from migrate.frontends.onnx_cuts import cuts_around
from migrate.frontends.onnx_draws import live_draws
from migrate.frontends.onnx_reference import OnnxReference
from migrate.options import Options
from rewrites.ir import kinds
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import import_model
from rewrites.ir.values import Value
from rewrites.legalise.imported.translate import Importer, all_nodes

INPUT_TYPES = ("bool", "float16", "float32", "float64", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)))


class OnnxModel:
    origin: Mapping[str, str]
    state: State | None = None

    def __init__(self, path: Path, options: Options, log: Log) -> None:
        self._path, self._options = path, options
        model = _load(path)
        graph = gs.import_onnx(model)
        self._tensors = tensors = graph.tensors()

        def resolve(name: str) -> Any:
            for candidate in (name, engine_name(name), f"{name}:0"):
                if candidate in tensors:
                    return tensors[candidate]
            raise no_such_tensor(name, list(tensors))

        ranges = {resolve(name).name: given for name, given in options.input_ranges().items()}
        self.pins: dict[str, np.ndarray] = {}
        for name, value in (options.pins or {}).items():
            tensor = resolve(name)
            self.pins[tensor.name] = pinned_value(name, value, _dtype(tensor), _declared(tensor))
        graph.outputs = [resolve(name) for name in options.output_names()] or graph.outputs
        cuts = [tensors[name].to_variable(_dtype(tensors[name]), tensors[name].shape) for name in (*ranges, *self.pins)]
        for tensor in cuts:
            if tensor.inputs:
                made = tensor.inputs[0].outputs
                made[[t.name for t in made].index(tensor.name)] = gs.Variable(f"{tensor.name}/unused")
            if tensor.name in self.pins:
                tensor.to_constant(self.pins[tensor.name])
        graph.inputs = [t for t in {t.name: t for t in (*graph.inputs, *cuts)}.values() if t.name not in self.pins]
        # A loop's body keeps the inputs that it does not read: they are matched by position.
        graph.cleanup().cleanup(remove_unused_graph_inputs=True, recurse_subgraphs=False).toposort()
        _check_types(graph)
        self.inputs = [
            Input(engine_name(t.name), t.name, _dtype(t), _declared(t), ranges.get(t.name)) for t in graph.inputs
        ]
        self.outputs = {engine_name(tensor.name): tensor.name for tensor in graph.outputs}
        check_distinct(self.inputs, self.outputs, list(self.pins))
        self._model = gs.export_onnx(graph, do_type_check=False, ir_version=max(model.ir_version, 4))
        del self._model.graph.value_info[:]
        for output in (end for end in self._model.graph.output if end.type.HasField("tensor_type")):
            output.type.tensor_type.ClearField("shape")

    def op_counts(self) -> dict[str, int]:
        return dict(Counter(n.op_type for n in self._model.graph.node if n.op_type != "Constant").most_common())

    def export(self, keep_names: bool = False) -> Exported:
        try:
            source = import_model(self._model)
        except UnsupportedError as error:
            raise ConversionError(
                f"cannot convert the model: {error}", "Export it again with opset 13 or later."
            ) from error
        except EncodeError as error:
            raise ConversionError(
                "the model is above 2 GB, so onnx cannot raise its opset or inline its functions.",
                "Export it again with opset 17 or later, and without functions.",
            ) from error
        importer = _FileImporter(source, self.inputs, {*self.outputs, *self.outputs.values()}, keep_names)
        try:
            results = importer.run().results
        except _NodeError as error:
            node, outer = error.nodes[0], error.nodes[-1]
            reason = str(error).rstrip(".")
            raise UnconvertedError(
                f"cannot convert node {_name(node)!r} ({node.op}): {reason}.",
                f"Cut around {'it' if outer is node else f'its {outer.op}'} with --input or --output.",
            ).at([{"node": _name(outer), "op": outer.op, "reason": reason}]) from error
        except UnsupportedError as error:
            raise ConversionError(f"cannot convert the model: {error}.", "Name other tensors with --output.") from error
        if draws := live_draws(Graph(importer.b, results)):
            reason = "random numbers cannot be proven against the original; feed them as an input"
            nodes = [{"node": importer.draws.get(n.y, n.op), "op": n.op, "reason": reason} for n in draws]
            raise UnconvertedError(f"cannot convert node {nodes[0]['node']!r} ({draws[0].op}): {reason}.").at(nodes)
        tensors = source.tensors()
        suppressed: set[str] = set()
        for node in source.nodes:
            if _suppresses(node) or any(tensor.name in suppressed for tensor in node.inputs):
                suppressed.update(tensor.name for tensor in node.outputs)
        return Exported(
            importer.b,
            {name: results[tensor] for name, tensor in self.outputs.items()},
            lambda name: x if isinstance(x := importer.values.get(id(tensors.get(name))), Value) else None,
            [name for name, tensor in self.outputs.items() if tensor in suppressed],
        )

    def alternatives(self, blocked: Collection[str]) -> Iterator[Alternative]:
        graph = gs.import_onnx(self._model)
        kept = {spec.tensor: spec.given for spec in self.inputs}
        for cut in cuts_around(graph, [node for node in graph.nodes if _name(node) in blocked]):
            inputs = [name for name in kept if name in cut.inputs] + [name for name in cut.inputs if name not in kept]
            with suppress(MigrateError):
                other = OnnxModel(self._path, replace(self._options, inputs=inputs, outputs=cut.outputs), Log())
                other.origin = self.origin
                for spec in other.inputs:
                    spec.given = kept.get(spec.tensor)
                yield Alternative(other, (cut.change,), cut.lost_layers)

    def reference(self) -> Reference:
        return OnnxReference(
            self._model, "the original ONNX model", {**{s.name: s.tensor for s in self.inputs}, **self.outputs}
        )

    def earlier(self, output: str) -> list[str]:
        def producer(name: str) -> tuple[str, list[str]]:
            for node in self._tensors[name].inputs:
                variables = (t for t in node.inputs if t.name and not isinstance(t, gs.Constant))
                return node.op, [t.name for t in variables if all(maker.op != "Constant" for maker in t.inputs)]
            return "", []

        return walk_back(self.outputs[output], producer)


class _NodeError(UnsupportedError):
    nodes: list[gs.Node]
    """The node that failed, and then the loops and branches around it."""


class _FileImporter(Importer):
    def __init__(self, source: gs.Graph, inputs: Sequence[Input], ends: set[str], keep_names: bool) -> None:
        super().__init__(source)
        self._specs, self._ends, self._keep_names = {spec.tensor: spec for spec in inputs}, ends, keep_names
        self.draws: dict[Value, str] = {}

    def input(self, tensor: Any) -> Any:
        return self._specs[tensor.name].declare(self.b)

    def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        try:
            results = super().node(node, args)
        except _NodeError as error:
            error.nodes.append(node)
            raise
        except (UnsupportedError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            is_known = isinstance(error, UnsupportedError)
            failure = _NodeError(str(error) if is_known else f"its inputs or attributes do not fit ({error!r})")
            failure.nodes = [node]
            raise failure from error
        if node.op in kinds.RANDOM:
            self.draws[results[0]] = _name(node)
        if not self._keep_names or self.b.scope is not self.b.root:
            return results
        return [
            self.b.named(x, t.name) if isinstance(x, Value) and x.const is None and t.name not in self._ends else x
            for x, t in zip(results, node.outputs, strict=False)
        ]


def _name(node: gs.Node) -> str:
    return str(node.name or node.outputs[0].name)


def _check_types(graph: gs.Graph) -> None:
    """Refuse what neither an engine nor the reference's samples can hold."""
    for tensor in graph.inputs:
        kind = tensor.type.removesuffix("_type") if tensor.type != "tensor_type" else _dtype(tensor).name
        if kind not in INPUT_TYPES:
            raise ConversionError(
                f"the input {tensor.name!r} has the type {kind.replace('object', 'string')}, which is not converted.",
                "Start at a later tensor with --input NAME=SHAPE.",
            )
    for node in (node for node in all_nodes(graph) if node.op.startswith("Optional")):
        raise ConversionError(
            f"cannot convert node {node.name or node.outputs[0].name!r} ({node.op}): an engine has no optional values.",
            "Cut the graph around it with --input and --output.",
        )


def _suppresses(node: gs.Node) -> bool:
    inner = (other for body in node.attrs.values() if isinstance(body, gs.Graph) for other in all_nodes(body))
    return any(other.op == "NonMaxSuppression" for other in (node, *inner))


def _load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.node or not model.opset_import:
            raise DecodeError
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            model = onnx.shape_inference.infer_shapes(model)  # With its weights, it may be too large for that.
        for tensor in filter(onnx.external_data_helper.uses_external_data, list(_tensors_in(model))):
            _load_weights(tensor, path)
    except DecodeError as error:
        raise InputError(
            f"{path} is not a whole model: it is cut short, damaged or something else.", SUPPORTED
        ) from error
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"cannot read the weights of {path}: {first_line(error)}", "Put its data file beside it."
        ) from error
    return model


def weight_files(path: Path) -> list[str]:
    """List the files that a model's tensors point to. A damaged model has none."""
    with suppress(DecodeError):
        tensors = _tensors_in(onnx.load(path, format="protobuf", load_external_data=False))
        places = (entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location")
        return sorted({os.fsdecode(place).replace("\0", "") for place in places})
    return []


def _tensors_in(message: Any) -> Iterator[onnx.TensorProto]:
    """Yield every tensor, also the sparse ones and those in functions, which `onnx.load` skips."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            for item in () if field.message_type is None else [value] if isinstance(value, Message) else value:
                yield from _tensors_in(item)


def _load_weights(tensor: onnx.TensorProto, model: Path) -> None:
    home = model.parent.resolve()
    for location in (entry.value for entry in tensor.external_data if entry.key == "location"):
        file = (home / location).resolve()
        if not file.is_relative_to(home) or any(part.startswith(".") for part in file.relative_to(home).parts):
            raise InputError(
                f"{model} takes its weights from {location!r}, which is hidden or outside the model's folder.",
                "Save it again with its data file beside it, or replace a link by the file itself.",
            )
    onnx.external_data_helper.load_external_data_for_tensor(tensor, str(model.parent))
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _dtype(tensor: Any) -> np.dtype[Any]:
    if tensor.dtype is None:
        raise InputError(f"the type of {tensor.name!r} is not known.", "Cut at another tensor.")
    dtype = tensor.dtype
    return onnx.helper.tensor_dtype_to_np_dtype(dtype) if isinstance(dtype, int) else np.dtype(dtype)


def _declared(tensor: Any) -> list[int] | None:
    return None if tensor.shape is None else [n if isinstance(n, int) and n > 0 else -1 for n in tensor.shape]
