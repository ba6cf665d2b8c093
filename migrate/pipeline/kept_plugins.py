"""--plugin: keep the unknown plugins of a UFF graph as nodes for TensorRT's plugin registry.

Nothing but TensorRT can run such a node. So the graph is cut open at each one, the rest goes through the pipeline and
is proven, and the plugins are then put into the finished model.
"""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from migrate.bundle.report import TensorSpec
from migrate.deployment.board import SCRIPT
from migrate.errors import InputError
from migrate.events import Log
from migrate.frontends.model import RejectedError
from migrate.frontends.read import read
from migrate.frontends.uff import layouts
from migrate.frontends.uff.graph import ORIGINAL, Edge, UffGraph, UffNode
from migrate.frontends.uff.model import UffModel
from migrate.options import Options, ShapeRange
from migrate.pipeline import io_layout, stages
from migrate.pipeline.values import Conversion, Job
from migrate.samples.data import read_data
from migrate.samples.shapes import settle_shapes
from migrate.validation.arrays import Tensors
from migrate.validation.compare import Sample
from rewrites.ir.serialise import to_model

DOMAIN = "trt.plugins"


@dataclass(frozen=True)
class Opening:
    """The outputs and the input that stand where a plugin was."""

    plugin: UffNode
    operands: list[str]
    result: str


def run(source: Any, job: Job, on_read: stages.OnRead) -> Conversion:
    """As `stages.run`."""
    options, log = job.options, job.log
    with log.stage("read"):
        model, sizes = _whole_model(source, options, log)
        on_read(model.origin)
        data = read_data(options, model.inputs, list(model.pins), log)
        settle_shapes(model.inputs, data, log)
    if not model.unknown:
        log.warn("--plugin is not needed: every node converts to standard ops.")
        return stages.run(source, replace(job, options=replace(options, plugins=())), on_read)
    if options.precision not in ("fp32", "tf32") or options.edit or any(-1 in s.range.open_shape for s in model.inputs):
        raise InputError(
            "a plugin can be kept only with fixed shapes, in fp32 or tf32, and without an edit.",
            "Give each input one size with --input, and leave out --precision.",
        )
    graph, shapes, openings = _cut_open(model, sizes, log)
    outputs = [*model.outputs, *(name for opening in openings for name in opening.operands)]
    around = replace(options, inputs=shapes, outputs=outputs, plugins=(), reference=None, data=None)
    done = replace(stages.run(graph, replace(job, options=around), lambda _: None), origin=model.origin, others=())
    if done.error is not None:
        return done
    done = _with_true_samples(_put_back(done, openings), model, [feed for _, feed in data])
    if done.evidence is not None and not done.evidence.samples:
        if options.require_gpu:
            raise InputError("--require-gpu needs --reference here.")
        log.warn(f"Nothing says what the plugins compute. {SCRIPT} builds the engine; only --reference can prove it.")
    return done


def _whole_model(source: Any, options: Options, log: Log) -> tuple[UffModel, dict[str, tuple[int, ...]]]:
    """And the shapes that --input gives to plugins: there it states the result's shape, and does not cut."""
    ranges, first = options.input_ranges(), replace(options, inputs=None, reference=None)
    uncut = read(source, first, log)
    assert isinstance(uncut, UffModel), "`read` refuses --plugin for anything else"
    plugins = {node.name for node in uncut.unknown}
    sizes = {name: given.opt for name, given in ranges.items() if name in plugins and given is not None}
    inputs = {name: None if given is None else str(given) for name, given in ranges.items() if name not in sizes}
    return cast(UffModel, read(source, replace(options, inputs=inputs), log)), sizes


def _cut_open(
    model: UffModel, sizes: dict[str, tuple[int, ...]], log: Log
) -> tuple[UffGraph, dict[str, tuple[int, ...]], list[Opening]]:
    nodes, openings = dict(model.graph.nodes), []
    shapes = {spec.name: spec.range.opt for spec in model.inputs}

    def shape_of(edge: Edge) -> tuple[int, ...]:
        options = Options(inputs=shapes, outputs=["shape#"], pins=model.options.pins, lowerings=model.options.lowerings)
        graph = UffGraph({**nodes, "shape#": UffNode("shape#", "Identity", [edge])})
        value = UffModel(graph, options, Log()).export().outputs["shape#"]
        return tuple(value.fixed(axis) for axis in range(value.rank))

    def add(name: str, edge: Edge, permutation: list[int] | None) -> str:
        nodes[name] = UffNode(name, "Transpose" if permutation else "Identity", [edge], {"permutation": permutation})
        return name

    for plugin in model.unknown:
        if not plugin.inputs:
            raise InputError(f"the plugin {plugin.name!r} has no input.", "Give it a lowering instead.")
        if plugin.name in sizes or ORIGINAL in plugin.fields:
            shape = sizes.get(plugin.name) or shape_of(Edge.parse(plugin.fields[ORIGINAL]))
        else:
            shape = shape_of(plugin.inputs[0])
            flag = shlex.quote(f"{plugin.name}={ShapeRange(shape, shape, shape)}")
            log.warn(f"The plugin {plugin.name!r} is taken to keep its input's shape. If not, change:  --input {flag}")
        is_last = bool(layouts.channels_last(model.graph, plugin))  # Plugins took and gave planar images.
        operands = [
            add(f"{plugin.name}/input{index}", edge, [0, 3, 1, 2] if is_last and len(shape_of(edge)) == 4 else None)
            for index, edge in enumerate(plugin.inputs)
        ]
        result, is_moved = f"{plugin.name}/output", is_last and len(shape) == 4
        shapes[result] = tuple(io_layout.moved_shape(shape)) if is_moved else shape
        nodes[result] = UffNode(result, "Input", [])
        add(plugin.name, Edge(result), [0, 2, 3, 1] if is_moved else None)
        openings.append(Opening(plugin, operands, result))
    return UffGraph(nodes), shapes, openings


def _put_back(done: Conversion, openings: Sequence[Opening]) -> Conversion:
    assert done.default is not None
    specs = {spec.name: spec for spec in (*done.inputs, *done.outputs)}
    model = to_model(done.default.graph, hidden={y.name for y in done.default.graph.outputs} - specs.keys())
    graph = gs.import_onnx(model)
    tensors = graph.tensors()

    def as_the_plugin_has_it(name: str, is_operand: bool) -> gs.Variable:
        """--io-layout may have moved the ends of the opening too."""
        if not specs[name].channels_first:
            return tensors[name]
        other, order = gs.Variable(f"{name}#plugin"), io_layout.moved_shape(range(len(specs[name].shape)))
        ends = [tensors[name], other] if is_operand else [other, tensors[name]]
        perm = np.argsort(order).tolist() if is_operand else order
        graph.nodes.append(gs.Node("Transpose", other.name, {"perm": perm}, ends[:1], ends[1:]))
        return other

    for opening in openings:
        plugin = opening.plugin
        fields = {key: plugin.fields[key] for key in sorted(plugin.plugin_fields) if plugin.fields[key] != []}
        operands = [as_the_plugin_has_it(name, True) for name in opening.operands]
        result = as_the_plugin_has_it(opening.result, False)
        graph.nodes.append(gs.Node(plugin.op[1:], plugin.name, fields, operands, [result], DOMAIN))
    closed = {name for opening in openings for name in (*opening.operands, opening.result)}
    graph.inputs, graph.outputs = ([t for t in side if t.name not in closed] for side in (graph.inputs, graph.outputs))
    inputs, outputs = ([spec for spec in side if spec.name not in closed] for side in (done.inputs, done.outputs))
    graph.import_domains = [*model.opset_import, onnx.helper.make_opsetid(DOMAIN, 1)]
    default = replace(done.default, with_plugins=gs.export_onnx(graph.toposort(), ir_version=model.ir_version))
    plugins = sorted({opening.plugin.op[1:] for opening in openings})
    return replace(done, inputs=inputs, outputs=outputs, default=default, plugins=plugins)


def _with_true_samples(done: Conversion, model: UffModel, data: list[Tensors]) -> Conversion:
    """So far the plugins' results were random numbers. There are no samples if nothing says what they should be."""
    assert done.evidence is not None

    def moved(arrays: Tensors, specs: Sequence[TensorSpec], back: bool) -> Tensors:
        orders = {
            s.name: io_layout.moved_shape(range(len(s.shape))) if s.channels_first else range(len(s.shape))
            for s in specs
        }
        return {n: arrays[n].transpose(np.argsort(order) if back else order).copy() for n, order in orders.items()}

    if model.frozen is None and not all(ORIGINAL in plugin.fields for plugin in model.unknown):
        return replace(done, evidence=replace(done.evidence, samples=(), probes=()))
    feeds = [*data, *(moved(sample.inputs, done.inputs, True) for sample in done.evidence.samples)]
    reference = model.reference()
    try:
        results = [reference.run(feed) for feed in feeds]
    except RejectedError as error:
        raise InputError(f"{reference.name} cannot run the model: {error}", "Check the shapes.") from error
    for spec in done.outputs:
        if list(shape := moved(results[0], [spec], False)[spec.name].shape) != spec.shape:
            raise InputError(
                f"{spec.name!r} has shape {list(shape)} in {reference.name}, and {spec.shape} after the plugins.",
                "Give the shape of each plugin's result:  --input PLUGIN_NODE=SHAPE",
            )
    pairs = zip(feeds, results, strict=True)
    samples = [Sample(moved(x, done.inputs, False), moved(y, done.outputs, False)) for x, y in pairs]
    return replace(done, evidence=replace(done.evidence, reference=reference.name, samples=samples, probes=()))
