"""Calibrate an INT8 graph on the user's data, leave out its sensitive layers, and measure its accuracy."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from migrate.compare import trimmed
from migrate.errors import ConversionError
from migrate.precision.trials import BUDGET, Trials
from migrate.report.record import TensorSpec
from migrate.target import jobs
from migrate.target.child import isolated
from rewrites import driver
from rewrites.core.builder import Builder
from rewrites.core.graph import Graph
from rewrites.core.serialise import to_model
from rewrites.precision import measure
from rewrites.precision.int8 import draw, quantisable, scale_from, to_int8
from rewrites.precision.search import sensitive
from rewrites.tuning import AS_PRODUCTS

FEWEST_TO_HOLD_OUT = 8
COSTLY, NO_FORM = "costs too much of the tolerance in INT8", "this TensorRT has no INT8 convolution"


@dataclass
class Quantised:
    graph: Graph
    record: driver.Record
    accuracy: dict[str, dict[str, float]]


def quantise(graph: Graph, trials: Trials, real: int, convolutions: bool) -> Quantised:
    """The first `real` samples are the user's. From enough of them, every fourth is kept out of the calibration."""
    if not convolutions:
        graph = driver.run(graph, AS_PRODUCTS).graph
    given = trials.samples[:real]
    held_out = given[3::4] if real >= FEWEST_TO_HOLD_OUT else []
    calibration = [sample for index, sample in enumerate(given) if not held_out or index % 4 != 3]
    nodes = quantisable(graph, convolutions)
    scales = _scales(graph, {node.x.name for node in nodes}, replace(trials, samples=calibration))
    chosen = [node.y.name for node in nodes]
    while chosen and max(found := trials.errors(to_int8(graph, scales, chosen))) > BUDGET:
        left_out = sensitive(chosen, partial(_error, graph, scales, trials.on_worst(found), set(chosen)), BUDGET)
        chosen = [name for name in chosen if name not in left_out]
    reasons = {COSTLY: len(nodes) - len(chosen), NO_FORM: len(quantisable(graph)) - len(nodes)}
    result = to_int8(graph, scales, chosen)
    return Quantised(
        result,
        driver.Record("to_int8", len(chosen), {reason: number for reason, number in reasons.items() if number}),
        _accuracy(result, replace(trials, samples=held_out or given), bool(held_out)),
    )


def _error(graph: Graph, scales: dict[str, float], trials: Trials, chosen: set[str], left_out: set[str]) -> float:
    return trials.errors(to_int8(graph, scales, chosen - left_out))[0]


def _scales(graph: Graph, names: set[str], trials: Trials) -> dict[str, float]:
    draws = defaultdict(list)
    for outputs in trials.outputs(measure.measuring(graph, draw, names)) if names else ():
        for name, values in outputs.items():
            draws[name.removeprefix(measure.PREFIX)].append(values)
    return {name: scale_from(values) for name, values in draws.items()}


def _accuracy(graph: Graph, trials: Trials, is_held_out: bool) -> dict[str, dict[str, float]]:
    """For each float output: the cosine to the reference, and how often both are largest at the same last index."""
    pairs = defaultdict(list)
    for got, sample in zip(trials.outputs(graph), trials.samples, strict=True):
        for name, want in sample.outputs.items():
            found = trimmed(got, name, sample.outputs)
            if want.dtype.kind == "f" and want.size and found.shape == want.shape:
                pairs[name].append((found, want))
    accuracy: dict[str, dict[str, float]] = {}
    for name in pairs.keys() - set(trials.criteria.detections):
        a, b = (
            np.nan_to_num(np.concatenate([pair[side].ravel() for pair in pairs[name]]).astype(float)) for side in (0, 1)
        )
        cosine = float(a @ b / max(float(np.linalg.norm(a) * np.linalg.norm(b)), 1e-300))
        accuracy[name] = {"cosine": cosine, "samples": len(pairs[name]), "held_out": is_held_out}
        if all(want.ndim and want.shape[-1] > 1 for _, want in pairs[name]):
            agreeing = np.concatenate([np.ravel(got.argmax(-1) == want.argmax(-1)) for got, want in pairs[name]])
            accuracy[name]["top1_agreement"] = float(agreeing.mean())
    return accuracy


def builds_convolutions(scratch: Path) -> bool:
    """Whether the installed TensorRT builds an INT8 convolution. TensorRT-RTX does from 1.7."""
    b = Builder()
    x = b.input("x", np.float32, (1, 16, 8, 8))
    y = x.apply("Conv", x.like(np.ones((16, 16, 3, 3))))
    path = scratch / "probe.onnx"
    path.write_bytes(to_model(to_int8(Graph(b, {"y": y}), {"x": 1.0}, [y.name])).SerializeToString())
    try:
        isolated("trying INT8", jobs.try_building, path, [TensorSpec("x", "float32", [1, 16, 8, 8])])
    except ConversionError:
        return False
    finally:
        path.unlink()
    return True
