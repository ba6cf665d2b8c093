"""SavedModels of TensorFlow 1 and 2."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from migrate.errors import InputError, first_line, suggest
from migrate.events import Log
from migrate.frontends.alternatives import AmbiguousError, Choice
from migrate.frontends.detect import decode
from migrate.frontends.model import engine_name
from migrate.frontends.tensorflow.analysis.order import run_order
from migrate.frontends.tensorflow.graph import Ref, TfGraph
from migrate.frontends.tensorflow.library import eager_mode, tf, v1
from migrate.frontends.tensorflow.nodes import with_nodes
from migrate.frontends.tensorflow.readers import checkpoint, features, function, methods, tables, tf_trt, type_specs
from migrate.frontends.tensorflow.safety import allowed, loading
from migrate.frontends.tensorflow.source import Source
from migrate.options import Options

DEFAULTS = ("serving_default", "default", "__call__")
"""What TensorFlow Serving calls, and what Hub does in TensorFlow 1 and 2."""


def read(folder: Path, options: Options, log: Log) -> Source:
    meta, count = _inference_graph(folder, options.signature, log)
    key = _choose_signature(meta, options.signature, log)
    if key is None or not meta.HasField("object_graph_def"):
        tables.embed_vocabularies(meta.graph_def, folder)
        source = checkpoint.with_variables("saved_model", meta, str(folder / "variables" / "variables"))
        if key is not None:
            signature = meta.signature_def[key]
            source.outputs = {name: name for name in _numeric_outputs(signature, options, log)}
            source.aliases = {name: info.name for name, info in (*signature.inputs.items(), *signature.outputs.items())}
            if [info.dtype for info in signature.inputs.values()] == [tf.string]:
                (records,) = signature.inputs.values()
                features.features_as_inputs(source, Ref.parse(records.name), options, log)
        return source

    if is_rewritten := tf_trt.is_in(meta.graph_def):
        tf_trt.restore_segments(meta.graph_def, log)
    is_rewritten |= type_specs.replace_unknown(meta.object_graph_def)
    if not options.allow_code:
        loading.check_saved_model(folder, meta, count)
    with eager_mode(), tf.device("/CPU:0"):
        loaded = _load(folder, meta, is_rewritten)
        if key not in meta.signature_def:
            return function.from_function("saved_model", methods.for_inference(loaded, key, options, log), loaded)
        source = function.from_function("saved_model", loaded.signatures[key], keep_alive=loaded)
    signature = meta.signature_def[key]
    for side, tensors in ((signature.inputs, source.inputs), (signature.outputs, source.outputs)):
        source.aliases |= {engine_name(info.name): tensors[name] for name, info in side.items() if name in tensors}
    return source


def _numeric_outputs(signature: Any, options: Options, log: Log) -> list[str]:
    """List a signature's tensors without the strings, such as the class names of an Estimator, unless all are."""
    outputs = dict(sorted(signature.outputs.items()))
    texts = [key for key, info in outputs.items() if info.dtype == tf.string]
    if not texts or len(texts) == len(outputs):
        return [info.name for info in outputs.values()]
    if not options.output_names():
        log.note(f"An engine cannot give strings, so these outputs are left out: {', '.join(texts)}.")
    return [info.name for key, info in outputs.items() if key not in texts]


def _load(folder: Path, meta: v1.MetaGraphDef, is_changed: bool) -> Any:
    """Load the model. TensorFlow takes only a folder, so a changed graph gets one that links to the other files."""
    with tempfile.TemporaryDirectory() as scratch:
        if is_changed:
            for node in meta.object_graph_def.nodes:
                if node.HasField("resource"):
                    node.resource.device = ""
            saved = SavedModel(saved_model_schema_version=1, meta_graphs=[meta])
            Path(scratch, "saved_model.pb").write_bytes(saved.SerializeToString())
            for name in ("variables", "assets"):
                Path(scratch, name).symlink_to(folder.resolve() / name)
        try:
            return tf.saved_model.load(scratch if is_changed else str(folder), tags=list(meta.meta_info_def.tags))
        except (tf.errors.OpError, OSError, ValueError, RuntimeError, IndexError) as error:
            raise InputError(
                f"cannot load {folder}: {first_line(error)}", "Copy the whole folder again, with variables/."
            ) from error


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
    training = sum(map(methods.is_training_op, allowed.called_nodes(with_nodes(meta.graph_def, run))))
    lacks_signature = signature is not None and signature not in meta.signature_def
    by_tags = "train" in tags, "serve" not in tags, "eval" in tags
    return lacks_signature, by_tags, not signatures, training, len(tags), tags


def _takes_samples(signature: Any) -> bool:
    """Tell a model's signature from those that give a step count, metadata or a first state for a batch size."""
    shapes = (info.tensor_shape for info in signature.inputs.values())
    return bool(signature.outputs) and any(shape.dim or shape.unknown_rank for shape in shapes)


def _choose_signature(meta: v1.MetaGraphDef, wanted: str | None, log: Log) -> str | None:
    """Return a signature's key, or else a method's name. A graph of TensorFlow 1 may have neither."""
    signatures, traced = sorted(key for key in meta.signature_def if not key.startswith("__")), methods.names_in(meta)
    keys = signatures or traced
    listed = f"It has: {', '.join(keys) or 'none'}."
    if wanted is not None and wanted not in (*signatures, *traced):
        raise InputError(f"the SavedModel has no signature {wanted!r}.", suggest(wanted, keys), listed)
    key = wanted or next((key for key in DEFAULTS if key in keys), None)
    networks = [name for name in signatures if _takes_samples(meta.signature_def[name])]
    key = key or (networks[0] if len(networks) == 1 else None)
    if key is None and len(keys) > 1:
        raise AmbiguousError(
            "the SavedModel has several signatures and no default.", listed, "Choose one with --signature."
        ).among([Choice(signature=name) for name in networks or keys])
    if not keys and meta.HasField("object_graph_def"):
        raise InputError("the SavedModel has no signature, and no method that was traced.", methods.SAVE_AGAIN)
    key = key or next(iter(keys), None)
    if wanted is None and len(keys) > 1:
        log.note(f"Using signature {key!r}; --signature chooses another. {listed}")
    return key
