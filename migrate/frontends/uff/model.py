"""A UFF graph as a `Model`. Its reference is the frozen graph, or else its own nodes, evaluated one by one."""

from __future__ import annotations

import copy
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from migrate.errors import ConversionError, InputError, first_line
from migrate.events import Log
from migrate.frontends.earlier import walk_back
from migrate.frontends.model import Exported, Model, Reference, RejectedError, State, engine_name, jittered
from migrate.frontends.uff import adapting, feeds
from migrate.frontends.uff.evaluate import OPERATIONS
from migrate.frontends.uff.evaluate_plugins import PLUGINS
from migrate.frontends.uff.export import SHAPE_ERRORS, export, lower
from migrate.frontends.uff.graph import UNEDITED, Edge, UffGraph, UffNode
from migrate.frontends.uff.stock.evaluate import STOCK
from migrate.frontends.uff.subgraph import Subgraph
from migrate.frontends.uff.walk import operands
from migrate.options import Options
from migrate.validation.arrays import Tensors
from migrate.validation.cpu import CpuSession
from rewrites.ir.builder import Builder
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import to_model

TENSORFLOW_NAMES = {"Activation": "Relu", "Binary": "Add", "Stack": "Pack"}
"""`walk_back` knows only TensorFlow's names for these operations."""


class UffModel(Subgraph):
    origin: Mapping[str, str]
    state: State | None = None
    frozen: Model | None = None
    _open_ssd: Callable[[], Reference] | None = None

    def open_frozen(self, read: Callable[[Any, Options, Log], Model]) -> None:
        """Read the model that --reference names, or that the file carries, and cut it at the same tensors."""
        options, log, inputs = self.options, self.log, [spec.name for spec in self.inputs]
        pins = {name: value for name, value in self.pins.items() if not self.graph.nodes[name].absent}
        whole = Options(pins=pins, signature=options.signature, allow_code=options.allow_code)
        is_file = isinstance(options.reference, str | os.PathLike)
        named = f"--reference {options.reference}" if is_file else "the frozen graph"
        own = Log(lambda kind, text: log.warn(text) if kind == "warning" else None)
        ends = [node for node in self.order if node.op == "_NMS_TRT" and node.name not in self.cuts]
        if len(ends) == len(inputs) == 1 and "_NMS_TRT" not in self.lowerings:
            if options.reference is not None or UNEDITED in ends[0].fields:
                self._use_ssd(ends[0], lambda source: read(source, whole, own), named)
            return
        if options.reference is None:
            return
        same_cuts = replace(whole, inputs=dict.fromkeys(inputs), outputs=list(self.outputs.values()))
        try:
            frozen = read(options.reference, same_cuts, own)
        except InputError as error:
            raise InputError(
                f"{named} does not fit the UFF file: {error}",
                "It must have tensors of the same names. For a plugin's, name those before it with --output.",
            ) from error
        if frozen.origin["format"].startswith(("uff", "onnx")):
            raise InputError(f"{named} is not a TensorFlow model.", "Name the frozen graph.")
        if extra := [spec.name for spec in frozen.inputs if spec.name not in inputs]:
            raise InputError(f"{named} needs the input {extra[0]!r}, which the UFF file lacks.")
        self.frozen = frozen

    def _use_ssd(self, node: UffNode, read: Callable[[Any], Model], named: str) -> None:
        """Prove NMS_TRT against the graph's decoded boxes and scores, since no tensor of the graph holds its rows."""
        from migrate.frontends.ssd.structure import outline, pixel_range
        from migrate.frontends.tensorflow.tf_model import TfModel
        from migrate.frontends.uff.ssd_reference import SsdReference, counterpart, unedited_graph

        given = self.options.reference
        source = unedited_graph(node) if given is None else given
        try:
            frozen = read(source)
        except InputError as error:
            if given is not None:
                raise
            self.log.warn(f"Nothing checks the plugins' fields, since the frozen graph is refused: {first_line(error)}")
            return
        if not isinstance(frozen, TfModel):
            raise InputError(f"{named} is not a TensorFlow model.", "Name the frozen graph.")
        if (found := outline(frozen.graph)) is None and given is None:
            self.log.warn("The frozen graph is no SSD of the usual kind, so nothing checks the plugins' fields.")
            return
        if found is None:
            raise InputError(
                f"{named} does not fit the UFF file: it has no box decoder and suppression for NMS_TRT to stand for.",
                "Name the whole frozen graph, or name the tensors before the plugin with --output.",
            )

        def checked() -> Reference:
            reference = SsdReference(self, node, frozen, found)
            reference.check_fields(self._evaluated)
            is_all = all(Edge.parse(tensor).node == node.name for tensor in self.outputs.values())
            return reference if is_all else Evaluation(self)

        self.inputs[0].pixel_range = pixel_range(frozen, counterpart(self, frozen, found))
        self.frozen, self._open_ssd = frozen, checked

    @cached_property
    def _ssd(self) -> Reference | None:
        """Check an SSD's plugins once. That needs the input's shape, which is settled after reading."""
        return None if self._open_ssd is None else self._open_ssd()

    def _evaluated(self, edges: Sequence[Edge], feed: Tensors) -> list[np.ndarray]:
        part = copy.copy(self)
        part.outputs = {str(index): f"{node}:{port or 0}" for index, (node, port) in enumerate(edges)}
        return list(Evaluation(part).run(feed).values())

    def op_counts(self) -> dict[str, int]:
        return dict(Counter(node.op for node in self.order if node.op not in ("Const", "Identity")).most_common())

    def export(self, keep_names: bool = False) -> Exported:
        if self._open_ssd is not None and not self.unknown and not any(node.absent for node in self.order):
            self.reference()  # It names a wrong field, where the export would only see shapes that do not fit.
        return export(self, keep_names)

    def reference(self) -> Reference:
        if self._ssd is not None:
            return self._ssd
        return Evaluation(self) if self.frozen is None else Frozen(self.graph, self.frozen, self.outputs)

    def earlier(self, output: str) -> list[str]:
        if self.frozen is not None and self._open_ssd is None:
            return [engine_name(tensor) for tensor in self.frozen.earlier(self.outputs[output])]

        def producer(name: str) -> tuple[str, list[str]]:
            node = self.graph.nodes[name]
            edges = [] if name in self.cuts else [e for e in node.inputs if self.graph.nodes[e.node].op != "Const"]
            return TENSORFLOW_NAMES.get(node.op, node.op.removeprefix("_")), [e.node for e in edges if not e.port]

        return walk_back(Edge.parse(self.outputs[output]).node, producer)


class Evaluation:
    """UFF's operations and the stock plugins run in NumPy, and embedded TensorFlow ops in TensorFlow's kernels."""

    name = "the UFF graph evaluated on the CPU"

    def __init__(self, model: Subgraph) -> None:
        self.model = model
        self.graph = model.graph.with_originals(model.graph.nodes)
        self.order = self.graph.needed((Edge.parse(tensor).node for tensor in model.outputs.values()), model.cuts)
        for op in sorted({node.op for node in self.order if node.op in model.lowerings}):
            model.log.warn(f"Your lowering of {op[1:]} is its own reference, so nothing checks it. --reference would.")

    def run(self, feed: Tensors, inner: Sequence[str] = (), jitter: int | None = None) -> Tensors:
        graph, rng = self.graph, np.random.default_rng(jitter)
        fed = {name: value if jitter is None else jittered(value, rng) for name, value in feed.items()}
        results = {name: [feeds.adapted(graph, graph.nodes[name], value)] for name, value in fed.items()}
        results.update({name: [value] for name, value in self.model.pins.items()})
        wanted = {name: Edge.parse(tensor) for name, tensor in (*self.model.outputs.items(), *((n, n) for n in inner))}
        nodes = [node for node in self.order if node.name not in results]
        readers = Counter(edge.node for edge in (*wanted.values(), *(e for node in nodes for e in node.inputs)))
        for node in nodes:
            try:
                with np.errstate(all="ignore"):
                    results[node.name] = adapting.computed(
                        node, operands(graph, node, results), partial(self._evaluate, node)
                    )
            except (*SHAPE_ERRORS, UnsupportedError, ConversionError) as error:
                raise RejectedError(f"at node {node.name!r}: {first_line(error)}") from error
            for edge in node.inputs:
                readers[edge.node] -= 1
                if not readers[edge.node]:
                    del results[edge.node]
        return {name: np.asarray(results[node][port or 0], order="C") for name, (node, port) in wanted.items()}

    def _evaluate(self, node: UffNode, arrays: list[np.ndarray]) -> list[np.ndarray]:
        if node.op == "Const":
            if node.array is None:
                raise ValueError("its value is not in the file")
            return [node.array]
        if node.op in self.model.lowerings:
            b = Builder()
            inputs = [b.input(f"x{index}", array.dtype, array.shape) for index, array in enumerate(arrays)]
            values = lower(node, b, inputs, self.model.lowerings, self.model.log.warn)
            session = CpuSession(to_model(Graph(b, {f"y{i}": y for i, y in enumerate(values)})).SerializeToString())
            return list(session.run({x.name: array for x, array in zip(inputs, arrays, strict=True)}).values())
        function = STOCK[node.op] if node.is_stock else OPERATIONS.get(node.op) or PLUGINS.get(node.op)
        if function is None:
            from migrate.frontends.uff import custom

            return custom.evaluate(node, arrays)
        is_half = {array.dtype.name for array in arrays if array.dtype.kind == "f"} == {"float16"}
        result = function(node, *(array.astype(np.float32) if array.dtype == np.float16 else array for array in arrays))
        if isinstance(result, list):
            return result
        return [np.asarray(result, np.float16 if is_half and result.dtype.kind == "f" else None)]


class Frozen:
    """TensorFlow runs the graph that the file was made from."""

    def __init__(self, graph: UffGraph, frozen: Model, outputs: dict[str, str]) -> None:
        self.graph, self.outputs, self._reference = graph, outputs, frozen.reference()
        self.name = self._reference.name

    def run(self, feed: Tensors, inner: Sequence[str] = (), jitter: int | None = None) -> Tensors:
        fed = {name: feeds.adapted(self.graph, self.graph.nodes[name], value) for name, value in feed.items()}
        tensors = {name: "{}:{}".format(*Edge.parse(name)) for name in inner}
        results = self._reference.run(fed, list(tensors.values()), jitter)
        return {name: results[tensor] for name, tensor in (*self.outputs.items(), *tensors.items())}
