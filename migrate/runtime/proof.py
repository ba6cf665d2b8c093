"""The work that touches TensorRT. Each function here is called through `child.isolated`."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from migrate.bundle.folder import Bundle
from migrate.bundle.report import TensorSpec
from migrate.errors import InputError
from migrate.runtime import cuda, timing
from migrate.runtime import gpu_lock as turns
from migrate.runtime.backends import installed as library
from migrate.runtime.backends.common import build_engine
from migrate.runtime.runner import Runner
from migrate.validation.compare import Comparison, Criteria, Tensors, worst

DIRT = (0xFF, 0x00, 0x7B, 0xC3)
"""Bytes that read as NaN, zero, a huge number and a negative one."""
TIMED_SECONDS = 0.2


@dataclass(frozen=True)
class Machine:
    library: str
    gpu: str | None


@dataclass
class Proof:
    comparisons: list[Comparison] = field(default_factory=list)
    odd_runs: int = 0
    """Runs whose outputs were not, bit for bit, those of the sample's first run."""
    latency_ms: dict[str, float] = field(default_factory=dict)
    """At the usual shapes."""
    results: tuple[int, Tensors] | None = None
    """A sample's number, and the engine's outputs for it."""


def machine() -> Machine:
    return Machine(library.describe(), cuda.gpu_name())


def build(bundle: Bundle, model: Path, engine: Path, tf32: bool) -> Machine:
    report = bundle.report
    plan = build_engine(model, report.inputs, tf32=tf32, workspace=report.workspace)
    engine.unlink(missing_ok=True)
    engine.write_bytes(plan)
    return machine()


def try_building(model: Path, inputs: list[TensorSpec]) -> None:
    build_engine(model, inputs)


def prove(bundle: Bundle, engine: Path, criteria: Criteria, runs: int) -> Proof:
    """Run every sample `runs` times on dirty buffers, and compare each distinct result."""
    proof = Proof()

    def run(feed: Tensors, index: int) -> Tensors:
        with turns.running():
            return runner.run(feed, DIRT[index % len(DIRT)])

    with cuda.context(), closing(Runner(engine.read_bytes())) as runner:
        usual = {spec.name: spec.opt_shape for spec in bundle.report.inputs}
        for number, sample in enumerate(bundle.samples()):
            if set(runner.inputs) - set(sample.inputs):
                raise InputError(
                    f"{engine} takes {runner.inputs}, and the bundle has {list(sample.inputs)}.",
                    f"Build the engine from {bundle.onnx_path}.",
                )
            first = run(sample.inputs, 0)
            proof.comparisons += criteria.compare("engine", first, sample.outputs)
            for index in range(1, runs):
                got = run(sample.inputs, index)
                if not all(np.array_equal(got[name], first[name], equal_nan=True) for name in first):
                    proof.odd_runs += 1
                    proof.comparisons += criteria.compare("engine", got, sample.outputs)
            proof.results = proof.results or (number, first)
            if not proof.latency_ms and all(list(sample.inputs[name].shape) == usual[name] for name in runner.inputs):
                with turns.alone():
                    proof.latency_ms = timing.percentiles(timing.gpu_times(runner, TIMED_SECONDS))
    proof.comparisons = worst(proof.comparisons)
    return proof


def prove_probes(bundle: Bundle, model: Path, criteria: Criteria, tf32: bool) -> list[Comparison]:
    """Compare the inner tensors, on a second engine that has them as outputs."""
    report = bundle.report
    plan = build_engine(model, report.inputs, tf32=tf32, workspace=report.workspace, marked=report.probes)
    with cuda.context(), closing(Runner(plan)) as runner, turns.running():
        results = [criteria.compare("engine", runner.run(s.inputs, DIRT[0]), s.probes) for s in bundle.samples()]
    return worst(comparison for result in results for comparison in result)
