"""Cut a UFF graph at its inputs and outputs, and deduce the fields that the file lacks."""

from __future__ import annotations

import numpy as np

from migrate.errors import InputError
from migrate.events import Log
from migrate.frontends.model import check_distinct, engine_name, no_such_tensor, pinned_value
from migrate.frontends.uff import adapting, feeds, layouts
from migrate.frontends.uff.file import element_type
from migrate.frontends.uff.graph import ORIGINAL, Edge, UffGraph, UffNode, damaged
from migrate.frontends.uff.lower import OPERATIONS
from migrate.frontends.uff.lower_plugins import PLUGINS
from migrate.frontends.uff.stock.catalogue import CATALOGUE, is_listed
from migrate.frontends.uff.stock.fields import is_first_version
from migrate.frontends.uff.walk import ARITY, drop_control_edges
from migrate.options import Options


class Subgraph:
    def __init__(self, graph: UffGraph, options: Options, log: Log) -> None:
        self.options, self.log = options, log
        self.lowerings = {f"_{op.removeprefix('_')}": lower for op, lower in (options.lowerings or {}).items()}
        self.graph = graph = self._without_needless_plugins(graph)
        for node in graph.nodes.values():
            node.is_stock = is_listed(node) and node.op not in self.lowerings and not options.plugins
        given = {self._node(name).name: shape for name, shape in options.input_ranges().items()}
        self.pins = {self._node(name).name: self._pin(name, value) for name, value in (options.pins or {}).items()}
        self.cuts = {*given, *self.pins}
        self.outputs = self._outputs(options.output_names())
        self.order = self._prepared_nodes()
        found = [node.name for node in self.order if node.op == "Input" and node.name not in self.cuts]
        self.inputs = [feeds.describe(graph, graph.nodes[name], given.get(name)) for name in (*given, *sorted(found))]
        self.unknown = [node for node in self.order if node.name not in self.cuts and not self._knows(node)]
        if all(node.op in ("Input", "Const", "Identity") for node in self.order) and not options.output_names():
            raise InputError(
                f"the UFF graph computes nothing: its output {next(iter(self.outputs))!r} is an input or a constant.",
                "It was written with the wrong output node. Convert the frozen graph instead.",
            )
        check_distinct(self.inputs, self.outputs, list(self.pins))

    def _without_needless_plugins(self, graph: UffGraph) -> UffGraph:
        replacing = [] if self.options.plugins else [node for node in graph.nodes.values() if ORIGINAL in node.fields]
        needless = [node for node in replacing if node.op not in self.lowerings]
        for op in sorted({node.op[1:] for node in needless}):
            self.log.note(f"The plugin {op} is not needed: the TensorFlow ops that it replaced are converted instead.")
        return graph.with_originals(node.name for node in needless)

    def _knows(self, node: UffNode) -> bool:
        if node.is_stock or node.op in ("Input", "Const", *OPERATIONS, *PLUGINS, *self.lowerings):
            return True
        if not node.op.startswith("_") or ORIGINAL in node.fields:
            return False
        from migrate.frontends.uff import custom

        return custom.is_tensorflow_op(node)

    def _node(self, typed: str) -> UffNode:
        if (node := self.graph.nodes.get(engine_name(typed))) is None:
            raise no_such_tensor(typed, list(self.graph.nodes))
        return node

    def _pin(self, name: str, value: object) -> np.ndarray:
        node = self._node(name)
        dtype = element_type(node) if node.op in ("Input", "Const") else None
        if dtype is None:  # The file does not say, so the value does.
            dtype = np.dtype(bool if isinstance(value, bool) else np.int32 if isinstance(value, int) else np.float32)
        return pinned_value(name, value, dtype, None if node.array is None else node.array.shape)

    def _outputs(self, names: list[str]) -> dict[str, str]:
        """Name the outputs as the old engine's bindings: a node's id, with _1 for a plugin's second output."""
        nodes, outputs = self.graph.nodes, {}
        if not names:
            names = sorted((name for name, node in nodes.items() if node.op == "MarkOutput"), key=lambda n: (len(n), n))
            if not names:
                raise InputError("the UFF file marks no output: it may be cut short.", "Name one with --output.")
        for name in map(engine_name, names):
            if name not in nodes and name[:-2] in nodes and name in _bindings(nodes[name[:-2]]):
                name = name[:-2]
            edge = Edge(name, 0) if name in nodes else Edge.parse(name)
            node = self._node(edge.node)
            if node.op == "MarkOutput" and not (node.inputs and all(edge.node in nodes for edge in node.inputs)):
                raise damaged(f"{node.name!r} marks nothing that is in the graph")
            for source, port in node.inputs if node.op == "MarkOutput" else [edge]:
                if len(bindings := _bindings(nodes[source])) > 1:
                    outputs.update(bindings)
                else:
                    tensor = f"{source}:{port}" if port else source
                    outputs[tensor] = tensor
        return outputs

    def _prepared_nodes(self) -> list[UffNode]:
        """Return the nodes to compute, after dropping their control edges and deducing their missing fields."""
        graph, ends = self.graph, [Edge.parse(tensor).node for tensor in self.outputs.values()]
        adapting.mark_box_heads(graph, self.cuts)
        nodes = [node for node in graph.needed(ends, self.cuts) if node.name not in self.cuts]
        for node in (node for node in nodes if node.op not in self.lowerings):
            if node.is_stock:
                drop_control_edges(node, CATALOGUE[node.op].inputs)
                self._say_what_is_assumed(node)
            elif node.per_box and node.op == "ConvTranspose":
                drop_control_edges(node, 2)
            elif node.op in OPERATIONS or node.op in PLUGINS:
                drop_control_edges(node, ARITY.get(node.op, 1))
            elif node.op.startswith("_") and self._knows(node):
                from migrate.frontends.uff import custom

                drop_control_edges(node, custom.most_inputs(node))
        computes_in_half = any(n.op == "_Cast" or (n.op == "Input" and element_type(n) == np.float16) for n in nodes)
        for node in nodes:
            if node.array is not None and node.array.dtype == np.float16 and not computes_in_half:
                node.array = node.array.astype(np.float32)
            elif node.op == "_ResizeNearest_TRT" or (node.is_stock and CATALOGUE[node.op].images):
                node.fields["channels_last"] = int(bool(layouts.channels_last(graph, node)))
            elif node.op == "Reduce" and "keepdims" not in node.fields:
                node.fields["keepdims"] = keeps = layouts.kept_axes(graph, node)
                self.log.note(
                    f"The file does not say whether {node.name!r} keeps its axes. Going by what reads it, it does"
                    + ("." if keeps else " not.")
                )
        return graph.needed(ends, self.cuts)

    def _say_what_is_assumed(self, node: UffNode) -> None:
        if built_in := CATALOGUE[node.op].built_in:
            self.log.warn(
                f"The file lacks what was compiled into {node.op[1:]}, so NVIDIA's numbers are used: {built_in}. "
                "If you built the plugin with others, convert the frozen graph, or keep yours with --plugin."
            )
        if is_first_version(node):
            self.log.note(
                f"{node.name!r} has only pooled_size, so it takes normalised boxes, as the first {node.op[1:]} did. "
                "That of TensorRT 8.5 does so only with legacy=1."
            )


def _bindings(node: UffNode) -> dict[str, str]:
    count = CATALOGUE[node.op].outputs if node.is_stock else 1 + (node.op == "_NMS_TRT")
    return {node.name: node.name, **{f"{node.name}_{port}": f"{node.name}:{port}" for port in range(1, count)}}
