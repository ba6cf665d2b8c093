"""Gather the samples that the proof rests on, and make sure that a check on them could fail."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from migrate.errors import InputError
from migrate.events import Log
from migrate.frontends.model import Exported, Model, Reference, RejectedError
from migrate.samples.sampler import Sampler
from migrate.validation import strength
from migrate.validation.arrays import TOLERANCES, Noise, Tensors, Tolerance, measure_noise
from migrate.validation.compare import Criteria, Sample
from migrate.validation.detections import count_detections, in_order_of
from migrate.validation.strength import weakness

MOST_PROBES = 16
CALM_SCALES = (1e-2, 1e-4)
"""Noise of full size can drive a recurrence into chaos, where real inputs such as one-hot rows do not."""


@dataclass(frozen=True)
class Gathered:
    samples: list[Sample]
    probes: list[str] = field(default_factory=list)
    noise: dict[str, Noise] = field(default_factory=dict)


@dataclass
class _Review:
    probes: dict[str, str] = field(default_factory=dict)
    """The inner tensors to compare too, each with the reason."""
    weak: dict[str, str] = field(default_factory=dict)
    """The outputs whose check says little, and that no inner tensor makes up for."""
    coarse: dict[str, str] = field(default_factory=dict)
    """The outputs whose check says little at the engine's precision."""

    @property
    def unproven(self) -> dict[str, str]:
        return {name: why for name, why in self.weak.items() if why not in strength.MILD}


def gather_samples(
    model: Model,
    exported: Exported,
    reference: Reference,
    data: Sequence[tuple[str, Tensors]],
    tolerance: Tolerance,
    precision: str,
    cut_advice: Callable[[], str],
    log: Log,
) -> Gathered:
    earlier = {name: _earlier(model, exported, name) for name, value in exported.outputs.items() if value.from_data}
    inner = {tensor for tensors in earlier.values() for tensor in tensors} - set(model.outputs)

    def draw(scale: float) -> tuple[list[Sample], _Review]:
        sampler = Sampler(model.inputs, reference, sorted(inner), data, scale)
        return _draw(sampler, earlier, exported.detections, tolerance, precision)

    def noise_of(samples: list[Sample], review: _Review) -> dict[str, Noise | None]:
        return _noise(reference, samples, list(review.probes), exported.detections, tolerance)

    samples, review = draw(1.0)
    if earlier and len(review.unproven) == len(earlier):
        is_loose = tolerance.rtol > TOLERANCES["fp32"].rtol or tolerance.atol > TOLERANCES["fp32"].atol
        raise InputError(
            "no check could fail on these inputs, so nothing can be proven.",
            *(f"Output {name!r} {why} in every sample." for name, why in review.unproven.items()),
            "Give inputs that the model responds to with --data, or name an earlier tensor with --output.",
            cut_advice(),
            "A smaller --rtol or --atol may be enough." if is_loose else "",
        )
    noises = noise_of(samples, review)
    erratic = [name for name, noise in noises.items() if noise is None]
    for scale in CALM_SCALES if erratic and not data and any(s.dtype.kind == "f" for s in model.inputs) else ():
        calm, its_review = draw(scale)
        is_as_strong = its_review.weak.keys() <= review.weak.keys() and len(its_review.unproven) <= len(review.unproven)
        if is_as_strong and None not in (its_noises := noise_of(calm, its_review)).values():
            samples, review, noises = calm, its_review, its_noises
            log.warn(
                f"On random inputs of full size, rounding errors change {erratic[0]!r} altogether in {reference.name} "
                f"itself, so the samples are {1 / scale:.0f} times smaller. Give real inputs with --data."
            )
            break
    probes = list(review.probes)
    for name in probes:
        log.note(f"{review.probes[name]}, so {name!r} is compared too.")
    for name, why in (review.coarse | review.weak).items():
        if why != strength.SATURATED:  # Sparse outputs look the same, and hide nothing.
            log.warn(f"Output {name!r} {why} on these samples, so its check says little. Give others with --data.")
    for (where, _), sample in zip(data, samples, strict=False):
        if with_nan := [name for name, y in sample.outputs.items() if y.dtype.kind == "f" and np.isnan(y).any()]:
            log.warn(f"{reference.name} gives NaN in {with_nan[0]!r} for {where}, and those values prove little.")
    if not data:
        log.note("The samples are random. Real inputs, given with --data, make a stronger proof.")
    for name, noise in noises.items():
        if noise is None:
            log.warn(f"{reference.name} is not reproducible on {name!r}: rounding errors change it altogether.")
        else:
            log.warn(
                f"A rounding error in the inputs moves {name!r} in {reference.name} itself: "
                f"{noise.share:.2%} of its values, by up to {noise.largest:.1e} of the largest. "
                "Its tolerance is widened to four times that noise."
            )
    return Gathered(samples, probes, {name: noise for name, noise in noises.items() if noise is not None})


def _draw(
    sampler: Sampler,
    earlier: Mapping[str, Sequence[str]],
    detections: Sequence[str],
    tolerance: Tolerance,
    precision: str,
) -> tuple[list[Sample], _Review]:
    """Draw until a check of each output could fail. The samples hold the inner tensors that the review names."""
    samples = sampler.first_samples()
    review = _review(samples, earlier, detections, tolerance)
    for more in sampler.further_samples() if review.unproven else ():
        wider = _review(samples + more, earlier, detections, tolerance)
        if len(wider.unproven) < len(review.unproven):
            samples, review = samples + more, wider
        if not review.unproven:
            break
    if precision != "fp32":  # The engine is held to a wider tolerance than the ONNX model is.
        coarse = _review(samples, earlier, detections, TOLERANCES[precision])
        review.probes = {**coarse.probes, **review.probes}
        review.coarse = dict.fromkeys(coarse.unproven, "changes less than the engine's tolerance")
    review.probes = dict(itertools.islice(review.probes.items(), MOST_PROBES))
    return [sample._replace(probes={name: sample.probes[name] for name in review.probes}) for sample in samples], review


def _earlier(model: Model, exported: Exported, output: str) -> list[str]:
    """Return the tensors before an output that an engine can give too. Those that are outputs go by that name."""
    if output in exported.detections:
        return []
    names = {tensor: name for name, tensor in model.outputs.items()}
    values = ((tensor, exported.find(tensor)) for tensor in model.earlier(output))
    return [
        names.get(tensor, tensor)
        for tensor, value in values
        if value is not None and value.from_data and not value.sized_by_data and value.dtype.kind == "f"
    ]


def _review(
    samples: Sequence[Sample], earlier: Mapping[str, Sequence[str]], detections: Sequence[str], tolerance: Tolerance
) -> _Review:
    review = _Review()
    for name, tensors in earlier.items():
        why = weakness(samples, name, tolerance)
        wanted, fallback = why and f"Output {name!r} {why}", None
        for tensor in tensors:
            flaw, is_part = weakness(samples, tensor, tolerance), strength.is_part(samples, tensor, name)
            if is_part and flaw is not None:
                wanted = wanted or f"A part of output {name!r} {flaw}"
            elif is_part and strength.is_dwarfed(samples, tensor, name):
                review.probes.setdefault(tensor, f"A part of output {name!r} is far smaller than the rest")
            elif wanted and flaw is None:
                review.probes.setdefault(tensor, wanted)
                why = wanted = None
            elif flaw in strength.MILD:
                fallback = fallback or tensor
        if why is not None and why not in (strength.SATURATED, strength.FAINT) and fallback is not None:
            review.probes.setdefault(fallback, f"Output {name!r} {why}")
        elif why is not None and name not in detections:
            review.weak[name] = why
    found = [name for name in detections if name in earlier]
    if found and not any(count_detections({name: s.outputs[name] for name in detections}) for s in samples):
        review.weak.update(dict.fromkeys(found, "holds no detection"))
    elif found and all(weakness(samples, name, tolerance) not in (None, *strength.MILD) for name in found):
        review.weak.update(dict.fromkeys(found, "is the same"))
    review.probes = {tensor: reason for tensor, reason in review.probes.items() if tensor not in samples[0].outputs}
    return review


def _noise(
    reference: Reference,
    samples: list[Sample],
    probes: list[str],
    detections: list[str],
    tolerance: Tolerance,
) -> dict[str, Noise | None]:
    """Return the noise of each tensor that has some, or None where accepting it would let any answer pass."""

    def perturbed(count: int, first_seed: int) -> Iterator[tuple[Tensors, Tensors]]:
        for seed, sample in enumerate(itertools.islice(itertools.cycle(samples), count), first_seed):
            try:
                again = reference.run(sample.inputs, probes, seed)
            except RejectedError:
                continue
            yield in_order_of(again, {name: sample.outputs[name] for name in detections}), sample.expected

    def measured(runs: list[tuple[Tensors, Tensors]], against: Tolerance) -> dict[str, Noise]:
        found = {name: measure_noise(((a[name], b[name]) for a, b in runs), against) for name in samples[0].expected}
        return {name: noise for name, noise in found.items() if noise is not None}

    runs = list(perturbed(min(len(samples), 4), 0))
    if measured(runs, TOLERANCES["fp32"]):
        runs += perturbed(max(len(samples), 6), 100)
    noises = measured(runs, tolerance)
    return {name: None if _hides_faults(samples, name, noise, tolerance) else noise for name, noise in noises.items()}


def _hides_faults(samples: Sequence[Sample], name: str, noise: Noise, tolerance: Tolerance) -> bool:
    values = np.concatenate([sample.expected[name].ravel() for sample in samples]).astype(np.float64)
    values = values[np.isfinite(values)]
    if noise.share > 0.2 and values.size and noise.rms * np.abs(values).max() > 0.25 * values.std():
        return True
    plain, widened = Criteria(tolerance), Criteria(tolerance, {name: noise})
    return strength.can_fail(samples, plain, [name]) and not strength.can_fail(samples, widened, [name])
