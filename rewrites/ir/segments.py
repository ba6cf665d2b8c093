"""Combine rows that share an index. TensorRT has no scatter that reduces, so one is built here."""

from __future__ import annotations

from typing import Any

import numpy as np

from rewrites.ir.sizes import product
from rewrites.ir.values import Size, Value, fixed_size, larger, smaller

LARGEST_TABLE = 1 << 22
"""Elements that may be spent on making the work parallel."""
REDUCTIONS = {"Add": "Sum", "Mul": "Prod", "Max": "Max", "Min": "Min"}


def combine_rows(rows: Value, index: Value, size: Size, kind: str, neutral: Any) -> Value:
    """Reduce by `kind` the rows[j] with index[j] == i into result[i], from `neutral`. Drop indices outside 0..size."""
    b, index, size = rows.builder, index.cast(np.int64), fixed_size(size)
    if index.const is not None and isinstance(size, int) and (owners := _owners(index.const, size)) is not None:
        return rows.pad_axis(0, 0, 1, neutral).gather(owners).reduce(REDUCTIONS[kind], 1)
    work = product([*rows.shape, size]) if isinstance(size, int) else None
    if isinstance(work, int) and work <= LARGEST_TABLE:
        chosen = b.arange(size).unsqueeze(1).eq(index).unsqueeze(2)
        return chosen.where(rows, neutral).reduce(REDUCTIONS[kind], 1)
    return _in_rounds(rows, index, size, kind, neutral)


def occurrences(index: Value, size: Size) -> Value:
    """Count, in int32, how often each number below `size` stands in a vector."""
    return combine_rows(index.builder.full([index.size(0), 1], 1, np.int32), index, size, "Add", 0).squeeze(1)


def _owners(index: np.ndarray, size: int) -> np.ndarray | None:
    """Return a table of the rows of each index, padded with len(index), or None if it would be mostly padding."""
    rows = np.flatnonzero((index >= 0) & (index < size))
    rows = rows[np.argsort(index[rows], kind="stable")]
    place = np.arange(len(rows)) - np.searchsorted(index[rows], index[rows])
    most = int(place.max(initial=0)) + 1
    if most > 1 and size * most > max(8 * len(index), 1 << 14):
        return None
    owners = np.full((size, most), len(index))
    owners[index[rows], place] = rows
    return owners


def _in_rounds(rows: Value, index: Value, size: Size, kind: str, neutral: Any) -> Value:
    """Combine rows in a loop: each writes its number into its slot, one wins, and the others try again.

    Distinct indices take one round. Each index has several slots, so that even a histogram takes few.
    """
    b, (n, width) = rows.builder, rows.sizes
    if any(isinstance(part, Value) and part.from_data for part in (size, width)):
        lanes: Size = 8
    else:
        most = 256 if isinstance(n, Value) and n.from_data else n
        lanes = larger(smaller(fixed_size(LARGEST_TABLE // larger(size * width, 1)), most), 1)
    number, slots = b.arange(n), size * lanes
    slot = ((index >= 0) & (index < size)).where(index * lanes + number % lanes, slots)
    nobody = b.full([slots + 1], 0, np.int32)
    ticket, padded = number.cast(np.int32) + 1, rows.pad_axis(0, 1, 0, neutral)

    def one_round(slot: Value) -> tuple[Value, Value]:
        """Return where the rows wait afterwards, and what each slot has gained. Finished rows wait in a spare slot."""
        winner = nobody.apply("ScatterElements", slot, ticket)
        return winner.gather(slot).eq(ticket).where(slots, slot), padded.gather(winner.slice(0, 0, slots))

    def step(_: Value, state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        waiting, gained = one_round(state[0])
        return (waiting < slots).any(), [waiting, state[1].apply(kind, gained)], []

    first = one_round(slot)
    table = b.loop(None, first, step, (first[0] < slots).any())[1]
    return table.reshape([size, lanes, width]).reduce(REDUCTIONS[kind], 1)
