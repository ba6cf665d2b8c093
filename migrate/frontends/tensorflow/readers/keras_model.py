"""Trace a model of Keras 2 or 3."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from migrate.errors import ConversionError, first_line
from migrate.frontends.tensorflow.library import eager_mode, tf
from migrate.frontends.tensorflow.readers.function import from_function, specs_from_options
from migrate.frontends.tensorflow.source import Source
from migrate.options import Options


def from_model(model: Any, options: Options) -> Source:
    try:
        declared = list(model.inputs)
    except (AttributeError, TypeError, ValueError):  # A subclassed model has no symbolic inputs.
        declared = []
    names = getattr(model, "input_names", None) or [tensor.name for tensor in declared]
    specs = [tf.TensorSpec(t.shape, t.dtype, name) for t, name in zip(declared, names, strict=False)]
    structure = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))
    specs = specs or list(specs_from_options(options).values())

    def call(*tensors: Any) -> Mapping[str, Any]:
        given = list(tensors) if len(tensors) > 1 else tensors[0]
        if isinstance(structure, Mapping):
            given = tf.nest.pack_sequence_as(structure, tensors)
        results = model(given, training=False)
        if isinstance(results, Mapping):
            return results
        flat = tf.nest.flatten(results)
        known = list(getattr(model, "output_names", None) or ())
        keys = known if len(set(known)) == len(flat) else [f"output_{i}" for i in range(len(flat))]
        return dict(zip(keys, flat, strict=True))

    with eager_mode(), tf.device("/CPU:0"):
        try:
            function = tf.function(call, autograph=False).get_concrete_function(*specs)
        except Exception as error:  # The model's own code runs here.
            raise ConversionError(f"the Keras model cannot be traced by TensorFlow: {first_line(error)}") from error
        return from_function("keras", function, keep_alive=model)
