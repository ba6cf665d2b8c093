"""The order in which to trace a graph. A TensorFlow 1 loop (Enter, Merge, Switch, Exit) counts as one step."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode, depth_first
from rewrites.ir.errors import UnsupportedError


@dataclass
class LoopVariable:
    merge: str
    start: Ref
    following: Ref
    switch: str | None


@dataclass(eq=False)
class Frame:
    name: str
    condition: Ref
    variables: list[LoopVariable] = field(default_factory=list)
    captured: dict[str, Ref] = field(default_factory=dict)
    """Each Enter that holds a value for the whole loop, and the tensor outside."""
    exits: dict[str, str] = field(default_factory=dict)
    """Each Exit, and the Merge of its variable."""

    @property
    def inputs(self) -> list[Ref]:
        return [*(variable.start for variable in self.variables), *self.captured.values()]


class Planner:
    def __init__(self, graph: TfGraph) -> None:
        self.graph = graph
        self._frames: dict[str, Frame] = {}
        self.order = functools.cache(self._order)

    def needs(self, node: TfNode) -> list[str]:
        """List what must be traced before a node. Control edges count only where they alone put it in a branch."""
        if node.op == "Exit":
            return [ref.node for ref in self.frame_of(node).inputs]
        return [ref.node for ref in node.inputs] or [name for name in node.controls if name in self.graph.nodes]

    def _order(self, targets: tuple[str, ...], given: tuple[str, ...]) -> list[TfNode]:
        nodes, done = self.graph.nodes, set(given)
        names = depth_first(targets[::-1], lambda n: () if n in given else self.needs(nodes[n])[::-1], after=True)
        order = [nodes[name] for name in names if name not in given]
        for node in order:
            for name in set(self.needs(node)) - done:
                raise UnsupportedError(f"node {name!r} depends on itself; a graph cannot be cut inside a loop")
            done.add(node.name)
        return order

    def frame_of(self, exit_node: TfNode) -> Frame:
        switch = self.graph.source_of(exit_node.inputs[0])
        if switch.op != "Switch" or (condition := self.graph.source_of(switch.inputs[1])).op != "LoopCond":
            raise UnsupportedError(f"the loop that ends at {exit_node.name!r} is not whole")
        if condition.name not in self._frames:
            self._frames[condition.name] = self._read_frame(condition)
        return self._frames[condition.name]

    def _read_frame(self, condition: TfNode) -> Frame:
        nodes, consumers = self.graph.nodes, self.graph.consumers
        frame = Frame(condition.name.rpartition("/")[0] or condition.name, condition.inputs[0])
        switches = {switch.inputs[0].node: switch.name for switch in consumers[condition.name] if switch.op == "Switch"}
        for merge, switch in switches.items():
            frame.exits.update((reader.name, merge) for reader in consumers.get(switch, ()) if reader.op == "Exit")

        def visit(name: str) -> list[str]:
            node = nodes[name]
            sides = {nodes[ref.node].op: nodes[ref.node] for ref in node.inputs} if node.op == "Merge" else {}
            if "NextIteration" in sides and "Enter" in sides:
                following = sides["NextIteration"].inputs[0]
                frame.variables.append(LoopVariable(name, sides["Enter"].inputs[0], following, switches.get(name)))
                return [following.node]
            return [] if node.op == "Enter" else self.needs(node)

        body = depth_first([condition.name, *switches], visit)
        frame.captured = {name: nodes[name].inputs[0] for name in body if nodes[name].op == "Enter"}
        return frame
