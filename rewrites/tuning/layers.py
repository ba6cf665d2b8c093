"""What the tuning steps ask about a layer."""

from __future__ import annotations

import math

import numpy as np

from rewrites.driver import Outcome, Skipped, rewrite
from rewrites.fuse.finite import may_hold
from rewrites.fuse.matching import Window, has_own_weights, readers
from rewrites.ir.values import Node, Value
from rewrites.tuning.blocks import Finish

ACTIVATIONS = ("Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh")
MANY_PIXELS = 1 << 14
OPEN_BATCH = 4
"""What a size that varies is taken to be."""
SPREADS_NAN = Skipped("its input can hold NaN or infinity, which the added zero weights would spread")


def plain(node: Node, op: str = "Conv") -> Window | None:
    """Return a convolution without groups, whose weights may be rearranged."""
    conv = Window.of(node, op)
    fits = conv is not None and conv.groups == 1 and has_own_weights(node) and node.y.from_data
    return conv if fits and node.y.dtype in (np.float32, np.float16) else None


def allows_zero_weights(node: Node, conv: Window) -> bool:
    """Return whether the window may be filled up with zeros, although 0 times NaN or infinity is NaN.

    It may if the input is finite, or if such a pixel anywhere makes the whole image NaN in the norm that follows.
    """
    is_normalised = [(r.op, r.x) for r in readers(node.y)] == [("InstanceNormalization", node.y)]
    return (is_normalised and _reads_every_pixel(node, conv)) or not may_hold(conv.x)


def _reads_every_pixel(node: Node, conv: Window) -> bool:
    if node.op == "ConvTranspose":
        return max(conv.pads) * 2 < min(conv.kernel) + 1
    axes = zip(conv.kernel, conv.strides, conv.pads, node.x.shape[2:], node.y.shape[2:], strict=False)
    return max(conv.rates) == 1 and all(
        size >= stride and isinstance(beyond := (after - 1) * stride + size - pad - before, int) and beyond >= 0
        for size, stride, pad, before, after in axes
    )


def count_pixels(y: Value) -> int | None:
    """Count the pixels of a whole batch, if the height and width are fixed."""
    batch, _, *sizes = y.shape
    fixed = [size for size in sizes if isinstance(size, int)]
    return math.prod(fixed) * (batch if isinstance(batch, int) else OPEN_BATCH) if fixed == sizes else None


def only_reader(value: Value) -> Node | None:
    return found[0] if len(found := readers(value)) == 1 and found[0].x is value else None


def activation(node: Node) -> tuple[Node, Finish]:
    """Return the activation that alone reads the node, or else the node, and a function that applies it anew."""
    last = after if (after := only_reader(node.y)) and after.op in ACTIVATIONS else node
    return last, lambda x: x if last is node else x.apply(last.op, *last.args[1:], **last.attrs)


@rewrite("Transpose")
def activate_before_transposing(node: Node) -> Outcome:
    """Replace Conv -> Transpose -> Relu with Conv -> Relu -> Transpose, which is one kernel fewer."""
    last, finish = activation(node)
    if last is node or node.x.made_by("Conv") is None or not node.x.used_once:
        return None
    return {last.y: finish(node.x).transpose(node.attrs["perm"])}
