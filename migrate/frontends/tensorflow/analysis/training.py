"""Find what training left in a graph: switches, dropout rates, and dropout that is still live. No name counts."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from migrate.frontends.tensorflow.analysis.dropout import SCALING, find_dropout, is_fresh, is_zero
from migrate.frontends.tensorflow.analysis.scalars import PASSING, Scalars, is_scalar_input
from migrate.frontends.tensorflow.graph import IFS, MERGES, SELECTS, SWITCHES, Ref, TfGraph, TfNode, callees
from migrate.frontends.tensorflow.library import v1
from migrate.frontends.tensorflow.nodes import make_node
from migrate.frontends.tensorflow.variables import VARIABLES

LAYERS = re.compile(r"Conv\dD\w*|DepthwiseConv2dNative|(Batch)?MatMul(V\d)?|Einsum|(Resource)?Gather(V2)?")
NORMS = re.compile(r"FusedBatchNorm(V\d)?|BatchNormWithGlobalNormalization|Rsqrt|Sqrt")


@dataclass
class _Run:
    """What the graph does at one value of a placeholder. Nodes go by their path through the function calls."""

    nodes: set[str] = field(default_factory=set)
    dropouts: set[str] = field(default_factory=set)
    batch_statistics: set[str] = field(default_factory=set)
    norms: int = 0
    weights: set[str] = field(default_factory=set)
    shares: set[str] = field(default_factory=set)
    """The nodes through which a dropout's share acts."""
    readers: set[str] = field(default_factory=set)
    """The nodes that take the placeholder's value into arithmetic on tensors."""

    def is_inference_of(self, other: _Run) -> bool:
        """Tell whether this run has the other's layers with less dropout, or stored statistics for the batch's."""
        fewer_dropouts = self.dropouts < other.dropouts
        stored = self.batch_statistics < other.batch_statistics and self.norms >= other.norms
        none_more = self.dropouts <= other.dropouts and self.batch_statistics <= other.batch_statistics
        return none_more and (stored or (fewer_dropouts and self.weights == other.weights))


def inference_values(
    graph: TfGraph, needed: dict[str, TfNode], given: Collection[str]
) -> Iterator[tuple[TfNode, Any, str]]:
    """Yield the placeholders that only training varies, each with its value for inference and what it is.

    `given` names the nodes that the user feeds or pins.
    """
    ends = [Ref(name) for name in needed if not any(n.name in needed for n in graph.consumers.get(name, ()))]
    # Only a control edge ties a constant in a branch to its condition.
    pivots = [Ref(name) for node in needed.values() if not node.inputs for name in node.controls if name in graph.nodes]
    tests = (node.inputs[1] for node in map(graph.source_of, pivots) if node.op in SWITCHES)
    origins = (graph.source_of(test, "Squeeze", "Cast", "LogicalNot") for test in tests)
    hidden = {node.name: node for node in origins if node.name not in given}
    for node in filter(is_scalar_input, (needed | hidden).values()):
        dtype = node.attrs["dtype"]
        if not (dtype.is_bool or dtype.is_integer or dtype.is_floating):
            continue
        runs = [_Run() for _ in range(3 if dtype.is_integer else 2)]
        for value, run in enumerate(runs):
            _follow(run, Scalars(graph, {node.name: float(value)}), ends, {node.name}, needed)
        off, on = runs[:2]
        if not (on.is_inference_of(off) or off.is_inference_of(on)) or runs[-1].nodes not in (off.nodes, on.nodes):
            continue
        value = on.is_inference_of(off)
        if dtype.is_bool:
            yield node, value, "a training switch"
        elif (off.readers | on.readers) <= (off.shares | on.shares):  # Else the number is data too.
            is_share = dtype.is_floating and off.readers | on.readers
            what = f"the share that dropout {'keeps' if value else 'drops'}" if is_share else "a training switch"
            yield node, (float if dtype.is_floating else int)(value), what


def _follow(
    run: _Run,
    scalars: Scalars,
    ends: Sequence[Ref],
    varied: set[str],
    needed: Mapping[str, TfNode],
    path: tuple[str, ...] = (),
    origins: Mapping[str, str] | None = None,
) -> None:
    """Record what these tensors need. `origins` says which stored tensor each of a function's arguments is."""
    graph, prefix = scalars.graph, "".join(f"{step} " for step in path)
    reach = graph.downstream(varied)

    def origin(ref: Ref) -> str:
        node = graph.source_of(ref, *PASSING, "ReadVariableOp", "Cast")
        return prefix + node.name if node.op in ("Const", *VARIABLES) else (origins or {}).get(node.name, "")

    def is_varied(ref: Ref) -> bool:
        return ref.node in reach and scalars(ref) is not None

    pending = [ref.node for ref in ends]
    while pending:
        if (name := pending.pop()) not in needed or (key := prefix + name) in run.nodes:
            continue
        run.nodes.add(key)
        node = needed[name]
        pending += [ref.node for ref in (node.inputs[:1] if node.op in IFS else scalars.taken(node))]
        run.norms += bool(NORMS.fullmatch(node.op))
        if LAYERS.fullmatch(node.op):
            run.weights.update(filter(None, map(origin, node.inputs)))
        if _takes_batch_statistics(graph, node):
            run.batch_statistics.add(key)
        if (dropout := find_dropout(graph, node)) is not None:
            is_fed = dropout.share.node in reach
            if not is_fed or is_fresh(graph, dropout):
                run.shares.update(prefix + member for member in dropout.members)
                run.dropouts.update([key] if dropout.kept(scalars) != 1 else [])
        functions, inputs = _calls(scalars, node)
        is_choice = node.op in (*SWITCHES, *MERGES, *IFS, "Shape")
        data = node.inputs[node.op in SELECTS :]
        if not functions and not is_choice and any(map(is_varied, data)) and scalars(Ref(name)) is None:
            run.readers.add(key)
        for function in (function for function in functions if function not in path[1::2]):
            inner, results = scalars.inside(function, inputs)
            arguments = dict(zip(inner.graph.nodes, inputs, strict=False))
            if node.op.endswith("While"):  # Only what the body hands on unchanged keeps its value.
                same = set(itertools.compress(arguments, graph.unchanged(function)))
                inner = Scalars(inner.graph, {a: x for a, x in inner.given.items() if a in same})
            passed = {argument for argument, ref in arguments.items() if is_varied(ref)}
            stored = {argument: origin(ref) for argument, ref in arguments.items()}
            _follow(run, inner, results, passed, inner.graph.nodes, (*path, name, function), stored)
            used = (ref for argument, ref in arguments.items() if f"{prefix}{name} {function} {argument}" in run.nodes)
            pending += [ref.node for ref in used]


def _calls(scalars: Scalars, node: TfNode) -> tuple[list[str], list[Ref]]:
    """Return the functions that a node may run, and the tensors that it hands them."""
    names, inputs = callees(node.proto), node.inputs
    if node.op in IFS and (test := scalars(inputs[0])) is not None:
        names = [node.attrs["then_branch" if test else "else_branch"]]
    elif node.op.endswith("While"):
        names = [node.attrs["body"]]
    return [name for name in names if name in scalars.graph.functions], inputs[node.op.endswith(("If", "Case")) :]


def _takes_batch_statistics(graph: TfGraph, node: TfNode) -> bool:
    """Recognise a batch norm in training mode, a variance across the batch, or a mean that updates an average."""
    if node.op.startswith("FusedBatchNorm"):
        return bool(node.attrs.get("is_training"))
    if node.op not in ("Mean", "Sum"):
        return False
    if (axes := graph.source_of(node.inputs[1], *PASSING).constant()) is None or 0 not in axes:
        return False

    def reaches(ends: tuple[str, ...], *through: str) -> bool:
        names = graph.downstream([node.name], lambda other: other.op in (*ends, *through, *PASSING))
        return any(graph.nodes[name].op in ends for name in names)

    is_variance = graph.source_of(node.inputs[0]).op in ("SquaredDifference", "Square")
    return is_variance or (reaches(MERGES) and reaches(("AssignSub", "AssignSubVariableOp"), "Sub", "Mul"))


def live_dropout(graph: TfGraph, needed: dict[str, TfNode]) -> dict[str, list[v1.NodeDef]]:
    """Return nodes that give each dropout mask its mean value, which is what dropout does at inference."""
    replacements: dict[str, list[v1.NodeDef]] = {}
    for mask in needed.values():
        if (found := find_dropout(graph, mask)) is None or found.noise.name not in needed or not is_fresh(graph, found):
            continue
        share, dtype = str(found.share), graph.dtype(found.share)
        mean = [make_node(f"{mask.name}/mean", "Identity", share, T=dtype)]
        if not found.is_kept:
            one = make_node(f"{mask.name}/one", "OnesLike", share, T=dtype)
            mean = [one, make_node(mean[0].name, "Sub", one.name, share, T=dtype)]
        for reader in (r for r in found.readers if r.name in needed and r.output_types == [dtype]):
            users = [user for user in graph.consumers.get(reader.name, ()) if user.name in needed]
            if reader.op in ("Floor", "Cast") and users and all(user.op in SCALING for user in users):
                replacements[reader.name] = [*mean, make_node(reader.name, "Identity", mean[-1].name, T=dtype)]
            elif reader.op in SELECTS and is_zero(graph, reader.inputs[2]):
                product = make_node(reader.name, "Mul", reader.inputs[1], mean[-1].name, T=dtype)
                replacements[reader.name] = [*mean, product]
    return replacements
