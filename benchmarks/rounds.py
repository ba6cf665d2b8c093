"""Time a model's engines in alternation, so that a drift of the clocks meets them all."""

from __future__ import annotations

import multiprocessing
import statistics
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import engines
from benchmarks.engines import Row
from migrate.bundle.folder import Bundle
from migrate.runtime import timing
from migrate.runtime.backends.installed import backend
from migrate.runtime.gpu_lock import gpu_lock
from migrate.runtime.runner import Runner

ROUNDS, SECONDS = 7, 0.02
_runners: dict[str, Runner] = {}
"""Those of the timing process in which this module runs."""


def measure(folders: list[Path]) -> dict[str, Row]:
    """TF32 is a setting of the process in TensorRT-RTX, so those engines have their own.

    A round before the others gives `choosing_ms`, by which a variant is chosen, so that luck does not enter a figure.
    """
    rows, spawn = {folder.name: engines.results(folder) for folder in folders}, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as strict, ProcessPoolExecutor(1, spawn) as loose:
        for folder in folders:
            row, medians = rows[folder.name], defaultdict(list)
            for process, tf32 in ((strict, False), (loose, True)):
                names = [n for n in row if row[n].get("tf32") is tf32 and engines.engine_path(folder, n).exists()]
                process.submit(_load, folder, names).result()
            for process in (strict, loose) * (1 + ROUNDS):
                for name, pair in process.submit(_round).result().items():
                    medians[name].append(pair)
            for name, (first, *others) in medians.items():
                ms, without = zip(*others, strict=True)
                row[name].update(choosing_ms=first[0], ms=statistics.median(ms), spread=max(ms) / min(ms) - 1)
                row[name].update(ms_without_graph=statistics.median(without))
            for name, layers in (strict.submit(_profile).result() | loose.submit(_profile).result()).items():
                row[name]["layers_ms"] = layers
    return rows


def _load(folder: Path, names: list[str]) -> None:
    inputs = next(Bundle.open(folder / "fp32").samples()).inputs
    with backend().require_gpu().context():
        while _runners:
            _runners.popitem()[1].close()
        for name in names:
            runner = _runners[name] = Runner(backend(), engines.engine_path(folder, name).read_bytes())
            runner.run(engines.feed(runner, inputs))


def _round() -> dict[str, tuple[float, float]]:
    def median(runner: Runner, use_graphs: bool) -> float:
        runner.use_graphs = use_graphs
        return statistics.median(timing.gpu_times(runner, SECONDS))

    with (gpu := backend().require_gpu()).context(), gpu_lock(gpu.uuids()[0], exclusive=True):
        return {name: (median(runner, True), median(runner, False)) for name, runner in _runners.items()}


def _profile() -> dict[str, dict[str, float]]:
    with backend().require_gpu().context():
        return {name: timing.layer_times(runner, 5) for name, runner in _runners.items()}
