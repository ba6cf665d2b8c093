"""What `evaluate` returns, and its verdict."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from migrate.errors import MismatchError
from migrate.evaluation.figures import TITLES, Estimate, Metric
from migrate.events import Log

FORMAT_VERSION = 1
RECORD, PAGE = "evaluation.json", "evaluation.html"


@dataclass(frozen=True)
class Worst:
    sample: str
    answers: Mapping[str, str]


@dataclass(frozen=True)
class Evaluation:
    """docs/evaluate.md describes each field. Scores are shares from 0 to 1."""

    path: Path
    bundle: str
    data: str
    samples: int
    task: str | None
    file: str
    precision: str
    gpu: str | None
    baseline: str | None
    preprocessing: str | None
    metrics: Mapping[str, Metric]
    agreement: Mapping[str, Estimate]
    worst: Sequence[Worst]
    max_drop: float | None = None
    gate: str | None = None
    passed: bool | None = None
    verdict: str = ""
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def __repr__(self) -> str:
        return f"<Evaluation {self.path}: {self.verdict}>"

    @property
    def page_path(self) -> Path:
        return self.path / PAGE

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self), "path": str(self.path)}, indent=1)

    def table(self) -> list[list[str]]:
        """Return the figures as rows of text, below their headings."""
        rows = [["", "Engine" if self.gpu else "ONNX", "fp32", "Drop in points"]]
        for name, metric in self.metrics.items():
            others = [metric.fp32.text(), metric.drop.text("")] if metric.fp32 and metric.drop else ["", ""]
            rows.append([TITLES[name], metric.tested.text(), *others])
        rows += [[TITLES[name], share.text(), "", ""] for name, share in self.agreement.items()]
        return [row[: 4 if self.metrics and self.agreement else 2] for row in rows]


class AccuracyError(MismatchError):
    """The accuracy has dropped by more than `max_drop`. `evaluation` has the figures, and its files are written."""

    evaluation: Evaluation


def judged(found: Evaluation, chance: float, is_certain: bool, max_drop: float | None, log: Log) -> Evaluation:
    """Apply the gate, and say what was measured. `is_certain` says that the task is no guess."""
    name, metric = next(iter(found.metrics.items()), ("", None))
    figures = [f"{TITLES[name]} {metric.tested.value:.2%}"] if metric else []
    is_telling = metric is not None and (metric.fp32 or metric.tested).low > chance
    if metric is not None and not is_telling:
        log.warn(
            f"The {TITLES[name]} is no better than chance, so it says nothing of a drop. "
            "Check the labels, --classes, --label-offset and --preprocess."
        )
    if found.agreement:
        shown = next(iter(found.agreement)) if is_certain else "within_tolerance"
        figures += [f"fp32 {metric.fp32.value:.2%}"] if metric and metric.fp32 else []
        figures += [f"{TITLES[shown]} {found.agreement[shown].value:.2%}"]
        if is_telling and metric and metric.fp32 and metric.drop and 100 * metric.fp32.value > (max_drop or 0):
            gate, drop, high = name, 100 * metric.drop.value, 100 * metric.drop.high
        else:
            gate, drop, high = shown, 100 - 100 * found.agreement[shown].value, 100 - 100 * found.agreement[shown].low
    else:
        max_drop = None
    who = f"{found.precision} engine on the {found.gpu}" if found.gpu else f"{found.precision} model in ONNX Runtime"
    measured = f"{who}, on {found.samples:,} samples" + f": {', '.join(figures)}" * bool(figures)
    if not found.agreement:
        measured += "; no fp32 model to compare with" if found.baseline is None else "; it is the fp32 model itself"
    measured += "" if found.gpu else "; engine not run"
    if max_drop is None:
        return replace(found, verdict=f"Measured the {measured}")
    passed = round(drop, 9) <= max_drop
    if passed and high > max_drop:
        log.warn(f"These samples are too few to rule out a drop of up to {high:.2f} points.")
    change = f"{TITLES[gate]} {'drops' if drop >= 0 else 'rises'} by {abs(drop):.2f} points"
    verdict = f"{'Passed' if passed else 'Failed'}: {change}, and a drop of {max_drop:g} is allowed ({measured})"
    return replace(found, gate=gate, passed=passed, verdict=verdict)
