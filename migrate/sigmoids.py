"""Keep the digits of small probabilities."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from migrate.bundle import Sample
from migrate.strength import stored
from rewrites.core import kinds
from rewrites.core.graph import Graph, replace

SMALL = 1e-3


def spell_out_small_sigmoids(graph: Graph, samples: Sequence[Sample]) -> None:
    """ONNX Runtime's Sigmoid is off by up to 1e-7, which is all of a score of 1e-7. 1 / (1 + exp(-x)) is not.

    It is used for the outputs that hold only small scores in some sample.
    """
    for name in stored(samples[0]):
        value = graph.results[name]
        while value.node is not None and value.node.op in kinds.MOVES:
            value = value.node.x
        sigmoid = value.made_by("Sigmoid")
        if sigmoid is not None and any(np.abs(stored(s)[name]).max(initial=0) < SMALL for s in samples):
            replace(value, (sigmoid.x.apply("Neg").apply("Exp") + 1).apply("Reciprocal"))
            graph.tidy()
