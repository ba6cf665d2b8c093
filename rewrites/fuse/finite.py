"""Which tensors can hold NaN or infinity. Some rewrites are exact only for those that cannot.

Every float input can, but within `finite_inputs`.
Sums and products of finite numbers count as finite: overflow is the concern of `precision`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.graph import sorted_nodes
from rewrites.ir.values import Node, Value

SQUASHING = frozenset(
    "Cos Erf HardSigmoid InstanceNormalization LayerNormalization Sigmoid Sin Softmax Softsign Tanh".split()
)
KEEPING = kinds.MOVES | frozenset(
    "Abs Add AveragePool Cast Ceil Clip Conv ConvTranspose DepthToSpace DequantizeLinear Elu Floor GatherElements "
    "GatherND Gemm HardSwish LeakyRelu LSTM MatMul Max MaxPool Min Mul Neg Pad PRelu ReduceSum Relu Resize Round Selu "
    "Softplus SpaceToDepth Sub Sum Where".split()
)
"""Ops that make finite results of finite operands."""


class Holds(IntEnum):
    """The worst that a tensor can hold. Each level includes those below it."""

    FINITE = 0
    NAN = 1
    INFINITY = 2


_inputs_hold = ContextVar("inputs_hold", default=Holds.INFINITY)


@contextmanager
def finite_inputs() -> Iterator[None]:
    """Let the rewrites that run meanwhile rest on the user's promise."""
    before = _inputs_hold.set(Holds.FINITE)
    try:
        yield
    finally:
        _inputs_hold.reset(before)


def may_hold(*values: Value) -> Holds:
    found: dict[Value, Holds] = {}

    def of(x: Value) -> Holds:
        if not x.is_float or not x.name:
            return Holds.FINITE
        if x not in found and x.const is not None and np.isfinite(x.const).all():
            found[x] = Holds.FINITE
        is_input = x.node is None and x.const is None and x.scope is x.builder.root
        return found.get(x, _inputs_hold.get() if is_input else Holds.INFINITY)

    for node in sorted_nodes(list(values)):
        found.update(dict.fromkeys(node.outputs, _after(node, max(map(of, node.inputs), default=Holds.INFINITY))))
    return max(map(of, values))


def _after(node: Node, worst: Holds) -> Holds:
    ends = [node.arg(1), node.arg(2)] if node.op == "Clip" else [None]
    if node.op in SQUASHING or all(x is not None and x.const is not None and np.isfinite(x.const).all() for x in ends):
        return Holds.NAN if worst or node.attrs.get("epsilon") == 0 else Holds.FINITE
    if node.op == "Div":
        keeps = (divisor := node.inputs[1].const) is not None and bool(divisor.all())
    else:  # These have no finite result for an empty tensor.
        keeps = node.op in KEEPING or (node.op in ("ReduceMax", "ReduceMean", "ReduceMin") and node.x.static)
    return worst if keeps else Holds.INFINITY
