"""Non-maximum suppression, in every version."""

from __future__ import annotations

import numpy as np

from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.errors import ShapeError
from rewrites.ir.values import Value
from rewrites.legalise.suppression import suppress_by_class


@lowers(
    "NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5",
    "The number of boxes to keep needs a fixed bound. Soft suppression needs a constant sigma.",
)
def select_boxes(op: Op, boxes: Value, scores: Value, limit: Value, *options: Value) -> list[Value]:
    if (boxes.rank, scores.rank) != (2, 1):
        raise ShapeError("it takes boxes of rank 2 and scores of rank 1")
    overlap = options[0] if options else op.b.constant(op["iou_threshold"], np.float32)
    least = options[1] if len(options) > 1 else op.b.constant(np.finfo(np.float32).min)
    sigma = float(options[2].array("sigma")) if len(options) > 2 else 0.0
    results = op.b.ops("SelectBoxes", [boxes, scores, limit, overlap, least], {"sigma": sigma}, 2)
    found = op.b.scalar(results[0].size(0))
    if op.get("pad_to_max_output_size"):
        results = [result.pad_axis(0, 0, op.b.scalar(limit) - found) for result in results]
    indices, picked = results[0].cast(np.int32), results[1].cast(scores.dtype)
    scored = [picked] if op.type.endswith("V5") else []
    return [indices, *scored, found.cast(np.int32)][: len(op.node.output_types)]


@lowers("CombinedNonMaxSuppression", "The two limits must be constant.")
def select_boxes_by_class(
    op: Op, boxes: Value, scores: Value, per_class: Value, total: Value, overlap: Value, least: Value
) -> list[Value]:
    (each,), (rows,) = per_class.ints("the limit for each class"), total.ints("the total limit")
    rows = min(rows, each * scores.fixed(2)) if op["pad_per_class"] else rows
    index, classes, picked, valid = suppress_by_class(boxes, scores, each, rows, overlap, least)
    kinds = boxes.fixed(2)
    place = (index * kinds + classes.minimum(kinds - 1)).unsqueeze(2).expand([1, 1, 4])
    chosen = boxes.reshape([boxes.size(0), -1, 4]).apply("GatherElements", place, axis=1)
    chosen = chosen.clip(0, 1) if op["clip_boxes"] else chosen
    results = [valid.unsqueeze(2).where(chosen, 0), valid.where(picked, 0), valid.where(classes.cast(np.float32), 0)]
    return [*results, valid.cast(np.int32).reduce("Sum", 1)]
