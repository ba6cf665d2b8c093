"""Pieces of one tensor that are put together again, as unrolled loops and TensorArrays leave them."""

from __future__ import annotations

import numpy as np

from rewrites.driver import Outcome, rewrite
from rewrites.ir import kinds
from rewrites.ir.values import Node, Value


@rewrite("Concat")
def join_pieces(node: Node) -> Outcome:
    """Take pieces of one tensor straight from it. TensorRT-RTX 1.6 never writes a Concat that rebuilds an input.

    Before: Concat(Unsqueeze(x[2]), Unsqueeze(x[1]), Unsqueeze(x[0])).  After: Gather(x, [2, 1, 0]), or x itself.
    """
    axis = node.attrs["axis"] % node.y.rank
    lifts = [lift for value in node.inputs if (lift := value.made_by("Unsqueeze")) and lift.axes == [axis]]
    if len(lifts) == len(node.inputs) and node.y.static and (split := lifts[0].x.made_by("Split")):
        is_whole = [lift.x for lift in lifts] == list(split.outputs) and split.attrs.get("axis", 0) == axis
        if is_whole:
            return split.x.reshape(node.y.sizes)
    pieces = [piece for value in node.inputs if (piece := _piece(value, axis)) is not None]
    if not node.y.from_data or node.y.known is not None or len(pieces) < len(node.inputs):
        return None
    if len({(x, along, is_moved) for x, along, is_moved, _ in pieces}) > 1:
        return None
    (x, along, is_moved, _), places = pieces[0], [place for *_, run in pieces for place in run]
    if places != list(range(x.fixed(along))):
        if not is_moved:  # Slices fuse with their neighbours better than a Gather does.
            return None
        x = x.gather(np.array(places), along)
    return x.move_axis(along, axis)


def _piece(value: Value, axis: int) -> tuple[Value, int, bool, range] | None:
    """Return the whole, its axis, whether the piece had lost that axis, and the piece's places on it."""
    lift = value.made_by("Unsqueeze")
    if lift is None or lift.axes != [axis]:
        found = cut_of(value)
        return None if found is None or found[1] != axis else (found[0], axis, False, found[2])
    gather, drop = lift.x.made_by("Gather"), lift.x.made_by(*kinds.RESHAPES)
    if gather is not None and (index := gather.inputs[1]).const is not None and not index.rank:
        along, size = gather.axis, gather.x.shape[gather.axis]
        return (gather.x, along, True, range(size)[index.ints()[0] :][:1]) if isinstance(size, int) else None
    if drop is not None and (found := cut_of(drop.x)) is not None and len(found[2]) == 1:
        rest = drop.x.shape[: found[1]] + drop.x.shape[found[1] + 1 :]
        return (found[0], found[1], True, found[2]) if rest == lift.x.shape else None
    return None


def cut_of(value: Value) -> tuple[Value, int, range] | None:
    """Return the tensor as a Split's or Slice's result along one axis of a fixed size."""
    node = value.made_by("Split", "Slice")
    if node is None or any(x.const is None for x in node.inputs[1:]):
        return None
    if node.op == "Split":
        along = node.axis
        if not isinstance(node.x.shape[along], int):
            return None
        start = sum(part.fixed(along) for part in node.outputs[: node.outputs.index(value)])
        return node.x, along, range(start, start + value.fixed(along))
    if len(node.inputs) < 5 or len(node.inputs[1].ints()) != 1:
        return None
    start, stop, along, step = (x.ints()[0] for x in node.inputs[1:])
    size = node.x.shape[along]
    return (node.x, along % value.rank, range(size)[start:stop]) if isinstance(size, int) and step == 1 else None
