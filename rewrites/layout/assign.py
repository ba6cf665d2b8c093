"""Give each op that can follow a layout one candidate, then decide between that and its own by a minimum cut."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from typing import TypeAlias

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.graph import Graph
from rewrites.ir.values import Node, Value
from rewrites.layout.table import Follows, Order, extended, follows, induced

OPEN_SIZE = 32
"""What an open dimension counts as when bytes are weighed."""

Use: TypeAlias = tuple[Node | None, Order, Order]
"""A producer or consumer, and the layout that it has a tensor in when it keeps its own order and when it does not."""


def choose_orders(graph: Graph) -> dict[Node, Order]:
    """Return the ops that should work in another order of axes, each with that order."""
    nodes = list(graph.walk())
    table = {node: rule for node in nodes if (rule := follows(node)) is not None}
    candidates = _candidates(nodes, table)
    if not candidates:
        return {}
    uses = _uses(nodes, table, candidates)
    changed = _minimum_cut(uses, list(candidates))
    if _cost(uses, changed) > _cost(uses, set()):
        return {}
    return {node: order for node, order in candidates.items() if node in changed}


def _inverse(order: Order) -> Order:
    return tuple(int(axis) for axis in np.argsort(order))


def _candidates(nodes: list[Node], table: dict[Node, Follows]) -> dict[Node, Order]:
    """Spread outwards from each transpose the layout that would make it vanish. The nearest one wins."""
    transposes = [node for node in nodes if node.op == "Transpose"]
    found: dict[Node, Order] = {}

    def spread(seeds: Iterator[tuple[Value, Order]]) -> None:
        queue = deque(seeds)
        while queue:
            value, order = queue.popleft()
            for node in (*value.inputs, *value.outputs) if value.const is None else ():
                if node in table and node not in found and order != tuple(range(len(order))):
                    tensors = table[node].tensors(node)
                    if (axes := next((axes for tensor, axes in tensors if tensor is value), None)) is not None:
                        found[node] = extended(order, axes, table[node].rank)
                        queue.extend((tensor, induced(found[node], own)) for tensor, own in tensors)

    def around(anchored: bool) -> Iterator[tuple[Value, Order]]:
        for node in transposes:
            perm = tuple(node.attrs["perm"])
            # Only one side of a transpose may move to cancel it: a cut cannot express "either, but not both".
            if node.x.node not in (table if anchored else found):
                yield node.y, _inverse(perm)
            if any(reader not in (table if anchored else found) for reader in node.y.outputs):
                yield node.x, perm

    spread(around(anchored=True))
    spread(around(anchored=False))
    return found


def _root(value: Value, order: Order) -> tuple[Value, Order]:
    """Return the tensor behind any transposes, and the layout in its terms, less the axes of size 1."""
    while (node := value.made_by("Transpose")) is not None:
        value, order = node.x, tuple(node.attrs["perm"][axis] for axis in order)
    return value, tuple(axis for axis in order if value.shape[axis] != 1)


def _uses(nodes: list[Node], table: dict[Node, Follows], candidates: dict[Node, Order]) -> dict[Value, list[Use]]:
    """List, for each tensor, its producer's use and then its consumers'."""

    def use(node: Node | None, value: Value, axes: Order | None) -> tuple[Value, Use]:
        root, kept = _root(value, tuple(range(value.rank)))
        if node not in candidates or axes is None:
            return root, (None, kept, kept)
        return root, (node, kept, _root(value, induced(candidates[node], axes))[1])

    uses: dict[Value, list[Use]] = {}
    for node in nodes:
        for index, value in enumerate(node.inputs if node.op not in ("Transpose", "Shape") else ()):
            if value.const is None and value.rank > 1:
                root, consumer = use(node, value, table[node].inputs.get(index) if node in table else None)
                if root not in uses:
                    uses[root] = [use(root.node, root, table[root.node].output if root.node in table else None)[1]]
                uses[root].append(consumer)
    return uses


def _weight(value: Value) -> float:
    return math.prod(float(s) if isinstance(s, int) else OPEN_SIZE for s in value.shape) * value.dtype.itemsize


def _cost(uses: dict[Value, list[Use]], changed: set[Node]) -> float:
    """Count the bytes that are transposed: each tensor once for each layout that is asked for and not produced."""
    return sum(
        _weight(value) * (len({use[1 + (use[0] in changed)] for use in listed}) - 1) for value, listed in uses.items()
    )


def _minimum_cut(uses: dict[Value, list[Use]], nodes: list[Node]) -> set[Node]:
    """Return the ops that should take their candidate. Ties do, which keeps activations by their convolutions."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    source, sink, unbreakable = "source", "sink", 2**30
    unit = max(sum(map(_weight, uses)) / 2**26, 1.0)
    edges: dict[tuple[Hashable, Hashable], int] = defaultdict(int)

    def link(a: Hashable, b: Hashable, capacity: int, side: int) -> None:
        """Add an edge that costs `capacity` if a is on `side` and b is not."""
        key = (a, b) if side else (b, a)
        edges[key] = min(edges[key] + capacity, unbreakable)

    for value, (producer, *consumers) in uses.items():
        for layout in {layout for use in consumers for layout in use[1:]}:
            always_asked = any(use[1] == use[2] == layout for use in consumers)
            for side in (0, 1) if producer[1:] != (layout, layout) else ():
                supplies = producer[1 + side] == layout
                this_side, other_side = (source, sink) if side else (sink, source)
                wanting = [use[0] for use in consumers if use[1 + side] == layout]
                askers = [this_side] * supplies if always_asked else wanting
                transpose = (value, layout, side)
                for asker in askers:
                    link(asker, transpose, unbreakable, side)
                if askers:
                    link(transpose, producer[0] if supplies else other_side, int(_weight(value) / unit) + 1, side)
    vertices = dict.fromkeys([source, sink, *nodes, *itertools.chain(*edges)])
    index = {vertex: i for i, vertex in enumerate(vertices)}
    ends = np.array([[index[a], index[b]] for a, b in edges], np.int32).reshape(-1, 2)
    capacities = csr_array((np.array(list(edges.values()), np.int32), tuple(ends.T)), shape=(len(index), len(index)))
    residual = (capacities - maximum_flow(capacities, 0, 1).flow) > 0
    reach_sink = set(breadth_first_order(residual.T, 1, return_predecessors=False).tolist())
    return {node for node in nodes if index[node] not in reach_sink}


def channel_axes(graph: Graph) -> dict[Value, tuple[int, int]]:
    """Find, for each tensor linked to a convolution or the like, its axis of channels and the rank it has there."""
    found: dict[Value, tuple[int, int]] = {}
    anchors = [node for node in graph.walk() if node.op in (*kinds.IMAGE_OPS, "LRN")]
    queue = deque((value, 1, value.rank) for node in anchors for value in (node.x, node.y))
    while queue:
        value, axis, rank = queue.popleft()
        if value in found or value.const is not None:
            continue
        found[value] = axis, rank
        for node in (*value.inputs, *value.outputs):
            tensors = rule.tensors(node) if (rule := follows(node)) else []
            if node.op in ("Transpose", "Identity"):
                every = tuple(range(value.rank))
                tensors = [(node.x, every), (node.y, tuple(node.attrs.get("perm", every)))]
            for own in (axes[axis] for tensor, axes in tensors if tensor is value):
                queue.extend((tensor, axes.index(own), rank) for tensor, axes in tensors if own in axes)
    return found
