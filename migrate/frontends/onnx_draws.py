"""Find the random numbers that an ONNX model's outputs depend on.

ONNX Runtime gives every new session the same numbers, so a check on them would pass, and no engine could.
"""

from __future__ import annotations

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.graph import Graph
from rewrites.ir.values import Node, Value

MONOTONIC = {
    "Add": np.add,
    "Mul": np.multiply,
    "Floor": np.floor,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}


def live_draws(graph: Graph) -> list[Node]:
    """List the random ops, but for those of a dropout that keeps everything."""

    def fades(value: Value, ends: list[np.ndarray]) -> bool:
        """Tell whether the two ends of a value's range lead to the same results."""
        if np.array_equal(ends[0], ends[1]):
            return True
        return bool(value.outputs) and all(  # An output of the graph is read by an Identity, so it does not fade.
            node.op in MONOTONIC
            and all(x is value or x.const is not None for x in node.inputs)
            and fades(
                node.y, [MONOTONIC[node.op](*(end if x is value else x.const for x in node.inputs)) for end in ends]
            )
            for node in value.outputs
        )

    def is_idle(node: Node) -> bool:
        ends = [np.array([float(node.attrs.get("low", 0))]), np.array([node.attrs.get("high", 1) - 1e-9])]
        return node.op.startswith("RandomUniform") and fades(node.y, ends)

    return [node for node in graph.walk() if node.op in kinds.RANDOM and not is_idle(node)]
