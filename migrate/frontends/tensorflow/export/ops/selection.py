"""Ops whose results have a size that depends on the data. `rewrites.legalise.bounded` later pads those to a bound."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from migrate.frontends.tensorflow.export.ops.scatter import KINDS, neutral
from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.distinct import first_occurrences, where_true
from rewrites.ir.segments import combine_rows
from rewrites.ir.values import Size, Value, count, fixed_size, larger

LIMITS = "The result is padded to its upper bound."


@lowers("Where", LIMITS)
def where(op: Op, condition: Value) -> Value:
    return condition.apply("NonZero").transpose([1, 0])


@lowers("DynamicPartition", LIMITS)
def partition(op: Op, x: Value, owners: Value) -> list[Value]:
    rows = x.reshape([count(x.sizes[: owners.rank]), *x.sizes[owners.rank :]])
    return [rows.gather(where_true(owners.eq(part))) for part in range(op["num_partitions"])]


@lowers(
    "DynamicStitch ParallelDynamicStitch",
    "Run-time indices must be below their total number. The result is then padded to that.",
)
def stitch(op: Op, *operands: Value) -> Value:
    places, parts = operands[: op["N"]], operands[op["N"] :]
    if (joined := _from_one_table(places, parts)) is not None:
        return joined
    rest = parts[0].sizes[places[0].rank :]
    index = op.b.concat([place.reshape([-1]) for place in places]).cast(np.int64)
    rows = op.b.concat([part.reshape([-1, *rest]) for part in parts])
    sources = {_partitioned(place, part) for part, place in enumerate(places)}
    if len(sources) == 1 and (source := sources.pop()) is not None and _counts_up(source[0]):  # Each place comes once.
        return op.b.full([index.size(0), *rest], 0, rows.dtype).apply("ScatterND", index.unsqueeze(1), rows)
    size = functools.reduce(larger, map(_reach, places))
    size = size.minimum(index.size(0)) if isinstance(size, Value) and size.from_data else size
    numbers = op.b.arange(index.size(0)).cast(np.int32).unsqueeze(1) + 1
    last = combine_rows(numbers, index, size, "Max", 0).squeeze(1)  # Of equal indices, the last one wins.
    return rows.pad_axis(0, 1, 0).gather(last)


def _reach(indices: Value) -> Size:
    """Give the largest index plus one. That of a range follows from its ends, and so stays a size."""
    b, steps = indices.builder, (indices if (cast := indices.made_by("Cast")) is None else cast.x).made_by("Range")
    if steps is not None and steps.inputs[2].never_negative:
        return fixed_size(b.scalar(steps.x) + b.scalar(steps.inputs[2]) * (indices.size(0) - 1) + 1)
    return 0 if 0 in indices.shape else larger(b.scalar(indices.reduce("Max")) + 1, 0)


def _partitioned(value: Value, part: int) -> tuple[Value, Value] | None:
    """Return (x, owners) if the tensor is this part of a DynamicPartition of the vector x."""
    gather = value.made_by("Gather")
    inner = None if gather is None or gather.x.rank != 1 else gather.inputs[1]
    for kind in ("Squeeze", "NonZero"):
        inner = None if inner is None or (node := inner.made_by(kind)) is None else node.x
    test = None if inner is None else inner.made_by("Equal")
    if gather is None or test is None or test.inputs[1].const is None or test.inputs[1].ints() != [part]:
        return None
    return gather.x, test.x


def _from_one_table(places: Sequence[Value], parts: Sequence[Value]) -> Value | None:
    """Rewrite a lookup in a sharded embedding as one lookup in the joined shards. There may be hundreds."""
    tables, sources = [], set()
    for index, (place, part) in enumerate(zip(places, parts, strict=True)):
        lookup = part.made_by("Gather")
        if lookup is None or lookup.x.const is None or lookup.attrs.get("axis", 0):
            return None
        tables.append(lookup.x.const)
        sources.add((_partitioned(place, index), _partitioned(lookup.inputs[1], index)))
    positions, ids = sources.pop()
    if sources or positions is None or ids is None or positions[1] is not ids[1] or not _counts_up(positions[0]):
        return None
    starts = ids[0].builder.constant(np.cumsum([0, *map(len, tables[:-1])]), np.int64)
    return parts[0].like(np.concatenate(tables)).gather(starts.gather(ids[1]) + ids[0].cast(np.int64))


def _counts_up(vector: Value) -> bool:
    if vector.const is not None:
        return np.array_equal(vector.const, np.arange(vector.const.size))
    node = (vector if (cast := vector.made_by("Cast")) is None else cast.x).made_by("Range")
    return node is not None and [v.ints() for v in node.inputs[::2] if v.const is not None] == [[0], [1]]


@lowers("Unique UniqueWithCounts", f"{LIMITS} Where the input has a range of lengths, memory grows with their square.")
def unique(op: Op, x: Value) -> list[Value]:
    kept, number, times = first_occurrences(x)
    results = [x.gather(kept), number.cast(op.dtype(1)), times.cast(op.dtype(1))]
    return results[: len(op.node.output_types)]


@lowers(
    "SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd",
    "The ids must be constant or have a bound, as tf.minimum gives.",
)
def sorted_segments(op: Op, x: Value, ids: Value) -> Value:
    kind, size = op.type.removeprefix("Segment"), fixed_size(op.b.scalar(ids.reduce("Max")) + 1)
    rows = x.reshape([x.size(0), count(x.sizes[1:])])
    members = combine_rows(op.b.full([x.size(0), 1], 1, x.dtype), ids, size, "Add", 0)
    join = KINDS.get(kind, "Add")
    y = (members > 0).where(combine_rows(rows, ids, size, join, neutral(join, x)), int(kind == "Prod"))
    return (y / members.maximum(1) if kind == "Mean" else y).reshape([size, *x.sizes[1:]])


@lowers("CTCGreedyDecoder", LIMITS)
def greedy_decode(op: Op, logits: Value, lengths: Value) -> list[Value]:
    blank = op["blank_index"] % logits.fixed(2, "the number of classes")
    best = logits.apply("ArgMax", axis=2, keepdims=0).transpose([1, 0])
    running = op.b.arange(best.size(1)) < lengths.cast(np.int64).unsqueeze(1)
    kept = running & ~best.eq(blank)
    if op["merge_repeated"]:
        kept &= ~best.eq(best.pad_axis(1, 1, 0, -1).slice(1, 0, best.size(1)))
    ones, places = kept.cast(np.int32), where_true(kept)
    column = (ones.cumsum(1) - 1).cast(np.int64).reshape([-1]).gather(places)
    shape = op.b.vector([best.size(0), ones.reduce("Sum", 1).reduce("Max")])
    cost = running.where(-logits.reduce("Max", 2).transpose([1, 0]), 0).reduce("Sum", 1, True)
    return [op.b.stack([places / best.size(1), column], 1), best.reshape([-1]).gather(places), shape, cost]
