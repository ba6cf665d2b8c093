"""TensorFlow 1 checkpoints: a .meta graph with its variables beside it."""

from __future__ import annotations

from pathlib import Path

from google.protobuf.message import DecodeError

from migrate.errors import InputError, first_line
from migrate.sources.safety import refuse_side_effects
from migrate.sources.source import Source
from migrate.sources.tensorflow import session, tf, v1

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")


def read(path: Path) -> Source:
    try:
        meta = v1.MetaGraphDef.FromString(path.read_bytes())
    except DecodeError as error:
        raise InputError(f"{path} is cut short or damaged.", "Copy it again.") from error
    return with_variables("checkpoint", meta, str(path).removesuffix(".meta"))


def with_variables(kind: str, meta: v1.MetaGraphDef, prefix: str) -> Source:
    """A graph whose variables are read from a checkpoint once it is known which outputs are wanted."""

    def freeze(outputs: list[str]) -> v1.GraphDef:
        for node in meta.graph_def.node:
            node.attr.pop("_class", None)
            node.device = ""
        needed = v1.graph_util.extract_sub_graph(meta.graph_def, outputs)
        if not any(node.op in VARIABLES for node in needed.node):
            return meta.graph_def
        restore = meta.saver_def.restore_op_name.partition(":")[0]
        if not restore or not (Path(f"{prefix}.index").exists() or Path(prefix).is_file()):
            raise InputError(
                f"the model's weights are missing: there is no {prefix}.index.", "Put the .index and .data files back."
            )
        refuse_side_effects(v1.graph_util.extract_sub_graph(meta.graph_def, [restore]))
        filename = meta.saver_def.filename_tensor_name
        graph = tf.Graph()
        try:
            with graph.as_default():
                kept = v1.graph_util.extract_sub_graph(meta.graph_def, [*outputs, restore, filename.partition(":")[0]])
                tf.import_graph_def(kept, name="")
                _add_readers(graph, needed)
            with session(graph) as running:
                running.run(restore, {filename: prefix})
                return v1.graph_util.convert_variables_to_constants(running, needed, outputs)
        except (tf.errors.OpError, ValueError) as error:
            raise InputError(f"cannot restore {prefix}: {first_line(error)}", "Copy the checkpoint again.") from error

    return Source(kind, meta.graph_def, freeze=freeze)


def _add_readers(graph: tf.Graph, needed: v1.GraphDef) -> None:
    """TensorFlow's freezer reads a resource variable through a node of a set name, which no output needs."""
    present = {op.name for op in graph.get_operations()}
    for node in needed.node:
        if node.op == "VarHandleOp" and (name := f"{node.name}/Read/ReadVariableOp") not in present:
            handle = graph.get_tensor_by_name(f"{node.name}:0")
            tf.raw_ops.ReadVariableOp(resource=handle, dtype=node.attr["dtype"].type, name=name)
