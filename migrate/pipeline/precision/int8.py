"""Find the scales of an INT8 graph, leave out its sensitive layers, and measure its accuracy."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from migrate.bundle.report import TensorSpec
from migrate.errors import ConversionError, InputError
from migrate.pipeline.checking import session_for
from migrate.pipeline.precision.accuracy import accuracy
from migrate.pipeline.precision.trials import BUDGET, LAST_CHECK, Trials, answered
from migrate.pipeline.values import Proven, Variant
from migrate.runtime import proof
from migrate.runtime.backends.interface import BuildRequest
from migrate.samples.data import MOST_SAMPLES, Unread, spread
from migrate.system.processes import isolated
from migrate.validation.compare import Sample
from rewrites import driver
from rewrites.ir.builder import Builder
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import to_model
from rewrites.ir.values import Node
from rewrites.order import DEFAULT
from rewrites.precision import measure
from rewrites.precision.half import half_nodes, simulate_half, to_half
from rewrites.precision.int8 import draw, has_kernel, layers, scale_for, scale_from, to_int8
from rewrites.precision.placement import needing_scales
from rewrites.precision.search import Names, sensitive
from rewrites.precision.trained import known_ranges, quantisers, without_rounding
from rewrites.tuning import AS_PRODUCTS

FEWEST_TO_HOLD_OUT, DEQUANTISE = 8, "DequantizeLinear"
COSTLY, UNSUPPORTED = "costs too much of the tolerance in INT8", "this TensorRT has no INT8 convolution"
FOR_ROUNDINGS = 0.7 * BUDGET
"""The share of the tolerance that dropping fake roundings may use. Squares of errors add up, so it leaves half."""
HOPELESS = 3 * BUDGET
"""With this error in INT8 throughout, only about a ninth of equally sensitive layers could stay in it."""
NEEDED = "the outputs depend on this rounding"
NO_KERNEL = "TensorRT has no INT8 kernel for such groups or so few channels"
NO_RANGE = "its input has no trained range, and there is no --data to measure one"


def require_trained_ranges(graph: Graph) -> None:
    if not quantisers(graph):
        raise InputError(
            "--precision int8 needs the range of each activation, and the model has none from fake quantisation.",
            "Give real inputs to calibrate on with --data.",
        )


def quantise(
    proven: Proven,
    trials: Trials,
    convolutions: bool,
    unused: Sequence[Unread],
    wanted: int | None = None,
    is_sought: bool = True,
) -> Variant:
    """Take the ranges from training, and measure the others on the user's samples, less every fourth if there are many.

    `unused` is the rest of the user's data. It fills the calibration up to `wanted` samples. The accuracy is measured
    on what is left of it, and on the held-out samples. Unless INT8 `is_sought`, a hopeless error ends the search.
    """
    real, is_trained = proven.evidence.real, bool(quantisers(proven.legal))
    places = range(3, real, 4) if real >= FEWEST_TO_HOLD_OUT else range(0)
    wanted = real - len(places) if wanted is None else wanted
    places = places[: max(real + len(unused) - wanted, 0)]
    held_out = [trials.samples[index] for index in places]
    others = trials.on([sample for index, sample in enumerate(trials.samples) if index not in places])
    own = [others.samples[index] for index in spread(real - len(places), wanted)]
    further = set(spread(len(unused), wanted - len(own)))
    calibration: list[Unread] = [("a sample of --data", partial(dict, sample.inputs)) for sample in own]
    calibration += [unused[index] for index in sorted(further)]
    unused = [sample for index, sample in enumerate(unused) if index not in further]
    for start, made in _starts(proven, others):
        graph, records = start if convolutions else driver.run(start, AS_PRODUCTS).graph, made
        scales = {name: scale_for(*ends) for name, ends in known_ranges(graph).items()} if is_trained else {}
        scales |= _scales(graph, needing_scales(graph, layers(graph)) - set(scales), calibration, trials)
        obstacles = {node.y.name: _obstacle(node, convolutions, scales) for node in layers(graph)}
        chosen = [name for name, why in obstacles.items() if not why]
        if (error := max(others.errors(to_int8(graph, scales, chosen)))) <= BUDGET:
            break
    else:
        chosen = _within_budget(graph, scales, others, chosen) if is_sought or error <= HOPELESS else []
    if chosen and held_out and max(trials.on(held_out).errors(to_int8(graph, scales, chosen))) > LAST_CHECK:
        # These samples are in the bundle and must pass. Once they have steered the choice, they are not held out.
        chosen, held_out = _within_budget(graph, scales, trials, chosen), []
    reasons = Counter(why or COSTLY for name, why in obstacles.items() if name not in chosen)
    result, records = to_int8(graph, scales, chosen), [*records, driver.Record("to_int8", len(chosen), dict(reasons))]
    if not chosen or not real:
        return Variant("int8", "int8", result, records)
    unseen = itertools.chain(held_out, _answered(proven.plain.graph, unused, trials))
    figures = accuracy(result, unseen, trials, True) or accuracy(result, trials.samples[:real], trials, False)
    return Variant("int8", "int8", result, records, accuracy=figures)


def with_rest_in_half(graph: Graph, islands: Names, trials: Trials) -> Graph | None:
    """Lower the layers that are not in INT8 to fp16. `islands` are those of the graph before it was quantised."""
    labels = {name.partition("#")[0] for name in islands}
    kept = [n.y.name for n in graph.walk() if n.y.label in labels or any(x.made_by(DEQUANTISE) for x in n.inputs)]
    if not half_nodes(graph, kept) or max(trials.errors(simulate_half(graph, kept))) > LAST_CHECK:
        return None
    return to_half(graph, kept)


def _starts(proven: Proven, trials: Trials) -> Iterator[tuple[Graph, list[driver.Record]]]:
    """Yield the graphs to quantise: without any fake rounding, and then with those that the outputs depend on.

    A rounding that stays is a float pass between two INT8 layers. The rewrites fold a fake quantisation's steps into
    the layers around it, so this starts from the graph before them.
    """
    if not (found := quantisers(proven.legal)):
        yield proven.plain.graph, []
        return
    faulty = {record.name for record in proven.plain.records if record.rolled_back}

    def dropped(kept: Names) -> Graph:
        return without_rounding(proven.legal, {name: found[name] for name in found.keys() - kept})

    def rewritten(kept: Names) -> tuple[Graph, list[driver.Record]]:
        record = driver.Record("drop_fake_rounding", len(found) - len(kept), {NEEDED: len(kept)} if kept else {})
        return driver.run(dropped(kept), [step for step in DEFAULT if step.name not in faulty]).graph, [record]

    def error(worst: Trials, kept: Names, more: Names) -> float:
        return worst.errors(dropped(kept | more))[0]

    yield rewritten(kept := Names())
    can_help = max(trials.errors(proven.legal)) <= FOR_ROUNDINGS
    while can_help and len(kept) < len(found) and max(errors := trials.errors(dropped(kept))) > FOR_ROUNDINGS:
        left = [name for name in found if name not in kept]
        kept |= sensitive(left, partial(error, trials.on_worst(errors), kept), FOR_ROUNDINGS)
    if kept:
        yield rewritten(kept)


def _obstacle(layer: Node, convolutions: bool, scales: dict[str, float]) -> str | None:
    if layer.op.startswith("Conv") and not convolutions:
        return UNSUPPORTED
    return NO_KERNEL if not has_kernel(layer) else NO_RANGE if layer.x.name not in scales else None


def _within_budget(graph: Graph, scales: dict[str, float], trials: Trials, chosen: list[str]) -> list[str]:
    while chosen and max(found := trials.errors(to_int8(graph, scales, chosen))) > BUDGET:
        left_out = sensitive(chosen, partial(_error, graph, scales, trials.on_worst(found), Names(chosen)), BUDGET)
        chosen = [name for name in chosen if name not in left_out]
    return chosen


def _answered(graph: Graph, data: Iterable[Unread], trials: Trials) -> Iterator[Sample]:
    """Yield the data with the proven fp32 graph's answers."""
    like = trials.samples[0]
    with session_for(graph, trials.scratch) as session:
        for where, read in data:
            with _rejecting(where):
                sample = answered(session, {**like.inputs, **read()}, like)
            yield sample


@contextmanager
def _rejecting(where: str) -> Iterator[None]:
    try:
        yield
    except ConversionError as error:
        raise InputError(f"the model rejects {where}: {error}", "Check its shapes and values.") from error


def _error(graph: Graph, scales: dict[str, float], trials: Trials, chosen: Names, left_out: Names) -> float:
    return trials.errors(to_int8(graph, scales, chosen - left_out))[0]


def _scales(graph: Graph, names: set[str], data: Sequence[Unread], trials: Trials) -> dict[str, float]:
    """Measure the tensors on every sample. The more samples there are, the fewer values of each are kept."""
    if not names or not data:
        return {}
    draws, peaks, stride = defaultdict(list), defaultdict[str, float](float), -(-len(data) // MOST_SAMPLES)
    with session_for(measure.measuring(graph, draw, names), trials.scratch) as session:
        for index, (where, read) in enumerate(data):
            with _rejecting(where):
                outputs = session.run({**trials.samples[0].inputs, **read()})
            for name, values in outputs.items():
                draws[name].append(values[index % stride :: stride].copy())
                peaks[name] = max(peaks[name], float(np.nan_to_num(values[0], posinf=0)))
    return {
        name.removeprefix(measure.PREFIX): scale_from([*kept, np.array([peaks[name]] * (stride > 1))])
        for name, kept in draws.items()
    }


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
