"""Compute in float32 what a model computes in bfloat16.

Each op would round to eight bits, in an order that its kernel chooses. No engine repeats that, and a tolerance wide
enough for it would hide real faults. So the reference and the engine both leave the rounding out.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from migrate.events import Log
from migrate.frontends.tensorflow.graph import TfGraph
from migrate.frontends.tensorflow.library import plain_array, tf, v1
from migrate.frontends.tensorflow.nodes import make_constant, with_nodes
from migrate.frontends.tensorflow.source import IN_FLOAT32, Source
from migrate.frontends.tensorflow.substitution import all_nodes, reached_nodes

NARROW, WIDE = tf.bfloat16.as_datatype_enum, tf.float32.as_datatype_enum


def widen(source: Source, log: Log) -> Source:
    """Leave a graph alone that only rounds with a pair of casts, or that looks at the bits."""
    ops = {node.op for node in reached_nodes(source.graph) if any(a.type == NARROW for a in node.attr.values())}
    if "Bitcast" in ops or not ops - {"Cast", "Const", "Identity"}:
        return source
    log.note("The model computes in bfloat16. The engine and the reference use float32; --precision fp16 is faster.")
    freeze, load = source.freeze, source.load
    return replace(
        source,
        graph=_widened(source.graph),
        freeze=freeze and (lambda outputs: _widened(freeze(outputs))),
        load=load and (lambda roots: {root: plain_array(value) for root, value in load(roots).items()}),
        calls=None,
        altered=(*source.altered, IN_FLOAT32),
    )


def _widened(narrow: v1.GraphDef) -> v1.GraphDef:
    graph = with_nodes(narrow, narrow.node)
    indexed = TfGraph.of(graph)
    for cast in (node for node in indexed.nodes.values() if node.op == "Cast" and node.attrs["DstT"] == tf.bfloat16):
        weights = indexed.source_of(cast.inputs[0]) if cast.inputs[0].node in indexed.nodes else cast
        if (values := weights.constant()) is not None and not weights.controls:  # Weights stay as the model saw them.
            rounded = values.astype(tf.bfloat16.as_numpy_dtype).astype(np.float32)
            cast.proto.CopyFrom(make_constant(cast.name, rounded, *(f"^{name}" for name in cast.controls)))
    for node in all_nodes(graph):
        node.ClearField("experimental_type")
        for attr in node.attr.values():
            if attr.type == NARROW:
                attr.type = WIDE
            elif NARROW in attr.list.type:
                attr.list.type[:] = [WIDE if dtype == NARROW else dtype for dtype in attr.list.type]
            elif attr.tensor.dtype == NARROW:
                attr.tensor.CopyFrom(tf.make_tensor_proto(plain_array(tf.make_ndarray(attr.tensor))))
    for function in graph.library.function:
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            argument.type = WIDE if argument.type == NARROW else argument.type
            argument.ClearField("experimental_full_type")
            argument.ClearField("handle_data")
    return graph
