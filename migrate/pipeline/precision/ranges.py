"""Draw inputs over the ranges that they commonly have, for a model that came without data."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator

import numpy as np

from migrate.errors import ConversionError
from migrate.pipeline.checking import session_for
from migrate.pipeline.precision.trials import Trials, WideSample, answered
from migrate.samples.sampler import PIXELS, Span, in_patches
from migrate.validation.compare import Sample
from rewrites.ir import kinds
from rewrites.ir.graph import Graph

STANDARDISED, CENTRED, AUDIO, UNSIGNED_16 = (-2.2, 2.7), (-128.0, 152.0), (-32768.0, 32767.0), (0.0, 65535.0)
"""STANDARDISED is pixels less ImageNet's means, over its deviations. CENTRED is pixels less 128, or those means."""
WHOLE: dict[str, Span] = {"int8": (-128.0, 127.0), "int16": AUDIO, "uint16": UNSIGNED_16}
"""Integers of these types are measurements, which fill their type. The proof's own samples fill uint8."""
SHORTEST_SOUND, LONGEST_FEATURES = 128, 4096


def common_ranges(graph: Graph, trials: Trials, state: Collection[str] = ()) -> list[WideSample]:
    """Return samples beyond the proof's own -1..1 and 0..1, with the answers of the fp32 graph.

    A range is left out if the graph has no answer for it, as a logarithm has none for negative numbers.
    """
    like = max(trials.samples, key=lambda sample: sum(value.size for value in sample.inputs.values()))
    rng, found = np.random.default_rng(0), []
    with session_for(graph, trials.scratch) as session:
        for span, names in _choices(graph, like, state):
            feed = {**like.inputs, **{name: _drawn(rng, span, like.inputs[name]) for name in names}}
            try:
                sample = answered(session, feed, like)
            except ConversionError:  # The values are indices.
                continue
            if _not_finite(sample) <= _not_finite(like):
                found.append(WideSample.of(sample, span))
    return found


def _choices(graph: Graph, like: Sample, state: Collection[str]) -> Iterator[tuple[Span, list[str]]]:
    """Yield each range with its inputs: the largest float ones, since others may be settings, and then all."""
    fed = {name: value for name, value in like.inputs.items() if name not in state}
    floats = [name for name, value in like.inputs.items() if value.dtype.kind == "f"]
    sizes = {name: fed[name].size for name in floats if name in fed}
    largest = [name for name, size in sizes.items() if size == max(sizes.values())]
    for span in (STANDARDISED, PIXELS, CENTRED) if sizes else ():
        yield span, largest
    if len(largest) < len(floats):
        yield PIXELS, floats
    numbers = {name: value for name, value in fed.items() if value.dtype.kind == "f" or value.dtype == np.int32}
    if sounds := [name for name, value in numbers.items() if _is_sound(graph, name, value.shape)]:
        yield AUDIO, sounds
    for dtype, span in WHOLE.items():
        if names := [name for name, value in like.inputs.items() if value.dtype == dtype]:
            yield span, names


def _is_sound(graph: Graph, name: str, shape: tuple[int, ...]) -> bool:
    """Tell whether an input is one long axis of one or two channels, and no features, flat picture or indices."""
    length = max(shape, default=0)
    rest = shape[1:] if shape and shape[0] != length else shape
    if length < SHORTEST_SOUND or math.prod(rest) > 2 * length:
        return False
    if re.search("audio|wav|pcm|sound|speech", name, re.IGNORECASE):
        return True
    is_square = any(math.isqrt(length // depth) ** 2 * depth == length for depth in (1, 3))
    views = {value for value in graph.inputs if value.name == name}
    for node in graph.nodes:
        if not views.intersection(node.inputs):
            continue
        if node.op == "Gather" and node.inputs[1] in views:
            return False
        if node.op in ("Gemm", "MatMul") and isinstance(node.x.shape[-1], int) and node.x.shape[-1] >= length:
            return length > LONGEST_FEATURES and (length % 100 == 0 or not is_square)
        if node.op in ("Gemm", "MatMul") and length in node.y.shape and node.x.rank == 2:
            return False  # The long axis is the batch.
        if node.op == "Conv" and node.x.rank == 4 and all(isinstance(n, int) and n > 2 for n in node.x.shape[2:]):
            return False
        if node.op in kinds.ELEMENTWISE | kinds.RESHAPES | {"Concat", "Pad", "Transpose"}:
            views.add(node.y)
    return True


def _drawn(rng: np.random.Generator, span: Span, like: np.ndarray) -> np.ndarray:
    """Draw part noise and part even patches, in which a filter's terms add up and do not cancel."""
    noise, patches, choice = (rng.random(like.shape, np.float32) for _ in range(3))
    unit = np.where(in_patches(choice, rng) < 0.5, noise, in_patches(patches, rng))
    return np.asarray(span[0] + unit * (span[1] - span[0])).astype(like.dtype)


def _not_finite(sample: Sample) -> int:
    return sum(int(np.count_nonzero(~np.isfinite(value))) for value in sample.outputs.values())
