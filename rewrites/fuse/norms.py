"""Layer, instance and group norm that are written out in arithmetic.

Models differ in where they multiply out, so the result is expanded as a polynomial in three tensors: the input x,
its mean m, and r = 1 / sqrt(variance + epsilon). A norm is whatever comes to g*x*r - g*m*r + b.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from rewrites.driver import Outcome, Skipped, rewrite
from rewrites.fuse.matching import before_reshapes, number, scalar_affine
from rewrites.ir.values import Node, Value

Polynomial: TypeAlias = dict[str, np.ndarray]
"""Coefficients by their sorted factors, as in "rx"."""
ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Reciprocal", "Sqrt")
DEEPEST = 7


@dataclass(frozen=True)
class Statistics:
    x: Value
    axes: list[int]
    epsilon: float
    padded_variance: Value


@rewrite("Add", "Sub", "Mul", "Div")
def fuse_norm(node: Node) -> Outcome:
    """Replace (x - Mean(x)) / Sqrt(Mean((x - Mean(x)) ** 2) + e) * g + b with a normalisation layer, then g and b."""
    if not node.y.is_float or node.y.rank < 2 or (found := _find_statistics(node.y, DEEPEST)) is None:
        return None
    terms = _expand(node.y, lambda value: _factor(value, found), DEEPEST)
    if terms is None or terms.keys() - {""} != {"rx", "mr"} or not np.allclose(terms["rx"], -terms["mr"], 1e-6, 0):
        return None
    if node.y.shape != found.x.shape or not all(np.isfinite(term).all() for term in terms.values()):
        return None
    y = _normalised(found)
    return y if isinstance(y, Skipped) else y * terms["rx"] + terms.get("", 0)


def _normalised(found: Statistics) -> Value | Skipped:
    x, axes = found.x, found.axes
    kept = [axis for axis in range(x.rank) if axis not in axes]
    if all(x.shape[axis] == 1 for axis in axes):
        return Skipped("it normalises single values, for which TensorRT-RTX cannot build its layer")
    if len(kept) == 2 and isinstance(x.shape[kept[1]], int) and x.rank <= 5 and len(axes) > 1:
        ones, order = np.ones(x.fixed(kept[1])), [*kept, *axes]
        y = x.transpose(order).apply("InstanceNormalization", x.like(ones), x.like(0 * ones), epsilon=found.epsilon)
        return y.transpose(np.argsort(order))
    if len(kept) == 1 and x.rank == 4 and x.static and axes[0] == 0:  # A batch norm on the batch's own statistics.
        rows, ones = x.transpose([*axes, *kept]), np.ones(x.fixed(kept[0]))
        image = rows.reshape([1, -1, *rows.sizes[2:]]).move_axis(-1, 1)
        y = image.apply("InstanceNormalization", x.like(ones), x.like(0 * ones), epsilon=found.epsilon)
        return y.move_axis(1, -1).reshape(rows.sizes).move_axis(-1, kept[0])
    if all(isinstance(x.shape[axis], int) for axis in axes) and (len(axes) == 1 or axes[0] == len(kept)):
        ones, order = np.ones([x.fixed(axis) for axis in axes]), [*kept, *axes]
        arguments, first = (x.like(ones), x.like(0 * ones)), -1 if axes == [x.rank - 1] else len(kept)
        y = x.transpose(order).apply("LayerNormalization", *arguments, axis=first, epsilon=found.epsilon)
        return y.transpose(np.argsort(order))
    return Skipped("no normalisation layer reduces over these axes")


def _mean(value: Value) -> tuple[Value, list[int]] | None:
    """Return what the tensor is a mean of, and over which axes, if it is shaped to broadcast against that."""
    inner = before_reshapes(value)
    if (node := inner.made_by("ReduceMean")) is None or not (axes := node.axes):
        return None
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(node.x.shape))
    return (node.x, axes) if (1,) * (len(kept) - value.rank) + value.shape == kept else None


def _root_of(value: Value) -> tuple[Value, float] | None:
    """Return the tensor as base ** 0.5 or base ** -0.5."""
    if (node := value.made_by("Sqrt", "Pow")) is None:
        return None
    power = 0.5 if node.op == "Sqrt" else number(node.inputs[1])
    return (node.x, power) if power in (0.5, -0.5) and power is not None else None


def _find_statistics(value: Value, depth: int) -> Statistics | None:
    if (root := _root_of(value)) is not None:
        variance, scale, epsilon = scalar_affine(root[0])
        found = _variance_of(variance) if scale == 1 and epsilon >= 0 else None
        return None if found is None else Statistics(*found, epsilon, root[0])
    node = value.made_by(*ARITHMETIC) if depth else None
    for operand in () if node is None else node.inputs[::-1]:
        if (statistics := _find_statistics(operand, depth - 1)) is not None:
            return statistics
    return None


def _variance_of(value: Value) -> tuple[Value, list[int]] | None:
    """Match Mean((x - m) ** 2) or Mean(x ** 2) - m ** 2, perhaps clipped at 0. Return x and the axes."""
    if (floor := value.made_by("Relu", "Max")) is not None and all(number(y) == 0 for y in floor.inputs[1:]):
        value = floor.x
    difference = value.made_by("Sub")
    if (squares := _mean(value if difference is None else difference.x)) is None:
        return None
    base, axes = _base_of_square(squares[0]), squares[1]
    if difference is not None:
        centre = _base_of_square(difference.inputs[1])
        return (base, axes) if base is not None and centre is not None and _mean(centre) == (base, axes) else None
    centring = None if base is None else base.made_by("Sub")
    for x, centre in () if centring is None else (centring.inputs, centring.inputs[::-1]):
        if _mean(centre) == (x, axes):
            return x, axes
    return None


def _base_of_square(value: Value) -> Value | None:
    if (node := value.made_by("Mul", "Pow")) is None:
        return None
    return node.x if (node.inputs[1] is node.x if node.op == "Mul" else number(node.inputs[1]) == 2) else None


def _factor(value: Value, found: Statistics) -> str | None:
    """Return the letter that stands for a tensor in the polynomial; "s" is 1 / r."""
    if value is found.x:
        return "x"
    if (root := _root_of(value)) is not None and root[0] is found.padded_variance:
        return "s" if root[1] > 0 else "r"
    return "m" if _mean(value) == (found.x, found.axes) else None


def _expand(value: Value, factor: Callable[[Value], str | None], depth: int) -> Polynomial | None:
    if value.const is not None:
        return {"": value.const.astype(np.float64)}
    if (letter := factor(value)) is not None:
        return {letter: np.ones(())}
    node = value.made_by("Add", "Sub", "Mul", "Div", "Neg", "Reciprocal") if depth else None
    parts = [] if node is None else [_expand(operand, factor, depth - 1) for operand in node.inputs]
    if node is None or parts[0] is None or parts[-1] is None:
        return None
    left, right = parts[0] if len(parts) == 2 else {"": np.array(float(node.op != "Neg"))}, parts[-1]
    if node.op in ("Div", "Reciprocal"):
        (letters, coefficient), *others = right.items()
        if others or letters not in ("", "s") or not coefficient.all():
            return None
        right = {letters.replace("s", "r"): 1 / coefficient}
    if node.op in ("Add", "Sub", "Neg"):
        terms = [*left.items(), *((key, c if node.op == "Add" else -c) for key, c in right.items())]
    else:
        terms = [("".join(sorted(a + b)), c * d) for a, c in left.items() for b, d in right.items()]
    result: Polynomial = {}
    for key, coefficient in terms:
        result[key] = result.get(key, 0) + coefficient
    return result
