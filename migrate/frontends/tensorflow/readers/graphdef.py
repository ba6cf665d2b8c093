"""Frozen graphs, binary or text."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from migrate.errors import InputError, first_line
from migrate.frontends.detect import SUPPORTED, decode
from migrate.frontends.tensorflow.library import v1
from migrate.frontends.tensorflow.readers import checkpoint
from migrate.frontends.tensorflow.source import Source


def read(path: Path, text: bool) -> Source:
    raw = path.read_bytes()
    if text:
        try:
            graph = text_format.Parse(decode(raw), v1.GraphDef())
        except text_format.ParseError as error:
            raise InputError(
                f"{path} is not a whole text graph: {first_line(error)}", "Mend that line, or export it again."
            ) from error
        if is_graph(graph):
            return Source("graphdef", graph)
    with suppress(DecodeError):
        if is_graph(graph := v1.GraphDef.FromString(raw)):
            return Source("graphdef", graph)
    with suppress(DecodeError):
        if is_graph(v1.MetaGraphDef.FromString(raw).graph_def):
            return checkpoint.read(path)
    raise InputError(
        f"{path} is not a whole TensorFlow graph: it is cut short, damaged or something else.",
        "Copy or download it again.",
        SUPPORTED,
    )


def is_graph(graph: v1.GraphDef) -> bool:
    return bool(graph.node) and all(node.name and node.op for node in graph.node)
