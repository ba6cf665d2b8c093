"""Run an engine on a bundle's samples and compare it with the reference. Call these functions through `isolated`."""

from pathlib import Path
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from migrate.bundle.folder import BOARD_TIMINGS, TIMINGS, Bundle
from migrate.errors import InputError
from migrate.runtime import timing
from migrate.runtime.backends.installed import backend, plugin_libraries
from migrate.runtime.backends.interface import BuildRequest
from migrate.runtime.gpu_lock import gpu_lock
from migrate.runtime.runner import Runner, loaded
from migrate.validation.arrays import Comparison, Tensors
from migrate.validation.compare import Criteria, worst
from migrate.validation.limits import check_numbers

POISON = (0xFF, 0x00, 0x7B, 0xC3)
"""Bytes that read as NaN, zero, a huge number and a negative one."""
TIMED_SECONDS = 0.2


class Settings(NamedTuple):
    """How engines are built and judged in one run."""

    criteria: Criteria
    runs: int
    workspace: Optional[int] = None
    plugins: Sequence[str] = ()
    timings: Sequence[str] = (TIMINGS, BOARD_TIMINGS)
    """The bundle's timing caches. The first is written too."""
    quick: bool = False

    @staticmethod
    def checked(
        criteria: Criteria,
        runs: int,
        rtol: Optional[float],
        atol: Optional[float],
        workspace: Optional[int],
        plugins: Any,
    ) -> "Settings":
        """Apply the user's options to the stored criteria, for this run only."""
        check_numbers(runs, rtol, atol)
        return Settings(criteria.overridden(rtol, atol), runs, workspace, plugin_libraries(plugins))


class Proof(NamedTuple):
    comparisons: List[Comparison]
    odd_runs: int
    """Runs whose outputs were not, bit for bit, those of the sample's first run."""
    latency_ms: Dict[str, float]
    """At the usual shapes."""
    outputs: Tensors
    """For the first sample."""


def build(request: BuildRequest, path: Optional[Path], plugins: Sequence[str] = ()) -> None:
    plan = backend(plugins).build(request)
    if path is not None:
        path.write_bytes(plan)


def distinct_results(runner: Runner, feed: Tensors, runs: int) -> Iterator[Tensors]:
    """Run on poisoned buffers, and yield the first result and each one that differs from it."""
    if set(runner.inputs) - set(feed):
        raise InputError(
            f"the engine takes {runner.inputs}, and the bundle has {list(feed)}.", "Build the engine from model.onnx."
        )
    first, uuid = None, runner.gpu.uuids()[0]
    for index in range(runs):
        with gpu_lock(uuid):
            got = runner.run(feed, POISON[index % len(POISON)])
        bits = [array.tobytes() for array in got.values()]
        if bits != first:
            first = first or bits
            yield got


def compare_runs(runner: Runner, feed: Tensors, want: Tensors, settings: Settings) -> Tuple[List[Comparison], int]:
    """Return the worst comparison of each tensor, and the number of runs that differed from the first."""
    results = [settings.criteria.compare("engine", got, want) for got in distinct_results(runner, feed, settings.runs)]
    return worst(comparison for result in results for comparison in result), len(results) - 1


def prove(bundle: Bundle, engine: Path, settings: Settings) -> Proof:
    comparisons: List[Comparison] = []
    latency: Dict[str, float] = {}
    usual, odd_runs = {spec.name: spec.opt_shape for spec in bundle.report.inputs}, 0
    with loaded(backend(settings.plugins), engine.read_bytes()) as runner:
        for sample in bundle.samples():
            found, odd = compare_runs(runner, sample.inputs, sample.outputs, settings)
            comparisons, odd_runs = comparisons + found, odd_runs + odd
            if not latency and all(list(sample.inputs[name].shape) == usual[name] for name in runner.inputs):
                with gpu_lock(runner.gpu.uuids()[0], exclusive=True):
                    latency = timing.percentiles(timing.gpu_times(runner, TIMED_SECONDS))
        if all(comparison.passed for comparison in comparisons):
            comparisons += settings.criteria.compare_calls("engine", _calls(runner, bundle))
        return Proof(worst(comparisons), odd_runs, latency, runner.run(next(bundle.samples()).inputs))


def _calls(runner: Runner, bundle: Bundle) -> Iterator[Tuple[Tensors, Tensors]]:
    """Yield the outputs and the reference's for consecutive calls, in which the engine carries its own state."""
    first = bundle.first_state()
    for number, call in enumerate(bundle.sequence()):
        yield runner.run(call.inputs if number else {**first, **call.inputs}, POISON[0]), call.outputs
        runner.carry(list(first))


def prove_probes(bundle: Bundle, request: BuildRequest, settings: Settings) -> List[Comparison]:
    """Compare the inner tensors, on a second engine that has them as outputs."""
    found, once = backend(settings.plugins), settings._replace(runs=1)
    with loaded(found, found.build(request._replace(marked=bundle.report.probes))) as runner:
        return worst(c for s in bundle.samples() for c in compare_runs(runner, s.inputs, s.probes, once)[0])
