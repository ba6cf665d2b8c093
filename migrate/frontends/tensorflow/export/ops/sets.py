"""Operations on sets, as Mask R-CNN joins the indices that it keeps."""

from __future__ import annotations

import numpy as np

from migrate.frontends.tensorflow.export.ops.selection import LIMITS as PADDED
from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.distinct import ascending, where_true
from rewrites.ir.values import Value

LIMITS = f"{PADDED} Memory grows with the product of the two sets' sizes."


def _members(op: Op, indices: Value, values: Value, shape: Value) -> tuple[Value, Value]:
    """Return a sparse tensor as a dense one, and which of its elements are there."""
    there = op.b.full(shape.items(), 0, np.int32).apply("ScatterND", indices, op.b.full(values.sizes, 1, np.int32))
    return op.b.full(shape.items(), 0, values.dtype).apply("ScatterND", indices, values), there > 0


def _distinct(x: Value, there: Value | None) -> tuple[Value, Value]:
    """Sort each set, and mark the first of each of its values."""
    place = x.builder.arange(x.size(-1))
    x = ascending(x if there is None else there.where(x, np.iinfo(x.dtype).max))[0]
    first = place.eq(0) | ~x.eq(x.gather((place - 1).maximum(0), -1))
    return x, first if there is None else first & (place < _number(there).unsqueeze(-1).cast(np.int64))


def _number(mask: Value) -> Value:
    return mask.cast(np.int32).reduce("Sum", -1)


@lowers("DenseToDenseSetOperation DenseToSparseSetOperation SparseToSparseSetOperation", LIMITS)
def set_operation(op: Op, *inputs: Value) -> list[Value]:
    split, b = 3 if op.type.startswith("Sparse") else 1, op.b
    sets = [_members(op, *part) if part[1:] else (part[0], None) for part in (inputs[:split], inputs[split:])]
    kind = op["set_operation"].lower()
    (x, there), (other, other_there) = sets[::-1] if kind == "b-a" else sets
    if kind == "union":
        masks = [b.full(values.sizes, True, bool) if mask is None else mask for values, mask in sets]
        x, there = b.concat([x, other], -1), None if other_there is None else b.concat(masks, -1)
    x, kept = _distinct(x, there)
    if kind != "union":
        same = x.unsqueeze(-1).eq(other.unsqueeze(-2))
        is_shared = _number(same if other_there is None else same & other_there.unsqueeze(-2)) > 0
        kept &= is_shared if kind == "intersection" else ~is_shared
    found = kept.apply("NonZero").transpose([1, 0])
    column = (kept.cast(np.int32).cumsum(-1) - 1).apply("GatherND", found).cast(np.int64)
    indices = b.concat([found.slice(1, 0, x.rank - 1), column.unsqueeze(1)], 1)
    longest = b.scalar(_number(kept).reduce("Max")).maximum(0).minimum(x.size(-1))
    return [indices, x.apply("GatherND", found), b.vector([*x.sizes[:-1], longest])]


@lowers("SetSize")
def set_size(op: Op, indices: Value, values: Value, shape: Value) -> Value:
    return _number(_distinct(*_members(op, indices, values, shape))[1])


@lowers("ListDiff", LIMITS)
def list_difference(op: Op, x: Value, other: Value) -> list[Value]:
    places = where_true(_number(x.unsqueeze(1).eq(other)).eq(0))
    return [x.gather(places), places.cast(op.dtype(1))]
