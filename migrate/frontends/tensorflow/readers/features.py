"""Give an export that takes tf.Example records, as an Estimator's does, one input for each of its features."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from migrate.events import Log
from migrate.frontends.model import engine_name
from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.nodes import make_constant, make_node
from migrate.frontends.tensorflow.source import Source
from migrate.options import Options

PARSERS = ("ParseExample", "ParseExampleV2")
LOOKUPS = ("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong", "LookupTableFindV2")
MISSING = -1
"""What feature columns take for no value in a dense tensor of ids."""


@dataclass(frozen=True)
class _Feature:
    key: str
    values: Ref
    shape: Sequence[int]
    places: tuple[Ref, Ref] | None = None
    """The indices and the shape of a feature that has any number of values."""


def features_as_inputs(source: Source, records: Ref, options: Options, log: Log) -> None:
    """Bypass the parser in place, if every feature can be fed as numbers and the user does not cut the graph there."""

    def named(name: str) -> Ref:
        return Ref.parse(source.aliases.get(engine_name(name), name.strip()))

    graph, outputs = TfGraph.of(source.graph), list(map(named, options.output_names() or source.outputs))
    cuts = {named(name).node for name in (*options.input_ranges(), *(options.pins or ()))}
    needed = graph.upstream(outputs)
    parsers = [n for n in needed.values() if n.op in PARSERS and graph.source_of(n.inputs[0]).name == records.node]
    if len(parsers) != 1:
        return
    read = {*outputs, *(ref for node in needed.values() for ref in node.inputs)}
    unmet = {ref for ref in read if ref.node == parsers[0].name}
    moved, added, words, taken = dict[Ref, str](), [], [], {*graph.nodes, *source.aliases}
    for feature in _features(graph, parsers[0]):
        if not unmet & (own := {feature.values, *(feature.places or ())}):
            continue
        values = _as_numbers(graph, needed, feature.values)
        if values is None or (feature.places and graph.dtype(values) != tf.int64):
            return
        name = _free_name(feature.key, taken)
        is_single = bool(feature.places) and name not in cuts and options.data is None
        shape = tf.TensorShape([None, *(1 if is_single else None if size < 0 else size for size in feature.shape)])
        added.append(make_node(name, "Placeholder", dtype=graph.dtype(values), shape=shape))
        if feature.places:
            added += _sparse(name)
            moved |= dict(zip((values, *feature.places), (node.name for node in added[-3:]), strict=True))
        else:
            moved[values] = name
        unmet -= own
        how = [f"the ids that {values.node!r} gives"] * (values != feature.values)
        how += [f"{MISSING} for none"] * bool(feature.places) + [f"--input {name}=1xN takes more"] * is_single
        words.append(f"{name} ({', '.join(how)})" if how else name)
    if unmet or moved.keys() & set(outputs) or cuts & graph.upstream(moved).keys():
        return
    for node in needed.values():
        node.proto.input[: len(node.inputs)] = [moved.get(ref, ref.short) for ref in node.inputs]
    source.graph.node.extend(added)
    log.note(f"An engine cannot parse tf.Example records, so each feature is an input: {', '.join(words)}.")


def _free_name(key: str, taken: set[str]) -> str:
    name = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in key).lstrip("_") or "feature"
    while name in taken:
        name += "_feature"
    taken.add(name)
    return name


def _features(graph: TfGraph, parser: TfNode) -> Iterator[_Feature]:
    count, shapes = len(parser.attrs["sparse_types"] or ()), parser.attrs["dense_shapes"] or ()
    named = parser.inputs[2 : 4 if parser.op.endswith("V2") else 2 + count + len(shapes)]
    constants = [graph.source_of(ref).constant() for ref in named]
    keys = [key.decode(errors="replace") for array in constants if array is not None for key in array.ravel()]
    for index, key in enumerate(keys if len(keys) == count + len(shapes) else ()):
        if index < count:
            indices, values, shape = parser.outputs[index : 3 * count : count]
            yield _Feature(key, values, [-1], (indices, shape))
        else:
            yield _Feature(key, parser.outputs[2 * count + index], shapes[index - count])


def _as_numbers(graph: TfGraph, needed: dict[str, TfNode], values: Ref) -> Ref | None:
    """Return the values, or the ids of the one lookup that takes them as text. None if the text has other uses."""

    def readers(ref: Ref) -> list[TfNode]:
        return [node for node in graph.consumers.get(ref.node, ()) if node.name in needed and ref in node.inputs]

    while graph.dtype(values) == tf.string or any(node.op == "AsString" for node in readers(values)):
        if len(found := readers(values)) != 1 or found[0].op not in ("Identity", "AsString", *LOOKUPS):
            return None
        values = Ref(found[0].name)
    return values


def _sparse(name: str) -> list[v1.NodeDef]:
    """Return the nodes that drop the padding. The last three give the values, their indices and the shape."""
    missing, present, indices = (f"{name}/as_sparse/{part}" for part in ("missing", "present", "indices"))
    return [
        make_constant(missing, np.array(MISSING, np.int64)),
        make_node(present, "NotEqual", name, missing, T=tf.int64),
        make_node(f"{name}/as_sparse/values", "GatherNd", name, indices, Tparams=tf.int64, Tindices=tf.int64),
        make_node(indices, "Where", present, T=tf.bool),
        make_node(f"{name}/as_sparse/shape", "Shape", name, T=tf.int64, out_type=tf.int64),
    ]
