"""Rewrite a graph until a target has no objection to it, or say what is left."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from rewrites.driver import Outcome, Record, rewrite, run_unchecked
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Node, Value
from rewrites.legalise.limits import split_large_top_k
from rewrites.simplify.shapes import flatten_shape_tensors, shape_tensors
from rewrites.targets import lowerings, rules, tensorrt8
from rewrites.targets.chains import break_gather_chains
from rewrites.targets.loops import carry_counters
from rewrites.targets.rules import Target
from rewrites.targets.running_sums import count_without_loop

MOST_ROUNDS = 6
FIRST_BINDINGS = {"int64": (10, 0), "int8": (10, 0), "uint8": (8, 5)}


class UnfitError(Exception):
    """The target cannot take the graph. The arguments are the lines of the message."""


def fit(source: Graph, target: Target) -> tuple[Graph, list[Record]]:
    """Return a new graph that the target takes, and what was rewritten. No retrace may follow."""
    graph = _Boundaries(source, target).run()
    graph.opset = graph.builder.opset = min(graph.opset, target.opset)
    if found := rules.overflows(graph, target):
        raise _refusal(found, target)
    steps = [count_without_loop, break_gather_chains] if target.version < (11, 0) else [break_gather_chains]
    steps = [tensorrt8.drop_fp16_nan_marks, *steps] if target.version < (10, 0) else steps
    graph, early = run_unchecked(graph, steps)
    graph, records = lower_objected(graph, target)
    records += early
    if found := objections(graph, target):
        raise _refusal(found, target)
    if target.version < (10, 0):
        graph, more = run_unchecked(graph, tensorrt8.WORKAROUNDS)
        records += more
    return graph, records


def lower_objected(graph: Graph, target: Target) -> tuple[Graph, list[Record]]:
    """Rewrite what can be rewritten, and count the nodes of each op. The graph that is given is used up."""
    changed, shapes = Counter[str](), set[Value]()

    def lower_for_target(node: Node) -> Outcome:
        outcome = lowerings.lower(node, target, node.y in shapes) if rules.objection(node, target, shapes) else None
        if outcome is not None and outcome is not node.y:
            changed[node.op] += 1
        return outcome

    for _ in range(MOST_ROUNDS):
        nodes, before = [node for node, _ in objections(graph, target)], changed.total()
        shapes = shape_tensors(graph)
        graph = rewrite(*{node.op for node in nodes})(lower_for_target).run(graph, Record(""))
        if counting := [node for node in nodes if node.op == "Loop" and not node.dead]:
            graph = carry_counters(graph, counting)  # It rebuilds every node, so those of a later opset went first.
            changed["Loop"] += len(counting)
        if changed.total() == before:
            break
        graph = flatten_shape_tensors.run(split_large_top_k.run(graph, Record("")), Record(""))
    return graph, [Record(f"lower_{op}", number) for op, number in sorted(changed.items())]


def objections(graph: Graph, target: Target) -> list[tuple[Node, str]]:
    shapes = shape_tensors(graph)
    found = [(node, reason) for node in graph.walk() if (reason := rules.objection(node, target, shapes))]
    if target.version < (8, 4):
        found += [(x.node, "a shape is computed with a matrix") for x in shapes if x.rank > 1 and x.node is not None]
    return found


def describe(found: list[tuple[Node, str]]) -> list[str]:
    """Return a sentence for each op and reason, with the first few nodes by their original names."""
    places = defaultdict(set)
    for node, reason in found:
        places[node.op, reason].add(node.y.name.partition("#")[0])
    return [f"{op} at {', '.join(map(repr, sorted(names)[:3]))}: {why}." for (op, why), names in places.items()]


def _refusal(found: list[tuple[Node, str]], target: Target) -> UnfitError:
    about_shapes = any("shape" in reason or "run time" in reason for _, reason in found)
    return UnfitError(
        f"{target} cannot take the model.",
        *describe(found),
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
