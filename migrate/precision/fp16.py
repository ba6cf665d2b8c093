"""Choose the fp32 islands of an fp16 graph from measured ranges and errors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from migrate.precision.trials import BUDGET, Trials
from rewrites.core.graph import Graph
from rewrites.driver import Record
from rewrites.precision import measure
from rewrites.precision.half import HEAVY, half_nodes, simulate_half, to_half
from rewrites.precision.islands import islands
from rewrites.precision.search import sensitive
from rewrites.precision.sums import can_be_precise

COSTLY = "costs too much of the tolerance in fp16"
CAREFUL = 0.3
"""The largest of many errors varies from one rounding to another, and the GPU's is not the simulated one."""


@dataclass
class Halved:
    graph: Graph
    record: Record
    layers: int
    lowered_layers: int
    """Of the convolutions and matrix products."""
    kept: set[str]
    error: float
    """Without islands for the tolerance's sake, as a share of it."""


def halve(graph: Graph, trials: Trials) -> Halved:
    reasons = islands(graph, _peaks(graph, trials))
    by_rule = {name for names in reasons.values() for name in names}
    kept, precise = set(by_rule), set[str]()
    if (error := max(trials.errors(simulate_half(graph, kept)))) > BUDGET:
        precise = _long_sums(graph, kept)  # They cost less time than islands do.
        for budget in (BUDGET, BUDGET / 2, 0.0):
            kept = _with_islands(graph, trials, kept, precise, budget)
            # A search stops at the first choice that passes, and may have been lucky in its rounding.
            if max(trials.errors(to_half(graph, kept, precise))) <= (1 + BUDGET) / 2:
                break
        precise = _needed(graph, trials, kept, _long_sums(graph, kept))
    reasons[COSTLY] = sorted(kept - by_rule)
    lowered, possible = half_nodes(graph, kept), {node.y.name for node in half_nodes(graph)}
    counts = {reason: number for reason, names in reasons.items() if (number := len(possible.intersection(names)))}
    return Halved(
        to_half(graph, kept, precise),
        Record("to_half", len(lowered), counts),
        sum(node.op in HEAVY and node.y.dtype == np.float32 for node in graph.walk()),
        sum(node.op in HEAVY for node in lowered),
        kept,
        error,
    )


def careful(graph: Graph, trials: Trials, halved: Halved) -> Graph | None:
    """With more islands, for a GPU whose errors are larger than the simulated ones. None if those are small."""
    if halved.error <= CAREFUL:
        return None
    precise = _long_sums(graph, halved.kept)
    return to_half(graph, _with_islands(graph, trials, halved.kept, precise, CAREFUL), precise)


def _long_sums(graph: Graph, kept: set[str]) -> set[str]:
    return {node.y.name for node in half_nodes(graph, kept) if can_be_precise(node)}


def _needed(graph: Graph, trials: Trials, kept: set[str], sums: set[str]) -> set[str]:
    """Those of the long sums that must be precise, if all of them together are enough."""
    floor = max(found := trials.errors(simulate_half(graph, kept, sums)))
    if not sums or floor >= BUDGET:
        return sums

    def excess(precise: set[str]) -> float:
        return math.sqrt(max(_error(graph, trials.on_worst(found), kept, precise, set()) ** 2 - floor**2, 0))

    names = [node.y.name for node in graph.walk() if node.y.name in sums]
    chosen = sensitive(names, excess, math.sqrt(BUDGET**2 - floor**2))
    return chosen if chosen == sums or max(trials.errors(simulate_half(graph, kept, chosen))) <= BUDGET else sums


def _with_islands(graph: Graph, trials: Trials, kept: set[str], precise: set[str], budget: float) -> set[str]:
    for _ in range(len(trials.samples)):  # Mending the worst sample usually mends the others.
        found = trials.errors(simulate_half(graph, kept, precise))
        if max(found) <= budget or not (names := [node.y.name for node in half_nodes(graph, kept)]):
            break
        kept = kept | sensitive(names, partial(_error, graph, trials.on_worst(found), kept, precise), budget)
    return kept


def _error(graph: Graph, trials: Trials, kept: set[str], precise: set[str], more: set[str]) -> float:
    return trials.errors(simulate_half(graph, kept | more, precise))[0]


def _peaks(graph: Graph, trials: Trials) -> dict[str, float]:
    peaks: dict[str, float] = {}
    measuring = measure.measuring(graph, measure.peak)
    for outputs in trials.outputs(measuring) if measuring.outputs else ():
        for name, value in outputs.items():
            name = name.removeprefix(measure.PREFIX)
            peaks[name] = max(peaks.get(name, 0.0), float(np.nan_to_num(value, posinf=0, neginf=0)))
    return peaks
