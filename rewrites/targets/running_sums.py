"""Running sums without a loop. Before 10.8, TensorRT's parser makes of a CumSum one step for each element."""

from __future__ import annotations

import numpy as np

from rewrites.driver import Outcome, rewrite
from rewrites.ir.sizes import product
from rewrites.ir.values import Node, Value
from rewrites.legalise.suppression import at_least

WIDTH = 32
MOST_ELEMENTS = 1 << 20
"""An engine may hold WIDTH times as many."""


@rewrite("CumSum")
def count_without_loop(node: Node) -> Outcome:
    """Replace a CumSum of integers, whose order changes nothing, with sums under a triangular mask."""
    x, axis = node.x, node.inputs[1].const
    if x.dtype.kind != "i" or not x.from_data or axis is None or node.attrs.get("reverse"):
        return None
    n = x.shape[axis.item()]
    if not isinstance(n, int) or n < 2 or not 0 < at_least(product(x.shape)) <= MOST_ELEMENTS:
        return None
    moved = x.move_axis(axis.item(), -1)
    sums = _running_sums(moved.reshape([-1, n]), bool(node.attrs.get("exclusive")))
    return sums.reshape(moved.sizes).move_axis(-1, axis.item())


def _running_sums(x: Value, exclusive: bool) -> Value:
    """Sum along the rows of a matrix: within pieces of WIDTH, and then over the pieces."""
    n = x.fixed(1)
    if n <= 4 * WIDTH:
        return (x.unsqueeze(1) * np.tri(n, k=-exclusive)[None]).reduce("Sum", 2)
    pieces = -(-n // WIDTH)
    x = x.builder.concat([x, x.builder.full([x.size(0), pieces * WIDTH - n], 0, x.dtype)], 1)
    within = _running_sums(x.reshape([-1, WIDTH]), exclusive).reshape([-1, pieces, WIDTH])
    before = _running_sums(x.reshape([-1, pieces, WIDTH]).reduce("Sum", 2), True)
    return (within + before.unsqueeze(2)).reshape([-1, pieces * WIDTH]).slice(1, 0, n)
