"""Choose the fp32 islands of an fp16 graph from measured ranges and errors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from migrate.pipeline.precision.trials import BUDGET, LAST_CHECK, WIDE_PROBE_WEIGHT, WIDE_WEIGHT, Trials, WideSample
from migrate.samples.sampler import Span
from migrate.validation.arrays import Tensors, Tolerance
from migrate.validation.compare import Sample
from rewrites.driver import Record
from rewrites.ir.graph import Graph
from rewrites.precision import measure
from rewrites.precision.half import HEAVY, half_nodes, simulate_half, to_half, with_roundings
from rewrites.precision.islands import islands
from rewrites.precision.saturation import saturates
from rewrites.precision.search import Names, largest, sensitive
from rewrites.precision.sensitivity import error_shares
from rewrites.precision.sums import can_be_precise, gain_of_precision

COSTLY = "costs too much of the tolerance in fp16"
PRECISE_OPS = ("Conv", "MatMul")
FEW_LAYERS = 4
"""A model of no more layers gains little from fp16, and may keep them all in fp32 for a range that saturates it."""
ANY_FINITE = Tolerance(1e9, 1e9, 1, 1)
FEWEST_LEFT = 0.02
"""Once the nodes in fp16 have less of the measured error than this, their shares are measured again."""
CAREFUL = 0.3
"""The largest of many errors varies from one rounding to another, and the GPU's is not the simulated one."""


@dataclass(frozen=True)
class Halved:
    graph: Graph
    record: Record
    layers: int
    lowered_layers: int
    """Of the convolutions and matrix products."""
    kept: Names
    costly: Names
    """Those of `kept` that no rule keeps in fp32."""
    long_sums: Names
    """The fp16 nodes that can be given a precise sum."""
    error: float
    """Without islands for the tolerance's sake, as a share of it."""
    search: _Search
    trials: Trials
    """With those samples of the wider ranges that leave a GPU its share of the tolerance."""
    held: Sequence[Span]
    saturated: Sequence[Span]
    """The wider ranges on which the graph is within the tolerance, and those on which it only does not overflow."""
    results: Sequence[tuple[Sample, Tensors]]
    """What the graph has given with its roundings, if the search ran it."""


def halve(graph: Graph, trials: Trials, wider: Sequence[WideSample] = (), ops: Sequence[str] = PRECISE_OPS) -> Halved:
    """Choose islands that hold on the samples of `trials` and of the `wider` ranges. `ops` may get precise sums."""
    measured = _peaks(graph, trials.on([*trials.samples, *wider]))
    usual = _largest(measured[: len(trials.samples)])
    reasons = islands(graph, usual, _largest(measured))
    plain, saturating = list[WideSample](), list[WideSample]()
    for sample, peaks in zip(wider, measured[len(trials.samples) :], strict=True):
        (saturating if saturates(graph, peaks, usual) else plain).append(sample)
    search, main = _Search(graph, ops), trials.on([*trials.samples, *plain])
    by_rule = Names(name for names in reasons.values() for name in names)
    kept, precise = search.within_tolerance(main, by_rule)
    if saturating:
        kept = search.for_saturation(trials.on(saturating), main, kept, precise)

    def within(limit: float, samples: Sequence[WideSample]) -> list[WideSample]:
        found = search.errors(trials.on(samples), kept, precise)
        return [sample for sample, error in zip(samples, found, strict=True) if error <= limit]

    missed = {sample.span for sample in saturating} - {sample.span for sample in within(BUDGET, saturating)}
    with_room = within(BUDGET * (WIDE_PROBE_WEIGHT if trials.samples[0].probes else WIDE_WEIGHT), plain)
    reasons[COSTLY] = sorted(kept - by_rule)
    lowered, possible = half_nodes(graph, kept), {node.y.name for node in half_nodes(graph)}
    counts = {reason: number for reason, names in reasons.items() if (number := len(possible.intersection(names)))}
    return Halved(
        to_half(graph, kept, precise),
        Record("to_half", len(lowered), counts),
        sum(node.op in HEAVY and node.y.dtype == np.float32 for node in graph.walk()),
        sum(node.op in HEAVY for node in lowered),
        kept,
        kept - by_rule,
        search.long_sums(kept),
        max(search.errors(main, by_rule, Names())),
        search,
        trials.on([*trials.samples, *with_room]),
        sorted({sample.span for sample in wider} - missed),
        sorted(missed),
        search.results.pop((kept, precise), ()),
    )


def has_only_costly_islands(graph: Graph, halved: Halved) -> bool:
    """Tell whether some layers stay in fp32, and all of them only for the tolerance's sake.

    TF32 has fp16's digits, but adds up in fp32. So it may do for those, and never for a layer that carries integers.
    """
    layers = {node.y.name for node in graph.walk() if node.op in HEAVY} & halved.kept
    return bool(layers) and layers <= halved.costly


def careful(graph: Graph, halved: Halved) -> Graph | None:
    """Return the graph with more islands, for a GPU that errs more than the simulation. None if that errs little."""
    if halved.error <= CAREFUL:
        return None
    kept = halved.search.with_islands(halved.trials, halved.kept, halved.long_sums, CAREFUL)
    return to_half(graph, kept, halved.long_sums)


class _Search:
    """Tries choices of islands (`kept`) and of precise sums. No choice is simulated twice on one sample."""

    def __init__(self, graph: Graph, precise_ops: Sequence[str] = ()) -> None:
        self.graph, self.precise_ops = graph, precise_ops
        self.known: dict[tuple[Names, Names, Tolerance], dict[int, float]] = {}
        self.worst: Sample | None = None
        self.shares: dict[Span | None, dict[str, float] | None] = {}
        """Each node's share of the error with precise sums, for the samples of a wider range and for the others."""
        self.results: dict[tuple[Names, Names], Sequence[tuple[Sample, Tensors]]] = {}

    def long_sums(self, kept: Names) -> Names:
        return Names(n.y.name for n in half_nodes(self.graph, kept) if n.op in self.precise_ops and can_be_precise(n))

    def errors(self, trials: Trials, kept: Names, precise: Names) -> list[float]:
        known = self.known.setdefault((kept, precise - kept, trials.criteria.tolerance), {})
        if new := [sample for sample in trials.samples if id(sample) not in known]:
            found = trials.on(new).errors(simulate_half(self.graph, kept, precise))
            known.update(zip(map(id, new), found, strict=True))
        return [known[id(sample)] for sample in trials.samples]

    def failing(self, trials: Trials, kept: Names, precise: Names, budget: float) -> Trials | None:
        """Return the worst sample, if one is beyond the budget. The one that failed last usually fails again."""
        suspect = trials.on([sample for sample in trials.samples if sample is self.worst])
        if suspect.samples and self.errors(suspect, kept, precise)[0] > budget:
            return suspect
        if max(found := self.errors(trials, kept, precise)) <= budget:
            return None
        (self.worst,) = (worst := trials.on_worst(found)).samples
        return worst

    def within_tolerance(self, trials: Trials, kept: Names) -> tuple[Names, Names]:
        """Return the islands and the precise sums that bring every sample within the budget."""
        if self.failing(trials, kept, Names(), BUDGET) is None:
            return kept, Names()
        precise = self.long_sums(kept)  # They cost less time than islands do.
        for budget in (BUDGET, BUDGET / 2, 0.0):
            kept = self.with_islands(trials, kept, precise, budget)
            sums = self.long_sums(kept)
            for chosen in dict.fromkeys([self._needed(trials, kept, sums), sums]):
                # A search stops at the first choice that passes, and may have been lucky in its rounding.
                outputs = list(trials.outputs(with_roundings(to_half(self.graph, kept, chosen))))
                if max(trials.errors_of(outputs)) <= LAST_CHECK:
                    self.results[kept, chosen] = list(zip(trials.samples, outputs, strict=True))
                    return kept, chosen
        return kept, sums

    def with_islands(self, trials: Trials, kept: Names, precise: Names, budget: float) -> Names:
        for _ in range(len(trials.samples)):  # Mending the worst sample usually mends the others.
            worst = self.failing(trials, kept, precise, budget)
            if worst is None or not (names := [node.y.name for node in half_nodes(self.graph, kept)]):
                break
            shares = self._shares(worst, kept, precise) if budget else None
            kept = kept | _costly(dict.fromkeys(names, 1.0), shares, partial(self._error, worst, kept, precise), budget)
        return kept

    def _shares(self, one: Trials, kept: Names, precise: Names) -> dict[str, float] | None:
        """Measure the shares once for each range. They only rank the nodes, and trials decide."""
        span = sample.span if isinstance(sample := one.samples[0], WideSample) else None
        names = {node.y.name for node in half_nodes(self.graph, kept)}
        earlier = self.shares.get(span) or {}
        if not names <= earlier.keys() or sum(earlier[name] for name in names) < FEWEST_LEFT:
            self.shares[span] = error_shares(self.graph, kept, precise, one.first_outputs)
        return self.shares[span]

    def for_saturation(self, trials: Trials, main: Trials, kept: Names, precise: Names) -> Names:
        """Return the islands for samples that saturate the model. Those of `main` must still pass.

        There the first layers have large values, whose rounding decides which way an activation falls. So the fewest
        first layers that mend it return to fp32. A model that needs more than half is not made for such a range.
        """
        if not math.isfinite(max(self.errors(trials, kept, precise))):  # In a loop, where no peak is measured.
            finite = replace(trials, criteria=trials.criteria._replace(tolerance=ANY_FINITE))
            kept = self.with_islands(main, self.with_islands(finite, kept, precise, BUDGET), precise, BUDGET)
        found, nodes = self.errors(trials, kept, precise), half_nodes(self.graph, kept)
        starts = [*(index for index, node in enumerate(nodes) if node.op in HEAVY), len(nodes)]
        layers = sum(node.op in HEAVY for node in half_nodes(self.graph))
        most = len(starts) - 1 - (layers // 2 + 1 if layers > FEW_LAYERS else 0)
        if max(found) <= BUDGET or most < 1:
            return kept

        def first(count: int) -> Names:
            return kept | {node.y.name for node in nodes[: starts[count]]}

        best = self.errors(trials, first(most), precise)
        mendable = trials.on([s for s, a, b in zip(trials.samples, found, best, strict=True) if min(a, b) <= BUDGET])
        if not mendable.samples or max(before := self.errors(mendable, kept, precise)) <= BUDGET:
            return kept
        tests = ((mendable.on_worst(before), BUDGET), (mendable, BUDGET), (main, LAST_CHECK))
        for count in (*(2**power for power in range((most - 1).bit_length())), most):
            if all(max(self.errors(samples, first(count), precise)) <= limit for samples, limit in tests):
                return first(count)
        return kept

    def _needed(self, trials: Trials, kept: Names, sums: Names) -> Names:
        """Return those of the long sums that must be precise, if all of them together are enough."""
        floor = max(found := self.errors(trials, kept, sums))
        if not sums or floor >= BUDGET:
            return sums

        def excess(precise: Names) -> float:
            return math.sqrt(max(self.errors(worst, kept, precise)[0] ** 2 - floor**2, 0))

        gains = {node.y.name: gain_of_precision(node) for node in self.graph.walk() if node.y.name in sums}
        worst, room = trials.on_worst(found), math.sqrt(BUDGET**2 - floor**2)
        chosen = Names() if excess(Names()) <= room else _costly(gains, self._shares(worst, kept, sums), excess, room)
        return sums if self.failing(trials, kept, chosen, BUDGET) else chosen

    def _error(self, trials: Trials, kept: Names, precise: Names, more: Names) -> float:
        return self.errors(trials, kept | more, precise)[0]


def _costly(
    gains: dict[str, float], shares: dict[str, float] | None, error: Callable[[Names], float], budget: float
) -> Names:
    """Choose the nodes that bring `error` within the budget. Each takes away its share of it, times its gain."""
    if shares is None:
        return sensitive(list(gains), error, budget)
    return largest({name: gain * shares[name] for name, gain in gains.items()}, error, budget)


def _peaks(graph: Graph, trials: Trials) -> list[dict[str, float]]:
    """Measure each tensor's largest magnitude in each sample."""
    measuring = measure.measuring(graph, measure.peak)
    return [
        {name.removeprefix(measure.PREFIX): float(np.nan_to_num(x, posinf=0, neginf=0)) for name, x in outputs.items()}
        for outputs in (trials.outputs(measuring) if measuring.outputs else [{}] * len(trials.samples))
    ]


def _largest(peaks: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: max(sample[name] for sample in peaks) for name in peaks[0]}
