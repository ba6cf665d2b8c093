"""Ops on a sparse tensor's indices, values and dense shape, as feature columns and embedding bags use them."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakSet

import numpy as np

from migrate.frontends.tensorflow.export.ops.scatter import neutral
from migrate.frontends.tensorflow.export.ops.selection import LIMITS
from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.distinct import ascending, inverted, where_true
from rewrites.ir.segments import combine_rows, occurrences
from rewrites.ir.values import Size, Value, count, fixed_size, larger, smaller

_ORDERED: WeakSet[Value] = WeakSet()


def ordered(indices: Value) -> Value:
    """Note that indices are in row-major order, which spares later ops a sort."""
    _ORDERED.add(indices)
    return indices


def _is_ordered(indices: Value) -> bool:
    if (picked := indices.made_by("Gather")) is not None and picked.axis == 0 and picked.inputs[1].rank == 1:
        source = picked.inputs[1]
        while (moved := source.made_by("Reshape", "Squeeze", "Transpose")) is not None:
            source = moved.x
        return source.made_by("NonZero") is not None and source.shape[0] == 1 and _is_ordered(picked.x)
    turned = indices.made_by("Transpose")
    return indices in _ORDERED or (turned is not None and turned.x.made_by("NonZero") is not None)


def _places(indices: Value, sizes: Sequence[Size], axes: Sequence[int] | None = None) -> Value:
    """Return the flat index of each entry in a tensor that has only these axes."""
    place = indices.gather(0, 1) * 0
    for axis in range(len(sizes)) if axes is None else axes:
        place = place * sizes[axis] + indices.gather(axis, 1)
    return place


def within(indices: Value, sizes: Sequence[Size]) -> Value:
    """Clip valid indices to their shape. That changes none, and gives a bound to the sizes that they decide."""
    return indices.minimum(indices.builder.vector(sizes) - 1).maximum(0)


def _sorted(indices: Value, values: Value, sizes: Sequence[Size]) -> list[Value]:
    if _is_ordered(indices):
        return [indices, values]
    order = ascending(_places(indices, sizes))[1]
    return [ordered(indices.gather(order)), values.gather(order)]


@lowers("SparseReshape", "A size of -1 must be constant.")
def sparse_reshape(op: Op, indices: Value, shape: Value, wanted: Value) -> list[Value]:
    old, new = shape.items(), wanted.items()
    if -1 in new:
        free = new.index(-1)
        new[free] = fixed_size(count(old) // larger(count(new[:free] + new[free + 1 :]), 1))
    if op.b.dims(op.b.vector(old)) == op.b.dims(op.b.vector(new)):
        return [indices, shape]
    place, columns = _places(indices, old), []
    for size in new[:0:-1]:
        columns.append(place % larger(size, 1))
        place = place / larger(size, 1)
    result = within(op.b.stack([place, *columns[::-1]], 1), new)
    return [ordered(result) if _is_ordered(indices) else result, op.b.vector(new)]


@lowers("SparseReorder")
def sparse_reorder(op: Op, indices: Value, values: Value, shape: Value) -> list[Value]:
    return _sorted(indices, values, shape.items())


def with_empty_rows(rows: Value, total: Size, is_ordered: bool) -> tuple[Value, Value, Value]:
    """Return the rows without an entry, a mask of them, and where the entries and then those rows go in the result."""
    b, members = rows.builder, occurrences(rows, total)
    is_empty = members.eq(0)
    added = where_true(is_empty)
    if not is_ordered:
        return added, is_empty, inverted(ascending(b.concat([rows, added]).cast(np.int32))[1])
    gaps = is_empty.cast(np.int32).cumsum()
    moved = [b.arange(rows.size(0)) + gaps.gather(rows).cast(np.int64), (members.cumsum() + gaps - 1).gather(added)]
    return added, is_empty, b.concat([part.cast(np.int64) for part in moved])


@lowers("SparseFillEmptyRows", f"{LIMITS} The dense shape must have a bound.")
def fill_empty_rows(op: Op, indices: Value, values: Value, shape: Value, default: Value) -> list[Value]:
    b, sizes = op.b, shape.items()
    added, is_empty, moved_to = with_empty_rows(indices.gather(0, 1), sizes[0], _is_ordered(indices))
    order = inverted(moved_to)
    filled = b.concat([indices, added.unsqueeze(1).pad_axis(1, 0, len(sizes) - 1)]).gather(order)
    values = b.concat([values, default.expand([added.size(0)])]).gather(order)
    return [within(filled, sizes), values, is_empty, moved_to.slice(0, 0, indices.size(0))]


@lowers("SparseSlice", LIMITS)
def sparse_slice(op: Op, indices: Value, values: Value, shape: Value, start: Value, size: Value) -> list[Value]:
    moved = indices - start
    kept = where_true(~((moved < 0) | (moved >= size)).any(1))
    ends = zip(shape.items(), start.items(), size.items(), strict=True)
    sizes = [smaller(larger(whole - first, 0), length) for whole, first, length in ends]
    return [within(moved.gather(kept), sizes), values.gather(kept), op.b.vector(sizes)]


@lowers("SparseConcat")
def sparse_concat(op: Op, *inputs: Value) -> list[Value]:
    indices, values, shapes = (inputs[start : start + op["N"]] for start in range(0, len(inputs), op["N"]))
    sizes = shapes[0].items()
    axis, moved = op["concat_dim"] % len(sizes), []
    sizes[axis] = 0
    for part, shape in zip(indices, shapes, strict=True):
        moved.append(part + op.b.vector(size if a == axis else 0 for a, size in enumerate(sizes)))
        sizes[axis] += shape.items()[axis]
    return [*_sorted(op.b.concat(moved), op.b.concat(values), sizes), op.b.vector(sizes)]


@lowers("SparseReduceSum SparseReduceMax", "The axes must be constant.")
def sparse_reduce(op: Op, indices: Value, values: Value, shape: Value, axes: Value) -> Value:
    sizes, kind = shape.items(), "Add" if op.type.endswith("Sum") else "Max"
    gone = {axis % len(sizes) for axis in axes.ints("the axes")}
    kept = [axis for axis in range(len(sizes)) if axis not in gone]
    place, total = _places(indices, sizes, kept), count(sizes[axis] for axis in kept)
    y = combine_rows(values.unsqueeze(1), place, total, kind, neutral(kind, values)).squeeze(1)
    y = y if kind == "Add" else (occurrences(place, total) > 0).where(y, 0)
    return y.reshape([sizes[axis] for axis in kept]).unsqueeze(*(gone if op["keep_dims"] else ()))


@lowers("SparseDenseCwiseAdd SparseDenseCwiseDiv SparseDenseCwiseMul")
def with_dense(op: Op, indices: Value, values: Value, shape: Value, dense: Value) -> Value:
    dense = dense.with_rank(shape.fixed(0))
    return values.apply(op.type[-3:], dense.apply("GatherND", within(indices, dense.sizes)))


@lowers("SparseTensorDenseAdd")
def add_to_dense(op: Op, indices: Value, values: Value, _: Value, dense: Value) -> Value:
    place = _places(indices.cast(np.int64), dense.sizes)
    return dense + combine_rows(values.unsqueeze(1), place, count(dense.sizes), "Add", 0).reshape(dense.sizes)


@lowers("SparseBincount", "The number of bins must be fixed or have a fixed limit (maxlength).")
def sparse_bincount(op: Op, indices: Value, values: Value, shape: Value, size: Value, weights: Value) -> Value:
    sizes, ids = [*shape.items()[:-1][:1], *size.items()], values.cast(np.int64)
    ids = (ids < sizes[-1]).where(ids + indices.gather(0, 1) * (sizes[-1] if sizes[1:] else 0), -1)
    ones = op.b.full(values.sizes, 1, weights.dtype) if 0 in weights.shape or op["binary_output"] else weights
    totals = combine_rows(ones.unsqueeze(1), ids, count(sizes), "Add", 0).reshape(sizes)
    return totals.minimum(1) if op["binary_output"] else totals
