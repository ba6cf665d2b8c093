"""Decide a TensorFlow graph's inputs, outputs and pinned values, and cut the graph to them."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from migrate.errors import InputError
from migrate.events import Log
from migrate.frontends.model import NEXT, Input, State, check_distinct, engine_name, no_such_tensor, pinned_value
from migrate.frontends.tensorflow.analysis import endpoints, shapes, training
from migrate.frontends.tensorflow.cut import cut, stand_in
from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode, by_tensor
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.nodes import make_node, replaced, with_nodes
from migrate.frontends.tensorflow.reference.replay import Replay
from migrate.frontends.tensorflow.source import Source
from migrate.frontends.tensorflow.state import stateful
from migrate.frontends.tensorflow.tf_model import TfModel
from migrate.frontends.tensorflow.variables import VARIABLES
from migrate.options import Options, ShapeRange
from migrate.validation.arrays import Tensors

MOST_DEDUCED_OUTPUTS = 32


def prepare(source: Source, options: Options, log: Log) -> TfModel:
    whole, graph = source.graph, TfGraph.of(source.graph)
    _check_edges(graph, whole)
    variables, promised = stateful.state_names(source, graph), _inner_inputs(source, graph)
    source = dataclasses.replace(source, aliases={**{name: root for root, name in variables.items()}, **source.aliases})
    ranges = options.input_ranges()
    given = {name: _resolve(name, source, graph) for name in ranges}
    pinned = {name: _resolve(name, source, graph) for name in options.pins or {}}
    cuts = [ref for ref in given.values() if ref.node not in variables]
    outputs = _outputs(source, graph, options, cuts, variables, log)
    ends = list(outputs.values())
    for ref in promised:
        chosen = [*given.values(), *pinned.values()]
        is_needed = ref not in ends and ref.node in graph.upstream(ends, [*chosen, *set(promised) - {ref}])
        if is_needed and not graph.upstream([ref]).keys() & {other.node for other in chosen}:
            given[ref.short] = ref
            cuts.append(ref)
    effects = _effects(source, graph, options, ends, [*cuts, *pinned.values()], variables, log)
    assigns = stateful.is_assigning(graph, [*ends, *effects], [*cuts, *pinned.values()])

    def declared(ref: Ref) -> list[int] | None:
        return shapes.declared_shape(named, ref, source.graph)

    named = graph
    if source.freeze is not None and not assigns:
        whole = source.freeze([ref.node for ref in (*ends, *given.values(), *pinned.values())])
        graph = TfGraph.of(whole)
    pins = {}
    for name, value in (options.pins or {}).items():
        shape = declared(ref := pinned[name])
        pins[ref] = pinned_value(name, value, _numpy_type(graph, ref), shape)

    needed = graph.upstream(ends, [*given.values(), *pins])
    for node, value, what in _inference_values(named, whole, graph, ends, [*given.values(), *pins]):
        ref = Ref(node.name)
        pins[ref] = pinned_value(node.name, value, _numpy_type(graph, ref), node.attrs.get("shape"))
        log.note(f"{node.name!r} is {what}: pinned to {json.dumps(value)}. Override it with --set or --input.")
    as_given = whole
    whole, graph = _without_dropout(whole, graph, ends, [*given.values(), *pins], log)
    if assigns and whole is not as_given:  # The user's own function would draw its masks.
        source = dataclasses.replace(source, calls=None)

    real_outputs, lifted, state = dict(outputs), None, {}
    if assigns or source.variable_names:
        feeds = [*cuts, *endpoints.open_feeds(graph, ends, [*cuts, *pins])]
        unknown = [*given.values(), *(feeds or [Ref(n.name) for n in needed.values() if n.op.endswith("WithDefault")])]
        lifted = stateful.lift(source, whole, graph, ends, effects, {**dict.fromkeys(unknown), **pins})
    if lifted is not None:
        whole, graph = lifted.graph, TfGraph.of(lifted.graph)
        state = {variables[root]: root for root in lifted.following}
        given = {name: ref for name, ref in given.items() if ref.node not in lifted.following}
        outputs = {name: lifted.moved.get(ref, ref) for name, ref in outputs.items()}
        outputs |= {name + NEXT: lifted.following[root] for name, root in state.items()}
        ends = list(outputs.values())
    for name in options.output_names():
        if engine_name(name) not in outputs and engine_name(name).removesuffix(NEXT) in variables.values():
            raise InputError(f"{name!r} is no output: no call carries that variable on.", "Leave it out of --output.")

    found = endpoints.open_feeds(graph, ends, [*given.values(), *pins])
    needed = graph.upstream(ends, [*given.values(), *pins, *found])
    defaults = [Ref(node.name) for node in needed.values() if node.op == "PlaceholderWithDefault"]
    if not given and not found:
        found, defaults = defaults, []
    for ref in defaults:
        log.note(f"{ref.short!r} keeps its default value. Override it with --set or --input.")
    if names := [node.name for node in needed.values() if node.op in VARIABLES]:
        raise InputError(
            f"the graph is not frozen: it still has {len(names)} variable(s), such as {names[0]!r}, without values.",
            "Convert the checkpoint (its .meta file) or the SavedModel instead; trt-migrate freezes those itself.",
        )

    keys = by_tensor(source.inputs)
    used = {*ends, *(ref for node in needed.values() for ref in node.inputs)}
    inputs = []
    for name, ref in (*given.items(), *((keys.get(ref, ref.short), ref) for ref in found)):
        if ref not in used:
            log.warn(f"No output depends on input {engine_name(name)!r}; the engine takes it and ignores it.")
        if ref in found and not graph.nodes[ref.node].op.startswith("Placeholder"):
            log.note(
                f"{ref.short!r} came from a training queue or iterator, and is now an input. --input cuts elsewhere."
            )
        inputs.append(Input(engine_name(name), str(ref), _numpy_type(graph, ref), declared(ref), ranges.get(name)))
    carried = None
    if lifted is not None and assigns:
        fed = {spec.name: Ref.parse(spec.tensor) for spec in inputs}
        replay = Replay(source, lifted, fed, real_outputs, state, effects, pins, options.allow_code)
        carried = State({name: lifted.values[root] for name, root in state.items()}, replay)
        for name, value in carried.first.items():
            shape, size = list(value.shape), ShapeRange.parse(name, value.shape)
            if ranges.get(name) not in (None, size):
                raise InputError(f"{name!r} is state, and has the shape {shape}.", "Leave it out of --input.")
            inputs.append(Input(name, str(Ref(state[name])), value.dtype, shape, size))
    if state:
        log.note(
            f"The model keeps state: {', '.join(state)}. Each is an input NAME and an output NAME{NEXT}, "
            "which the next call takes. state.npz holds the first values."
        )
    check_distinct(inputs, dict.fromkeys(outputs, ""), list(map(str, pins)))

    cuts = [Ref.parse(spec.tensor) for spec in inputs]
    results = {name: Ref(stand_in(graph, ref)) if ref in (*cuts, *pins) else ref for name, ref in outputs.items()}
    model = TfModel(
        cut(whole, graph, ends, cuts, pins),
        inputs,
        results,
        {spec.name: stand_in(graph, ref) for spec, ref in zip(inputs, cuts, strict=True)},
        {ref.short: value for ref, value in pins.items()},
        options,
        log,
        None if pins else _unfrozen(source, inputs, results),
        carried,
        altered=source.altered,
    )
    if options.data is None:
        model.narrow_inputs()
    return model


def _inner_inputs(source: Source, graph: TfGraph) -> list[Ref]:
    """Return the inputs of a TensorFlow 1 signature that the graph would otherwise compute, as from a parser."""
    if source.kind != "saved_model" or source.inputs:
        return []
    refs = dict.fromkeys(Ref.parse(name) for name in source.aliases.values() if name not in source.outputs.values())
    return [ref for ref in refs if ref.node in graph.nodes and not graph.nodes[ref.node].op.startswith("Placeholder")]


def _inference_values(
    named: TfGraph, whole: v1.GraphDef, graph: TfGraph, ends: list[Ref], cuts: list[Ref]
) -> Iterator[tuple[TfNode, Any, str]]:
    """Yield the training switches and rates. A switch may be a variable of `named`, which is frozen in `graph`."""
    stored = [node.name for node in named.nodes.values() if node.op in ("Variable", "VariableV2")]
    flags = {
        name: [make_node(name, "Placeholder", dtype=tf.bool, shape=tf.TensorShape([]))]
        for name in stored
        if named.dtype(Ref(name)).is_bool and named.nodes[name].attrs["shape"] == []
        if name in graph.nodes and graph.nodes[name].op == "Const"
    }
    graph = TfGraph.of(replaced(whole, flags)) if flags else graph
    return training.inference_values(graph, graph.upstream(ends, cuts), {ref.node for ref in cuts})


def _effects(
    source: Source,
    graph: TfGraph,
    options: Options,
    ends: list[Ref],
    cuts: list[Ref],
    variables: dict[str, str],
    log: Log,
) -> list[Ref]:
    """Return the nodes that run in each call beside the outputs."""
    effects, wanted = list(map(Ref, source.effects)), set(map(engine_name, options.output_names()))
    for root, updates in stateful.separate_updates(graph, [*ends, *effects], cuts).items() if variables else ():
        if root in variables and variables[root] + NEXT in wanted:
            effects += [Ref(node.name) for node in updates]
        elif root in variables and not all(node.op.startswith("AssignSub") for node in updates):  # A moving average.
            log.note(
                f"No output waits for {updates[0].name!r}, so {variables[root]!r} keeps its value. "
                f"If your program runs that node in each call, add --output {variables[root]}{NEXT}."
            )
    return effects


def _unfrozen(source: Source, inputs: list[Input], results: dict[str, Ref]) -> Callable[[Tensors], Tensors] | None:
    """Return the model before it was frozen, under the engine's names, unless its inputs are cut."""
    takes, gives, original = by_tensor(source.inputs), by_tensor(source.outputs), source.original
    if original is None or {Ref.parse(spec.tensor) for spec in inputs} != set(takes):
        return None

    def run(feed: Tensors) -> Tensors:
        found = original({takes[Ref.parse(spec.tensor)]: feed[spec.name] for spec in inputs})
        return {name: found[gives[ref]] for name, ref in results.items() if ref in gives}

    return run


def _numpy_type(graph: TfGraph, ref: Ref) -> np.dtype[np.generic]:
    node = graph.nodes[ref.node]
    dtype = node.attrs["dtype"] if node.op in VARIABLES else graph.dtype(ref)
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


def _outputs(
    source: Source, graph: TfGraph, options: Options, cuts: list[Ref], variables: dict[str, str], log: Log
) -> dict[str, Ref]:
    following = {name + NEXT for name in variables.values()}
    if names := [name for name in options.output_names() if engine_name(name) not in following] or list(source.outputs):
        return {engine_name(name): _resolve(name, source, graph) for name in names}
    if not cuts and not any(endpoints.is_feed(n) or n.op == "PlaceholderWithDefault" for n in graph.nodes.values()):
        _refuse_initialisers(graph)
    found = endpoints.likely_outputs(graph, cuts)
    if not 0 < len(found) <= MOST_DEDUCED_OUTPUTS:
        examples = f"The last of them: {', '.join(ref.short for ref in found[-5:])}" if found else ""
        raise InputError(
            f"cannot tell the outputs: {len(found)} tensors look like one.", examples, "Name them with --output."
        )
    log.note(f"Outputs deduced: {', '.join(ref.short for ref in found)}. Choose others with --output.")
    return {ref.short: ref for ref in found}


def _refuse_initialisers(graph: TfGraph) -> None:
    ends = [node for node in graph.nodes.values() if node.inputs and not graph.consumers.get(node.name)]
    if ends and all(node.op.startswith("Assign") for node in ends):
        raise InputError(
            "the graph holds no network: it has no input, and only gives variables their first values.",
            "It may have been frozen with the initialiser as its output. Freeze it again with the prediction's name,",
            "or convert the checkpoint (its .meta file).",
        )


def _without_dropout(
    whole: v1.GraphDef, graph: TfGraph, ends: list[Ref], cuts: list[Ref], log: Log
) -> tuple[v1.GraphDef, TfGraph]:
    replacements = training.live_dropout(graph, graph.upstream(ends, cuts))
    replacements = {name: nodes for name, nodes in replacements.items() if Ref(name) not in cuts}
    if not replacements:
        return whole, graph
    log.note(
        f"Dropout is switched off at {len(replacements)} place(s), in the reference too "
        f"(first: {next(iter(replacements))!r}). "
        "To keep it, feed the mask with --input."
    )
    added = {node.name: node for nodes in replacements.values() for node in nodes}
    changed = with_nodes(whole, [*(node for node in whole.node if node.name not in added), *added.values()])
    return changed, TfGraph.of(changed)
