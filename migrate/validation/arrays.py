"""Compare one array with the reference's. docs/validation.md states the rules."""

from typing import Any, Dict, Iterable, NamedTuple, Optional, Tuple

import numpy as np

Tensors = Dict[str, np.ndarray]
NOISE_FACTOR = 4
BY_NOISE, BY_USER = "noise", "widened tolerance"


class Tolerance(NamedTuple):
    """A float passes within `rtol * |reference| + atol * (the output's largest magnitude)`."""

    rtol: float
    atol: float
    ties: float
    """The share of an integer output that may differ, as near-ties in a class map do."""
    detections: float
    """The share of detections that may go unmatched, as those at a threshold do."""

    def overridden(self, rtol: Optional[float], atol: Optional[float]) -> "Tolerance":
        """Return the tolerance with whichever of the two the user has given."""
        return self._replace(rtol=self.rtol if rtol is None else rtol, atol=self.atol if atol is None else atol)


TOLERANCES = {
    "fp32": Tolerance(1e-3, 1e-4, 1e-4, 0.02),
    "tf32": Tolerance(5e-3, 5e-3, 5e-3, 0.05),
    "fp16": Tolerance(1e-2, 1e-2, 1e-2, 0.10),
    "int8": Tolerance(1e-1, 1e-1, 5e-2, 0.25),
}
TOLERANCES["auto"] = TOLERANCES["fp16"]


class Noise(NamedTuple):
    """How far the reference moves by itself when its inputs and weights move by a rounding error."""

    largest: float
    rms: float
    """Both relative to the output's largest magnitude."""
    share: float
    """The share of elements that moved by more than a quarter of the tolerance."""


class Comparison(NamedTuple):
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
    excuse: str = ""
    """Why it passed outside the usual tolerance: BY_NOISE or BY_USER."""

    @property
    def problem(self) -> str:
        return self.note or f"{self.mismatched} of {self.total} values differ, by up to {self.max_error:.3g}"

    def describe(self) -> str:
        return f"{self.output}: {self.problem}"


def largest(array: np.ndarray, axis: Optional[int] = None) -> Any:
    """Return the largest value, or 0 if there is none. JetPack 4's NumPy has no `initial=`."""
    return array.max(axis) if array.size else array.sum(axis)


def finite(array: np.ndarray) -> np.ndarray:
    """Return the values as float64, with 0 for NaN and infinity."""
    return np.where(np.isfinite(array), array, 0).astype(np.float64)


def scale_of(want: np.ndarray) -> float:
    """Return the largest magnitude but for infinities and sentinels, such as -1e9, which would excuse any error."""
    sizes = np.abs(finite(want))
    if largest(sizes) >= 1e4:
        sizes = sizes[sizes <= 1e3 * max(float(np.percentile(sizes[sizes > 0], 10)), 1.0) ** 2]
    return float(largest(sizes))


def errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Return |got - want|: 0 where both are the same infinity or both NaN, and infinite where only one is."""
    with np.errstate(all="ignore"):
        if want.dtype.kind in "iu" and got.dtype.kind in "iu":  # float64 cannot tell large integers apart.
            return np.maximum(np.abs(got.astype(np.float64) - want), got != want)
        a, b = got.astype(np.float64), want.astype(np.float64)
        gap = np.abs(a - b)
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.where(np.isnan(gap), np.inf, gap))


def allowance(want: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    if want.dtype.kind != "f":
        return np.zeros(want.shape)
    values = finite(want)
    return tolerance.rtol * np.abs(values) + max(tolerance.atol * scale_of(values), 1e-37)


def compare_arrays(
    subject: str, name: str, got: np.ndarray, want: np.ndarray, tolerance: Tolerance, noise: Optional[Noise] = None
) -> Comparison:
    if got.shape != want.shape:
        return Comparison(subject, name, False, note=f"the shape is {list(got.shape)}, not {list(want.shape)}")
    if (got.dtype.kind == "f") != (want.dtype.kind == "f"):
        return Comparison(subject, name, False, note=f"the type is {got.dtype}, not {want.dtype}")
    if not want.size:
        return Comparison(subject, name, True)
    gap, allowed, scale = errors(got, want), allowance(want, tolerance), scale_of(want) or 1.0
    misses, error = int(np.count_nonzero(gap > allowed)), float(gap.max())
    passed, note = misses <= (0 if want.dtype.kind == "f" else int(tolerance.ties * want.size)), ""
    if not passed and noise is not None:
        excess = np.maximum(gap - allowed, 0) / scale
        passed = (
            misses <= np.ceil(NOISE_FACTOR * noise.share * want.size)
            and float(excess.max()) <= NOISE_FACTOR * noise.largest
            and float(np.sqrt(np.mean(excess**2))) <= NOISE_FACTOR * noise.rms
        )
        note = "within the reference's own rounding noise, not within the tolerance" if passed else ""
    elif not passed and not np.isfinite(error):
        note = f"{np.count_nonzero(np.isinf(gap))} of {want.size} values are NaN or infinite on one side only"
    error = min(error, float(np.finfo(np.float32).max))  # JSON has no infinity.
    excuse, cosine = BY_NOISE if passed and note else "", cosine_of(got, want)
    return Comparison(subject, name, bool(passed), error, error / scale, cosine, misses, want.size, note, excuse)


def cosine_of(got: np.ndarray, want: np.ndarray) -> float:
    a, b = (finite(x).ravel() for x in (got, want))
    length = float(np.linalg.norm(a) * np.linalg.norm(b))
    return float(a @ b) / length if length else float(np.array_equal(a, b))


def measure_noise(pairs: Iterable[Tuple[np.ndarray, np.ndarray]], tolerance: Tolerance) -> Optional[Noise]:
    """Return the noise in (moved, original) pairs of one output, if it is large enough to widen the tolerance."""
    most = rms = share = 0.0
    for moved, want in pairs:
        if moved.shape != want.shape or not want.size:
            continue
        gap = finite(errors(moved, want))
        scale = scale_of(want) or 1.0
        share = max(share, float(np.mean(gap * NOISE_FACTOR > allowance(want, tolerance))))
        most, rms = max(most, float(gap.max()) / scale), max(rms, float(np.sqrt(np.mean(gap**2))) / scale)
    return Noise(most, rms, share) if share else None
