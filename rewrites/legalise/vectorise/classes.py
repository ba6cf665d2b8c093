"""Detectors that repeat their filtering, clipping and suppression once per class.

The copies are found by structure alone: suppressions of one shape that do not depend on one another, and whatever is
alike before and after them. Nothing is assumed about what those ops mean, so every export is computed as it is written.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rewrites.driver import whole_graph
from rewrites.ir.graph import Graph, replace
from rewrites.ir.values import Node, Value
from rewrites.legalise.vectorise.rules import Lanes, across_lanes, spread

DEEPEST = 250


@whole_graph
def merge_suppressions(graph: Graph) -> Graph | None:
    """Replace 90 x (Slice -> ... -> Suppress -> Gather) -> Concat with the same chain once, on [90, ...]."""
    rounds: dict[Value, int] = defaultdict(int)
    groups = defaultdict(list)
    nodes = list(graph.walk())
    for node in nodes:
        inner = node.attrs["body"].outputs if node.op == "Loop" else ()
        before = max((rounds[x] for x in (*node.inputs, *inner)), default=0)
        rounds.update(dict.fromkeys(node.outputs, before + (node.op == "Suppress")))
        if node.op == "Suppress":
            groups[before, node.y.scope, _signature(node)].append(node)
    merged = [group for group in groups.values() if len(group) > 1]
    if not merged:
        return None
    graph.builder.in_order = False
    stacker = _Stacker()
    for group in merged:
        graph.builder.label = group[0].y.label
        for port in (0, 1):
            lanes = spread(stacker.stack([node.outputs[port] for node in group]), len(group))
            for index, node in enumerate(group):
                replace(node.outputs[port], lanes.gather(index))
    for node in nodes:
        parts = list(node.inputs)
        if node.op != "Concat" or len(parts) not in map(len, merged) or len(set(parts)) < len(parts):
            continue
        if all(rounds[x] or x.made_by("Gather") for x in parts) and len({x.shape for x in parts}) == 1:
            graph.builder.label = node.y.label
            lanes, axis = spread(stacker.stack(parts), len(parts)), node.axis
            sizes = lanes.sizes[1:]
            sizes[axis] *= len(parts)
            replace(node.y, lanes.move_axis(0, axis).reshape(sizes))
    graph.tidy()
    return graph


def _signature(node: Node) -> object:
    return node.op, repr(sorted(node.attrs.items())), tuple((x.dtype, x.shape) for x in (*node.inputs, *node.outputs))


class _Stacker:
    def __init__(self) -> None:
        self._done: dict[tuple[Node, ...], list[Value] | None] = {}

    def stack(self, values: Sequence[Value], depth: int = 0) -> Lanes | Value:
        """Return these tensors of one shape as lanes: computed together where they are made alike, else stacked."""
        first = values[0]
        if all(value is first for value in values):
            return first
        if all(value.const is not None for value in values):
            are_equal = all(value.array().tobytes() == first.array().tobytes() for value in values)
            return first if are_equal else Lanes(first.builder.constant(np.stack([x.array() for x in values])))
        nodes = tuple(value.node for value in values if value.node is not None)
        if len(nodes) == len(values) and depth < DEEPEST and nodes[0].op != "Loop":
            node, ports = nodes[0], [made.outputs.index(value) for made, value in zip(nodes, values, strict=True)]
            is_one_split = node.op == "Split" and len(set(nodes)) == 1
            if is_one_split and first.static and len({y.shape for y in node.outputs}) == 1:
                length = first.fixed(node.axis)
                return _windows(node.x, node.axis, np.arange(length) + np.array(ports)[:, None] * length)
            if len(set(ports)) == 1:
                if nodes not in self._done:
                    self._done[nodes] = self._together(nodes, depth) if len(set(map(_signature, nodes))) == 1 else None
                if (results := self._done[nodes]) is not None:
                    return Lanes(results[ports[0]])
        return Lanes(first.builder.stack(values))

    def _together(self, nodes: tuple[Node, ...], depth: int) -> list[Value] | None:
        node = nodes[0]
        args = [
            None if x is None else self.stack([n.inputs[i] for n in nodes], depth + 1) for i, x in enumerate(node.args)
        ]
        if not any(isinstance(x, Lanes) for x in args):
            return [spread(y, len(nodes)) for y in node.outputs]
        match args if node.op == "Slice" and node.y.static else None:
            case [Value() as x, Lanes(starts), _, Value() as axes, Value() as steps] if starts.const is not None:
                if starts.shape[1] == 1 and starts.never_negative and steps.never_negative:
                    axis = axes.ints()[0] % node.y.rank
                    return [_windows(x, axis, starts.const + np.arange(node.y.fixed(axis)) * steps.ints()[0]).value]
        return across_lanes(node, args, len(nodes))


def _windows(x: Value, axis: int, places: np.ndarray) -> Lanes:
    if x.static and np.array_equal(places.ravel(), np.arange(x.fixed(axis))):
        return Lanes(x.reshape([*x.sizes[:axis], *places.shape, *x.sizes[axis + 1 :]]).move_axis(axis, 0))
    return Lanes(x.gather(places, axis).move_axis(axis, 0))
