"""TensorArrays and TensorLists. They exist only while tracing: what reaches ONNX is their elements."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.export.traced import Complex
from rewrites.ir.builder import Builder
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.retrace import choose
from rewrites.ir.values import Size, Value, fixed_size, larger


@dataclass(frozen=True, eq=False)
class TensorList:
    """Immutable: `dense`, overlaid by `items`, overlaid by `writes`. What was never written reads as zeros."""

    b: Builder
    dtype: np.dtype[Any]
    size: Size
    element: list[Size] | None = None
    """The elements' shape where it was declared, with -1 for an open dimension."""
    dense: Value | None = None
    items: Mapping[int, Value] = field(default_factory=dict)
    writes: tuple[tuple[Value, Value], ...] = ()
    """(index, element), where the index is computed at run time."""
    grows: bool = False
    reads: list[Value] = field(default_factory=list)
    """The indices that were read from this list or one made from it. The one field that changes."""

    @property
    def is_blank(self) -> bool:
        return self.dense is None and not self.items and not self.writes

    def holding(self, dense: Value) -> TensorList:
        return replace(self, dense=dense, size=dense.size(0), items={}, writes=())

    def shaped_like(self, following: TensorList) -> TensorList:
        """Give a blank list the shape of the elements that a step of a loop puts into it."""
        if not self.is_blank:
            return self
        sizes = following.element_sizes()
        if any(isinstance(size, Value) and not size.scope.encloses(self.b.scope) for size in sizes):
            raise UnsupportedError("the loop fills a list with elements whose size it computes itself")
        return replace(self, element=sizes)

    def write(self, index: Value, element: Value) -> TensorList:
        index = self.b.scalar(index)
        size = larger(self.size, fixed_size(index + 1)) if self.grows else self.size
        if index.const is None or self.writes:
            return replace(self, size=size, writes=(*self.writes, (index, element)))
        return replace(self, size=size, items={**self.items, int(index.const): element})

    def read(self, index: Value) -> Value:
        index = self.b.scalar(index)
        self.reads.append(index)
        if self.writes and self.writes[-1][0] is index:
            return self.writes[-1][1]
        if index.const is None or self.writes:
            return self.stack().gather(index)
        if int(index.const) in self.items:
            return self.items[int(index.const)]
        return self.zeros() if self.dense is None else self.dense.gather(index)

    def element_sizes(self) -> list[Size]:
        if self.dense is not None:
            return self.dense.sizes[1:]
        for element in (*self.items.values(), *(element for _, element in self.writes)):
            return element.sizes
        if self.element is None or any(isinstance(size, int) and size < 0 for size in self.element):
            raise UnsupportedError("a list is read before the shape of its elements is known")
        return self.element

    def zeros(self) -> Value:
        return self.b.full(self.element_sizes(), 0, self.dtype)

    def elements(self) -> list[Value]:
        if not isinstance(self.size, int):
            raise UnsupportedError("the length of the list must be fixed")
        return [self.read(self.b.scalar(index)) for index in range(self.size)]

    def stack(self) -> Value:
        b, writes = self.b, list(self.writes)
        if isinstance(self.size, int) and self.items and (self.dense is None or len(self.items) > 4):
            result = b.stack(replace(self, writes=()).elements())
        else:
            writes[:0] = [(b.scalar(index), element) for index, element in self.items.items()]
            if self.dense is None:
                result = b.full([self.size, *self.element_sizes()], 0, self.dtype)
            else:
                result = self.dense.pad_axis(0, 0, self.size - self.dense.size(0)) if self.grows else self.dense
        for index, element in writes:
            result = b.arange(result.size(0)).eq(index).along(0, result.rank).where(element.unsqueeze(0), result)
        return result


def as_tensor(start: Any, following: Any) -> Value:
    """Return the tensor in which a Loop carries an entry of its state. `following` is the entry after a step."""
    if isinstance(start, Value):
        return start
    if not isinstance(start, TensorList) or (start.grows and following.size is not start.size):
        raise UnsupportedError(
            "the loop carries a list that grows, or values that are not numbers, for an open number of steps"
        )
    return start.shaped_like(following).stack()


def select(condition: Value, chosen: Any, otherwise: Any) -> Any:
    """Choose between two tensors, complex numbers or lists by a run-time condition."""
    if chosen is otherwise:
        return chosen
    if isinstance(chosen, Value) and isinstance(otherwise, Value):
        return choose(condition, chosen, otherwise)
    if isinstance(chosen, Complex) and isinstance(otherwise, Complex):
        return Complex(choose(condition, chosen.real, otherwise.real), choose(condition, chosen.imag, otherwise.imag))
    if not isinstance(chosen, TensorList) or not isinstance(otherwise, TensorList):
        raise UnsupportedError("a condition that is decided at run time chooses between strings or tables")
    same_size = chosen.b.dims(chosen.b.scalar(chosen.size)) == chosen.b.dims(chosen.b.scalar(otherwise.size))
    if chosen.is_blank and otherwise.is_blank and not same_size:  # Older graphs resize under a condition.
        size = condition.reshape([]).where(chosen.b.scalar(chosen.size), otherwise.size)
        return replace(chosen, size=fixed_size(size), grows=chosen.grows or otherwise.grows)
    if not same_size or chosen.dense is not otherwise.dense or chosen.writes or otherwise.writes:
        if otherwise.is_blank:
            otherwise = replace(otherwise, element=chosen.element_sizes())
        return chosen.holding(choose(condition, chosen.stack(), otherwise.stack()))
    items = {}
    for index in {**chosen.items, **otherwise.items}:
        a, b = (x.items.get(index) if x.dense is None else x.read(x.b.scalar(index)) for x in (chosen, otherwise))
        if a is None or b is None:
            items[index] = condition.reshape([]).where(0 if a is None else a, 0 if b is None else b)
        else:
            items[index] = select(condition, a, b)
    return replace(chosen, items=items)
