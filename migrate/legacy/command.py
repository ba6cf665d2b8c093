"""`convert-to-uff`: the old arguments, and a bundle as the result."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from migrate.bundle import ownership
from migrate.bundle.folder import sha256
from migrate.bundle.result import Result
from migrate.commands.convert import convert
from migrate.errors import InputError, MismatchError
from migrate.frontends.detect import detect
from migrate.versions import require_converter


def bundle_for(path: Path) -> Path:
    """Return the path of the bundle that takes the place of a .uff file."""
    return path.with_name(f"{path.stem}-trt")


def convert_to_uff(
    input_file: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    output_node: Sequence[str | int] = (),
    input_node: Sequence[str] = (),
    preprocessor: str | os.PathLike[str] | None = None,
    write_preprocessed: bool = False,
    **options: Any,
) -> Result:
    """Convert as the old command's arguments say. For `output` NAME.uff, the bundle is NAME-trt.

    `preprocessor` is run as Python. The other options are those of `migrate.convert`; `io_layout` is "uff".
    """
    detect(Path(input_file))
    require_converter()
    from migrate.legacy import graphsurgeon as gs
    from migrate.legacy import preprocessing, uff, writer

    named = Path(input_file if output is None else output)
    folder, options = bundle_for(named), {"io_layout": "uff", **options}
    if preprocessor is not None and Path(preprocessor).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"the output folder {folder} holds {preprocessor}.", "Name another with -o.")
    if write_preprocessed:
        uff.require_other_file(uff.preprocessed_path(named), input_file)
    earlier = ownership.record(folder).get("model", {})
    is_edited_graph = "path" not in earlier and earlier.get("format") == "uff"  # As an earlier run with -p leaves it.
    if output is None and not is_edited_graph:
        ownership.require_same_model(folder, {"path": str(named), "sha256": sha256([named] * named.is_file())})
    graph = uff.preprocessed(input_file, preprocessor)
    edits = preprocessor is not None or input_node
    outputs = preprocessing.output_names(graph, output_node) if output_node or edits else None
    inputs = preprocessing.placeholders(graph, input_node)
    preprocessing.cut_at(graph, inputs)
    if not edits or outputs is None:
        result = convert(input_file, folder, outputs=outputs, **options)
    else:
        meta, original = writer.write(graph.as_graph_def(), outputs), gs.DynamicGraph(input_file)
        preprocessing.cut_at(original, inputs)
        feeds = [node.id for node in meta.graphs[0].nodes if node.operation == "Input"]
        ends = [graph.node_map[name.partition(":")[0]] for name in (*feeds, *outputs)]
        if all(end.name in original.node_map and original.node_map[end.name].op == end.op for end in ends):
            options["reference"] = original.as_graph_def()
        try:
            result = convert(meta.SerializeToString(deterministic=True), folder, **options)
        except MismatchError as error:
            if preprocessor is not None and "reference" in options:
                error.args = (f"{error}\n  {preprocessor} may change what the model computes. Try without -p.",)
            raise
    if write_preprocessed:
        uff.save(uff.preprocessed_path(named), graph.as_graph_def().SerializeToString(deterministic=True))
    return result


def list_nodes(input_file: str | os.PathLike[str], preprocessor: str | os.PathLike[str] | None = None) -> list[str]:
    """Return the lines that -l prints."""
    detect(Path(input_file))
    require_converter()
    from migrate.legacy import preprocessing, uff

    return preprocessing.listing(uff.preprocessed(input_file, preprocessor))
