"""A spelling of Relu6 that TensorRT-RTX 1.6 computes rightly.

It takes a Clip from 0, or a Max with 0 beside a Min, into the kernel of the convolution before it. If it takes the
next op in too, the upper bound is often lost. Samples that stay below the bound would not show that, so no written
model may hold the pattern. With a Relu for the lower bound, it keeps the upper one.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from rewrites.core import kinds
from rewrites.core.infer import make_node
from rewrites.core.values import Node, Value

FUSIBLE = kinds.ELEMENTWISE | kinds.MOVES | {"BatchNormalization"}


def endangered(nodes: Iterable[Node]) -> set[Node]:
    """Of nodes in their order: those that bound at 0 after a convolution, unless only convolutions read them."""
    convolved: set[Value] = set()
    found: set[Node] = set()
    for node in nodes:
        if node.op in ("Conv", "ConvTranspose") or (node.op in FUSIBLE and not convolved.isdisjoint(node.inputs)):
            convolved.update(node.outputs)
            if _rectified(node) is not None and any(reader.op != "Conv" for reader in node.y.outputs):
                found.add(node)
    return found


def _rectified(node: Node) -> int | None:
    """Which input the node bounds at 0 from below."""
    if node.op == "Clip" and node.y.is_float:
        return 0 if _is_zero(node.arg(1)) else None
    if node.op == "Max" and node.y.is_float and len(node.inputs) == 2:
        return next((i for i in (0, 1) if _is_zero(node.inputs[1 - i]) and node.inputs[i].shape == node.y.shape), None)
    return None


def _is_zero(value: Value | None) -> bool:
    return value is not None and value.const is not None and not value.const.any()


def operands(node: Node) -> list[Value]:
    """Of an endangered node: what it bounds, and its upper bound if it has one."""
    return [value for value in (node.arg(_rectified(node) or 0), node.arg(2)) if value is not None]


def with_relu(name: str, inputs: list[str], y: str) -> list[onnx.NodeProto]:
    """What to write for an endangered node, given the names of its operands."""
    x, *high = inputs
    relu = make_node("Relu", [x], [f"{y}#relu" if high else y], {})
    nodes = [relu, make_node("Min", [*relu.output, *high], [y], {})] if high else [relu]
    relu.name, nodes[-1].name = relu.output[0], name
    return nodes
