"""Calibrate an INT8 graph on the user's data, leave out its sensitive layers, and measure its accuracy."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from migrate.bundle.report import TensorSpec
from migrate.errors import ConversionError, InputError
from migrate.pipeline.checking import session_for
from migrate.pipeline.precision.accuracy import accuracy
from migrate.pipeline.precision.trials import BUDGET, LAST_CHECK, Trials, answered
from migrate.pipeline.values import Variant
from migrate.runtime import proof
from migrate.runtime.backends.interface import BuildRequest
from migrate.system.processes import isolated
from migrate.validation.arrays import Tensors
from migrate.validation.compare import Sample
from rewrites import driver
from rewrites.ir.builder import Builder
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import to_model
from rewrites.precision import measure
from rewrites.precision.int8 import draw, quantisable, scale_from, to_int8
from rewrites.precision.search import Names, sensitive
from rewrites.tuning import AS_PRODUCTS

FEWEST_TO_HOLD_OUT = 8
COSTLY, UNSUPPORTED = "costs too much of the tolerance in INT8", "this TensorRT has no INT8 convolution"


def quantise(
    graph: Graph, trials: Trials, real: int, convolutions: bool, unused: Iterable[tuple[str, Tensors]] = ()
) -> Variant:
    """Calibrate on the first `real` samples, which are the user's, and hold out every fourth if there are enough.

    `unused` is the rest of the user's data. The accuracy is measured on it and on the held-out samples.
    """
    if not convolutions:
        graph = driver.run(graph, AS_PRODUCTS).graph
    places = range(3, real, 4) if real >= FEWEST_TO_HOLD_OUT else range(0)
    held_out = [trials.samples[index] for index in places]
    others = [sample for index, sample in enumerate(trials.samples) if index not in places]
    nodes = quantisable(graph, convolutions)
    scales = _scales(graph, {node.x.name for node in nodes}, trials.on(others[: real - len(held_out)]))
    chosen = _within_budget(graph, scales, trials.on(others), [node.y.name for node in nodes])
    if held_out and max(trials.on(held_out).errors(to_int8(graph, scales, chosen))) > LAST_CHECK:
        # These samples are in the bundle and must pass. Once they have steered the choice, they are not held out.
        chosen, held_out = _within_budget(graph, scales, trials, chosen), []
    reasons = {COSTLY: len(nodes) - len(chosen), UNSUPPORTED: len(quantisable(graph)) - len(nodes)}
    result = to_int8(graph, scales, chosen)
    record = driver.Record("to_int8", len(chosen), {reason: number for reason, number in reasons.items() if number})
    if not chosen:
        return Variant("int8", "int8", result, [record])
    unseen = itertools.chain(held_out, _answered(graph, unused, trials))
    figures = accuracy(result, unseen, trials, True) or accuracy(result, trials.samples[:real], trials, False)
    return Variant("int8", "int8", result, [record], accuracy=figures)


def _within_budget(graph: Graph, scales: dict[str, float], trials: Trials, chosen: list[str]) -> list[str]:
    while chosen and max(found := trials.errors(to_int8(graph, scales, chosen))) > BUDGET:
        left_out = sensitive(chosen, partial(_error, graph, scales, trials.on_worst(found), Names(chosen)), BUDGET)
        chosen = [name for name in chosen if name not in left_out]
    return chosen


def _answered(graph: Graph, data: Iterable[tuple[str, Tensors]], trials: Trials) -> Iterator[Sample]:
    """Yield the data with the proven fp32 graph's answers."""
    like = trials.samples[0]
    with session_for(graph, trials.scratch) as session:
        for where, feed in data:
            try:
                yield answered(session, {**like.inputs, **feed}, like)
            except ConversionError as error:
                raise InputError(f"the model rejects {where}: {error}", "Check its shapes and values.") from error


def _error(graph: Graph, scales: dict[str, float], trials: Trials, chosen: Names, left_out: Names) -> float:
    return trials.errors(to_int8(graph, scales, chosen - left_out))[0]


def _scales(graph: Graph, names: set[str], trials: Trials) -> dict[str, float]:
    draws = defaultdict(list)
    for outputs in trials.outputs(measure.measuring(graph, draw, names)) if names else ():
        for name, values in outputs.items():
            draws[name.removeprefix(measure.PREFIX)].append(values)
    return {name: scale_from(values) for name, values in draws.items()}


def builds_convolutions(scratch: Path) -> bool:
    """Tell whether the installed TensorRT builds an INT8 convolution. TensorRT-RTX does from 1.7."""
    b = Builder()
    x = b.input("x", np.float32, (1, 16, 8, 8))
    y = x.apply("Conv", x.like(np.ones((16, 16, 3, 3))))
    path = scratch / "probe.onnx"
    path.write_bytes(to_model(to_int8(Graph(b, {"y": y}), {"x": 1.0}, [y.name])).SerializeToString())
    try:
        isolated("trying INT8", proof.build, BuildRequest(path, [TensorSpec("x", "float32", [1, 16, 8, 8])]), None)
    except ConversionError:
        return False
    finally:
        path.unlink()
    return True
