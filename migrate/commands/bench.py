"""`bench`: how fast a bundle's engine is on this GPU, and how much memory it takes."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass

import numpy as np

from migrate.bundle.folder import Bundle
from migrate.commands.finish import no_gpu
from migrate.errors import InputError, suggest
from migrate.options import Options, ShapeLike, ShapeRange
from migrate.report.html import shape_text
from migrate.runtime import timing
from migrate.runtime.backends.installed import backend, machine, plugin_libraries
from migrate.runtime.gpu_lock import gpu_lock
from migrate.runtime.plugins import check_plugins
from migrate.runtime.runner import Runner
from migrate.system.processes import isolated
from migrate.validation.arrays import Tensors

SECONDS = 2.0


@dataclass(frozen=True)
class Benchmark:
    """Times are in milliseconds, with the keys "median", "p90" and "p99"."""

    gpu: str
    library: str
    shapes: dict[str, list[int]]
    runs: int
    latency_ms: dict[str, float]
    """On the GPU alone."""
    end_to_end_ms: dict[str, float]
    """From NumPy arrays to NumPy arrays."""
    inferences_per_second: float
    memory_bytes: dict[str, int]
    """The engine's "file", its "scratch" memory, its input and output "buffers", and all it took on the "gpu"."""
    load_seconds: float
    cuda_graph: bool
    layers_ms: dict[str, float]
    """Slowest first. Measured without a CUDA graph, so they add up to more than the latency."""
    format_version: int = 1

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)


def bench(
    bundle: str | os.PathLike[str],
    *,
    inputs: Mapping[str, ShapeLike] | Sequence[str] | None = None,
    seconds: float = SECONDS,
    plugins: Sequence[str | os.PathLike[str]] = Options.plugins,
) -> Benchmark:
    """Time the bundle's engine on its stored samples, at its usual shapes or at those in `inputs`. No file changes."""
    if not 0 < seconds < math.inf:
        raise InputError(f"--seconds is {seconds}.", "Give a time above 0.")
    opened = Bundle.open(bundle).usable()
    shapes, libraries = _shapes(opened, Options(inputs=inputs).input_ranges()), plugin_libraries(plugins)
    opened.engine_for("")
    if machine().gpu is None:
        raise no_gpu(opened.path, "timed")
    check_plugins(opened.report, libraries)
    return isolated("timing the engine", _measure, opened, shapes, seconds, libraries)


def _shapes(bundle: Bundle, given: Mapping[str, ShapeRange | None]) -> dict[str, list[int]]:
    specs = {spec.name: spec for spec in bundle.report.inputs}
    shapes = {name: list(spec.opt_shape or spec.shape) for name, spec in specs.items()}
    for typed, wanted in given.items():
        if (name := typed if typed in specs else typed.removesuffix(":0")) not in specs:
            raise InputError(
                f"the engine has no input {typed!r}.", suggest(name, list(specs)), f"It takes {list(specs)}."
            )
        taken = ShapeRange.parse(name, shape_text(specs[name]).replace("scalar", ""))
        if wanted is None or wanted.min != wanted.max or not taken.holds(wanted.min):
            raise InputError(f"--input {typed} needs one shape that the engine takes: {taken}.")
        shapes[name] = list(wanted.min)
    return shapes


def _feed(bundle: Bundle, shapes: Mapping[str, list[int]]) -> Tensors:
    """Return a stored sample's values, since zeros would make detectors and loops look faster than they are."""
    if bundle.report.plugins and not bundle.report.samples:
        rng = np.random.default_rng(0)
        return {spec.name: rng.random(shapes[spec.name]).astype(spec.dtype) for spec in bundle.report.inputs}
    sample = max(bundle.samples(), key=lambda s: all(list(s.inputs[n].shape) == shape for n, shape in shapes.items()))
    return {name: np.resize(sample.inputs[name], shape) for name, shape in shapes.items()}


def _measure(bundle: Bundle, shapes: dict[str, list[int]], seconds: float, plugins: Sequence[str]) -> Benchmark:
    feed, found = _feed(bundle, shapes), backend(plugins)
    gpu, plan = found.require_gpu(), bundle.engine_for(found.library).read_bytes()
    with gpu.context(), gpu_lock(gpu.uuids()[0], exclusive=True):
        free, start = gpu.free_memory(), time.perf_counter()
        with closing(Runner(found, plan)) as runner:
            runner.run(feed)
            loaded, times = time.perf_counter() - start, timing.gpu_times(runner, seconds)
            memory = {
                "file": len(plan),
                "scratch": runner.scratch.size,
                "buffers": sum(buffer.size for buffer in runner.buffers.values()),
                "gpu": max(free - gpu.free_memory(), 0),
            }
            return Benchmark(
                gpu.name,
                found.library,
                shapes,
                len(times),
                timing.percentiles(times),
                timing.percentiles(timing.host_times(runner, feed, seconds / 2)),
                round(1e3 / max(float(np.mean(times)), 1e-6), 1),
                memory,
                round(loaded, 2),
                runner.use_graphs,
                dict(sorted(timing.layer_times(runner).items(), key=lambda item: -item[1])),
            )
