"""Run both models over the samples, and keep only sums and the worst few."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from migrate.errors import ConversionError, InputError
from migrate.evaluation.data.labels import some
from migrate.evaluation.feeding import Feeder
from migrate.evaluation.figures import Estimate
from migrate.evaluation.models import Model
from migrate.evaluation.tasks.task import Scores, Seen, Task
from migrate.events import Log
from migrate.validation.arrays import Tensors
from migrate.validation.compare import fault

MOST_SHOWN = 12


@dataclass(frozen=True)
class Scored:
    scores: Scores
    worst: list[tuple[int, Seen]]
    """With each sample's number, the worst first."""


def score(
    feeder: Feeder, tested: Model, fp32: Model, task: Task | None, on_sample: Callable[[int], None], log: Log
) -> Scored:
    """`fp32` may be `tested` itself, and then nothing is compared."""
    criteria = tested.bundle.report.criteria._replace(usual=None)
    worst: list[tuple[tuple[float, ...], tuple[bool, float], int, Seen]] = []
    count = within = spoilt = 0
    first_spoilt: list[str] = []
    for batch in feeder.batches():
        with _running(batch[0].name):
            ours = feeder.answers(tested, batch)
            theirs = ours if fp32 is tested else feeder.answers(fp32, batch)
        for fed, got, want in zip(batch, ours, theirs, strict=True):
            seen = Seen() if task is None else task.add(fed, got, want)
            comparisons = [] if fp32 is tested else criteria.compare("engine", got, want)
            if problem := fault(comparisons):
                seen = replace(seen, answers={**seen.answers, "Outside the tolerance": problem})
            count, within = count + 1, within + (not problem)
            if _has_nan(got):
                spoilt, first_spoilt = spoilt + 1, [*first_spoilt, fed.name][:5]
            error = bool(problem), max((c.relative_error for c in comparisons), default=0)
            push = heapq.heappush if len(worst) < MOST_SHOWN else heapq.heappushpop
            push(worst, (seen.badness, error, -fed.index, seen))
            on_sample(count)
    if spoilt:
        log.warn(f"The outputs hold NaN for {spoilt:,} sample(s), such as {some(first_spoilt)}.")
    scores = Scores() if task is None else task.scores()
    agreement = {**scores.agreement, "within_tolerance": Estimate.of_share(within / count, count)}
    ranked = [(-place, seen) for *_, place, seen in sorted(worst, reverse=True)]
    return Scored(replace(scores, agreement={} if fp32 is tested else agreement), ranked)


def _has_nan(outputs: Tensors) -> bool:
    return any(np.isnan(value).any() for value in outputs.values())


@contextmanager
def _running(where: str) -> Iterator[None]:
    try:
        yield
    except (ConversionError, InputError) as error:
        raise type(error)(f"on {where}: {error}") from error
