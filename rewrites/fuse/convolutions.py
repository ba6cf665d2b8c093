"""Convolutions merged with one another."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rewrites.driver import Outcome, Skipped, rewrite
from rewrites.fuse.finite import Holds, may_hold
from rewrites.fuse.matching import Window, has_own_weights, readers
from rewrites.ir.values import Node, Value

MOST_MERGED = 1 << 17


@rewrite("Conv")
def spell_out_channel_scale(node: Node) -> Outcome:
    """Replace a depthwise 1x1 Conv with Mul[C] -> Add[C], which fold into a neighbour."""
    conv = Window.of(node)
    if conv is None or not conv.is_pixelwise or not conv.groups == len(conv.w) == conv.w.size:
        return None
    shape = conv.w.shape[:1] + conv.w.shape[2:]
    return conv.x * conv.w.reshape(shape) + conv.bias.reshape(shape)


@rewrite("Conv")
def merge_chained(node: Node) -> Outcome:
    """Replace Conv -> Conv[1x1] with one Conv, where that is no more arithmetic."""
    second, first = Window.of(node), Window.of(node.x.node)
    if first is None or second is None or not second.is_pixelwise or not node.x.used_once:
        return None
    if max(first.groups, second.groups) > 1 or not (has_own_weights(node) and has_own_weights(node.x.inputs[0])):
        return None
    if len(second.w) * first.w[0].size > first.w.size + second.w.size:
        return None
    if may_hold(first.x) is Holds.INFINITY:
        return Skipped("an infinite input gives NaN in two convolutions, and infinity in one")
    mix = second.w.reshape(second.w.shape[:2]).astype(np.float64)
    return replace(first, w=np.tensordot(mix, first.w, 1), bias=mix @ first.bias + second.bias).convolve()


@rewrite("Conv", "MatMul")
def merge_siblings(node: Node) -> Outcome:
    """Replace Convs of one input and one geometry with a wider Conv -> Split. MatMuls are merged likewise."""
    siblings = [other for other in readers(node.x) if other.x is node.x and _geometry(other) == _geometry(node)]
    if _geometry(node) is None or len(siblings) < 2:
        return None
    weights = [other.inputs[1].array() for other in siblings]
    if sum(w.size for w in weights) > MOST_MERGED:
        return Skipped("each is large enough to keep a GPU busy")
    parts: list[Value]
    if node.op == "MatMul":
        parts = (node.x @ np.concatenate(weights, 1)).split([w.shape[1] for w in weights], -1)
    else:
        convs = [conv for other in siblings if (conv := Window.of(other)) is not None]
        merged = replace(convs[0], w=np.concatenate(weights), bias=np.concatenate([conv.bias for conv in convs]))
        parts = merged.convolve().split([len(w) for w in weights], 1)
    return {other.y: part for other, part in zip(siblings, parts, strict=True)}


def _geometry(node: Node) -> object:
    if node.op == "MatMul":
        return "MatMul" if node.inputs[1].rank == 2 and has_own_weights(node) else None
    conv = Window.of(node)
    if conv is None or conv.groups > 1 or not has_own_weights(node):
        return None
    return conv.kernel, conv.strides, conv.rates, conv.pads
