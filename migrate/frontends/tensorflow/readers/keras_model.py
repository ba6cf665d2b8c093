"""Keras 3 and Keras 2 models, from .keras and .h5 files or live."""

from __future__ import annotations

import importlib
import json
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py

from migrate.errors import ConversionError, InputError, first_line
from migrate.frontends.tensorflow.library import eager_mode, tf
from migrate.frontends.tensorflow.readers.function import from_function, specs_from_options
from migrate.frontends.tensorflow.safety import keras_files
from migrate.frontends.tensorflow.source import Source
from migrate.options import Options


def read(path: Path, options: Options) -> Source:
    config, version, suffix = _configuration(path)
    if not options.allow_code:
        keras_files.check_keras(path, config)
    problems = []
    with tempfile.TemporaryDirectory() as folder, eager_mode(), tf.device("/CPU:0"):
        named = path if path.suffix == suffix else shutil.copy(path, f"{folder}/model{suffix}")  # Keras goes by it.
        for package in ("keras",) if version.startswith("3") else ("tf_keras", "keras"):
            try:
                model = importlib.import_module(package).models.load_model(
                    named, compile=False, safe_mode=not options.allow_code
                )
            except Exception as error:  # Keras reports a bad file with any of a dozen types.
                problems.append(f"{package}: {first_line(error)}")
            else:
                return from_model(model, options)
    advice = "If it has layers of your own, load it in Python and pass the model to migrate.convert."
    raise InputError(f"Keras cannot load {path}.", *problems, advice)


def _configuration(path: Path) -> tuple[Any, str, str]:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                config, metadata = (json.loads(archive.read(name)) for name in ("config.json", "metadata.json"))
            return config, metadata["keras_version"], ".keras"
        with h5py.File(path, "r") as file:
            if "model_config" not in file.attrs:
                raise InputError(
                    f"{path} holds weights but no model.", "Save it with model.save(), not model.save_weights()."
                )
            config, version = json.loads(file.attrs["model_config"]), file.attrs.get("keras_version", "2")
        return config, version.decode() if isinstance(version, bytes) else version, ".h5"
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is cut short or damaged: {first_line(error)}", "Copy or download it again."
        ) from error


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
