"""ONNX sequences. They exist only while a graph is read: what reaches the result is their elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from rewrites.ir.errors import UnsupportedError
from rewrites.ir.retrace import choose
from rewrites.ir.values import Attrs, BaseBuilder, Value, count


@dataclass(frozen=True)
class Stack:
    """Several elements of one shape, along the first axis of a tensor."""

    value: Value


class Items:
    """An immutable sequence of tensors."""

    def __init__(self, parts: Iterable[Value | Stack] = ()) -> None:
        self.parts = tuple(parts)

    def listed(self) -> list[Value]:
        found: list[Value] = []
        for part in self.parts:
            if isinstance(part, Stack):
                found += map(part.value.gather, range(part.value.fixed(0, "the length of the sequence")))
            else:
                found.append(part)
        return found

    def stacked(self, b: BaseBuilder, like: Items | None = None) -> Value:
        """Return the elements as one tensor. Without any, their shape and type are those of `like`."""
        if like is not None and not self.parts:
            rows = like.stacked(b)
            return b.full([0, *rows.sizes[1:]], 0, rows.dtype)
        return _joined(b, [part.value if isinstance(part, Stack) else part.unsqueeze(0) for part in self.parts], 0)


def select(condition: Value, chosen: Any, otherwise: Any) -> Any:
    """Choose between two tensors or two sequences by a run-time condition."""
    if not isinstance(chosen, Items):
        return choose(condition, chosen, otherwise)
    if chosen.parts == otherwise.parts:
        return chosen
    b = condition.builder
    return Items([Stack(choose(condition, chosen.stacked(b, otherwise), otherwise.stacked(b, chosen)))])


def _joined(b: BaseBuilder, values: list[Value], axis: int) -> Value:
    if not values:
        raise UnsupportedError("an empty sequence is read")
    return b.concat(values, axis)


def _place(position: Value, places: int) -> int:
    (index,) = position.ints("the position in the sequence")
    if not -places <= index < places:
        raise UnsupportedError(f"the sequence has no position {index}")
    return index


def _insert(b: BaseBuilder, attrs: Attrs, items: Items, x: Value, position: Value | None = None) -> Items:
    if position is None:
        return Items([*items.parts, x])
    listed = items.listed()
    listed.insert(_place(position, len(listed) + 1), x)
    return Items(listed)


def _erase(b: BaseBuilder, attrs: Attrs, items: Items, position: Value | None = None) -> Items:
    listed = items.listed()
    del listed[_place(b.scalar(-1) if position is None else position, len(listed))]
    return Items(listed)


def _at(b: BaseBuilder, attrs: Attrs, items: Items, position: Value) -> Value:
    if position.const is not None and position.ints() == [-1] and items.parts and isinstance(items.parts[-1], Value):
        return items.parts[-1]
    if position.const is None or any(isinstance(part, Stack) and not part.value.static for part in items.parts):
        rows, index = items.stacked(b), b.scalar(position)
        return rows.gather(index if index.never_negative else (index < 0).where(index + rows.size(0), index))
    if len(items.parts) == 1 and isinstance(only := items.parts[0], Stack):
        return only.value.gather(_place(position, only.value.fixed(0)))
    listed = items.listed()
    return listed[_place(position, len(listed))]


def _length(b: BaseBuilder, attrs: Attrs, items: Items) -> Value:
    return b.scalar(sum(part.value.size(0) if isinstance(part, Stack) else 1 for part in items.parts))


def _concat(b: BaseBuilder, attrs: Attrs, items: Items) -> Value:
    if attrs.get("new_axis"):
        return items.stacked(b).move_axis(0, attrs["axis"])

    def merged(x: Value) -> Value:
        axis = attrs["axis"] % (x.rank - 1)
        sizes = (x := x.move_axis(0, axis)).sizes
        return x.reshape([*sizes[:axis], count(sizes[axis : axis + 2]), *sizes[axis + 2 :]])

    return _joined(b, [merged(part.value) if isinstance(part, Stack) else part for part in items.parts], attrs["axis"])


def _split(b: BaseBuilder, attrs: Attrs, x: Value, lengths: Value | None = None) -> Items:
    axis = attrs.get("axis", 0) % x.rank
    if lengths is not None and lengths.rank:
        lengths.fixed(0, "the number of pieces")
        return Items(x.split(lengths, axis))
    width = 1 if lengths is None else lengths.ints("the length of the pieces")[0]
    if width == 1:  # PyTorch's `unbind` relies on ONNX Runtime, which obeys `keepdims` with a length of 1 too.
        rows = x.move_axis(axis, 0)
        return Items([Stack(rows.unsqueeze(axis + 1) if attrs.get("keepdims", 1) else rows)])
    return Items(x.slice(axis, i, i + width) for i in range(0, x.fixed(axis, "the size that is split"), width))


MAKERS: dict[str, Callable[..., Any]] = {
    "SequenceConstruct": lambda b, attrs, *values: Items(values),
    "SequenceEmpty": lambda b, attrs: Items(),
    "SplitToSequence": _split,
}
READERS: dict[str, Callable[..., Any]] = {
    "ConcatFromSequence": _concat,
    "Identity": lambda b, attrs, items: items,
    "SequenceAt": _at,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": _length,
}
"""The ops whose first input is a sequence."""
