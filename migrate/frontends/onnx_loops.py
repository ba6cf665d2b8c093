"""Limit the steps of the ONNX loops that have no trip count. This serves the reference, never the export."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from migrate.frontends.step_limit import NO_LIMIT

STEPS = "trt_migrate_steps"


def with_step_limit(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """A copy with the input `STEPS`, in which such a loop fails after that many. None if it has no loop."""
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
