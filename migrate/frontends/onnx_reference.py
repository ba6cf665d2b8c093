"""Run the original ONNX model in ONNX Runtime, with a limit on the steps of loops that have no trip count."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from migrate.errors import ConversionError
from migrate.frontends.model import RejectedError, jittered
from migrate.frontends.step_limit import OutOfStepsError, StepLimit
from migrate.validation.arrays import Tensors
from migrate.validation.cpu import CpuSession
from rewrites.ir.counting import NO_LIMIT
from rewrites.ir.serialise import LARGEST_INLINE, SMALLEST_EXTERNAL, WeightFile

STEPS = "trt_migrate_steps"


class OnnxReference:
    def __init__(self, model: onnx.ModelProto, name: str, renamed: dict[str, str] | None = None) -> None:
        """Prepare to run a model. `renamed` gives the model's own name for each of the engine's names that differs."""
        self.model, self.name, self._renamed = model, name, renamed or {}
        self._sessions: dict[tuple[str, ...], CpuSession] = {}
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        if sum(math.prod(tensor.dims) * 4 for tensor in model.graph.initializer) > LARGEST_INLINE:
            self._folder = tempfile.TemporaryDirectory(prefix="trt-migrate-")
            self.model = _with_weights_in(Path(self._folder.name, "weights"), model)
        self.model, self._limit = _with_step_limit(self.model) or self.model, StepLimit()

    def _session(self) -> CpuSession:
        if self._folder is None:
            return CpuSession(self.model.SerializeToString())
        (path := Path(self._folder.name, "model.onnx")).write_bytes(self.model.SerializeToString())
        return CpuSession(path)

    def run(self, feed: Tensors, inner: Sequence[str] = (), jitter: int | None = None) -> Tensors:
        if tuple(inner) not in self._sessions:
            declared = len(self.model.graph.output)
            self.model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
            self._sessions[tuple(inner)] = self._session()
            del self.model.graph.output[declared:]
        rng = np.random.default_rng(jitter)
        fed = {
            self._renamed.get(name, name): value if jitter is None else jittered(value, rng)
            for name, value in feed.items()
        }

        def attempt(steps: int) -> Tensors:
            try:
                return self._sessions[tuple(inner)].run({**fed, STEPS: np.array(steps)})
            except ConversionError as error:
                if STEPS in str(error.__cause__):
                    raise OutOfStepsError from error
                raise RejectedError(str(error)) from error

        results = self._limit.run(attempt)
        names = {own: name for name, own in self._renamed.items()}
        return {names.get(name, name): value for name, value in results.items()}


def _with_weights_in(path: Path, model: onnx.ModelProto) -> onnx.ModelProto:
    graph, weights = model.graph, WeightFile(path)
    light = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    light.graph.CopyFrom(onnx.helper.make_graph(graph.node, "model", graph.input, graph.output))
    for tensor in graph.initializer:
        if (array := onnx.numpy_helper.to_array(tensor)).nbytes < SMALLEST_EXTERNAL:
            light.graph.initializer.append(tensor)
        else:
            weights.store(
                light.graph.initializer.add(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type), array
            )
    return light


def _with_step_limit(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """Return a copy whose uncounted loops fail after as many steps as the input `STEPS` says, if it has loops."""
    in_functions = any(any(_loops(function)) for function in model.functions)
    if not in_functions and not any(_loops(model.graph)):
        return None
    copy = onnx.ModelProto()
    copy.CopyFrom(onnx.inliner.inline_local_functions(model) if in_functions else model)
    copy.graph.input.append(onnx.helper.make_tensor_value_info(STEPS, onnx.TensorProto.INT64, []))
    for number, (trips, body) in enumerate(list(_loops(copy.graph))):
        _guard(body, trips, f"{STEPS}/{number}")
    return copy


def _loops(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[tuple[str, onnx.GraphProto]]:
    for node in graph.node:
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            if node.op_type == "Loop":
                yield node.input[0], body
            yield from _loops(body)


def _guard(body: onnx.GraphProto, trips: str, scope: str) -> None:
    """Make the condition read past the end of a table once the steps are spent."""
    names = (f"{scope}/{number}" for number in itertools.count())

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        body.node.append(onnx.helper.make_node(op, inputs, [name := next(names)], name, **attributes))
        return name

    def constant(value: object) -> str:
        return add("Constant", value=onnx.numpy_helper.from_array(np.array(value)))

    allowed = add("Less", body.input[0].name, STEPS)
    if trips:
        allowed = add("Or", allowed, add("Less", trips, constant(NO_LIMIT)))
    index = add("Cast", add("Not", add("Squeeze", allowed)), to=onnx.TensorProto.INT64)
    body.output[0].name = add("And", body.output[0].name, add("Gather", constant([True]), index))
