"""A Squeeze without axes drops an open axis wherever its size is 1, and an engine's tensors have one rank."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from migrate.errors import ConversionError
from migrate.frontends.model import Input
from migrate.frontends.tensorflow.export.registry import Lowering, Op
from migrate.options import ShapeRange
from rewrites.ir import kinds
from rewrites.ir.builder import SMALL
from rewrites.ir.errors import ShapeError
from rewrites.ir.graph import sorted_nodes
from rewrites.ir.values import Node, Value

WHY = "It also drops an open axis where that has size 1, and an engine's tensors keep one rank."
Trace: TypeAlias = Callable[[Sequence[Input], Lowering], Mapping[str, Any]]
"""Exports a model for these inputs, with this lowering of Squeeze, and gives its outputs."""


def listed_axes(op: Op) -> list[int]:
    """Read the axes under TensorFlow's name for them, or UFF's."""
    return [int(axis) for axis in np.ravel(op.get("squeeze_dims", op.get("axes", ())))]


def checked_axes(axes: Sequence[int], rank: int) -> list[int]:
    if any(not -rank <= axis < rank for axis in axes):
        raise ShapeError(f"the axes {list(axes)} do not fit a tensor of rank {rank}")
    return sorted({axis % rank for axis in axes})


def squeeze(op: Op, x: Value) -> Value:
    return x.squeeze(*checked_axes(listed_axes(op), x.rank) or [a for a, size in enumerate(x.shape) if size == 1])


class Squeezes:
    """Lowers Squeeze so that open axes stay, and then finds out whether that changes a result."""

    def __init__(self) -> None:
        self.open_axes: dict[tuple[str, int], set[int]] = {}
        """By the node's name and its input's rank."""
        self.sized_by_data: dict[str, None] = {}
        self.kept: list[str] = []
        """The nodes that kept an axis of size 1, which TensorFlow drops."""

    def lower(self, op: Op, x: Value) -> Value:
        if not listed_axes(op) and not x.static:
            axes = {axis for axis, size in enumerate(x.shape) if not isinstance(size, int)}
            self.open_axes.setdefault((op.name, x.rank), set()).update(axes)
            self.sized_by_data |= {op.name: None} if x.sized_by_data else {}
        return squeeze(op, x)

    def _lower_as_before(self, op: Op, x: Value) -> Value:
        ones = {axis for axis, size in enumerate(x.shape) if size == 1}
        if listed_axes(op) or not (kept := ones & self.open_axes.get((op.name, x.rank), set())):
            return squeeze(op, x)
        self.kept.append(op.name)
        return x.squeeze(*ones - kept)

    def check(self, inputs: Sequence[Input], trace: Trace) -> None:
        """Refuse a model that computes something else where an open axis has size 1. A Reshape often hides it."""
        for fixed in _corners(inputs) if self.open_axes else ():
            if self._differs(fixed, trace):
                flags = " ".join(f"--input {shlex.quote(f'{spec.name}={spec.range}')}" for spec in fixed)
                raise ConversionError(
                    f"node {self.kept[0]!r} is a Squeeze without axes, so its rank changes within the range.",
                    WHY,
                    f"Convert that size by itself:  {flags}",
                    "or start the range above it, or give the squeeze its axes in the model.",
                )
        largest = [replace(spec, given=ShapeRange(spec.range.max, spec.range.max, spec.range.max)) for spec in inputs]
        for name in (name for name in self.sized_by_data if self._differs(largest, trace, name)):
            raise ConversionError(
                f"node {name!r} is a Squeeze without axes, so its rank changes with the data.",
                WHY,
                "Give the squeeze its axes in the model, as in tf.squeeze(tf.where(mask), axis=1),",
                "or stop before it with --output.",
            )

    def _differs(self, inputs: Sequence[Input], trace: Trace, single: str = "") -> bool:
        """Compare our rule with TensorFlow's, supposing that the data gives the node `single` open axes of size 1."""

        def narrowed(op: Op, x: Value) -> Value:
            return x.reshape([size or 1 for size in _fixed(x)]) if op.name == single else x

        self.kept.clear()
        ours = trace(inputs, lambda op, x: self._lower_as_before(op, narrowed(op, x)))
        if not self.kept:
            return False
        theirs = trace(inputs, lambda op, x: squeeze(op, narrowed(op, x)))
        both_run = all(isinstance(x, Value) for x in (*ours.values(), *theirs.values()))
        return both_run and not _compute_alike(ours, theirs)


def _corners(inputs: Sequence[Input]) -> list[list[Input]]:
    """Fix the inputs at their smallest sizes, and then with only one axis at its smallest."""
    corners: list[list[Input]] = []
    ranges = [spec.range for spec in inputs]
    for only in (None, *sorted({axis for r in ranges for axis, size in enumerate(r.open_shape) if size < 0})):
        shapes = [tuple((r.min if only in (None, a) else r.max)[a] for a in range(len(r.min))) for r in ranges]
        fixed = [replace(spec, given=ShapeRange(s, s, s)) for spec, s in zip(inputs, shapes, strict=True)]
        corners += [] if any([spec.range.min for spec in corner] == shapes for corner in corners) else [fixed]
    return corners


def _compute_alike(first: Mapping[str, Value], second: Mapping[str, Value]) -> bool:
    """Tell whether two graphs have outputs of the same shapes, and differ inside only by axes of size 1."""
    shapes, steps = [], []
    for outputs in (first, second):
        shapes.append({name: _fixed(x) for name, x in outputs.items()})
        nodes = sorted_nodes(list(outputs.values()))
        steps.append(Counter(_step(node) for node in nodes if not _only_reshapes(node)))
    return shapes[0] == shapes[1] and steps[0] == steps[1]


def _only_reshapes(node: Node) -> bool:
    if node.op in ("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin"):
        return [size for size in node.x.shape if size != 1] == [size for size in node.y.shape if size != 1]
    return node.op in (*kinds.RESHAPES, "Identity")


def _fixed(x: Value) -> tuple[Any, ...]:
    return tuple(size if isinstance(size, int) else None for size in x.shape)


def _step(node: Node) -> Hashable:
    numbers = tuple(
        x.const.tobytes() for x in node.inputs if x.is_float and x.const is not None and x.const.size <= SMALL
    )
    operand = node.arg({"CumSum": 1, "Slice": 3}.get(node.op, len(node.inputs)))
    axes = operand.ints() if operand is not None else [node.attrs["axis"]] if "axis" in node.attrs else []
    along = tuple(_fixed(node.x)[axis] for axis in axes)
    return node.op, tuple(size for size in _fixed(node.y) if size != 1), along, numbers
