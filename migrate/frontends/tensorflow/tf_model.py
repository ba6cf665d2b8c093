"""A cut TensorFlow graph as a `Model`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from migrate.events import Log
from migrate.frontends import earlier
from migrate.frontends.model import Exported, Input, Reference, State
from migrate.frontends.tensorflow.graph import Ref, TfGraph
from migrate.frontends.tensorflow.library import v1
from migrate.frontends.tensorflow.reference.reference import TfReference
from migrate.frontends.tensorflow.source import Source
from migrate.options import Options


class TfModel:
    origin: Mapping[str, str]

    def __init__(
        self,
        graph_def: v1.GraphDef,
        inputs: list[Input],
        results: dict[str, Ref],
        placeholders: dict[str, str],
        pins: dict[str, np.ndarray],
        source: Source,
        options: Options,
        log: Log,
        state: State | None = None,
    ) -> None:
        """`results` and `placeholders` say where in `graph_def` the engine's outputs and inputs are."""
        self.graph_def, self.graph = graph_def, TfGraph.of(graph_def)
        self.inputs, self.results, self.placeholders, self.pins = inputs, results, placeholders, pins
        self.outputs = {name: str(ref) for name, ref in results.items()}
        self.options, self.log, self.state = options, log, state
        by_tensor = {str(Ref.parse(tensor)): key for key, tensor in (*source.inputs.items(), *source.outputs.items())}
        tensors = {**{spec.name: spec.tensor for spec in inputs}, **self.outputs}
        self.signature_names = {name: by_tensor[tensor] for name, tensor in tensors.items() if tensor in by_tensor}
        takes_signature = {spec.tensor for spec in inputs} == {str(Ref.parse(t)) for t in source.inputs.values()}
        self.unfrozen = source.original if takes_signature and not pins else None

    def op_counts(self) -> dict[str, int]:
        return dict(
            Counter(node.op for node in self.graph.nodes.values() if node.op not in ("Const", "Identity")).most_common()
        )

    def export(self, keep_names: bool = False) -> Exported:
        from migrate.frontends.tensorflow.export.export import export

        return export(self, keep_names)

    def reference(self) -> Reference:
        return TfReference(self)

    def earlier(self, output: str) -> list[str]:
        return earlier.in_tensorflow(self.graph, self.results[output])
