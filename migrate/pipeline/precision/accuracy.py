"""Measure how closely a quantised graph follows its reference, and how sure that figure is."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from migrate.pipeline.checking import session_for
from migrate.pipeline.precision.trials import Trials
from migrate.validation.compare import Sample, trimmed
from migrate.validation.intervals import wilson
from rewrites.ir.graph import Graph


@dataclass
class _Tally:
    """One output's running sums. The rows or pixels of a sample are not independent, so a sample counts once."""

    products: np.ndarray = field(default_factory=lambda: np.zeros(3))
    samples: int = 0
    agreement: float = 0.0
    has_classes: bool = True

    def add(self, got: np.ndarray, want: np.ndarray) -> None:
        self.samples += 1
        self.has_classes &= want.ndim > 0 and want.shape[-1] > 1
        if got.shape != want.shape:  # It counts as an answer of zeros that agrees nowhere.
            got = np.zeros_like(want)
        elif self.has_classes:
            self.agreement += float(np.mean(got.argmax(-1) == want.argmax(-1)))
        a, b = (np.nan_to_num(side.astype(np.float64).ravel(), posinf=0, neginf=0) for side in (got, want))
        self.products += (a @ b, a @ a, b @ b)

    def figures(self) -> dict[str, float]:
        both, got, want = map(float, self.products)
        found = {"cosine": both / max(math.sqrt(got * want), 1e-300), "samples": self.samples}
        if self.has_classes:
            found["top1_agreement"] = self.agreement / self.samples
            found["top1_low"], found["top1_high"] = wilson(found["top1_agreement"], self.samples)
        return found


def accuracy(graph: Graph, samples: Iterable[Sample], trials: Trials, held_out: bool) -> dict[str, dict[str, float]]:
    """Return each float output's cosine to the reference, and how often both are largest at the same last index."""
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    with session_for(graph, trials.scratch) as session:
        for sample in samples:
            got = session.run(sample.inputs)
            for name, want in sample.outputs.items():
                if want.dtype.kind == "f" and want.size and name not in trials.criteria.detections:
                    tallies[name].add(trimmed(got, name, sample.outputs), want)
    return {name: {**tally.figures(), "held_out": held_out} for name, tally in tallies.items()}


def describe(figures: Mapping[str, float]) -> str:
    """Put one output's figures into words."""
    text = f"cosine {figures['cosine']:.5f}"
    if "top1_agreement" in figures:
        interval = f"95% interval {figures['top1_low']:.1%} to {figures['top1_high']:.1%}"
        text += f", top-1 agreement {figures['top1_agreement']:.1%} ({interval})"
    return f"{text}, on {figures['samples']} {'held-out' if figures['held_out'] else 'calibration'} samples"
