"""TensorFlow 1 checkpoints: a .meta graph with its variables beside it."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorflow.core.framework.variable_pb2 import VariableDef

from migrate.errors import InputError, first_line
from migrate.frontends.tensorflow.graph import Ref, TfGraph
from migrate.frontends.tensorflow.library import imported, session, tf, v1
from migrate.frontends.tensorflow.safety.loading import check_restore
from migrate.frontends.tensorflow.source import Source
from migrate.frontends.tensorflow.variables import VARIABLES, Access
from migrate.validation.arrays import Tensors

READER = "/Read/ReadVariableOp"
PASSING = ("Identity", "ReadVariableOp", "Switch", "RefSwitch")
LEARNT = re.compile(r"Assign\w*|\w*(Apply|Scatter)\w+|FusedBatchNorm\w*")
"""A variable that one of these takes has left its first value."""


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
            node.op = "VariableV2" if node.op == "Variable" else node.op  # The freezer skips the old op.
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
    local = _listed(meta, v1.GraphKeys.LOCAL_VARIABLES)
    starters = [local[name] for name in variables & local.keys()]  # No checkpoint holds a local variable.
    stored = variables - local.keys()
    if stored and not (Path(f"{prefix}.index").exists() or Path(prefix).is_file()):
        raise InputError(
            f"the model's weights are missing: there is no {prefix}.index.", "Put the .index and .data files back."
        )
    if stored and not Path(prefix).is_file() and not glob.glob(f"{glob.escape(prefix)}.data-*"):
        raise InputError(f"the model's weights are missing: there is no {prefix}.data-* file.", "Put it back.")
    try:
        saved = TfGraph.of(meta.graph_def)
        keys = _keys(saved, stored)
        present = tf.train.load_checkpoint(prefix).get_variable_to_shape_map() if stored else {}
        restore, filename = Ref.parse(meta.saver_def.restore_op_name).node, meta.saver_def.filename_tensor_name
        saver = [restore, Ref.parse(filename).node] if restore and stored else []
        restored = _restored_by(meta, restore) if saver else set()
        if any(key not in present for key in _keys(saved, restored - stored).values()) and all(
            keys[name] in present for name in stored & restored
        ):
            saver, restored = [], set()  # The optimiser's variables were stripped from the file.
        named = {name for name in stored - restored if keys[name] in present or _whole(name) in present}
        starters += [_constant_initialiser(meta, saved, name, prefix) for name in sorted(stored - restored - named)]
        check_restore(meta, [*saver, *starters, *variables])
        readers = [node.name for node in needed.node if node.name.removesuffix(READER) in variables]
        names = [*readers, *saver, *(Ref.parse(name).node for name in starters)]
        with imported(v1.graph_util.extract_sub_graph(meta.graph_def, names)).as_default() as graph:
            _add_readers(graph, needed)
            by_name = {name: Access.of(graph, name) for name in named}
        with session(graph) as running:
            if saver:
                running.run(restore, {filename: prefix})
            for name, access in by_name.items():  # A Hub module has no saver.
                value = tf.train.load_variable(prefix, keys[name] if keys[name] in present else _whole(name))
                running.run(access.write, {access.new: value if _whole(name) == name else _part(meta, name, value)})
            running.run(starters)
            yield running
    except (tf.errors.OpError, ValueError, AssertionError) as error:
        raise InputError(f"cannot restore {prefix}: {first_line(error)}", "Copy the checkpoint again.") from error


def _whole(name: str) -> str:
    """Name the partitioned variable that this may be a part of. A checkpoint lists only the whole."""
    return re.sub(r"/part_\d+$", "", name)


def _part(meta: v1.MetaGraphDef, name: str, whole: np.ndarray) -> np.ndarray:
    parts = [node for node in meta.graph_def.node if node.op in VARIABLES and _whole(node.name) == _whole(name)]
    parts.sort(key=lambda node: (len(node.name), node.name))
    shapes = np.array([[dim.size for dim in node.attr["shape"].shape.dim] for node in parts])
    index = [node.name for node in parts].index(name)
    axes = np.flatnonzero(shapes[index] != whole.shape)
    return np.split(whole, shapes[:-1, axes[0]].cumsum(), axes[0])[index] if axes.size else whole


def _restored_by(meta: v1.MetaGraphDef, restore: str) -> set[str]:
    return {n.name for n in v1.graph_util.extract_sub_graph(meta.graph_def, [restore]).node if n.op in VARIABLES}


def _keys(graph: TfGraph, variables: set[str]) -> dict[str, str]:
    """Return each variable's name in the checkpoint: the one that its saver reads, or else its own."""
    keys = {name: name for name in variables}
    for name in variables:
        for write in (node for node in graph.consumers.get(name, ()) if node.op in ("Assign", "AssignVariableOp")):
            ref = write.inputs[1]
            while graph.nodes[ref.node].op == "Identity":
                ref = graph.nodes[ref.node].inputs[0]
            reader = graph.nodes[ref.node]
            if reader.op.startswith("Restore") and (names := graph.source_of(reader.inputs[1]).constant()) is not None:
                keys[name] = names.ravel()[ref.port].decode()
    return keys


def _listed(meta: v1.MetaGraphDef, collection: str) -> dict[str, str]:
    """Return the variables of a collection, each with its initialiser."""
    listed = map(VariableDef.FromString, meta.collection_def[collection].bytes_list.value)
    return {Ref.parse(variable.variable_name).node: variable.initializer_name for variable in listed}


def _constant_initialiser(meta: v1.MetaGraphDef, graph: TfGraph, name: str, prefix: str) -> str:
    """Return the initialiser of a variable that was not saved, provided that training never changes the variable."""
    starter = Ref.parse(_listed(meta, v1.GraphKeys.GLOBAL_VARIABLES).get(name, "")).node
    if starter in graph.nodes and name not in _listed(meta, v1.GraphKeys.TRAINABLE_VARIABLES):
        sources = graph.upstream(graph.nodes[starter].inputs[1:]).values()
        is_fixed = not any(n.op == "Placeholder" or n.signature is None or n.signature.is_stateful for n in sources)
        near = graph.downstream([name], lambda node: bool(LEARNT.fullmatch(node.op)) or node.op in PASSING)
        is_learnt = any(LEARNT.fullmatch(graph.nodes[other].op) for other in near - {starter})
        if is_fixed and not (is_learnt and graph.nodes[name].attrs["dtype"].is_floating):
            return starter
    raise InputError(
        f"the checkpoint {prefix} has no value for the variable {name!r}, which the outputs need.",
        "Save it again with a Saver that holds every variable.",
    )


def _add_readers(graph: tf.Graph, needed: v1.GraphDef) -> None:
    """Add the nodes, of a set name, through which TensorFlow's freezer reads resource variables."""
    present = {op.name for op in graph.get_operations()}
    for node in needed.node:
        if node.op == "VarHandleOp" and (name := f"{node.name}{READER}") not in present:
            handle = graph.get_tensor_by_name(f"{node.name}:0")
            tf.raw_ops.ReadVariableOp(resource=handle, dtype=node.attr["dtype"].type, name=name)
