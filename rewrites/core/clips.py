"""A spelling of Relu6 that TensorRT-RTX 1.6 computes rightly.

It takes a Clip from 0 into the kernel of the convolution before it. If it takes the next op in too, the upper bound
is often lost. Samples that stay below the bound would not show that, so no written model may hold the pattern.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from rewrites.core import kinds
from rewrites.core.infer import make_node
from rewrites.core.values import Node, Value

FUSIBLE = kinds.ELEMENTWISE | kinds.MOVES | {"BatchNormalization"}


def endangered(nodes: Iterable[Node]) -> set[Node]:
    """Of nodes in their order: the Clips from 0 that follow a convolution, unless only convolutions read them."""
    convolved: set[Value] = set()
    found: set[Node] = set()
    for node in nodes:
        if node.op in ("Conv", "ConvTranspose") or (node.op in FUSIBLE and not convolved.isdisjoint(node.inputs)):
            convolved.update(node.outputs)
            if _is_clipped_relu(node) and any(reader.op != "Conv" for reader in node.y.outputs):
                found.add(node)
    return found


def _is_clipped_relu(node: Node) -> bool:
    if node.op != "Clip" or not node.y.is_float or node.arg(2) is None or (low := node.arg(1)) is None:
        return False
    return low.const is not None and not low.const.any()


def as_relu_and_min(clip: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Max and Min would not do: TensorRT makes a Clip of them again."""
    (x, _, high), (y,) = clip.input, clip.output
    relu, bound = make_node("Relu", [x], [f"{y}#relu"], {}), make_node("Min", [f"{y}#relu", high], [y], {})
    relu.name, bound.name = relu.output[0], clip.name
    return [relu, bound]
