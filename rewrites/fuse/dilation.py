"""Atrous convolution, which TensorFlow writes as plain convolutions between SpaceToBatch and BatchToSpace."""

from __future__ import annotations

import math
from typing import TypeAlias

from rewrites.driver import Outcome, rewrite
from rewrites.ir import kinds
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.sizes import product
from rewrites.ir.values import Node, Value

Whole: TypeAlias = tuple[Value, list[int]]
"""A tensor between the two at full resolution, and for each axis how many blocks it had been split into."""
BATCH = 0
"""In place of that number, for the axis that the blocks were stacked along."""
DEEPEST = 64


@rewrite("Reshape")
def dilate_convolutions(last: Node) -> Outcome:
    """Repeat the ops between SpaceToBatch and BatchToSpace on the whole image, unless they mix the blocks.

    Before: SpaceToBatch[2, 2] -> Conv -> Add -> Relu -> Conv -> BatchToSpace[2, 2]
    After:  Conv[dilations 2, 2] -> Add -> Relu -> Conv[dilations 2, 2]
    """
    if (found := _batch_to_space(last)) is None:
        return None
    inner, factors = found
    replayed: dict[Value, Whole] = {}
    y, own = _whole(inner, replayed, DEEPEST)
    if own != factors:
        raise UnsupportedError("BatchToSpace has other blocks than SpaceToBatch")
    result = {last.y: y}
    # Open sizes are read from these tensors, which must not stay for that.
    for value, (whole, split) in replayed.items():
        for reader in (node for node in list(value.outputs) if node.op == "Shape" and not node.attrs):
            blocks = math.prod(filter(None, split))
            sizes = [size * blocks if f == BATCH else size // f for size, f in zip(whole.sizes, split, strict=True)]
            result[reader.y] = y.builder.vector(sizes)
    return result


def _shuffle(last: Node | None) -> tuple[Value, Node, int] | None:
    """Match Reshape -> Transpose -> Reshape that keeps the rank. Return its input, the transpose and the added axes."""
    swap = None if last is None or last.op != "Reshape" else last.x.made_by("Transpose")
    first = None if swap is None else swap.x.made_by("Reshape")
    if last is None or swap is None or first is None or first.x.rank != last.y.rank:
        return None
    added = swap.x.rank - first.x.rank
    return (first.x, swap, added) if 0 < added < first.x.rank else None


def _factors(blocks: tuple[object, ...], rank: int) -> list[int] | None:
    fixed = [block for block in blocks if isinstance(block, int)]
    return [BATCH, *fixed, *[1] * (rank - 1 - len(fixed))] if len(fixed) == len(blocks) else None


def _batch_to_space(last: Node) -> Whole | None:
    if (found := _shuffle(last)) is None:
        return None
    x, swap, n = found
    if swap.attrs["perm"] != [n, *(a for i in range(n) for a in (n + 1 + i, i)), *range(2 * n + 1, swap.x.rank)]:
        return None
    blocks, (batch, *rest) = swap.x.shape[:n], swap.x.shape[n:]
    joined = (batch, *(size * block for size, block in zip(rest, blocks, strict=False)), *rest[n:])
    factors = _factors(blocks, x.rank)
    return (x, factors) if factors and tuple(rest) == x.shape[1:] and last.y.shape == joined else None


def _space_to_batch(last: Node | None) -> Whole | None:
    if last is None or (found := _shuffle(last)) is None:
        return None
    x, swap, n = found
    if swap.attrs["perm"] != [*range(2, 2 * n + 1, 2), 0, *range(1, 2 * n, 2), *range(2 * n + 1, swap.x.rank)]:
        return None
    blocks, (batch, *rest) = swap.y.shape[:n], swap.y.shape[n:]
    cells = (*(size // block for size, block in zip(x.shape[1:], blocks, strict=False)), *x.shape[n + 1 :])
    factors = _factors(blocks, x.rank)
    fits = batch == x.shape[0] and tuple(rest) == cells and last.y.shape == (batch * product(blocks), *cells)
    return (x, factors) if factors and fits else None


def _whole(value: Value, done: dict[Value, Whole], depth: int) -> Whole:
    if value not in done:
        node = value.node
        if node is None or not depth:
            raise UnsupportedError("no SpaceToBatch comes before the BatchToSpace")
        done[value] = _space_to_batch(node) or _replay(node, done, depth - 1)
    return done[value]


def _replay(node: Node, done: dict[Value, Whole], depth: int) -> Whole:
    refusal = UnsupportedError(f"a {node.op} inside the SpaceToBatch does not treat the blocks alike")
    if node.op in kinds.ELEMENTWISE:
        wholes = {x: _whole(x, done, depth) for x in node.args if x is not None and x.const is None and x.rank}
        factors = next((factors for _, factors in wholes.values()), None)
        if factors is None or any(x.shape != node.y.shape or f != factors for x, (_, f) in wholes.items()):
            raise refusal
        for x in (x for x in node.inputs if x not in wholes):
            if any(size != 1 and factor != 1 for size, factor in zip(x.shape[::-1], factors[::-1], strict=False)):
                raise refusal
        return node.apply_to([wholes[x][0] if x in wholes else x for x in node.args])[0], factors
    if node.op not in ("Transpose", "Squeeze", "Unsqueeze", "Conv"):
        raise refusal
    x, factors = _whole(node.x, done, depth)
    if node.op == "Transpose":
        split = [axis for axis in node.attrs["perm"] if factors[axis] > 1]
        if split != sorted(split):  # The pixels within each block would keep their order.
            raise refusal
        return x.transpose(node.attrs["perm"]), [factors[axis] for axis in node.attrs["perm"]]
    if node.op == "Conv":
        n, attrs = x.rank - 2, dict(node.attrs)
        strided = any(s > 1 and f > 1 for s, f in zip(attrs.get("strides", ()), factors[2:], strict=False))
        if factors[:2] != [BATCH, 1] or strided or attrs.get("auto_pad", "").startswith("SAME"):
            raise refusal
        for key, default in (("dilations", [1] * n), ("pads", [0] * 2 * n)):
            attrs[key] = [a * f for a, f in zip(attrs.get(key, default), factors[2:] * 2, strict=False)]
        return x.apply("Conv", *node.args[1:], **attrs), factors
    axes = node.axes
    if axes is None or (node.op == "Squeeze" and any(factors[axis] != 1 for axis in axes)):
        raise refusal
    if node.op == "Squeeze":
        return x.squeeze(*axes), [factor for axis, factor in enumerate(factors) if axis not in axes]
    remaining = iter(factors)
    return x.unsqueeze(*axes), [1 if axis in axes else next(remaining) for axis in range(node.y.rank)]
