"""How NMS_TRT and BatchedNMS_TRT choose boxes: among the best few of each class, and then over all classes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from rewrites.driver import Outcome, rewrite
from rewrites.ir.values import Node, Value
from rewrites.legalise import subsets
from rewrites.legalise.suppression import at_least, overlaps, suppress

LOWEST = np.finfo(np.float32).min


@dataclass(frozen=True)
class Rule:
    background: int
    sigmoid: bool
    clips: bool
    score_threshold: float
    iou_threshold: float
    candidates: int
    """How many of a class's best boxes compete. ONNX and TensorFlow only limit how many are kept."""
    rows: int

    def labels(self, classes: int) -> np.ndarray:
        return np.array([label for label in range(classes) if label != self.background])


class Detections(NamedTuple):
    """Best first. An unused row has the class -1, and is otherwise 0."""

    number: Value
    """int32 [images, 1]"""
    boxes: Value
    scores: Value
    classes: Value


Thinning: TypeAlias = Callable[[Value, Value], tuple[Value | None, Value]]
"""Takes sorted boxes [G, k, 4] and their scores, in which LOWEST marks a box that is out. Returns the indices of those
that it keeps, or None if all stay in place, and their scores, which are marked in the same way."""


def detect(boxes: Value, scores: Value, rule: Rule, thin: Thinning | None = None) -> Detections:
    """Choose among boxes [images, n, 1 or C, 4] with scores [images, n, C].

    Without `thin`, this is one private node until `expand_detections`, so that a plugin can take its place.
    """
    b, k = scores.builder, min(rule.candidates, scores.fixed(1))
    capped = replace(rule, candidates=k, rows=min(rule.rows, k * len(rule.labels(scores.fixed(2)))))
    found = _choose(boxes, scores, capped, thin) if thin else b.ops("Detect", [boxes, scores], asdict(capped), 4)

    def padded(x: Value, filling: int) -> Value:
        return b.concat([x, b.full([x.size(0), rule.rows - capped.rows, *x.sizes[2:]], filling, np.float32)], 1)

    return Detections(found[0], padded(found[1], 0), padded(found[2], 0), padded(found[3], -1))


@rewrite("Detect")
def expand_detections(node: Node) -> Outcome:
    rule = Rule(**node.attrs)
    return dict(zip(node.outputs, _choose(node.x, node.inputs[1], rule, partial(_thin, rule)), strict=True))


def _thin(rule: Rule, boxes: Value, scores: Value) -> tuple[Value | None, Value]:
    if (width := subsets.block_width(at_least(scores.shape[0]), rule.candidates)) is not None:
        kept = subsets.survivors(overlaps(boxes) > rule.iou_threshold, scores > LOWEST, width)
        return None, kept.where(scores, LOWEST)
    indices, picked, valid = suppress(boxes, scores, min(rule.candidates, rule.rows), rule.iou_threshold, float(LOWEST))
    return indices, valid.where(picked, LOWEST)


def _choose(boxes: Value, scores: Value, rule: Rule, thin: Thinning) -> Detections:
    b, images, k = scores.builder, scores.size(0), rule.candidates
    labels, kinds = rule.labels(scores.fixed(2)), boxes.fixed(2)

    def activated(x: Value) -> Value:
        return x.apply("Sigmoid") if rule.sigmoid else x

    scores = scores.gather(labels, 2).transpose([0, 2, 1])
    scores, best = (activated(scores) > rule.score_threshold).where(scores, LOWEST).top_k(k)
    scores = (scores > LOWEST).where(activated(scores), LOWEST) if rule.sigmoid else scores
    best = best * kinds + labels[:, None] if kinds > 1 else best
    boxes = rows_at(boxes.reshape([images, boxes.fixed(1) * kinds, 4]), best.reshape([images, len(labels) * k]))
    kept, scores = thin(boxes.reshape([-1, k, 4]), scores.reshape([-1, k]))

    each = scores.fixed(1)
    scores, chosen = scores.reshape([images, len(labels) * each]).top_k(rule.rows)
    classes = b.constant(np.repeat(labels, each), np.float32).gather(chosen)
    if kept is not None:
        places = kept.reshape([images, len(labels), each]) + (np.arange(len(labels)) * k)[:, None]
        chosen = places.reshape([images, len(labels) * each]).apply("GatherElements", chosen, axis=1)
    boxes, filled = rows_at(boxes, chosen), scores > LOWEST
    return Detections(
        filled.cast(np.float32).reduce("Sum", 1, True).cast(np.int32),
        filled.unsqueeze(2).where(boxes.clip(0, 1) if rule.clips else boxes, 0),
        filled.where(scores, 0),
        filled.where(classes, -1),
    )


def rows_at(boxes: Value, indices: Value) -> Value:
    """Gather from [images, n, 4] at the indices [images, k]."""
    if boxes.shape[0] == 1 == indices.shape[0]:
        return boxes.squeeze(0).gather(indices)
    return boxes.apply("GatherElements", indices.unsqueeze(2).expand([*indices.sizes, 4]), axis=1)
