"""Greedy non-maximum suppression from standard ops, exactly as TensorFlow does it.

No variant compares every box with every other, so memory grows with the number of boxes and not with its square.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rewrites.driver import Outcome, Record, Rewrite, rewrite
from rewrites.ir.graph import Graph
from rewrites.ir.sizes import Dim, product
from rewrites.ir.values import Node, Value

MOST_UNROLLED_PICKS = 16
MOST_UNROLLED_BOXES = 1 << 20
"""Every unrolled step reads the boxes of all groups."""
BLOCK_PAIRS = 1 << 21
"""About how many pairs of boxes a block compares, over all groups."""
NARROWEST = 32
"""TensorRT unrolls a reduction over a few boxes, once for each of the sweeps before it: 19 MB of code for three."""
SWEEPS = 8
"""How long a chain of "A suppresses B, which spares C" one block resolves. A longer one goes on in the next block."""


def suppress(
    boxes: Value,
    scores: Value,
    limit: int,
    iou_threshold: Value | float,
    score_threshold: Value | float,
    sigma: float = 0.0,
) -> tuple[Value, Value, Value]:
    """Return (indices, scores, valid), each [G, limit] and best first, from boxes [G or 1, N, 4] and scores [G, N].

    Boxes are y1, x1, y2, x2. A `sigma` above 0 asks for soft suppression. The result is one private node, so that the
    suppressions of many classes can still be merged; `expand_suppression` expands it.
    """
    scores = scores.cast(np.float32)
    least, overlap = (scores.like(x).cast(np.float32).reshape([-1, 1]) for x in (score_threshold, iou_threshold))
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
    """Return (box indices, classes, scores, valid), each [B, total], of boxes [B, N, 1 or C, 4], scores [B, N, C]."""
    images, n, classes = scores.size(0), scores.size(1), scores.fixed(2, "the number of classes")
    limit = min(per_class, total, n) if isinstance(n, int) else min(per_class, total)
    groups = boxes.transpose([0, 2, 1, 3])
    groups = (groups if groups.shape[:2] == (1, 1) else groups.expand([images, classes, n, 4])).reshape([-1, n, 4])
    rows = scores.transpose([0, 2, 1]).reshape([-1, n])
    indices, picked, _ = suppress(groups, rows, limit, iou_threshold, score_threshold)
    spare = max(total - classes * limit, 0)
    best, order = picked.reshape([images, classes * limit]).pad_axis(1, 0, spare, -np.inf).top_k(total)
    chosen = indices.reshape([images, classes * limit]).pad_axis(1, 0, spare).apply("GatherElements", order, axis=1)
    return chosen, order / limit, best, best > -np.inf


def _expand(graph: Graph, record: Record) -> Graph:
    """Replace Suppress[limit] with `limit` steps that each take one box, or with a Loop over blocks of boxes."""
    unrolls = _is_worth_unrolling(graph)

    def expanded(node: Node) -> Outcome:
        with node.y.builder.inside(node.y.scope):
            method = (
                _unrolled if unrolls or node.attrs["limit"] == 1 else _rolled if node.attrs["sigma"] else _in_blocks
            )
            indices, picked = method(node)
        return {node.outputs[0]: indices.cast(np.int64), node.outputs[1]: picked}

    return rewrite("Suppress")(expanded).run(graph, record)


expand_suppression = Rewrite("expand_suppression", _expand)


def _is_worth_unrolling(graph: Graph) -> bool:
    """Return whether to unroll. That is slow to build, but fits a CUDA graph unless some Loop has a condition."""
    nodes = [node for node in graph.walk() if node.op == "Suppress"]
    return (
        sum(node.attrs["limit"] for node in nodes) <= MOST_UNROLLED_PICKS
        and all(at_least(product(node.inputs[1].shape)) <= MOST_UNROLLED_BOXES for node in nodes)
        and not graph.uncounted_loops()
    )


def describe_suppressions(graph: Graph) -> list[str]:
    """Return a sentence for each different suppression, with the limits that the graph gives it."""

    def number(value: Value) -> str:
        return "a computed value" if value.const is None else "/".join(f"{x:g}" for x in np.unique(value.const)[:4])

    found = []
    for node in (node for node in graph.walk() if node.op == "Detect"):
        (_, boxes, classes), fields = node.inputs[1].shape, node.attrs
        found.append(
            f"Suppression over {boxes} boxes in {classes} classes lets the best {fields['candidates']} of each "
            f"compete and keeps up to {fields['rows']}; drops overlaps above {fields['iou_threshold']:g}; "
            f"scores above {fields['score_threshold']:g}."
        )
    for node in (node for node in graph.walk() if node.op == "Suppress"):
        (_, scores, overlap, least), sigma = node.inputs, node.attrs["sigma"]
        groups, n = (size if isinstance(size, int) else "?" for size in scores.shape)
        rule = f"soft, with sigma {sigma:g}" if sigma else f"drops overlaps above {number(overlap)}"
        floor = "" if least.const is not None and least.const.max() < -1e38 else f"; scores above {number(least)}"
        found.append(f"Suppression over {groups} x {n} boxes keeps up to {node.attrs['limit']} each; {rule}{floor}.")
    return list(dict.fromkeys(found))


def at_least(size: Dim) -> int:
    return size if isinstance(size, int) else max(1, *size.terms.values())


def _sides(boxes: Value) -> list[Value]:
    """Return top, left, bottom, right and area. TensorFlow takes any two opposite corners."""
    y1, x1, y2, x2 = (boxes.gather(side, 2) for side in range(4))
    top, left, bottom, right = y1.minimum(y2), x1.minimum(x2), y1.maximum(y2), x1.maximum(x2)
    return [top, left, bottom, right, (bottom - top) * (right - left)]


def _at(sides: Sequence[Value], index: Value) -> list[Value]:
    return [s.squeeze(0).gather(index) if s.shape[0] == 1 else s.apply("GatherElements", index, axis=1) for s in sides]


def _overlap(a: Sequence[Value], b: Sequence[Value]) -> Value:
    """Return the intersection over union, which is 0 for two boxes without area."""
    height, width = ((a[i + 2].minimum(b[i + 2]) - a[i].maximum(b[i])).maximum(0) for i in (0, 1))
    shared = height * width
    return shared / (a[4] + b[4] - shared).maximum(1e-37)


def overlaps(boxes: Value) -> Value:
    """Return the intersection over union of every two of the boxes [G, n, 4], as [G, n, n]."""
    sides = _sides(boxes)
    return _overlap([side.unsqueeze(2) for side in sides], [side.unsqueeze(1) for side in sides])


def _pick(node: Node, sides: Sequence[Value], alive: Value) -> tuple[Value, Value, Value]:
    """Take each group's best box: (the scores that are left, its index, its score)."""
    (_, _, overlap, least), sigma, b = node.inputs, node.attrs["sigma"], alive.builder
    place = b.arange(alive.size(1)).cast(np.int32).unsqueeze(0)
    # A negative score rises as it decays, but TensorFlow takes such boxes in the order of their first scores.
    ranks = alive.minimum(node.inputs[1]) if sigma and not least.never_negative else alive
    best = ranks.reduce("Max", 1, True)
    index = ranks.eq(best).where(place, place.reduce("Max")).reduce("Min", 1, True)  # The first of equal scores.
    best = best if ranks is alive else alive.apply("GatherElements", index, axis=1)
    iou = _overlap(sides, _at(sides, index))
    if sigma:
        alive = alive * (iou * (np.float32(-0.5) / np.float32(sigma)) * iou).apply("Exp")
        return ((alive > least) & ~place.eq(index)).where(alive, -np.inf), index, best
    return ((iou > overlap) | place.eq(index)).where(-np.inf, alive), index, best


def _unrolled(node: Node) -> tuple[Value, Value]:
    sides, alive, indices, scores = _sides(node.x), node.inputs[1], [], []
    for _ in range(node.attrs["limit"]):
        alive, index, best = _pick(node, sides, alive)
        indices.append(index)
        scores.append(best)
    return alive.builder.concat(indices, 1), alive.builder.concat(scores, 1)


def _rolled(node: Node) -> tuple[Value, Value]:
    """Take one box in each step of a Loop, for soft suppression, in which every pick reorders the rest."""
    sides, scores, limit, b = _sides(node.x), node.inputs[1], node.attrs["limit"], node.y.builder

    def step(_: Value, state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        (alive, index, best), counter = _pick(node, sides, state[0]), state[3]
        here = b.arange(limit).eq(counter)
        go_on = (alive.reduce("Max") > -np.inf) & (counter < limit - 1)
        return go_on, [alive, here.where(index, state[1]), here.where(best, state[2]), counter + 1], []

    sizes = [scores.size(0), limit]
    start = [scores, b.full(sizes, 0, np.int32), b.full(sizes, -np.inf, np.float32), b.scalar(0)]
    _, indices, picked, _ = b.loop(None, start, step)
    return indices, picked


def _in_blocks(node: Node) -> tuple[Value, Value]:
    """Decide in each step of a Loop the best boxes left, by comparing them with one another and with those kept."""
    sides, (_, scores, overlap, _), limit, b = _sides(node.x), node.inputs, node.attrs["limit"], node.y.builder
    groups, n = scores.sizes
    width = int(np.clip(np.sqrt(BLOCK_PAIRS / at_least(scores.shape[0])) // 32 * 32, 64, 1024))
    width = min(width, max(n, NARROWEST)) if isinstance(n, int) else width
    rank, slot = (b.arange(length).cast(np.int32).unsqueeze(0) for length in (width, limit))

    def covers(rows: Sequence[Value], columns: Sequence[Value]) -> Value:
        return _overlap([s.unsqueeze(2) for s in rows], [s.unsqueeze(1) for s in columns]) > overlap.unsqueeze(2)

    def step(_: Value, state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        waiting, kept, found = state
        best, order = waiting.top_k(width)
        order = order.cast(np.int32)
        block = _at(sides, order.minimum(b.scalar(n - 1).cast(np.int32)))
        beaten = (covers(block, _at(sides, kept.slice(1, 0, limit))) & (slot < found).unsqueeze(1)).any(2)
        free = (best > -np.inf) & ~beaten
        rivals = covers(block, block) & (rank.unsqueeze(2) > rank.unsqueeze(1))
        before = keep = free
        for _sweep in range(SWEEPS):
            before, keep = keep, free & ~(rivals & keep.unsqueeze(1)).any(2)
        # A box's fate follows from those before it, so all are final up to the first that the last sweep changed.
        decided = rank <= keep.eq(before).where(width, rank).reduce("Min", 1, True)
        keep &= decided
        ones = keep.cast(np.int32)
        places = keep.where(found + ones.cumsum(1) - 1, limit).minimum(limit)
        kept = kept.apply("ScatterElements", places, order, axis=1)
        found += ones.reduce("Sum", 1, True)
        waiting = waiting.apply("ScatterElements", order, decided.where(-np.inf, best), axis=1)
        return ((waiting.reduce("Max", 1, True) > -np.inf) & (found < limit)).any(), [waiting, kept, found], []

    waiting = scores if isinstance(n, int) and n >= width else scores.pad_axis(1, 0, width, -np.inf)
    slots = max(limit + 1, width)  # One takes the losers, and TensorRT scatters only into as much room as it writes.
    start = [waiting, b.full([groups, slots], 0, np.int32), b.full([groups, 1], 0, np.int32)]
    _, kept, found = b.loop(None, start, step)
    indices = kept.slice(1, 0, limit)
    return indices, (slot < found).where(scores.apply("GatherElements", indices, axis=1), -np.inf)
