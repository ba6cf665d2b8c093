"""Time a loaded engine. Callers hold `cuda.context()`, and have run it once on the inputs to time."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

import numpy as np

from migrate.runtime import cuda
from migrate.runtime.backends.installed import trt
from migrate.runtime.runner import Runner

FEWEST_RUNS, MOST_RUNS, QUEUED = 20, 100_000, 10


def gpu_times(runner: Runner, seconds: float) -> list[float]:
    """Milliseconds for each inference, without copies. Runs are queued, so the GPU never waits for the CPU."""
    events = [cuda.call("cuEventCreate", 0) for _ in range(QUEUED + 1)]
    times: list[float] = []
    try:
        for _ in range(3):
            runner.launch()
        end = time.perf_counter() + seconds
        while len(times) < FEWEST_RUNS or (time.perf_counter() < end and len(times) < MOST_RUNS):
            for event in events:
                runner.launch()
                cuda.call("cuEventRecord", event, runner.stream)
            runner.wait()
            times += [cuda.call("cuEventElapsedTime", *events[index : index + 2]) for index in range(QUEUED)]
    finally:
        for event in events:
            cuda.driver().cuEventDestroy(event)
    return times


def host_times(runner: Runner, feed: Mapping[str, np.ndarray], seconds: float) -> list[float]:
    """Milliseconds from NumPy arrays to NumPy arrays."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < FEWEST_RUNS or (time.perf_counter() < end and len(times) < MOST_RUNS):
        start = time.perf_counter()
        runner.run(feed)
        times.append(1e3 * (time.perf_counter() - start))
    return times


def layer_times(runner: Runner, runs: int = 10) -> dict[str, float]:
    """The median milliseconds of each layer that TensorRT reports, without a CUDA graph. The runner stays profiled."""
    found: dict[str, list[float]] = {}

    class Profiler(trt.IProfiler):
        def __init__(self) -> None:
            trt.IProfiler.__init__(self)

        def report_layer_time(self, layer_name: str, ms: float) -> None:
            found.setdefault(layer_name, []).append(ms)

    runner.context.profiler, runner.use_graphs = Profiler(), False
    for _ in range(runs):
        runner.launch()
        runner.wait()
    return {name: float(np.median(times)) * len(times) / runs for name, times in found.items()}


def percentiles(times: Sequence[float]) -> dict[str, float]:
    points = {"median": 50, "p90": 90, "p99": 99}
    return {name: round(float(np.percentile(times, point)), 5) for name, point in points.items()}
