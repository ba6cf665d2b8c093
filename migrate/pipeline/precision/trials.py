"""Run trial graphs on the samples, and say how much of the tolerance they use up."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from migrate.pipeline.checking import session_for
from migrate.validation.arrays import Tensors, Tolerance, allowance, errors
from migrate.validation.compare import Criteria, Sample, trimmed
from migrate.validation.cpu import CpuSession
from rewrites.ir.graph import Graph

BUDGET = 0.7
"""The share of the tolerance that a trial may use. The GPU rounds at other places, and needs the rest."""
LAST_CHECK = (1 + BUDGET) / 2
"""The share that a finished choice may use in a run that the search has not seen."""
WIDE_WEIGHT, WIDE_PROBE_WEIGHT = BUDGET, BUDGET / 2
"""The errors on a `WideSample` count this much: an output may use the whole tolerance, and an inner tensor twice it."""


class WideSample(Sample):
    """A sample from a range that the user's inputs may or may not have."""

    span: tuple[float, float]

    @classmethod
    def of(cls, sample: Sample, span: tuple[float, float]) -> WideSample:
        wide = cls(*sample)
        wide.span = span
        return wide


def answered(session: CpuSession, feed: Tensors, like: Sample) -> Sample:
    """Return a sample with the session's answers, for the tensors that `like` has."""
    got = session.run(feed)
    outputs, probes = (
        {name: trimmed(got, name, like.expected).astype(value.dtype) for name, value in side.items()}
        for side in (like.outputs, like.probes)
    )
    return Sample(feed, outputs, probes)


@dataclass(frozen=True)
class Trials:
    samples: Sequence[Sample]
    criteria: Criteria
    scratch: Path

    def outputs(self, graph: Graph) -> Iterator[Tensors]:
        with session_for(graph, self.scratch) as session:
            yield from (session.run(sample.inputs) for sample in self.samples)

    def first_outputs(self, graph: Graph) -> Tensors:
        with session_for(graph, self.scratch) as session:
            return session.run(self.samples[0].inputs)

    def errors(self, graph: Graph) -> list[float]:
        """Return each sample's error, as a share of the tolerance."""
        return self.errors_of(self.outputs(graph))

    def errors_of(self, outputs: Iterable[Tensors]) -> list[float]:
        return [self._error(got, sample) for got, sample in zip(outputs, self.samples, strict=True)]

    def on(self, samples: Sequence[Sample]) -> Trials:
        return replace(self, samples=samples)

    def on_worst(self, found: Sequence[float]) -> Trials:
        """Keep only the sample that did worst, since a search runs many trials."""
        return self.on([self.samples[int(np.argmax(found))]])

    def _error(self, got: Tensors, sample: Sample) -> float:
        want, tolerance, worst = sample.expected, self.criteria.tolerance, 0.0
        shares = (tolerance.rtol, tolerance.atol, tolerance.ties, tolerance.detections)
        tighter = self.criteria._replace(usual=None, tolerance=Tolerance(*(BUDGET * share for share in shares)))
        for comparison in tighter.compare("onnx", got, want):
            name = comparison.output
            found, expected = trimmed(got, name, want), want[name]
            if name in self.criteria.detections or found.shape != expected.shape:
                error = 0.0 if comparison.passed else 2.0
            elif expected.dtype.kind == "f":
                error = float((errors(found, expected) / allowance(expected, tolerance)).max(initial=0))
            else:
                error = comparison.mismatched / max(tolerance.ties * expected.size, 0.5)
            error = min(error, BUDGET) if comparison.passed else error
            if isinstance(sample, WideSample):
                error *= WIDE_PROBE_WEIGHT if name in sample.probes else WIDE_WEIGHT
            worst = max(worst, error)
        return worst
