"""TensorFlow 1 checkpoints: a .meta graph with its variables beside it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorflow.core.framework.variable_pb2 import VariableDef

from migrate.errors import InputError, first_line
from migrate.frontends.tensorflow.graph import Ref
from migrate.frontends.tensorflow.library import imported, session, tf, v1
from migrate.frontends.tensorflow.safety.loading import check_restore
from migrate.frontends.tensorflow.source import Source
from migrate.frontends.tensorflow.variables import VARIABLES, Access
from migrate.validation.arrays import Tensors

READER = "/Read/ReadVariableOp"


def read(path: Path) -> Source:
    try:
        meta = v1.MetaGraphDef.FromString(path.read_bytes())
    except DecodeError as error:
        raise InputError(f"{path} is cut short or damaged.", "Copy it again.") from error
    return with_variables("checkpoint", meta, str(path).removesuffix(".meta"))


def with_variables(kind: str, meta: v1.MetaGraphDef, prefix: str) -> Source:
    """Return a graph whose variables are read from a checkpoint once it is known which outputs are wanted."""

    def part(nodes: list[str]) -> v1.GraphDef:
        for node in meta.graph_def.node:
            node.attr.pop("_class", None)
            node.device = ""
        return v1.graph_util.extract_sub_graph(meta.graph_def, nodes)

    def freeze(outputs: list[str]) -> v1.GraphDef:
        needed = part(outputs)
        if not any(node.op in VARIABLES for node in needed.node):
            return meta.graph_def
        with _restored(meta, prefix, needed) as running:
            return v1.graph_util.convert_variables_to_constants(running, needed, outputs)

    def load(roots: list[str]) -> Tensors:
        needed = part(roots)
        with _restored(meta, prefix, needed) as running:
            readers = {n.name: f"{n.name}{READER if n.op == 'VarHandleOp' else ''}:0" for n in needed.node}
            return {root: np.array(value) for root, value in running.run(readers).items()}

    return Source(kind, meta.graph_def, freeze=freeze, load=load)


@contextmanager
def _restored(meta: v1.MetaGraphDef, prefix: str, needed: v1.GraphDef) -> Iterator[v1.Session]:
    """Open a session in which the variables of `needed` have their values."""
    variables = {node.name for node in needed.node if node.op in VARIABLES}
    listed = meta.collection_def[v1.GraphKeys.LOCAL_VARIABLES].bytes_list.value
    local = {Ref.parse(v.variable_name).node: v.initializer_name for v in map(VariableDef.FromString, listed)}
    starters = [local[name] for name in variables & local.keys()]  # No checkpoint holds a local variable.
    stored = variables - local.keys()
    if stored and not (Path(f"{prefix}.index").exists() or Path(prefix).is_file()):
        raise InputError(
            f"the model's weights are missing: there is no {prefix}.index.", "Put the .index and .data files back."
        )
    restore, filename = Ref.parse(meta.saver_def.restore_op_name).node, meta.saver_def.filename_tensor_name
    saver = [restore, Ref.parse(filename).node] if restore and stored else []
    try:
        check_restore(meta, [*saver, *starters, *variables])
        names = [*(node.name for node in needed.node), *saver, *starters]
        with imported(v1.graph_util.extract_sub_graph(meta.graph_def, names)).as_default() as graph:
            _add_readers(graph, needed)
            by_name = {} if saver else {name: Access.of(graph, name) for name in stored}
        with session(graph) as running:
            if saver:
                running.run(restore, {filename: prefix})
            for name, access in by_name.items():  # A Hub module has no saver.
                running.run(access.write, {access.new: tf.train.load_variable(prefix, name)})
            running.run(starters)
            yield running
    except (tf.errors.OpError, ValueError, AssertionError) as error:
        raise InputError(f"cannot restore {prefix}: {first_line(error)}", "Copy the checkpoint again.") from error


def _add_readers(graph: tf.Graph, needed: v1.GraphDef) -> None:
    """Add the nodes, of a set name, through which TensorFlow's freezer reads resource variables."""
    present = {op.name for op in graph.get_operations()}
    for node in needed.node:
        if node.op == "VarHandleOp" and (name := f"{node.name}{READER}") not in present:
            handle = graph.get_tensor_by_name(f"{node.name}:0")
            tf.raw_ops.ReadVariableOp(resource=handle, dtype=node.attr["dtype"].type, name=name)
