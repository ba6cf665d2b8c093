"""Rules for ops that compute on padded tensors."""

from __future__ import annotations

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Value, count, smaller
from rewrites.legalise.bounded.padded import Padded, extreme, true_places
from rewrites.legalise.bounded.rules import Context, Rule, aligned
from rewrites.legalise.suppression import suppress

NORMS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization", "LRN")
PER_IMAGE = (*kinds.IMAGE_OPS, *NORMS, "Gemm", "GlobalAveragePool", "GlobalMaxPool")


def _elementwise(c: Context, *inputs: Padded | None) -> Padded:
    given = [x for x in inputs if x is not None]
    if c.node.op in ("Div", "Mod") and not given[1].value.is_float:  # A zero in the padding would stop the CPU check.
        given[1] = Padded(given[1].filled(1), given[1].counts)
    values, counts = aligned(given, broadcasts=range(c.node.y.rank))
    remaining = iter(values)
    return Padded(c.same_op(*(None if x is None else next(remaining) for x in inputs))[0], counts)


def _without(c: Context, x: Padded, y: Value, axes: list[int]) -> Padded:
    kept = [axis for axis in range(x.value.rank) if axis not in axes or y.rank == x.value.rank]
    return Padded(y, {kept.index(axis): size for axis, size in x.counts.items() if axis not in axes})


def _reduce(c: Context, x: Padded, given: Padded | None = None) -> Padded:
    kind, axes, keep = c.node.op.removeprefix("Reduce"), c.node.axes or [], bool(c.node.attrs.get("keepdims", 1))
    neutrals = {"Prod": 1, "Min": extreme(x.value, True), "Max": extreme(x.value, False), "LogSumExp": -np.inf}
    y = x.filled(neutrals.get(kind, 0), axes).reduce("Sum" if kind == "Mean" else kind, axes, keep)
    if kind == "Mean":
        n = c.b.scalar(count(x.sizes[axis] for axis in axes))
        y = y / (n if y.is_float else n.maximum(1)).cast(y.dtype)
    return _without(c, x, y, axes)


def _arg_extreme(c: Context, x: Padded) -> Padded:
    axis = c.node.axis
    (index,) = c.same_op(x.filled(extreme(x.value, c.node.op == "ArgMin"), [axis]))
    if axis in x.counts:
        if c.node.attrs.get("select_last_index"):
            raise UnsupportedError("the last of equal elements cannot be found among padding")
        c.intervals.declare(index, 0, x.counts[axis].maximum(1) - 1)
    return _without(c, x, index, [axis])


def _softmax(c: Context, x: Padded) -> Padded:
    return Padded(c.same_op(x.filled(-np.inf, [c.node.axis]))[0], x.counts)


def _cumsum(c: Context, x: Padded, axis: Padded) -> Padded:
    return Padded(c.same_op(x.filled(0, [axis.value.ints()[0] % x.value.rank]), axis)[0], x.counts)


def _top_k(c: Context, x: Padded, k: Padded) -> list[Padded]:
    axis, wanted = c.node.axis, k.value.items()[0]
    keys = x.filled(extreme(x.value, not c.node.attrs.get("largest", 1)), [axis])
    room = smaller(c.room(wanted, axis, keys.size(axis)), keys.size(axis))
    values, indices = c.same_op(keys, c.b.vector([room]))
    ends = [] if values.is_float else [c.intervals.bound(x.value, upper, fixed=True) for upper in (False, True)]
    if len(known := [end for end in ends if end is not None]) == 2:  # Sorted labels may size something later on.
        values = values.clip(known[0].reduce("Min"), known[1].reduce("Max"))
    return [Padded(y, {**x.counts, axis: c.b.scalar(wanted)}) for y in (values, indices)]


def _matmul(c: Context, a: Padded, b: Padded) -> Padded:
    if a.value.rank == 1:
        row = _matmul(c, Padded(a.value.unsqueeze(0), {axis + 1: n for axis, n in a.counts.items()}), b)
        axis = row.value.rank - min(b.value.rank, 2)
        return _without(c, row, row.value.squeeze(axis), [axis])
    if b.value.rank == 1:
        column = _matmul(c, a, Padded(b.value.unsqueeze(1), b.counts))
        return Padded(column.value.squeeze(-1), column.counts)
    m, n = a.value.rank - 1, b.value.rank - 2
    left = Padded(a.filled(0, [m]).unsqueeze(-1), a.counts)  # As [..., rows, inner, 1] and [..., 1, inner, columns].
    right = Padded(b.filled(0, [n]).unsqueeze(-3), {axis + (axis >= n): size for axis, size in b.counts.items()})
    (x, y), counts = aligned([left, right], broadcasts=range(max(m - 1, n)))
    product = x.squeeze(-1) @ y.squeeze(-3)
    last = product.rank - 1
    return Padded(product, {min(axis, last): size for axis, size in counts.items() if axis != last})


def _per_image(c: Context, x: Padded, *others: Padded | None) -> list[Padded]:
    rest = [None if other is None else other.value for other in others]
    if c.node.op == "Resize" and len(rest) > 2 and rest[2] is not None:
        rest[2] = c.b.vector([x.value.size(0), *rest[2].items()[1:]])
    sized_by_data = c.node.op == "Resize" and any(value is not None and value.from_data for value in rest)
    is_padded_elsewhere = set(x.counts) - {0} or any(other and other.counts for other in others)
    if is_padded_elsewhere or sized_by_data or c.node.attrs.get("transA"):
        raise UnsupportedError(
            f"only the batch of a {c.node.op} may depend on the data; if an input sets the size, pin it with --set"
        )
    return [Padded(y, x.counts) for y in c.same_op(x, *rest)]


def _picks(c: Context, limit: Value, candidates: Value) -> int:
    most = c.intervals.bound(c.b.scalar(limit).minimum(candidates.size(-1)), True, fixed=True)
    if most is None:
        raise UnsupportedError("the most boxes that a suppression may keep has no fixed bound; pin it with --set")
    return max(most.ints()[0], 1)


def _suppress(c: Context, boxes: Padded, scores: Padded, limit: Padded, overlap: Padded, least: Padded) -> list[Padded]:
    column = Padded(scores.filled(-np.inf).unsqueeze(1), scores.counts)
    (corners, ranks), _ = aligned([boxes, column])
    ranks = ranks.reshape([1, -1])
    picks = _picks(c, limit.value, ranks)
    sigma = c.node.attrs["sigma"]
    indices, picked, valid = suppress(corners.unsqueeze(0), ranks, picks, overlap.value, least.value, sigma)
    c.intervals.declare(indices, 0, ranks.size(1) - 1)
    found = valid.cast(np.int32).reduce("Sum").cast(np.int64).minimum(c.b.scalar(limit.value))
    return [Padded(y.squeeze(0), {0: found}) for y in (indices, picked)]


def _onnx_suppression(c: Context, boxes: Padded, scores: Padded, *options: Padded | None) -> Padded:
    """Compute NonMaxSuppression's rows of (image, class, box), sorted by image and then by class."""
    given = [*options, None, None, None]
    limit, overlap, least = (
        c.b.constant(d) if x is None else x.value for x, d in zip(given, (0, 0.0, -np.inf), strict=False)
    )
    corners, ranks = boxes.value, scores.filled(-np.inf)
    images, classes, n = ranks.sizes
    if c.node.attrs.get("center_point_box"):
        centre, size = corners.split([2, 2], 2)
        corners = c.b.concat([centre - size / 2, centre + size / 2], 2)
    corners = corners.slice(1, 0, n)
    groups = corners if images == 1 else corners.unsqueeze(1).expand([images, classes, n, 4]).reshape([-1, n, 4])
    picks = _picks(c, limit, ranks)
    indices, _, valid = suppress(groups, ranks.reshape([-1, n]), picks, overlap, least)
    places, found = true_places((valid & (c.b.arange(picks) < c.b.scalar(limit))).reshape([-1]))
    columns = [places / picks / classes, places / picks % classes, indices.reshape([-1]).gather(places)]
    return Padded(c.b.stack(columns, 1), {0: found})


RULES: dict[str, Rule] = {
    **dict.fromkeys(kinds.ELEMENTWISE, _elementwise),
    **dict.fromkeys(kinds.REDUCTIONS, _reduce),
    **dict.fromkeys(PER_IMAGE, _per_image),
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "CumSum": _cumsum,
    "LogSoftmax": _softmax,
    "MatMul": _matmul,
    "NonMaxSuppression": _onnx_suppression,
    "SelectBoxes": _suppress,
    "Softmax": _softmax,
    "TopK": _top_k,
}
