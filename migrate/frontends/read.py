"""From whatever the user names to a `Model`: one reader per format."""

from __future__ import annotations

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from migrate.bundle.folder import sha256
from migrate.errors import InputError
from migrate.events import Log
from migrate.frontends.detect import detect
from migrate.frontends.keras_parts import keras_parts
from migrate.frontends.model import Model
from migrate.frontends.uff.graph import UffGraph
from migrate.options import Options


def identify(model: Any, options: Options) -> dict[str, str]:
    """Return the name, format and hash of a model's files or bytes. A live model has them once it is read."""
    if isinstance(model, bytes):
        return {"name": "bytes", "format": "uff", "sha256": hashlib.sha256(model).hexdigest()}
    if not isinstance(model, str | os.PathLike):
        return {}
    kind, path = detect(Path(model))
    return {
        "name": Path(model).resolve().name,
        "format": kind,
        "sha256": sha256(model_files(kind, path)),
        "path": os.path.abspath(model),
        **({"signature": options.signature} if options.signature else {}),
    }


def read(model: Any, options: Options, log: Log) -> Model:
    with ThreadPoolExecutor(1) as beside:  # Hashing takes as long as parsing.
        origin = beside.submit(identify, model, options)
        opened, found = _open(model, options, log)
    opened.origin = {**origin.result(), **found}
    return opened


def _open(model: Any, options: Options, log: Log) -> tuple[Model, dict[str, str]]:
    """Return the model, and what reading it has added to its origin."""
    kind, path = detect(Path(model)) if isinstance(model, str | os.PathLike) else ("live", None)
    if kind.startswith("uff") or isinstance(model, bytes | UffGraph):
        from migrate.frontends.uff.file import read_uff
        from migrate.frontends.uff.model import UffModel

        graph = model if isinstance(model, UffGraph) else read_uff(path or model, kind == "uff_text")
        uff = UffModel(graph, options, log)
        uff.open_frozen(read)
        return uff, {f"reference_{key}": value for key, value in (uff.frozen.origin if uff.frozen else {}).items()}
    if options.reference is not None or options.plugins:
        raise InputError(
            "--reference and --plugin are for UFF files only.", "Leave them out: any other model is its own reference."
        )
    if kind == "onnx":
        from migrate.frontends.onnx_file import OnnxModel

        assert path is not None
        return OnnxModel(path, options, log), {}

    from migrate.frontends.ssd.bindings import ROWS, with_old_bindings
    from migrate.frontends.tensorflow.prepare import prepare
    from migrate.frontends.tensorflow.readers import formats

    source = formats.read(kind, model if path is None else path, options, log)
    found = {"format": source.kind}
    if path is None:
        digest = hashlib.sha256()
        for part in (*source.graph.node, source.graph.library):  # The whole may be too large for one message.
            digest.update(part.SerializeToString(deterministic=True))
        for value in source.load(list(source.variable_names)).values() if source.load else ():
            digest.update(value.tobytes())
        found |= {"name": type(model).__name__, "sha256": digest.hexdigest()}
    wants_old_bindings = options.io_layout == "uff" or ROWS in options.output_names()
    return (with_old_bindings if wants_old_bindings else prepare)(source, options, log), found


def model_files(kind: str, path: Path) -> list[Path]:
    """Return the files that make up a model, in a fixed order."""
    if kind == "saved_model":
        return sorted([*path.glob("saved_model.pb*"), *path.glob("variables/variables.*")])
    if kind == "keras":
        return [part for part in keras_parts(path) if part]
    parts = tuple(f"{path.stem}{ending}" for ending in (".index", ".data-") if path.suffix == ".meta")
    return [path, *sorted(other for other in path.parent.iterdir() if other.name.startswith(parts))]
