"""Hold a graph against the evidence, in ONNX Runtime."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import numpy as np

from migrate.errors import ConversionError
from migrate.pipeline.values import Check, Evidence
from migrate.validation.arrays import Tensors
from migrate.validation.compare import Criteria, Sample, mismatch, worst
from migrate.validation.cpu import CpuSession
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import ScratchWeightFile, save, weight_bytes, with_fed_weights

MOST_IN_MEMORY = 1 << 29
"""Larger weights are mapped from a file, whose pages the system can take back."""
LOWERED = "Rounding errors add up in the state. Use --precision fp32."
UNORDERED = "If a variable is read and assigned in no set order, give them one with tf.control_dependencies."


@contextmanager
def session_for(graph: Graph, scratch: Path) -> Iterator[CpuSession]:
    if weight_bytes(graph) <= MOST_IN_MEMORY:
        model, weights = with_fed_weights(graph)
        yield CpuSession(model.SerializeToString(), weights)
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        save(graph, Path(folder, "model.onnx"), ScratchWeightFile(Path(folder, "weights")))
        yield CpuSession(Path(folder, "model.onnx"))


def check(
    graph: Graph,
    evidence: Evidence,
    criteria: Criteria,
    scratch: Path,
    which: str = "",
    advice: str = "",
    known: Sequence[tuple[Sample, Tensors]] = (),
) -> Check:
    """Compare every sample, and then the sequence of calls. `which` starts the error, as "in fp16, " does.

    `known` holds what this very graph has already given for some samples.
    """
    differs, calls = f"values differ from {evidence.reference}'s.", evidence.calls
    try:
        with session_for(graph, scratch) as session:
            given = {id(sample): outputs for sample, outputs in known}
            results = (given.get(id(sample)) or session.run(sample.inputs) for sample in evidence.samples)
            pairs = zip(chain([first := next(results)], results), evidence.samples, strict=True)
            found = worst(c for got, sample in pairs for c in criteria.compare("onnx", got, sample.expected))
            if error := mismatch(found, f"{which}the converted model's {differs}", advice or "No engine was built."):
                return Check(found, first, error)
            in_a_row = session.run_in_a_row(evidence.first_state, (call.inputs for call in calls))
            found += criteria.compare_calls("onnx", zip(in_a_row, (call.outputs for call in calls), strict=True))
    except ConversionError as error:
        advice = advice or "Without that check nothing is proven. Cut before that node with --output."
        return Check(error=ConversionError(f"{which}{error}", advice))
    is_lowered = calls and any(value.dtype in (np.float16, np.int8) for node in graph.walk() for value in node.inputs)
    problem = f"{which}over a sequence of calls, the {differs}"
    return Check(worst(found), first, mismatch(found, problem, LOWERED if is_lowered else UNORDERED))
