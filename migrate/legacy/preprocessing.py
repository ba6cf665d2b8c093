"""Edit a graph as the old converter did before writing it: run config.py, cut at -I, and choose the outputs."""

from __future__ import annotations

import builtins
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from migrate.errors import InputError, first_line, suggest
from migrate.frontends.tensorflow.library import tf, v1
from migrate.legacy import graphsurgeon as gs
from migrate.legacy.originals import node_of
from migrate.runtime.backends.installed import backend


class UffException(InputError):
    """The old package raised this for a name that is not in the graph."""


def run_config(path: Path, graph: gs.DynamicGraph, uff: ModuleType) -> None:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "Check the path after -p.") from error
    scope: dict[str, Any] = {"__name__": path.stem, "__file__": str(path), "__builtins__": {**vars(builtins)}}
    scope["__builtins__"]["__import__"] = _old_import
    try:
        with _old_packages(path.resolve().parent, {"graphsurgeon": gs, "uff": uff}):
            exec(compile(source, str(path), "exec"), scope)
            # The configs that descend from the Jetson SSD demo call it add_plugin.
            if callable(edit := scope.get("preprocess", scope.get("add_plugin"))):
                edit(graph)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise InputError(
            f"{path} failed{f' at line {lines[-1]}' if lines else ''}: {type(error).__name__}: {first_line(error)}",
            "Check that it was written for this graph. Without -p, most graphs convert as they are.",
        ) from error
    if not callable(edit):
        raise InputError(f"{path} defines no preprocess(dynamic_graph).", "Name the config.py that does.")


def _old_import(name: str, *rest: Any, **named: Any) -> Any:
    """To a config.py, `tensorflow` is version 1, and `tensorrt` is whichever one is installed."""
    if name == "tensorrt":
        return _InstalledTensorRT()
    return v1 if name == "tensorflow" else builtins.__import__(name, *rest, **named)


class _InstalledTensorRT:
    """Most configs import TensorRT and never use it, so it is loaded on first use."""

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(backend(), "trt", None), name)


@contextmanager
def _old_packages(folder: Path, stand_ins: dict[str, ModuleType]) -> Iterator[None]:
    modules, search_path, writes = dict(sys.modules), list(sys.path), sys.dont_write_bytecode
    sys.modules.update(stand_ins)
    sys.path[:], sys.dont_write_bytecode = [str(folder), *search_path], True
    try:
        yield
    finally:
        sys.path[:], sys.dont_write_bytecode = search_path, writes
        beside = [name for name in sys.modules.keys() - modules.keys() if (folder / f"{name}.py").is_file()]
        for name in (*stand_ins, *beside):  # The next config.py may have other neighbours of the same names.
            sys.modules.pop(name, None)
        sys.modules.update({name: modules[name] for name in stand_ins.keys() & modules.keys()})


def listing(graph: gs.StaticGraph) -> list[str]:
    return [f'{position} {node.op}: "{node.name}"' for position, node in enumerate(graph, 1)]


def resolve(graph: gs.StaticGraph, typed: str | int) -> str:
    """Return a tensor's name, given that name or its node's position in the listing."""
    text = str(typed).strip().removesuffix(":0")
    if node_of(text) in graph.node_map:
        return text
    if text.removeprefix("-").isdecimal() and 0 < abs(position := int(text)) <= len(graph):
        return str(graph[position - (position > 0)].name)
    raise UffException(
        f"the graph has no node {text!r}.", suggest(text, graph.node_map), "-l lists the nodes, numbered from 1."
    )


def output_names(graph: gs.StaticGraph, typed: Sequence[str | int] | str | None) -> list[str]:
    names = [resolve(graph, name) for name in ([typed] if isinstance(typed, str) else typed or ())]
    if not (names := names or [node.name for node in graph.graph_outputs if node.op not in ("NoOp", "Placeholder")]):
        raise UffException("cannot tell the graph's outputs.", "Name them with -O.")
    return names


def placeholders(graph: gs.StaticGraph, texts: Sequence[str]) -> dict[str, v1.NodeDef]:
    """For each `name,new_name,dtype,d1,d2,...`, return the node's name and the input that takes its place."""
    found = {}
    for text in texts:
        try:
            name, new_name, dtype, *sizes = (part.strip() for part in text.split(","))
            attrs = {"dtype": tf.as_dtype(np.dtype(dtype)), "shape": [int(size) for size in sizes]}
        except (ValueError, TypeError) as error:
            raise InputError(
                f"-I {text!r} is not name,new_name,dtype,sizes.", "For example:  -I image,,float32,1,224,224,3"
            ) from error
        name = resolve(graph, name)
        if new_name in graph.node_map.keys() - {name}:
            raise InputError(f"-I {text!r}: the graph already has a node {new_name!r}.", "Choose another new name.")
        found[name] = gs.create_node(new_name or name, "Placeholder", **attrs)
    return found


def cut_at(graph: gs.DynamicGraph, inputs: dict[str, v1.NodeDef]) -> None:
    for node in graph:
        if node.name in inputs:
            node.CopyFrom(inputs[node.name])
        node.input[:] = [inputs[node_of(t)].name if node_of(t) in inputs and t[0] != "^" else t for t in node.input]
    graph.remove([name for name, new in inputs.items() if new.name != name])
