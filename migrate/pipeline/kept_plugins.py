"""--plugin: keep the unknown plugins of a UFF graph as nodes for TensorRT's plugin registry.

Nothing but TensorRT can run such a node. So the graph is cut open at each one, the rest goes through the pipeline and
is proven, and the plugins are then put into the finished model.
"""

from __future__ import annotations

import dataclasses
import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from migrate.bundle.folder import Bundle, Sample
from migrate.bundle.report import TensorSpec
from migrate.commands import finish
from migrate.deployment.board import CHECKER, SCRIPT, write_board_files
from migrate.errors import InputError
from migrate.events import Journal
from migrate.frontends.model import RejectedError
from migrate.frontends.read import read
from migrate.frontends.uff import layouts
from migrate.frontends.uff.graph import ORIGINAL, Edge, UffGraph, UffNode
from migrate.frontends.uff.model import UffModel
from migrate.options import Options, ShapeRange
from migrate.pipeline import io_layout
from migrate.pipeline import stages as pipeline
from migrate.runtime import proof as jobs
from migrate.samples.data import read_data
from migrate.samples.shapes import settle_shapes
from migrate.system.processes import isolated
from migrate.targets import Target
from migrate.validation.compare import Tensors

DOMAIN = "trt.plugins"


@dataclass(frozen=True)
class Opening:
    """The outputs and the input that stand where a plugin was."""

    plugin: UffNode
    operands: list[str]
    result: str


def run(source: Any, bundle: Bundle, destination: Path, options: Options, journal: Journal) -> None:
    """As `pipeline.run`."""
    libraries = _libraries(options)
    with journal.stage("read"):
        model, sizes = _whole_model(source, options, journal)
        data = read_data(options, model.inputs, list(model.pins), journal)
        settle_shapes(model.inputs, data, journal)
    if not model.unknown:
        journal.warn("--plugin is not needed: every node converts to standard ops.")
        pipeline.run(source, bundle, destination, dataclasses.replace(options, plugins=()), journal)
        return
    if options.precision not in ("fp32", "tf32") or options.edit or any(-1 in s.range.open_shape for s in model.inputs):
        raise InputError(
            "a plugin can be kept only with fixed shapes, in fp32 or tf32, and without an edit.",
            "Give each input one size with --input, and leave out --precision.",
        )
    graph, shapes, openings = _cut_open(model, sizes, journal)
    outputs = [*model.outputs, *(name for opening in openings for name in opening.operands)]
    around = dataclasses.replace(
        options, inputs=shapes, outputs=outputs, plugins=(), reference=None, data=None, build=False, require_gpu=False
    )
    pipeline.run(graph, bundle, destination, around, journal, one_form=True)
    _put_back(bundle, openings)
    has_reference = _store_true_samples(bundle, model, [feed for _, feed in data])
    write_board_files(bundle, Target.parse(options.target or "10"), libraries)
    _finish(bundle, destination, options, journal, libraries, has_reference)


def _libraries(options: Options) -> tuple[str, ...]:
    given = [options.plugins] if isinstance(options.plugins, str | os.PathLike) else options.plugins
    for path in (path for path in given if not Path(path).is_file()):
        raise InputError(f"the plugin library {path} does not exist.", "Check the path.")
    return tuple(str(Path(path).resolve()) for path in given)


def _whole_model(source: Any, options: Options, journal: Journal) -> tuple[UffModel, dict[str, tuple[int, ...]]]:
    """And the shapes that --input gives to plugins: there it states the result's shape, and does not cut."""
    ranges, first = options.input_ranges(), dataclasses.replace(options, inputs=None, reference=None)
    uncut = read(source, first, journal)
    assert isinstance(uncut, UffModel), "`read` refuses --plugin for anything else"
    plugins = {node.name for node in uncut.unknown}
    sizes = {name: given.opt for name, given in ranges.items() if name in plugins and given is not None}
    inputs = {name: None if given is None else str(given) for name, given in ranges.items() if name not in sizes}
    return UffModel(uncut.graph, dataclasses.replace(options, inputs=inputs), journal), sizes


def _cut_open(
    model: UffModel, sizes: dict[str, tuple[int, ...]], journal: Journal
) -> tuple[UffGraph, dict[str, tuple[int, ...]], list[Opening]]:
    nodes, openings = dict(model.graph.nodes), []
    shapes = {spec.name: spec.range.opt for spec in model.inputs}

    def shape_of(edge: Edge) -> tuple[int, ...]:
        options = Options(inputs=shapes, outputs=["shape#"], pins=model.options.pins, lowerings=model.options.lowerings)
        graph = UffGraph({**nodes, "shape#": UffNode("shape#", "Identity", [edge])})
        value = UffModel(graph, options, Journal()).export().outputs["shape#"]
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
            journal.warn(
                f"The plugin {plugin.name!r} is taken to keep its input's shape. If not, change:  --input {flag}"
            )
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


def _put_back(bundle: Bundle, openings: Sequence[Opening]) -> None:
    report, model = bundle.report, onnx.load(bundle.onnx_path)
    graph, specs = gs.import_onnx(model), {spec.name: spec for spec in (*report.inputs, *report.outputs)}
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
    report.inputs, report.outputs = (
        [s for s in side if s.name not in closed] for side in (report.inputs, report.outputs)
    )
    graph.import_domains = [*model.opset_import, onnx.helper.make_opsetid(DOMAIN, 1)]
    onnx.save(gs.export_onnx(graph.toposort(), ir_version=model.ir_version), bundle.onnx_path)
    report.onnx_sha256 = bundle.model_hash()


def _store_true_samples(bundle: Bundle, model: UffModel, data: list[Tensors]) -> bool:
    """So far the plugins' results were random numbers. False if nothing says what they should be."""
    report = bundle.report

    def moved(arrays: Tensors, specs: list[TensorSpec], back: bool) -> Tensors:
        orders = {
            s.name: io_layout.moved_shape(range(len(s.shape))) if s.channels_first else range(len(s.shape))
            for s in specs
        }
        return {n: arrays[n].transpose(np.argsort(order) if back else order).copy() for n, order in orders.items()}

    feeds = [*data, *(moved(sample.inputs, report.inputs, True) for sample in bundle.samples())]
    shutil.rmtree(bundle.path / "samples")
    report.samples, report.probes = [], []
    if model.frozen is None and not all(ORIGINAL in plugin.fields for plugin in model.unknown):
        return False
    reference = model.reference()
    try:
        results = [reference.run(feed) for feed in feeds]
    except RejectedError as error:
        raise InputError(f"{reference.name} cannot run the model: {error}", "Check the shapes.") from error
    for spec in report.outputs:
        if list(shape := moved(results[0], [spec], False)[spec.name].shape) != spec.shape:
            raise InputError(
                f"{spec.name!r} has shape {list(shape)} in {reference.name}, and {spec.shape} after the plugins.",
                "Give the shape of each plugin's result:  --input PLUGIN_NODE=SHAPE",
            )
    pairs = zip(feeds, results, strict=True)
    bundle.write_samples([Sample(moved(x, report.inputs, False), moved(y, report.outputs, False)) for x, y in pairs])
    report.reference = reference.name
    return True


def _finish(
    bundle: Bundle, destination: Path, options: Options, journal: Journal, libraries: Sequence[str], has_reference: bool
) -> None:
    report = bundle.report
    unproven = "ONNX matches the UFF graph around the plugins; the plugins are not proven; engine not built"
    flags = shlex.join(word for path in libraries for word in ("--plugin", path))
    if not has_reference:
        journal.warn(
            f"Nothing says what the plugins compute. {SCRIPT} builds the engine; only --reference can prove it."
        )
    elif options.build and (machine := isolated("starting", jobs.machine)).gpu and "rtx" not in machine.library:
        before = os.environ.get("LD_PRELOAD", "")
        os.environ["LD_PRELOAD"] = ":".join([*libraries, before])  # A library registers its plugins as it loads.
        try:
            finish.build_and_prove(bundle, journal, destination, runs=options.runs, require_gpu=True)
        finally:
            os.environ["LD_PRELOAD"] = before
        return
    else:
        journal.warn(f"Plugins need a GPU and `tensorrt`, not TensorRT-RTX. There, run:  python3 {CHECKER} {flags}")
    if options.require_gpu:
        raise finish.no_gpu(destination) if has_reference else InputError("--require-gpu needs --reference here.")
    report.status, report.verdict = "checked", unproven
