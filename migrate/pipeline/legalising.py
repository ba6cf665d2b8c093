"""Run the compulsory steps for the pipeline: say what they found or, if they fail, which cut would work."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Sequence

from migrate.errors import ConversionError
from migrate.frontends.model import Exported, Input
from rewrites.driver import Record
from rewrites.ir import kinds
from rewrites.ir.errors import NodeError, UnsupportedError
from rewrites.ir.graph import Graph, sorted_nodes
from rewrites.ir.values import Node, Value
from rewrites.legalise.steps import legalise
from rewrites.legalise.volumes import too_large

MOST_CUT_TENSORS = 4
"""A cut through more tensors than this is moved further up, to where the classes have not yet parted."""
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def check_range(exported: Exported, inputs: Sequence[Input]) -> None:
    """Tell the graph its inputs' ranges, and refuse a tensor that is too large in them before anything computes it."""
    b, ranges = exported.builder, {spec.name: spec.range for spec in inputs}
    for value in (value for value in b.inputs if value.name in ranges):
        for size, low, high in zip(value.shape, ranges[value.name].min, ranges[value.name].max, strict=True):
            if isinstance(size, str):
                b.ranges[size] = low, high
    _refuse_too_large(too_large(b, sorted_nodes(list(exported.outputs.values())), b.oversized))


def _refuse_too_large(problem: str | None) -> None:
    if problem is not None:
        raise ConversionError(
            f"{problem}.", "Give smaller shapes with --input, or cut the graph before that node with --output."
        )


def legalised(graph: Graph, exported: Exported, note: Callable[[str], None]) -> tuple[Graph, list[Record]]:
    records: list[Record] = []
    graph.builder.ranges = exported.builder.ranges
    try:
        legal = legalise(graph, records, note)
    except UnsupportedError as error:
        where = error.node if isinstance(error, NodeError) else None
        raise ConversionError(
            f"the model cannot be written in ops that TensorRT builds: {error}.",
            cut_advice(exported, where) or "Cut before that point with --output.",
        ) from error
    _refuse_too_large(too_large(legal.builder, list(legal.walk())))  # Padding to an upper bound makes tensors larger.
    return legal, records


def cut_advice(exported: Exported, node: str | None = None) -> str:
    """Return a line with the flags of `cut_before`, or nothing if there is no such cut that can be legalised."""
    if not (cut := cut_before(exported, node)):
        return ""
    ends = {name: exported.outputs[name] if name in exported.outputs else exported.find(name) for name in cut}
    try:
        legalise(Graph(exported.builder, {name: value for name, value in ends.items() if value is not None}))
    except UnsupportedError:
        return ""
    flags = " ".join(f"--output {shlex.quote(name)}" for name in cut)
    what = "To get the raw boxes and scores" if exported.detections else "To stop before that"
    return f"{what}, and do the rest yourself:  {flags}"


def cut_before(exported: Exported, node: str | None = None) -> list[str]:
    """Return outputs that leave out a node of the original model; by default, the last round of suppression."""
    order = sorted_nodes(list(exported.outputs.values()))
    if node is None:
        suppressions = [n for n in order if n.op in (*kinds.PRIVATE, "NonMaxSuppression")]
        earlier = set(sorted_nodes([x for n in suppressions for x in n.inputs]))
        affected = {n for n in suppressions if n not in earlier}
    else:
        affected = {n for n in order if _origin(n.y) == node}
    for n in order:
        if any(x.node in affected for x in _operands(n)):
            affected.add(n)
    lost = [value for value in exported.outputs.values() if value.node in affected]
    ends = _climb(exported, order, affected, lost, len(order))
    ends = _climb(exported, order, affected, ends, MOST_CUT_TENSORS)
    kept = [name for name, value in exported.outputs.items() if value.node not in affected and value not in ends]
    names = [name for value in ends if (name := _name(exported, value))]
    return [*names, *kept] if names else []


def _climb(
    exported: Exported, order: Sequence[Node], affected: set[Node], start: Iterable[Value], most: int
) -> list[Value]:
    """Walk up to tensors that a user can name. Floats of a fixed size are best, but not worth losing a layer."""
    ends = set(start)
    for node in reversed(order):
        for value in ends.intersection(node.outputs):
            is_plain = value.is_float and not value.sized_by_data and len(ends) <= most
            if node in affected or _name(exported, value) is None or not (is_plain or _ends_a_layer(node)):
                ends.remove(value)
                ends.update(x for x in _operands(node) if x.from_data and x.node is not None)
    return [value for node in order for value in node.outputs if value in ends]


def _ends_a_layer(node: Node, depth: int = 3) -> bool:
    """Tell whether the node is a layer with weights, or the transpose or bias after one."""
    if node.op in WEIGHTED:
        return True
    inner = [x.node for x in node.inputs if x.node is not None]
    return depth > 0 and node.op in ("Add", "Transpose") and len(inner) == 1 and _ends_a_layer(inner[0], depth - 1)


def _operands(node: Node) -> list[Value]:
    return [*node.inputs, *(node.attrs["body"].outputs if node.op == "Loop" else ())]


def _origin(value: Value) -> str:
    return value.name.partition("#")[0]


def _name(exported: Exported, value: Value) -> str | None:
    """Return the original's name for a tensor. Those inside a loop, or inside the conversion of an op, have none."""
    port = 0 if value.node is None else value.node.outputs.index(value)
    names = (_origin(value), f"{_origin(value)}:{port or 1}")
    return next((name for name in names if exported.find(name) is value), None)
