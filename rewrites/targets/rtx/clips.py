"""Keep the upper bound of a Relu6, which TensorRT-RTX 1.6 can lose.

It takes a Clip from 0, or a Max with 0 beside a Min, into the kernel of the convolution before it. If it takes the
next op in too, the upper bound is often lost. Samples that stay below the bound would not show that, so no written
model may hold the pattern. With a Relu for the lower bound, it keeps the upper one.
"""

from __future__ import annotations

from collections.abc import Iterable

from rewrites.driver import Outcome
from rewrites.ir import kinds
from rewrites.ir.values import Node, Value
from rewrites.targets.guards import guard

FUSIBLE = kinds.ELEMENTWISE | kinds.MOVES | {"BatchNormalization"}


def affected(nodes: Iterable[Node]) -> set[Node]:
    """Find the nodes that bound at 0 after a convolution, unless only convolutions read them."""
    convolved: set[Value] = set()
    found: set[Node] = set()
    for node in nodes:
        if node.op in ("Conv", "ConvTranspose") or (node.op in FUSIBLE and not convolved.isdisjoint(node.inputs)):
            convolved.update(node.outputs)
            if _rectified(node) is not None and any(reader.op != "Conv" for reader in node.y.outputs):
                found.add(node)
    return found


def _rectified(node: Node) -> int | None:
    """Say which input the node bounds at 0 from below."""
    if node.op == "Clip" and node.y.is_float:
        return 0 if _is_zero(node.arg(1)) else None
    if node.op == "Max" and node.y.is_float and len(node.inputs) == 2:
        return next((i for i in (0, 1) if _is_zero(node.inputs[1 - i]) and node.inputs[i].shape == node.y.shape), None)
    return None


def _is_zero(value: Value | None) -> bool:
    return value is not None and value.const is not None and not value.const.any()


@guard(affected)
def split_relu6(node: Node) -> Outcome:
    """Write the lower bound as a Relu.

    Before: Clip(x, 0, 6).  After: Min(Relu(x), 6).
    """
    y, high = node.inputs[_rectified(node) or 0].apply("Relu"), node.arg(2)
    return y if high is None else y.minimum(high)
