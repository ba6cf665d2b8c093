"""Rules for ops that compute on padded tensors."""

from __future__ import annotations

import functools

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Size, Value, count, smaller
from rewrites.legalise.bounded import windows
from rewrites.legalise.bounded.padded import Padded, extreme, resized, true_places
from rewrites.legalise.bounded.rules import Context, Rule, aligned, by_data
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


def _einsum(c: Context, *operands: Padded) -> Padded:
    left, arrow, right = c.node.attrs["equation"].replace(" ", "").partition("->")
    right = right if arrow else "..." + "".join(sorted(a for a in left if a.isalpha() and left.count(a) == 1))

    def labels(term: str, rank: int) -> list[str]:
        before, _, after = term.partition("...")
        return [*before, *map(str, range(len(before + after) - rank, 0)), *after]

    terms = [labels(term, x.value.rank) for term, x in zip(left.split(","), operands, strict=True)]
    kept, counts = labels(right, c.node.y.rank), {}
    values = [
        x.filled(0, [a for a in x.counts if term[a] not in kept]) for x, term in zip(operands, terms, strict=True)
    ]
    for label in dict.fromkeys(term[axis] for x, term in zip(operands, terms, strict=True) for axis in x.counts):
        places = [(i, axis) for i, term in enumerate(terms) for axis, own in enumerate(term) if own == label]
        ragged = [(i, axis) for i, axis in places if axis in operands[i].counts]
        whole = [values[i].size(a) for i, a in places if (i, a) not in ragged and values[i].shape[a] != 1]
        size = whole[0] if whole else functools.reduce(smaller, (values[i].size(axis) for i, axis in ragged))
        for i, axis in ragged:
            values[i] = resized(values[i], axis, size)
            if label in kept and not whole:
                counts[kept.index(label)] = operands[i].counts[axis]
    return Padded(c.same_op(*values)[0], counts)


def _recurrent(c: Context, x: Padded, *others: Padded | None) -> list[Padded]:
    """Give an LSTM, GRU or RNN the true number of steps as the length of each sequence."""
    given, batch = [*others, None, None, None, None, None], x.value.size(1)
    if c.node.attrs.get("layout") or 2 in x.counts or any(weights and weights.counts for weights in given[:3]):
        raise UnsupportedError(f"only the steps and the batch of a {c.node.op} may depend on the data")
    rest = [None if other is None else other.value for other in given]
    rest[4:6] = [None if state is None else resized(state, 1, batch) for state in rest[4:6]]
    steps = c.b.scalar(x.sizes[0]).cast(np.int32)
    rest[3] = steps.expand([batch]) if rest[3] is None else resized(rest[3], 0, batch).clip(0, steps)
    rows, *states = c.same_op(x.filled(0), *rest)
    final = {axis: size for axis, size in x.counts.items() if axis}
    return [Padded(rows, {2 * axis: size for axis, size in x.counts.items()}), *(Padded(y, final) for y in states)]


def _wanted_sizes(options: list[Value | None]) -> list[Size]:
    """Return the sizes that a Resize asks for, but for the batch."""
    return options[2].items()[1:] if len(options) > 2 and options[2] is not None else []


def _per_image(c: Context, x: Padded, *others: Padded | None) -> list[Padded]:
    rest = [None if other is None else other.value for other in others]
    if c.node.op == "Resize" and (set(x.counts) - {0} or any(map(by_data, _wanted_sizes(rest)))):
        return [windows.resize(c, x, *rest)]
    if c.node.op == "Resize" and len(rest) > 2 and rest[2] is not None:
        rest[2] = c.b.vector([x.value.size(0), *rest[2].items()[1:]])
    sized_by_data = c.node.op == "Resize" and any(value is not None and value.from_data for value in rest)
    has_whole_weights = not any(other and other.counts for other in others)
    if has_whole_weights and set(x.counts) - {0}:
        if c.node.op in windows.SLIDING and 1 not in x.counts:
            return [windows.slide(c, x, *rest)]
        if c.node.op.startswith("Global"):
            return [windows.pool_globally(c, x)]
        if c.node.op in ("DepthToSpace", "SpaceToDepth") and 1 not in x.counts:
            return [windows.move_blocks(c, x)]
        if c.node.op == "InstanceNormalization":
            return [windows.normalise(c, x, *rest)]
    separate = {0}  # The axes along which the op treats each place by itself.
    if c.node.op in ("BatchNormalization", "LRN") and len(c.node.outputs) == 1:
        separate = set(range(x.value.rank)) - {1}
    elif c.node.op == "LayerNormalization":
        separate = {0, *range(c.node.attrs.get("axis", -1) % x.value.rank)}
    is_padded_elsewhere = set(x.counts) - separate or not has_whole_weights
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
    "Einsum": _einsum,
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _recurrent),
    "LogSoftmax": _softmax,
    "MatMul": _matmul,
    "NonMaxSuppression": _onnx_suppression,
    "SelectBoxes": _suppress,
    "Softmax": _softmax,
    "TopK": _top_k,
    "Trilu": lambda c, x, *k: Padded(c.same_op(x, *k)[0], x.counts),
}
