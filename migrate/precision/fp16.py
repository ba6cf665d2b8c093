"""Choose the fp32 islands of an fp16 graph from measured ranges and errors."""

from __future__ import annotations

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

COSTLY = "costs too much of the tolerance in fp16"
CAREFUL = 0.3
"""On a style net, an H100's errors were more than twice the simulated ones."""


@dataclass
class Halved:
    graph: Graph
    record: Record
    layers: int
    lowered_layers: int
    """Of the convolutions and matrix products."""
    kept: set[str]


def halve(graph: Graph, trials: Trials) -> Halved:
    reasons = islands(graph, _peaks(graph, trials))
    by_rule = {name for names in reasons.values() for name in names}
    kept = set(by_rule)
    for budget in (BUDGET, BUDGET / 2, 0.0):
        for _ in range(len(trials.samples)):  # Mending the worst sample usually mends the others.
            found = trials.errors(simulate_half(graph, kept))
            if max(found) <= budget or not (names := [node.y.name for node in half_nodes(graph, kept)]):
                break
            kept |= sensitive(names, partial(_error, graph, trials.on_worst(found), kept), budget)
        # A search stops at the first choice that passes, and may have been lucky in its rounding.
        if kept == by_rule or max(trials.errors(to_half(graph, kept))) <= (1 + BUDGET) / 2:
            break
    reasons[COSTLY] = sorted(kept - by_rule)
    lowered, possible = half_nodes(graph, kept), {node.y.name for node in half_nodes(graph)}
    counts = {reason: number for reason, names in reasons.items() if (number := len(possible.intersection(names)))}
    return Halved(
        to_half(graph, kept),
        Record("to_half", len(lowered), counts),
        sum(node.op in HEAVY and node.y.dtype == np.float32 for node in graph.walk()),
        sum(node.op in HEAVY for node in lowered),
        kept,
    )


def careful(graph: Graph, trials: Trials, halved: Halved) -> Graph | None:
    """With more islands, for a GPU whose errors are larger than the simulated ones. None if those are small."""
    found = trials.errors(simulate_half(graph, halved.kept))
    if max(found) <= CAREFUL:
        return None
    kept = halved.kept | {node.y.name for node in graph.walk() if node.op.endswith("Normalization")}
    names = [node.y.name for node in half_nodes(graph, kept)]
    kept |= sensitive(names, partial(_error, graph, trials.on_worst(found), kept), CAREFUL)
    return to_half(graph, kept) if any(node.op in HEAVY for node in half_nodes(graph, kept)) else None


def _error(graph: Graph, trials: Trials, kept: set[str], more: set[str]) -> float:
    return trials.errors(simulate_half(graph, kept | more))[0]


def _peaks(graph: Graph, trials: Trials) -> dict[str, float]:
    peaks: dict[str, float] = {}
    measuring = measure.measuring(graph, measure.peak)
    for outputs in trials.outputs(measuring) if measuring.outputs else ():
        for name, value in outputs.items():
            name = name.removeprefix(measure.PREFIX)
            peaks[name] = max(peaks.get(name, 0.0), float(np.nan_to_num(value, posinf=0, neginf=0)))
    return peaks
