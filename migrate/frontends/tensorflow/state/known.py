"""Follow single values through a graph, to learn which branches are never taken once its switches are pinned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.analysis.scalars import ARITHMETIC, PASSING, single_value
from migrate.frontends.tensorflow.graph import SELECTS, SWITCHES, Ref, TfNode


class Known:
    def __init__(self, given: Mapping[Ref, np.ndarray | None], copies: Mapping[Ref, str]) -> None:
        """Start from the given values, which are None for a tensor that is fed."""
        self.given = given
        self.values = {ref: value for ref, value in given.items() if value is not None and value.size == 1}
        self.copies = dict(copies)
        """Tensors that hold a variable's value, each with the variable."""
        self.dead: set[Ref] = set()
        self.dead_nodes: set[str] = set()
        self.zeros: set[Ref] = set()
        """Products with a factor of 0, as a moving average's step is outside training."""

    def visit(self, node: TfNode) -> None:
        """Take in a node whose inputs have been visited."""
        live = [ref for ref in node.inputs if ref not in self.dead]
        if node.op.endswith("Merge"):
            is_dead = not live
        else:
            is_dead = len(live) < len(node.inputs) or not self.dead_nodes.isdisjoint(node.controls)
        if is_dead:
            self.dead_nodes.add(node.name)
            self.dead.update(node.outputs)
            return
        for port, ref in _copied(node, live).items():
            if ref in self.copies and Ref(node.name, port) not in self.given:
                self.copies[Ref(node.name, port)] = self.copies[ref]
        values, port = [self.values.get(ref) for ref in live], 0
        if node.op in SWITCHES:
            if values[1] is not None:
                self.dead.add(Ref(node.name, int(not values[1].item())))
            elif values[0] is not None and Ref(node.name) not in self.given:
                self.values[Ref(node.name)] = values[0]
            port = 1 if values[1] is None else int(values[1].item())
        if node.op == "Mul" and any(value is not None and not value.any() for value in values):
            self.zeros.add(Ref(node.name))
        if Ref(node.name, port) not in self.given and (value := _value(node, values)) is not None:
            self.values[Ref(node.name, port)] = np.asarray(value)

    def take_results(self, call: TfNode, inner: Known, results: Sequence[Ref]) -> None:
        """Take in what is known of the results of the one function that a node runs."""
        for port, result in enumerate(results):
            if (ref := Ref(call.name, port)) not in self.given:
                self.values.update({ref: inner.values[result]} if result in inner.values else {})
                self.copies.update({ref: inner.copies[result]} if result in inner.copies else {})


def _copied(node: TfNode, inputs: list[Ref]) -> dict[int, Ref]:
    """Find the outputs that repeat an input. At inference, a batch norm hands its stored statistics on."""
    if node.op.startswith("FusedBatchNorm") and node.attrs.get("is_training") is False and "Grad" not in node.op:
        return {1: inputs[3], 2: inputs[4]}
    if node.op in SWITCHES:
        return {0: inputs[0], 1: inputs[0]}
    return {0: inputs[0]} if node.op in ("Identity", "ReadVariableOp", "Merge") and len(inputs) == 1 else {}


def _value(node: TfNode, inputs: list[Any]) -> Any:
    if node.op == "Const":
        return single_value(node)
    if node.op in (*PASSING, "ReadVariableOp") or (node.op == "Merge" and len(inputs) == 1):
        return inputs[0]
    if any(value is None for value in inputs):
        return None
    if node.op == "Cast":
        return inputs[0].astype(node.attrs["DstT"].as_numpy_dtype)
    if node.op in SELECTS:
        return np.where(*inputs)
    with np.errstate(all="ignore"):
        return ARITHMETIC[node.op](*inputs) if node.op in ARITHMETIC and node.op != "Div" else None
