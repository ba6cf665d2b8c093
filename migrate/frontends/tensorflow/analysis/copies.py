"""Tell a training graph's network from its copies: towers on other data, target networks, and code that ran twice."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from migrate.frontends.tensorflow.analysis.order import run_order
from migrate.frontends.tensorflow.graph import Ref, TfGraph, depth_first
from migrate.frontends.tensorflow.variables import VARIABLES, target_of


def weights(graph: TfGraph, refs: Iterable[Ref]) -> frozenset[str]:
    return frozenset(name for name, node in graph.upstream(refs).items() if node.op in VARIABLES)


def untrained(graph: TfGraph, refs: Sequence[Ref]) -> set[Ref]:
    """Return the tensors whose weights no optimiser changes, unless that holds for all."""
    trained = {target_of(graph, node).name for node in graph.nodes.values() if "Apply" in node.op and node.inputs}
    found = {ref for ref in refs if not weights(graph, [ref]) & trained}
    return found if found != set(refs) else set()


def without_twins(graph: TfGraph, refs: Sequence[Ref], feeds: Callable[[Ref], set[Ref]]) -> list[Ref]:
    """Of the tensors that the same weights compute in the same way, keep the one that is fittest for inference."""
    numbers: dict[Hashable, int] = {}
    same: dict[str, int] = {}
    for node in run_order(graph, refs):
        operands = tuple((same.get(ref.node, ref.node), ref.port) for ref in node.inputs)
        attrs = tuple(node.proto.attr[key].SerializeToString() for key in sorted(node.proto.attr) if key[0] != "_")
        is_own = node.op.startswith("Placeholder") or node.signature is None or node.signature.is_stateful
        is_own &= node.op != "ReadVariableOp"
        same[node.name] = numbers.setdefault(node.name if is_own else (node.op, operands, attrs), len(numbers))

    def are_twins(a: Ref, b: Ref) -> bool:
        is_alike = graph.nodes[a.node].op == graph.nodes[b.node].op and a.port == b.port
        is_tower = not feeds(a) & feeds(b) and weights(graph, [a]) == weights(graph, [b]) != frozenset()
        return is_alike and (is_tower or same[a.node] == same[b.node])

    kept: list[Ref] = []
    for ref in sorted(refs, key=lambda ref: _training_marks(graph, ref)):
        kept += [] if any(are_twins(ref, other) for other in kept) else [ref]
    return _one_tower(graph, [ref for ref in refs if ref in kept], feeds)


def _one_tower(graph: TfGraph, refs: Sequence[Ref], feeds: Callable[[Ref], set[Ref]]) -> list[Ref]:
    """Where one of two towers goes further than the other, leave out the one that training runs."""

    def is_trained(ref: Ref) -> bool:
        return any("Apply" in graph.nodes[name].op for name in graph.downstream(feed.node for feed in feeds(ref)))

    def is_beside(a: Ref, b: Ref) -> bool:
        return not feeds(a) & feeds(b) and weights(graph, [a]) == weights(graph, [b]) != frozenset()

    return [a for a in refs if not any(is_beside(a, b) and is_trained(a) and not is_trained(b) for b in refs)]


def _training_marks(graph: TfGraph, ref: Ref) -> int:
    nodes = graph.upstream([ref]).values()
    return sum(
        any(word in n.op for word in ("Random", "Queue", "Iterator")) or bool(n.attrs.get("is_training")) for n in nodes
    )


def networks(graph: TfGraph, refs: Sequence[Ref], feeds: Callable[[Ref], set[Ref]]) -> list[tuple[Ref, ...]]:
    """Group the tensors that shared inputs or weights connect."""
    sources = {ref: {*feeds(ref), *weights(graph, [ref])} for ref in refs}
    groups = (set(depth_first([ref], lambda a: [b for b in refs if sources[a] & sources[b]])) for ref in refs)
    return list(dict.fromkeys(tuple(ref for ref in refs if ref in group) for group in groups))


def generated(graph: TfGraph, refs: Sequence[Ref], computed: Collection[Ref]) -> list[Ref]:
    """Return what a generator hands to layers that also run without it, as a GAN's discriminator does."""
    found = []
    for real, fake in itertools.permutations(refs, 2):
        if (shared := weights(graph, [real])) and shared < weights(graph, [fake]):
            judging = graph.downstream(shared) & graph.upstream([fake]).keys()
            found += [x for name in judging for x in graph.nodes[name].inputs if x.node not in judging]
    return sorted({ref for ref in found if ref in computed})
