"""Keep the digits of small probabilities."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from migrate.validation.compare import Sample
from rewrites.fuse.matching import is_magnified
from rewrites.ir import kinds
from rewrites.ir.graph import Graph, replace
from rewrites.ir.values import Value

SMALL = 1e-3


def spell_out_small_sigmoids(graph: Graph, samples: Sequence[Sample]) -> None:
    """Write Sigmoid as 1 / (1 + exp(-x)) before a logarithm or a division, and for outputs of only small scores.

    ONNX Runtime's Sigmoid is off by up to 1e-7, which is all of a score of 1e-7.
    """
    chosen = [node.y for node in graph.walk() if node.op == "Sigmoid" and is_magnified(node.y)]
    for name in samples[0].expected:
        if any(np.abs(s.expected[name]).max(initial=0) < SMALL for s in samples):
            chosen += _sigmoids_in(graph.results[name])
    for value in dict.fromkeys(chosen):
        replace(value, (value.inputs[0].x.apply("Neg").apply("Exp") + 1).apply("Reciprocal"))
    if chosen:
        graph.tidy()


def _sigmoids_in(output: Value) -> list[Value]:
    """Return the results of Sigmoid that the output is a rearrangement of."""
    sources = [output]
    for value in sources:
        if (move := value.made_by(*kinds.MOVES)) is not None:
            sources += [x for x in move.inputs if x not in sources]
    return [value for value in sources if value.made_by("Sigmoid")]
