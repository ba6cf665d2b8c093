"""Keep the bias of a dense layer, which TensorRT-RTX 1.6 can lose.

It takes a matrix product, its bias and a Relu or GELU into one kernel. If it takes a multiplication after them in too,
the bias is lost. A Max with -1 after the activation prevents that, and changes no value: neither goes so low.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from rewrites.driver import Outcome
from rewrites.ir import kinds
from rewrites.ir.values import Node, Value
from rewrites.targets.guards import guard, recomputed

PASSING = kinds.RESHAPES | {"Cast", "Identity", "Transpose"}
MULTIPLYING = frozenset("Div HardSigmoid HardSwish LpNormalization Mul Pow PRelu ReduceL2 ReduceSumSquare".split())
STEPS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Div": np.divide,
    "Erf": np.vectorize(math.erf),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}
"""The ops that GELU is written with."""
POINTS = np.array([-3.0, -1.0, -0.3, 0.5, 2.0])
GELU = POINTS * (1 + STEPS["Erf"](POINTS / 2**0.5)) / 2
Curve: TypeAlias = tuple[Value, np.ndarray]
"""A sum that a tensor is a function of, and that function at `POINTS`."""


def affected(nodes: Iterable[Node]) -> set[Node]:
    """Find the last node of each Relu or GELU between a matrix product and a multiplication."""
    sums: set[Value] = set()
    curves: dict[Value, Curve] = {}
    found: set[Node] = set()
    for node in nodes:
        curve, follows = _curve(node, curves), not sums.isdisjoint(node.inputs)
        if node.op in ("MatMul", "Gemm") or (follows and (node.op in ("Add", "Sub") or node.op in PASSING)):
            sums.add(node.y)
            if curve is None or any(value.const is not None for value in node.inputs):
                curve = node.y, POINTS
        if curve is not None:
            curves[node.y] = curve
        is_gelu = curve is not None and np.allclose(curve[1], GELU, rtol=0, atol=5e-3)
        if (is_gelu or (follows and node.op in ("Relu", "Gelu"))) and node.y.is_float and _is_multiplied(node.y):
            found.add(node)
    return found


def _curve(node: Node, curves: dict[Value, Curve]) -> Curve | None:
    if node.op not in STEPS or len(roots := {curves[x][0] for x in node.inputs if x in curves}) != 1:
        return None
    if any(x not in curves and (x.const is None or x.const.size != 1) for x in node.inputs):
        return None
    with np.errstate(all="ignore"):
        return roots.pop(), STEPS[node.op](*(curves[x][1] if x in curves else x.array().item() for x in node.inputs))


def _is_multiplied(value: Value) -> bool:
    readers = list(value.outputs)
    for reader in readers:
        if reader.op in PASSING:
            readers += reader.y.outputs
    return any(reader.op in MULTIPLYING for reader in readers)


@guard(affected)
def keep_dense_bias(node: Node) -> Outcome:
    """Put a floor under the activation.

    Before: Relu(x @ w + b) * s.  After: Max(Relu(x @ w + b), -1) * s.
    """
    return recomputed(node).maximum(-1)
