"""The calls of NVIDIA's `graphsurgeon` for TensorFlow graphs. Nodes are live NodeDefs, which scripts edit directly."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from migrate.errors import InputError
from migrate.frontends.detect import detect
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.readers import graphdef
from migrate.legacy import originals
from migrate.legacy.originals import node_of

__all__ = [
    "DynamicGraph",
    "StaticGraph",
    "create_node",
    "create_plugin_node",
    "extract_numpy_array",
    "extras",
    "remove_duplicates",
    "shape",
    "update_node",
]
__version__ = "0.4.5"
extras = SimpleNamespace(process_dilated_conv=lambda graph: None, process_softmax=lambda graph: None)
"""Both folded patterns that the UFF parser could not take. They convert as they are."""


def create_node(name: str, op: str | None = None, trt_plugin: bool = False, **attrs: Any) -> v1.NodeDef:
    return update_node(v1.NodeDef(), name, op or name, trt_plugin, **attrs)


def create_plugin_node(name: str, op: str | None = None, **attrs: Any) -> v1.NodeDef:
    return create_node(name, op, True, **attrs)


def update_node(
    node: v1.NodeDef, name: str | None = None, op: str | None = None, trt_plugin: bool = False, **attrs: Any
) -> v1.NodeDef:
    node.name, node.op = name or node.name, op or node.op
    for key, value in attrs.items():
        if key == "inputs":
            node.input.extend(_names(value))
        elif key == "shape":
            node.attr[key].shape.CopyFrom(tf.TensorShape([None if s is None or s < 0 else s for s in value]).as_proto())
        else:
            suffix, stored = _attribute(key, value.item() if isinstance(value, np.generic) else value)
            node.attr[key + suffix * trt_plugin].CopyFrom(stored)
    return node


def _attribute(key: str, value: Any) -> tuple[str, v1.AttrValue]:
    if isinstance(value, tf.DType):
        return "", v1.AttrValue(type=value.as_datatype_enum)
    if isinstance(value, np.ndarray):
        return "", v1.AttrValue(tensor=tf.make_tensor_proto(value))
    if isinstance(value, int):
        return "_u_int", v1.AttrValue(i=int(value))
    if isinstance(value, float):
        return "_u_float", v1.AttrValue(f=value)
    if isinstance(value, str | bytes):
        return "_u_str", v1.AttrValue(s=value.encode() if isinstance(value, str) else value)
    if isinstance(value, list | tuple) and all(isinstance(item, int | np.integer) for item in value):
        return "_u_ilist", v1.AttrValue(list=v1.AttrValue.ListValue(i=map(int, value)))
    if isinstance(value, list | tuple) and all(isinstance(item, int | float | np.number) for item in value):
        return "_u_flist", v1.AttrValue(list=v1.AttrValue.ListValue(f=map(float, value)))
    raise TypeError(f"the attribute {key!r} cannot be a {type(value).__name__}")


def shape(node: v1.NodeDef) -> tuple[int, ...]:
    return tuple(dim.size for dim in node.attr["shape"].shape.dim) if "shape" in node.attr else ()


def extract_numpy_array(node: v1.NodeDef) -> np.ndarray:
    return np.ravel(tf.make_ndarray(node.attr["value"].tensor))


def remove_duplicates(graph: DynamicGraph, names: Iterable[str] | None = None) -> None:
    """Drop repeated nodes and repeated edges, everywhere or at these names."""
    chosen, seen, repeats = set(graph.node_map if names is None else names), set(), []
    for index, node in enumerate(graph):
        if node.name in chosen:
            node.input[:] = list(dict.fromkeys(node.input))
            repeats += [index] * (node.name in seen)
            seen.add(node.name)
    for index in reversed(repeats):
        del graph.as_graph_def().node[index]
    graph._index()


def _listed(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | v1.NodeDef) else list(items)


def _names(nodes: Any) -> list[str]:
    return [node if isinstance(node, str) else node.name for node in _listed(nodes)]


def _matches(text: str, patterns: Iterable[str]) -> bool:
    try:
        return any(text == pattern or re.fullmatch(pattern, text) for pattern in patterns)
    except re.error:
        return text in patterns


class StaticGraph:
    """Finds nodes. `node_map`, `node_outputs`, `graph_inputs` and `graph_outputs` do not follow direct edits."""

    def __init__(self, graphdef: Any = None) -> None:
        """Take a path, a GraphDef (which is shared, not copied), a tf.Graph or another such graph."""
        if isinstance(graphdef, str | os.PathLike):
            self.read(graphdef)
            return
        found = graphdef.as_graph_def() if hasattr(graphdef, "as_graph_def") else graphdef
        if not isinstance(found, v1.GraphDef | None):
            raise TypeError(f"a {type(graphdef).__name__} is no TensorFlow graph")
        self._internal_graphdef = v1.GraphDef() if found is None else found
        is_copy = isinstance(graphdef, StaticGraph)
        self._unedited: bytes | None = graphdef._unedited if is_copy else originals.snapshot(self._internal_graphdef)
        self._index()

    def _index(self) -> None:
        self.node_map = {node.name: node for node in self}
        self.node_outputs: dict[str, list[v1.NodeDef]] = {}
        for node in self:
            originals.attach(node, self._unedited)
            for name in dict.fromkeys(map(node_of, node.input)):
                self.node_outputs.setdefault(name, []).append(node)
        self.graph_inputs = self.find_nodes_by_op(["Placeholder", "FIFOQueue", "FIFOQueueV2"])
        self.graph_outputs = [node for node in self if node.input and node.name not in self.node_outputs]

    def __len__(self) -> int:
        return len(self._internal_graphdef.node)

    def __iter__(self) -> Iterator[v1.NodeDef]:
        return iter(self._internal_graphdef.node)

    def __getitem__(self, key: int | str) -> v1.NodeDef:
        return self.node_map[key] if isinstance(key, str) else self._internal_graphdef.node[key]

    def as_graph_def(self) -> v1.GraphDef:
        return self._internal_graphdef

    def read(self, filename: str | os.PathLike[str]) -> None:
        kind, path = detect(Path(filename))
        if not kind.startswith("graphdef"):
            raise InputError(f"{filename} is not a frozen graph.", "`trt-migrate convert` takes it as it is.")
        self._internal_graphdef = graphdef.read(path, text=kind == "graphdef_text").graph
        self._unedited = originals.snapshot(self._internal_graphdef)
        self._index()

    def write(self, filename: str | os.PathLike[str]) -> None:
        Path(filename).write_bytes(self._internal_graphdef.SerializeToString())

    def write_tensorboard(self, logdir: str | os.PathLike[str]) -> None:
        with tf.Graph().as_default(), v1.summary.FileWriter(os.fspath(logdir)) as writer:
            writer.add_event(v1.Event(graph_def=self._internal_graphdef.SerializeToString()))

    def find_nodes_by_op(self, op: str | Iterable[str]) -> list[v1.NodeDef]:
        ops = _listed(op)
        return [node for node in self if node.op in ops]

    def find_nodes_by_name(self, name: str | Iterable[str]) -> list[v1.NodeDef]:
        """Match the part after the last slash, as text or as a regular expression."""
        patterns = _listed(name)
        return [node for node in self if _matches(node.name.rpartition("/")[2], patterns)]

    def find_nodes_by_path(self, path: str | Iterable[str]) -> list[v1.NodeDef]:
        patterns = _listed(path)
        return [node for node in self if _matches(node.name, patterns)]

    def find_node_chains_by_op(self, chain: Sequence[str]) -> list[list[v1.NodeDef]]:
        """Return each chain with its producer first."""
        chains = [[node] for node in self.find_nodes_by_op(chain[-1])]
        for op in reversed(chain[:-1]):
            chains = [[source, *rest] for rest in chains for source in self.find_node_inputs_by_op(rest[0], op)]
        return chains

    def find_node_inputs(self, node: v1.NodeDef) -> list[v1.NodeDef]:
        return [self.node_map[name] for name in map(node_of, node.input) if name in self.node_map]

    def find_node_inputs_by_name(self, node: v1.NodeDef, name: str | Iterable[str]) -> list[v1.NodeDef]:
        patterns = _listed(name)
        return [source for source in self.find_node_inputs(node) if _matches(source.name.rpartition("/")[2], patterns)]

    def find_node_inputs_by_op(self, node: v1.NodeDef, op: str | Iterable[str]) -> list[v1.NodeDef]:
        return [source for source in self.find_node_inputs(node) if source.op in _listed(op)]


class DynamicGraph(StaticGraph):
    """Adds the edits. Wherever a node is wanted, its name or a list will do."""

    def append(self, node: v1.NodeDef) -> None:
        self.extend([node])

    def extend(self, node_list: Iterable[v1.NodeDef]) -> None:
        for node in list(node_list):
            self._internal_graphdef.node.append(node)
            self.node_map[node.name] = self[-1]
            originals.attach(self[-1], self._unedited)

    def add(self, nodes: Any) -> None:
        if taken := [name for name in _names(nodes) if name in self.node_map]:
            raise ValueError(f"the graph already has a node {taken[0]!r}")
        self.extend(_listed(nodes))

    def connect(self, who: Any, to_whom: Any, error_if_connected: bool = False) -> None:
        for reader in (self.node_map[name] for name in _names(to_whom)):
            for name in _names(who):
                if name not in reader.input:
                    reader.input.append(name)
                elif error_if_connected:
                    raise ValueError(f"{reader.name!r} already reads {name!r}")

    def disconnect(self, who: Any, of_whom: Any, error_if_not_connected: bool = False) -> None:
        names = _names(who)
        for reader in (self.node_map[name] for name in _names(of_whom)):
            if error_if_not_connected and not set(names) <= set(reader.input):
                raise ValueError(f"{reader.name!r} does not read all of {names}")
            reader.input[:] = [text for text in reader.input if text not in names]

    def sort(self, name: Any, input: Any, error_if_not_found: bool = True) -> None:
        """Move these inputs of a node to the front."""
        node, first = self.node_map[_names(name)[0]], _names(input)
        if error_if_not_found and not set(first) <= set(node.input):
            raise ValueError(f"{node.name!r} does not read all of {first}")
        node.input[:] = sorted(node.input, key=lambda text: first.index(text) if text in first else len(first))

    def remove(self, nodes: Any, remove_exclusive_dependencies: bool = False) -> None:
        """Consumers lose the input and are not reconnected. One that was written with `:n` stays behind."""
        removed = set(_names(nodes))
        if remove_exclusive_dependencies:
            self._index()
            pending = list(removed & self.node_map.keys())
            while pending:
                for source in self.find_node_inputs(self.node_map[pending.pop()]):
                    if source.name not in removed and all(n.name in removed for n in self.node_outputs[source.name]):
                        removed.add(source.name)
                        pending.append(source.name)
        for node in self:
            node.input[:] = [text for text in node.input if text.lstrip("^") not in removed]
        self._delete(removed)

    def forward_inputs(self, nodes: Any) -> None:
        """Put all of each node's inputs in its place. A node with a control input stays."""
        names = set(_names(nodes))
        bypassed = {n.name: list(n.input) for n in self if n.name in names and not any(t[0] == "^" for t in n.input)}
        for node in (node for node in self if node.name not in bypassed):
            resolved, pending = [], [(text, 0) for text in reversed(node.input)]
            while pending:
                text, depth = pending.pop()
                if node_of(text) not in bypassed or depth > len(bypassed):
                    resolved.append(text)
                else:
                    sources = reversed(bypassed[node_of(text)])
                    pending += [(f"^{node_of(source)}" if text[0] == "^" else source, depth + 1) for source in sources]
            node.input[:] = resolved
        self._delete(set(bypassed))

    def collapse_namespaces(
        self, namespace_map: Mapping[str, v1.NodeDef], exclude_nodes: Any = (), unique_inputs: bool = True
    ) -> None:
        """Replace everything under each namespace with its node. The deepest namespace wins.

        A new node reads what the nodes that it replaces read from outside, in the graph's order. `inputOrder` of
        NMS_TRT counts on that order, and scripts count on `name:0` not being under the namespace `name`.
        """
        excluded = set(_names(exclude_nodes))

        def owner(text: str) -> v1.NodeDef | None:
            name = text.lstrip("^")
            while name and name not in namespace_map and name not in excluded:
                name = name.rpartition("/")[0]
            return None if text.lstrip("^") in excluded else namespace_map.get(name)

        def renamed(text: str) -> str:
            return text if (new := owner(text)) is None else str(new.name)

        replaced, read_from_outside = defaultdict(list), defaultdict(set)
        for node in self:
            home = owner(node.name)
            for text in node.input:
                if (source := owner(text)) is not None and (home is None or home.name != source.name):
                    read_from_outside[source.name].add(text)
                if home is not None and (source is None or source.name != home.name):
                    home.input.extend([] if unique_inputs and renamed(text) in home.input else [renamed(text)])
            if home is not None:
                replaced[home.name].append(node)
        added = {new.name: new for new in namespace_map.values()}
        for name, new in added.items():
            originals.remember(new, replaced[name], read_from_outside[name], renamed)
        for node in (node for node in self if owner(node.name) is None):
            firsts: dict[str, str] = {}  # Several tensors of one namespace become one input; x * x keeps both.
            kept = [text for text in node.input if firsts.setdefault(renamed(text), text) == text]
            node.input[:] = map(renamed, kept)
        self._delete({node.name for nodes in replaced.values() for node in nodes} | added.keys())
        self.extend(added.values())
        self._index()

    def _delete(self, names: set[str]) -> None:
        for index in reversed([index for index, node in enumerate(self) if node.name in names]):
            del self._internal_graphdef.node[index]
        self._index()
