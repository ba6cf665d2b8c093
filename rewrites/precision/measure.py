"""Make a graph report on its own tensors, for choosing precisions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from rewrites.ir.graph import Graph
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Value

PREFIX = "measured:"


def measuring(graph: Graph, measure: Callable[[Value], Value], only: Collection[str] | None = None) -> Graph:
    """Return a graph whose outputs are `measure` of each computed float tensor outside loops, under its name."""
    measured: dict[str, Value] = {}

    class Measurer(Retracer):
        def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
            results = super().node(node, args)
            for old, new in (*zip(node.inputs, args, strict=True), *zip(node.outputs, results, strict=False)):
                wanted = only is None or old.name in only
                if wanted and new is not None and new.const is None and new.dtype == np.float32 and not new.scope.depth:
                    measured[f"{PREFIX}{old.name}"] = measure(new)
            return results

    tracer = Measurer(graph)
    tracer.run()
    return Graph(tracer.b, measured)


def peak(x: Value) -> Value:
    """Return the largest magnitude. A NaN does not count."""
    return x.reduce("Max").maximum(-x.reduce("Min"))
