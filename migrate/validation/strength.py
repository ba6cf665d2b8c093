"""Tell whether a comparison with the stored samples could fail."""

import itertools
from typing import Iterator, Optional, Sequence, Tuple

import numpy as np

from migrate.validation.arrays import TOLERANCES, Tolerance, allowance, errors, scale_of
from migrate.validation.compare import Criteria, Sample

SATURATED, FEW, FAINT, GAPS = "is saturated", "is only a few integers", "barely changes", "is mostly NaN or infinite"
MILD = (SATURATED, FEW, FAINT, GAPS)
"""With these a check can still fail, though a smaller fault may pass."""
FAINT_FACTOR = 10
SMALL_PART = 1 / 30


def like_pairs(samples: Sequence[Sample]) -> Iterator[Tuple[Sample, Sample]]:
    """Yield the pairs of samples whose inputs differ in their values only."""
    for a, b in itertools.combinations(samples, 2):
        if all(a.inputs[name].shape == b.inputs[name].shape for name in a.inputs):
            yield a, b


def weakness(samples: Sequence[Sample], name: str, tolerance: Tolerance = TOLERANCES["fp32"]) -> Optional[str]:
    """Return why one tensor's values, over all samples, would let a wrong model pass."""
    values = [sample.expected[name] for sample in samples]
    if not any(value.size for value in values):
        return "is empty"
    everything = np.concatenate([value.ravel() for value in values])
    finite = everything[np.isfinite(everything)]
    if not finite.size:
        return "is NaN or infinite"
    pairs = [(a.expected[name], b.expected[name]) for a, b in like_pairs(samples)]
    if not any(_moves(a, b, tolerance) for a, b in pairs):
        return "is the same"
    if everything.dtype.kind != "f":
        return FEW if everything.size < 64 or everything.min() == everything.max() else None
    if finite.size < everything.size / 2:
        return GAPS
    low, high = float(finite.min()), float(finite.max())
    margin = 1e-3 * (high - low)
    if np.mean((finite > low + margin) & (finite < high - margin)) < 0.05 and finite.size >= 8:
        return SATURATED
    return None if any(_moves_plainly(a, b) for a, b in pairs) else FAINT


def _moves(a: np.ndarray, b: np.ndarray, tolerance: Tolerance) -> bool:
    return a.shape != b.shape or bool((errors(a, b) > allowance(b, tolerance)).any())


def _moves_plainly(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape != b.shape or bool((errors(a, b) > FAINT_FACTOR * allowance(b, TOLERANCES["fp32"])).any())


def is_part(samples: Sequence[Sample], name: str, of: str) -> bool:
    """Tell whether a tensor's values stand unchanged in another, as those of a concatenation's operand do."""
    part, whole = samples[0].expected[name], samples[0].expected[of]
    return part.size < whole.size and bool(np.isin(part.ravel()[:: max(part.size // 64, 1)], whole).all())


def is_dwarfed(samples: Sequence[Sample], name: str, by: str) -> bool:
    """Tell whether a part is so small beside the rest of its output that `atol` would excuse a large error in it."""
    small, large = (max(scale_of(s.expected[key]) for s in samples) for key in (name, by))
    return small < SMALL_PART * large


def can_fail(samples: Sequence[Sample], criteria: Criteria, names: Sequence[str]) -> bool:
    """Tell whether a model that answers with another sample's values for these tensors would be rejected."""
    return any(
        not comparison.passed
        for pair in like_pairs(samples)
        for a, b in (pair, pair[::-1])
        for comparison in criteria.compare("control", *({name: s.expected[name] for name in names} for s in (a, b)))
    )
