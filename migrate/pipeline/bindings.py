"""Describe the engine's inputs and outputs."""

from __future__ import annotations

from migrate.bundle.report import TensorSpec
from migrate.events import Log
from migrate.frontends.model import Model
from migrate.pipeline.io_layout import moved_shape
from migrate.pipeline.values import Conversion, Proven
from rewrites.ir.graph import Graph
from rewrites.ir.values import Value


def describe(model: Model, proven: Proven) -> tuple[list[TensorSpec], list[TensorSpec]]:
    graph, given, probes = proven.plain.graph, {spec.name: spec for spec in model.inputs}, proven.evidence.probes

    def spec(value: Value, source: str) -> TensorSpec:
        shape = [size if isinstance(size, int) else -1 for size in value.shape]
        return TensorSpec(value.name, value.dtype.name, shape, source=source, channels_first=value.name in proven.moved)

    inputs = []
    for value in graph.inputs:
        found, order = given[value.name], moved_shape if value.name in proven.moved else list
        (low, usual, high), *profiles = (
            [order(end) for end in (part.min, part.opt, part.max)] for part in (found.range, *found.range.profiles)
        )
        inputs.append(
            spec(value, found.tensor)._replace(min_shape=low, opt_shape=usual, max_shape=high, profiles=profiles)
        )
    outputs = []
    for value in graph.outputs:
        is_original = value.name in proven.source.results  # Any other output is the NAME_shape of a padded one.
        if (value.name if is_original else value.name.removesuffix("_shape")) not in probes:
            outputs.append(spec(value, model.outputs.get(value.name, value.name) if is_original else ""))
    return inputs, outputs


def explain(done: Conversion, source: Graph, log: Log) -> None:
    """Say where the engine's inputs and outputs differ from the model's."""
    types = {value.name: value.dtype for value in (*source.inputs, *source.outputs)}
    for spec in (*done.inputs, *done.outputs):
        if spec.name not in types:
            padded = spec.name.removesuffix("_shape")
            log.note(f"The size of {padded!r} depends on the data: it is padded, and {spec.name!r} is its shape.")
        elif types[spec.name] != spec.dtype:
            log.warn(f"This TensorRT has no {types[spec.name]} binding: {spec.name!r} is {spec.dtype} in the engine.")
