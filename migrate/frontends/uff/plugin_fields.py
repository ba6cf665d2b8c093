"""The fields of NVIDIA's detection plugins, checked and with their defaults."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from migrate.frontends.uff.graph import UffNode, damaged

CORNER, CENTER_SIZE, CORNER_SIZE, TF_CENTER = range(4)
LARGEST_TOP_K = 4096
MOST_ANCHORS = 1 << 22


@dataclass(frozen=True)
class Grid:
    """The fields of GridAnchor_TRT and GridAnchorRect_TRT."""

    maps: list[tuple[int, int]]
    min_size: float
    max_size: float
    ratios: list[float]
    variances: list[float]

    @classmethod
    def of(cls, node: UffNode) -> Grid:
        sizes, layers = node.integers("featureMapShapes"), node.integer("numLayers", 6)
        is_rect = node.op == "_GridAnchorRect_TRT"
        maps = list(zip(sizes[::2], sizes[1::2], strict=False)) if is_rect else [(size, size) for size in sizes]
        ratios, variances = node.numbers("aspectRatios"), node.numbers("variance")
        grid = cls(maps[:layers], node.number("minSize", 0.2), node.number("maxSize", 0.95), ratios, variances)
        for fits, problem in (
            (2 <= layers <= len(maps), f"numLayers={layers} and {len(maps)} feature maps"),
            (len(variances) == 4, f"{len(variances)} variances instead of 4"),
            (len(ratios) >= 3 and all(ratio > 0 for ratio in ratios), "fewer than 3 aspect ratios, or one below 0"),
            (0 < grid.min_size <= grid.max_size, "a minSize that is not between 0 and maxSize"),
            (
                min(sizes, default=0) > 0 and sum(h * w for h, w in maps) * (len(ratios) + 1) <= MOST_ANCHORS,
                f"the absurd featureMapShapes {sizes[:12]}",
            ),
        ):
            if not fits:
                raise damaged(f"node {node.name!r} ({node.op[1:]}) has {problem}")
        return grid


@dataclass(frozen=True)
class Selection:
    """How NMS_TRT and BatchedNMS_TRT choose among decoded boxes."""

    classes: int
    background: int
    shared: bool
    sigmoid: bool
    normalised: bool
    """If not, a box's sides count one more pixel."""
    widens_overlap: bool
    """So do the sides of an overlap, and boxes that lie apart then share one pixel."""
    clips: bool
    score_threshold: float
    iou_threshold: float
    candidates: int
    rows: int


@dataclass(frozen=True)
class Nms(Selection):
    """The fields of NMS_TRT."""

    code: int
    uses_variances: bool
    first_priors: bool
    """All images use the first one's priors. Files from before isBatchAgnostic count on each having its own."""
    order: list[int]

    @classmethod
    def of(cls, node: UffNode) -> Nms:
        code = node.integer("codeType", TF_CENTER)
        nms = cls(
            classes=node.integer("numClasses"),
            background=node.integer("backgroundLabelId", 0),
            shared=bool(node.integer("shareLocation", 1)),
            code=code,
            uses_variances=code == TF_CENTER or not node.integer("varianceEncodedInTarget", 0),
            sigmoid=bool(node.integer("confSigmoid", 0)),
            normalised=bool(node.integer("isNormalized", 1)),
            widens_overlap=True,
            clips=True,
            first_priors=bool(node.integer("isBatchAgnostic", 0)),
            score_threshold=node.number("confidenceThreshold"),
            iou_threshold=node.number("nmsThreshold"),
            candidates=node.integer("topK"),
            rows=node.integer("keepTopK"),
            order=node.integers("inputOrder", [0, 2, 1]),
        )
        for fits, problem in (
            (1 + (nms.background == 0) <= nms.classes < 1 << 16, f"numClasses={nms.classes}"),
            (0 <= code <= TF_CENTER, f"codeType={code}"),
            (all(0 < k <= LARGEST_TOP_K for k in (nms.candidates, nms.rows)), "a topK or keepTopK outside 1..4096"),
            (
                len(set(nms.order)) == len(nms.order) == 3 and all(0 <= i < len(node.inputs) for i in nms.order),
                f"inputOrder={nms.order[:8]} and the inputs {[edge.node for edge in node.inputs[:12]]}",
            ),
        ):
            if not fits:
                raise damaged(f"node {node.name!r} (NMS_TRT) has {problem}")
        return nms

    def pick(self, inputs: Sequence[Any]) -> list[Any]:
        """Return the locations, the confidences and the priors."""
        return [inputs[index] for index in self.order]
