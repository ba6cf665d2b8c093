"""Draw the outputs that are images or boxes, for the reference and the engine side by side."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from migrate.bundle.folder import Bundle
from migrate.bundle.report import Report, TensorSpec
from migrate.errors import MigrateError
from migrate.validation.arrays import Tensors, errors
from migrate.validation.compare import trimmed

SMALLEST, LARGEST = 8, 320
"""The shortest side that counts as an image, and the longest that is drawn."""
MOST_VIEWS, MOST_BOXES = 4, 20
PALETTE = np.random.default_rng(1).integers(40, 240, (256, 3)).astype(np.uint8)
NOT_A_NUMBER = (255, 0, 255)


@dataclass
class Panel:
    caption: str
    image: str
    """A data: URL."""
    boxes: list[tuple[float, float, float, float, str]] = field(default_factory=list)
    """Left, top, width and height in percent of the image, and a label."""


@dataclass
class View:
    output: str
    remark: str
    panels: list[Panel]


def _image_input(report: Report) -> tuple[TensorSpec | None, bool]:
    """Return the input that is an image, and whether it is channels-first."""
    photo = next((spec for spec in report.inputs if _is_image(spec.opt_shape or spec.shape)), None)
    return photo, photo is not None and _channels_first(photo.opt_shape or photo.shape)


def drawable(report: Report) -> tuple[list[str], dict[str, bool]]:
    """Return the outputs that hold boxes, and those that are images, each with whether it is channels-first."""
    photo, first = _image_input(report)
    boxes = [s.name for s in report.outputs if photo and _holds_boxes(s.name, s.shape, report)]
    maps = [s for s in report.outputs if s.name not in (*boxes, *report.criteria.detections)]
    layouts = {s.name: s.channels_first or (first and report.io_layout == "keep") for s in maps}
    return boxes, {s.name: layouts[s.name] for s in maps if _is_map(s.shape, layouts[s.name], photo is not None)}


def views(bundle: Bundle, shown: tuple[str, Tensors] | None) -> list[View]:
    """Draw the first sample. `shown` has the name of what was compared with the reference, and its outputs."""
    report = bundle.report
    (photo, first), (boxes, layouts) = _image_input(report), drawable(report)
    if not (report.samples and report.comparisons and (boxes or layouts)):
        return []
    try:
        sample = next(bundle.samples())
    except MigrateError:  # The verdict has the cause.
        return []
    sides = {"TensorFlow" if report.reference == "TensorFlow" else "Reference": sample.outputs}
    if shown is not None:
        subject, got = shown
        sides[subject] = {name: trimmed(got, name, sample.outputs) for name in sample.outputs if name in got}
    background = _plane(sample.inputs[photo.name], first) if photo else None
    found = [_box_view(name, sides, background) for name in boxes if name in sample.outputs and background is not None]
    images = [name for name in layouts if name in sample.outputs and sample.outputs[name].size]
    found += [_image_view(name, sides, layouts[name], background) for name in images[:MOST_VIEWS]]
    for view in found:
        view.remark = f"From {report.samples[0]}. {view.remark}"
    return found[:MOST_VIEWS]


def _channels_first(shape: list[int]) -> bool:
    return shape[-1] not in (1, 3, 4) and shape[-3] in (1, 3, 4)


def _is_image(shape: list[int]) -> bool:
    if len(shape) != 4 and not (len(shape) == 3 and 3 in (shape[0], shape[2])):
        return False
    channels, *sides = shape[-3:] if _channels_first(shape) else shape[:-4:-1]
    return channels in (1, 3, 4) and min(sides) >= SMALLEST


def _is_map(shape: list[int], first: bool, has_photo: bool) -> bool:
    if len(shape) not in (3, 4) or not (has_photo or (len(shape) == 4 and _is_image(shape))):
        return False
    start = 1 + first if len(shape) == 4 else int(shape[2] not in (1, 3))
    fixed = [size for size in shape[start : start + 2] if size >= 0] or [SMALLEST]
    return min(fixed) >= SMALLEST and max(fixed) <= 8 * min(fixed)


def _holds_boxes(name: str, shape: list[int], report: Report) -> bool:
    is_detection = name in report.criteria.detections
    is_plugin_table = len(shape) > 2 and shape[-1] == 7 and (is_detection or "nms" in name.lower())
    return is_plugin_table or (len(shape) in (2, 3) and shape[-1] == 4 and is_detection)


def _plane(array: np.ndarray, first: bool) -> np.ndarray:
    """Return the first image of a batch, as height, width, channels."""
    if array.ndim == 4:
        array = array[0]
    elif array.shape[2] not in (1, 3) and not (first and array.shape[0] == 3):
        return array[0, :, :, None]
    return np.moveaxis(array, 0, -1) if first else array


def _image_view(name: str, sides: Mapping[str, Tensors], first: bool, background: np.ndarray | None) -> View:
    want = next(iter(sides.values()))[name]
    first = first or (want.ndim == 4 and background is None and _channels_first(list(want.shape)))
    alike = {who: side[name] for who, side in sides.items() if name in side and side[name].shape == want.shape}
    planes = {who: _plane(array, first) for who, array in alike.items()}
    expected, *others = planes.values()
    if expected.shape[2] not in (1, 3):
        remark = f"Each colour is the strongest of {expected.shape[2]} channels."
        drawn = {who: PALETTE[plane.argmax(2) % 256] for who, plane in planes.items()}
    elif expected.dtype.kind == "i" and expected.shape[2] == 1:
        remark = "Each colour is one class."
        drawn = {who: PALETTE[plane[..., 0].astype(np.int64) % 256] for who, plane in planes.items()}
    else:
        low, high = _extent(expected)
        remark = f"Black is {low:.3g} and white {high:.3g}."
        drawn = {who: _shaded(plane, low, high) for who, plane in planes.items()}
    panels = [] if background is None else [Panel("Input", png(_shaded(background, *_extent(background))))]
    panels += [Panel(who, png(pixels)) for who, pixels in drawn.items()]
    for plane in others:
        gap = errors(plane, expected).max(2, keepdims=True)
        for axis in (0, 1):  # The largest of each block, so that shrinking hides no wrong pixel.
            gap = np.maximum.reduceat(gap, np.arange(0, gap.shape[axis], _step(expected)), axis)
        largest = _extent(gap)[1]
        caption = f"Difference; white is {largest:.2g}" if largest else "Difference"
        panels.append(Panel(caption if gap.any() else "No difference", png(_shaded(gap, 0, largest))))
    return View(name, remark, panels)


def _box_view(name: str, sides: Mapping[str, Tensors], background: np.ndarray) -> View:
    image, panels = png(_shaded(background, *_extent(background))), []
    want = next(iter(sides.values()))
    in_pixels = want[name].shape[-1] == 4 and _extent(want[name])[1] > 4
    size = np.array(background.shape[:2] * 2) if in_pixels else 1
    for who, side in sides.items():
        if name not in side or side[name].shape[-1:] != want[name].shape[-1:]:
            continue
        corners, scores = _detections(name, side)
        kept = np.flatnonzero(np.isfinite(corners).all(1) & (corners[:, 2:] > corners[:, :2]).all(1))
        strongest = kept[np.argsort(-scores[kept], kind="stable")] if scores is not None else kept
        panel = Panel(f"{who}: {len(kept)} boxes", image)
        for row in strongest[:MOST_BOXES]:
            top, left, bottom, right = np.clip(100 * corners[row] / size, 0, 100).round(2).tolist()
            label = "" if scores is None else f"{scores[row]:.2f}"
            panel.boxes.append((left, top, round(right - left, 2), round(bottom - top, 2), label))
        panels.append(panel)
    return View(name, f"Up to {MOST_BOXES} boxes, the strongest first.", panels)


def _detections(name: str, outputs: Tensors) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the first image's boxes as top, left, bottom, right, and their scores if some output looks like those."""
    table = outputs[name].astype(np.float64)
    first = (0,) * (table.ndim - 2)
    if table.shape[-1] == 7:  # Image, class, score, left, top, right, bottom
        return table[first][:, [4, 3, 6, 5]], table[first][:, 2]
    columns = (a[first] for a in outputs.values() if a.shape == table.shape[:-1] and a.dtype.kind == "f")
    return table[first], next((column for column in columns if (column != np.round(column)).any()), None)


def _extent(array: np.ndarray) -> tuple[float, float]:
    finite = array[np.isfinite(array)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _shaded(plane: np.ndarray, low: float, high: float) -> np.ndarray:
    values = plane[..., : 3 if plane.shape[2] >= 3 else 1].astype(np.float64)
    shades = np.clip(np.nan_to_num(values, nan=0, posinf=0, neginf=0) - low, 0, high - low) / ((high - low) or 1)
    pixels = np.broadcast_to((255 * shades).round().astype(np.uint8), (*plane.shape[:2], 3)).copy()
    pixels[~np.isfinite(values).all(2)] = NOT_A_NUMBER
    return pixels


def _step(plane: np.ndarray) -> int:
    return int(-(-max(plane.shape[:2]) // LARGEST))


def of_input(report: Report, inputs: Tensors) -> str:
    """Draw the input that is an image, if there is one."""
    photo, first = _image_input(report)
    if photo is None or photo.name not in inputs:
        return ""
    plane = _plane(inputs[photo.name], first)
    return png(_shaded(plane, *_extent(plane)))


def of_classes(classes: np.ndarray) -> str:
    """Draw a map of class numbers. A negative one is black."""
    return png(PALETTE[classes % 256] * (classes >= 0)[..., None])


def shrunk(pixels: np.ndarray) -> np.ndarray:
    return pixels[:: _step(pixels), :: _step(pixels)]


def png(pixels: np.ndarray) -> str:
    from PIL import Image

    Image.fromarray(shrunk(pixels)).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
