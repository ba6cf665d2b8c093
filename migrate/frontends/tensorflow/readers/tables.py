"""Put the contents of lookup tables into the graph. A SavedModel keeps them beside it, or in a file."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.cut import TABLE_FILLERS
from migrate.frontends.tensorflow.graph import Ref, TfGraph
from migrate.frontends.tensorflow.library import eager_mode, tf, v1
from migrate.frontends.tensorflow.nodes import make_constant, make_node
from migrate.frontends.tensorflow.source import Source
from migrate.frontends.tensorflow.substitution import reached_nodes

CHANGING = re.compile(r"LookupTable(Insert|Remove|Import)(V2)?|InitializeTable\w*")


def embed_captured(graph: v1.GraphDef, captured: Mapping[str, Any]) -> None:
    """Turn the placeholders through which a function takes its tables into tables. One that changes stays empty."""
    nodes = list(reached_nodes(graph)) if captured else []
    types = {(n.attr["Tin"].type, n.attr["Tout"].type) for n in nodes if n.op == "LookupTableFindV2"}
    is_changed = any(CHANGING.fullmatch(node.op) for node in nodes)
    for node in [node for node in graph.node if node.name in captured and node.op == "Placeholder"]:
        for key, value in (map(tf.as_dtype, pair) for pair in sorted(types)):
            if _has_types(captured[node.name], key, value):
                attrs = {"key_dtype": key, "value_dtype": value, "shared_name": node.name}
                node.CopyFrom(make_node(node.name, "HashTableV2", **attrs))
                if not is_changed:
                    graph.node.extend(_filling(f"{node.name}/fill", node.name, captured[node.name], key, value))


def _has_types(handle: Any, key: tf.DType, value: tf.DType) -> bool:
    """Ask with an empty lookup, which checks the types. An export with the wrong ones would abort the process."""
    with eager_mode(), suppress(tf.errors.OpError):
        none, default = tf.zeros([0], key), tf.zeros([], value)
        tf.raw_ops.LookupTableFindV2(table_handle=handle, keys=none, default_value=default)
        return True
    return False


def _filling(name: str, table: str, handle: Any, key: tf.DType, value: tf.DType) -> list[v1.NodeDef]:
    """Return the nodes that give `table` the contents of a live one. The first is called `name`."""
    with eager_mode():
        keys, values = map(np.asarray, tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=key, Tvalues=value))
    if keys.ndim != 1:  # A dense table lists its empty slots too.
        return []
    order = np.argsort(keys)
    constants = [make_constant(f"{name}/keys", keys[order]), make_constant(f"{name}/values", values[order])]
    return [
        make_node(name, "LookupTableImportV2", table, *(c.name for c in constants), Tin=key, Tout=value),
        *constants,
    ]


def embed_vocabularies(graph: v1.GraphDef, folder: Path) -> None:
    """Fill the tables of numbers that a SavedModel of TensorFlow 1 reads from files. Only its own assets are read."""
    if not any(node.op == "InitializeTableFromTextFileV2" for node in graph.node):
        return
    indexed, home = TfGraph.of(graph), folder.resolve()
    for node in (node for node in indexed.nodes.values() if node.op == "InitializeTableFromTextFileV2"):
        with eager_mode(), suppress(tf.errors.OpError, KeyError, IndexError, AttributeError, ValueError, OSError):
            table, named = (indexed.source_of(ref) for ref in node.inputs)
            key, value = table.attrs["key_dtype"], table.attrs["value_dtype"]
            file = (home / "assets" / PureWindowsPath(named.constant().item().decode()).name).resolve()  # type: ignore[union-attr]
            if tf.string not in (key, value) and file.is_relative_to(home) and file.is_file():
                handle = tf.raw_ops.AnonymousHashTable(key_dtype=key, value_dtype=value)
                tf.raw_ops.InitializeTableFromTextFileV2(table_handle=handle, filename=str(file), **node.attrs)
                filler, *constants = _filling(node.name, table.name, handle, key, value)
                node.proto.CopyFrom(filler)
                graph.node.extend(constants)


def with_fillers(source: Source) -> Source:
    """Keep the ops that fill tables when the graph is frozen, though no output waits for them."""
    if (freeze := source.freeze) is None or not any(node.op in TABLE_FILLERS for node in source.graph.node):
        return source

    def with_tables(outputs: list[str]) -> v1.GraphDef:
        graph = TfGraph.of(source.graph)
        tables = [name for name, node in graph.upstream(map(Ref, outputs)).items() if node.op.startswith("HashTable")]
        return freeze([*outputs, *(n.name for name in tables for n in graph.consumers[name] if n.op in TABLE_FILLERS)])

    return replace(source, freeze=with_tables)
