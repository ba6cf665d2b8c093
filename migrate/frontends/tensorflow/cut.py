"""Copy the part of a graph between the inputs and the outputs. The reference and the export both start from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from migrate.frontends.tensorflow.analysis.endpoints import is_feed
from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.safety.allowed import has_side_effect
from migrate.frontends.tensorflow.variables import VARIABLES

PLAIN_OPS = {
    "RefSwitch": "Switch",
    "RefMerge": "Merge",
    "RefEnter": "Enter",
    "RefExit": "Exit",
    "RefIdentity": "Identity",
    "RefNextIteration": "NextIteration",
    "AssignSub": "Sub",
    "AssignAdd": "Add",
    "Assign": "Identity",
}
"""Freezing turns variables into constants and leaves the ops that need a variable, which then cannot be loaded."""
TABLE_FILLERS = ("LookupTableImport", "LookupTableImportV2", "InitializeTable", "InitializeTableV2")


def stand_in(graph: TfGraph, ref: Ref) -> str:
    """The name of the node that takes the place of a cut tensor."""
    return ref.node if len(graph.nodes[ref.node].output_types) == 1 else f"{ref.node}/cut_{ref.port}"


def constant_node(name: str, value: np.ndarray, dtype: tf.DType) -> v1.NodeDef:
    attr = {
        "dtype": v1.AttrValue(type=dtype.as_datatype_enum),
        "value": v1.AttrValue(tensor=tf.make_tensor_proto(value, dtype)),
    }
    return v1.NodeDef(name=name, op="Const", attr=attr)


def cut(
    whole: v1.GraphDef,
    graph: TfGraph,
    outputs: Sequence[Ref],
    inputs: Sequence[Ref],
    pins: Mapping[Ref, np.ndarray],
    keep_variables: bool = False,
) -> v1.GraphDef:
    result = v1.GraphDef(library=whole.library, versions=whole.versions)
    cuts = {ref: stand_in(graph, ref) for ref in (*inputs, *pins)}
    for ref in inputs:
        node = result.node.add(name=cuts[ref], op="Placeholder")
        node.attr["dtype"].type = graph.dtype(ref).as_datatype_enum
    for ref, value in pins.items():
        result.node.append(constant_node(cuts[ref], value, graph.dtype(ref)))
        result.node[-1].input.extend(f"^{name}" for name in graph.nodes[ref.node].controls if _is_pivot(graph, name))

    useless, plain = _needing_more(graph, cuts, keep_variables), {} if keep_variables else PLAIN_OPS
    made = set(cuts.values())
    pending = [ref.node for ref in outputs if ref not in cuts] + [
        text[1:] for node in result.node for text in node.input
    ]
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
        for key in (
            "_class",
            "_output_shapes",
            *(("use_locking", "validate_shape") if original.op in plain else ()),
        ):
            node.attr.pop(key, None)
        pending += [ref.node for ref in data if ref not in cuts] + controls
        if original.op.startswith("HashTable"):
            pending += [reader.name for reader in graph.consumers[name] if reader.op in TABLE_FILLERS]
    return result


def _is_pivot(graph: TfGraph, name: str) -> bool:
    return name in graph.nodes and graph.source_of(Ref(name)).op in ("Switch", "Merge")


def _needing_more(graph: TfGraph, cuts: Mapping[Ref, str], keep_variables: bool) -> set[str]:
    """Nodes that need a variable or an input that is not given, or that write files. Nothing need wait for them."""

    def is_root(node: TfNode) -> bool:
        is_given = all(Ref(node.name, port) in cuts for port in range(len(node.output_types))) and node.output_types
        lacks = (
            is_feed(node)
            or (not keep_variables and (node.op in VARIABLES or node.op.startswith("Assign")))
            or node.op.startswith("Print")
            or has_side_effect(node.proto)
        )
        return bool(
            lacks and not is_given and not (node.op in ("Print", *PLAIN_OPS) and graph.consumers.get(node.name))
        )

    readers = defaultdict(list)
    for node in graph.nodes.values():
        for ref in node.inputs:
            if ref not in cuts:
                readers[ref.node].append(node.name)
    found = {node.name for node in graph.nodes.values() if is_root(node)}
    pending = list(found)
    while pending:
        fresh = set(readers[pending.pop()]) - found - set(cuts.values())
        found |= fresh
        pending += fresh
    return found
