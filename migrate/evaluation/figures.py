"""Shares from 0 to 1, each with its 95% interval."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from migrate.validation.intervals import paired, wilson

REPLICATES = 200
TITLES = {
    "top1": "top-1",
    "top5": "top-5",
    "map": "mAP",
    "map50": "AP at IoU 0.5",
    "map75": "AP at IoU 0.75",
    "miou": "mean IoU",
    "pixels": "pixel accuracy",
    "same_class": "top-1 agreement",
    "same_detections": "agreement of detections",
    "same_pixels": "agreement of pixels",
    "within_tolerance": "samples within the tolerance",
}


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    @staticmethod
    def of_share(share: float, samples: int) -> Estimate:
        return Estimate(float(share), *map(float, wilson(share, samples)))

    @staticmethod
    def of_replicates(values: np.ndarray) -> Estimate:
        """The first value is that of the data set itself, and the others those of its bootstrap."""
        low, high = np.nanpercentile(values, [2.5, 97.5])
        return Estimate(float(values[0]), float(min(low, values[0])), float(max(high, values[0])))

    def text(self, unit: str = "%") -> str:
        return f"{100 * self.value:.2f}{unit} ({100 * self.low:.2f} to {100 * self.high:.2f})"


@dataclass(frozen=True)
class Metric:
    """A score against the labels. `drop` is the fp32 model's less the tested one's, on the same samples."""

    tested: Estimate
    fp32: Estimate | None
    drop: Estimate | None

    @staticmethod
    def of_counts(table: np.ndarray) -> Metric:
        """`table[a, b]` counts the samples for which the tested model is right if `a`, and the fp32 model if `b`."""
        count, lost, gained = int(table.sum()), int(table[0, 1]), int(table[1, 0])
        tested, fp32 = (Estimate.of_share(right.sum() / count, count) for right in (table[1], table[:, 1]))
        return Metric(tested, fp32, Estimate((lost - gained) / count, *paired(lost, gained, count)))

    @staticmethod
    def of_replicates(sides: Sequence[np.ndarray] | np.ndarray) -> Metric:
        tested, fp32 = sides
        return Metric(*map(Estimate.of_replicates, (tested, fp32, fp32 - tested)))


def bootstrap_weights(index: int) -> np.ndarray:
    """Return how often a sample counts: once, and then in each replicate. Poisson's bootstrap needs no second pass."""
    return np.append(1, np.random.default_rng(index).poisson(1, REPLICATES)).astype(np.uint8)
