"""The heads of a single-stage detector, which predict the boxes and the scores from the same feature maps."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from rewrites.driver import Outcome, rewrite
from rewrites.fuse.matching import Window, has_own_weights, readers
from rewrites.ir import kinds
from rewrites.ir.graph import reachable
from rewrites.ir.values import Node, Value, count


@rewrite("Concat")
def merge_heads(node: Node) -> Outcome:
    """Replace two Concats of Conv -> Transpose -> Reshape, over the same feature maps, with one of wider Convs.

    The channels of each pair are interleaved by anchor, so that two Slices part the results again.
    """
    if (ours := _heads(node)) is None:
        return None
    for other in reachable([ours[0].x], _towards_concat):
        if other.node is None or other.node is node or (theirs := _heads(other.node)) is None:
            continue
        if list(map(_geometry, ours)) != list(map(_geometry, theirs)):
            continue
        a, b = (math.gcd(*(len(conv.w) for conv in side)) for side in (ours, theirs))
        if [len(conv.w) // a for conv in ours] == [len(conv.w) // b for conv in theirs]:
            builder, pieces = node.y.builder, []
            for first, second, x, y in zip(ours, theirs, node.inputs, other.node.inputs, strict=True):
                builder.label = min(_convolution(x).y.label, _convolution(y).y.label)
                pieces.append(_rows(first, second, a, b))
            builder.label = min(node.y.label, other.label)
            rows = builder.concat(pieces, 1)
            parts = {node.y: rows.slice(2, 0, a), other: rows.slice(2, a, a + b)}
            return {old: new.reshape([rows.size(0), *map(old.fixed, range(1, old.rank))]) for old, new in parts.items()}
    return None


def _towards_concat(x: Value) -> list[Value]:
    ops = ("Concat", "Transpose", *kinds.RESHAPES, *(() if x.made_by("Transpose", *kinds.RESHAPES) else ("Conv",)))
    return [] if x.made_by("Concat") and x.rank < 4 else [node.y for node in readers(x) if node.op in ops]


def _heads(node: Node) -> list[Window] | None:
    """Return the convolutions whose results the node lists for each image, pixel by pixel."""
    if node.op != "Concat" or node.axis != 1 or len(node.inputs) < 2:
        return None
    heads = [conv for x in node.inputs if (conv := _head(x)) is not None]
    return heads if len(heads) == len(node.inputs) else None


def _head(x: Value) -> Window | None:
    images, is_moved = x.shape[0], False
    if not all(isinstance(size, int) for size in x.shape[1:]):
        return None
    while x.used_once and (move := x.made_by(*kinds.RESHAPES)) is not None:
        x = move.x
    if x.used_once and (move := x.made_by("Transpose")) is not None and list(move.attrs["perm"]) == [0, 2, 3, 1]:
        x, is_moved = move.x, True
    conv = Window.of(x.node)
    if conv is None or conv.groups > 1 or not x.used_once or not has_own_weights(x.inputs[0]):
        return None
    return conv if x.rank == 4 and x.shape[0] == images and (is_moved or x.shape[2:] == (1, 1)) else None


def _convolution(head: Value) -> Node:
    return head.made_by("Conv") or _convolution(head.inputs[0].x)


def _geometry(conv: Window) -> object:
    return conv.x, conv.kernel, conv.strides, conv.rates, conv.pads


def _rows(first: Window, second: Window, a: int, b: int) -> Value:
    """Return [images, rows, a + b]."""
    order = np.hstack([np.arange(len(first.w)).reshape(-1, a), len(first.w) + np.arange(len(second.w)).reshape(-1, b)])
    w, bias = (np.concatenate(parts)[order.ravel()] for parts in ((first.w, second.w), (first.bias, second.bias)))
    y = replace(first, w=w, bias=bias).convolve()
    return y.transpose([0, 2, 3, 1]).reshape([y.size(0), count(y.sizes[2:]) * len(order), a + b])
