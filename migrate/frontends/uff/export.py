"""Build the ONNX graph of a UFF model, or say what stands in the way."""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from migrate.errors import ConversionError, InputError, first_line
from migrate.frontends.model import Exported, Input, UnconvertedError
from migrate.frontends.tensorflow.export.registry import Lowering, Op
from migrate.frontends.tensorflow.export.squeezes import Squeezes
from migrate.frontends.uff import adapting, feeds, old_parser
from migrate.frontends.uff.graph import Edge, UffNode, damaged
from migrate.frontends.uff.lower import OPERATIONS
from migrate.frontends.uff.lower_plugins import PLUGINS
from migrate.frontends.uff.stock.catalogue import CATALOGUE
from migrate.frontends.uff.stock.lower import STOCK
from migrate.frontends.uff.subgraph import Subgraph
from migrate.frontends.uff.walk import operands
from rewrites.ir.builder import Builder
from rewrites.ir.errors import ShapeError, UnsupportedError
from rewrites.ir.values import Value

MOST_LISTED = 6
SHAPE_ERRORS = (ShapeError, ArithmeticError, LookupError, TypeError, ValueError)


class NoWeightsError(InputError, ConversionError):
    """`convert` treats it as bad input, and `inspect` as an obstacle to report."""


def export(model: Subgraph, keep_names: bool) -> Exported:
    _refuse_unknown(model)
    _refuse_absent_weights(model)

    def outputs(inputs: Sequence[Input], squeeze: Lowering) -> dict[str, Any]:
        try:
            return _export(model, inputs, squeeze, False).outputs
        except InputError:  # The model does not run at this size.
            return dict.fromkeys(model.outputs)

    squeezes = Squeezes()
    exported = _export(model, model.inputs, squeezes.lower, keep_names)
    squeezes.check(model.inputs, outputs)
    for warning in old_parser.warnings(model, exported.find):
        model.log.warn(warning)
    return exported


def _export(model: Subgraph, inputs: Sequence[Input], squeeze: Lowering, keep_names: bool) -> Exported:
    lowerings = {"Squeeze": squeeze, **model.lowerings}
    b, graph = Builder(), model.graph
    results = {spec.name: [feeds.adapted(graph, graph.nodes[spec.name], spec.declare(b))] for spec in inputs}
    results.update({name: [b.constant(value)] for name, value in model.pins.items()})
    for node in (node for node in model.order if node.name not in results):
        b.label = node.name
        try:
            with np.errstate(all="ignore"):
                compute = partial(lower, node, b, lowerings=lowerings, remark=model.log.warn)
                values = adapting.computed(node, operands(graph, node, results), compute)
        except SHAPE_ERRORS as error:
            shapes = " ".join(f"--input {shlex.quote(f'{spec.name}={spec.range}')}" for spec in model.inputs)
            raise InputError(
                f"node {node.name!r} ({node.op}) does not fit its inputs: {first_line(error)}.",
                f"Check the shapes, batch axis included, which are now:  {shapes}",
                "If they are right, the file is damaged.",
            ) from error
        except UnsupportedError as error:
            raise UnconvertedError(
                f"cannot convert node {node.name!r} ({node.op}): {error}.", "Cut around it with --input or --output."
            ).at([{"node": node.name, "op": node.op, "reason": str(error)}]) from error
        for value in values:
            if value.rank > 8 or math.prod(size for size in value.shape if isinstance(size, int)) >= 2**31:
                raise damaged(f"node {node.name!r} ({node.op}) gives the absurd shape {list(value.shape)}")
        is_named = keep_names and len(values) == 1 and values[0].from_data and node.name not in model.outputs
        results[node.name] = [b.named(values[0], node.name)] if is_named else values

    def find(name: str) -> Value | None:
        node, port = Edge.parse(name)
        return results[node][port or 0] if (port or 0) < len(results.get(node, ())) else None

    outputs = {}
    for name, tensor in model.outputs.items():
        if (found := find(tensor)) is None:
            raise InputError(f"the model has no tensor {tensor!r}.", "Leave out the number after the colon.")
        outputs[name] = found
    return Exported(b, outputs, find, _detections(model))


def _detections(model: Subgraph) -> list[str]:
    """Return the outputs that a suppression has put in order."""
    after: set[str] = set()
    for node in (node for node in model.order if node.name not in model.cuts):
        suppresses = node.op == "_NMS_TRT" or (node.is_stock and CATALOGUE[node.op].gives == "boxes")
        if suppresses or any(edge.node in after for edge in node.inputs):
            after.add(node.name)
    return [name for name, tensor in model.outputs.items() if Edge.parse(tensor).node in after]


def lower(
    node: UffNode, b: Builder, inputs: list[Value], lowerings: Mapping[str, Any], remark: Callable[[str], None]
) -> list[Value]:
    if node.op == "Const":
        return [b.constant(node.array)]
    if node.op in lowerings:
        view: Any = SimpleNamespace(name=node.name, op=node.op[1:], attrs=node.fields)
        result = lowerings[node.op](Op(view, b, remark), *inputs)
    elif node.is_stock:
        result = STOCK[node.op](node, *inputs)
    elif (function := OPERATIONS.get(node.op) or PLUGINS.get(node.op)) is not None:
        result = function(node, *inputs)
    else:
        from migrate.frontends.uff import custom

        result = custom.lower(node, b, inputs, remark)
    listed = result if isinstance(result, list | tuple) else [result]
    return [value if isinstance(value, Value) else b.constant(value) for value in listed]


def _refuse_unknown(model: Subgraph) -> None:
    if not (nodes := model.unknown):
        return
    lines = []
    for node in nodes[:MOST_LISTED]:
        fields = ", ".join(f"{key}={repr(value)[:80]}" for key, value in list(node.fields.items())[:40])
        sources = ", ".join(repr(edge.node) for edge in node.inputs[:MOST_LISTED])
        lines.append(f"{node.op.removeprefix('_')} at {node.name!r}, on {sources}, with {fields or 'no fields'}")
    raise UnconvertedError(
        f"{len(nodes)} node(s) are plugins or operations that trt-migrate does not know.",
        *lines,
        f"State its arithmetic:  migrate.convert(..., lowerings={{{nodes[0].op.removeprefix('_')!r}: function}})",
        "or keep the plugin:  --plugin LIBRARY.so",
        "or convert the frozen graph, whose own ops need no plugin.",
    ).at([{"node": node.name, "op": node.op, "reason": "an unknown plugin"} for node in nodes])


def _refuse_absent_weights(model: Subgraph) -> None:
    absent = [node for node in model.order if node.absent and node.name not in model.pins]
    if skipped := [node for node in absent if node.absent == "skipped"]:
        raise NoWeightsError(
            f"this is a text dump without weights: {len(skipped)} constants were left out when it was written.",
            "Convert the binary .uff file that was written with it, or the frozen graph.",
        )
    if absent:
        raise NoWeightsError(
            f"the file lacks the values of {len(absent)} constant(s), whose type the UFF writer could not store.",
            "Convert the frozen graph, or give them:  "
            + " ".join(f"--set {shlex.quote(node.name)}=VALUE" for node in absent[: 2 * MOST_LISTED]),
        )
