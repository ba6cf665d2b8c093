"""COCO mAP, and how many detections two models share."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from migrate.errors import InputError
from migrate.evaluation.data.classes import Classes, require_class
from migrate.evaluation.data.labels import BoxLabels, some
from migrate.evaluation.feeding import Fed
from migrate.evaluation.figures import REPLICATES, Estimate, Metric, bootstrap_weights
from migrate.evaluation.tasks.average_precision import Ledger, matched
from migrate.evaluation.tasks.boxes import BoxOutputs, overlaps
from migrate.evaluation.tasks.task import SIDES, Scores, Seen, warn_of_unknown
from migrate.events import Log
from migrate.report.pictures import MOST_BOXES, Panel
from migrate.validation.arrays import Tensors

CONFIDENT, NEAR_SCORE, NEAR_BOX = 0.3, 0.1, 0.75
"""A detection from the first score up needs a twin: of its class, with a score this near, and at least this IoU."""
CHANCE = 0.01


class Detection:
    def __init__(self, outputs: BoxOutputs, labels: BoxLabels | None, classes: Classes, folder: Path, log: Log) -> None:
        log.note(str(outputs))
        self._outputs, self._labels, self._classes, self._log = outputs, labels, classes, log
        self._numbers = {} if labels is None else _numbers(labels, classes, outputs.has_classes)
        self._names = {number: labels.categories[key] for key, number in self._numbers.items()} if labels else {}
        self._ledgers = [Ledger(folder / side) for side in SIDES]
        self._twins = self._confident = self._images = 0
        self._answered: set[int] = set()

    def add(self, fed: Fed, tested: Tensors, fp32: Tensors) -> Seen:
        ours, theirs = sides = self._outputs.read(tested, fed), self._outputs.read(fp32, fed)
        self._answered.update(theirs[:, 0].astype(int).tolist())
        are_twins = (overlaps(ours, theirs) >= NEAR_BOX) | (ours[:, None, 1:5] == theirs[:, 1:5]).all(2)
        are_twins &= (ours[:, :1] == theirs[:, 0]) & (abs(ours[:, 5:] - theirs[:, 5]) <= NEAR_SCORE)
        have_twins = np.append(are_twins.any(1)[ours[:, 5] >= CONFIDENT], are_twins.any(0)[theirs[:, 5] >= CONFIDENT])
        self._twins, self._confident = self._twins + have_twins.sum(), self._confident + have_twins.size
        self._images += bool(have_twins.size)
        shown = {side: rows[rows[:, 5] >= CONFIDENT] for side, rows in zip(SIDES, sides, strict=True)}
        answers = {side: f"{len(rows)} boxes with a score from {CONFIDENT}" for side, rows in shown.items()}
        badness: tuple[float, ...] = (int(np.count_nonzero(~have_twins)),)
        if self._labels is not None:
            truth = self._truth(self._labels, fed)
            own, other = (self._judge(fed, rows, truth, book) for rows, book in zip(sides, self._ledgers, strict=True))
            wanted = int(np.count_nonzero(truth[:, 5] == 0))
            badness, shown = (other - own, *badness, wanted - own), {"Label": truth, **shown}
            answers = {side: f"{found} found" for side, found in zip(SIDES, (own, other), strict=True)}
            answers = {"Label": f"{wanted} boxes", **answers}
        size, kept = (
            (fed.placement.columns, fed.placement.rows),
            {who: rows[:MOST_BOXES] for who, rows in shown.items()},
        )
        return Seen(badness, answers, lambda image: [self._panel(*side, image, size) for side in kept.items() if image])

    def _truth(self, labels: BoxLabels, fed: Fed) -> np.ndarray:
        stated, size = labels.sizes[fed.index], (fed.placement.columns, fed.placement.rows)
        if stated.any() and tuple(stated) != size:
            raise InputError(
                f"{fed.name} is {size[0]}x{size[1]}, and {labels.file} says {stated[0]:g}x{stated[1]:g}.",
                "The boxes must be those of the upright image at its present size.",
            )
        truth = labels.of(fed.index).copy()
        truth[:, 0] = [self._numbers[int(category)] for category in truth[:, 0]]
        return truth

    def _judge(self, fed: Fed, found: np.ndarray, truth: np.ndarray, ledger: Ledger) -> int:
        """Record the detections, and count the confident ones that are right at IoU 0.5."""
        right = 0
        for number in self._names.keys() & found[:, 0].astype(int).tolist():
            records = matched(fed.index, found[found[:, 0] == number], truth[truth[:, 0] == number])
            ledger.add(number, records)
            right += int(np.count_nonzero(records["right"][records["score"] >= CONFIDENT] & 1))
        return right

    def _panel(self, who: str, rows: np.ndarray, image: str, size: tuple[int, int]) -> Panel:
        panel = Panel(who, image)
        for number, *box, score in rows.tolist():
            corners = np.array([box[:2], np.add(box[:2], box[2:])])
            (left, top), (right, bottom) = (100 * corners / size).clip(0, 100).round(2).tolist()
            name = self._names.get(int(number)) or self._classes.shown(int(number))
            text = name if who == "Label" else f"{name} {score:.2f}"
            panel.boxes.append((left, top, round(right - left, 2), round(bottom - top, 2), text))
        return panel

    def scores(self) -> Scores:
        agreement = {}
        if self._confident:
            agreement["same_detections"] = Estimate.of_share(self._twins / self._confident, self._images)
        if (labels := self._labels) is None:
            return Scores(agreement)
        weights = np.empty((REPLICATES + 1, len(labels.sizes)), np.uint8)
        for index in range(len(labels.sizes)):
            weights[:, index] = bootstrap_weights(index)
        boxes = labels.boxes[labels.boxes[:, 6] == 0]
        wanted = {self._numbers[int(key)]: boxes[boxes[:, 1] == key, 0].astype(int) for key in np.unique(boxes[:, 1])}
        warn_of_unknown([self._names[number] for number in wanted if number not in self._answered], self._log)
        if others := sorted(self._answered - self._names.keys()):
            self._log.note(f"Detections of classes without a box in {labels.file.name} do not count: {some(others)}.")
        found = np.array([[book.precisions(*part, weights) for part in wanted.items()] for book in self._ledgers])
        with np.errstate(invalid="ignore"):
            means = np.nansum(found, 1) / np.isfinite(found).sum(1)
        values = {"map": means.mean(2), "map50": means[..., 0], "map75": means[..., 5]}
        return Scores(agreement, {name: Metric.of_replicates(sides) for name, sides in values.items()}, CHANCE)


def _numbers(labels: BoxLabels, classes: Classes, has_classes: bool) -> dict[int, int]:
    """Return the model's class for each category: by its name with --classes, and else by its id."""
    used, numbers = set(labels.boxes[:, 1].astype(int).tolist()), {}
    if not has_classes and len(used) > 1:
        names = some([labels.categories[key] for key in sorted(used)])
        raise InputError(f"the model gives no classes, and {labels.file} has several: {names}.", "Keep one of them.")
    for key in sorted(used):
        by_id = key + classes.offset if has_classes else 0
        numbers[key] = classes.number(labels.categories[key], str(labels.file)) if classes.names else by_id
        require_class(numbers[key], None, f"{labels.file}, {labels.categories[key]!r}")
    for first, second in ((a, b) for a in numbers for b in numbers if a < b and numbers[a] == numbers[b]):
        raise InputError(f"{labels.file}: the categories {first} and {second} are one class.", "Merge them.")
    return numbers
