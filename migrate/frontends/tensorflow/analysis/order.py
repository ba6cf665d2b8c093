"""The nodes that TensorFlow runs for some tensors, in an order in which it may run them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode


def run_order(graph: TfGraph, ends: Iterable[Ref], cuts: Collection[Ref] = ()) -> list[TfNode]:
    """Each node comes after those that it waits for. A loop of TensorFlow 1 comes in one piece, before its exits."""

    def waits(node: TfNode) -> list[str]:
        names = (*(ref.node for ref in node.inputs if ref not in cuts), *node.controls)
        return [name for name in names if name in graph.nodes]

    starts = [ref.node for ref in ends if ref not in cuts and ref.node in graph.nodes]
    reached, pending = dict[str, TfNode](), list(starts)
    while pending:
        if (name := pending.pop()) not in reached:
            reached[name] = graph.nodes[name]
            pending += waits(reached[name])

    enters, steps = defaultdict[str | None, list[str]](list), defaultdict[str, list[str]](list)
    for node in reached.values():
        if node.op.endswith("Enter"):
            enters[node.attrs.get("frame_name")].append(node.name)
        elif node.op.endswith("Merge"):
            steps[frame_of(graph, node)] += [name for name in waits(node) if _is_step(reached[name])]

    order, seen = [], set()
    stack = [(name, False) for name in (*reached, *starts[::-1])]
    while stack:
        name, is_ready = stack.pop()
        if is_ready:
            order.append(reached[name])
        elif name not in seen:
            seen.add(name)
            before = [other for other in waits(reached[name]) if not _is_step(reached[other])]
            if reached[name].op.endswith("Exit") and (frame := frame_of(graph, reached[name])):
                before += [*steps[frame], *enters[frame]]
            stack += [(name, True), *((other, False) for other in before)]
    return order


def _is_step(node: TfNode) -> bool:
    return node.op.endswith("NextIteration")


def frame_of(graph: TfGraph, node: TfNode) -> str:
    """The name of the loop of an Exit or a Merge, or "" if it belongs to none."""
    if node.op.endswith("Exit"):
        node = graph.source_of(Ref(node.name), "Exit", "RefExit", "Switch", "RefSwitch")
    entered = (graph.nodes[ref.node] for ref in node.inputs if ref.node in graph.nodes)
    return next((other.attrs.get("frame_name", "") for other in entered if other.op.endswith("Enter")), "")
