"""Choose the inputs that the proof rests on, and make sure that a check on them could fail."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from migrate.bundle import Sample
from migrate.compare import TOLERANCES, Noise, Tensors, Tolerance, allowance, errors, measure_noise
from migrate.detections import count_detections
from migrate.errors import InputError
from migrate.report.journal import Journal
from migrate.sources.model import Exported, Input, Model, Reference, RejectedError

FEWEST_SAMPLES = 3
FLOAT_RANGES = ((-1.0, 1.0), (0.0, 1.0), (0.0, 255.0), (0.5, 1.5))
INTEGER_LIMITS = (1000, 100, 10, 2, 1)
"""Random integers may be indices, so smaller ranges are tried until the reference accepts one."""


@dataclass
class Evidence:
    samples: list[Sample]
    probes: list[str] = field(default_factory=list)
    noise: dict[str, Noise] = field(default_factory=dict)


def gather_evidence(
    model: Model,
    exported: Exported,
    reference: Reference,
    data: Sequence[tuple[str, Tensors]],
    tolerance: Tolerance,
    journal: Journal,
) -> Evidence:
    earlier = {name: [t for t in model.earlier(name) if exported.find(t) is not None] for name in model.outputs}
    sampler = Sampler(
        model.inputs, reference, sorted({tensor for tensors in earlier.values() for tensor in tensors}), data
    )
    samples = sampler.first_samples()
    varying = [name for name, value in exported.outputs.items() if value.from_data]

    def weaknesses() -> dict[str, str]:
        found = {name: why for name in varying if (why := weakness([s.outputs[name] for s in samples]))}
        if exported.detections and not sum(
            count_detections({n: s.outputs[n] for n in exported.detections}) for s in samples
        ):
            found.update(dict.fromkeys(exported.detections, "holds no detection"))
        return found

    def is_telling(tensor: str) -> bool:
        return weakness([sample.probes[tensor] for sample in samples]) is None

    def unproven() -> dict[str, str]:
        found = {n: why for n, why in weaknesses().items() if why not in MILD and not any(map(is_telling, earlier[n]))}
        others_tell = any(name not in found for name in exported.detections)
        return {name: why for name, why in found.items() if not (others_tell and name in exported.detections)}

    for more in sampler.further_samples():
        if not unproven():
            break
        samples += more()
    if varying and len(left := unproven()) == len(varying):
        raise InputError(
            "no check could fail on these inputs, so nothing can be proven.",
            *(f"Output {name!r} {why} in every sample." for name, why in left.items()),
            "Give inputs that the model responds to with --data, or name an earlier tensor with --output.",
        )
    probes: dict[str, None] = {}
    for name, why in weaknesses().items():
        if telling := list(filter(is_telling, earlier[name])):
            probes[telling[0]] = None
            journal.note(f"Output {name!r} {why}, so {telling[0]!r} is compared too.")
        elif name in unproven():
            journal.warn(
                f"Output {name!r} {why} in every sample, so its check says little. Give real inputs with --data."
            )
    for sample in samples:
        sample.probes = {name: sample.probes[name] for name in probes}
    if not data:
        journal.note("The samples are random. Real inputs, given with --data, make a stronger proof.")
    return Evidence(samples, list(probes), _noise(reference, samples, list(probes), tolerance, journal))


SATURATED, FEW = "is saturated", "is only a few integers"
MILD = (SATURATED, FEW)


def weakness(values: Sequence[np.ndarray]) -> str | None:
    """Why one output's values, over all samples, would let a wrong model pass."""
    if not any(value.size for value in values):
        return "is empty"
    everything = np.concatenate([value.ravel() for value in values])
    if not np.isfinite(everything).any():
        return "is NaN or infinite"
    pairs = [(a, b) for a, b in itertools.combinations(values, 2) if a.shape == b.shape]
    same = all((errors(a, b) <= allowance(b, TOLERANCES["fp32"])).all() for a, b in pairs)
    if same and (len({value.shape for value in values}) == 1 or np.ptp(everything.astype(np.float64)) == 0):
        return "is the same"
    if everything.dtype.kind != "f":
        return FEW if everything.size < 64 or len(np.unique(everything)) < 2 else None
    finite = everything[np.isfinite(everything)].astype(np.float64)
    margin = 1e-3 * np.ptp(finite)
    return SATURATED if np.mean((finite > finite.min() + margin) & (finite < finite.max() - margin)) < 0.05 else None


def _noise(
    reference: Reference, samples: list[Sample], probes: list[str], tolerance: Tolerance, journal: Journal
) -> dict[str, Noise]:
    def moved(count: int, first_seed: int) -> Iterator[tuple[Tensors, Tensors]]:
        for seed, sample in enumerate(itertools.islice(itertools.cycle(samples), count), first_seed):
            try:
                yield reference.run(sample.inputs, probes, seed), {**sample.outputs, **sample.probes}
            except RejectedError:
                continue

    def measured(runs: list[tuple[Tensors, Tensors]], against: Tolerance) -> dict[str, Noise]:
        found = {
            name: measure_noise(((a[name], b[name]) for a, b in runs), against)
            for name in (*samples[0].outputs, *probes)
        }
        return {name: noise for name, noise in found.items() if noise is not None}

    runs = list(moved(min(len(samples), 4), 0))
    if measured(runs, TOLERANCES["fp32"]):
        runs += moved(max(len(samples), 6), 100)
    noises = measured(runs, tolerance)
    for name, noise in list(noises.items()):
        values = np.concatenate([{**s.outputs, **s.probes}[name].ravel() for s in samples]).astype(np.float64)
        values = values[np.isfinite(values)]
        if noise.share > 0.2 and noise.rms * np.abs(values).max(initial=0) > 0.25 * values.std():
            del noises[name]  # So wide a tolerance would pass anything.
            journal.warn(f"{reference.name} does not repeat itself on {name!r}: rounding errors change it altogether.")
        else:
            journal.warn(
                f"A rounding error in the inputs moves {name!r} in {reference.name} itself: "
                f"{noise.share:.2%} of its values, by up to {noise.largest:.1e} of the largest. "
                "Its tolerance is widened to four times that noise."
            )
    return noises


class Sampler:
    def __init__(
        self, inputs: Sequence[Input], reference: Reference, inner: list[str], data: Sequence[tuple[str, Tensors]]
    ) -> None:
        self.inputs, self.reference, self.inner, self.data = inputs, reference, inner, data
        self.rng = np.random.default_rng(20_240_229)
        self.complaint = ""

    def first_samples(self) -> list[Sample]:
        samples = []
        for where, feed in self.data:
            if (sample := self._run(feed)) is None:
                raise InputError(
                    f"{self.reference.name} rejects {where}: {self.complaint}", "Check its shapes and values."
                )
            samples.append(sample)
        for end in ("max", "min", "opt"):
            shapes = [getattr(spec.range, end) for spec in self.inputs]
            if any([sample.inputs[spec.name].shape for spec in self.inputs] == shapes for sample in samples):
                continue
            if (sample := self._draw(shapes, len(samples))) is None:
                given = ", ".join(f"{spec.name}={list(shape)}" for spec, shape in zip(self.inputs, shapes, strict=True))
                raise InputError(
                    f"{self.reference.name} cannot run the model with {given}: {self.complaint}",
                    "Give shapes that the model accepts with --input, or values that it accepts with --data.",
                )
            samples.append(sample)
        # One above the smallest size has the other parity. A model may not accept it.
        between = [
            tuple(min(low + 1, high) for low, high in zip(s.range.min, s.range.max, strict=True)) for s in self.inputs
        ]
        extra = (
            [between] if between not in ([s.range.max for s in self.inputs], [s.range.opt for s in self.inputs]) else []
        )
        for shapes in (*extra, *[[spec.range.opt for spec in self.inputs]] * FEWEST_SAMPLES):
            if (shapes is between or len(samples) < FEWEST_SAMPLES) and (
                sample := self._draw(shapes, len(samples))
            ) is not None:
                samples.append(sample)
        return samples

    def further_samples(self) -> Iterator[functools.partial[list[Sample]]]:
        """Other ranges of values to try, if the first samples tell too little."""
        for span in FLOAT_RANGES[2:] if not self.data else (None,):
            yield functools.partial(self._patterns, span)

    def _patterns(self, span: tuple[float, float] | None) -> list[Sample]:
        shapes = [spec.range.opt for spec in self.inputs]
        return [sample for turn in range(4) if (sample := self._draw(shapes, turn, span, coarse=turn > 0)) is not None]

    def _draw(
        self, shapes: Sequence[Sequence[int]], turn: int, span: tuple[float, float] | None = None, coarse: bool = False
    ) -> Sample | None:
        """The first accepted draw with finite outputs, or failing that the first accepted one."""
        spans = [span] if span else [FLOAT_RANGES[turn % 2], *FLOAT_RANGES[1::2]]
        has_integers = any(spec.dtype.kind in "iu" for spec in self.inputs)
        fallback = None
        for attempt, floats in enumerate(spans):
            for limit in INTEGER_LIMITS if has_integers and not self.data else (0,):
                feed = {
                    s.name: self._values(s, tuple(shape), floats, limit, attempt > 0, coarse)
                    for s, shape in zip(self.inputs, shapes, strict=True)
                }
                if (sample := self._run(feed)) is not None:
                    if self.data or all(np.isfinite(value).all() for value in sample.outputs.values()):
                        return sample
                    fallback = fallback or sample
                    break
        return fallback

    def _values(
        self, spec: Input, shape: tuple[int, ...], span: tuple[float, float], limit: int, reuse: bool, coarse: bool
    ) -> np.ndarray:
        unit = self.rng.random(shape)
        for axis, size in enumerate(shape if coarse else ()):  # Patches stir a vision model more than white noise does.
            if size > 16:
                unit = unit.take(np.arange(size) // int(self.rng.integers(size // 12 + 1, size // 3)), axis)
        if self.data:
            seen = np.concatenate([feed[spec.name].ravel() for _, feed in self.data])
            if reuse:  # The values may have a structure, as lengths and sorted ids do.
                return np.resize(seen, shape)
            seen = seen[np.isfinite(seen)]
            is_continuous = spec.dtype.kind == "f" and (seen != np.round(seen)).any()
            low, high = (float(seen.min()), float(seen.max())) if seen.size else (0.0, 1.0)
            if spec.dtype.kind == "b":
                return np.asarray(unit < 0.5)
            if is_continuous and seen.size == 1:
                low, high = sorted((low / 2, high))
            return np.asarray(
                low + unit * (high - low) if is_continuous else np.floor(low + unit * (high - low + 1))
            ).astype(spec.dtype)
        if spec.dtype.kind == "f":
            return np.asarray(span[0] + unit * (span[1] - span[0])).astype(spec.dtype)
        top = 2 if spec.dtype.kind == "b" else min(limit, int(np.iinfo(spec.dtype).max) + 1)
        return np.asarray(np.floor(unit * top)).astype(spec.dtype)

    def _run(self, feed: Tensors) -> Sample | None:
        try:
            results = self.reference.run(feed, self.inner)
        except RejectedError as error:
            self.complaint = str(error)
            return None
        return Sample(
            feed,
            {k: v for k, v in results.items() if k not in self.inner},
            {name: results[name] for name in self.inner},
        )
