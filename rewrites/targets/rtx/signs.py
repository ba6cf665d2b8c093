"""Keep the sign of a product or a quotient, which TensorRT-RTX 1.6 can lose.

A kernel that changes a layout reads both factors through the same place in shared memory, and is then compiled as if
the product were a square. A Relu after it is dropped, and Tanh overflows. TensorRT chooses layouts itself, so this can
happen with or without a Transpose in the graph.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from rewrites.driver import Outcome
from rewrites.ir import kinds
from rewrites.ir.values import Node, Value
from rewrites.targets.guards import guard, recomputed, unfused

LINEAR = kinds.MOVES | frozenset("Add DepthToSpace Div Mean Mul Neg Pad SpaceToDepth Sub Sum".split())


def affected(nodes: Iterable[Node]) -> set[Node]:
    """Find the products and quotients of two tensors whose sign alone decides the sign of a nonlinear op's input."""
    products: dict[Value, Node] = {}
    found: set[Node] = set()
    for node in nodes:
        tensors = [x for x in node.inputs if x.name and x.is_float and _long_axes(x)]
        reached = [products[x] for x in tensors if x in products]
        if node.op in ("Mul", "Div") and len(set(tensors)) == 2 and len(_long_axes(node.y)) > 1 and node.y.from_data:
            products[node.y] = node
        elif node.op in LINEAR or (node.op == "Cast" and node.y.is_float):
            if reached and len(reached) == len(tensors):
                products.update(dict.fromkeys(node.outputs, reached[0]))
        elif node.op in kinds.ELEMENTWISE:
            found.update(reached)
    return found


def _long_axes(x: Value) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if size != 1]


@guard(affected)
def keep_product_sign(node: Node) -> Outcome:
    """Add a vector of negative zeros, which changes no value. TensorRT would drop a scalar.

    Before: Relu(x * s).  After: Relu(x * s + [-0, -0, ...]).
    """
    y = recomputed(node)
    fixed = [axis for axis in _long_axes(y) if isinstance(y.shape[axis], int)]
    if not fixed:
        return unfused(y) if y.rank < 8 else None
    shared = [
        axis for axis in fixed if all(x.rank >= y.rank - axis and x.shape[axis - y.rank] != 1 for x in node.inputs)
    ]
    axis = 1 if 1 in (shared or fixed) else (shared or fixed)[-1]  # A convolution's kernel can add one per channel.
    zeros = y.like(np.full([y.fixed(axis) if a == axis else 1 for a in range(y.rank)], -0.0))
    return y.builder.add_node("Add", [y, zeros], {}, [(y.dtype, y.shape)], y.scope).y
