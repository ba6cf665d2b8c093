"""Lookup tables and searches in sorted tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from migrate.frontends.tensorflow.export.registry import Op, lowers
from migrate.frontends.tensorflow.export.traced import Table, to_array
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Value


@lowers(
    "HashTableV2 HashTable", "Keys and values must be numbers, and stored in the graph.", any_input=True, cheap=True
)
def table(op: Op, keys: Any, values: Any) -> Table:
    key_array, value_array = to_array(keys), to_array(values)
    if key_array is None or value_array is None or "O" in (key_array.dtype.kind, value_array.dtype.kind):
        raise UnsupportedError("an engine's tables hold only numbers that are stored in the graph")
    order = np.argsort(key_array)
    return Table(key_array[order], value_array[order])


def count_below(ordered: Value, queries: Value, or_equal: bool) -> Value:
    """Find each row of `queries` in the same row of `ordered`, by binary search."""
    size = ordered.size(1)
    found = ordered.builder.full(queries.sizes, 0, np.int64)
    for power in reversed(range(size.bit_length() if isinstance(size, int) else 31)):
        ahead = found + (1 << power)
        there = ordered.apply("GatherElements", ahead.minimum(size) - 1, axis=1)
        found = ((ahead <= size) & (~(queries < there) if or_equal else there < queries)).where(ahead, found)
    return found


@lowers("LookupTableFindV2 LookupTableFind", any_input=True, cheap=True)
def find(op: Op, contents: Table, queries: Any, default: Any) -> Value:
    if not isinstance(queries, Value):
        raise UnsupportedError("an engine cannot look up strings")
    if not len(contents.keys):
        return default.expand(queries.sizes)
    keys = op.b.constant(contents.keys)
    below = count_below(keys.unsqueeze(0), queries.reshape([1, -1]), False)
    place = below.minimum(len(contents.keys) - 1).reshape(queries.sizes)
    return keys.gather(place).eq(queries).where(op.b.constant(contents.values).gather(place), default)


@lowers("LookupTableSizeV2 LookupTableSize", any_input=True, cheap=True)
def table_size(op: Op, contents: Table) -> Value:
    return op.b.scalar(len(contents.keys))


@lowers("LowerBound UpperBound")
def search_sorted(op: Op, ordered: Value, queries: Value) -> Value:
    return count_below(ordered, queries, op.type == "UpperBound").cast(op.dtype())


@lowers("Bucketize")
def bucketize(op: Op, x: Value) -> Value:
    edges = op.b.constant([op["boundaries"]], np.float32)
    return count_below(edges, x.cast(np.float32).reshape([1, -1]), True).reshape(x.sizes).cast(np.int32)
