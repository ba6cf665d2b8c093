"""Sort and find distinct elements with the ops that TensorRT has."""

from __future__ import annotations

import numpy as np

from rewrites.ir.values import Value

MOST_COMPARED = 1024
"""Every element is compared with every other up to this length. Longer vectors are sorted."""


def where_true(mask: Value) -> Value:
    """Return the flat indices at which a mask is true."""
    return mask.reshape([-1]).apply("NonZero").squeeze(0)


def ascending(x: Value) -> list[Value]:
    """Return the sorted last axis, and its order. Equal elements stay in theirs."""
    if x.shape[-1] in (0, 1):
        return [x, x.builder.full(x.sizes, 0, np.int64)]
    return x.builder.ops("TopK", [x, x.builder.vector([x.size(-1)])], {"axis": x.rank - 1, "largest": 0}, 2)


def inverted(order: Value) -> Value:
    """Return the inverse of a permutation."""
    return order.apply("ScatterElements", order, order.builder.arange(order.size(0)).cast(order.dtype))


def first_occurrences(x: Value) -> tuple[Value, Value, Value]:
    """Return where each value first stands in a vector, which of them each element is, and how often each occurs."""
    b, n = x.builder, x.size(0)
    place = b.arange(n).cast(np.int32)
    if x.sized_by_data or (isinstance(n, int) and n > MOST_COMPARED):
        ranked, order = x.top_k(n)  # Equal elements stay in their order.
        starts = place.eq(0) | ~ranked.eq(ranked.gather((place - 1).maximum(0)))
        heads, run = where_true(starts), starts.cast(np.int32).cumsum() - 1
        first = place.apply("ScatterElements", order, order.gather(heads).gather(run).cast(np.int32))
        lengths = heads.slice(0, 1).pad_axis(0, 0, 1, b.scalar(n)).slice(0, 0, heads.size(0)) - heads
        times = place.apply("ScatterElements", order, lengths.gather(run).cast(np.int32))
    else:
        same = x.unsqueeze(1).eq(x) | place.unsqueeze(1).eq(place)  # NaN equals nothing.
        first, times = same.where(place, place.unsqueeze(1)).reduce("Min", 1), same.cast(np.int32).reduce("Sum", 1)
    kept = where_true(first.eq(place))
    return kept, (first.eq(place).cast(np.int32).cumsum() - 1).gather(first), times.gather(kept)
