"""Choose the reader for a file's format or a live model's type."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from migrate.errors import InputError
from migrate.events import Log
from migrate.frontends.tensorflow.library import eager_mode, tf, v1
from migrate.frontends.tensorflow.nodes import with_nodes
from migrate.frontends.tensorflow.readers import (
    bfloat16,
    checkpoint,
    graphdef,
    keras_file,
    keras_model,
    saved_model,
    tables,
    tf_trt,
)
from migrate.frontends.tensorflow.readers.function import from_function, specs_from_options
from migrate.frontends.tensorflow.reference import cudnn
from migrate.frontends.tensorflow.source import Source
from migrate.frontends.tensorflow.substitution import all_nodes
from migrate.options import Options


def read(kind: str, model: Any, options: Options, log: Log) -> Source:
    """Read a model, and undo what ties it to a GPU or to a runtime that is gone."""
    source = _read(kind, model, options, log)
    tf_trt.restore_segments(source.graph, log)
    cudnn.pack_plainly(source.graph)
    if cudnn.is_in(source.graph):
        source = replace(source, calls=None)
    return bfloat16.widen(tables.with_fillers(source), log)


def _read(kind: str, model: Any, options: Options, log: Log) -> Source:
    if kind == "saved_model":
        return saved_model.read(model, options, log)
    if kind == "checkpoint":
        return checkpoint.read(model)
    if kind == "keras":
        return keras_file.read(model, options, log)
    if kind != "live":
        return graphdef.read(model, text=kind == "graphdef_text")
    if isinstance(model, tf.Graph):
        return Source("graphdef", model.as_graph_def())
    if isinstance(model, v1.GraphDef):
        is_changed = any(node.op in (tf_trt.ENGINE, *cudnn.PACKERS) for node in all_nodes(model))
        return Source("graphdef", with_nodes(model, model.node) if is_changed else model)
    with eager_mode(), tf.device("/CPU:0"):
        if isinstance(model, tf.types.experimental.PolymorphicFunction):
            model = model.get_concrete_function(**specs_from_options(options) if model.input_signature is None else {})
        if isinstance(model, tf.types.experimental.ConcreteFunction):
            return from_function("function", model)
    if hasattr(model, "layers") and callable(model):
        return keras_model.from_model(model, options)
    raise InputError(
        f"a {type(model).__name__} is no model.", "Pass a path, a GraphDef, a tf.function or a Keras model."
    )
