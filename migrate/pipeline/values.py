"""What the stages hand on:  Model -> Evidence -> Proven -> Variant -> Conversion."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from migrate.bundle.report import Preprocessing, TensorSpec
from migrate.errors import MigrateError
from migrate.events import Log
from migrate.frontends.model import Model
from migrate.options import Options
from migrate.targets import Target
from migrate.validation.arrays import Comparison, Tensors
from migrate.validation.compare import Criteria, Sample
from migrate.validation.strength import can_fail
from rewrites.driver import Record
from rewrites.ir.graph import Graph


@dataclass(frozen=True)
class Job:
    """What is fixed for a whole conversion."""

    options: Options
    target: Target
    folder: Path
    """The work folder that becomes the bundle."""
    log: Log


@dataclass(frozen=True)
class Evidence:
    """What a graph is held to."""

    reference: str
    samples: Sequence[Sample]
    probes: Sequence[str]
    strict: Criteria
    """For the fp32 graph."""
    criteria: Criteria
    """For the precision that was asked for."""
    real: int = 0
    """How many of the first samples are the user's data."""
    first_state: Tensors = field(default_factory=dict)
    calls: Sequence[Sample] = ()
    """Consecutive calls from the first state, each with the state that it takes and gives."""

    @property
    def is_discriminating(self) -> bool:
        """Tell whether a check by `criteria` could fail wherever the strict one could."""
        names = list(self.samples[0].expected)
        return can_fail(self.samples, self.criteria, names) or not can_fail(self.samples, self.strict, names)


@dataclass(frozen=True)
class Check:
    """What ONNX Runtime found for a graph."""

    comparisons: Sequence[Comparison] = ()
    outputs: Tensors | None = None
    """For the first sample."""
    error: MigrateError | None = None


@dataclass(frozen=True)
class Variant:
    name: str
    precision: str
    graph: Graph
    records: Sequence[Record] = ()
    """The rewrites that made it: for the default variant all, and for another those that only serve speed."""
    check: Check | None = None
    reserve: bool = False
    """It is tried only if no earlier variant of its precision passes."""
    tf32_islands: bool = False
    accuracy: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    with_plugins: onnx.ModelProto | None = None
    """What is written in the place of a graph that was cut open at its plugins."""


@dataclass(frozen=True)
class Proven:
    """The model in fp32, in ops that TensorRT has. It matches its reference unless `plain.check` has an error."""

    evidence: Evidence
    plain: Variant
    legal: Graph
    """The same before the optional rewrites."""
    source: Graph
    """The same before it was legalised."""
    moved: frozenset[str] = frozenset()
    """The inputs and outputs that --io-layout made channels-first."""


@dataclass(frozen=True)
class Conversion:
    """All that the stages have found so far. That of a failed run is written too, for `diagnose`."""

    origin: Mapping[str, str] = field(default_factory=dict)
    model: Model | None = None
    preprocessing: Preprocessing | None = None
    evidence: Evidence | None = None
    inputs: Sequence[TensorSpec] = ()
    outputs: Sequence[TensorSpec] = ()
    exported_ops: Mapping[str, int] = field(default_factory=dict)
    default: Variant | None = None
    fp32: Graph | None = None
    """What `evaluate` compares with, if no variant is in fp32."""
    others: Iterable[Variant] = ()
    """Each is made as it is needed, so that only one is in memory."""
    unsafe_on: Sequence[str] = ()
    plugins: Sequence[str] = ()
    error: MigrateError | None = None
