"""--plugin: keep the unknown plugins of a UFF graph as nodes for TensorRT's plugin registry.

Nothing but TensorRT can run such a node. So the graph is cut open at each one, the rest goes through the pipeline and
is proven, and the plugins are then put into the finished model.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from migrate.bundle.report import TensorSpec
from migrate.errors import InputError
from migrate.events import Log
from migrate.frontends.detect import detect
from migrate.frontends.model import RejectedError
from migrate.frontends.read import read
from migrate.frontends.uff import layouts
from migrate.frontends.uff.file import read_uff
from migrate.frontends.uff.graph import ORIGINAL, REGISTERED_ORDER, Edge, UffGraph, UffNode
from migrate.frontends.uff.lower_plugins import PLUGINS
from migrate.frontends.uff.model import UffModel
from migrate.options import Options
from migrate.pipeline import io_layout, stages
from migrate.pipeline.plugin_options import PluginOutput, attributes, split_pins, stated_outputs
from migrate.pipeline.values import Conversion, Job
from migrate.samples.data import read_data, store_preprocessing
from migrate.samples.shapes import settle_shapes
from migrate.validation.arrays import Tensors
from migrate.validation.compare import Sample
from migrate.validation.strength import can_fail
from rewrites.ir.serialise import to_model

DOMAIN = "trt.plugins"


@dataclass(frozen=True)
class Opening:
    """The outputs and the inputs that stand where a plugin was."""

    plugin: UffNode
    attributes: dict[str, Any]
    operands: list[str]
    results: list[str | None]
    """One for each of the plugin's outputs. None if nothing reads it."""


def run(source: Any, job: Job, on_read: stages.OnRead) -> Conversion:
    """Do what `stages.run` does, and keep the unknown plugins."""
    options, log = job.options, job.log
    with log.stage("read"):
        model, stated, fields = _whole_model(source, options, log)
        on_read(model.origin)
        preprocessing = store_preprocessing(options, model.inputs, job.folder, log)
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
    graph, shapes, openings = _cut_open(model, stated, fields, log)
    outputs = [*model.outputs, *(name for opening in openings for name in opening.operands)]
    around = replace(model.options, inputs=shapes, outputs=outputs, plugins=(), plugin_outputs=(), reference=None)
    job = replace(job, options=replace(around, data=None, pixel_range=None, preprocess=None, calibration_samples=None))
    done = stages.run(graph, job, lambda _: None)
    done = replace(done, origin=model.origin, model=model, preprocessing=preprocessing, others=())
    if done.error is not None:
        return done
    done = _put_back(done, openings)
    assert done.evidence is not None
    if model.frozen is not None or all(ORIGINAL in o.plugin.fields and not any(o.results[1:]) for o in openings):
        return _with_true_samples(done, model, [feed for _, feed in data])
    if options.require_gpu:
        raise InputError("--require-gpu cannot be met: nothing says what the plugins compute.", "Give --reference.")
    log.warn("Nothing says what the plugins compute, so an engine can be built but not validated. Give --reference.")
    return replace(done, evidence=replace(done.evidence, samples=(), probes=()))


def _whole_model(source: Any, options: Options, log: Log) -> tuple[UffModel, dict[Edge, PluginOutput], dict[str, Any]]:
    """Return the model with its plugins in place, and the outputs and fields that the user has stated for them."""

    def opened(log: Log, **changes: Any) -> UffModel:
        model = read(source, replace(options, **changes), log)
        assert isinstance(model, UffModel), "`read` refuses --plugin for anything else"
        return model

    names = options.output_names()
    as_ports = [re.sub(r"_([1-9]\d?)$", r":\1", name) for name in names]
    nodes = _nodes(source)
    custom = {name for name, node in nodes.items() if node.op.startswith("_") and node.op not in PLUGINS}
    names = [
        port if name not in nodes and Edge.parse(port).node in custom else name
        for name, port in zip(names, as_ports, strict=True)
    ]
    pins, fields = split_pins(options.pins or {}, nodes)
    first = opened(Log(), outputs=names, pins=pins, reference=None)
    plugins = [node.name for node in first.unknown]
    for name in (name for name in fields if name.rpartition(".")[0] not in plugins):
        raise InputError(f"--set {name} names a field of a node that is no kept plugin.", "Leave it out.")
    stated = stated_outputs(options, plugins)
    if not names:  # The UFF parser marked all outputs of a marked plugin.
        further = [f"{node}:{port}" for node, port in sorted(stated) if port and node in first.outputs]
        names = list(dict.fromkeys([*first.outputs, *further])) if further else []
    model = opened(log, outputs=names, pins=pins)
    edges = {name: Edge.parse(tensor) for name, tensor in model.outputs.items()}
    model.outputs = {
        _binding(edges[name], nodes) if edges[name].node in plugins else name: tensor
        for name, tensor in model.outputs.items()
    }
    return model, stated, fields


def _nodes(source: Any) -> Mapping[str, UffNode]:
    """Return the nodes of a UFF graph, and none for a model of another format."""
    if isinstance(source, str | os.PathLike):
        kind, path = detect(Path(source))
        return read_uff(path, kind == "uff_text").nodes if kind.startswith("uff") else {}
    return source.nodes if isinstance(source, UffGraph) else read_uff(source).nodes if isinstance(source, bytes) else {}


def _binding(edge: Edge, taken: Collection[str]) -> str:
    """Name a plugin's output as the UFF parser did: NODE, NODE_1, NODE_2."""
    name = f"{edge.node}_{edge.port}" if edge.port else edge.node
    return f"{edge.node}/result{edge.port}" if edge.port and name in taken else name


def _cut_open(
    model: UffModel, stated: Mapping[Edge, PluginOutput], fields: Mapping[str, Any], log: Log
) -> tuple[UffGraph, dict[str, tuple[int, ...]], list[Opening]]:
    """Return the graph with outputs and inputs in place of each plugin, and the shapes of all its inputs."""
    ports = {plugin.name: {0, *(e.port or 0 for e in stated if e.node == plugin.name)} for plugin in model.unknown}
    wanted = {Edge.parse(tensor) for tensor in model.outputs.values()}
    nodes, openings = dict(model.graph.nodes), []
    shapes = {spec.name: spec.range.opt for spec in model.inputs}

    def rewired(edge: Edge, reader: UffNode) -> list[Edge]:
        if edge.node not in ports:
            return [edge]
        read_ports = [edge.port or 0]
        if edge.port is None and len(ports[edge.node]) > 1:
            read_ports = list(range(max(ports[edge.node]) + 1)) if reader.op == "Concat" else [0]
            taken = "all of them" if reader.op == "Concat" else "the first"
            log.note(f"The file does not say which output of {edge.node!r} {reader.name!r} reads: it gets {taken}.")
        wanted.update(edges := [Edge(edge.node, port) for port in read_ports])
        return [Edge(_binding(edge, model.graph.nodes), 0) for edge in edges]

    def described(edge: Edge) -> PluginOutput:
        options = Options(inputs=shapes, outputs=["shape#"], pins=model.options.pins, lowerings=model.options.lowerings)
        graph = UffGraph({**nodes, "shape#": UffNode("shape#", "Identity", [edge])})
        value = UffModel(graph, options, Log()).export().outputs["shape#"]
        return PluginOutput(tuple(value.fixed(axis) for axis in range(value.rank)), value.dtype.name)

    def output_of(plugin: UffNode, port: int) -> PluginOutput:
        if Edge(plugin.name, port) in stated:
            return stated[Edge(plugin.name, port)]
        if port:
            raise InputError(
                f"output {port} of the plugin {plugin.name!r} is read, and the file does not give its shape.",
                f"State it:  --plugin-output {shlex.quote(f'{plugin.name}:{port}')}=SHAPE[:TYPE]",
            )
        if ORIGINAL in plugin.fields:
            return described(Edge.parse(plugin.fields[ORIGINAL]))
        like = described(plugin.inputs[0])
        flag = shlex.quote(f"{plugin.name}={'x'.join(map(str, like.shape))}:{like.dtype}")
        log.warn(f"The plugin {plugin.name!r} is taken to give its input's shape. If not:  --plugin-output {flag}")
        return like

    def add(name: str, edge: Edge, permutation: list[int] | None) -> str:
        nodes[name] = UffNode(name, "Transpose" if permutation else "Identity", [edge], {"permutation": permutation})
        return name

    for node in (node for node in model.order if node.name not in model.cuts):
        nodes[node.name] = replace(node, inputs=[new for edge in node.inputs for new in rewired(edge, node)])
    for plugin in [nodes[name] for name in ports]:
        if not plugin.inputs:
            raise InputError(f"the plugin {plugin.name!r} has no input.", "Give it a lowering instead.")
        if onnx.defs.has(plugin.op[1:]):
            log.warn(f"{plugin.op[1:]} is also an ONNX operator, which TensorRT uses instead if it has it.")
        is_last = bool(layouts.channels_last(model.graph, model.graph.nodes[plugin.name]))  # Plugins work in NCHW.
        operands = [
            add(f"{plugin.name}/input{i}", x, [0, 3, 1, 2] if is_last and len(described(x).shape) == 4 else None)
            for i, x in enumerate(plugin.inputs)
        ]
        used = sorted(edge.port or 0 for edge in wanted if edge.node == plugin.name)
        results: list[str | None] = [None] * (max(*used, *ports[plugin.name]) + 1)
        for port in used:
            shape, dtype = output_of(plugin, port)
            results[port] = result = f"{plugin.name}/output{port}"
            is_moved = is_last and len(shape) == 4
            shapes[result] = tuple(io_layout.moved_shape(shape)) if is_moved else shape
            nodes[result] = UffNode(result, "Input", [], {"dtype": dtype, REGISTERED_ORDER: "NHWC"})
            add(_binding(Edge(plugin.name, port), model.graph.nodes), Edge(result), [0, 2, 3, 1] if is_moved else None)
        openings.append(Opening(plugin, attributes(plugin, fields), operands, results))
    return UffGraph(nodes), shapes, openings


def _put_back(done: Conversion, openings: Sequence[Opening]) -> Conversion:
    assert done.default is not None
    specs = {spec.name: spec for spec in (*done.inputs, *done.outputs)}
    model = to_model(done.default.graph, hidden={y.name for y in done.default.graph.outputs} - specs.keys())
    graph = gs.import_onnx(model)
    tensors = graph.tensors()

    def in_plugin_layout(name: str, is_operand: bool) -> gs.Variable:
        """Undo --io-layout, which may have transposed the tensors around a plugin too."""
        if not specs[name].channels_first:
            return tensors[name]
        other, order = gs.Variable(f"{name}#plugin"), io_layout.moved_shape(range(len(specs[name].shape)))
        ends = [tensors[name], other] if is_operand else [other, tensors[name]]
        perm = np.argsort(order).tolist() if is_operand else order
        graph.nodes.append(gs.Node("Transpose", other.name, {"perm": perm}, ends[:1], ends[1:]))
        return other

    for opening in openings:
        plugin = opening.plugin
        operands = [in_plugin_layout(name, True) for name in opening.operands]
        results = [
            in_plugin_layout(name, False) if name else gs.Variable(f"{plugin.name}#unused{port}")
            for port, name in enumerate(opening.results)
        ]
        graph.nodes.append(gs.Node(plugin.op[1:], plugin.name, opening.attributes, operands, results, DOMAIN))
    closed = {name for opening in openings for name in (*opening.operands, *opening.results)}
    graph.inputs, graph.outputs = ([t for t in side if t.name not in closed] for side in (graph.inputs, graph.outputs))
    inputs, outputs = ([spec for spec in side if spec.name not in closed] for side in (done.inputs, done.outputs))
    graph.import_domains = [*model.opset_import, onnx.helper.make_opsetid(DOMAIN, 1)]
    default = replace(done.default, with_plugins=gs.export_onnx(graph.toposort(), ir_version=model.ir_version))
    plugins = sorted({opening.plugin.op[1:] for opening in openings})
    return replace(done, inputs=inputs, outputs=outputs, default=default, plugins=plugins)


def _with_true_samples(done: Conversion, model: UffModel, data: list[Tensors]) -> Conversion:
    """Replace the samples, in which the plugins' results are random numbers, with those of the whole model."""
    assert done.evidence is not None

    def moved(arrays: Tensors, specs: Sequence[TensorSpec], back: bool) -> Tensors:
        orders = {
            s.name: io_layout.moved_shape(range(len(s.shape))) if s.channels_first else range(len(s.shape))
            for s in specs
        }
        return {n: arrays[n].transpose(np.argsort(order) if back else order).copy() for n, order in orders.items()}

    feeds = [*data, *(moved(sample.inputs, done.inputs, True) for sample in done.evidence.samples)]
    reference = model.reference()
    try:
        results = [reference.run(feed) for feed in feeds]
    except RejectedError as error:
        raise InputError(f"{reference.name} cannot run the model: {error}", "Check the shapes.") from error
    for spec in done.outputs:
        want = results[0][spec.name]
        shape = io_layout.moved_shape(want.shape) if spec.channels_first and want.ndim > 2 else list(want.shape)
        if shape != spec.shape or (want.dtype.kind == "f") != (np.dtype(spec.dtype).kind == "f"):
            raise InputError(
                f"{spec.name!r} is {want.dtype}{shape} in {reference.name}, "
                f"and {spec.dtype}{spec.shape} after the plugins.",
                "State each output of each plugin:  --plugin-output NODE[:INDEX]=SHAPE[:TYPE]",
            )
    pairs = zip(feeds, results, strict=True)
    samples = [Sample(moved(x, done.inputs, False), moved(y, done.outputs, False)) for x, y in pairs]
    criteria = done.evidence.criteria._replace(noise={})  # That noise was measured on other values.
    if not can_fail(samples, criteria, list(samples[0].outputs)):
        raise InputError(
            "no check could fail on these inputs, so the plugins cannot be proven.",
            "Give inputs that the model responds to with --data, or name an earlier tensor with --output.",
        )
    evidence = replace(done.evidence, reference=reference.name, samples=samples, probes=(), criteria=criteria)
    return replace(done, evidence=evidence)
