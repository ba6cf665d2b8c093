"""Ragged tensors: flat values, and for each ragged axis the places at which its rows start."""

from __future__ import annotations

import numpy as np

from migrate.frontends.tensorflow.export.ops.selection import LIMITS
from migrate.frontends.tensorflow.export.ops.sparse_tensors import ordered, with_empty_rows
from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.distinct import inverted
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.segments import occurrences
from rewrites.ir.values import Size, Value, count, fixed_size, larger


def _splits(lengths: Value) -> Value:
    return lengths.cast(np.int32).cumsum().pad_axis(0, 1, 0).cast(np.int64)


def _owners(splits: Value, n: Size) -> tuple[Value, Value]:
    """Return the row of each of n values, and its place in that row."""
    row = occurrences(splits.slice(0, 1), n).cumsum().cast(np.int64).minimum(splits.size(0) - 2).maximum(0)
    return row, splits.builder.arange(n) - splits.gather(row)


def _longest(splits: Value, n: Size) -> Size:
    lengths = splits.slice(0, 1) - splits.slice(0, 0, -1)
    return fixed_size(lengths.pad_axis(0, 0, 1).reduce("Max").clip(0, n))


def _counts_below(levels: list[Value], values: Value) -> list[Size]:
    """Return, for each ragged axis, how many things its rows hold."""
    return [*(splits.size(0) - 1 for splits in levels[1:]), values.size(0)]


@lowers("RaggedTensorToSparse", LIMITS)
def to_sparse(op: Op, *inputs: Value) -> list[Value]:
    b, levels, values = op.b, [x.cast(np.int64) for x in inputs[:-1]], inputs[-1]
    below, place, columns = _counts_below(levels, values), b.arange(count(values.sizes)), []
    for size in values.sizes[:0:-1]:
        columns.append(place % larger(size, 1))
        place = place / larger(size, 1)
    for splits, n in zip(levels[::-1], below[::-1], strict=True):
        place, column = (part.gather(place) for part in _owners(splits, n))
        columns.append(column)
    sizes = [levels[0].size(0) - 1, *map(_longest, levels, below), *values.sizes[1:]]
    indices = b.stack([place, *columns[::-1]], 1)
    return [ordered(indices), values.reshape([count(values.sizes)]), b.vector(sizes)]


@lowers("RaggedTensorToTensor", f"{LIMITS} Without a shape, that is as wide as all the values together.")
def to_tensor(op: Op, shape: Value, values: Value, default: Value, *partitions: Value) -> Value:
    b, levels = op.b, []
    rows: Size = 0
    for kind, partition in zip(op["row_partition_types"], partitions, strict=True):
        if kind == "FIRST_DIM_SIZE":
            rows = fixed_size(b.scalar(partition))
        elif kind == "VALUE_ROWIDS":
            levels.append(_splits(occurrences(partition, rows)))
            rows = partition.size(0)
        else:
            levels.append(partition.cast(np.int64))
    natural = [levels[0].size(0) - 1, *map(_longest, levels, _counts_below(levels, values)), *values.sizes[1:]]
    asked = shape.items() if shape.rank else natural
    sizes = [own if isinstance(size, int) and size < 0 else size for own, size in zip(natural, asked, strict=True)]
    if b.dims(b.vector(sizes[1 + len(levels) :])) != list(values.shape[1:]):
        raise UnsupportedError("only the rows and the ragged axes can be cut or padded")
    place = b.arange(sizes[0])
    is_there = place < natural[0]
    for splits, width in zip(levels, sizes[1:], strict=False):
        start, stop = (splits.gather((place + end).minimum(splits.size(0) - 1)).unsqueeze(-1) for end in (0, 1))
        place = start + b.arange(width)
        is_there = is_there.unsqueeze(-1) & (place < stop)
    picked = values.pad_axis(0, 0, 1).gather(place.minimum(values.size(0)))
    return is_there.unsqueeze(*range(is_there.rank, picked.rank)).where(picked, default)


def _ranges(starts: Value, lengths: Value, steps: Value | None = None) -> tuple[Value, Value]:
    """Return the splits and the values of ranges with these lengths."""
    splits = _splits(lengths)
    row, column = _owners(splits, fixed_size(lengths.reduce("Sum").cast(np.int64)))
    return splits, starts.gather(row) + column.cast(starts.dtype) * (1 if steps is None else steps.gather(row))


@lowers("RaggedRange", f"{LIMITS} The lengths must have a bound, as tf.minimum gives.")
def ragged_range(op: Op, starts: Value, limits: Value, steps: Value) -> list[Value]:
    if steps.is_float:
        lengths = ((limits - starts) / steps).apply("Ceil").maximum(0).cast(np.int64).expand([1])
    else:
        spans, strides = (steps < 0).where(starts - limits, limits - starts), abs(steps).maximum(1)
        lengths = ((spans.maximum(0) + (strides - 1)) / strides).expand([1])
    splits, values = _ranges(starts.expand(lengths.sizes), lengths, steps.expand(lengths.sizes))
    return [splits.cast(op.dtype()), values]


@lowers("RaggedGather", LIMITS)
def ragged_gather(op: Op, *inputs: Value) -> list[Value]:
    *levels, values, indices = inputs
    sizes, place = indices.sizes, indices.cast(np.int64).reshape([count(indices.sizes)])
    results = [op.b.arange(count(sizes[:axis]) + 1) * sizes[axis] for axis in range(1, indices.rank)]
    for splits, n in zip(levels, _counts_below(levels, values), strict=True):
        start, stop = (splits.cast(np.int64).gather(place + end) for end in (0, 1))
        result, place = _ranges(start, (stop - start).clip(0, n))
        results.append(result)
    return [*(splits.cast(op.dtype()) for splits in results[not indices.rank :]), values.gather(place)]


@lowers("RaggedFillEmptyRows", LIMITS)
def fill_ragged_rows(op: Op, rows: Value, values: Value, total: Value, default: Value) -> list[Value]:
    b, size = op.b, fixed_size(op.b.scalar(total))
    added, is_empty, moved_to = with_empty_rows(rows, size, is_ordered=False)
    order = inverted(moved_to)
    values = b.concat([values, default.expand([added.size(0)])]).gather(order)
    filled = b.concat([rows, added]).gather(order).minimum(size - 1)
    return [filled, values, is_empty, moved_to.slice(0, 0, rows.size(0))]
