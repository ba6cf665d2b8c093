"""Find the variables that a model carries from call to call, and make each an input NAME and an output NAME_next."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from migrate.errors import ConversionError
from migrate.frontends.model import NEXT
from migrate.frontends.tensorflow.analysis.endpoints import is_feed
from migrate.frontends.tensorflow.analysis.order import run_order
from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode
from migrate.frontends.tensorflow.library import v1
from migrate.frontends.tensorflow.source import Source
from migrate.frontends.tensorflow.state import assignments
from migrate.frontends.tensorflow.variables import VARIABLES, assigning_nodes, target_of, thawed, updates_in


@dataclass(frozen=True)
class Lifted:
    graph: v1.GraphDef
    """No output needs a variable in it."""
    moved: Mapping[Ref, Ref]
    following: Mapping[str, Ref]
    """For the node of each variable that is state, its value after a call."""
    real: v1.GraphDef
    """The graph with its variables and assignments."""
    values: Mapping[str, np.ndarray]


def state_names(source: Source, graph: TfGraph) -> dict[str, str]:
    """Choose each variable's name as state, by its node. Neither NAME nor NAME_next names anything else."""
    targets = {target_of(graph, node).name for node in updates_in(graph)}
    taken, names = {*graph.nodes, *source.inputs, *source.outputs, *source.aliases}, {}
    for node in graph.nodes.values():
        if node.op in VARIABLES or (node.op == "Const" and node.name in targets):
            stem = name = source.variable_names.get(node.name, node.name)
            count = 0
            while (name in taken and name != node.name) or name + NEXT in taken:
                name = f"{stem}_{(count := count + 1)}"
            names[node.name] = name
            taken |= {name, name + NEXT}
    return names


def is_assigning(graph: TfGraph, ends: Iterable[Ref], cuts: Collection[Ref]) -> bool:
    if not any(assigning_nodes(graph, graph.nodes.values())):
        return False
    uncut = [ref for ref in cuts if graph.nodes[ref.node].op not in VARIABLES]
    return any(assigning_nodes(graph, run_order(graph, ends, uncut)))


def separate_updates(graph: TfGraph, ends: Sequence[Ref], cuts: Sequence[Ref]) -> dict[str, list[TfNode]]:
    """List the assignments to each variable that these tensors only read, if their inputs suffice to run them.

    TensorFlow 1 programs may fetch those beside the outputs, and the graph does not say whether they do.
    """
    run = {node.name: node for node in run_order(graph, ends, cuts)}
    updates = updates_in(graph)
    read = run.keys() - {target_of(graph, node).name for node in updates if node.name in run}
    varying = graph.downstream([*(ref.node for ref in cuts), *(name for name in run if is_feed(run[name]))])
    lacking = graph.downstream(
        (name for name, node in graph.nodes.items() if is_feed(node) and name not in run and Ref(name) not in cuts),
        lambda node: Ref(node.name) not in cuts and node.name not in run,
    )
    found: dict[str, list[TfNode]] = {}
    for node in (node for node in updates if "Apply" not in node.op and node.name not in lacking):
        root = target_of(graph, node).name
        if root in read and (node.name in varying or node.op.startswith("AssignAdd")):
            found.setdefault(root, []).append(node)
    return found


def lift(
    source: Source,
    whole: v1.GraphDef,
    graph: TfGraph,
    ends: Sequence[Ref],
    effects: Sequence[Ref],
    given: Mapping[Ref, np.ndarray | None],
) -> Lifted | None:
    """Turn variables into values. `effects` run in each call too. `given` has pinned values, and None for inputs.

    Gives None for a graph that lacks its variables' values, and for a frozen one whose assignments never run.
    """
    if source.load is None:
        whole, values = thawed(whole, graph)
        graph = TfGraph.of(whole)
    order = run_order(graph, [*ends, *effects], [r for r in given if graph.nodes[r.node].op not in VARIABLES])
    roots = [node.name for node in order if node.op in VARIABLES]
    if source.load is not None:
        values = source.load(roots)
    if not set(roots) <= set(values):
        return None
    rewritten = assignments.rewrite(whole, graph, values, [*ends, *effects], given)
    if source.load is None and not rewritten.following:
        return None

    plain, pinned = TfGraph.of(rewritten.graph), [ref for ref, value in given.items() if value is not None]
    cuts = [ref for ref in given if ref in pinned or ref.node not in rewritten.following]
    wanted, following = [rewritten.moved.get(ref, ref) for ref in ends], dict[str, Ref]()
    while True:  # What no output depends on, such as a count of training steps, is no state.
        needed = plain.upstream([*wanted, *following.values()], cuts)
        for node in (plain.consumers[name][0] for name in needed if needed[name].op in VARIABLES):
            problem = f"node {node.name!r} ({node.op}) takes a variable, and cannot be converted."
            raise ConversionError(problem, "Feed its result with --input, or stop before it with --output.")
        found = {root: ref for root, ref in rewritten.following.items() if root in needed}
        if len(found) == len(following):
            return Lifted(rewritten.graph, rewritten.moved, found, whole, values)
        following = found
