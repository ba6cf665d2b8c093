import numpy as np

from migrate.frontends.tensorflow.library import tf
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import INTEGERS, NUMBERS, draws


@draws("ScatterNd TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin")
def repeated(c, op):
    shape, rows, dtype = c.shape(1, 3), c.shape(1, 2), c.pick(*NUMBERS)
    depth, index_type = c.integer(1, len(shape)), c.pick(*INTEGERS)
    x, updates = c.tensor(shape, dtype), c.tensor([*rows, *shape[depth:]], dtype)
    indices = c.operand([*rows, depth], index_type, 0, 9, then=lambda i: i % shape[:depth])
    return raw(op, indices, updates, tf.shape(x, index_type)) if op == "ScatterNd" else raw(op, x, indices, updates)


@draws("TensorScatterUpdate SparseToDense")
def distinct(c, op):
    shape, dtype, index_type = c.shape(1, 3), c.pick(*NUMBERS, "bool"), c.pick(*INTEGERS)
    depth = len(shape) if op == "SparseToDense" else c.integer(1, len(shape))
    cells = int(np.prod(shape[:depth]))
    rows = c.integer(1, cells)
    places = np.stack(np.unravel_index(np.sort(c.rng.permutation(cells)[:rows]), shape[:depth]), 1)
    x, indices = c.tensor(shape, dtype), c.operand([rows, depth], index_type, then=lambda _: places)
    if op == "SparseToDense":
        return raw(op, indices, tf.shape(x, index_type), c.tensor(c.pick([rows], []), dtype), c.operand([], dtype))
    return raw(op, x, indices, c.operand([rows, *shape[depth:]], dtype))


@draws("UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd")
def segments(c, op):
    rows, number = c.shape(1, 2), c.pick(c.integer(1, 5), 300_000)  # Many segments are filled in rounds.
    x = c.tensor([*rows, *c.shape(0, 2 if number < 9 else 0)], c.pick(*NUMBERS), -2, 2)
    return raw(op, x, c.operand(rows, c.pick(*INTEGERS), -1, min(number - 1, 6)), number)


@draws("SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments")
def embedding_bags(c, op):
    rows, picks = c.size(2), c.size(1, 8)
    x, indices = c.tensor([rows, *c.shape(0, 2)]), c.operand([picks], c.pick(*INTEGERS), 0, rows - 1)
    return raw(op, x, indices, c.operand([picks], "int32", 0, 3, then=np.sort), c.integer(4, 6))


@draws("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN")
def fixed_bags(c, op):
    x, ids = c.tensor([c.size(3), c.size()]), np.sort(c.array([6], "int32", 0, 3))
    return raw(op, x, c.operand([6], "int32", 0, 2), ids)


@draws("SparseTensorDenseMatMul")
def sparse_product(c, op):
    entries, flipped = c.size(1, 9), [c.flag(), c.flag()]
    indices = c.operand([entries, 2], "int64", 0, 9, then=lambda i: i % [3, 4])
    dense = c.tensor([3 if flipped[0] else 4, c.size()][:: -1 if flipped[1] else 1])
    return raw(op, indices, c.operand([entries]), np.array([3, 4]), dense, adjoint_a=flipped[0], adjoint_b=flipped[1])


@draws("Bincount DenseBincount")
def bins(c, op):
    shape, dtype = c.shape(1, 2), c.pick(*NUMBERS)
    x, weighted = c.tensor(shape, "int32", 0, 6), c.flag()
    attrs = {"binary_output": not weighted and c.flag()} if op == "DenseBincount" else {}
    return raw(op, x, c.integer(1, 8), c.tensor(shape, dtype) if weighted else np.zeros(0, dtype), **attrs)


@draws("HistogramFixedWidth")
def histogram(c, op):
    return raw(op, c.tensor(c.shape(1)), [-2.0, c.pick(1.0, 2.5)], c.integer(1, 7), dtype=c.pick(*INTEGERS))


@draws("InvertPermutation")
def invert(c, op):
    return raw(op, c.tensor([c.size(1, 9)], c.pick(*INTEGERS), then=np.argsort))
