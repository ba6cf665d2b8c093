"""Read a detector's outputs as boxes on the image."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from migrate.bundle.report import TensorSpec
from migrate.errors import InputError
from migrate.evaluation.data.labels import some
from migrate.evaluation.feeding import Fed
from migrate.evaluation.tasks.task import Outputs
from migrate.options import BOX_ORDERS
from migrate.validation.arrays import Tensors

TABLES = {7: ((3, 4, 5, 6), 2, 1), 6: ((0, 1, 2, 3), 4, 5)}
"""By a table's width, its columns of the box, the score and the class: TensorRT's NMS plugin, and YOLO."""
LARGEST_SHARE = 4
"""Coordinates above this are pixels of the input, and not shares of it."""
NAME_THEM = "Name them in this order:  --output BOXES --output SCORES --output CLASSES"


@dataclass(frozen=True)
class BoxOutputs:
    boxes: str
    """Four numbers for each detection, or one of the `TABLES`."""
    scores: str | None
    classes: str | None
    count: str | None
    order: str
    in_pixels: bool

    @staticmethod
    def find(outputs: Outputs, order: str | None) -> BoxOutputs:
        if order not in (None, *BOX_ORDERS):
            raise InputError(f"{order!r} is no order of a box's numbers.", f"Use one of {', '.join(BOX_ORDERS)}.")
        lead = outputs.specs[0] if outputs.named and candidates(outputs) else outputs.only(candidates(outputs), "boxes")
        everything, width = Outputs(outputs.bundle, ()).specs, lead.shape[-1]
        counts = [spec for spec in everything if re.search("(?i)num|count|valid|_1$", spec.name)]
        counts = [spec for spec in counts if set(spec.shape[1:]) <= {1} and len(spec.shape) != len(lead.shape) - 1]
        count = counts[0].name if len(counts) == 1 else None
        stored = np.abs(outputs.stored(lead.name)) if width == 4 else np.zeros(0)
        in_pixels = bool(stored.max(initial=0) > LARGEST_SHARE)
        if width in TABLES:
            return BoxOutputs(lead.name, None, None, count, order or "xyxy", in_pixels)
        columns = [spec for spec in everything if spec.shape in (lead.shape[:-1], [*lead.shape[:-1], 1])]
        if len(outputs.named) > 1:
            scores, classes = [spec.name for spec in outputs.specs[1:2]], [spec.name for spec in outputs.specs[2:3]]
            if not {*scores, *classes} <= {spec.name for spec in columns}:
                raise InputError(f"the other outputs have no value for each box of {lead.name!r}.", NAME_THEM)
        else:
            numbers = [spec.name for spec in columns if _are_whole(outputs.stored(spec.name))]
            scores = _called(columns, "score|conf") or [spec.name for spec in columns if spec.name not in numbers]
            classes = [name for name in _called(columns, "class|label") or numbers if name not in scores]
        if len(scores) != 1 or len(classes) > 1:
            listed = some([spec.name for spec in everything])
            raise InputError(f"which of {listed} hold the scores and the classes of {lead.name!r}?", NAME_THEM)
        return BoxOutputs(lead.name, scores[0], next(iter(classes), None), count, order or "yxyx", in_pixels)

    @property
    def has_classes(self) -> bool:
        return self.scores is None or self.classes is not None

    def __str__(self) -> str:
        others = f", with the scores {self.scores!r}" * bool(self.scores)
        others += f" and the classes {self.classes!r}" * bool(self.classes)
        return f"The boxes are {self.boxes!r}, as {self.order}{others}. --output and --boxes change that."

    def read(self, outputs: Tensors, fed: Fed) -> np.ndarray:
        """Return rows of class, left, top, width, height and score, in the image's pixels and the strongest first."""
        table = outputs[self.boxes].astype(np.float64).reshape(-1, outputs[self.boxes].shape[-1])
        if self.scores is None:
            box, score, kind = TABLES[table.shape[1]]
            boxes, scores, classes = table[:, box], table[:, score], table[:, kind]
        else:
            boxes, scores = table, outputs[self.scores].ravel()
            classes = np.zeros(len(table)) if self.classes is None else outputs[self.classes].ravel()
        rows = np.column_stack([np.round(classes), boxes, scores])
        if self.count is not None:
            rows = rows[: int(np.nan_to_num(outputs[self.count]).ravel()[0].clip(0, len(rows)))]
        rows = rows[np.isfinite(rows).all(1) & (rows[:, 0] >= 0) & (rows[:, 5] != 0)]
        first, second = (rows[:, [2, 1]], rows[:, [4, 3]]) if self.order == "yxyx" else (rows[:, 1:3], rows[:, 3:5])
        sides = second if self.order.endswith("wh") else second - first
        corner = first - sides / 2 if self.order == "cxcywh" else first
        unit = np.array(fed.size) if self.in_pixels or np.abs(rows[:, 1:5]).max(initial=0) > LARGEST_SHARE else 1
        at = fed.placement
        scale = np.array([at.columns / at.width, at.rows / at.height])
        rows[:, 1:3], rows[:, 3:5] = (corner / unit - (at.left, at.top)) * scale, sides / unit * scale
        return rows[np.argsort(-rows[:, 5], kind="stable")]


def candidates(outputs: Outputs) -> list[TensorSpec]:
    """List the outputs that may hold the final boxes."""
    found = [spec for spec in outputs.specs if len(spec.shape) > 1 and spec.shape[-1] in (4, *TABLES)]
    found = [spec for spec in found if spec.name in outputs.bundle.report.criteria.detections] or found
    found = [spec for spec in found if len(spec.shape) > 2] or found
    final = [spec for spec in found if not re.search("(?i)raw|proposal|anchor|score|class", spec.name)] or found
    return [spec for spec in final if spec.shape[-1] == 4] or final


def is_certain(outputs: Outputs) -> bool:
    detections = outputs.bundle.report.criteria.detections
    return any(
        spec.name in detections or (len(spec.shape), spec.shape[-1]) == (4, 7) for spec in candidates(outputs)[:1]
    )


def _called(specs: list[TensorSpec], pattern: str) -> list[str]:
    return [spec.name for spec in specs if re.search(pattern, spec.name.rpartition("/")[2], re.IGNORECASE)]


def _are_whole(values: np.ndarray) -> bool:
    return bool((values == values.round()).all())


def overlaps(found: np.ndarray, others: np.ndarray, crowds: np.ndarray | bool = False) -> np.ndarray:
    """Return the IoU of each pair of boxes. With a crowd it is the share of the first that lies in it."""
    a, b = found[:, None, 1:5], others[:, 1:5]
    sides = np.minimum(a[..., :2] + a[..., 2:], b[:, :2] + b[:, 2:]) - np.maximum(a[..., :2], b[:, :2])
    common, area = sides.clip(min=0).prod(2), a[..., 2:].prod(2)
    union = np.where(crowds, area, area + b[:, 2:].prod(1) - common)
    return np.asarray(np.divide(common, union, out=np.zeros_like(common), where=common > 0))
