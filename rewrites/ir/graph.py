"""A finished graph: its nodes in order, and the two edits that keep it consistent."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx_graphsurgeon as gs

from rewrites.ir.builder import Builder
from rewrites.ir.values import Node, Value


class Graph(gs.Graph):
    """Each output is an Identity of its own, so a rewrite may replace any other tensor."""

    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]

    def __init__(self, builder: Builder, outputs: Mapping[str, Value]) -> None:
        ends = [builder.named(value, name) for name, value in outputs.items()]
        super().__init__(inputs=builder.inputs, outputs=ends, opset=builder.opset)
        self.builder = builder
        self.tidy()

    @property
    def results(self) -> dict[str, Value]:
        return {value.name: value.inputs[0].x for value in self.outputs}

    def tidy(self) -> None:
        """Keep what the outputs reach, in an order in which it can run, with true lists of consumers."""
        order = sorted_nodes(self.outputs)
        homes = {self.builder.root: self}
        homes.update({node.attrs["body"].inputs[0].scope: node.attrs["body"] for node in order if node.op == "Loop"})
        for home in homes.values():
            home.nodes = []
        for node in order:
            for value in (*node.inputs, *node.outputs):
                list.clear(value.outputs)
        for node in order:
            node.dead = False
            homes[node.y.scope].nodes.append(node)
            for value in node.inputs:
                list.append(value.outputs, node)
        self.builder.forget()

    def walk(self, body: gs.Graph | None = None) -> Iterator[Node]:
        """Yield every node of the graph, or of one loop's body. A loop comes after the nodes inside it."""
        for node in (self if body is None else body).nodes:
            if node.op == "Loop":
                yield from self.walk(node.attrs["body"])
            yield node

    def uncounted_loops(self) -> list[Node]:
        """Return the loops that have no trip count."""
        return [node for node in self.walk() if node.op == "Loop" and node.arg(0) is None]

    def op_counts(self) -> dict[str, int]:
        return dict(Counter(node.op for node in self.walk() if node.op != "Identity").most_common())


def sorted_nodes(outputs: list[Value]) -> list[Node]:
    """Return the nodes that the tensors depend on, producers first. Graphs are too deep for recursion."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Value]]] = [(None, iter(outputs))]
    while stack:
        node, pending = stack[-1]
        for value in pending:
            producer = value.node
            if producer is not None and producer not in seen:
                seen.add(producer)
                inner = producer.attrs["body"].outputs if producer.op == "Loop" else ()
                stack.append((producer, iter([*producer.inputs, *inner])))
                break
        else:
            stack.pop()
            if node is not None:
                order.append(node)
    return order


def reachable(starts: Iterable[Value], following: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """List the tensors that are reached by `following` from these, depth first and each once."""
    found: dict[Value, None] = {}
    pending = list(starts)
    while pending:
        if (x := pending.pop()) not in found:
            found[x] = None
            pending += following(x)
    return list(found)


def replace(old: Value, new: Value) -> None:
    """Point the consumers of `old` at `new`, and let go of what only `old` needed."""
    for node in list(old.outputs):
        for index, value in enumerate(node.inputs):
            if value is old:
                list.__setitem__(node.inputs, index, new)
                list.append(new.outputs, node)
    list.clear(old.outputs)
    unused = [old]
    while unused:
        producer = unused.pop().node
        if producer is None or producer.dead or any(value.outputs for value in producer.outputs):
            continue
        producer.dead = True
        for value in producer.inputs:
            if value.const is None and producer in value.outputs:
                list.remove(value.outputs, producer)
                unused.append(value)
