"""Find the first tensor that is wrong, and the smallest piece of the graph that gets it wrong."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from migrate.bundle.report import Report, TensorSpec
from migrate.diagnosis.network import Network
from migrate.diagnosis.stored import Anchor
from migrate.diagnosis.trials import Piece, Trial
from migrate.errors import ConversionError
from migrate.validation.arrays import Comparison, Tensors, Tolerance
from migrate.validation.compare import Criteria, Sample


def is_close(comparison: Comparison, tolerance: Tolerance) -> bool:
    """Return whether a tensor is so far within the tolerance that no earlier fault shows in it."""
    return comparison.passed and comparison.relative_error <= (tolerance.rtol + tolerance.atol) / 8


def whole(net: Network, report: Report, samples: Iterable[Sample], with_probes: bool) -> Piece:
    probes = report.probes if with_probes else []
    ends = {**dict.fromkeys(net.outputs), **dict.fromkeys(name for name in probes if name in net.producers)}
    wanted = [Sample(s.inputs, s.expected if with_probes else s.outputs) for s in samples]
    return Piece(net.cut(ends, {}), report.inputs, wanted, report.criteria)


@dataclass
class Search:
    net: Network
    report: Report
    sample: Sample
    anchors: dict[str, Anchor]
    values: Tensors
    trial: Trial
    failure: Comparison
    """The output at which the fault shows."""
    announce: Callable[[str], None]
    surveyed: dict[str, Comparison] = field(default_factory=dict)
    """From one run with every anchor as an output."""
    isolated: dict[str, Comparison] = field(default_factory=dict)
    """Each from a graph that ends at that tensor."""

    def survey(self) -> None:
        inner = {name: anchor.dtype for name, anchor in self.anchors.items() if name not in self.sample.expected}
        piece = whole(self.net, self.report, [self.sample], with_probes=True)
        ends = {**dict.fromkeys(value.name for value in piece.model.graph.output), **inner}
        wanted = Sample(self.sample.inputs, {**piece.samples[0].outputs, **{n: self.values[n] for n in inner}})
        try:
            results = self.trial(replace(piece, model=self.net.cut(ends, {}), samples=[wanted]))[0]
        except ConversionError:  # It is only a guide, and needs far more memory than the model does.
            return
        self.surveyed = {comparison.output: comparison for comparison in results}

    def first_in_survey(self) -> str:
        """Return the first wrong tensor whose error reaches the output. This suffices where nothing is fused."""
        tolerance, end = self.report.criteria.tolerance, self.failure.output
        close = {name for name, found in self.surveyed.items() if is_close(found, tolerance)} - {end}
        wrong = [n for n in self.net.upstream([end], close) if n in self.surveyed and not self.surveyed[n].passed]
        return min(wrong, key=self.net.position.__getitem__, default=end)

    def bisect(self) -> str:
        """Return a tensor that is wrong, though the anchors just before it are right.

        An inner tensor that is made an output breaks the fusion around it, and a fault of that fusion may vanish. So
        each trial has one output, and all before it is fused as in the real engine. The survey is only a hint.
        """
        bad, unusable = self.failure.output, set[str]()
        self.isolated[bad] = self.failure
        hints = [self.first_in_survey()]
        while True:
            usable = self.anchors.keys() - unusable - {bad}
            right = [name for name, found in self.isolated.items() if found.passed]
            untested = (usable & self.net.upstream([bad])) - self.isolated.keys()
            unsettled = sorted(untested - self.net.upstream(right), key=self.net.position.__getitem__)
            just_before = sorted(untested & self.net.upstream([bad], usable))
            hinted = [name for name in hints if name in untested] + just_before * (bad in hints and bool(self.surveyed))
            # A right tensor makes those before it likely to be right, not certain. Those next to the fault are tested.
            choices = hinted or unsettled[len(unsettled) // 2 :] or just_before
            if not choices:
                return bad
            self.announce(
                f"Building up to {self.anchors[choices[0]].origin}, with {len(unsettled)} tensors left to test"
            )
            try:
                self.isolated[choices[0]] = found = self._outcome(self.piece(choices[0], ()))
            except ConversionError:
                unusable.add(choices[0])
            else:
                bad = bad if found.passed else choices[0]

    def minimal(self, end: str) -> Piece | None:
        """Return the smallest piece that reproduces the fault from the reference's own inner values."""
        known = {**self.surveyed, **self.isolated}
        floats = {name for name in self.anchors.keys() - {end} if self.values[name].dtype.kind == "f"}
        stops, layers = {name for name in floats if name not in known or known[name].passed}, 1
        while True:
            starts = stops & self.net.upstream(self._ends(end), stops)
            self.announce(f"Trying a piece that starts at {len(starts) or 'no'} inner tensor(s)")
            with suppress(ConversionError):
                if not self._outcome(self.piece(end, starts)).passed:
                    return self.piece(end, starts)
            if not starts:
                return None
            for _ in range(layers):
                stops -= self.net.upstream(self._ends(end), stops)
            layers *= 2

    def _ends(self, end: str) -> list[str]:
        """Return the outputs that are compared together with this one: other detections, and true shapes."""
        group = self.report.criteria.detections if end in self.report.criteria.detections else [end]
        return [*group, *(f"{name}_shape" for name in group if f"{name}_shape" in self.net.outputs)]

    def piece(self, end: str, starts: Collection[str]) -> Piece:
        names, known = self._ends(end), {**self.values, **self.sample.expected}
        types = {name: self.anchors[name].dtype if name in self.anchors else None for name in names}
        feed = {s.name: self.sample.inputs[s.name].astype(s.dtype) for s in self.report.inputs}
        with np.errstate(over="ignore"):
            feed.update({name: self.values[name].astype(self.anchors[name].dtype) for name in sorted(starts)})
        model = self.net.cut(types, feed if starts else {})
        feed = {value.name: feed[value.name] for value in model.graph.input}
        if starts:
            shapes = {name: list(array.shape) for name, array in feed.items()}
            specs = [TensorSpec(name, feed[name].dtype.name, s, s, s, s) for name, s in shapes.items()]
        else:
            specs = [spec for spec in self.report.inputs if spec.name in feed]
        criteria = self.report.criteria
        criteria = Criteria(criteria.tolerance, criteria.noise, [n for n in criteria.detections if n in names])
        return Piece(model, specs, [Sample(feed, {name: known[name] for name in names if name in known})], criteria)

    def _outcome(self, piece: Piece) -> Comparison:
        return min(self.trial(piece)[0], key=lambda comparison: comparison.passed)
