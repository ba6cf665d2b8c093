"""Generate random inputs that the reference accepts, over the whole range of shapes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from migrate.errors import InputError
from migrate.frontends.model import Input, Reference, RejectedError, Responsive
from migrate.options import ShapeRange
from migrate.samples.shapes import profiles
from migrate.validation.arrays import Tensors
from migrate.validation.compare import Sample
from migrate.validation.strength import like_pairs

Span: TypeAlias = tuple[float, float]
Shapes: TypeAlias = Sequence[tuple[int, ...]]

FEWEST_SAMPLES = 3
SIGNED, UNIT, PIXELS, POSITIVE = (-1.0, 1.0), (0.0, 1.0), (0.0, 255.0), (0.5, 1.5)
QUIET = ((-1e-2, 1e-2), (-1e-4, 1e-4))
"""Noise of full scale saturates a model that was trained on sound or on a sensor's small readings."""
INTEGER_SPANS: tuple[Span, ...] = ((0, 1000), (0, 100), (0, 10), (0, 2), (0, 1), (1, 10), (1, 2))
"""Random integers may be indices or divisors, so these are tried in order until the reference accepts one."""
NEGATIVE_TOO = (-10, 10)


def in_patches(noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Repeat the values in blocks, to which a vision model responds more than to white noise."""
    for axis, size in enumerate(np.shape(noise)):
        if size > 16:
            noise = noise.take(np.arange(size) // int(rng.integers(size // 12 + 1, size // 3)), axis)
    return noise


class Sampler:
    def __init__(
        self,
        inputs: Sequence[Input],
        reference: Reference,
        inner: list[str],
        data: Sequence[tuple[str, Tensors]],
        scale: float = 1.0,
    ) -> None:
        """`scale` multiplies the random floats."""
        self.scale = scale
        self.inputs, self.reference, self.inner, self.data = inputs, reference, inner, data
        self.rng = np.random.default_rng(20_240_229)
        self.rejection = ""

    def first_samples(self) -> list[Sample]:
        """Return the user's samples, then random ones: at the ranges' ends, between them, and two of one shape."""
        samples = []
        for where, feed in self.data:
            if (sample := self._run(feed)) is None:
                raise InputError(
                    f"{self.reference.name} rejects {where}: {self.rejection}", "Check its shapes and values."
                )
            samples.append(sample)

        def add(shapes: Shapes) -> bool:
            if (drawn := self._draw(shapes, len(samples))) is not None:
                samples.append(drawn)
            return drawn is not None

        for ranges, end in itertools.product(profiles(self.inputs), ("max", "min", "opt")):
            shapes = [getattr(given, end) for given in ranges]
            if shapes not in map(self._shapes, samples) and not add(shapes):
                given = ", ".join(f"{spec.name}={list(shape)}" for spec, shape in zip(self.inputs, shapes, strict=True))
                raise InputError(
                    f"{self.reference.name} cannot run the model with {given}: {self.rejection}",
                    "Give shapes that the model accepts with --input, or values that it accepts with --data.",
                )
        for between in itertools.chain(
            *map(self._shapes_between, profiles(self.inputs))
        ):  # A model need not accept these.
            if between not in map(self._shapes, samples):
                add(between)
        smallest_first = sorted(map(self._shapes, samples), key=lambda shapes: sum(map(np.prod, shapes)))
        again = smallest_first[min(1, len(samples) - 1)]  # The very smallest often leaves nothing to vary.
        if not any(like_pairs(samples)) or (len(samples) == len(self.data) and any(map(self._is_zeros, self.inputs))):
            add(again)
        for _ in range(FEWEST_SAMPLES - len(samples)):
            add(again)
        return samples

    def further_samples(self) -> Iterator[list[Sample]]:
        """Yield other patterns and ranges of values, for when the first samples do not discriminate."""
        shapes = [spec.range.opt for spec in self.inputs]
        for span in (None,) if self.data else (PIXELS, POSITIVE):
            yield [sample for index in range(4) if (sample := self._draw(shapes, index, span, index > 0)) is not None]
        if isinstance(self.reference, Responsive):
            yield [sample for feed in self.reference.strong_inputs() if (sample := self._run(feed)) is not None]
        for span in () if self.data else QUIET:
            yield [sample for index in range(4) if (sample := self._draw(shapes, index, span)) is not None]

    def _shapes(self, sample: Sample) -> Shapes:
        return [sample.inputs[spec.name].shape for spec in self.inputs]

    def _shapes_between(self, profile: Sequence[ShapeRange]) -> Iterator[Shapes]:
        """Yield odd and unequal sizes: padding depends on their remainders, and equal ones hide swapped axes."""
        ranges = [list(zip(given.min, given.max, strict=True)) for given in profile]
        yield [tuple(min(low + 1, high) for low, high in axes) for axes in ranges]
        if any(low < high for axes in ranges for low, high in axes[1:]):
            # Inputs that must agree usually do so on the same axis, so the choice goes by the axis alone.
            yield [tuple(min(low + 2 + axis % 2, high) for axis, (low, high) in enumerate(axes)) for axes in ranges]
        if any(sum(low < high for low, high in axes[1:]) > 1 for axes in ranges):
            yield [tuple(ends[axis % 2] for axis, ends in enumerate(axes)) for axes in ranges]

    def _draw(self, shapes: Shapes, index: int, span: Span | None = None, coarse: bool = False) -> Sample | None:
        """Return the first accepted sample with finite outputs, or else the first accepted one."""
        if self.data:
            return self._run(self._like_data(shapes, index, coarse)) or self._run(self._reused(shapes))
        fallback = None
        for floats in [span] if span else dict.fromkeys([(SIGNED, UNIT)[index % 2], UNIT, POSITIVE]):
            sample = self._with_integers(shapes, index, floats, coarse)
            if sample is not None and all(np.isfinite(value).all() for value in sample.outputs.values()):
                return sample
            fallback = fallback or sample
        return fallback

    def _with_integers(self, shapes: Shapes, index: int, floats: Span, coarse: bool) -> Sample | None:
        """Find a span that suits all integer inputs, then widen each alone: token ids go further than segment ids."""

        def attempt(spans: dict[str, Span]) -> Sample | None:
            pairs = zip(self.inputs, shapes, strict=True)
            return self._run(
                {s.name: self._values(s, shape, spans.get(s.name, floats), index, coarse) for s, shape in pairs}
            )

        integers = [spec for spec in self.inputs if spec.dtype.kind in "iu"]
        if not integers:
            return attempt({})
        # Wide indices mostly miss a one-hot table, so some samples start narrow. Bytes are pixels, and never do.
        narrow = index % 3 if any(spec.dtype.itemsize > 1 for spec in integers) else 0
        choices = (INTEGER_SPANS, (NEGATIVE_TOO, *INTEGER_SPANS[2:]), INTEGER_SPANS[2:])[narrow]
        for position, common in enumerate(choices):
            spans = {spec.name: common for spec in integers}
            if (sample := attempt(spans)) is None:
                continue
            for spec in integers if len(integers) > 1 else ():
                for wider in choices[:position]:
                    if (better := attempt({**spans, spec.name: wider})) is not None:
                        sample, spans[spec.name] = better, wider
                        break
            return sample
        return None

    def _seen(self, spec: Input) -> np.ndarray:
        return np.concatenate([feed[spec.name].ravel() for _, feed in self.data])

    def _is_zeros(self, spec: Input) -> bool:
        """Return whether the data has only zeros for this input, which leave the weights after it unchecked."""
        return bool(spec.dtype.kind == "f" and np.prod(spec.range.max) > 1 and not self._seen(spec).any())

    def _like_data(self, shapes: Shapes, index: int, coarse: bool) -> Tensors:
        feed = {}
        for spec, shape in zip(self.inputs, shapes, strict=True):
            seen = self._seen(spec)
            seen = seen[np.isfinite(seen)]
            if not seen.size or self._is_zeros(spec):
                feed[spec.name] = self._values(spec, shape, UNIT, index, coarse)
                continue
            low, high = float(seen.min()), float(seen.max())
            if spec.dtype.kind == "f" and (seen != np.round(seen)).any():
                span = (min(low / 2, low), max(high / 2, high)) if low == high else (low, high)
                feed[spec.name] = self._values(spec, shape, span, index, coarse)
            else:
                feed[spec.name] = self._values(spec, shape, (low, high + 1), index, coarse, whole=True)
        return feed

    def _reused(self, shapes: Shapes) -> Tensors:
        """Resize the user's own values, which may have a structure, as lengths and sorted ids do."""
        return {spec.name: np.resize(self._seen(spec), shape) for spec, shape in zip(self.inputs, shapes, strict=True)}

    def _values(
        self, spec: Input, shape: tuple[int, ...], span: Span, index: int, coarse: bool, whole: bool = False
    ) -> np.ndarray:
        unit = in_patches(self.rng.random(shape), self.rng) if coarse else self.rng.random(shape)
        if spec.dtype.kind == "b":
            if np.size(unit) > 1:
                return np.asarray(unit < 0.5)
            first = self.data[0][1][spec.name].any() if self.data else self.inputs.index(spec) % 2
            return np.full(shape, index % 2 != first)  # A switch takes both values, never left to chance.
        low, high = span
        if spec.dtype.kind in "iu":
            low, high = max(low, np.iinfo(spec.dtype).min), min(high, np.iinfo(spec.dtype).max + 1)
        values = (low + unit * (high - low)) * (self.scale if spec.dtype.kind == "f" else 1)
        return np.asarray(values if spec.dtype.kind == "f" and not whole else np.floor(values)).astype(spec.dtype)

    def _run(self, feed: Tensors) -> Sample | None:
        try:
            results = self.reference.run(feed, self.inner)
        except RejectedError as error:
            self.rejection = str(error)
            return None
        outputs = {name: value for name, value in results.items() if name not in self.inner}
        return Sample(feed, outputs, {name: results[name] for name in self.inner})
