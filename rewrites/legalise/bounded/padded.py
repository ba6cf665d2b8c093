"""A tensor of which only the first part of some axes is real."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rewrites.ir.values import Size, Value


@dataclass(frozen=True)
class Padded:
    """The padding holds anything, even NaN. Ops that would read it mask it first."""

    value: Value
    counts: Mapping[int, Value] = field(default_factory=dict)
    """For each padded axis, its true size as an int64 scalar."""

    @classmethod
    def of(cls, tensor: Padded | Value) -> Padded:
        return tensor if isinstance(tensor, Padded) else cls(tensor)

    @property
    def sizes(self) -> list[Size]:
        return [self.counts.get(axis, size) for axis, size in enumerate(self.value.sizes)]

    def real(self, axes: Iterable[int] | None = None) -> Value:
        """Mark the elements that are not padding along these axes, in a shape that broadcasts."""
        x, mask = self.value, self.value.builder.constant(True)
        for axis in self.counts.keys() & set(self.counts if axes is None else axes):
            mask &= (x.builder.arange(x.size(axis)) < self.counts[axis]).along(axis, x.rank)
        return mask

    def filled(self, value: Any, axes: Iterable[int] | None = None) -> Value:
        return self.real(axes).where(self.value, value)


def resized(x: Value, axis: int, size: Size) -> Value:
    """Cut or pad an axis to exactly this size."""
    own = x.size(axis)
    if isinstance(own, int) and isinstance(size, int):
        return x.slice(axis, 0, size).pad_axis(axis, 0, max(size - own, 0))
    if x.builder.dims(x.builder.scalar(size)) == [x.shape[axis]]:
        return x
    return x.gather(x.builder.arange(size).minimum(own - 1), axis)


def true_places(mask: Value) -> tuple[Value, Value]:
    """Return the indices at which a boolean vector is true, in order and followed by zeros, and their number."""
    b, n = mask.builder, mask.size(0)
    ones = mask.cast(np.int32)
    spare = b.scalar(n).cast(np.int32)
    target = (ones.cumsum() - (spare + 1)) * ones + spare  # With a Where, TensorRT-RTX 1.6 can find no kernel.
    places = b.full([n + 1], 0, np.int32).apply("ScatterElements", target, b.arange(n).cast(np.int32))
    return places.slice(0, 0, n).cast(np.int64), ones.reduce("Sum").cast(np.int64)


def extreme(x: Value, highest: bool) -> Any:
    if x.is_float:
        return np.inf if highest else -np.inf
    if x.dtype == bool:
        return highest
    return np.iinfo(x.dtype).max if highest else np.iinfo(x.dtype).min
