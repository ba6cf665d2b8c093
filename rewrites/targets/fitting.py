"""Rewrite a graph until a target has no objection to it, or say what is left."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from rewrites.driver import Outcome, Record, rewrite
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Node, Value
from rewrites.simplify.shapes import flatten_shape_tensors, shape_tensors
from rewrites.targets import lowerings, rules
from rewrites.targets.rules import Target

MOST_ROUNDS = 6
FIRST_BINDINGS = {"int64": (10, 0), "int8": (10, 0), "uint8": (8, 5)}


class UnfitError(Exception):
    """The target cannot take the graph. The arguments are the lines of the message."""


def fit(source: Graph, target: Target) -> tuple[Graph, list[Record]]:
    """Return a new graph, and how many nodes of each op were rewritten."""
    graph, changed = _Boundaries(source, target).run(), defaultdict[str, int](int)
    graph.opset = graph.builder.opset = min(graph.opset, target.opset)
    if found := rules.overflows(graph, target):
        raise _refusal(found, target)
    shapes: set[Value] = set()

    def lower_for_target(node: Node) -> Outcome:
        outcome = lowerings.lower(node, target) if rules.objection(node, target, shapes) else None
        if outcome is not None and outcome is not node.y:
            changed[node.op] += 1
        return outcome

    for _ in range(MOST_ROUNDS):
        shapes = shape_tensors(graph)
        if not (ops := {node.op for node, _ in objections(graph, target)}):
            break
        graph = rewrite(*ops)(lower_for_target).run(graph, Record(""))
    if found := objections(graph, target):
        raise _refusal(found, target)
    return graph, [Record(f"lower_{op}", number) for op, number in sorted(changed.items())]


def objections(graph: Graph, target: Target) -> list[tuple[Node, str]]:
    shapes = shape_tensors(graph)
    found = [(node, reason) for node in graph.walk() if (reason := rules.objection(node, target, shapes))]
    if target.version < (8, 4):
        found += [(x.node, "a shape is computed with a matrix") for x in shapes if x.rank > 1 and x.node is not None]
    return found


def _refusal(found: list[tuple[Node, str]], target: Target) -> UnfitError:
    places = defaultdict(list)
    for node, reason in found:
        places[node.op, reason].append(node.y.name.partition("#")[0])
    about_shapes = any("shape" in reason or "run time" in reason for _, reason in places)
    return UnfitError(
        f"{target} cannot take the model.",
        *(f"{op} at {', '.join(map(repr, sorted(set(names))[:3]))}: {why}." for (op, why), names in places.items()),
        "Give each input one fixed size with --input, so that shapes become constants." if about_shapes else "",
        "Or cut the graph before these nodes with --output, or choose a later --target.",
    )


class _Boundaries(Retracer):
    """Retypes inputs and outputs: before 10 there is no int64 and no uncalibrated int8, and before 8.5 no uint8."""

    def __init__(self, source: Graph, target: Target) -> None:
        super().__init__(flatten_shape_tensors.run(source, Record("")))
        self.lacking = [name for name, first in FIRST_BINDINGS.items() if target.version < first]

    def input(self, tensor: Any) -> Value:
        if tensor.dtype.name not in self.lacking:
            return self.b.input(tensor.name, tensor.dtype, tensor.shape)
        if tensor.dtype == np.int64:
            return self.b.input(tensor.name, np.int32, tensor.shape).cast(np.int64)
        return self.b.input(tensor.name, np.float32, tensor.shape)  # Bytes only ever lead to a cast to float.

    def output(self, tensor: Any) -> Mapping[str, Value]:
        value = self.get(tensor)
        if tensor.dtype.name not in self.lacking:
            return {tensor.name: value}
        while (cast := value.made_by("Cast")) is not None and value.dtype.name in self.lacking and cast.x.dtype != bool:
            value = cast.x
        return {tensor.name: value.cast(np.int32)}
