"""Chains of transposes and reshapes."""

from __future__ import annotations

from collections.abc import Sequence

from rewrites.driver import Outcome, Skipped, rewrite
from rewrites.ir import kinds
from rewrites.ir.sizes import Dim, Sym, may_be_empty, product
from rewrites.ir.values import Node, Size, Value


def reshaped(x: Value, shape: Sequence[Dim]) -> Value | Skipped:
    """Reshape x to a shape whose open sizes are x's own, but for at most one."""
    foreign = [size for size in shape if isinstance(size, Sym) and size not in x.shape]
    if len(foreign) > 1 or 0 in shape:
        return Skipped("the new shape is computed at run time")
    if foreign and any(may_be_empty(size) for size in shape if size not in foreign):
        return Skipped("the tensor can be empty, and then its other sizes do not decide the new one")
    if sum(isinstance(size, Sym) for size in shape) == 1:
        return x.reshape([size if isinstance(size, int) else -1 for size in shape])
    sizes: list[Size] = [
        size if isinstance(size, int) else -1 if size in foreign else x.size(x.shape.index(size)) for size in shape
    ]
    return x.reshape(sizes)


@rewrite("Transpose")
def merge_transposes(outer: Node) -> Outcome:
    """Replace x -> Transpose[p] -> Transpose[q] with x -> Transpose[p after q], or with x itself."""
    inner = outer.x.made_by("Transpose")
    return None if inner is None else inner.x.transpose(inner.attrs["perm"][axis] for axis in outer.attrs["perm"])


@rewrite("Transpose")
def reshape_instead_of_transpose(node: Node) -> Outcome:
    """Replace a transpose that moves only axes of size 1, and so no data, with a reshape.

    Before: x[N, 1, 1, C] -> Transpose[0, 3, 1, 2].  After: x -> Reshape[N, C, 1, 1]
    """
    moved = [axis for axis in node.attrs["perm"] if node.x.shape[axis] != 1]
    return reshaped(node.x, node.y.shape) if moved == sorted(moved) else None


@rewrite(*kinds.RESHAPES)
def merge_reshapes(outer: Node) -> Outcome:
    """Replace x -> Unsqueeze -> Reshape -> Squeeze with x -> Reshape, or with x itself."""
    inner = outer.x.made_by(*kinds.RESHAPES)
    if inner is None or not outer.y.from_data:
        return None
    if inner.x.shape == outer.y.shape:
        return inner.x
    if inner.op == outer.op == "Unsqueeze" and inner.axes is not None and outer.axes is not None:
        places = [axis for axis in range(outer.y.rank) if axis not in outer.axes]
        return inner.x.unsqueeze(*outer.axes, *(places[axis] for axis in inner.axes))
    return reshaped(inner.x, outer.y.shape)


@rewrite("Reshape")
def recognise_block_moves(last: Node) -> Outcome:
    """Recognise space-to-depth and depth-to-space that are written with a rank-6 tensor, in either layout.

    Before: x[N, H, W, C] -> Reshape[N, H/b, b, W/b, b, C] -> Transpose[0, 1, 3, 2, 4, 5] -> Reshape[N, H/b, W/b, b*b*C]
    After:  x -> Transpose -> SpaceToDepth[b] -> Transpose
    """
    swap = last.x.made_by("Transpose")
    first = None if swap is None else swap.x.made_by("Reshape")
    if swap is None or first is None or (first.x.rank, swap.x.rank, last.y.rank) != (4, 6, 4) or not last.x.is_float:
        return None
    for before, after in BLOCK_MOVES:
        split, joined = before.replace(" ", ""), after.replace(" ", "")
        if [split.index(letter) for letter in joined] != swap.attrs["perm"]:
            continue
        size = dict(zip(split, swap.x.shape, strict=True))
        if not (_groups_fit(before, size, first.x) and _groups_fit(after, size, last.y)):
            continue
        block, channels_last = size["i"], before.endswith(("c", "cij"))
        if not isinstance(block, int) or block != size["j"]:
            return Skipped("the blocks are not squares of a fixed size")
        x = first.x.transpose([0, 3, 1, 2]) if channels_last else first.x
        if "hi" in before:
            y = x.apply("SpaceToDepth", blocksize=block)
        else:
            y = x.apply("DepthToSpace", blocksize=block, mode="CRD" if "cij" in before else "DCR")
        return y.transpose([0, 2, 3, 1]) if channels_last else y
    return None


BLOCK_MOVES = (
    ("n hi wj c", "n h w ijc"),
    ("n c hi wj", "n ijc h w"),
    ("n h w ijc", "n hi wj c"),
    ("n h w cij", "n hi wj c"),
    ("n ijc h w", "n c hi wj"),
    ("n cij h w", "n c hi wj"),
)
"""The axes before and after, where i and j run within a block."""


def _groups_fit(groups: str, size: dict[str, Dim], tensor: Value) -> bool:
    """Return whether the tensor's axes are these groups. One open size follows from the others and the total."""
    doubtful = 0
    for group, actual in zip(groups.split(), tensor.shape, strict=True):
        expected = product(size[letter] for letter in group)
        if expected != actual:
            quotients = len(group) == 2 and size[group[0]] == actual // size[group[1]] and isinstance(actual, Sym)
            doubtful += 0 if quotients else 1 if isinstance(expected - actual, Sym) else 2
    return doubtful <= 1
