"""Rules for ops that make or rearrange padded tensors."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rewrites.ir.errors import UnsupportedError
from rewrites.ir.sizes import product
from rewrites.ir.values import Size, Value, count, fixed_size, larger, smaller
from rewrites.legalise.bounded.padded import Padded, resized, true_places
from rewrites.legalise.bounded.rules import LARGEST_BOUND, Context, Rule, aligned, by_data


def _shape(c: Context, x: Padded) -> Value:
    sizes = x.sizes[c.node.attrs.get("start", 0) : c.node.attrs.get("end")]
    return c.b.vector(sizes) if c.node.op == "Shape" else c.b.scalar(count(sizes))


def _transpose(c: Context, x: Padded) -> Padded:
    perm = c.node.attrs["perm"]
    return Padded(x.value.transpose(perm), {perm.index(axis): size for axis, size in x.counts.items()})


def _change_unit_axes(c: Context, x: Padded, _: Padded | None = None) -> Padded:
    axes, value = c.node.axes or [], x.value
    if c.node.op == "Unsqueeze":
        places = [axis for axis in range(c.node.y.rank) if axis not in axes]
        return Padded(value.unsqueeze(*axes), {places[axis]: size for axis, size in x.counts.items()})
    for axis in x.counts.keys() & set(axes):
        value = value.slice(axis, 0, 1)
    places = [axis for axis in range(value.rank) if axis not in axes]
    return Padded(value.squeeze(*axes), {places.index(axis): size for axis, size in x.counts.items() if axis in places})


def _reshape(c: Context, x: Padded, shape: Padded | None = None) -> Padded:
    old, new, value = c.node.x.shape, c.node.y.shape, x.value
    if shape is None:  # Flatten
        axis = c.node.attrs.get("axis", 1)
        sizes = [count(x.sizes[:axis]), count(x.sizes[axis:])]
    else:
        sizes = [
            x.sizes[i] if isinstance(s, int) and s == 0 and not c.node.attrs.get("allowzero") else s
            for i, s in enumerate(shape.value.items())
        ]
    free = next((axis for axis, size in enumerate(sizes) if isinstance(size, int) and size < 0), None)
    if free is not None:
        rest = count(size for axis, size in enumerate(sizes) if axis != free)
        sizes[free] = fixed_size(count(x.sizes) // larger(rest, 1))
    sizes = [exact if isinstance(exact, int) else size for exact, size in zip(new, sizes, strict=True)]
    ragged = [axis for axis, size in enumerate(sizes) if by_data(size)]

    if len(x.counts) <= 1 and len(ragged) <= 1:
        source = next(iter(x.counts), 0)
        # Where the same axes come before the padded one, each row's real part stays in front.
        fitting = (axis for axis in ragged or range(len(new)) if product(new[:axis]) == product(old[:source]))
        if (target := next(fitting, None)) is not None:
            rows = value.reshape([count(value.sizes[:source]), -1])
            inner = count(sizes[target + 1 :])
            room = c.room(sizes[target], target, (rows.size(1) + inner - 1) // inner)
            rows = resized(rows, 1, room * inner)
            return c.padded(rows.reshape([*sizes[:target], room, *sizes[target + 1 :]]), sizes)

    rooms = [c.room(size, axis, count(value.sizes)) for axis, size in enumerate(sizes)]
    place = c.b.scalar(0)
    for axis, (size, room) in enumerate(zip(sizes, rooms, strict=True)):
        place = place * size + c.b.arange(room).along(axis, len(sizes))
    index, stride = c.b.scalar(0), c.b.scalar(1)
    for size, room in zip(x.sizes[::-1], value.sizes[::-1], strict=True):
        index, place, stride = index + place % larger(size, 1) * stride, place / larger(size, 1), stride * room
    return c.padded(value.reshape([-1]).gather(index), sizes)


def _slice(
    c: Context, x: Padded, starts: Padded, stops: Padded, axes: Padded | None = None, steps: Padded | None = None
) -> Padded:
    value, sizes, bounds = x.value, x.sizes, list(zip(starts.value.items(), stops.value.items(), strict=True))
    listed = range(len(bounds)) if axes is None else axes.value.ints()
    strides = [1] * len(bounds) if steps is None else steps.value.ints("a stride")
    for axis, (start, stop), step in zip(listed, bounds, strides, strict=True):
        axis %= value.rank
        if not (axis in x.counts or by_data(start) or by_data(stop)):
            value = value.slice(axis, start, stop, step)
            sizes[axis] = value.size(axis)
            continue
        first, last = (_clamped(c, index, sizes[axis], step) for index in (start, stop))
        sizes[axis] = larger(fixed_size(((last - first) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step)), 0)
        span = value.size(axis)
        width = c.b.dims(c.b.scalar(stop))[0] - c.b.dims(c.b.scalar(start))[0]
        if isinstance(width, int) and 0 < width * step < LARGEST_BOUND:  # As in x[i : i + 1].
            span = smaller(span, abs(width))
        room = c.room(sizes[axis], axis, (span + abs(step) - 1) // abs(step))
        if isinstance(first, int) and (first, step) == (0, 1):
            value = resized(value, axis, room)
        else:
            value = _rows(value, c.b.arange(room) * step + first, axis)
    return c.padded(value, sizes)


def _rows(x: Value, index: Value, axis: int) -> Value:
    return x.gather(index.clip(0, x.size(axis) - 1), axis)


def _clamped(c: Context, index: Size, size: Size, step: int) -> Size:
    low, high = (0, size) if step > 0 else (-1, size - 1)
    if isinstance(index, int):
        if abs(index) >= 2**31 - 1:
            return high if index > 0 else low
        return 0 if index == 0 and step > 0 else smaller(index, high) if index >= 0 else larger(size + index, low)
    if not c.intervals.never_negative(index):
        index = (index < 0).where(index + size, index).maximum(low)
    return smaller(index, high)


def _pad(c: Context, x: Padded, pads: Padded, fill: Padded | None = None, axes: Padded | None = None) -> Padded:
    if axes is not None:
        raise UnsupportedError("a Pad with `axes` is not converted for tensors whose size depends on the data")
    mode = c.node.attrs.get("mode", "constant")
    value, sizes, amounts = x.value, x.sizes, pads.value.items()
    filler = value.like(0) if fill is None else fill.value
    for axis, (before, after) in enumerate(zip(amounts, amounts[value.rank :], strict=False)):
        real, sizes[axis] = sizes[axis], fixed_size(sizes[axis] + before + after)
        if not (axis in x.counts or by_data(before) or by_data(after)):
            own = [amount * (a == axis) for amount in (before, after) for a in range(value.rank)]
            is_plain = mode == "constant"
            value = (
                value.pad_axis(axis, before, after, filler)
                if is_plain
                else value.apply("Pad", c.b.vector(own), mode=mode)
            )
        elif mode != "constant":
            start = larger(-before, 0)  # A negative amount crops first.
            index = c.b.arange(c.room(sizes[axis], axis)) - before - start
            last = larger(real - start - larger(-after, 0), 1) - 1
            sources = {
                "edge": index.minimum(last),
                "reflect": last - abs(last - abs(index)),
                "wrap": index % (last + 1),
            }
            value = _rows(value, sources[mode] + start, axis)
        elif (before, after) != (0, 0):
            room = c.room(sizes[axis], axis)
            index = c.b.arange(room) - before
            moved = resized(value, axis, room) if before == 0 else _rows(value, index, axis)
            value = ((index >= 0) & (index < real)).along(axis, value.rank).where(moved, filler)
    return c.padded(value, sizes)


def _concat(c: Context, *parts: Padded) -> Padded:
    axis = c.node.axis
    values, counts = aligned(parts, axis)
    joined = c.b.concat(values, axis)
    if any(axis in part.counts for part in parts[:-1]):
        real = [c.b.arange(v.size(axis)) < p.sizes[axis] for v, p in zip(values, parts, strict=True)]
        places, total = true_places(c.b.concat(real))
        if len(parts) <= 4:  # The sum may have a tighter bound, as n + (100 - n) has.
            total = c.b.scalar(sum(part.sizes[axis] for part in parts))
        places = resized(places, 0, c.room(total, axis, joined.size(axis)))
        return Padded(joined.gather(places, axis), {**counts, axis: total})
    if axis in parts[-1].counts:
        counts[axis] = c.b.scalar(sum(part.sizes[axis] for part in parts))
    return Padded(joined, counts)


def _split(c: Context, x: Padded, sizes: Padded | None = None) -> list[Padded]:
    axis, n = c.node.axis, len(c.node.outputs)
    if axis not in x.counts and (sizes is None or not sizes.value.from_data):
        return [Padded(part, x.counts) for part in c.same_op(x, sizes)]
    lengths = [(x.sizes[axis] + n - 1) // n] * n if sizes is None else sizes.value.items()
    parts: list[Padded] = []
    start: Size = 0
    for port, length in enumerate(lengths):
        bounds = (Padded(c.b.vector([size])) for size in (start, start + length, axis))
        parts.append(_slice(replace(c, port=port), x, *bounds))
        start += length
    return parts


def _expand(c: Context, *inputs: Padded) -> Padded:
    fill = c.node.attrs.get("value", np.zeros(1, np.float32))
    x = inputs[0] if c.node.op == "Expand" else Padded(c.b.constant(fill.reshape(())))
    rank = c.node.y.rank
    value, own, asked = x.value.with_rank(rank), [1] * (rank - x.value.rank) + x.sizes, inputs[-1].value.items()
    asked = [1] * (rank - len(asked)) + asked
    sizes = [b if isinstance(a, int) and a == 1 else a for a, b in zip(own, asked, strict=True)]
    rooms = [c.room(size, axis) if value.shape[axis] == 1 else 1 for axis, size in enumerate(sizes)]
    return c.padded(value.expand(rooms), sizes)


def _tile(c: Context, x: Padded, repeats: Padded) -> Padded:
    value, sizes = x.value, x.sizes
    for axis, times in enumerate(repeats.value.items()):
        if not isinstance(times, int) or times != 1:
            real, sizes[axis] = sizes[axis], sizes[axis] * times
            value = value.gather(c.b.arange(c.room(sizes[axis], axis)) % larger(real, 1), axis)
    return c.padded(value, sizes)


def _range(c: Context, start: Padded, stop: Padded, step: Padded) -> Padded:
    a, z, d = start.value, stop.value, step.value
    if d.const is not None and not d.is_float:  # float32 would round a distance above 2^24.
        stride = abs(d.ints()[0])
        length = (c.b.scalar(z - a if d.never_negative else a - z) + (stride - 1)) / stride
    else:
        length = c.b.scalar(((z - a).cast(np.float32) / d.cast(np.float32)).apply("Ceil"))
    return c.padded(c.b.arange(c.room(length, 0)).cast(a.dtype) * d + a, [length])


def _inside(c: Context, indices: Value, size: Size, real: Size) -> Value:
    """Clip indices so that they are safe to read with. A negative one counts from the real end."""
    if not c.intervals.never_negative(indices):
        indices = (indices < 0).where(indices.cast(np.int64) + real, indices.cast(np.int64))
    return indices.clip(0, indices.builder.scalar(size - 1).cast(indices.dtype))


def _gather(c: Context, x: Padded, indices: Padded) -> Padded:
    axis = c.node.axis
    value = x.value.gather(_inside(c, indices.value, x.value.size(axis), x.sizes[axis]), axis)
    counts = {a if a < axis else a + indices.value.rank - 1: size for a, size in x.counts.items() if a != axis}
    return Padded(value, {**counts, **{axis + a: size for a, size in indices.counts.items()}})


def _gather_elements(c: Context, x: Padded, indices: Padded) -> Padded:
    axis = c.node.axis
    (value, index), counts = aligned([x, indices], axis)
    return Padded(c.same_op(value, _inside(c, index, value.size(axis), x.sizes[axis]))[0], {**counts, **indices.counts})


def _positions(c: Context, x: Padded, indices: Value, first: int) -> Value:
    """Clip index tuples for the axes from `first` on, so that they are safe to use."""
    axes = slice(first, first + indices.fixed(-1))
    if not c.intervals.never_negative(indices):
        indices = (indices < 0).where(indices + c.b.vector(x.sizes[axes]), indices)
    return indices.clip(0, c.b.vector(x.value.sizes[axes]) - 1)


def _gather_nd(c: Context, x: Padded, indices: Padded) -> Padded:
    batch, index = c.node.attrs.get("batch_dims", 0), indices.value
    for axis in range(batch):
        index = resized(index, axis, x.value.size(axis))
    used = batch + index.fixed(-1)
    counts = {axis - used + index.rank - 1: size for axis, size in x.counts.items() if axis >= used}
    return Padded(c.same_op(x, _positions(c, x, index, batch))[0], {**counts, **indices.counts})


def _scatter(c: Context, x: Padded, indices: Padded, updates: Padded) -> Padded:
    """Scatter the real updates, and send those in the padding to one spare row."""
    value, index, rows = x.value, indices.value, updates.value
    extra: Size = 1
    if c.node.op == "ScatterND":
        axis, lead, depth = 0, index.rank - 1, index.fixed(-1)
        sizes = [*index.sizes[:lead], *value.sizes[depth:]]
        spare = c.b.vector([value.size(0), *[0] * (depth - 1)])
        target = indices.real().where(_positions(c, x, index, 0), spare)
    else:
        axis = c.node.axis
        sizes = [own if a == axis else smaller(own, value.size(a)) for a, own in enumerate(index.sizes)]
        extra = larger(index.size(axis) - value.size(axis), 1)  # TensorRT wants as much room as there are indices.
        index = _inside(c, index, value.size(axis), x.sizes[axis])
        target = indices.real().where(index, c.b.scalar(value.size(axis)).cast(index.dtype))
        for own, size in enumerate(sizes):
            target = resized(target, own, size)
    for own, size in enumerate(sizes):
        rows = resized(rows, own, size)
    (result,) = c.same_op(value.pad_axis(axis, 0, extra), target, rows)
    return Padded(result.slice(axis, 0, value.size(axis)), x.counts)


def _non_zero(c: Context, x: Padded) -> Padded:
    value = x.value
    places, found = true_places(((value if value.dtype == bool else ~value.eq(0)) & x.real()).reshape([-1]))
    c.intervals.declare(places, 0, count(value.sizes) - 1)
    coordinates = []
    for size in value.sizes[:0:-1]:
        coordinates.append(places % size)
        places = places / size
    return Padded(c.b.stack([places, *coordinates[::-1]]), {1: found})


def _compress(c: Context, x: Padded, mask: Padded) -> Padded:
    if "axis" not in c.node.attrs and x.value.rank > 1:
        if x.counts:
            raise UnsupportedError("Compress needs an axis where its input's size depends on the data")
        x = Padded(x.value.reshape([-1]))
    places, found = true_places(mask.filled(False))
    return _gather(c, x, Padded(places, {0: found}))


RULES: dict[str, Rule] = {
    "Compress": _compress,
    "Concat": _concat,
    "ConstantOfShape": _expand,
    "Expand": _expand,
    "Flatten": _reshape,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "NonZero": _non_zero,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "Shape": _shape,
    "Size": _shape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _change_unit_axes,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _change_unit_axes,
}
