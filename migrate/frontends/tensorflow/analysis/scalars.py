"""Compute a graph's scalars, such as conditions and rates, from given values of some of its placeholders."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.graph import IFS, MERGES, SELECTS, SWITCHES, Ref, TfGraph, TfNode

PASSING = (
    *"Identity RefIdentity StopGradient Squeeze Reshape ExpandDims Enter RefEnter PlaceholderWithDefault".split(),
    *SWITCHES,
)
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Add", "AddV2"), np.add),
    **dict.fromkeys(("RealDiv", "Div"), np.divide),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "LogicalNot": np.logical_not,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
}
DEEPEST = 48


def is_scalar_input(node: TfNode) -> bool:
    """Tell whether a node is a placeholder that holds one number, or may."""
    return node.op.startswith("Placeholder") and node.attrs.get("shape") in (None, [], [1])


def single_value(constant: TfNode) -> np.ndarray | None:
    """Read a Const node if it holds one number."""
    dtype, dims = constant.attrs["dtype"], constant.attrs["value"].tensor_shape.dim
    is_number = dtype.is_floating or dtype.is_integer or dtype.is_bool
    return constant.constant() if is_number and all(dim.size == 1 for dim in dims) else None


class Scalars:
    def __init__(self, graph: TfGraph, given: Mapping[str, float], others: float | None = None) -> None:
        """Start from the given values. With `others`, all other scalar inputs have that one; no branch is untaken."""
        self.graph, self.given, self.others = graph, given, others
        self._known: dict[Ref, float | None] = {}

    @cached_property
    def reach(self) -> set[str]:
        return self.graph.downstream(self.given)

    def __call__(self, ref: Ref, depth: int = 0) -> float | None:
        """Return the tensor's value, or None if it is no scalar or depends on something else."""
        if ref.node in self.given:
            return self.given[ref.node]
        if ref not in self._known and depth < DEEPEST:
            self._known[ref] = None  # A loop leads back here.
            with np.errstate(all="ignore"):
                self._known[ref] = self._compute(self.graph.nodes[ref.node], ref.port, depth + 1)
        return self._known.get(ref)

    def _compute(self, node: TfNode, port: int, depth: int) -> float | None:
        if node.op == "Const":
            return None if (value := single_value(node)) is None else float(value.item())
        if not node.inputs:
            return self.others if is_scalar_input(node) else None
        if node.op == "PlaceholderWithDefault" and self.others is not None:
            return self.others
        if node.op in PASSING:
            return self(node.inputs[0], depth)
        if node.op in (*MERGES, *SELECTS):  # Where the choice is open, the side that the given values reach.
            sides = self.taken(node, depth)[node.op in SELECTS :]
            return self(min(sides, key=lambda ref: ref.node not in self.reach), depth) if sides else None
        if node.op in IFS and (test := self(node.inputs[0], depth)) is not None:
            name = node.attrs["then_branch" if test else "else_branch"]
            if name not in self.graph.functions:
                return None
            inner, results = self.inside(name, node.inputs[1:], depth)
            return inner(results[port], depth)
        if node.op != "Cast" and node.op not in ARITHMETIC:
            return None
        values = [self(ref, depth) for ref in node.inputs]
        known = [value for value in values if value is not None]
        if len(known) < len(values):
            return None
        if node.op == "Cast":
            dtype = node.attrs["DstT"]
            return float(bool(known[0]) if dtype.is_bool else np.trunc(known[0]) if dtype.is_integer else known[0])
        return float(ARITHMETIC[node.op](*known))

    def inside(self, function: str, inputs: list[Ref], depth: int = 0) -> tuple[Scalars, list[Ref]]:
        """Return the scalars of a function that is called with these tensors, and its results."""
        graph, arguments, results = self.graph.function(function)
        values = {name: self(ref, depth) for name, ref in zip(arguments, inputs, strict=False)}
        return Scalars(graph, {name: x for name, x in values.items() if x is not None}, self.others), results

    def taken(self, node: TfNode, depth: int = 0) -> list[Ref]:
        """Return the node's inputs, without those on the side of a condition that the given values rule out."""
        if self.others is None and node.op in SELECTS and (test := self(node.inputs[0], depth)) is not None:
            return [node.inputs[0], node.inputs[1 if test else 2]]
        if self.others is None and node.op in MERGES:
            return [ref for ref in node.inputs if not self._is_untaken(ref, depth)]
        return node.inputs

    def _is_untaken(self, ref: Ref, depth: int) -> bool:
        """Walk back to the Switch that opens the branch, stepping over the conditions and loops inside it."""
        pending, seen = [(ref, 0)], set()
        while pending:
            ref, nested = pending.pop()
            if ref in seen or (node := self.graph.nodes.get(ref.node)) is None or node.op.endswith("NextIteration"):
                continue
            seen.add(ref)
            in_loop = any(self.graph.nodes[r.node].op.endswith(("LoopCond", "NextIteration")) for r in node.inputs)
            if node.op in SWITCHES and not nested and not in_loop:
                test = self(node.inputs[1], depth)
                return test is not None and bool(test) != bool(ref.port)
            nested += 0 if in_loop else (node.op in MERGES) - (node.op in SWITCHES)
            pending += [(source, nested) for source in node.inputs or map(Ref, node.controls)]
        return False
