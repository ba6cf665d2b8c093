"""Greedy non-maximum suppression from standard ops, exactly as TensorFlow does it.

Each step takes the best box of every group and compares it with the rest, so memory grows with the number of boxes and
not with its square.
"""

from __future__ import annotations

import numpy as np

from rewrites.core.values import Node, Value
from rewrites.driver import Outcome, rewrite

MOST_UNROLLED_PICKS = 320


def suppress(
    boxes: Value,
    scores: Value,
    limit: int,
    iou_threshold: Value | float,
    score_threshold: Value | float,
    sigma: float = 0.0,
) -> tuple[Value, Value, Value]:
    """(indices, scores, valid), each [G, limit] and best first, from boxes [G or 1, N, 4] and scores [G, N].

    Boxes are y1, x1, y2, x2. A `sigma` above 0 asks for soft suppression. The result is one private node, so that the
    suppressions of many classes can still be merged; `expand_suppression` spells it out.
    """
    scores = scores.cast(np.float32)
    least, overlap = (
        scores.like(threshold).cast(np.float32).reshape([-1, 1]) for threshold in (score_threshold, iou_threshold)
    )
    inputs = [boxes.cast(np.float32), (scores > least).where(scores, -np.inf), overlap, least]
    indices, picked = scores.builder.ops("Suppress", inputs, {"limit": limit, "sigma": float(sigma)}, 2)
    return indices, picked, picked > -np.inf


def suppress_by_class(
    boxes: Value,
    scores: Value,
    per_class: int,
    total: int,
    iou_threshold: Value | float,
    score_threshold: Value | float,
) -> tuple[Value, Value, Value, Value]:
    """(box indices, classes, scores, valid), each [B, total], from boxes [B, N, 1 or C, 4] and scores [B, N, C]."""
    images, n, classes = scores.size(0), scores.size(1), scores.fixed(2, "the number of classes")
    limit = min(per_class, total, n) if isinstance(n, int) else min(per_class, total)
    groups = boxes.transpose([0, 2, 1, 3])
    groups = (groups if groups.shape[:2] == (1, 1) else groups.expand([images, classes, n, 4])).reshape([-1, n, 4])
    indices, picked, _ = suppress(
        groups, scores.transpose([0, 2, 1]).reshape([-1, n]), limit, iou_threshold, score_threshold
    )
    spare = max(total - classes * limit, 0)
    best, order = picked.reshape([images, classes * limit]).pad_axis(1, 0, spare, -np.inf).top_k(total)
    chosen = indices.reshape([images, classes * limit]).pad_axis(1, 0, spare).apply("GatherElements", order, axis=1)
    return chosen, order / limit, best, best > -np.inf


@rewrite("Suppress")
def expand_suppression(node: Node) -> Outcome:
    """Before: Suppress[limit].  After: `limit` steps of (take the best box, strike out those that it overlaps)."""
    boxes, scores, overlap, least = node.inputs
    b, limit, sigma = scores.builder, node.attrs["limit"], node.attrs["sigma"]
    y1, x1, y2, x2 = (boxes.gather(side, 2) for side in range(4))
    sides = [y1.minimum(y2), x1.minimum(x2), y1.maximum(y2), x1.maximum(x2)]
    top, left, bottom, right = sides
    area = (bottom - top) * (right - left)
    place = b.arange(scores.size(1)).cast(np.int32).unsqueeze(0)

    def pick(alive: Value) -> tuple[Value, Value, Value]:
        best = alive.reduce("Max", 1, True)
        index = alive.eq(best).where(place, place.reduce("Max")).reduce("Min", 1, True)  # The first of equal scores.
        t, lf, bt, rt = (
            s.squeeze(0).gather(index) if s.shape[0] == 1 else s.apply("GatherElements", index, axis=1) for s in sides
        )
        shared = (bottom.minimum(bt) - top.maximum(t)).maximum(0) * (right.minimum(rt) - left.maximum(lf)).maximum(0)
        iou = shared / (area + (bt - t) * (rt - lf) - shared).maximum(1e-37)
        if sigma:
            alive = alive * (iou * iou * (-0.5 / sigma)).apply("Exp")
        gone = ~(alive > least) if sigma else iou > overlap
        return (gone | place.eq(index)).where(-np.inf, alive), index, best

    def step(_: Value, state: list[Value]) -> tuple[None, list[Value], list[Value]]:
        alive, index, best = pick(state[0])
        return None, [alive], [index.squeeze(1), best.squeeze(1)]

    if limit > MOST_UNROLLED_PICKS:
        with b.inside(node.y.scope):
            indices, picked = (result.transpose([1, 0]) for result in b.loop(limit, [scores], step)[1:])
    else:
        picks = [pick(scores)]
        while len(picks) < limit:
            picks.append(pick(picks[-1][0]))
        indices, picked = (b.concat([found[part] for found in picks], 1) for part in (1, 2))
    return {node.outputs[0]: indices.cast(np.int64), node.outputs[1]: picked}
