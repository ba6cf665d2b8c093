"""Find a tensor that TensorRT or the memory cannot hold, from the shapes alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rewrites.ir.builder import TOO_MANY, Builder
from rewrites.ir.sizes import Shape, product
from rewrites.ir.sweep import NotSweptError, Sweep
from rewrites.ir.values import Node

LARGEST_GENERATED = 1 << 29
"""The bytes of a tensor that is made of far smaller constants, and that is larger than every input."""


def too_large(b: Builder, nodes: Sequence[Node], unread: Sequence[tuple[str, Shape]] = ()) -> str | None:
    """Describe the first tensor that is too large somewhere in the inputs' ranges, or return None."""
    sweep = Sweep.sampled(b)
    largest_input = max((_volume(sweep, x.shape)[0] for x in b.inputs), default=0)
    shapes: dict[Shape, str] = {}
    for node in nodes:
        for y in node.outputs:
            shapes.setdefault(y.shape, y.label)
    for shape, label in (*shapes.items(), *((shape, label) for label, shape in unread)):
        count, sizes, point = _volume(sweep, shape)
        if count >= TOO_MANY:
            given = ", ".join(f"{x.name}={'x'.join(map(str, _at(sweep, x.shape, point)))}" for x in b.inputs if x.rank)
            return (
                f"at {label!r}, a tensor of shape {sizes} has {count:,} elements"
                f"{' with ' * bool(given)}{given}; TensorRT allows fewer than 2**31"
            )
    for node in nodes:
        if not node.y.from_data:
            count, sizes, _ = _volume(sweep, node.y.shape)
            stored = sum(int(product(x.shape)) for x in node.inputs if x.const is not None)
            if count * node.y.dtype.itemsize > LARGEST_GENERATED and count > max(largest_input, stored):
                return (
                    f"at {node.y.label!r}, the model generates a constant of shape {sizes}, which "
                    f"takes {count * node.y.dtype.itemsize >> 20:,} MiB; the limit is {LARGEST_GENERATED >> 20} MiB"
                )
    return None


def _volume(sweep: Sweep, shape: Shape) -> tuple[int, list[int], int]:
    """Return the most elements, the shape that has them, and at which point. Return 0 where the data decides."""
    try:
        counts = np.ones(())
        for size in shape:
            counts = counts * np.maximum(sweep.size(size), 0)
    except NotSweptError:
        return 0, [], 0
    point = int(counts.argmax())
    return int(counts.flat[point]), _at(sweep, shape, point), point


def _at(sweep: Sweep, shape: Shape, point: int) -> list[int]:
    return [int(sizes.flat[point if sizes.ndim else 0]) for sizes in map(sweep.size, shape)]
