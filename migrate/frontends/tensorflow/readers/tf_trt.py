"""Undo TF-TRT: each TRTEngineOp still holds the ops that it stands for, which it calls its native segment."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import DecodeError

from migrate.errors import InputError
from migrate.events import Log
from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.nodes import make_node
from migrate.frontends.tensorflow.substitution import all_nodes

ENGINE = "TRTEngineOp"
NO_SEGMENT = "Convert the model that TF-TRT was given, or run TF-TRT again so that it keeps its native segments."


def is_in(graph: v1.GraphDef) -> bool:
    return any(node.op == ENGINE for node in all_nodes(graph))


def restore_segments(graph: v1.GraphDef, log: Log) -> None:
    """Change the graph in place. Nothing is run, so the segments' ops meet the same checks as any others."""
    engines = [node for node in all_nodes(graph) if node.op == ENGINE]
    if not engines:
        return
    modes = {node.attr["precision_mode"].s.decode(errors="replace").lower() for node in engines}
    lowered = "".join(f" It ran in {mode}; for that, add --precision {mode}." for mode in modes & {"fp16", "int8"})
    log.note(f"TF-TRT has rewritten this model. Its {len(engines)} segment(s) are back to their own ops.{lowered}")
    functions = TfGraph([], {function.signature.name: function for function in graph.library.function})
    for function in graph.library.function:
        _restore_in_function(function, functions)

    indexed = TfGraph.of(graph)
    looping = indexed.downstream(name for name, node in indexed.nodes.items() if node.op == "Enter")
    taken = set(indexed.nodes)
    for node in [node for node in indexed.nodes.values() if node.op == ENGINE]:
        graph.node.extend(_inlined(node, indexed, taken, node.name in looping))


def _function_of(node: v1.NodeDef, graph: TfGraph) -> str | None:
    """Name the segment's function. The attribute changed in TensorFlow 1.15."""
    names = (node.attr["segment_func"].func.name, node.attr["segment_funcdef_name"].s.decode(errors="replace"))
    return next((name for name in names if name in graph.functions), None)


def _only_an_engine(name: str) -> InputError:
    return InputError(f"TF-TRT left only a built engine at node {name!r}, without the ops and weights.", NO_SEGMENT)


def _restore_in_function(function: Any, graph: TfGraph) -> None:
    """Turn engines into calls, and the ops that load built engines from the assets into ones that do nothing."""
    renamed = {}
    for node in function.node_def:
        if node.op == ENGINE:
            if (name := _function_of(node, graph)) is None:
                raise _only_an_engine(node.name)
            signature = graph.functions[name].signature
            node.CopyFrom(make_node(node.name, "StatefulPartitionedCall", *node.input))
            node.attr["f"].func.name = name
            for key, arguments in (("Tin", signature.input_arg), ("Tout", signature.output_arg)):
                node.attr[key].list.type[:] = [argument.type for argument in arguments]
            renamed[f"{node.name}:out_tensor"] = f"{node.name}:output"
        elif node.op == "CreateTRTResourceHandle":
            attrs = {"dtype": tf.float32, "shape": tf.TensorShape([]), "shared_name": ENGINE}
            node.CopyFrom(make_node(node.name, "VarHandleOp", *node.input, **attrs))
            renamed[f"{node.name}:resource_handle"] = f"{node.name}:resource"
        elif node.op == "InitializeTRTResource":
            node.CopyFrom(make_node(node.name, "NoOp"))

    def new(text: str) -> str:
        output, _, index = text.rpartition(":")
        return f"{renamed[output]}:{index}" if output in renamed else text

    for node in function.node_def:
        node.input[:], node.device = list(map(new, node.input)), ""
    function.ret.update({key: new(text) for key, text in function.ret.items()})


def _segment(node: TfNode, graph: TfGraph) -> tuple[TfGraph, Sequence[str], Sequence[Ref]]:
    """Return a segment's graph, the nodes of its arguments, and its results."""
    if (name := _function_of(node.proto, graph)) is not None:
        return graph.function(name)
    segment = TfGraph(v1.GraphDef.FromString(node.proto.attr["serialized_segment"].s).node, graph.functions)

    def numbered(side: str) -> list[TfNode]:
        found = ((re.fullmatch(rf"(?:TensorRT)?{side}PH_(\d+)", name), n) for name, n in segment.nodes.items())
        by_number = {int(match[1]): n for match, n in found if match}
        return [by_number[number] for number in range(len(by_number))]

    return segment, [n.name for n in numbered("Input")], [n.inputs[0] for n in numbered("Output")]


def _inlined(engine: TfNode, graph: TfGraph, taken: set[str], in_loop: bool) -> list[v1.NodeDef]:
    """Return the segment's nodes, under their old names where those are free. The engine hands on their results."""
    try:
        segment, arguments, results = _segment(engine, graph)
        given = dict(zip(arguments, engine.inputs, strict=True))
    except (DecodeError, KeyError, IndexError, ValueError) as error:
        raise _only_an_engine(engine.name) from error
    if not results:
        raise _only_an_engine(engine.name)
    inner, names = segment.upstream(results, map(Ref, given)), {}
    for name in inner:
        names[name] = name
        while names[name] in taken:
            names[name] = f"{engine.name}/{names[name]}"
        taken.add(names[name])

    def outer(ref: Ref) -> str:
        return given.get(ref.node, Ref(names.get(ref.node, ref.node), ref.port)).short

    nodes = []
    for old in (node for node in segment.nodes.values() if node.name in inner):
        pivots = [f"^{ref.node}" for ref in engine.inputs[:in_loop]]  # It keeps a constant in the loop.
        inputs = list(map(outer, old.inputs)) or pivots
        nodes.append(v1.NodeDef(name=names[old.name], op=old.op, input=inputs, attr=old.proto.attr))
    types = engine.attrs.get("OutT") or [segment.dtype(ref) for ref in results]
    ends = [*map(outer, results), *(f"^{name}" for name in engine.controls)]
    engine.proto.CopyFrom(make_node(engine.name, "Identity" if len(results) == 1 else "IdentityN", *ends, T=types[0]))
    if len(results) > 1:
        engine.proto.attr["T"].list.type[:] = [dtype.as_datatype_enum for dtype in types]
    return nodes
