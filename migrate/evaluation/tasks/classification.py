"""Top-1 and top-5."""

from __future__ import annotations

import math

import numpy as np

from migrate.bundle.report import TensorSpec
from migrate.errors import InputError
from migrate.evaluation.data.classes import Classes, numbered
from migrate.evaluation.data.labels import ClassLabels
from migrate.evaluation.feeding import Fed
from migrate.evaluation.figures import Estimate, Metric
from migrate.evaluation.tasks.task import SIDES, Outputs, Scores, Seen, warn_of_unknown
from migrate.events import Log
from migrate.validation.arrays import Tensors

NO_ANSWER = -1


def candidates(outputs: Outputs) -> list[TensorSpec]:
    """List the outputs with a score for each class, or else those with one score or a class number."""
    detections = outputs.bundle.report.criteria.detections
    flat = [s for s in outputs.specs if sum(size != 1 for size in s.shape[1:]) <= 1 and s.name not in detections]
    flat = [spec for spec in flat if min(spec.shape[1:], default=1) > 0]
    scores = [spec for spec in flat if _width(spec, outputs) > 1 and spec.dtype.startswith("float")]
    found = scores or [spec for spec in flat if _width(spec, outputs) == 1 or outputs.named]
    return [spec for spec in found if len(found) > 1 and outputs.add_up_to_one(spec.name, None)] or found


def is_certain(outputs: Outputs) -> bool:
    """Tell a classifier from a model that gives an embedding or a regression, where its outputs show it."""
    spec, *others = candidates(outputs)
    return not others and len(outputs.specs) == 1 and outputs.add_up_to_one(spec.name, None)


def _width(spec: TensorSpec, outputs: Outputs) -> int:
    batches = {tuple(given.shape[:1]) for given in outputs.bundle.report.inputs}
    return math.prod(spec.shape[1:] if len(spec.shape) > 1 or tuple(spec.shape) in batches else spec.shape)


class Classification:
    def __init__(self, outputs: Outputs, labels: ClassLabels | None, classes: Classes, log: Log) -> None:
        spec = outputs.only(candidates(outputs), "a score for each class")
        self._name, self._width, self._log = spec.name, _width(spec, outputs), log
        is_number = self._width == 1 and not spec.dtype.startswith(("float", "bool"))
        self._count = None if is_number else max(self._width, 2)
        self._threshold = 0.5 * outputs.are_probabilities(spec.name) if self._width == 1 and not is_number else None
        if self._threshold is not None:
            log.note(f"{spec.name!r} is one score: above {self._threshold:g} it means class 1.")
        elif len(outputs.specs) > 1:
            log.note(f"The classes come from {spec.name!r}. --output picks another.")
        self._labels: np.ndarray | None
        self._labels, self._classes = (None, classes) if labels is None else numbered(labels, classes, self._count, log)
        self._right = {top: np.zeros((2, 2), int) for top in (1, 5) if top == 1 or self._width > top}
        self._samples = self._same = 0
        self._answered: set[int] = set()

    def _ranking(self, outputs: Tensors) -> tuple[list[int], float]:
        """Return the best five classes, the lower first among equals, and the score of the best."""
        scores = outputs[self._name].astype(np.float64).ravel()
        if scores.size != self._width:
            problem = f"{self._name!r} has the shape {list(outputs[self._name].shape)} for one sample."
            raise InputError(problem, "Give each sample a file or a row of its own.")
        if np.isnan(scores).any():
            return [NO_ANSWER], math.nan
        if self._width == 1:
            return [int(scores[0] if self._threshold is None else scores[0] > self._threshold)], float(scores[0])
        return np.argsort(-scores, kind="stable")[:5].tolist(), float(scores.max())

    def add(self, fed: Fed, tested: Tensors, fp32: Tensors) -> Seen:
        (ours, _), (theirs, confidence) = rankings = self._ranking(tested), self._ranking(fp32)
        is_same = ours[0] == theirs[0] != NO_ANSWER
        self._samples, self._same = self._samples + 1, self._same + is_same
        self._answered.add(theirs[0])
        answers = {side: self._words(best[0], score) for side, (best, score) in zip(SIDES, rankings, strict=True)}
        if self._labels is None:
            return Seen((not is_same,), answers)
        label = int(self._labels[fed.index])
        for top, table in self._right.items():
            table[int(label in ours[:top]), int(label in theirs[:top])] += 1
        is_wrong = ours[0] != label
        badness = is_wrong and not is_same and theirs[0] == label, is_wrong, not is_same, np.nan_to_num(confidence)
        return Seen(badness if is_wrong else badness[:3], {"Label": self._classes.shown(label), **answers})

    def _words(self, number: int, score: float) -> str:
        return "NaN" if math.isnan(score) else self._classes.shown(number) + f" ({score:.3g})" * bool(self._count)

    def scores(self) -> Scores:
        agreement = {"same_class": Estimate.of_share(self._same / self._samples, self._samples)}
        if self._labels is None:
            return Scores(agreement)
        present = set(self._labels.tolist())
        if self._count is None:
            warn_of_unknown([self._classes.shown(number) for number in sorted(present - self._answered)], self._log)
        metrics = {f"top{top}": Metric.of_counts(table) for top, table in self._right.items()}
        return Scores(agreement, metrics, 1 / (self._count or max(len(present), 2)))
