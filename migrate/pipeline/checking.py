"""Hold a graph against the stored samples, in ONNX Runtime."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from migrate.bundle.folder import Sample
from migrate.errors import ConversionError
from migrate.validation.compare import Comparison, Criteria, fault, worst
from migrate.validation.cpu import CpuSession
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import ScratchWeightFile, save, to_model, weight_bytes

MOST_IN_MEMORY = 1 << 25
"""Larger weights are mapped from a file, which spares three copies."""


@contextmanager
def session_for(graph: Graph, scratch: Path) -> Iterator[CpuSession]:
    if weight_bytes(graph) <= MOST_IN_MEMORY:
        yield CpuSession(to_model(graph).SerializeToString())
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        save(graph, Path(folder, "model.onnx"), ScratchWeightFile(Path(folder, "weights")))
        yield CpuSession(Path(folder, "model.onnx"))


class Checker:
    """A `rewrites.driver.Check` that keeps its last comparisons."""

    def __init__(self, samples: Sequence[Sample], criteria: Criteria, scratch: Path) -> None:
        self.samples, self.criteria, self.scratch = samples, criteria, scratch
        self.comparisons: list[Comparison] = []
        self.graph: Graph | None = None
        self.cannot_run: str | None = None

    def __call__(self, graph: Graph) -> str | None:
        self.graph, self.comparisons, self.cannot_run = graph, [], None
        try:
            with session_for(graph, self.scratch) as session:
                results = [
                    self.criteria.compare("onnx", session.run(s.inputs), {**s.outputs, **s.probes})
                    for s in self.samples
                ]
        except ConversionError as error:
            self.cannot_run = str(error)
            return self.cannot_run
        self.comparisons = worst(comparison for result in results for comparison in result)
        return fault(self.comparisons)
