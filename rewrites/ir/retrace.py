"""Build a graph anew, node by node. Whole-graph rewrites are subclasses that translate some nodes differently."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_graphsurgeon as gs

from rewrites.ir.builder import OPSET, Builder
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.graph import Graph
from rewrites.ir.values import Value, larger


class Retracer:
    """Copies any sorted graphsurgeon graph, which is left as it was. The builder folds and shares on the way."""

    def __init__(self, source: gs.Graph) -> None:
        self.source = source
        self.b = Builder(source.opset)
        self.values: dict[int, Any] = {}
        if isinstance(source, Graph):
            self.b.ranges = source.builder.ranges

    def run(self) -> Graph:
        for tensor in self.source.inputs:
            self.values[id(tensor)] = self.input(tensor)
        self.trace(self.source)
        outputs: dict[str, Value] = {}
        for tensor in self.source.outputs:
            outputs.update(self.output(tensor))
        return Graph(self.b, outputs)

    def input(self, tensor: Any) -> Any:
        if tensor.shape is None:
            raise UnsupportedError(f"the rank of input {tensor.name!r} is not declared")
        shape = [
            size if size and (isinstance(size, str) or size > 0) else f"{tensor.name}_{axis}"
            for axis, size in enumerate(tensor.shape)
        ]
        return self.b.input(tensor.name, tensor.dtype, shape)

    def output(self, tensor: Any) -> Mapping[str, Value]:
        return {tensor.name: self.plain(self.get(tensor))}

    def plain(self, translated: Any) -> Any:
        """Turn what a subclass holds in place of a tensor back into one, where it leaves a graph or a loop's body."""
        return translated

    def get(self, tensor: Any) -> Any:
        if not tensor.name:
            return None
        if id(tensor) not in self.values:
            if not isinstance(tensor, gs.Constant):
                raise UnsupportedError(f"nothing computes the tensor {tensor.name!r}")
            self.values[id(tensor)] = copy = self.b.constant(tensor.values)
            if isinstance(tensor, Value) and isinstance(copy, Value):
                copy.stored = tensor.stored
        return self.values[id(tensor)]

    def trace(self, graph: gs.Graph) -> None:
        for node in graph.nodes:
            self.b.label = (node.outputs[0].name or node.op).partition("#")[0]
            results = self.node(node, [self.get(tensor) for tensor in node.inputs])
            self.values.update((id(tensor), value) for tensor, value in zip(node.outputs, results, strict=False))

    def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        """Return the translated outputs of a node, given its translated inputs."""
        if node.domain not in (None, "", "ai.onnx"):
            raise UnsupportedError(f"{node.domain}.{node.op} is not a standard ONNX op")
        if node.op == "Loop":
            return self.loop(node.attrs["body"], args)
        if node.op == "If":
            return self._branch(node, args[0])
        if any(isinstance(value, gs.Graph) for value in node.attrs.values()):
            raise UnsupportedError(f"the subgraphs of {node.op} are not rewritten")
        attrs = {key: value.values if isinstance(value, gs.Constant) else value for key, value in node.attrs.items()}
        if node.op == "Constant":
            (key, value), *_ = attrs.items()
            return [self.b.constant(np.asarray(value, np.float32 if "float" in key else None))]
        if node.op == "Dropout" and not any(tensor.outputs for tensor in node.outputs[1:]):
            return args[:1]
        if node.op == "CastLike":
            return [args[0].cast(args[1].dtype)]
        if node.op == "Cast":
            attrs = {"to": int(attrs["to"])}
        count = max(index + 1 for index, tensor in enumerate(node.outputs) if tensor.name)
        return self.b.ops(node.op, args, attrs, count)

    def body(self, body: gs.Graph, inputs: Sequence[Any]) -> list[Any]:
        self.values.update((id(tensor), value) for tensor, value in zip(body.inputs, inputs, strict=True))
        self.trace(body)
        return [self.plain(result) for result in list(map(self.get, body.outputs))]

    def loop(self, body: gs.Graph, args: list[Any]) -> Sequence[Any]:
        trips, start, *state = args

        def step(counter: Value, carried: list[Value]) -> tuple[Value | None, list[Value], list[Value]]:
            go_on, *results = self.body(body, [counter, self.b.constant(True), *carried])
            endless = start is None or (go_on.const is not None and go_on.const.all())
            return None if endless else go_on.reshape([]), results[: len(state)], results[len(state) :]

        return self.b.loop(trips, state, step, start)

    def _branch(self, node: Any, condition: Value) -> list[Any]:
        branches = [node.attrs["then_branch"], node.attrs["else_branch"]]
        if condition.const is not None:
            return self.body(branches[0 if condition.const.all() else 1], [])
        return self.choose(condition, *branches)

    def choose(self, condition: Value, *branches: gs.Graph) -> list[Any]:
        """Return the results of an If whose condition is decided at run time."""
        return [choose(condition, a, b) for a, b in zip(*(self.body(branch, []) for branch in branches), strict=True)]


def choose(condition: Value, chosen: Value, otherwise: Value) -> Value:
    """Choose one of two tensors, whose shapes may differ. Both are computed: TensorRT's If cannot change shape."""
    condition = condition.reshape([])
    if chosen.rank != otherwise.rank:
        raise UnsupportedError("the two branches of a condition give different ranks")
    if chosen.shape == otherwise.shape:
        return condition.where(chosen, otherwise)
    differing = [axis for axis in range(chosen.rank) if chosen.shape[axis] != otherwise.shape[axis]]
    sizes = {axis: (chosen.size(axis), otherwise.size(axis)) for axis in differing}
    for axis, (a, b) in sizes.items():
        chosen, otherwise = chosen.pad_axis(axis, 0, larger(a, b) - a), otherwise.pad_axis(axis, 0, larger(a, b) - b)
    result = condition.where(chosen, otherwise)
    for axis, (a, b) in sizes.items():
        result = result.slice(axis, 0, condition.where(a, b))
    return result


def retrace(source: gs.Graph) -> Graph:
    return Retracer(source).run()


def load(model: onnx.ModelProto) -> Graph:
    """Return an ONNX model as a graph that can be rewritten."""
    return retrace(import_model(model))


def import_model(model: onnx.ModelProto) -> gs.Graph:
    """Import a model into graphsurgeon, with its functions inlined and an opset below 17 raised to it."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), OPSET)
    if opset < OPSET:
        try:
            model = onnx.version_converter.convert_version(model, OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
            raise UnsupportedError(f"opset {opset} cannot be raised to {OPSET}: {error}") from error
    source = gs.import_onnx(model)
    source.opset = max(opset, OPSET)
    return source
