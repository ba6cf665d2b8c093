"""Find the few nodes that cost a low precision most of its error."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise

Names = frozenset[str]
MOST_TRIALS = 36
BRANCHES = 4
AIM, CLOSE = 0.92, 0.8
"""A guess aims at this share of the budget, and one that passes with at least that share is taken."""
MOST_REFINEMENTS, STEEPEST, STUCK = 2, 6.0, 0.9


def largest(shares: Mapping[str, float], error: Callable[[Names], float], budget: float) -> Names:
    """Return the nodes with the largest shares of the squared error, as few as bring `error` within the budget.

    The shares predict how many it takes, and each trial corrects the prediction.
    """
    names = sorted(shares, key=lambda name: -shares[name])
    left = [*accumulate((shares[name] for name in reversed(names)), initial=0.0)][::-1]
    failing, passing, count, refinements = -1, len(names), 0, 0
    first, power, seen = 0.0, 2.0, list[float]()
    while passing - failing > 1:
        if (found := error(Names(names[:count]))) <= budget:
            passing = count
        else:
            failing = count
        seen.append(found)
        is_stuck = passing == len(names) and len(seen) > 2 and found > STUCK * seen[-3]
        if is_stuck and error(Names(names)) > budget:  # What is left is the noise of fp32 itself.
            break
        refinements += passing < len(names)
        if refinements > MOST_REFINEMENTS or CLOSE * budget <= found <= budget:
            break
        first = first or found
        if 0 < found < first < math.inf and left[count]:  # The shares left follow this power of the error.
            power = min(math.log(left[count] / left[0]) / math.log(found / first), STEEPEST)
        allowed = left[count] * (AIM * budget / found) ** power if found else math.inf
        guess = next(number for number, rest in enumerate(left) if rest <= allowed)
        count = guess if failing < guess < passing else (failing + passing + 1) // 2
    return Names(names[:passing])


def sensitive(names: Sequence[str], error: Callable[[Names], float], budget: float) -> Names:
    """Return the nodes to leave in fp32, so that `error` of the rest is within the budget: at worst, all of them.

    `error` takes the nodes that are left out. Rounding errors are nearly independent, so each run of consecutive nodes
    is measured alone, the worst run is split and measured again, and runs are then left out from the worst down.
    """
    everything = Names(names)
    if not names or error(Names()) <= budget:
        return Names()
    runs, singles, trials = [(-math.inf, 0, len(names))], [], 0
    while runs and trials < MOST_TRIALS:
        negated, start, stop = heapq.heappop(runs)
        if stop - start == 1:
            singles.append((negated, start, stop))
        else:
            edges = sorted({start + (stop - start) * part // BRANCHES for part in range(BRANCHES + 1)})
            for low, high in pairwise(edges):
                heapq.heappush(runs, (-error(everything.difference(names[low:high])), low, high))
                trials += 1
        if math.hypot(*(run[0] for run in runs)) < 0.7 * budget:
            break
    ranked = sorted(singles + runs)
    count = next(n for n in range(1, len(ranked) + 1) if math.hypot(*(run[0] for run in ranked[n:])) <= budget)
    while count < len(ranked):
        left_out = Names(name for _, start, stop in ranked[:count] for name in names[start:stop])
        if error(left_out) <= budget:
            return left_out
        count += (count + 2) // 3
    return everything
