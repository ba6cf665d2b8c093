import numpy as np

from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import NUMBERS, draws


@draws("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 SparseMatMul")
def product(c, op):
    batched, dtype = op.startswith("Batch"), "float32" if "Sparse" in op else c.pick("float32", *NUMBERS)
    batch, (rows, inner, columns), flips = c.shape(0, 2) if batched else [], c.shape(3, 3), (c.flag(), c.flag())
    a = c.tensor([*batch, *[rows, inner][:: 1 - 2 * flips[0]]], dtype)
    b = c.operand([*(c.broadcastable(batch) if "V" in op else batch), *[inner, columns][:: 1 - 2 * flips[1]]], dtype)
    attrs = dict(zip(("adj_x", "adj_y") if batched else ("transpose_a", "transpose_b"), flips, strict=True))
    return raw(op, a, b, **attrs, **({"Tout": dtype} if op.endswith("3") else {}))


@draws("Einsum")
def einsum(c, op):
    sizes, batch = {letter: c.size(1, 4) for letter in "abcd"}, c.shape(0, 2) if c.flag() else None
    terms = ["".join(c.pick(*sizes) for _ in range(c.integer(0, 3))) for _ in range(c.pick(2, 2, 1))]
    letters = sorted(set("".join(terms)))
    result = "".join(letters[i] for i in c.order(len(letters))[: c.integer(0, len(letters))])
    dots = "" if batch is None else "..."
    shapes = [
        [*(c.broadcastable(batch) if i and batch else batch or []), *map(sizes.get, t)] for i, t in enumerate(terms)
    ]
    operands = [c.tensor(shapes[0]), *map(c.operand, shapes[1:])]
    return raw(op, operands, f"{','.join(dots + term for term in terms)}->{c.pick(dots + result, result + dots)}")


@draws("MatrixInverse MatrixSolve MatrixDeterminant LogMatrixDeterminant MatrixTriangularSolve Cholesky")
def solve(c, op):
    batch, n = c.shape(0, 2), c.integer(1, 5)
    rows = list(range(n)) if op in ("MatrixTriangularSolve", "Cholesky") else c.order(n)

    def well_conditioned(x):
        return ((x + np.swapaxes(x, -1, -2)) / 2 if op == "Cholesky" else x) + (n + 1) * np.eye(n)[rows]

    matrix = c.tensor([*batch, n, n], low=-1, high=1, then=well_conditioned)
    attrs = {"adjoint": c.flag()} if op.endswith(("Inverse", "Solve")) else {}
    attrs.update({"lower": c.flag()} if "Triangular" in op else {})
    result = raw(op, matrix, *([c.operand([*batch, n, c.size()])] if "Solve" in op else []), **attrs)
    return list(result) if op.startswith("Log") else result


@draws("MatrixDiag MatrixDiagV2 MatrixDiagV3")
def from_diagonal(c, op):
    dtype = c.pick(*NUMBERS, "bool")
    if op == "MatrixDiag":
        return raw(op, c.tensor(c.shape(1, 3), dtype))
    k, n = c.integer(-2, 2), c.integer(1, 4)
    sizes = c.pick([-1, -1], [n + max(-k, 0), n + max(k, 0) + 2], [n + max(-k, 0) + 1, -1])
    return raw(op, c.tensor([*c.shape(0, 2), n], dtype), k, *sizes, c.operand([], dtype))


@draws("MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3 MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3")
def diagonal(c, op):
    x, k = c.tensor([*c.shape(0, 2), c.size(3), c.size(3)]), [c.integer(-2, 2)] * ("V" in op)
    part = raw(op.replace("SetDiag", "DiagPart"), x, *k, *[0.0] * len(k))
    return raw(op, x, part + 9, *k) if "Set" in op else part


@draws("Diag DiagPart")
def tensor_diagonal(c, op):
    shape = c.shape(1, 2)
    return raw(op, c.tensor(shape if op == "Diag" else shape * 2, c.pick(*NUMBERS)))


@draws("MatrixBandPart")
def band(c, op):
    x = c.tensor([*c.shape(0, 2), c.size(2), c.size(2)], c.pick(*NUMBERS, "bool"))
    return raw(op, x, *(c.operand([], "int64", -1, 2) for _ in range(2)))


@draws("Cross")
def cross(c, op):
    shape = [*c.shape(0, 2), 3]
    return raw(op, c.tensor(shape), c.operand(shape))
