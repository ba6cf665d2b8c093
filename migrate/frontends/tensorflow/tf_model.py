"""A cut TensorFlow graph as a `Model`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from migrate.frontends.earlier import walk_back
from migrate.frontends.model import Exported, Reference, State
from migrate.frontends.tensorflow.cut import CutGraph
from migrate.frontends.tensorflow.graph import Ref
from migrate.frontends.tensorflow.reference.reference import TfReference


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

    def earlier(self, output: str) -> list[str]:
        def producer(ref: Ref) -> tuple[str, list[Ref]]:
            node = self.graph.nodes[ref.node]
            return node.op, [operand for operand in node.inputs if self.graph.source_of(operand).op != "Const"]

        return [str(ref) for ref in walk_back(self.results[output], producer) if self.graph.dtype(ref).is_floating]
