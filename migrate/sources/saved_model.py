"""SavedModels of TensorFlow 1 and 2."""

from __future__ import annotations

from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from migrate.errors import InputError, first_line, suggest
from migrate.options import Options
from migrate.report.journal import Journal
from migrate.sources import checkpoint, live, safety
from migrate.sources.detect import decode
from migrate.sources.source import Source
from migrate.sources.tensorflow import eager_mode, tf, v1


def read(folder: Path, options: Options, journal: Journal) -> Source:
    meta = _serving_graph(folder)
    key = _choose_signature(meta, options.signature, journal)
    if key is None or not meta.HasField("object_graph_def"):
        source = checkpoint.with_variables("saved_model", meta, str(folder / "variables" / "variables"))
        if key is not None:
            signature = meta.signature_def[key]
            source.outputs = {info.name: info.name for _, info in sorted(signature.outputs.items())}
            source.aliases = {name: info.name for name, info in (*signature.inputs.items(), *signature.outputs.items())}
        return source

    if not options.allow_code:  # Loading runs the graph's initialisers. Only its own save function may write files.
        functions = [f for f in meta.graph_def.library.function if "_traced_save_" not in f.signature.name]
        for node in filter(safety.has_side_effect, (node for function in functions for node in function.node_def)):
            raise safety.unsafe(f"node {node.name!r} ({node.op}) would write files or run Python")
        restoring = [
            info.name.partition(":")[0]
            for k, s in meta.signature_def.items()
            if "init_op" in k
            for info in s.outputs.values()
        ]
        safety.refuse_side_effects(v1.graph_util.extract_sub_graph(meta.graph_def, restoring))
    with eager_mode(), tf.device("/CPU:0"):
        try:
            loaded = tf.saved_model.load(str(folder), tags=list(meta.meta_info_def.tags))
        except (tf.errors.OpError, OSError, ValueError, RuntimeError, IndexError) as error:
            raise InputError(
                f"cannot load {folder}: {first_line(error)}", "Copy the whole folder again, with variables/."
            ) from error
        source = live.from_function("saved_model", loaded.signatures[key], keep_alive=loaded)
    for side, tensors in (
        (meta.signature_def[key].inputs, source.inputs),
        (meta.signature_def[key].outputs, source.outputs),
    ):
        source.aliases.update(
            {info.name.removesuffix(":0"): tensors[name] for name, info in side.items() if name in tensors}
        )
    return source


def _serving_graph(folder: Path) -> v1.MetaGraphDef:
    binary = folder / "saved_model.pb"
    try:
        if binary.exists():
            saved = SavedModel.FromString(binary.read_bytes())
        else:
            saved = text_format.Parse(decode((folder / "saved_model.pbtxt").read_bytes()), SavedModel())
        return min(
            saved.meta_graphs,
            key=lambda meta: (list(meta.meta_info_def.tags) != ["serve"], "serve" not in meta.meta_info_def.tags),
        )
    except (DecodeError, text_format.ParseError, ValueError) as error:
        raise InputError(f"the graph in {folder} is cut short or damaged.", "Copy the folder again.") from error


def _choose_signature(meta: v1.MetaGraphDef, wanted: str | None, journal: Journal) -> str | None:
    keys = sorted(key for key in meta.signature_def if not key.startswith("__"))
    listed = f"It has: {', '.join(keys) or 'none'}."
    if wanted is not None and wanted not in keys:
        raise InputError(f"the SavedModel has no signature {wanted!r}.", suggest(wanted, keys), listed)
    if wanted is None and "serving_default" not in keys and len(keys) > 1:
        raise InputError(
            "the SavedModel has several signatures and no default.", listed, "Choose one with --signature."
        )
    if not keys and meta.HasField("object_graph_def"):
        raise InputError(
            "the SavedModel has no signature.", "Save it again with tf.saved_model.save(..., signatures=...)."
        )
    key = wanted or ("serving_default" if "serving_default" in keys else next(iter(keys), None))
    if wanted is None and len(keys) > 1:
        journal.note(f"Using signature {key!r}; --signature chooses another. {listed}")
    return key
