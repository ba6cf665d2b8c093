"""Combine rows that share an index. TensorRT has neither a reducing scatter nor a long sort, so both are built here."""

from __future__ import annotations

from typing import Any

import numpy as np

from rewrites.core.sizes import product
from rewrites.core.values import Size, Value

LARGEST_MASK = 1 << 22
"""Up to this many elements, every row is simply compared with every index."""
OPEN_BITS = 24
"""An open number of rows is taken to be below 2**24, and an open number of indices below 2**31."""
REDUCTIONS = {"Add": "Sum", "Mul": "Prod", "Max": "Max", "Min": "Min"}


def combine_rows(rows: Value, index: Value, size: Size, kind: str, neutral: Any) -> Value:
    """result[i] is `kind` over the rows[j] with index[j] == i, or `neutral`. Indices outside 0..size are dropped."""
    b, index = rows.builder, index.cast(np.int64)
    work = product([*rows.shape, size]) if isinstance(size, int) else None
    if isinstance(work, int) and work <= LARGEST_MASK:
        chosen = b.arange(size).unsqueeze(1).eq(index).unsqueeze(2)
        return chosen.where(rows, neutral).reduce(REDUCTIONS[kind], 1)

    keys = ((index >= 0) & (index < size)).where(index, size).cast(np.int32)
    order = stable_order(keys, size.bit_length() if isinstance(size, int) else 31)
    keys, rows, n = keys.gather(order), rows.gather(order), rows.size(0)
    place = b.arange(n)
    longest = int(np.unique(keys.const, return_counts=True)[1].max()) if keys.const is not None else n
    for power in range(
        (longest - 1).bit_length() if isinstance(longest, int) else OPEN_BITS
    ):  # A scan within each run.
        earlier = (place - (1 << power)).maximum(0)
        in_run = (place >= 1 << power) & keys.gather(earlier).eq(keys)
        rows = in_run.unsqueeze(1).where(rows.apply(kind, rows.gather(earlier)), rows)
    is_last = place.eq(n - 1) | ~keys.gather((place + 1).minimum(n - 1)).eq(keys)
    target = is_last.where(keys.cast(np.int64), size).unsqueeze(1)
    return b.full([size + 1, rows.size(1)], neutral, rows.dtype).apply("ScatterND", target, rows).slice(0, 0, size)


def stable_order(keys: Value, bits: int) -> Value:
    """The permutation that sorts a vector of non-negative int32 keys: a radix sort, one bit a pass."""
    b = keys.builder
    if keys.const is not None:
        return b.constant(np.argsort(keys.const, kind="stable"))
    place = order = b.arange(keys.size(0)).cast(np.int32)
    for power in range(bits):
        shifted = keys.gather(order) / (1 << power)
        bit = shifted - shifted / 2 * 2
        ones = bit.cumsum()
        zeros = (1 - bit).reduce("Sum")
        order = order.apply("ScatterElements", bit.eq(0).where(place - ones, zeros + ones - 1), order)
    return order
