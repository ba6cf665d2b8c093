"""Find what training left in a graph: switches, dropout rates, and dropout that is still live."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from migrate.sources.endpoints import PLACEHOLDERS
from migrate.sources.graph import Ref, TfGraph, TfNode
from migrate.sources.safety import called_nodes
from migrate.sources.tensorflow import tf, v1

UNIFORM = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
PASSING = ("Identity", "Cast", "Squeeze", "Reshape", "Enter", "PlaceholderWithDefault")
TRAINING_NAME = re.compile(r"(?i)train|learning_phase|phase")
INFERENCE_NAME = re.compile(r"(?i)(is_?)?(test|testing|inference|eval|infer)(_\d+)?")


def inference_values(graph: TfGraph, needed: dict[str, TfNode]) -> Iterator[tuple[TfNode, Any, str]]:
    """Placeholders that only training varies, each with its value for inference and what it is."""
    for node in needed.values():
        if node.op not in (*PLACEHOLDERS, "PlaceholderWithDefault") or node.attrs.get("shape") not in (None, [], [1]):
            continue
        value: Any = (
            _switch_value(graph, node) if node.attrs["dtype"] == tf.bool or node.attrs["dtype"].is_integer else None
        )
        if value is not None:
            yield node, value, "a training switch"
        elif node.attrs["dtype"].is_floating and (value := _dropout_value(graph, node)) is not None:
            yield node, value, "the share that dropout " + ("keeps" if value else "drops")


def _is_training_op(proto: v1.NodeDef) -> bool:
    if proto.op.startswith("FusedBatchNorm"):
        return "is_training" not in proto.attr or bool(proto.attr["is_training"].b)
    return proto.op.startswith(("Random", "StatelessRandom", "Assign"))


def _switch_value(graph: TfGraph, flag: TfNode) -> bool | None:
    """The side of the conditions on this flag that does no training; by its name if both sides look alike."""
    votes, decides = {True: 0, False: 0}, False
    pending, seen = [(flag, True)], set()
    while pending:
        node, plain = pending.pop()
        for reader in graph.consumers.get(node.name, ()):
            if reader.name in seen:
                continue
            seen.add(reader.name)
            if reader.op in (*PASSING, "LogicalNot"):
                pending.append((reader, plain != (reader.op == "LogicalNot")))
            elif (
                reader.op in ("Switch", "RefSwitch", "If", "StatelessIf")
                and reader.inputs["Switch" in reader.op].node == node.name
            ):
                decides = True
                for side in (True, False):
                    votes[side == plain] += any(map(_is_training_op, _branch(graph, reader, side)))
    if bool(votes[True]) != bool(votes[False]):
        return not votes[True]
    if (
        not decides
        and (flag.attrs["dtype"] != tf.bool or flag.attrs.get("shape") is None)
        and not re.search(r"(?i)training|learning_phase", flag.name)
    ):
        return None
    if INFERENCE_NAME.fullmatch(flag.name.rpartition("/")[2]):
        return True
    return False if TRAINING_NAME.search(flag.name.rpartition("/")[2]) else None


def _branch(graph: TfGraph, node: TfNode, side: bool) -> Iterator[v1.NodeDef]:
    if "Switch" in node.op:
        first = [
            reader.name for reader in graph.consumers.get(node.name, ()) if Ref(node.name, int(side)) in reader.inputs
        ]
        inside = graph.downstream(
            (name for name in first if graph.nodes[name].op != "Merge"), lambda n: n.op != "Merge"
        )
        return (graph.nodes[name].proto for name in inside)
    call = v1.GraphDef(node=[v1.NodeDef(op=node.attrs["then_branch" if side else "else_branch"])])
    call.library.function.extend(graph.functions.values())
    return called_nodes(call)


def _is_uniform(graph: TfGraph, ref: Ref) -> bool:
    """Uniform noise in [0, 1), perhaps behind the scaling by constants that tf.random.uniform adds."""
    node = graph.source_of(ref)
    for ops in (("Add", "AddV2"), ("Mul",)):
        if node.op in ops and _is_constant(graph, node.inputs[1]):
            node = graph.source_of(node.inputs[0])
    return node.op in UNIFORM and all(
        float(tf.make_ndarray(n.attrs["value"]).max(initial=0)) in (0.0, 1.0)
        for n in graph.upstream([ref], [Ref(node.name)]).values()
        if n.op == "Const"
    )


def _is_constant(graph: TfGraph, ref: Ref) -> bool:
    node = graph.source_of(ref)
    return node.op == "Const" or (node.op == "Sub" and all(graph.source_of(r).op == "Const" for r in node.inputs))


def _dropout_share(graph: TfGraph, mask: TfNode) -> tuple[Ref, bool] | None:
    """For a dropout mask: the tensor that sets it, and whether that is the share kept rather than dropped."""
    if mask.op == "Floor" and (total := graph.source_of(mask.inputs[0])).op in ("Add", "AddV2"):
        for share, noise in (total.inputs, total.inputs[::-1]):
            if _is_uniform(graph, noise) and not _is_uniform(graph, share):
                return share, True
    if mask.op in ("GreaterEqual", "Greater", "Less", "LessEqual") and _is_uniform(graph, mask.inputs[0]):
        return mask.inputs[1], mask.op.startswith("Less")
    return None


def _dropout_value(graph: TfGraph, placeholder: TfNode) -> float | None:
    for name in graph.downstream([placeholder.name], lambda node: not node.op.startswith(("Mul", "RealDiv", "Select"))):
        if (found := _dropout_share(graph, graph.nodes[name])) is not None:
            share, kept = found
            node = graph.source_of(share, *PASSING[:-1], "Switch")
            while node.op == "Sub":  # 1 - share
                node, kept = graph.source_of(node.inputs[1], *PASSING[:-1], "Switch"), not kept
            if node is placeholder:
                return float(kept)
    return None


def live_dropout(graph: TfGraph, needed: dict[str, TfNode]) -> dict[str, list[v1.NodeDef]]:
    """Replacements that give each dropout mask its mean value, which is what dropout does at inference."""
    replacements: dict[str, list[v1.NodeDef]] = {}
    for mask in needed.values():
        if (found := _dropout_share(graph, mask)) is None:
            continue
        share, kept = found
        dtype = graph.dtype(share)
        typed = {"T": v1.AttrValue(type=dtype.as_datatype_enum)}
        mean = [v1.NodeDef(name=f"{mask.name}/mean", op="Identity", input=[str(share)], attr=typed)]
        if not kept:
            one = v1.NodeDef(name=f"{mask.name}/one", op="OnesLike", input=[str(share)], attr=typed)
            mean = [one, v1.NodeDef(name=mean[0].name, op="Sub", input=[one.name, str(share)], attr=typed)]
        readers = [mask] if mask.op == "Floor" else [r for r in graph.consumers[mask.name] if r.name in needed]
        for reader in readers:
            is_factor = reader.op in ("Floor", "Cast") and all(
                r.op == "Mul" for r in graph.consumers.get(reader.name, ())
            )
            if is_factor and reader.output_types == [dtype] and graph.consumers.get(reader.name):
                last = v1.NodeDef(name=reader.name, op="Identity", input=[mean[-1].name], attr=typed)
            elif reader.op == "SelectV2" and reader.output_types == [dtype] and _is_zero(graph, reader.inputs[2]):
                last = v1.NodeDef(name=reader.name, op="Mul", input=[str(reader.inputs[1]), mean[-1].name], attr=typed)
            else:
                continue
            replacements[reader.name] = [*mean, last]
    return replacements


def _is_zero(graph: TfGraph, ref: Ref) -> bool:
    node = graph.source_of(ref)
    return node.op == "ZerosLike" or (node.op == "Const" and not tf.make_ndarray(node.attrs["value"]).any())
