"""Greedy suppression of a short, sorted list without a Loop, so that the engine fits a CUDA graph.

Of a few boxes in a row, greedy suppression keeps the subset that is free of overlaps and, read as a binary number with
the best box first, is the largest. So a block of boxes is decided at once, by trying all its subsets.
"""

from __future__ import annotations

import math

import numpy as np

from rewrites.ir.values import Value

MOST_BOXES = 256
WIDTHS = range(10, 5, -1)
MOST_TERMS = 1 << 23
"""For the test of every subset against every pair of its block, in all blocks of all groups."""


def block_width(groups: int, n: int) -> int | None:
    """Return how many boxes to decide at once, or None if a Loop is cheaper."""
    for width in (min(width, n) for width in WIDTHS) if n <= MOST_BOXES else ():
        if groups * math.ceil(n / width) * 2**width * math.comb(width, 2) <= MOST_TERMS:
            return width
    return None


def survivors(overlapping: Value, valid: Value, width: int) -> Value:
    """Return which boxes are kept, given [G, n, n] and [G, n] of booleans. The best box comes first."""
    b, n = valid.builder, valid.fixed(1)
    if n == 1:
        return valid
    covers = (overlapping & np.triu(np.ones((1, n, n), bool), 1)).cast(np.float32)
    # The last block may begin with boxes that are decided. Those that are still alive stay so.
    starts = np.minimum(np.arange(0, n, width), n - width)
    numbers, (first, second) = np.arange(2**width), np.triu_indices(width, 1)
    members = (numbers >> np.arange(width)[::-1, None] & 1).astype(np.float32)
    pairs = covers.reshape([-1, n * n]).gather((starts[:, None] + first) * n + starts[:, None] + second, 1)
    clashes = (pairs.unsqueeze(3) * (members[first] * members[second])[None, None]).reduce("Max", 2) > 0
    worth = clashes.where(0, b.constant(numbers[None, None], np.float32))
    dead, subsets = (~valid).cast(np.float32), b.constant(members.T.copy())
    for block, start in enumerate(starts.tolist()):
        has_dead = (dead.slice(1, start, start + width).unsqueeze(2) * members[None]).reduce("Max", 1) > 0
        best = has_dead.where(0, worth.slice(1, block, block + 1).squeeze(1)).reduce("Max", 1)
        kept = subsets.gather(best.cast(np.int32)).unsqueeze(2)
        dead = dead.maximum((kept * covers.slice(1, start, start + width)).reduce("Max", 1))
    return dead < 1
