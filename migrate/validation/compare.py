"""Decide whether a model's outputs match the reference's. docs/validation.md states the rules."""

from typing import Dict, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from migrate.errors import MismatchError
from migrate.validation.arrays import BY_USER, Comparison, Noise, Tensors, Tolerance, compare_arrays
from migrate.validation.detections import compare_detections

Arrays = Mapping[str, np.ndarray]


class Sample(NamedTuple):
    """One set of inputs, with what the reference computes from it."""

    inputs: Tensors
    outputs: Tensors
    probes: Tensors = {}  # noqa: RUF012

    @property
    def expected(self) -> Tensors:
        return {**self.outputs, **self.probes}


class Criteria(NamedTuple):
    """Everything that decides a verdict. It is stored in the bundle, so the target judges by the same rules."""

    tolerance: Tolerance
    noise: Mapping[str, Noise] = {}
    detections: Sequence[str] = ()
    """Outputs that come out of a suppression, whose rows may be in any order."""
    usual: Optional[Tolerance] = None
    """The tolerance before the user changed it."""

    def overridden(self, rtol: Optional[float], atol: Optional[float]) -> "Criteria":
        tolerance = self.tolerance.overridden(rtol, atol)
        return (
            self
            if tolerance == self.tolerance
            else self._replace(tolerance=tolerance, usual=self.usual or self.tolerance)
        )

    def compare(self, subject: str, got: Arrays, want: Arrays) -> List[Comparison]:
        results = self._compare(subject, got, want, self.tolerance)
        if self.usual is None:
            return results
        strict = self._compare(subject, got, want, self.usual)
        return [
            found._replace(excuse=other.excuse if other.passed else BY_USER) if found.passed else found
            for found, other in zip(results, strict)
        ]

    def compare_calls(self, subject: str, calls: Iterable[Tuple[Arrays, Arrays]]) -> List[Comparison]:
        """Compare consecutive calls of a model that keeps state, up to the first one that fails."""
        results: List[Comparison] = []
        for number, (got, want) in enumerate(calls, 1):
            found = self.compare(subject, got, want)
            results += [c if c.passed else c._replace(note=f"in call {number}, {c.problem}") for c in found]
            if fault(found):
                break
        return worst(results)

    def _compare(self, subject: str, got: Arrays, want: Arrays, tolerance: Tolerance) -> List[Comparison]:
        found = {name: trimmed(got, name, want) for name in want if name in got}
        grouped = {name: want[name] for name in self.detections if name in found}
        results = compare_detections(subject, found, grouped, tolerance, self.noise)
        for name in found.keys() - results.keys():
            results[name] = compare_arrays(subject, name, found[name], want[name], tolerance, self.noise.get(name))
        return [results.get(name) or Comparison(subject, name, False, note="the output is missing") for name in want]


def trimmed(outputs: Arrays, name: str, declared: Iterable[str] = ()) -> np.ndarray:
    """Return an output without its padding, if NAME_shape gives its true shape and is no declared output itself."""
    shape = outputs.get(f"{name}_shape")
    if shape is None or f"{name}_shape" in declared:
        return outputs[name]
    return outputs[name][tuple(slice(max(int(size), 0)) for size in shape)]


def worst(comparisons: Iterable[Comparison]) -> List[Comparison]:
    """Keep one comparison per subject and output: a failed one, else an excused one, else the largest error."""
    kept: Dict[Tuple[str, str], Comparison] = {}
    for new in comparisons:
        old = kept.setdefault((new.subject, new.output), new)
        chosen = max(old, new, key=lambda c: (not c.passed, c.excuse, c.relative_error, c.total))
        kept[new.subject, new.output] = chosen._replace(cosine=min(old.cosine, new.cosine))
    return list(kept.values())


def fault(comparisons: Sequence[Comparison]) -> Optional[str]:
    """Return what failed, in one line."""
    return "; ".join(c.describe() for c in comparisons if not c.passed) or None


def mismatch(comparisons: Sequence[Comparison], problem: str, *advice: str) -> Optional[MismatchError]:
    """Return the error that lists the failed comparisons, if there are any."""
    failed = [comparison.describe() for comparison in comparisons if not comparison.passed]
    return MismatchError(problem, *failed[:10], *advice) if failed else None
