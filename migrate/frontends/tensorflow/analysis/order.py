"""The nodes that TensorFlow runs for some tensors, in an order in which it may run them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode, depth_first

NESTING = {"Switch": 1, "Merge": -1, "Enter": 2, "Exit": -2}


def run_order(graph: TfGraph, ends: Iterable[Ref], cuts: Collection[Ref] = ()) -> list[TfNode]:
    """Sort the nodes so that each follows those it waits for. A loop of TensorFlow 1 comes whole, before its exits."""

    def waits(node: TfNode) -> list[str]:
        names = (*(ref.node for ref in node.inputs if ref not in cuts), *node.controls)
        return [name for name in names if name in graph.nodes]

    starts = [ref.node for ref in ends if ref not in cuts and ref.node in graph.nodes]
    reached = {name: graph.nodes[name] for name in depth_first(starts, lambda name: waits(graph.nodes[name]))}

    enters, steps = defaultdict[str | None, list[str]](list), defaultdict[str, list[str]](list)
    for node in reached.values():
        if node.op.endswith("Enter"):
            enters[node.attrs.get("frame_name")].append(node.name)
        elif node.op.endswith("Merge"):
            steps[frame_of(graph, node)] += [name for name in waits(node) if _is_step(reached[name])]

    def before(name: str) -> list[str]:
        frame = frame_of(graph, reached[name]) if reached[name].op.endswith("Exit") else ""
        loop = [*steps[frame], *enters[frame]] if frame else []
        return [*(other for other in waits(reached[name]) if not _is_step(reached[other])), *loop]

    return [reached[name] for name in depth_first([*reached, *starts[::-1]], before, after=True)]


def nesting(order: Iterable[TfNode]) -> dict[str, int]:
    """Return a depth for each node of a `run_order`, which is 0 outside the loops and branches of TensorFlow 1."""
    depths: dict[str, int] = {}
    for node in order:
        op = node.op.removeprefix("Ref")
        before = [ref.node for ref in node.inputs[: 1 if op == "Switch" else None]] or node.controls
        depths[node.name] = max(max((depths.get(name, 0) for name in before), default=0) + NESTING.get(op, 0), 0)
    return depths


def _is_step(node: TfNode) -> bool:
    return node.op.endswith("NextIteration")


def frame_of(graph: TfGraph, node: TfNode) -> str:
    """Return the name of the loop of an Exit or a Merge, or "" if it belongs to none."""
    if node.op.endswith("Exit"):
        node = graph.source_of(Ref(node.name), "Exit", "RefExit", "Switch", "RefSwitch")
    entered = (graph.nodes[ref.node] for ref in node.inputs if ref.node in graph.nodes)
    return next((other.attrs.get("frame_name", "") for other in entered if other.op.endswith("Enter")), "")
