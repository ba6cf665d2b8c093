"""Decide whether outputs match the reference. docs/validation.md states the rules."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

Tensors: TypeAlias = dict[str, np.ndarray]
NOISE_FACTOR = 4


@dataclass(frozen=True)
class Tolerance:
    """A float passes within `rtol * |reference| + atol * (the output's largest magnitude)`."""

    rtol: float
    atol: float
    ties: float
    """The share of an integer output that may differ, as near-ties in a class map do."""
    detections: float
    """The share of detections that may go unmatched, as those at a threshold do."""

    def overridden(self, rtol: float | None, atol: float | None) -> Tolerance:
        """With whichever of the two the user has given."""
        return replace(self, rtol=self.rtol if rtol is None else rtol, atol=self.atol if atol is None else atol)


TOLERANCES = {
    "fp32": Tolerance(1e-3, 1e-4, 1e-4, 0.02),
    "tf32": Tolerance(5e-3, 5e-3, 5e-3, 0.05),
    "fp16": Tolerance(1e-2, 1e-2, 1e-2, 0.10),
    "int8": Tolerance(1e-1, 1e-1, 5e-2, 0.25),
}
TOLERANCES["auto"] = TOLERANCES["fp16"]


@dataclass(frozen=True)
class Noise:
    """How far the reference moves by itself when its inputs and weights move by a rounding error."""

    largest: float
    rms: float
    """Both relative to the output's largest magnitude."""
    share: float
    """The share of elements that moved by more than a quarter of the tolerance."""


@dataclass(frozen=True)
class Comparison:
    """One output against the reference; over several samples, the worst of them."""

    subject: str
    """"onnx" or "engine"."""
    output: str
    passed: bool
    max_error: float = 0.0
    relative_error: float = 0.0
    """`max_error` over the output's largest magnitude."""
    cosine: float = 1.0
    mismatched: int = 0
    total: int = 0
    note: str = ""

    def describe(self) -> str:
        figures = f"{self.mismatched} of {self.total} values differ, by up to {self.max_error:.3g}"
        return f"{self.output}: {self.note or figures}"


@dataclass(frozen=True)
class Criteria:
    """Everything that decides a verdict. It is stored in the bundle, so the target judges by the same rules."""

    tolerance: Tolerance
    noise: dict[str, Noise] = field(default_factory=dict)
    detections: list[str] = field(default_factory=list)
    """Outputs that come out of a suppression, whose rows may be in any order."""

    def compare(self, subject: str, got: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray]) -> list[Comparison]:
        from migrate.validation.detections import compare_detections

        found = {name: trimmed(got, name, want) for name in want if name in got}
        grouped = [name for name in self.detections if name in found]
        matched = compare_detections(subject, found, {name: want[name] for name in grouped}, self.tolerance, self.noise)
        results = []
        for name, expected in want.items():
            if name not in found:
                results.append(Comparison(subject, name, False, note="the output is missing"))
            elif name in matched:
                results.append(matched[name])
            else:
                results.append(
                    compare_arrays(subject, name, found[name], expected, self.tolerance, self.noise.get(name))
                )
        return results


def trimmed(outputs: Mapping[str, np.ndarray], name: str, declared: Iterable[str] = ()) -> np.ndarray:
    """An output without its padding, if NAME_shape gives its true shape and is not itself a declared output."""
    shape = outputs.get(f"{name}_shape")
    if shape is None or f"{name}_shape" in declared:
        return outputs[name]
    return outputs[name][tuple(slice(max(int(size), 0)) for size in shape)]


def scale_of(want: np.ndarray) -> float:
    """The largest magnitude, without infinities and sentinels such as a mask's -1e9, which would excuse any error."""
    sizes = np.abs(want[np.isfinite(want)])
    if sizes.max(initial=0) >= 1e4:
        sizes = sizes[sizes <= 1e3 * max(float(np.quantile(sizes[sizes > 0], 0.1)), 1.0) ** 2]
    return float(sizes.max(initial=0))


def errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """|got - want|: 0 where both are the same infinity or both NaN, and infinite where only one is."""
    with np.errstate(all="ignore"):
        if want.dtype.kind in "iu" and got.dtype.kind in "iu":  # float64 cannot tell large integers apart.
            return np.maximum(np.abs(got.astype(np.float64) - want), got != want)
        a, b = got.astype(np.float64), want.astype(np.float64)
        gap = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, gap)


def allowance(want: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    if want.dtype.kind != "f":
        return np.zeros(want.shape)
    values = np.nan_to_num(want.astype(np.float64), nan=0, posinf=0, neginf=0)
    return tolerance.rtol * np.abs(values) + max(tolerance.atol * scale_of(values), 1e-37)


def compare_arrays(
    subject: str, name: str, got: np.ndarray, want: np.ndarray, tolerance: Tolerance, noise: Noise | None = None
) -> Comparison:
    if got.shape != want.shape:
        return Comparison(subject, name, False, note=f"the shape is {list(got.shape)}, not {list(want.shape)}")
    if (got.dtype.kind == "f") != (want.dtype.kind == "f"):
        return Comparison(subject, name, False, note=f"the type is {got.dtype}, not {want.dtype}")
    if not want.size:
        return Comparison(subject, name, True)
    gap, allowed, scale = errors(got, want), allowance(want, tolerance), scale_of(want.astype(np.float64)) or 1.0
    misses, largest = int(np.count_nonzero(gap > allowed)), float(gap.max())
    passed, note = misses <= (0 if want.dtype.kind == "f" else int(tolerance.ties * want.size)), ""
    if not passed and noise is not None:
        excess = np.maximum(gap - allowed, 0) / scale
        passed = (
            misses <= np.ceil(NOISE_FACTOR * noise.share * want.size)
            and float(excess.max()) <= NOISE_FACTOR * noise.largest
            and float(np.sqrt(np.mean(excess**2))) <= NOISE_FACTOR * noise.rms
        )
        note = "within the reference's own rounding noise, not within the tolerance" if passed else ""
    elif not passed and not np.isfinite(largest):
        note = f"{np.count_nonzero(np.isinf(gap))} of {want.size} values are NaN or infinite on one side only"
    largest = min(largest, float(np.finfo(np.float32).max))  # JSON has no infinity.
    return Comparison(
        subject, name, bool(passed), largest, largest / scale, _cosine(got, want), misses, want.size, note
    )


def _cosine(got: np.ndarray, want: np.ndarray) -> float:
    a, b = (np.nan_to_num(x.astype(np.float64).ravel(), nan=0, posinf=0, neginf=0) for x in (got, want))
    length = float(np.linalg.norm(a) * np.linalg.norm(b))
    return float(a @ b) / length if length else float(np.array_equal(a, b))


def measure_noise(pairs: Iterable[tuple[np.ndarray, np.ndarray]], tolerance: Tolerance) -> Noise | None:
    """The noise in (moved, original) pairs of one output, if it is large enough to widen the tolerance."""
    largest = rms = share = 0.0
    for moved, want in pairs:
        if moved.shape != want.shape or not want.size:
            continue
        gap = np.nan_to_num(errors(moved, want), posinf=0)
        scale = scale_of(want.astype(np.float64)) or 1.0
        share = max(share, float(np.mean(gap * NOISE_FACTOR > allowance(want, tolerance))))
        largest, rms = max(largest, float(gap.max()) / scale), max(rms, float(np.sqrt(np.mean(gap**2))) / scale)
    return Noise(largest, rms, share) if share else None


def worst(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """One comparison per subject and output: a failed one if there is any, else the one with the largest error."""
    kept: dict[tuple[str, str], Comparison] = {}
    for new in comparisons:
        old = kept.setdefault((new.subject, new.output), new)
        chosen = max(old, new, key=lambda c: (not c.passed, c.relative_error, c.total))
        kept[new.subject, new.output] = replace(chosen, cosine=min(old.cosine, new.cosine))
    return list(kept.values())


def fault(comparisons: Sequence[Comparison]) -> str | None:
    """What failed, in one line."""
    return "; ".join(c.describe() for c in comparisons if not c.passed) or None
