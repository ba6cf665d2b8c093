"""Scatters in which indices may repeat, and segment reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.segments import combine_rows
from rewrites.ir.values import Size, Value, count

KINDS = {"Sum": "Add", "Add": "Add", "Sub": "Add", "Max": "Max", "Min": "Min", "Prod": "Mul"}


def neutral(kind: str, x: Value) -> Any:
    """Give the operand with which the op `kind` changes no element."""
    low, high = (-np.inf, np.inf) if x.is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return {"Add": 0, "Mul": 1, "Max": low, "Min": high}[kind]


def _scattered(indices: Value, updates: Value, sizes: Sequence[Size], kind: str) -> Value:
    depth = indices.fixed(-1, "the length of an index")
    index = indices.cast(np.int64).reshape([count(indices.sizes[:-1]), depth])
    row = index.gather(0, 1)
    for axis in range(1, depth):
        row = row * sizes[axis] + index.gather(axis, 1)
    rows = updates.reshape([index.size(0), count(sizes[depth:])])
    return combine_rows(rows, row, count(sizes[:depth]), kind, neutral(kind, updates)).reshape(sizes)


@lowers("ScatterNd")
def scatter(op: Op, indices: Value, updates: Value, shape: Value) -> Value:
    if updates.dtype == bool:
        return _scattered(indices, updates.cast(np.int32), shape.items(), "Add") > 0
    return _scattered(indices, updates, shape.items(), "Add")


@lowers("TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin")
def scatter_into(op: Op, x: Value, indices: Value, updates: Value) -> Value:
    name = op.type.removeprefix("TensorScatter")
    return x.apply(name, _scattered(indices, updates, x.sizes, KINDS[name]))


@lowers("UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd")
def segments(op: Op, x: Value, ids: Value, number: Value) -> Value:
    kind, rest = KINDS[op.type.partition("Segment")[2]], x.sizes[ids.rank :]
    (total,) = number.items()
    y = combine_rows(x.reshape([count(ids.sizes), count(rest)]), ids.reshape([-1]), total, kind, neutral(kind, x))
    if x.is_float and kind in ("Max", "Min"):  # TensorFlow starts each segment at the largest finite number.
        y = y.apply(kind, y.like(np.finfo(x.dtype).min if kind == "Max" else np.finfo(x.dtype).max))
    return y.reshape([total, *rest])


@lowers("Bincount DenseBincount", "The number of bins must be fixed or have a fixed limit (maxlength).")
def bincount(op: Op, x: Value, size: Value, weights: Value) -> Value:
    (bins,) = size.items()
    ids = x.cast(np.int64)
    batch = [x.size(0)] if op.type == "DenseBincount" and x.rank == 2 else []
    if batch:
        ids = (ids < bins).where(ids + op.b.arange(batch[0]).unsqueeze(1) * bins, -1)
    ones = op.b.full([count(x.sizes), 1], 1, weights.dtype) if 0 in weights.shape else weights.reshape([-1, 1])
    totals = combine_rows(ones, ids.reshape([-1]), count([*batch, bins]), "Add", 0).reshape([*batch, bins])
    return totals.minimum(1) if op.get("binary_output") else totals


@lowers("HistogramFixedWidth", "The number of bins must be constant.")
def histogram(op: Op, x: Value, ends: Value, number: Value) -> Value:
    (bins,), x, ends = number.ints("the number of bins"), x.cast(np.float32).reshape([-1]), ends.cast(np.float32)
    ids = ((x - ends.gather(0)) / ((ends.gather(1) - ends.gather(0)) / bins)).clip(0, bins - 1).cast(np.int32)
    return combine_rows(op.b.full([x.size(0), 1], 1, np.int32), ids, bins, "Add", 0).squeeze(1).cast(op.dtype())


@lowers("SparseToDense")
def sparse_to_dense(op: Op, indices: Value, shape: Value, values: Value, default: Value) -> Value:
    index = indices.cast(np.int64).reshape([-1, shape.fixed(0)]) if indices.rank < 2 else indices.cast(np.int64)
    return default.expand(shape.items()).apply("ScatterND", index, values.expand([index.size(0)]))


@lowers("InvertPermutation")
def invert_permutation(op: Op, x: Value) -> Value:
    return x.apply("ScatterElements", x, op.b.arange(x.size(0)).cast(x.dtype))
