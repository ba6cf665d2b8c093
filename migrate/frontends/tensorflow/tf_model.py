"""A cut TensorFlow graph as a `Model`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from migrate.events import Log
from migrate.frontends.alternatives import Alternative
from migrate.frontends.earlier import walk_back
from migrate.frontends.model import Exported, Input, Reference, State
from migrate.frontends.tensorflow.analysis import shapes
from migrate.frontends.tensorflow.analysis.detours import Detour, Detours
from migrate.frontends.tensorflow.cut import CutGraph, cut, stand_in
from migrate.frontends.tensorflow.graph import Ref, TfGraph
from migrate.frontends.tensorflow.nodes import with_nodes
from migrate.frontends.tensorflow.reference.reference import TfReference
from migrate.options import ShapeRange


@dataclass
class TfModel(CutGraph):
    state: State | None
    origin: Mapping[str, str] = field(default_factory=dict)

    def op_counts(self) -> dict[str, int]:
        return dict(Counter(n.op for n in self.graph.nodes.values() if n.op not in ("Const", "Identity")).most_common())

    def export(self, keep_names: bool = False) -> Exported:
        from migrate.frontends.tensorflow.export.export import export  # Importing tf2onnx takes a while.

        return export(self, keep_names)

    def reference(self) -> Reference:
        return TfReference(self)

    def release(self) -> None:
        self.graph_def = with_nodes(self.graph_def, (node for node in self.graph_def.node if node.op != "Const"))
        self.graph, self.unfrozen = TfGraph.of(self.graph_def), None

    def earlier(self, output: str) -> list[str]:
        def producer(ref: Ref) -> tuple[str, list[Ref]]:
            node = self.graph.nodes[ref.node]
            return node.op, [operand for operand in node.inputs if self.graph.source_of(operand).op != "Const"]

        return [str(ref) for ref in walk_back(self.results[output], producer) if self.graph.dtype(ref).is_floating]

    def narrow_inputs(self) -> None:
        """Declare the rank and the channels that the layers need, for the inputs that were given no shape."""
        nodes, ends = self.placeholders, list(self.results.values())
        unsettled = [spec for spec in self.inputs if spec.given is None]
        known = {nodes[s.name]: s.given.open_shape if s.given else s.declared for s in self.inputs}
        found = shapes.narrowed(self.graph, self.graph_def, ends, known, [nodes[spec.name] for spec in unsettled])
        for spec in unsettled:
            spec.declared = found[nodes[spec.name]]

    def alternatives(self, blocked: Collection[str]) -> Iterator[Alternative]:
        nodes = {*blocked, *(self.placeholders[name] for name in blocked if name in self.placeholders)}
        for detour in Detours(self.graph, list(self.results.values()), nodes, lambda refs: self._shapes(refs, "opt")):
            yield Alternative(self._along(detour), detour.changes, detour.lost_layers)

    def _shapes(self, refs: Sequence[Ref], end: str) -> list[shapes.Declared]:
        given = {self.placeholders[spec.name]: list(getattr(spec.range, end)) for spec in self.inputs}
        inferred = shapes.infer(self.graph, self.graph_def, refs, given) or [None] * len(refs)
        recorded = (shapes.recorded_shape(self.graph.nodes[ref.node], ref.port) for ref in refs)
        return list(map(shapes.merged, inferred, recorded))

    def _along(self, detour: Detour) -> TfModel:
        graph, fed = self.graph, {Ref(self.placeholders[spec.name]): spec for spec in self.inputs}
        needed = graph.upstream(detour.outputs, [*detour.inputs, *detour.pins])
        inputs = {ref: replace(spec) for ref, spec in fed.items() if ref.node in needed}
        ends = (self._shapes(detour.inputs, end) if detour.inputs else () for end in ("min", "opt", "max"))
        for ref, *sizes in zip(detour.inputs, *ends, strict=True):
            dtype = np.dtype(graph.dtype(ref).as_numpy_dtype)
            declared = sizes[1]
            if detour.pins and declared == [-1]:  # The values of a sparse tensor.
                sizes = [[1]] * 3
            is_known = all(shape is not None and min(shape, default=1) > 0 for shape in sizes)
            given = ShapeRange(*(tuple(shape or ()) for shape in sizes)) if is_known else None
            inputs[ref] = Input(ref.short, str(ref), dtype, declared, given)
        pins = {ref: np.asarray(value, graph.dtype(ref).as_numpy_dtype) for ref, value in detour.pins.items()}
        pins |= {ref: np.resize(value, fed[ref].range.opt) for ref, value in pins.items() if ref in fed}
        names = {ref: name for name, ref in self.results.items()}
        other = replace(
            self,
            graph_def=cut(self.graph_def, graph, detour.outputs, list(inputs), pins),
            inputs=list(inputs.values()),
            results={names.get(ref, ref.short): ref for ref in detour.outputs},
            placeholders={spec.name: stand_in(graph, ref) for ref, spec in inputs.items()},
            pins=self.pins | {fed[ref].name if ref in fed else ref.short: value for ref, value in pins.items()},
            log=Log(),
            unfrozen=None,
        )
        other.narrow_inputs()
        return other
