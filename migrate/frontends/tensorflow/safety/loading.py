"""Check what loading a checkpoint or a SavedModel would run. It may read the model's own files, and no others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from migrate.errors import InputError
from migrate.frontends.tensorflow.analysis.order import run_order
from migrate.frontends.tensorflow.graph import CALLS, Ref, TfGraph, TfNode, callees, depth_first
from migrate.frontends.tensorflow.library import v1
from migrate.frontends.tensorflow.safety import allowed

FILE_INPUT = {
    **dict.fromkeys(("Restore", "RestoreV2", "RestoreSlice"), 0),
    **dict.fromkeys(("InitializeTableFromTextFile", "InitializeTableFromTextFileV2"), 1),
}
"""The ops that fill a variable or a table from a file, and the input that names the file."""
DEEPEST_CALL = 64
PLAIN_OBJECTS = ("user_object", "function", "bare_concrete_function")
ENTRY_POINTS = ("__call__", "_default_save_signature", "_adapt_function")
"""The private methods that only a user's program calls. The last is that of Keras's preprocessing layers."""


def check_restore(meta: v1.MetaGraphDef, names: Sequence[str]) -> None:
    """Refuse a graph that does more than read its checkpoint when these nodes and variables are run."""
    graph = TfGraph.of(meta.graph_def)
    filename = Ref.parse(meta.saver_def.filename_tensor_name).node
    readers = [f"{name}/Read/ReadVariableOp" for name in names]  # The freezer fetches these.
    running = run_order(graph, map(Ref.parse, [*names, *readers]))
    for proto in _effects(graph, running, {filename}, meta.graph_def.library):
        raise InputError(
            f"the model holds code that would run as its weights are read: {allowed.describe(proto)}.",
            "If you trust its author, freeze it in TensorFlow and convert the frozen graph.",
        )


def check_saved_model(folder: Path, meta: v1.MetaGraphDef, graphs: int) -> None:
    """Refuse a TensorFlow 2 SavedModel whose initialisers, restore functions or destroyers reach outside it."""
    if graphs > 1:  # TensorFlow would load it by running graph nodes.
        raise allowed.unsafe("it has several graphs beside its objects, which TensorFlow never saves")
    objects, library = meta.object_graph_def, meta.graph_def.library
    graph = TfGraph([], {function.signature.name: function for function in library.function})
    if len(graph.functions) < len(library.function):
        raise allowed.unsafe("several of its functions have one name")
    home = folder.resolve()
    files = [(home / "assets" / asset.filename).resolve() for asset in meta.asset_file_def]
    inside = {index for index, file in enumerate(files) if file.is_relative_to(home)}
    assets = {i for i, o in enumerate(objects.nodes) if o.HasField("asset") and o.asset.asset_file_def_index in inside}
    for name in _run_by_loader(objects.nodes) & graph.functions.keys():
        bound = objects.concrete_functions[name].bound_inputs
        first = len(graph.functions[name].signature.input_arg) - len(bound)
        own = {first + position for position, index in enumerate(bound) if index in assets}
        for proto in _effects_of_call(graph, name, own, library, 0):
            raise allowed.unsafe(f"as it is loaded or released, {allowed.describe(proto)}")


def _run_by_loader(nodes: Any) -> set[str]:
    """Name the functions that the loader may call. Only a plain object's own methods are sure to stay uncalled."""
    pending = []
    for node in nodes:
        is_plain = node.WhichOneof("kind") in PLAIN_OBJECTS and not node.registered_name
        pending += [
            child.node_id
            for child in (*node.children, *node.dependencies)
            if not is_plain or (child.local_name.startswith("_") and child.local_name not in ENTRY_POINTS)
        ]
        pending += [
            i for saved in node.saveable_objects.values() for i in (saved.save_function, saved.restore_function)
        ]
    by_id = dict(enumerate([*nodes, *nodes], -len(nodes)))  # The loader takes a negative id from the end.
    ids = depth_first(pending, lambda i: [child.node_id for child in by_id[i].children] if i in by_id else ())
    run = [by_id[i] for i in ids if i in by_id]
    return {f for n in run for f in (*n.function.concrete_functions, n.bare_concrete_function.concrete_function_name)}


def _effects_of_call(outer: TfGraph, name: str, own: set[int], library: Any, depth: int) -> Iterator[v1.NodeDef]:
    """Yield a function's nodes that reach outside. `own` marks the arguments that name the model's own files."""
    if not own or depth > DEEPEST_CALL or "api_implements" in outer.functions[name].attr:
        for function in allowed.called_functions(library, [name]):
            yield from filter(allowed.has_side_effect, function.node_def)
    else:
        graph, arguments, _ = outer.function(name)
        names = {argument for position, argument in enumerate(arguments) if position in own}
        yield from _effects(graph, graph.nodes.values(), names, library, depth + 1)


def _effects(
    graph: TfGraph, nodes: Iterable[TfNode], own: set[str], library: Any, depth: int = 0
) -> Iterator[v1.NodeDef]:
    def is_own(ref: Ref) -> bool:
        for _ in graph.nodes:
            node = graph.nodes.get(ref.node)
            if ref.node in own or not node or node.op not in ("Identity", "PlaceholderWithDefault", "ShardedFilespec"):
                break
            ref = node.inputs[0]
        return ref.node in own

    for node in nodes:
        if node.op in FILE_INPUT and any(map(is_own, node.inputs[FILE_INPUT[node.op] :][:1])):
            continue
        if allowed.has_side_effect(node.proto):
            yield node.proto
        for name in graph.functions.keys() & callees(node.proto):
            is_call = name == (node.attrs.get("f") if node.op in CALLS else node.op)
            positions = {position for position, ref in enumerate(node.inputs) if is_call and is_own(ref)}
            yield from _effects_of_call(graph, name, positions, library, depth)
