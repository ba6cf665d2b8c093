"""Pair a Keras architecture in JSON with its weights, as `to_json` and `save_weights` leave them in one folder."""

from __future__ import annotations

import json
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from migrate.errors import InputError
from migrate.frontends.packed import MOST_TEXT, check_packed

MODELS = ("Sequential", "Model", "Functional")


def read_architecture(path: Path) -> Any:
    """Read the JSON, which people often pass through `json.dump` once more."""
    config = json.loads(path.read_bytes())
    return json.loads(config) if isinstance(config, str) else config


def is_architecture(path: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        return path.stat().st_size < MOST_TEXT and read_architecture(path).get("class_name") in MODELS
    return False


def _is_only_weights(path: Path) -> bool:
    import h5py

    with suppress(OSError), h5py.File(path, "r") as file:
        return "model_config" not in file.attrs
    return False


def keras_parts(path: Path) -> tuple[Path | None, Path]:
    """Return the architecture, or None if the model is one file, and the file with the weights."""
    with path.open("rb") as file:
        is_binary = file.read(4).startswith((b"\x89HDF", b"PK"))
    if is_binary and not _is_only_weights(path):
        return None, path
    suffixes = (".json",) if is_binary else (".h5", ".hdf5")
    files = [file for file in sorted(path.parent.iterdir()) if file.suffix.lower() in suffixes and file.is_file()]
    files = list(filter(is_architecture, files)) if is_binary else [f for f in files if not zipfile.is_zipfile(f)]
    stem = path.stem.removesuffix(".weights")
    fitting = [file for file in files if file.stem.removesuffix(".weights") == stem] or files
    if len(fitting) != 1:
        has, lacks = ("weights", "model") if is_binary else ("an architecture", "weights")
        choice = f"It may belong to {', '.join(file.name for file in fitting[:5])}. " * bool(fitting)
        raise InputError(
            f"{path} holds {has} but no {lacks}.",
            f"{choice}Put its {'architecture' if is_binary else 'weights'} beside it as {stem}{suffixes[0]}, "
            "or save the model whole with model.save().",
        )
    if not is_binary:
        check_packed(fitting[0])
    return (fitting[0], path) if is_binary else (path, fitting[0])
