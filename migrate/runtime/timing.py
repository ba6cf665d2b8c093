"""Time a loaded engine. Callers have run it once on the inputs to time."""

import time
from typing import Callable, Dict, List, Mapping, Sequence

import numpy as np

from migrate.runtime.runner import Runner

FEWEST_RUNS, MOST_RUNS, QUEUED = 20, 100_000, 10


def gpu_times(runner: Runner, seconds: float) -> List[float]:
    """Return the milliseconds of each inference, without copies."""
    for _ in range(3):
        runner.launch()
    return _repeat(lambda: runner.stream.time(runner.launch, QUEUED), seconds)


def host_times(runner: Runner, feed: Mapping[str, np.ndarray], seconds: float) -> List[float]:
    """Return the milliseconds of each inference, from NumPy arrays to NumPy arrays."""

    def measure() -> List[float]:
        start = time.perf_counter()
        runner.run(feed)
        return [1e3 * (time.perf_counter() - start)]

    return _repeat(measure, seconds)


def _repeat(measure: Callable[[], List[float]], seconds: float) -> List[float]:
    times: List[float] = []
    end = time.perf_counter() + seconds
    while len(times) < FEWEST_RUNS or (time.perf_counter() < end and len(times) < MOST_RUNS):
        times += measure()
    return times


def layer_times(runner: Runner, runs: int = 10) -> Dict[str, float]:
    """Return each layer's median milliseconds, without a CUDA graph. The runner stays profiled."""
    found: Dict[str, List[float]] = {}
    runner.context.report_layers(lambda name, milliseconds: found.setdefault(name, []).append(milliseconds))
    runner.use_graphs = False
    for _ in range(runs):
        runner.launch()
        runner.stream.wait()
    return {name: float(np.median(times)) * len(times) / runs for name, times in found.items()}


def percentiles(times: Sequence[float]) -> Dict[str, float]:
    points = {"median": 50, "p90": 90, "p99": 99}
    return {name: round(float(np.percentile(times, point)), 5) for name, point in points.items()}
