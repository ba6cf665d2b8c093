"""Copy the part of a graph between the inputs and the outputs. The reference and the export both start from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from migrate.events import Log
from migrate.frontends.model import Input
from migrate.frontends.tensorflow.analysis.endpoints import is_feed
from migrate.frontends.tensorflow.analysis.shapes import RECORDED
from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode, depth_first
from migrate.frontends.tensorflow.library import v1
from migrate.frontends.tensorflow.nodes import make_node, with_nodes
from migrate.frontends.tensorflow.safety.allowed import has_side_effect
from migrate.frontends.tensorflow.variables import VARIABLES
from migrate.options import Options
from migrate.validation.arrays import Tensors

PLAIN_OPS = {
    **{f"Ref{op}": op for op in ("Switch", "Merge", "Enter", "Exit", "Identity", "NextIteration")},
    "AssignSub": "Sub",
    "AssignAdd": "Add",
    "Assign": "Identity",
}
"""Freezing turns variables into constants and leaves the ops that need a variable, which then cannot be loaded."""
TABLE_FILLERS = ("LookupTableImport", "LookupTableImportV2", "InitializeTable", "InitializeTableV2")


@dataclass
class CutGraph:
    """A graph that is cut to an engine's inputs and outputs. The keys of the mappings are the engine's names."""

    graph_def: v1.GraphDef
    inputs: list[Input]
    results: dict[str, Ref]
    placeholders: dict[str, str]
    pins: dict[str, np.ndarray]
    options: Options
    log: Log
    unfrozen: Callable[[Tensors], Tensors] | None
    """The model before it was frozen, if it takes the same inputs."""
    altered: tuple[str, ...] = field(default=(), kw_only=True)
    """See `Source.altered`."""

    def __post_init__(self) -> None:
        self.graph, self.outputs = TfGraph.of(self.graph_def), {name: str(ref) for name, ref in self.results.items()}


def stand_in(graph: TfGraph, ref: Ref) -> str:
    """Return the name of the node that takes the place of a cut tensor."""
    return ref.node if graph.nodes[ref.node].outputs == [ref] else f"{ref.node}/cut_{ref.port}"


def cut(
    whole: v1.GraphDef,
    graph: TfGraph,
    outputs: Sequence[Ref],
    inputs: Sequence[Ref],
    pins: Mapping[Ref, np.ndarray],
    keep_variables: bool = False,
) -> v1.GraphDef:
    cuts = {ref: stand_in(graph, ref) for ref in (*inputs, *pins)}
    result = with_nodes(whole, [make_node(cuts[ref], "Placeholder", dtype=graph.dtype(ref)) for ref in inputs])
    for ref, value in pins.items():
        pivots = [f"^{name}" for name in graph.nodes[ref.node].controls if _is_pivot(graph, name)]
        result.node.append(make_node(cuts[ref], "Const", *pivots, dtype=graph.dtype(ref), value=np.asarray(value)))

    useless, plain = _needing_more(graph, cuts, keep_variables), {} if keep_variables else PLAIN_OPS
    made = set(cuts.values())
    pending = [ref.node for ref in outputs if ref not in cuts]
    pending += [text[1:] for node in result.node for text in node.input]
    while pending:
        if (name := pending.pop()) in made:
            continue
        made.add(name)
        original = graph.nodes[name]
        data = original.inputs[1:] if original.op == "Assign" and plain else original.inputs
        controls = [control for control in original.controls if control in graph.nodes and control not in useless]
        node = result.node.add()
        node.CopyFrom(original.proto)
        node.op, node.device = plain.get(node.op, node.op), ""
        node.input[:] = [*(cuts.get(ref, ref.short) for ref in data), *(f"^{control}" for control in controls)]
        of_variables = ("use_locking", "validate_shape") if original.op in plain else ()
        if "_output_shapes" in node.attr:
            node.attr[RECORDED].CopyFrom(node.attr["_output_shapes"])
        for key in ("_class", "_output_shapes", *of_variables):
            node.attr.pop(key, None)
        pending += [ref.node for ref in data if ref not in cuts] + controls
        if original.op.startswith("HashTable"):
            pending += [reader.name for reader in graph.consumers[name] if reader.op in TABLE_FILLERS]
    return result


def _is_pivot(graph: TfGraph, name: str) -> bool:
    return name in graph.nodes and graph.source_of(Ref(name)).op in ("Switch", "Merge")


def _needing_more(graph: TfGraph, cuts: Mapping[Ref, str], keep_variables: bool) -> set[str]:
    """Find the nodes that need a variable or an input that is not given, or write files. None need wait for them."""

    def is_root(node: TfNode) -> bool:
        is_given = bool(node.outputs) and all(ref in cuts for ref in node.outputs)
        needs_variable = not keep_variables and (node.op in VARIABLES or node.op.startswith("Assign"))
        lacks = is_feed(node) or needs_variable or node.op.startswith("Print") or has_side_effect(node.proto)
        return lacks and not is_given and not (node.op in ("Print", *PLAIN_OPS) and graph.consumers.get(node.name))

    def readers(name: str) -> list[str]:
        uncut = (node for node in graph.consumers.get(name, ()) if node.name not in cuts.values())
        return [node.name for node in uncut if any(ref.node == name and ref not in cuts for ref in node.inputs)]

    return set(depth_first((node.name for node in graph.nodes.values() if is_root(node)), readers))
