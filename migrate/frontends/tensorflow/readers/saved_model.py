"""SavedModels of TensorFlow 1 and 2."""

from __future__ import annotations

from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from migrate.errors import InputError, first_line, suggest
from migrate.events import Log
from migrate.frontends.detect import decode
from migrate.frontends.model import engine_name
from migrate.frontends.tensorflow.analysis.order import run_order
from migrate.frontends.tensorflow.graph import Ref, TfGraph
from migrate.frontends.tensorflow.library import eager_mode, tf, v1
from migrate.frontends.tensorflow.readers import checkpoint, function
from migrate.frontends.tensorflow.safety import allowed, loading
from migrate.frontends.tensorflow.source import Source
from migrate.frontends.tensorflow.variables import UPDATE
from migrate.options import Options


def read(folder: Path, options: Options, log: Log) -> Source:
    meta, count = _inference_graph(folder, options.signature, log)
    key = _choose_signature(meta, options.signature, log)
    if key is None or not meta.HasField("object_graph_def"):
        source = checkpoint.with_variables("saved_model", meta, str(folder / "variables" / "variables"))
        if key is not None:
            signature = meta.signature_def[key]
            source.outputs = {info.name: info.name for _, info in sorted(signature.outputs.items())}
            source.aliases = {name: info.name for name, info in (*signature.inputs.items(), *signature.outputs.items())}
        return source

    if not options.allow_code:
        loading.check_saved_model(folder, meta, count)
    with eager_mode(), tf.device("/CPU:0"):
        try:
            loaded = tf.saved_model.load(str(folder), tags=list(meta.meta_info_def.tags))
        except (tf.errors.OpError, OSError, ValueError, RuntimeError, IndexError) as error:
            raise InputError(
                f"cannot load {folder}: {first_line(error)}", "Copy the whole folder again, with variables/."
            ) from error
        source = function.from_function("saved_model", loaded.signatures[key], keep_alive=loaded)
    signature = meta.signature_def[key]
    for side, tensors in ((signature.inputs, source.inputs), (signature.outputs, source.outputs)):
        source.aliases |= {engine_name(info.name): tensors[name] for name, info in side.items() if name in tensors}
    return source


def _inference_graph(folder: Path, signature: str | None, log: Log) -> tuple[v1.MetaGraphDef, int]:
    """Return the graph that is meant for inference, and how many graphs the file has."""
    binary = folder / "saved_model.pb"
    try:
        if binary.exists():
            saved = SavedModel.FromString(binary.read_bytes())
        else:
            saved = text_format.Parse(decode((folder / "saved_model.pbtxt").read_bytes()), SavedModel())
        graphs = list(saved.meta_graphs)
        chosen = graphs[0] if len(graphs) == 1 else min(graphs, key=lambda meta: _preference(meta, signature))
    except (DecodeError, text_format.ParseError, ValueError) as error:
        raise InputError(f"the graph in {folder} is cut short or damaged.", "Copy the folder again.") from error
    if len(graphs) > 1:
        tags = ", ".join(sorted(chosen.meta_info_def.tags))
        log.note(f"Of the {len(graphs)} graphs, using the one {f'tagged {tags}' if tags else 'without tags'}.")
    return chosen, len(graphs)


def _preference(meta: v1.MetaGraphDef, signature: str | None) -> tuple[object, ...]:
    """Rank a graph, lowest if it is meant for inference: by its tags, and else by how little training it does."""
    tags, graph = sorted(meta.meta_info_def.tags), TfGraph.of(meta.graph_def)
    signatures = [value for key, value in meta.signature_def.items() if not key.startswith("__")]
    ends = [Ref.parse(info.name) for value in signatures for info in value.outputs.values()]
    run = [node.proto for node in run_order(graph, ends)] if ends else meta.graph_def.node
    training = sum(map(_is_training_op, allowed.called_nodes(v1.GraphDef(node=run, library=meta.graph_def.library))))
    lacks_signature = signature is not None and signature not in meta.signature_def
    by_tags = "train" in tags, "serve" not in tags, "eval" in tags
    return lacks_signature, by_tags, not signatures, training, len(tags), tags


def _is_training_op(node: v1.NodeDef) -> bool:
    if node.op.startswith("FusedBatchNorm"):
        return "is_training" not in node.attr or bool(node.attr["is_training"].b)
    return "Random" in node.op or bool(UPDATE.fullmatch(node.op))


def _choose_signature(meta: v1.MetaGraphDef, wanted: str | None, log: Log) -> str | None:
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
        log.note(f"Using signature {key!r}; --signature chooses another. {listed}")
    return key
