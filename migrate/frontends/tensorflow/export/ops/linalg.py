"""Matrix products and small linear algebra."""

from __future__ import annotations

import numpy as np

from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.errors import ShapeError, UnsupportedError
from rewrites.ir.values import Size, Value, count, smaller

LARGEST_ELIMINATED = 64
LIMITS = f"Up to {LARGEST_ELIMINATED} x {LARGEST_ELIMINATED}."


@lowers("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 SparseMatMul")
def matmul(op: Op, a: Value, b: Value) -> Value:
    if min(a.rank, b.rank) < 2 or (op.type == "MatMul" and (a.rank, b.rank) != (2, 2)):
        raise ShapeError(f"it takes matrices, and gets ranks {a.rank} and {b.rank}")
    a = a.move_axis(-1, -2) if op.get("transpose_a") or op.get("adj_x") else a
    b = b.move_axis(-1, -2) if op.get("transpose_b") or op.get("adj_y") else b
    return a @ b if op.type == "QuantizedMatMul" else a.cast(op.dtype()) @ b.cast(op.dtype())


@lowers("Einsum", "No repeated letter in the output.")
def einsum(op: Op, *operands: Value) -> Value:
    """Rewrite an Einsum as a MatMul, which every TensorRT has and which it fuses into attention."""
    sides, result = op["equation"].replace(" ", "").split("->")
    hidden = [x.rank - len(side.replace("...", "")) for x, side in zip(operands, sides.split(","), strict=True)]
    digits = "".join(map(str, range(max(hidden))))
    result = result.replace("...", digits)
    if len(set(result)) < len(result):
        raise UnsupportedError("the output repeats a letter")
    terms = [side.replace("...", digits[len(digits) - n :]) for side, n in zip(sides.split(","), hidden, strict=True)]
    reduced = [
        _simplified(x, term, result + "".join(terms[:i] + terms[i + 1 :]))
        for i, (x, term) in enumerate(zip(operands, terms, strict=True))
    ]
    y, letters = reduced[0] if len(reduced) == 1 else _contracted(*reduced[0], *reduced[1], result)
    return y.transpose(letters.index(letter) for letter in result)


def _simplified(x: Value, letters: str, needed: str) -> tuple[Value, str]:
    """Take diagonals, and sum over what nothing else needs."""
    for letter in dict.fromkeys(letters):
        while (first := letters.index(letter)) != (last := letters.rindex(letter)):
            places = x.builder.arange(x.size(first))
            x = places.along(first, x.rank).eq(places.along(last, x.rank)).where(x, 0).reduce("Sum", last)
            letters = letters[:last] + letters[last + 1 :]
    summed = [axis for axis, letter in enumerate(letters) if letter not in needed]
    return x.reduce("Sum", summed), "".join(letter for letter in letters if letter in needed)


def _contracted(a: Value, left: str, b: Value, right: str, result: str) -> tuple[Value, str]:
    shared = [letter for letter in result if letter in left and letter in right]
    summed = [letter for letter in left if letter in right and letter not in result]
    rows, columns = ([c for c in result if c in own and c not in shared] for own in (left, right))

    def as_matrices(x: Value, letters: str, first: list[str], second: list[str], merge_first: bool) -> Value:
        size = dict(zip(letters, x.sizes, strict=True))
        heads = [count(size[c] for c in first)] if merge_first or not first else [size[c] for c in first]
        moved = x.transpose(letters.index(c) for c in (*shared, *first, *second))
        return moved.reshape([*(size[c] for c in shared), *heads, count(size[c] for c in second)])

    product = as_matrices(a, left, rows, summed, bool(shared)) @ as_matrices(b, right, summed, columns, True)
    outer = [*(a.size(left.index(c)) for c in rows), *(b.size(right.index(c)) for c in columns)]
    return product.reshape([*product.sizes[: len(shared)], *outer]), "".join((*shared, *rows, *columns))


def _small_size(matrix: Value) -> int:
    n = matrix.fixed(-1, "the size of the matrices")
    if n > LARGEST_ELIMINATED:
        raise UnsupportedError(f"matrices above {LARGEST_ELIMINATED} x {LARGEST_ELIMINATED} are not converted")
    return n


def _eliminate(matrix: Value, right: Value | None) -> tuple[Value, Value]:
    """Run Gauss-Jordan elimination with pivoting. Return the solution for `right` and the determinant's factors."""
    n = _small_size(matrix)
    b, rows = matrix.builder, matrix.builder.constant(np.arange(n)[:, None])
    table = matrix if right is None else b.concat([matrix, right], -1)
    factors = []
    for k in range(n):
        sizes = abs(table.slice(-1, k, k + 1))
        chosen = (rows >= k).where((sizes < np.inf).where(sizes, np.inf), -1).apply("ArgMax", axis=-2, keepdims=1)
        pivot_row = rows.eq(chosen).where(table, 0).reduce("Sum", -2, True)
        table = rows.eq(chosen).where(table.slice(-2, k, k + 1), table)
        pivot = pivot_row.slice(-1, k, k + 1)
        factors.append(chosen.eq(k).where(pivot, -pivot))
        pivot_row = pivot_row / (pivot.eq(0).where(1, pivot) if right is None else pivot)
        table = rows.eq(k).where(pivot_row, table - table.slice(-1, k, k + 1) * pivot_row)
    return table.slice(-1, n), b.concat(factors, -1).squeeze(-2)


@lowers("MatrixInverse MatrixSolve", f"{LIMITS} TensorFlow rejects a singular matrix; the engine cannot.")
def solve(op: Op, matrix: Value, right: Value | None = None) -> Value:
    right = matrix.like(np.eye(matrix.fixed(-1))).expand(matrix.sizes) if right is None else right
    return _eliminate(matrix.move_axis(-1, -2) if op["adjoint"] else matrix, right)[0]


@lowers("MatrixDeterminant", LIMITS)
def determinant(op: Op, matrix: Value) -> Value:
    return _eliminate(matrix, None)[1].reduce("Prod", -1)


@lowers("LogMatrixDeterminant", LIMITS)
def log_determinant(op: Op, matrix: Value) -> list[Value]:
    pivots = _eliminate(matrix, None)[1]
    return [pivots.apply("Sign").reduce("Prod", -1), abs(pivots).apply("Log").reduce("Sum", -1)]


@lowers("MatrixTriangularSolve", LIMITS)
def solve_triangular(op: Op, matrix: Value, right: Value) -> Value:
    """Substitute row by row, so that a row depends on no later one."""
    n, matrix = _small_size(matrix), matrix.move_axis(-1, -2) if op["adjoint"] else matrix
    order, solved = range(n)[:: 1 if op["lower"] != op["adjoint"] else -1], {}
    for k in order:
        column = matrix.slice(-1, k, k + 1)
        solved[k] = right.slice(-2, k, k + 1) / column.slice(-2, k, k + 1)
        right = right - column * solved[k]  # The rows that are solved already are not read again.
    return op.b.concat([solved[k] for k in range(n)], -2)


@lowers("Cholesky", LIMITS)
def cholesky(op: Op, matrix: Value) -> Value:
    n, columns, fails = _small_size(matrix), [], op.b.constant(False)
    for k in range(n):
        column = op.b.constant(np.arange(n)[:, None] >= k).where(matrix.slice(-1, k, k + 1), 0)
        pivot = column.slice(-2, k, k + 1)
        fails |= pivot <= 0  # For a matrix that is not positive definite, TensorFlow gives a triangle of NaN.
        columns.append(column / pivot.apply("Sqrt"))
        matrix = matrix - columns[-1] * columns[-1].move_axis(-1, -2)
    return op.b.constant(np.tri(n, dtype=bool)).where(fails.where(np.nan, op.b.concat(columns, -1)), 0)


@lowers("Diag")
def from_tensor_diagonal(op: Op, x: Value) -> Value:
    place = op.b.arange(count(x.sizes))
    return place.unsqueeze(1).eq(place).where(x.reshape([-1]), 0).reshape(x.sizes * 2)


@lowers("DiagPart")
def take_tensor_diagonal(op: Op, x: Value) -> Value:
    half = x.sizes[: x.rank // 2]
    return x.reshape([-1]).gather(op.b.arange(count(half)) * (count(half) + 1)).reshape(half)


@lowers("MatrixBandPart")
def band(op: Op, x: Value, below: Value, above: Value) -> Value:
    """Select the band. tf2onnx multiplies by a mask, which lets NaN and infinity through."""
    offset = op.b.arange(x.size(-1)) - op.b.arange(x.size(-2)).unsqueeze(1)
    below, above = below.cast(np.int64), above.cast(np.int64)
    return (((below < 0) | (-offset <= below)) & ((above < 0) | (offset <= above))).where(x, 0)


def _one_diagonal(k: Value | None) -> int:
    offsets = [0] if k is None else k.ints("the diagonal")
    if len(set(offsets)) > 1:
        raise UnsupportedError("only a single diagonal is converted")
    return offsets[0]


def _with_diagonal(rest: Value, rows: Size, columns: Size, diagonal: Value, k: int) -> Value:
    row, column = diagonal.builder.arange(rows).unsqueeze(1), diagonal.builder.arange(columns)
    return (column - row).eq(k).where(diagonal.gather(row.minimum(column).minimum(diagonal.size(-1) - 1), -1), rest)


@lowers("MatrixDiag MatrixDiagV2 MatrixDiagV3", "One diagonal.")
def from_diagonal(op: Op, diagonal: Value, k: Value | None = None, *options: Value) -> Value:
    offset, n = _one_diagonal(k), diagonal.size(-1)
    given = [option.ints("the size")[0] for option in options[:2]] or [-1, -1]
    least = [n + max(-offset, 0), n + max(offset, 0)] if max(given) >= 0 else [n + abs(offset)] * 2
    rows, columns = (size if size >= 0 else fallback for size, fallback in zip(given, least, strict=True))
    return _with_diagonal(options[2] if options else diagonal.like(0), rows, columns, diagonal, offset)


@lowers("MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3", "One diagonal.")
def set_diagonal(op: Op, x: Value, diagonal: Value, k: Value | None = None) -> Value:
    return _with_diagonal(x, x.size(-2), x.size(-1), diagonal, _one_diagonal(k))


@lowers("MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3", "One diagonal.")
def take_diagonal(op: Op, x: Value, k: Value | None = None, _: Value | None = None) -> Value:
    offset, (*batch, rows, columns) = _one_diagonal(k), x.sizes
    steps = op.b.arange(smaller(rows + min(offset, 0), columns - max(offset, 0)))
    return x.reshape([*batch, rows * columns]).gather((steps + max(-offset, 0)) * columns + steps + max(offset, 0), -1)


@lowers("Cross")
def cross(op: Op, a: Value, b: Value) -> Value:
    return a.gather([1, 2, 0], -1) * b.gather([2, 0, 1], -1) - a.gather([2, 0, 1], -1) * b.gather([1, 2, 0], -1)
