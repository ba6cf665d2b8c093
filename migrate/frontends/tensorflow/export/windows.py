"""TensorFlow's rules for sliding windows: layouts, strides and padding."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from migrate.frontends.tensorflow.export.registry import Op
from rewrites.ir.errors import ShapeError
from rewrites.ir.values import Size, Value, fixed_size, larger


@dataclass(frozen=True)
class Layout:
    """Moves tensors and per-axis attributes between an op's data format and channels-first."""

    order: tuple[int, ...]

    @classmethod
    def of(cls, op: Op, x: Value, rank: int | None = None) -> Layout:
        if rank is not None and x.rank != rank:
            raise ShapeError(f"it takes a tensor of rank {rank}, and gets rank {x.rank}")
        first = op.get("data_format", "").startswith(("NC", "CHANNELS_FIRST"))
        return cls(tuple(range(x.rank)) if first else (0, x.rank - 1, *range(1, x.rank - 1)))

    def enter(self, x: Value) -> Value:
        return x.transpose(self.order)

    def leave(self, y: Value) -> Value:
        return y.transpose(self.order.index(axis) for axis in range(y.rank))

    def listed(self, values: Sequence[Any] | None) -> list[Any]:
        return [values[axis] for axis in self.order] if values else [1] * len(self.order)

    def explicit(self, op: Op) -> list[tuple[int, int]]:
        flat = op.get("explicit_paddings") or [0] * 2 * len(self.order)
        return self.listed(list(zip(flat[::2], flat[1::2], strict=True)))


def same_padding(size: Size, extent: int, stride: int) -> tuple[Size, Size]:
    """Return the SAME padding for a window of `extent`, dilation included. The odd element goes after."""
    total = larger(fixed_size(extent - 1 - (size + (stride - 1)) % stride), 0)
    return fixed_size(total // 2), fixed_size(total - total // 2)


def padding(
    op: Op, layout: Layout, sizes: Sequence[Size], extents: Sequence[int], strides: Sequence[int]
) -> list[tuple[Size, Size]]:
    """Return the op's padding for the last len(sizes) axes of the channels-first tensor."""
    if op["padding"] == "SAME":
        return [same_padding(*parts) for parts in zip(sizes, extents, strides, strict=True)]
    return list(layout.explicit(op)[-len(sizes) :])


def onnx_pads(amounts: Sequence[tuple[Size, Size]]) -> list[int] | None:
    """Return the amounts as ONNX's `pads` attribute, or None unless they are fixed."""
    flat = [pair[side] for side in (0, 1) for pair in amounts]
    fixed = [amount for amount in flat if isinstance(amount, int)]
    return fixed if len(fixed) == len(flat) else None


def taps(
    x: Value, axes: Sequence[int], kernel: Sequence[int], strides: Sequence[int], rates: Sequence[int]
) -> Iterator[Value]:
    """Yield for each place in the window, in row-major order, what every window of a padded tensor has there."""
    for offsets in itertools.product(*map(range, kernel)):
        tap = x
        for axis, offset, k, stride, rate in zip(axes, offsets, kernel, strides, rates, strict=True):
            windows = (x.size(axis) - (k - 1) * rate - 1) // stride + 1
            start = offset * rate
            tap = tap.slice(axis, start, start + (windows - 1) * stride + 1, stride)
        yield tap
