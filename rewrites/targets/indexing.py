"""Rewrite the scatters, gathers, pads and rankings that a target objects to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from rewrites.driver import Outcome
from rewrites.ir.builder import Builder
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.segments import combine_rows
from rewrites.ir.sizes import is_static
from rewrites.ir.sweep import NotSweptError, Sweep, input_ranges
from rewrites.ir.values import Node, Size, Value, count, larger
from rewrites.targets import rules


def scatter(node: Node) -> Outcome:
    (x, indices, updates), attrs = node.inputs, {k: v for k, v in node.attrs.items() if k != "reduction"}
    if (kind := node.attrs.get("reduction", "none").title()) != "None":
        places = x.builder.arange(count(x.sizes)).reshape(x.sizes)
        places = places.apply(node.op.replace("Scatter", "Gather"), indices, **attrs).reshape([-1])
        low, high = (-np.inf, np.inf) if x.is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        neutral = {"Add": 0, "Mul": 1, "Max": low, "Min": high}[kind]
        combined = combine_rows(updates.reshape([-1, 1]), places, count(x.sizes), kind, neutral)
        return x.apply(kind, combined.reshape(x.sizes))
    if not rules.has_more_updates_than_places(node):
        return x.apply(node.op, indices, updates, **attrs)
    axis = attrs.get("axis", 0)
    size = x.fixed(axis)
    longer = x.pad_axis(axis, 0, indices.fixed(axis) - size)
    return longer.apply(node.op, indices % size, updates, **attrs).slice(axis, 0, size)


def top_k(node: Node) -> Outcome:
    """Take as many elements as the inputs' range can ask for, and keep the first k."""
    x, axis, k = node.x, node.attrs.get("axis", -1), node.inputs[1].items()[0]
    if not isinstance(k, Value):
        return None
    most = max(_largest(k), 1)
    keys = (x if node.attrs.get("largest", 1) else -x).maximum(np.finfo(x.dtype).min)  # The padding loses every tie.
    indices = keys.pad_axis(axis, 0, larger(most - x.size(axis), 0), -np.inf).top_k(most, axis)[1].slice(axis, 0, k)
    return {node.outputs[0]: x.apply("GatherElements", indices, axis=axis), node.outputs[1]: indices}


def _largest(size: Value) -> int:
    b = size.builder
    if isinstance(b, Builder) and input_ranges(b).keys() <= b.ranges.keys():
        with suppress(NotSweptError):
            return int(Sweep.everywhere(b).elements(size).flat[0].max())
    raise UnsupportedError("its largest value does not follow from the inputs' range")


def for_shape(node: Node) -> Value | None:
    """Rewrite an op on a few sizes with layers that can compute a shape, or return None."""
    x, b = node.x, node.y.builder
    if not all(is_static(value.shape) for value in (*node.inputs, node.y)):
        return None
    if node.op == "CumSum":
        axis = node.inputs[1].ints("the axis")[0]
        terms = np.tri(x.fixed(axis), k=-node.attrs.get("exclusive", 0))
        terms = terms.T if node.attrs.get("reverse") else terms
        return (x.move_axis(axis, -1).unsqueeze(-2) * terms).reduce("Sum", -1).move_axis(-1, axis)
    if not node.op.startswith(("Gather", "Scatter")) or node.attrs.get("reduction", "none") != "none":
        return None
    if node.inputs[1].const is None:
        return None
    parts, numbered, start = [x, *node.inputs[2:]], [], 0
    for part in parts:
        shape = [part.fixed(axis) for axis in range(part.rank)]
        numbered.append(b.constant(start + np.arange(math.prod(shape)).reshape(shape), np.int64))
        start += math.prod(shape)
    places = numbered[0].apply(node.op, node.inputs[1], *numbered[1:], **node.attrs).array()
    return b.concat([part.reshape([-1]) for part in parts]).gather(places)


def pad(x: Value, amounts: Sequence[tuple[Size, Size]], mode: str, fill: Value) -> Value:
    """Gather along each padded axis. A constant filling is first appended, as one more row."""
    b = x.builder
    for axis, (before, after) in enumerate(amounts):
        if (before, after) == (0, 0):
            continue
        size = b.scalar(x.size(axis))
        at = b.arange(size + before + after) - before
        if mode == "constant":
            x = b.concat([x, fill.expand([1 if a == axis else x.size(a) for a in range(x.rank)])], axis)
            at = (at < 0).where(size, at.minimum(size))
        elif mode == "edge":
            at = at.clip(0, size - 1)
        else:  # A negative amount crops first, and only the rest is repeated.
            start = larger(-before, 0)
            at, size = at - start, size - start - larger(-after, 0)
            at = start + (at % size if mode == "wrap" else size - 1 - abs(size - 1 - abs(at)))
        x = x.gather(at, axis)
    return x
