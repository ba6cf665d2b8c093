"""The calls of NVIDIA's `uff` package. What they write is read by `UffParser` and `trt-migrate convert` only."""

from __future__ import annotations

import copy
import logging
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from google.protobuf import text_format

from migrate.bundle.ownership import spare_name
from migrate.bundle.replacing import copy_permissions
from migrate.errors import InputError
from migrate.frontends.tensorflow.library import op_def_registry
from migrate.frontends.uff.schema import OWN_DESCRIPTOR, MetaGraph
from migrate.legacy import graphsurgeon as gs
from migrate.legacy import preprocessing, references, writer
from migrate.legacy.preprocessing import UffException

__all__ = ["UffException", "from_tensorflow", "from_tensorflow_frozen_model", "model"]
__version__ = "0.6.9"
model = SimpleNamespace(
    uff_pb2=SimpleNamespace(MetaGraph=MetaGraph), exceptions=SimpleNamespace(UffException=UffException)
)
_log = logging.getLogger("migrate")


def from_tensorflow(
    graphdef: Any,
    output_nodes: Sequence[str | int] = (),
    preprocessor: str | os.PathLike[str] | None = None,
    *,
    output_filename: str | os.PathLike[str] | None = None,
    input_node: Sequence[str] = (),
    text: bool = False,
    write_preprocessed: bool = False,
    list_nodes: bool = False,
    return_graph_info: bool = False,
    quiet: bool = False,
    debug_mode: bool = False,
    **ignored: Any,
) -> Any:
    """Return UFF bytes for `UffParser.parse_buffer` or `migrate.convert`. `preprocessor` is run as Python."""
    if ignored and not quiet:
        _log.warning("from_tensorflow ignores %s, as it always did.", ", ".join(ignored))
    given = gs.DynamicGraph(graphdef)
    original = gs.DynamicGraph(copy.deepcopy(given.as_graph_def()))
    graph = preprocessed(given, preprocessor)
    if list_nodes:
        print("\n".join(preprocessing.listing(graph)))
        return None
    outputs = preprocessing.output_names(graph, output_nodes)
    inputs = preprocessing.placeholders(graph, input_node)
    for each in (graph, original):
        preprocessing.cut_at(each, inputs)
    meta = writer.write(graph.as_graph_def(), outputs)
    serialised = meta.SerializeToString(deterministic=True)
    feeds = [node.id for node in meta.graphs[0].nodes if node.operation == "Input"]
    if _can_prove(original, [graph.node_map[name.partition(":")[0]] for name in (*feeds, *outputs)]):
        references.remember(serialised, original.as_graph_def())
    if output_filename is not None:
        path, mark = Path(output_filename), OWN_DESCRIPTOR.encode()
        files: list[tuple[Path, bytes, bytes | None]] = [(path, serialised, mark)]
        if text:
            files.append((path.with_suffix(".pbtxt"), _dump(serialised).encode(), mark))
        if write_preprocessed:
            files.append((preprocessed_path(path), graph.as_graph_def().SerializeToString(deterministic=True), None))
        for file in files:
            require_other_file(file[0], graphdef, preprocessor)
        for file in files:
            save(*file)
    if not return_graph_info:
        return serialised
    return serialised, graph.graph_inputs, [graph.node_map[name.partition(":")[0]] for name in outputs]


def from_tensorflow_frozen_model(
    frozen_file: str | os.PathLike[str],
    output_nodes: Sequence[str | int] = (),
    preprocessor: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    return from_tensorflow(frozen_file, output_nodes, preprocessor, **options)


def preprocessed(graph: Any, config: str | os.PathLike[str] | None) -> gs.DynamicGraph:
    """Remove the assertions and run config.py. A GraphDef is changed in place, as by NVIDIA's package."""
    dynamic = gs.DynamicGraph(graph)
    dynamic.remove(dynamic.find_nodes_by_op("Assert"), remove_exclusive_dependencies=True)
    if config is not None:
        preprocessing.run_config(Path(config), dynamic, sys.modules[__name__])
    return gs.DynamicGraph(dynamic)


def _can_prove(original: gs.StaticGraph, ends: Sequence[Any]) -> bool:
    """Tell whether TensorFlow can run a graph, and the edits have kept its inputs and outputs."""
    kept = all(end.name in original.node_map and original.node_map[end.name].op == end.op for end in ends)
    return kept and all(op_def_registry.get(node.op) is not None for node in original)


def _dump(serialised: bytes) -> str:
    meta = MetaGraph.FromString(serialised)
    for data in (data for data in meta.referenced_data.values() if len(data.blob) > 32):
        data.blob = f"(...{len(data.blob)} bytes skipped...)".encode()
    return str(text_format.MessageToString(meta))


def save(path: Path, content: bytes, mark: bytes | None = None) -> None:
    """Write a file. A different one without the mark is kept under another name: its writer may never run again."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (new := Path(folder, "new")).write_bytes(content)
            if path.is_file():
                copy_permissions(path, new)
                if (earlier := path.read_bytes()) != content and (mark is None or mark not in earlier[:200]):
                    _log.warning("%s was there already, and is now %s.", path, path.rename(spare_name(path)))
            new.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.", "Check the path and its permissions.") from error


def preprocessed_path(output: Path) -> Path:
    return output.with_name(f"{output.stem}_preprocessed.pb")


def require_other_file(output: Path, *inputs: Any) -> None:
    for path in inputs:
        if isinstance(path, str | os.PathLike) and os.path.realpath(path) == os.path.realpath(output):
            raise InputError(f"the output {output} would replace the input.", "Give the output another name.")
