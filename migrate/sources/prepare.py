"""Settle a TensorFlow graph's inputs, outputs and pinned values, and cut the graph to them."""

from __future__ import annotations

import json

import numpy as np

from migrate.errors import InputError
from migrate.options import Options
from migrate.report.journal import Journal
from migrate.sources import endpoints, training
from migrate.sources.checkpoint import VARIABLES
from migrate.sources.cut import cut, stand_in
from migrate.sources.graph import Ref, TfGraph
from migrate.sources.model import Input, check_distinct, engine_name, no_such_tensor, pinned_value
from migrate.sources.source import Source
from migrate.sources.tensorflow import v1
from migrate.sources.tf_model import TfModel

MOST_DEDUCED_OUTPUTS = 32


def prepare(source: Source, options: Options, journal: Journal) -> TfModel:
    whole, graph = source.graph, TfGraph.of(source.graph)
    _check_edges(graph, whole)
    ranges = options.input_ranges()
    given = {name: _resolve(name, source, graph) for name in ranges}
    pinned = {name: _resolve(name, source, graph) for name in options.pins or {}}
    outputs = _outputs(source, graph, options, list(given.values()), journal)
    ends = list(outputs.values())

    def declared(ref: Ref) -> list[int] | None:
        return endpoints.declared_shape(named, ref, source.graph)

    named = graph
    if source.freeze is not None:
        whole = source.freeze([ref.node for ref in (*ends, *given.values(), *pinned.values())])
        graph = TfGraph.of(whole)
    pins = {}
    for name, ref in pinned.items():
        shape = declared(ref)
        pins[ref] = pinned_value(
            name, (options.pins or {})[name], _numpy_type(graph, ref), shape if shape or not _is_old(whole) else None
        )

    needed = graph.upstream(ends, [*given.values(), *pins])
    for node, value, what in training.inference_values(graph, needed):
        pins[Ref(node.name)] = pinned_value(
            node.name, value, _numpy_type(graph, Ref(node.name)), node.attrs.get("shape")
        )
        journal.note(f"{node.name!r} is {what}: pinned to {json.dumps(value)}. Override it with --set or --input.")
    whole, graph = _without_dropout(whole, graph, ends, [*given.values(), *pins], journal)

    found = endpoints.open_feeds(graph, ends, [*given.values(), *pins])
    needed = graph.upstream(ends, [*given.values(), *pins, *found])
    defaults = [Ref(node.name) for node in needed.values() if node.op == "PlaceholderWithDefault"]
    if not given and not found:
        found, defaults = defaults, []
    for ref in defaults:
        journal.note(f"{ref.short!r} keeps its default value. Override it with --set or --input.")
    _refuse_variables([node.name for node in needed.values() if node.op in VARIABLES])

    keys = {Ref.parse(tensor): key for key, tensor in source.inputs.items()}
    used = {*ends, *(ref for node in needed.values() for ref in node.inputs)}
    inputs = []
    for name, ref in (*given.items(), *((keys.get(ref, ref.short), ref) for ref in found)):
        if ref not in used:
            journal.warn(f"No output depends on input {engine_name(name)!r}; the engine takes it and ignores it.")
        if ref in found and not graph.nodes[ref.node].op.startswith("Placeholder"):
            journal.note(
                f"{ref.short!r} came from a training queue or iterator, and is now an input. --input cuts elsewhere."
            )
        shape = declared(ref)
        is_open = shape == [] and _is_old(whole) and (ranges.get(name) is not None or options.data is not None)
        inputs.append(
            Input(engine_name(name), str(ref), _numpy_type(graph, ref), None if is_open else shape, ranges.get(name))
        )
    check_distinct(inputs, dict.fromkeys(outputs, ""), list(map(str, pins)))

    cuts = [Ref.parse(spec.tensor) for spec in inputs]
    return TfModel(
        cut(whole, graph, ends, cuts, pins),
        inputs,
        {name: Ref(stand_in(graph, ref)) if ref in (*cuts, *pins) else ref for name, ref in outputs.items()},
        {spec.name: stand_in(graph, ref) for spec, ref in zip(inputs, cuts, strict=True)},
        {ref.short: value for ref, value in pins.items()},
        source,
        options,
        journal,
    )


def _is_old(graph: v1.GraphDef) -> bool:
    """Before version 22, an unknown shape was written like a scalar's."""
    return bool(graph.versions.producer < 22)


def _numpy_type(graph: TfGraph, ref: Ref) -> np.dtype[np.generic]:
    dtype = graph.dtype(ref)
    if not dtype.is_numpy_compatible:
        raise InputError(f"{ref.short!r} is a {dtype.name}, not a tensor of numbers.", "Cut at another tensor.")
    return np.dtype(dtype.as_numpy_dtype)


def _check_edges(graph: TfGraph, whole: v1.GraphDef) -> None:
    if len(graph.nodes) < len(whole.node):
        raise InputError("the graph has several nodes of the same name.", "Export the model again.")
    for node in graph.nodes.values():
        for ref in node.inputs:
            if ref.node not in graph.nodes:
                raise InputError(
                    f"node {node.name!r} reads {ref.short!r}, which is not in the graph.",
                    "The file is cut short or was edited wrongly. Copy or export it again.",
                )


def _resolve(name: str, source: Source, graph: TfGraph) -> Ref:
    known = {**source.aliases, **source.inputs, **source.outputs}
    ref = Ref.parse(known.get(engine_name(name), name.strip()))
    if ref.node not in graph.nodes:
        raise no_such_tensor(name, [*known, *graph.nodes])
    node = graph.nodes[ref.node]
    if node.signature is not None and ref.port >= len(node.output_types):
        raise InputError(
            f"the model has no tensor {name!r}: node {ref.node!r} ({node.op}) has {len(node.output_types)} outputs."
        )
    return ref


def _outputs(source: Source, graph: TfGraph, options: Options, cuts: list[Ref], journal: Journal) -> dict[str, Ref]:
    if names := options.output_names() or list(source.outputs):
        return {engine_name(name): _resolve(name, source, graph) for name in names}
    found = endpoints.likely_outputs(graph, cuts)
    if not 0 < len(found) <= MOST_DEDUCED_OUTPUTS:
        examples = f"The last of them: {', '.join(ref.short for ref in found[-5:])}" if found else ""
        raise InputError(
            f"cannot tell the outputs: {len(found)} tensors look like one.", examples, "Name them with --output."
        )
    journal.note(f"Outputs deduced: {', '.join(ref.short for ref in found)}. Choose others with --output.")
    return {ref.short: ref for ref in found}


def _without_dropout(
    whole: v1.GraphDef, graph: TfGraph, ends: list[Ref], cuts: list[Ref], journal: Journal
) -> tuple[v1.GraphDef, TfGraph]:
    replacements = training.live_dropout(graph, graph.upstream(ends, cuts))
    replacements = {name: nodes for name, nodes in replacements.items() if Ref(name) not in cuts}
    if not replacements:
        return whole, graph
    journal.note(
        f"Dropout is switched off at {len(replacements)} place(s), in the reference too "
        f"(first: {next(iter(replacements))!r}). "
        "To keep it, feed the mask with --input."
    )
    added = {node.name: node for nodes in replacements.values() for node in nodes}
    nodes = [*(node for node in whole.node if node.name not in added), *added.values()]
    changed = v1.GraphDef(node=nodes, library=whole.library, versions=whole.versions)
    return changed, TfGraph.of(changed)


def _refuse_variables(names: list[str]) -> None:
    if names:
        raise InputError(
            f"the graph is not frozen: it still has {len(names)} variable(s), such as {names[0]!r}, without values.",
            "Convert the checkpoint (its .meta file) or the SavedModel instead; trt-migrate freezes those itself.",
        )
