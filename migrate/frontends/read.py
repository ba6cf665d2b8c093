"""From whatever the user names to a `Model`: one reader per format."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from migrate.bundle.folder import sha256
from migrate.errors import InputError
from migrate.events import Journal
from migrate.frontends.detect import detect
from migrate.frontends.uff.graph import UffGraph
from migrate.options import Options

if TYPE_CHECKING:
    from migrate.frontends.model import Model
    from migrate.frontends.tensorflow.source import Source


def read(model: Any, options: Options, journal: Journal) -> Model:
    kind, path = detect(Path(model)) if isinstance(model, str | os.PathLike) else ("live", None)
    if path is not None:
        journal.report.model = {
            "name": Path(model).resolve().name,
            "format": kind,
            "sha256": sha256(model_files(kind, path)),
            "path": os.path.abspath(model),
            **({"signature": options.signature} if options.signature else {}),
        }
    if kind.startswith("uff") or isinstance(model, bytes | UffGraph):
        from migrate.frontends.uff.model import open_uff

        return open_uff(model if path is None else path, kind == "uff_text", options, journal)
    if options.reference is not None or options.plugins:
        raise InputError(
            "--reference and --plugin are for UFF files only.", "Leave them out: any other model is its own reference."
        )
    if kind == "onnx":
        from migrate.frontends.onnx_file import OnnxModel

        assert path is not None
        return OnnxModel(path, options, journal)

    from migrate.frontends.tensorflow.prepare import prepare

    source = _read_tensorflow(kind, model if path is None else path, options, journal)
    if path is None:
        digest = hashlib.sha256()
        for part in (*source.graph.node, source.graph.library):  # The whole may be too large for one message.
            digest.update(part.SerializeToString(deterministic=True))
        for value in source.load(list(source.variable_names)).values() if source.load else ():
            digest.update(value.tobytes())
        journal.report.model = {"name": type(model).__name__, "format": source.kind, "sha256": digest.hexdigest()}
    journal.report.model["format"] = source.kind
    return prepare(source, options, journal)


def model_files(kind: str, path: Path) -> list[Path]:
    """The files that make up a model, in a fixed order."""
    if kind == "saved_model":
        return sorted([*path.glob("saved_model.pb*"), *path.glob("variables/variables.*")])
    stem = path.name.removesuffix(".meta")
    parts = (f"{stem}.index", f"{stem}.data-")
    return [
        path,
        *sorted(other for other in path.parent.iterdir() if path.suffix == ".meta" and other.name.startswith(parts)),
    ]


def _read_tensorflow(kind: str, model: Any, options: Options, journal: Journal) -> Source:
    from migrate.frontends.tensorflow import checkpoint, graphdef, keras_model, live, saved_model

    if kind == "saved_model":
        return saved_model.read(model, options, journal)
    if kind == "checkpoint":
        return checkpoint.read(model)
    if kind == "keras":
        return keras_model.read(model, options)
    if kind == "live":
        return live.read(model, options)
    return graphdef.read(model, text=kind == "graphdef_text")
