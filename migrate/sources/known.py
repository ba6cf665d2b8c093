"""Follow single values through a graph, to learn which branches are never taken once its switches are pinned."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from migrate.sources.graph import Ref, TfNode
from migrate.sources.tensorflow import tf

SAME = "Identity Squeeze Reshape StopGradient PlaceholderWithDefault ReadVariableOp Enter RefEnter".split()
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "LogicalNot": np.logical_not,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Sub": np.subtract,
    "Select": np.where,
    "SelectV2": np.where,
}


class Known:
    def __init__(self, given: Mapping[Ref, np.ndarray | None]) -> None:
        """`given` holds None for a tensor that is fed."""
        self.given = given
        self.values = {ref: value for ref, value in given.items() if value is not None and value.size == 1}
        self.dead: set[Ref] = set()
        self.dead_nodes: set[str] = set()
        self.zeros: set[Ref] = set()
        """Products with a factor of 0, as a moving average's step is outside training."""

    def visit(self, node: TfNode) -> None:
        """Takes in a node whose inputs have been visited."""
        live = [ref for ref in node.inputs if ref not in self.dead]
        if node.op.endswith("Merge"):
            is_dead = not live
        else:
            is_dead = len(live) < len(node.inputs) or not self.dead_nodes.isdisjoint(node.controls)
        if is_dead:
            self.dead_nodes.add(node.name)
            self.dead.update(Ref(node.name, port) for port in range(len(node.output_types)))
            return
        values, port = [self.values.get(ref) for ref in live], 0
        if node.op in ("Switch", "RefSwitch"):
            if values[1] is not None:
                self.dead.add(Ref(node.name, int(not values[1].item())))
            elif values[0] is not None and Ref(node.name) not in self.given:
                self.values[Ref(node.name)] = values[0]
            port = 1 if values[1] is None else int(values[1].item())
        if node.op == "Mul" and any(value is not None and not value.any() for value in values):
            self.zeros.add(Ref(node.name))
        if Ref(node.name, port) not in self.given and (value := _value(node, values)) is not None:
            self.values[Ref(node.name, port)] = np.asarray(value)


def _value(node: TfNode, inputs: list[Any]) -> Any:
    if node.op == "Const":
        tensor = node.attrs["value"]
        return tf.make_ndarray(tensor) if all(dim.size == 1 for dim in tensor.tensor_shape.dim) else None
    if node.op in (*SAME, "Switch", "RefSwitch") or (node.op == "Merge" and len(inputs) == 1):
        return inputs[0]
    if any(value is None for value in inputs):
        return None
    if node.op == "Cast":
        return inputs[0].astype(node.attrs["DstT"].as_numpy_dtype)
    return FUNCTIONS[node.op](*inputs) if node.op in FUNCTIONS else None
