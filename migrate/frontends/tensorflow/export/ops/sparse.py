"""Sparse products and embedding bags."""

from __future__ import annotations

import numpy as np

from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.segments import combine_rows
from rewrites.ir.values import Value, count, fixed_size


@lowers(
    "SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN SparseSegmentSumWithNumSegments "
    "SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments",
    "Without a number of segments, the ids must be constant or have a bound, as tf.minimum gives.",
)
def embedding_bags(op: Op, x: Value, indices: Value, ids: Value, number: Value | None = None) -> Value:
    size = fixed_size(op.b.scalar(ids.reduce("Max") + 1 if number is None else number))
    y = combine_rows(x.gather(indices).reshape([ids.size(0), count(x.sizes[1:])]), ids, size, "Add", 0)
    if "Sum" not in op.type:
        members = combine_rows(op.b.full([ids.size(0), 1], 1, x.dtype), ids, size, "Add", 0).maximum(1)
        y /= members.apply("Sqrt") if "SqrtN" in op.type else members
    return y.reshape([size, *x.sizes[1:]])


@lowers("SparseTensorDenseMatMul")
def sparse_product(op: Op, indices: Value, values: Value, shape: Value, dense: Value) -> Value:
    outer = int(op["adjoint_a"])
    dense, indices = dense.transpose([1, 0]) if op["adjoint_b"] else dense, indices.cast(np.int64)
    rows = dense.gather(indices.gather(1 - outer, 1)) * values.unsqueeze(1)
    return combine_rows(rows, indices.gather(outer, 1), shape.items()[outer], "Add", 0)
