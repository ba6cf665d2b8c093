"""Mean IoU, at the size of the masks."""

from __future__ import annotations

import numpy as np

from migrate.bundle.report import TensorSpec
from migrate.errors import InputError
from migrate.evaluation.data.classes import Classes, require_class
from migrate.evaluation.data.labels import MaskLabels
from migrate.evaluation.feeding import Fed
from migrate.evaluation.figures import REPLICATES, Estimate, Metric, bootstrap_weights
from migrate.evaluation.tasks.task import SIDES, Outputs, Scores, Seen, warn_of_unknown
from migrate.events import Log
from migrate.report import pictures
from migrate.samples.images import Placement
from migrate.validation.arrays import Tensors

NO_CLASS, MOST_CLASSES = -1, 4096


def candidates(outputs: Outputs) -> list[TensorSpec]:
    maps = pictures.drawable(outputs.bundle.report)[1]
    return [spec for spec in outputs.specs if spec.name in maps or (outputs.named and len(spec.shape) in (3, 4))]


def is_certain(outputs: Outputs) -> bool:
    """Tell a segmenter from a model that gives an image or features, where its outputs show it."""
    spec = candidates(outputs)[0]
    has_classes = spec.dtype.startswith("int") or outputs.add_up_to_one(spec.name, _class_axis(spec, outputs) or -1)
    return len(outputs.specs) == 1 and has_classes


def _class_axis(spec: TensorSpec, outputs: Outputs) -> int | None:
    if len(spec.shape) == 3 and all(
        len(given.shape) != 3 or given.shape[2] > 4 for given in outputs.bundle.report.inputs
    ):
        return None
    return -3 if pictures.drawable(outputs.bundle.report)[1].get(spec.name, spec.channels_first) else -1


class Segmentation:
    def __init__(self, outputs: Outputs, labels: MaskLabels | None, classes: Classes, ignored: int, log: Log) -> None:
        spec = outputs.only(candidates(outputs), "a class for each pixel")
        self._name, self._axis, self._labels, self._classes = spec.name, _class_axis(spec, outputs), labels, classes
        channels, self._ignored, self._log = 1 if self._axis is None else spec.shape[self._axis], ignored, log
        stored = outputs.stored(spec.name)
        is_number = channels == 1 and spec.dtype != "bool" and bool((stored == stored.round()).all())
        is_number &= not spec.dtype.startswith("float") or stored.max(initial=0) > 1
        self._count = None if is_number else max(channels, 2)
        self._threshold = 0.5 * outputs.are_probabilities(spec.name) if channels == 1 and not is_number else None
        if self._threshold is not None:
            log.note(f"{spec.name!r} is one score for each pixel: above {self._threshold:g} it means class 1.")
        self._white_is_one = False
        size = self._count or 256 if labels is None else self._survey(labels)
        self._areas = np.zeros((2, REPLICATES + 1, 3, size))
        """For each side, replicate and class: the pixels that are right, that were answered, and that are labelled."""
        self._samples, self._same = 0, 0.0

    def _survey(self, labels: MaskLabels) -> int:
        """Check every mask before the models run, and return the number of classes."""
        places: dict[int, int] = {}
        for index in range(labels.count):
            places = dict.fromkeys(np.unique(labels.read(index)).tolist(), index) | places
        if self._count == 2 and 255 in places and places.keys() <= {0, 255}:
            self._white_is_one = True
            self._log.note("The masks are black and white, so 255 is class 1.")
            return 2
        if places.pop(self._ignored, None) is not None:
            self._log.note(f"Pixels with the label {self._ignored} do not count. --ignore-label names another.")
        if not places:
            raise InputError(f"every pixel of the masks has the label {self._ignored}.", "Give another --ignore-label.")
        for value, index in sorted(places.items()):
            count = self._count or (MOST_CLASSES if value >= MOST_CLASSES else None)
            advice = f"If {value} marks pixels that do not count, add  --ignore-label {value}"
            require_class(value + self._classes.offset, count, labels.place(index), advice)
        return self._count or max(max(places) + self._classes.offset + 1, 256)

    def _class_map(self, outputs: Tensors) -> np.ndarray:
        values = outputs[self._name]
        scores = values[..., None] if self._axis is None else np.moveaxis(values, self._axis, -1)
        if scores.ndim == 4 and len(scores) != 1:
            problem = f"{self._name!r} has the shape {list(values.shape)} for one sample."
            raise InputError(problem, "Give each sample a file or a row of its own.")
        scores = scores.reshape(scores.shape[-3:])
        one = np.nan_to_num(scores[..., 0]) if self._threshold is None else scores[..., 0] > self._threshold
        return np.where(np.isnan(scores).any(2), NO_CLASS, scores.argmax(2) if np.size(scores, 2) > 1 else one).astype(
            int
        )

    def add(self, fed: Fed, tested: Tensors, fp32: Tensors) -> Seen:
        maps, answers = [self._class_map(tested), self._class_map(fp32)], {}
        same = float(np.mean((maps[0] == maps[1]) & (maps[0] != NO_CLASS)))
        self._samples, self._same = self._samples + 1, self._same + same
        if self._labels is None:
            badness: tuple[float, ...] = (1 - same,)
            shown, answers = dict(zip(SIDES, maps, strict=True)), {SIDES[0]: f"{same:.1%} of the pixels as in fp32"}
        else:
            mask = self._labels.read(fed.index)
            _require_same_shape(mask, fed, self._labels.place(fed.index))
            counts = np.ones_like(mask, bool) if self._white_is_one else mask != self._ignored
            mask = mask // 255 if self._white_is_one else mask + self._classes.offset
            (ours, inside), (theirs, _) = (_on_image(side, fed.placement, mask.shape) for side in maps)
            if not inside.all():
                self._log.note("Pixels that the crop leaves out do not count.")
            counts &= inside
            areas = np.array([self._count_areas(side[counts], mask[counts]) for side in (ours, theirs)])
            self._areas += bootstrap_weights(fed.index)[:, None, None] * areas[:, None]
            own, other = np.nan_to_num(_mean_iou(areas), nan=1)
            badness, shown = (other - own, -own), {"Label": np.where(counts, mask, NO_CLASS)}
            shown |= dict(zip(SIDES, (ours, theirs), strict=True))
            answers = {side: f"mean IoU {iou:.1%}" for side, iou in zip(SIDES, (own, other), strict=True)}
        small = {who: pictures.shrunk(classes).copy() for who, classes in shown.items()}

        def draw(picture: str) -> list[pictures.Panel]:
            drawn = [pictures.Panel(who, pictures.of_classes(classes)) for who, classes in small.items()]
            return [pictures.Panel("Input", picture), *drawn] if picture else drawn

        return Seen(badness, answers, draw)

    def _count_areas(self, answer: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
        size = self._areas.shape[-1]
        parts = mask[answer == mask], answer[(answer >= 0) & (answer < size)], mask
        return [np.bincount(part, minlength=size) for part in parts]

    def scores(self) -> Scores:
        agreement = {"same_pixels": Estimate.of_share(self._same / self._samples, self._samples)}
        if self._labels is None:
            return Scores(agreement)
        _, answered, labelled = self._areas[1, 0]
        if not labelled.any():
            raise InputError("no labelled pixel lies inside the crop.", "Give another --preprocess.")
        if self._count is None:
            lacking = np.flatnonzero((labelled > 0) & (answered == 0))
            warn_of_unknown([self._classes.shown(int(number)) for number in lacking], self._log)
        with np.errstate(invalid="ignore"):
            pixels = self._areas[..., 0, :].sum(-1) / self._areas[..., 2, :].sum(-1)
        metrics = {"miou": Metric.of_replicates(_mean_iou(self._areas)), "pixels": Metric.of_replicates(pixels)}
        return Scores(agreement, metrics, 1 / max(int(np.count_nonzero(labelled)), 2))


def _mean_iou(areas: np.ndarray) -> np.ndarray:
    """Average over the classes that are labelled or answered."""
    right, answered, labelled = np.moveaxis(areas, -2, 0)
    union = answered + labelled - right
    with np.errstate(invalid="ignore"):
        return np.asarray((right / np.maximum(union, 1)).sum(-1) / np.count_nonzero(union, -1))


def _require_same_shape(mask: np.ndarray, fed: Fed, where: str) -> None:
    """A mask may be a scaled copy, but not a turned one."""
    (rows, columns), image = mask.shape, fed.placement
    if image.rows > 1 and abs(columns * image.rows - rows * image.columns) > image.rows + image.columns:
        problem = f"{where} is {columns}x{rows}, and {fed.name} is {image.columns}x{image.rows}."
        raise InputError(problem, "Give a mask the proportions of its upright image.")


def _on_image(classes: np.ndarray, placement: Placement, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest answer for each pixel of the image, and whether the model has seen that pixel."""
    spans = (placement.top, placement.height), (placement.left, placement.width)
    rows, columns = (
        np.floor((start + (np.arange(size) + 0.5) / size * length) * answered).astype(int)
        for (start, length), size, answered in zip(spans, shape, classes.shape, strict=True)
    )
    inside = np.outer((rows >= 0) & (rows < classes.shape[0]), (columns >= 0) & (columns < classes.shape[1]))
    return classes.take(rows, 0, mode="clip").take(columns, 1, mode="clip"), inside
