"""Tell what a model's outputs are, by their shapes and their stored values, so that the right parser reads them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from migrate.bundle.folder import Bundle
from migrate.bundle.report import TensorSpec
from migrate.deployment.deepstream.frames import ELSEWHERE, Frames
from migrate.errors import InputError
from migrate.validation.arrays import Tensors

FIELDS = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")
"""The Object Detection API's outputs, which DeepStream's NvDsInferParseCustomTfSSD finds by these names."""
READABLE = ("float32", "int32", "int64")
"""The types that boxes.cpp reads."""


@dataclass(frozen=True)
class Column:
    """Where a detection's number is: at `start + row * step` in one frame's part of an output."""

    output: str
    start: int = 0
    step: int = 1


@dataclass(frozen=True)
class Detector:
    columns: dict[str, Column]
    """Of "label", "score", "left", "top", "right" and "bottom". The corners are shares of the image."""
    count: str | None
    highest_label: int
    """Among the samples."""
    has_stock_parser: bool


@dataclass(frozen=True)
class Classifier:
    classes: list[int]
    """Of each output."""


@dataclass(frozen=True)
class Segmenter:
    classes: int
    channels_first: bool


def recognise(bundle: Bundle, frames: Frames) -> Detector | Classifier | Segmenter | None:
    report, samples = bundle.report, list(bundle.samples())
    (image,) = report.inputs
    for spec in report.outputs:
        if not spec.source or any(s.outputs[spec.name].shape[:1] != s.inputs[image.name].shape[:1] for s in samples):
            raise InputError(f"nvinfer splits each output by frame, and {spec.name!r} has no batch axis.", ELSEWHERE)
        if spec.dtype == "bool":
            raise InputError(f"{spec.name!r} is bool, which nvinfer lacks.", "Name the tensor before it with --output.")
    usual = [s.outputs for s in samples if list(s.inputs[image.name].shape[1:]) == image.profile(0)[2][1:]]
    values = {spec.name: np.concatenate([outputs[spec.name] for outputs in usual]) for spec in report.outputs}
    specs = {spec.name: spec for spec in report.outputs if spec.dtype in READABLE}
    if detector := _rows(specs, values) or _fields(specs, values):
        return detector
    if any(spec.dtype != "float32" for spec in report.outputs):
        return None
    if all(array.ndim > 1 and array[0].size == array.shape[1] and _are_shares(array, 1) for array in values.values()):
        return Classifier([array.shape[1] for array in values.values()])
    array, size = next(iter(values.values())), (frames.height, frames.width)
    for axis, sides in ((3, array.shape[1:3]), (1, array.shape[2:])) if len(values) == 1 and array.ndim == 4 else ():
        if sides == size and _are_shares(array, axis):
            return Segmenter(array.shape[axis], axis == 1)
    return None


def _are_shares(array: np.ndarray, axis: int) -> bool:
    return bool(array.shape[axis] > 1 and array.min() >= 0 and np.allclose(array.sum(axis), 1, atol=0.02))


def _are_corners(array: np.ndarray) -> bool:
    """Boxes that are not clipped reach past the image, but not as far as those in pixels."""
    return bool(np.percentile(np.abs(array), 99) <= 4)


def _rows(specs: dict[str, TensorSpec], values: Tensors) -> Detector | None:
    """NMS_TRT gave [N, 1, keepTopK, 7] rows of image, class, score, x1, y1, x2, y2, and their number as NAME_1."""
    for name, rows in values.items():
        is_shaped = rows.ndim == 4 and rows.shape[1::2] == (1, 7) and name in specs and rows.dtype.kind == "f"
        if is_shaped and (rows[..., :2] == rows[..., :2].round()).all() and _are_corners(rows[..., 2:]):
            places = ("label", "score", "left", "top", "right", "bottom")
            columns = {field: Column(name, start, 7) for start, field in enumerate(places, 1)}
            count = f"{name}_1" if f"{name}_1" in specs and values[f"{name}_1"][0].size == 1 else None
            return Detector(columns, count, int(rows[..., 1].max()), False)
    return None


def _fields(specs: dict[str, TensorSpec], values: Tensors) -> Detector | None:
    boxes, scores, labels, count = (next((n for n in specs if n.rpartition("/")[2] == f), None) for f in FIELDS)
    if boxes is None or scores is None or labels is None:
        return None
    shapes = {values[boxes].shape, (*values[scores].shape, 4), (*values[labels].shape, 4)}
    if len(shapes) > 1 or values[boxes].ndim != 3 or not _are_corners(values[boxes]):
        return None
    columns = {field: Column(boxes, start, 4) for start, field in enumerate(("top", "left", "bottom", "right"))}
    columns |= {"label": Column(labels), "score": Column(scores)}
    is_stock = all(name in specs and specs[name].dtype == "float32" for name in FIELDS)
    return Detector(columns, count, int(values[labels].max()), is_stock)
