"""Models that are Python objects: a GraphDef, a Graph, a tf.function or a Keras model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorflow.python.framework import convert_to_constants as freezer

from migrate.compare import Tensors
from migrate.errors import ConversionError, InputError, first_line
from migrate.options import Options
from migrate.sources.model import engine_name
from migrate.sources.source import Source
from migrate.sources.tensorflow import eager_mode, tf, v1
from rewrites.core.serialise import LARGEST_INLINE


def read(model: Any, options: Options) -> Source:
    if isinstance(model, tf.Graph):
        return Source("graphdef", model.as_graph_def())
    if isinstance(model, v1.GraphDef):
        return Source("graphdef", model)
    with eager_mode(), tf.device("/CPU:0"):
        if isinstance(model, tf.types.experimental.ConcreteFunction):
            return from_function("function", model)
        if isinstance(model, tf.types.experimental.PolymorphicFunction):
            if model.input_signature is not None:
                return from_function("function", model.get_concrete_function())
            return from_function("function", model.get_concrete_function(**specs_from_options(options)))
    if hasattr(model, "layers") and callable(model):
        from migrate.sources import keras_model

        return keras_model.from_model(model, options)
    raise InputError(
        f"a {type(model).__name__} is no model.", "Pass a path, a GraphDef, a tf.function or a Keras model."
    )


def specs_from_options(options: Options) -> dict[str, tf.TensorSpec]:
    """For a model that declares no inputs: the given shapes, with the types of the data, or float32."""
    ranges = {engine_name(name): given for name, given in options.input_ranges().items() if given is not None}
    if not ranges:
        raise InputError(
            "the model declares no inputs.", "Give each argument's shape, as in inputs={'x': (1, 224, 224, 3)}."
        )
    data = options.data[0] if isinstance(options.data, list | tuple) and options.data else options.data
    types = {name: np.asarray(value).dtype for name, value in data.items()} if isinstance(data, Mapping) else {}
    return {
        name: tf.TensorSpec(
            [None if size < 0 else size for size in given.open_shape], types.get(name, np.float32), name
        )
        for name, given in ranges.items()
    }


def _frozen(function: Any) -> tuple[v1.GraphDef, list[Any], list[Any]]:
    """The graph, and the tensors that it takes and gives."""
    settings = {"lower_control_flow": False, "aggressive_inlining": True}
    if sum(variable.shape.num_elements() * variable.dtype.size for variable in function.variables) <= LARGEST_INLINE:
        frozen = freezer.convert_variables_to_constants_v2(function, **settings)
        return frozen.graph.as_graph_def(), frozen.inputs, frozen.outputs
    # That call's first half. Its second loads the graph, which protobuf cannot carry above 2 GB.
    graph, _ = freezer._replace_variables_by_constants(freezer._FunctionConverterDataInEager(function, **settings))
    return graph, function.inputs, function.outputs


def from_function(kind: str, function: Any, keep_alive: object = None) -> Source:
    """Freeze a concrete function. Its inputs and outputs keep the names that its callers use."""
    try:
        graph, fed, computed = _frozen(function)
    except (tf.errors.OpError, ValueError, KeyError) as error:
        raise ConversionError(f"TensorFlow cannot freeze the model: {first_line(error)}") from error
    placeholders = [tensor for tensor in fed if tensor.dtype != tf.resource]
    positional, by_keyword = function.structured_input_signature
    specs = [spec for spec in tf.nest.flatten((positional, by_keyword)) if isinstance(spec, tf.TensorSpec)]
    keyed = {id(spec): key for key, spec in by_keyword.items()}
    inputs = {
        keyed.get(id(s)) or s.name or engine_name(t.name): t.name for s, t in zip(specs, placeholders, strict=False)
    }
    results = function.structured_outputs
    is_plain_dict = isinstance(results, Mapping) and len(results) == len(computed)
    names = sorted(results) if is_plain_dict else [f"output_{index}" for index in range(len(computed))]

    def original(feed: Tensors) -> Tensors:
        assert keep_alive is None or keep_alive  # A loaded model owns the variables that its functions read.
        values = iter(feed[name] for name in inputs)
        with eager_mode(), tf.device("/CPU:0"):
            args, kwargs = tf.nest.map_structure(
                lambda s: tf.constant(next(values), s.dtype) if isinstance(s, tf.TensorSpec) else s,
                (positional, by_keyword),
            )
            found = [value for value in tf.nest.flatten(function(*args, **kwargs)) if value is not None]
        return {name: np.asarray(value) for name, value in zip(names, found, strict=True)}

    outputs = {name: tensor.name for name, tensor in zip(names, computed, strict=True)}
    return Source(kind, graph, inputs, outputs, original=original)
