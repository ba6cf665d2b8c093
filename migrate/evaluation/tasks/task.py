"""What the scoring of a classifier, a detector and a segmenter have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from migrate.bundle.folder import Bundle
from migrate.bundle.report import TensorSpec
from migrate.errors import InputError, suggest
from migrate.evaluation.data.labels import some
from migrate.evaluation.feeding import Fed
from migrate.evaluation.figures import Estimate, Metric
from migrate.events import Log
from migrate.frontends.model import NEXT, engine_name
from migrate.report.pictures import Panel
from migrate.validation.arrays import Tensors

SIDES = ("Tested", "fp32")


@dataclass(frozen=True)
class Seen:
    """What happened on one sample."""

    badness: tuple[float, ...] = ()
    """Larger is worse."""
    answers: Mapping[str, str] = field(default_factory=dict)
    """In words, by "Label" and each of `SIDES`."""
    draw: Callable[[str], list[Panel]] | None = None
    """Given the sample's picture, it gives a panel for each of the answers."""


@dataclass(frozen=True)
class Scores:
    """In each mapping, the first entry is the one that --max-drop applies to."""

    agreement: Mapping[str, Estimate] = field(default_factory=dict)
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    chance: float = 0.0
    """The first metric of a model that knows nothing."""


class Task(Protocol):
    def add(self, fed: Fed, tested: Tensors, fp32: Tensors) -> Seen: ...

    def scores(self) -> Scores: ...


@dataclass(frozen=True)
class Outputs:
    """The outputs that may be scored: those that the user has named, or else all."""

    bundle: Bundle
    named: Sequence[str]

    @cached_property
    def specs(self) -> list[TensorSpec]:
        report = self.bundle.report
        state = {name + NEXT for name in report.state}
        known = {spec.name: spec for spec in report.outputs if spec.source and spec.name not in state}
        for name in (name for name in self.named if engine_name(name) not in known):
            raise InputError(f"the model has no output {name!r}.", suggest(name, known), f"It has {some(list(known))}.")
        return [known[engine_name(name)] for name in self.named or known]

    def stored(self, name: str) -> np.ndarray:
        """Return values that an output has in the bundle's samples, which show what it holds."""
        samples = self.bundle.samples() if self.bundle.report.samples else ()
        values = np.concatenate([[], *(sample.outputs[name].ravel()[:100_000] for sample in samples)])
        return values[np.isfinite(values)]

    def are_probabilities(self, name: str) -> bool:
        values = self.stored(name)
        return bool(values.size and values.min() >= 0 and values.max() <= 1.001)

    def add_up_to_one(self, name: str, axis: int | None) -> bool:
        if not self.are_probabilities(name):
            return False
        first = next(self.bundle.samples()).outputs[name]
        return bool(np.allclose(first[0].sum() if axis is None else first.sum(axis), 1, atol=0.02))

    def only(self, fitting: Sequence[TensorSpec], holding: str) -> TensorSpec:
        if len(fitting) == 1:
            return fitting[0]
        listed = some([f"{spec.name} {list(spec.shape)}" for spec in fitting or self.specs])
        if fitting:
            raise InputError(f"several outputs may hold {holding}: {listed}.", "Pick one with --output.")
        advice = "Convert the model with that --output, or compare the values alone with --no-labels."
        raise InputError(f"no output holds {holding}: there is {listed}.", advice)


def warn_of_unknown(lacking: Sequence[str], log: Log) -> None:
    """Where the outputs do not show how many classes there are, this is all that can be said."""
    if lacking:
        log.warn(f"The fp32 model never answers with these classes of the labels, and may lack them: {some(lacking)}.")
