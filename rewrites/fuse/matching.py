"""Small questions that several fusions ask of a graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.graph import reachable
from rewrites.ir.values import Node, Value

AFFINE = ("Add", "Sub", "Mul", "Div", "Neg")


@dataclass(frozen=True)
class Affine:
    """`x * scale + shift`, with constants in float64."""

    x: Value
    scale: np.ndarray
    shift: np.ndarray


def affine_step(node: Node | None) -> Affine | None:
    """Return the node as an affine map of its one operand that is not constant, if it keeps that operand's shape."""
    if node is None or node.op not in AFFINE or not node.y.is_float:
        return None
    one, zero = np.ones(()), np.zeros(())
    if node.op == "Neg":
        return Affine(node.x, -one, zero)
    left, right = node.inputs
    x, given = (right, left.const) if left.const is not None else (left, right.const)
    if given is None or x.shape != node.y.shape or not np.isfinite(given).all():
        return None
    c = given.astype(np.float64)
    if node.op == "Div":
        return Affine(x, 1 / c, zero) if x is left and c.all() else None
    if node.op == "Sub":
        return Affine(x, one, -c) if x is left else Affine(x, -one, c)
    return Affine(x, c, zero) if node.op == "Mul" else Affine(x, one, c)


def scalar_affine(value: Value, base: Value | None = None) -> tuple[Value, float, float]:
    """Return (x, a, b) such that the tensor is `a * x + b`, followed back to `base` or as far as it goes."""
    a, b = 1.0, 0.0
    while value is not base and (step := affine_step(value.node)) and step.scale.size == step.shift.size == 1:
        value, a, b = step.x, a * step.scale.item(), b + a * step.shift.item()
    return value, a, b


def number(value: Value | None) -> float | None:
    return None if value is None or value.const is None or value.const.size != 1 else float(value.const.item())


def per_axis(array: np.ndarray, axis: int, rank: int, size: int) -> np.ndarray | None:
    """Return a broadcast constant as a vector along one axis, if it varies along no other."""
    shape = (1,) * (rank - array.ndim) + array.shape
    return np.broadcast_to(array.reshape(-1), size) if shape[axis] == array.size else None


def is_pointwise(node: Node, x: Value) -> bool:
    """Return whether the node treats every pixel of the channels-first x alike, with constant other operands."""
    others = [other for other in node.args if other is not None and other is not x]
    return node.op in kinds.ELEMENTWISE and all(
        other.const is not None and other.rank <= x.rank and other.const.size in (1, other.with_rank(x.rank).shape[1])
        for other in others
    )


def before_reshapes(value: Value) -> Value:
    while (move := value.made_by(*kinds.RESHAPES)) is not None:
        value = move.x
    return value


def readers(value: Value) -> list[Node]:
    """Return the live nodes that read the tensor's elements."""
    return [node for node in dict.fromkeys(value.outputs) if not node.dead and node.op != "Shape"]


def is_magnified(value: Value) -> bool:
    """Return whether a logarithm, root or division reads the tensor, so that tiny values and the sign of 0 count."""

    def passed_on(x: Value) -> Iterator[Value]:
        for node in readers(x):
            is_mild = node.op in (*AFFINE, "Cast", "Clip", "Max", "Min", "Where")
            if node.op in kinds.MOVES or (is_mild and sum(other.from_data for other in node.inputs) == 1):
                yield from node.outputs

    def magnifies(node: Node, x: Value) -> bool:
        is_root = node.op == "Pow" and node.x is x and (number(node.inputs[1]) or 0) < 1
        return is_root or node.op in ("Log", "Reciprocal", "Sqrt") or (node.op == "Div" and node.inputs[1] is x)

    return any(magnifies(node, x) for x in reachable([value], passed_on) for node in readers(x))


def has_own_weights(node: Node) -> bool:
    """Return whether the node's weights are constant, and a changed copy would not be stored beside the original."""
    w = node.inputs[1]
    return w.const is not None and (w.const.size <= 4096 or len(readers(w)) == 1)


@dataclass(frozen=True)
class Window:
    """A convolution or transposed convolution with constant weights and explicit padding, taken apart."""

    x: Value
    w: np.ndarray
    bias: np.ndarray
    strides: list[int]
    rates: list[int]
    pads: list[int]
    groups: int

    @classmethod
    def of(cls, node: Node | None, op: str = "Conv") -> Window | None:
        if node is None or node.op != op or any(value.const is None for value in node.inputs[1:] if value.name):
            return None
        if node.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID") or "output_shape" in node.attrs:
            return None
        w, bias, n, get = node.inputs[1].array(), node.arg(2), node.x.rank - 2, node.attrs.get
        return cls(
            node.x,
            w,
            np.zeros(node.y.fixed(1), w.dtype) if bias is None else bias.array(),
            list(get("strides", [1] * n)),
            list(get("dilations", [1] * n)),
            list(get("pads", [0] * 2 * n)),
            get("group", 1),
        )

    @property
    def kernel(self) -> list[int]:
        return list(self.w.shape[2:])

    @property
    def is_pixelwise(self) -> bool:
        return max(self.kernel + self.strides) == 1 and not any(self.pads)

    def convolve(self) -> Value:
        bias = self.x.like(self.bias) if self.bias.any() else None
        attrs = {"strides": self.strides, "dilations": self.rates, "pads": self.pads, "group": self.groups}
        return self.x.apply("Conv", self.x.like(self.w), bias, kernel_shape=self.kernel, **attrs)
