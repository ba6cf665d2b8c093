"""--io-layout: give the engine channels-first inputs and outputs, as UFF engines had."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from migrate.events import Log
from migrate.frontends.model import NEXT
from migrate.pipeline.values import Evidence
from migrate.validation.arrays import Tensors
from migrate.validation.compare import Sample
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Value
from rewrites.layout.assign import channel_axes


def moved_shape(shape: Sequence[Any]) -> list[Any]:
    return [shape[axis] for axis in _order(len(shape))]


def _order(rank: int) -> list[int]:
    """Return the permutation to channels-first. At rank 3, only an image without a batch axis is moved."""
    return [2, 0, 1] if rank == 3 else [0, rank - 1, *range(1, rank - 1)]


def apply(layout: str, graph: Graph, evidence: Evidence, log: Log) -> tuple[Graph, Evidence, frozenset[str]]:
    """Return the graph and the evidence in the engine's layout, and the names of the tensors that were transposed."""
    probes, detections, state = evidence.probes, evidence.criteria.detections, evidence.first_state
    if layout == "keep":
        return graph, evidence, frozenset()
    channels = channel_axes(graph)
    outputs = [value for value in graph.outputs if value.name not in (*probes, *detections)] if layout == "nchw" else []

    def is_channels_last(value: Value) -> bool:
        if value.rank == 3:
            return value in graph.inputs and channels.get(value) == (2, 4)
        return value.rank in (4, 5) and channels.get(value, (value.rank - 1, 0))[0] != 1

    inputs = {value.name for value in graph.inputs}
    paired = {name + end for name in state for end in ("", NEXT)}  # An output of state follows its input.
    moved = frozenset(value.name for value in (*graph.inputs, *outputs) if is_channels_last(value))
    moved = moved - paired | {name + end for name in paired & moved & inputs for end in ("", NEXT)}
    if moved:
        log.note(f"Channels-first in the engine: {', '.join(sorted(moved))}.")
    else:
        sides = "input or output" if layout == "nchw" else "input"
        log.note(f"--io-layout {layout} changes nothing here: no {sides} is channels-last.")

    class Mover(Retracer):
        def input(self, tensor: Value) -> Value:
            if tensor.name not in moved:
                return self.b.input(tensor.name, tensor.dtype, tensor.shape)
            return self.b.input(tensor.name, tensor.dtype, moved_shape(tensor.shape)).transpose(
                np.argsort(_order(tensor.rank))
            )

        def output(self, tensor: Value) -> Mapping[str, Value]:
            value = self.get(tensor)
            return {tensor.name: value.transpose(_order(value.rank)) if tensor.name in moved else value}

    samples, calls = ([moved_sample(sample, moved) for sample in side] for side in (evidence.samples, evidence.calls))
    first = moved_sample(Sample(state, {}), moved).inputs
    return Mover(graph).run(), replace(evidence, samples=samples, calls=calls, first_state=first), moved


def moved_sample(sample: Sample, moved: Collection[str]) -> Sample:
    def transposed(arrays: Tensors) -> Tensors:
        return {n: np.ascontiguousarray(a.transpose(_order(a.ndim))) if n in moved else a for n, a in arrays.items()}

    return Sample(transposed(sample.inputs), transposed(sample.outputs), sample.probes)
