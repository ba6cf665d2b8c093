"""Slices, gathers, pads, reversals, and moves between space, depth and batch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.errors import ShapeError, UnsupportedError
from rewrites.ir.values import END, Size, Value, count


@lowers("StridedSlice", "The strides must be constant.", cheap=True)
def strided_slice(op: Op, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    starts, stops, steps = begin.items(), end.items(), strides.ints("the strides")

    def flagged(mask: str, index: int) -> bool:
        return bool(op[f"{mask}_mask"] >> index & 1)

    named = sum(not flagged("ellipsis", i) and not flagged("new_axis", i) for i in range(len(steps)))
    if named > x.rank:
        raise ShapeError(f"a tensor of rank {x.rank} is sliced along {named} axes")
    axis, added = 0, list[int]()
    for index, step in enumerate(steps):
        if flagged("ellipsis", index):
            axis += x.rank - axis - sum(not flagged("new_axis", i) for i in range(index + 1, len(steps)))
        elif flagged("new_axis", index):
            added.append(axis + len(added))
        elif flagged("shrink_axis", index):
            x = x.gather(_from_the_front(x, axis, starts[index]), axis)
        else:
            start = (0 if step > 0 else -1) if flagged("begin", index) else starts[index]
            stop = (END if step > 0 else -END) if flagged("end", index) else stops[index]
            x, axis = _sliced(x, axis, start, stop, step), axis + 1
    return x.unsqueeze(*added)


@lowers("TensorStridedSliceUpdate StridedSliceGrad", "The strides must be constant.")
def assign_slice(op: Op, x: Value, begin: Value, end: Value, strides: Value, values: Value) -> Value:
    x = op.b.full(x.items(), 0, values.dtype) if op.type == "StridedSliceGrad" else x
    places = strided_slice(op, op.b.arange(count(x.sizes)).reshape(x.sizes), begin, end, strides)
    if 0 in places.shape:
        return x
    flat = [places.reshape([count(places.sizes), 1]), values.expand(places.sizes).reshape([count(places.sizes)])]
    return x.reshape([-1]).apply("ScatterND", *flat).reshape(x.sizes)


@lowers("UnravelIndex")
def unravel(op: Op, indices: Value, shape: Value) -> Value:
    sizes, flat = shape.items(), indices.cast(np.int64)
    return op.b.stack([flat / count(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]).cast(indices.dtype)


def _from_the_front(x: Value, axis: int, index: Size) -> Size:
    """Make an index non-negative, as the Gather of older TensorRT needs."""
    if isinstance(index, int):
        return index if index >= 0 else x.size(axis) + index
    return index if index.never_negative else (index < 0).where(index + x.size(axis), index)


def _sliced(x: Value, axis: int, start: Size, stop: Size, step: int) -> Value:
    size = x.shape[axis]
    if isinstance(size, int) and isinstance(start, int) and isinstance(stop, int):
        picked = range(size)[start:stop:step]
        if not picked:
            return x.slice(axis, 0, 0)
        return x.slice(axis, picked.start, picked.stop if picked.stop >= 0 else -END, step)
    return x.slice(axis, start, stop, step)


@lowers("Slice", cheap=True)
def slice_(op: Op, x: Value, begin: Value, size: Value) -> Value:
    for axis, (start, length) in enumerate(zip(begin.items(), size.items(), strict=True)):
        if isinstance(length, Value):
            length = length if length.never_negative else (length < 0).where(x.size(axis) - start, length)
        elif length < 0:
            x = x.slice(axis, start)
            continue
        whole = x.shape[axis]
        if isinstance(start, Value) and isinstance(length, int):  # A gather keeps the size fixed.
            x = x.gather(start + np.arange(length), axis)
        elif isinstance(whole, int) and isinstance(stop := start + length, int) and stop > whole:
            raise ShapeError(f"a slice ends at {stop} on an axis of size {whole}")
        else:
            x = x.slice(axis, start, start + length)
    return x


@lowers("SplitV", cheap=True)
def split_sizes(op: Op, x: Value, sizes: Value, axis: Value) -> list[Value]:
    along, lengths = axis.ints("the axis")[0], sizes.items()
    rest = x.size(along) - sum(n for n in lengths if not (isinstance(n, int) and n < 0))
    return x.split([rest if isinstance(n, int) and n < 0 else n for n in lengths], along)


@lowers(
    "Gather GatherV2", "An index out of range is an error in TensorFlow, and is not detected by the engine.", cheap=True
)
def gather(op: Op, x: Value, indices: Value, axis: Value | None = None) -> Value:
    along = 0 if axis is None else axis.ints("the axis")[0] % x.rank
    batch = op.get("batch_dims", 0)
    batch += indices.rank if batch < 0 else 0
    indices = indices if indices.dtype in (np.int32, np.int64) else indices.cast(np.int32)
    if not batch:
        return x.gather(indices, along)
    moved = x.move_axis(along, batch)
    items = op.b.arange(count(x.sizes[:batch])).reshape([*x.sizes[:batch], *[1] * (indices.rank - batch)])
    offsets = items * x.size(along)
    picked = moved.reshape([-1, *moved.sizes[batch + 1 :]]).gather(indices.cast(np.int64) + offsets)
    between = range(indices.rank, indices.rank + along - batch)
    return picked.transpose([*range(batch), *between, *range(batch, indices.rank), *range(between.stop, picked.rank)])


def pairs(table: Value) -> list[tuple[Size, Size]]:
    items = table.items()
    return list(zip(items[::2], items[1::2], strict=True))


@lowers("Pad PadV2", cheap=True)
def pad(op: Op, x: Value, amounts: Value, value: Value | int = 0) -> Value:
    if amounts.shape != (x.rank, 2):
        raise ShapeError(f"the paddings do not fit a tensor of rank {x.rank}")
    if x.known is not None and amounts.const is not None and x.like(value).const is not None:
        # A table of sizes. Its elements stay known through a Concat, and not through a Pad.
        for axis, ends in enumerate(amounts.const):
            shapes = ([*x.shape[:axis], int(end), *x.shape[axis + 1 :]] for end in ends)
            before, after = (x.like(np.full(shape, x.like(value).const)) for shape in shapes)
            x = op.b.concat([before, x, after], axis)
        return x
    return x.pad(pairs(amounts), value)


@lowers("MirrorPad")
def mirror_pad(op: Op, x: Value, amounts: Value) -> Value:
    return mirrored(x, pairs(amounts), op["mode"])


def mirrored(x: Value, amounts: Sequence[tuple[Size, Size]], mode: str) -> Value:
    if mode == "REFLECT" and x.is_float:
        pads = x.builder.vector([pair[side] for side in (0, 1) for pair in amounts])
        return x.apply("Pad", pads, mode="reflect")
    edge = int(mode == "SYMMETRIC")
    for axis, (before, after) in enumerate(amounts):
        if (before, after) != (0, 0):
            size = x.size(axis)
            index = x.builder.arange(size + before + after) - before
            x = x.gather(
                (index < 0).where(-edge - index, (index < size).where(index, 2 * size - 2 + edge - index)), axis
            )
    return x


@lowers("ReverseV2 Reverse", "The axes must be constant.", cheap=True)
def reverse(op: Op, x: Value, axes: Value) -> Value:
    listed = axes.ints("the axes")
    for axis in listed if op.type == "ReverseV2" else np.flatnonzero(listed).tolist():
        x = _sliced(x, axis, -1, -END, -1)
    return x


@lowers("ReverseSequence")
def reverse_sequence(op: Op, x: Value, lengths: Value) -> Value:
    time, batch = op["seq_dim"] % x.rank, op["batch_dim"] % x.rank
    if lengths.const is not None and all(length == x.shape[time] for length in lengths.ints()):
        return _sliced(x, time, -1, -END, -1)
    step, length = op.b.arange(x.size(time)).along(time, x.rank), lengths.cast(np.int64).along(batch, x.rank)
    return x.apply("GatherElements", (step < length).where(length - 1 - step, step).expand(x.sizes), axis=time)


@lowers("Roll", "The axes must be constant.")
def roll(op: Op, x: Value, shifts: Value, axes: Value) -> Value:
    for shift, axis in zip(shifts.items(), axes.ints("the axes"), strict=True):
        x = x.gather((op.b.arange(x.size(axis)) - shift) % x.size(axis), axis)
    return x


@lowers("SpaceToDepth DepthToSpace", "NHWC and NCHW.")
def move_blocks(op: Op, x: Value) -> Value:
    if op["data_format"] not in ("NHWC", "NCHW"):
        raise UnsupportedError(f"the layout {op['data_format']} is not converted")
    x, k = x.transpose([0, 3, 1, 2]) if op["data_format"] == "NHWC" else x, op["block_size"]
    n, c, h, w = x.sizes
    if x.is_float:
        y = x.apply(op.type, blocksize=k)
    elif op.type == "SpaceToDepth":
        blocks = x.reshape([n, c, h // k, k, w // k, k]).transpose([0, 3, 5, 1, 2, 4])
        y = blocks.reshape([n, c * k * k, h // k, w // k])
    else:
        y = x.reshape([n, k, k, c // k**2, h, w]).transpose([0, 3, 4, 1, 5, 2]).reshape([n, c // k**2, h * k, w * k])
    return y.transpose([0, 2, 3, 1]) if op["data_format"] == "NHWC" else y


def _blocks(op: Op, operands: Sequence[Value]) -> tuple[list[int], list[tuple[Size, Size]]]:
    return operands[0].ints("the block shape") if len(operands) == 2 else [op["block_size"]] * 2, pairs(operands[-1])


@lowers("SpaceToBatchND SpaceToBatch", "The block shape must be constant.")
def space_to_batch(op: Op, x: Value, *operands: Value) -> Value:
    blocks, amounts = _blocks(op, operands)
    n = len(blocks)
    x = x.pad([(0, 0), *amounts, *[(0, 0)] * (x.rank - 1 - n)])
    batch, *rest = x.sizes
    cells = [size // block for size, block in zip(rest, blocks, strict=False)]
    split = x.reshape([batch, *(size for pair in zip(cells, blocks, strict=True) for size in pair), *rest[n:]])
    moved = split.transpose([*range(2, 2 * n + 1, 2), 0, *range(1, 2 * n, 2), *range(2 * n + 1, split.rank)])
    return moved.reshape([batch * count(blocks), *cells, *rest[n:]])


@lowers("BatchToSpaceND BatchToSpace", "The block shape must be constant.")
def batch_to_space(op: Op, x: Value, *operands: Value) -> Value:
    blocks, crops = _blocks(op, operands)
    n, (stacked, *rest) = len(blocks), x.sizes
    batch = stacked // count(blocks)
    split = x.reshape([*blocks, batch, *rest])
    moved = split.transpose([n, *(axis for i in range(n) for axis in (n + 1 + i, i)), *range(2 * n + 1, split.rank)])
    sizes = [size * block for size, block in zip(rest, blocks, strict=False)]
    y = moved.reshape([batch, *sizes, *rest[n:]])
    for axis, (before, after) in enumerate(crops):
        y = y.slice(axis + 1, before, sizes[axis] - after)
    return y
