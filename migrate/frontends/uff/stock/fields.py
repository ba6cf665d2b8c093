"""The plugins' fields, checked and with their defaults."""

from __future__ import annotations

import math
from dataclasses import dataclass

from migrate.frontends.uff.graph import UffNode, damaged
from migrate.frontends.uff.plugin_fields import LARGEST_TOP_K, Selection

MOST_BOXES, LARGEST_IMAGE, LARGEST_CROP = 1 << 16, 1 << 15, 256
SAMPLE_IMAGE, TAO_IMAGE = (1024, 1024), (832, 1344)
LOWEST_SCORE = 0.01
"""ProposalLayer_TRT and the two detection plugins drop every box at or below this, whatever their fields say."""
LARGEST_GROWTH = math.log(1000 / 16)
EDGE_SLACK = 1e-3
"""A crop's last point often lies on the image's edge, where the plugin's rounding decides between a pixel and 0."""
ALIGN_FIELDS = (
    "legacy fpn_scale image_size sampling_ratio roi_coords_absolute roi_coords_swap roi_coords_plusone "
    "roi_coords_transform"
).split()


def _require(node: UffNode, fits: bool, problem: str) -> None:
    if not fits:
        raise damaged(f"node {node.name!r} ({node.op[1:]}) has {problem}")


def bounded(node: UffNode, key: str, most: int, least: int = 1, default: int | None = None) -> int:
    found = node.integer(key, default)
    _require(node, least <= found <= most, f"{key}={found}, outside {least}..{most}")
    return found


def floats(node: UffNode, key: str, default: list[float] | None = None) -> list[float]:
    """A list of one number is often written as that number."""
    return [node.number(key)] if isinstance(node.fields.get(key), int | float) else node.numbers(key, default)


def _positive(node: UffNode, key: str, default: list[float] | None = None) -> list[float]:
    found = floats(node, key, default)
    fits = (default is not None or bool(found)) and len(found) <= 64 and all(0 < x < math.inf for x in found)
    _require(node, fits, f"{key}={found[:8]}")
    return found


def _image_size(node: UffNode, default: tuple[int, int], length: int = 3) -> tuple[int, int]:
    found = node.integers("image_size", [3, *default][-length:])
    _require(node, len(found) == length and all(1 < n <= LARGEST_IMAGE for n in found[-2:]), f"image_size={found[:8]}")
    return found[-2], found[-1]


def batched_nms(node: UffNode) -> Selection:
    selection = Selection(
        classes=bounded(node, "numClasses", MOST_BOXES),
        background=node.integer("backgroundLabelId"),
        shared=bool(node.integer("shareLocation")),
        normalised=bool(node.integer("isNormalized", 1)),
        widens_overlap=bool(node.integer("caffeSemantics", 1)),
        clips=bool(node.integer("clipBoxes", 1)),
        sigmoid=False,
        score_threshold=node.number("scoreThreshold"),
        iou_threshold=node.number("iouThreshold"),
        candidates=bounded(node, "topK", LARGEST_TOP_K),
        rows=bounded(node, "keepTopK", LARGEST_TOP_K),
    )
    _require(node, (selection.classes, selection.background) != (1, 0), "no class but the background")
    return selection


@dataclass(frozen=True)
class Rpn:
    """The fields of Proposal."""

    image: tuple[int, int]
    stride: int
    sizes: list[float]
    ratios: list[float]
    smallest: float
    iou_threshold: float
    candidates: int
    rows: int

    @classmethod
    def of(cls, node: UffNode) -> Rpn:
        return cls(
            (bounded(node, "input_height", LARGEST_IMAGE, 2), bounded(node, "input_width", LARGEST_IMAGE, 2)),
            bounded(node, "rpn_stride", LARGEST_IMAGE),
            _positive(node, "anchor_sizes"),
            _positive(node, "anchor_ratios"),
            node.number("roi_min_size", 0.0),
            node.number("nms_iou_threshold"),
            bounded(node, "pre_nms_top_n", MOST_BOXES),
            bounded(node, "post_nms_top_n", MOST_BOXES),
        )


@dataclass(frozen=True)
class Stage:
    """The fields of Mask R-CNN's plugins for proposals and for detections. TAO's boxes are in pixels."""

    image: tuple[int, int]
    in_pixels: bool
    score_threshold: float
    iou_threshold: float
    rows: int

    @classmethod
    def of(cls, node: UffNode) -> Stage:
        is_tao = node.op in ("_MultilevelProposeROI_TRT", "_GenerateDetection_TRT")
        key = "fg_threshold" if node.op == "_MultilevelProposeROI_TRT" else "score_threshold"
        least = 0.0 if node.op == "_ProposalLayer_TRT" else node.number(key)
        image = _image_size(node, TAO_IMAGE if is_tao else SAMPLE_IMAGE)
        return cls(image, is_tao, least, node.number("iou_threshold"), bounded(node, "keep_topk", LARGEST_TOP_K))


@dataclass(frozen=True)
class Align:
    """The fields of PyramidROIAlign_TRT."""

    size: int
    image: tuple[int, int] = SAMPLE_IMAGE
    first_area: float = 224**2 / 8 / math.prod(SAMPLE_IMAGE)
    """A box with a larger share of the image is taken from the second map, or a later one."""
    transform: int = -1
    in_pixels: bool = False
    y_first: bool = True
    plus_one: bool = False
    samples: int = 1
    """Along each side of a cell; 0 for as many as the cell has pixels."""

    @classmethod
    def of(cls, node: UffNode) -> Align:
        """A file with none of the later fields was written for the first version, which `legacy` asks for."""
        size = bounded(node, "pooled_size", LARGEST_CROP, default=7)
        if node.integer("legacy", 0) or is_first_version(node):
            found = cls(size)
        else:
            image = _image_size(node, SAMPLE_IMAGE, 2)
            found = cls(
                size,
                image,
                bounded(node, "fpn_scale", LARGEST_IMAGE, default=224) ** 2 / 4 / math.prod(image),
                bounded(node, "roi_coords_transform", 2, -1, 2),
                bool(node.integer("roi_coords_absolute", 1)),
                bool(node.integer("roi_coords_swap", 0)),
                bool(node.integer("roi_coords_plusone", 0)),
                bounded(node, "sampling_ratio", 16, 0, 0),
            )
        _require(node, size > 1 or found.transform >= 0, "pooled_size=1, for which it divides by 0")
        return found


def is_first_version(node: UffNode) -> bool:
    return node.op == "_PyramidROIAlign_TRT" and not node.fields.keys() & set(ALIGN_FIELDS)


def multilevel_crop(node: UffNode) -> tuple[int, tuple[int, int]]:
    return bounded(node, "pooled_size", LARGEST_CROP), _image_size(node, TAO_IMAGE)


def crop_size(node: UffNode) -> tuple[int, int]:
    return bounded(node, "crop_height", LARGEST_CROP), bounded(node, "crop_width", LARGEST_CROP)


@dataclass(frozen=True)
class Priors:
    """The fields of PriorBox_TRT. Pairs are a height and a width."""

    smallest: list[float]
    largest: list[float]
    ratios: list[float]
    flips: bool
    clips: bool
    variances: list[float]
    image: tuple[int, int]
    step: tuple[float, float]
    offset: float

    @classmethod
    def of(cls, node: UffNode, cells: tuple[int, int], image: tuple[int, int]) -> Priors:
        stated, step = (node.integer("imgH", 0), node.integer("imgW", 0)), [node.number(f"step{a}", 0.0) for a in "HW"]
        image = stated if all(stated) else image
        found = cls(
            _positive(node, "minSize"),
            _positive(node, "maxSize", []),
            _positive(node, "aspectRatios", []),
            bool(node.integer("flip", 0)),
            bool(node.integer("clip", 0)),
            node.numbers("variance"),
            image,
            (step[0], step[1]) if all(step) else (image[0] / cells[0], image[1] / cells[1]),
            node.number("offset"),
        )
        _require(node, len(found.variances) == 4, f"{len(found.variances)} variances instead of 4")
        _require(node, len(found.largest) in (0, len(found.smallest)), "not one maxSize for each minSize")
        return found
