"""Rebuild a graph on padded tensors. `moving` and `computing` hold the rule for each op."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from rewrites.ir import kinds
from rewrites.ir.builder import is_sized_by_data
from rewrites.ir.errors import NodeError, UnsupportedError
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import Retracer
from rewrites.ir.sizes import Dim
from rewrites.ir.values import Node, Value, fixed_size
from rewrites.legalise.bounded import computing, moving
from rewrites.legalise.bounded.intervals import Intervals
from rewrites.legalise.bounded.loops import BoundedLoop
from rewrites.legalise.bounded.masks import cap_ranges
from rewrites.legalise.bounded.padded import Padded, resized
from rewrites.legalise.bounded.rules import Context

RULES = {**moving.RULES, **computing.RULES}
INEQUALITIES = kinds.COMPARISONS - {"Equal"}
INDEXED = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")


def bound_sizes(graph: Graph) -> Graph:
    """Pad each size that depends on the data to its bound. Such an output gets zeros, and its shape in NAME_shape."""
    if not any(is_sized_by_data(node.op, node.inputs) for node in graph.walk()):
        return graph
    try:
        return _Bounder(graph).run()
    except NodeError:
        if (capped := cap_ranges(graph)) is None:
            raise
    return _Bounder(capped).run()


class _Bounder(Retracer):
    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self.intervals = Intervals()
        self._counts: dict[Dim, Value] = {}
        self._may_be_spare = False
        """The node is in a loop that runs on to its bound. In the spare steps, indices and divisors can be anything."""

    def output(self, tensor: Any) -> Mapping[str, Value]:
        result = self.get(tensor)
        if not isinstance(result, Padded):
            return {tensor.name: result}
        if any(f"{tensor.name}_shape" == other.name for other in self.source.outputs):
            raise UnsupportedError(
                f"the output {tensor.name + '_shape'!r} has the name that the true shape of {tensor.name!r} needs"
            )
        return {tensor.name: result.filled(0), f"{tensor.name}_shape": self.b.vector(result.sizes).cast("int32")}

    def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        sized = is_sized_by_data(node.op, args)
        label = self.b.label
        may_stray = self._may_be_spare and node.op in (*INDEXED, "Div", "Mod") and node.inputs[1].from_data
        if may_stray and node.op not in INDEXED and not node.y.is_float:
            divisor = Padded.of(args[1])
            safe = divisor.value.eq(0).where(1, divisor.value)
            args = [args[0], Padded(safe, divisor.counts) if divisor.counts else safe]
        sized |= may_stray and node.op in INDEXED  # The rules for padded tensors keep indices within range.
        try:
            if node.op == "Loop":
                results = self._loop(node, args)
            elif sized or any(isinstance(x, Padded) for x in args):
                if node.op not in RULES:
                    raise UnsupportedError(f"{node.op} is not converted for tensors whose size depends on the data")
                padded = [None if x is None else Padded.of(x) for x in args]
                results = RULES[node.op](Context(node, self.b, self.intervals), *padded)
            elif node.op in INEQUALITIES and (answer := self.intervals.decided(node.op, *args)) is not None:
                return [answer]
            else:
                return super().node(node, args)
        except NodeError:
            raise
        except UnsupportedError as error:
            raise NodeError(label, str(error)) from error
        listed = results if isinstance(results, list) else [results]
        return [self._settled(Padded.of(result), old) for result, old in zip(listed, node.outputs, strict=True)]

    def _loop(self, node: Node, args: list[Any]) -> list[Padded]:
        loop = BoundedLoop(node, args, partial(self.body, node.attrs["body"]), self.b, self.intervals)
        outer, self._may_be_spare = self._may_be_spare, self._may_be_spare or loop.has_spare_steps
        results = loop.run()
        self._may_be_spare = outer
        return results

    def _settled(self, result: Padded, old: Value) -> Padded | Value:
        """Drop the counts that turn out not to depend on the data, and share one count between equal sizes."""
        value, counts = result.value, {}
        for axis, count in result.counts.items():
            size = old.shape[axis]
            if isinstance(size, int) or not count.from_data:
                value = resized(value, axis, size if isinstance(size, int) else fixed_size(count))
                continue
            first = self._counts.setdefault(size, count)
            count = first if first.scope.encloses(count.scope) else count
            counts[axis] = self.intervals.declare(count, 0, value.size(axis))
        return Padded(value, counts) if counts else value
