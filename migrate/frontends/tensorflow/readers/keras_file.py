"""Keras files of every version: .keras, .h5, or an architecture in JSON with its weights beside it."""

from __future__ import annotations

import importlib
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py

from migrate.errors import InputError, MigrateError, first_line
from migrate.events import Log
from migrate.frontends.keras_parts import keras_parts, read_architecture
from migrate.frontends.tensorflow.library import eager_mode, tf
from migrate.frontends.tensorflow.readers.keras_model import from_model
from migrate.frontends.tensorflow.readers.lambdas.layers import layers_in, replace_lambdas
from migrate.frontends.tensorflow.readers.old_keras.weight_paths import write_renamed
from migrate.frontends.tensorflow.safety import keras_files
from migrate.frontends.tensorflow.source import Source
from migrate.options import Options

WEIGHTS = "model.weights.h5"
STATE_BACKEND = "python -c \"import h5py; h5py.File('COPY.h5', 'a').attrs['backend'] = '{}'\""


@dataclass(frozen=True)
class _Saved:
    config: Any
    version: str
    backend: str | None
    weights: Path
    group: str | None
    """Where an HDF5 file has its layers' groups. None for the weights of a .keras file, in it or on their own."""

    @property
    def numbers(self) -> tuple[int, ...]:
        """Return the version. Keras 3 was first released as keras-core 0.1."""
        numbers = tuple(map(int, re.findall(r"\d{1,4}", self.version)[:3]))
        return (3,) if numbers[:1] == (0,) and self.group is None else numbers


def read(path: Path, options: Options, log: Log) -> Source:
    saved = _open(path, log)
    as_saved = json.dumps(saved.config)
    for layer in list(layers_in(saved.config)):  # Losses, metrics and optimisers may come from any library.
        layer.pop("compile_config", None)
    with tempfile.TemporaryDirectory() as folder, eager_mode(), tf.device("/CPU:0"), _explained(path):
        functions = replace_lambdas(saved.config, saved.numbers, options, log)
        objects, altered = {**(options.custom_objects or {}), **functions}, tuple[str, ...]()
        if saved.numbers >= (3,):
            from migrate.frontends.tensorflow.readers.old_keras import keras_3

            objects |= keras_3.update(saved.config, saved.numbers, objects)
        if not options.allow_code:
            keras_files.check_keras(saved.weights, saved.config, functions)
        if saved.numbers < (3,) and saved.group is not None:
            model, altered = _load_keras_2(saved, Path(folder), objects, log)
        else:
            package = importlib.import_module("keras" if saved.numbers >= (3,) else "tf_keras")
            file = _as_one_file(saved, Path(folder), json.dumps(saved.config) != as_saved)
            model = package.models.load_model(file, objects, compile=False, safe_mode=not options.allow_code)
    return replace(from_model(model, options), altered=altered)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except MigrateError:
        raise
    except Exception as error:  # Keras reports a bad file with any of a dozen types.
        if unknown := re.search(r"(?:Could not locate \w+|Unknown \w+(?: \w+)?:) '([^']+)'", str(error)):
            name = unknown[1].rpartition(">")[2]
            raise InputError(
                f"{path} uses {name!r}, whose code is not in the file.",
                f"Give it in Python:  migrate.convert(MODEL, custom_objects={{{name!r}: {name}}})",
                "Or export a SavedModel from your program, which needs no code.",
            ) from error
        advice = "If it has layers of your own, give them in Python:  migrate.convert(MODEL, custom_objects={...})"
        raise InputError(f"Keras cannot load {path}: {first_line(error)}", advice) from error


def _load_keras_2(saved: _Saved, folder: Path, own: Mapping[str, Any], log: Log) -> tuple[Any, tuple[str, ...]]:
    """Return the model, and what the verdict must say of it."""
    from migrate.frontends.tensorflow.readers.old_keras import drift, network, removed  # tf-keras is slow to import.

    is_keras_1 = saved.numbers < (2,)
    with h5py.File(saved.weights, "r") as file:
        root = file[saved.group]
        on_theano = saved.backend == "theano"
        if is_keras_1 and saved.backend is None:
            on_theano = _was_on_theano(saved.config, network.weight_names(root), log)
        objects = drift.classes_of(saved.config, saved.version, on_theano, log) | dict(own)
        altered = (f"translated from Keras {saved.version}{' on Theano' * on_theano}",)
        if not is_keras_1:
            drift.restore_defaults(saved.config)
        if is_keras_1 or any(map(removed.maker_of, layers_in(saved.config))):
            return network.Builder(saved.config, root, is_keras_1, objects).build(), altered
    model = importlib.import_module("tf_keras").models.load_model(_as_one_file(saved, folder, True), objects, False)
    return model, altered if on_theano else ()


def _was_on_theano(config: Any, names: list[str], log: Log) -> bool:
    """Keras 1 did not save its backend, but only TensorFlow's variables have names that end in ":0".

    A file in TensorFlow's own order of axes may since have been run on TensorFlow, whose results a migration keeps.
    """
    if any(name.endswith(":0") for name in names) or not any(
        re.search("onvolution|(Max|Average)Pooling[123]D", str(layer["class_name"])) for layer in layers_in(config)
    ):
        return False
    on_theano = '"dim_ordering": "th"' in json.dumps(config)
    taken, other = ("Theano", "TensorFlow") if on_theano else ("TensorFlow", "Theano")
    log.warn(
        "Its weights' names show that the file was saved on Theano, which turns kernels round. By its order of axes, "
        f"it is read as Keras on {taken} runs it. If your application ran it on {other}, which gives other values, "
        f"convert a copy after:  {STATE_BACKEND.format(other.lower())}"
    )
    return on_theano


def _as_one_file(saved: _Saved, folder: Path, is_changed: bool) -> Path:
    """Return a file that Keras can load: it goes by the suffix, and takes the configuration from nowhere else."""
    if saved.group is not None:
        with h5py.File(file := folder / "model.h5", "w") as root, h5py.File(saved.weights, "r") as weights:
            root.attrs.update(model_config=json.dumps(saved.config), keras_version=saved.version)
            root.copy(weights[saved.group], "model_weights")
        return file
    file, renamed, is_archive = folder / "model.keras", folder / WEIGHTS, zipfile.is_zipfile(saved.weights)
    if not is_archive:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("config.json", json.dumps(saved.config))
            archive.writestr("metadata.json", json.dumps({"keras_version": saved.version}))
            archive.write(renamed if write_renamed(saved.weights, renamed) else saved.weights, WEIGHTS)
        return file
    with zipfile.ZipFile(saved.weights) as old:
        if saved.numbers < (3, 1) and WEIGHTS in old.namelist():
            with old.open(WEIGHTS) as source:
                is_changed |= write_renamed(source, renamed)
        if not is_changed:
            file.symlink_to(saved.weights.resolve())
            return file
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("config.json", json.dumps(saved.config))
            for name in sorted(set(old.namelist()) - {"config.json"}):
                source = renamed.open("rb") if name == WEIGHTS and renamed.exists() else old.open(name)
                with source, archive.open(name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)
    return file


def _open(path: Path, log: Log) -> _Saved:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                config, metadata = (json.loads(archive.read(name)) for name in ("config.json", "metadata.json"))
            return _Saved(config, str(metadata["keras_version"]), None, path, None)
        architecture, weights = keras_parts(path)
        with h5py.File(weights, "r") as file:
            stated = {key: _text(file.attrs[key]) for key in ("keras_version", "backend") if key in file.attrs}
            group = "model_weights" if "model_weights" in file else None if "layers" in file and "vars" in file else "/"
            config = read_architecture(architecture) if architecture else json.loads(file.attrs["model_config"])
    except (OSError, ValueError, KeyError, RecursionError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is cut short or damaged: {first_line(error)}", "Copy or download it again."
        ) from error
    if architecture is not None:
        log.note(f"The architecture comes from {architecture.name}, and the weights from {weights.name}.")
        stated = {key: str(config.pop(key)) for key in ("keras_version", "backend") if key in config} | stated
    is_keras_1 = re.search(r'"(nb_filter|W_constraint|inner_init)"', json.dumps(config))
    version = stated.get("keras_version", "1" if is_keras_1 else "2" if group else "3")
    return _Saved(config, version, stated.get("backend"), weights, group)


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
