"""Rebuild a graph on padded tensors. `moving` and `computing` hold the rule for each op."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_graphsurgeon as gs

from rewrites.bounded import computing, moving
from rewrites.bounded.intervals import Intervals
from rewrites.bounded.padded import Padded, resized
from rewrites.bounded.rules import Context
from rewrites.core import kinds
from rewrites.core.errors import NodeError, UnsupportedError
from rewrites.core.graph import Graph
from rewrites.core.retrace import Retracer
from rewrites.core.values import Node, Value

RULES = {**moving.RULES, **computing.RULES}


def _size_inputs(node: Node) -> Sequence[int]:
    return (0,) if node.op == "Loop" else kinds.SIZE_INPUTS.get(node.op, ())


def depends_on_data(node: Node) -> bool:
    return node.op in kinds.SIZED_BY_DATA or any(
        x.from_data for i, x in enumerate(node.inputs) if i in _size_inputs(node)
    )


class Bounder(Retracer):
    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self.intervals = Intervals()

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
        sized = any(isinstance(x, Value) and x.from_data for i, x in enumerate(args) if i in _size_inputs(node))
        try:
            if node.op == "Loop":
                results = self._loop(node.attrs["body"], args)
            elif sized or node.op in kinds.SIZED_BY_DATA or any(isinstance(x, Padded) for x in args):
                if node.op not in RULES:
                    raise UnsupportedError(f"{node.op} is not converted for tensors whose size depends on the data")
                results = RULES[node.op](
                    Context(node, self.b, self.intervals), *(None if x is None else Padded.of(x) for x in args)
                )
            elif (
                node.op in kinds.COMPARISONS - {"Equal"}
                and (answer := self.intervals.decided(node.op, *args)) is not None
            ):
                return [answer]
            else:
                return super().node(node, args)
        except NodeError:
            raise
        except UnsupportedError as error:
            raise NodeError(self.b.label, str(error)) from error
        listed = results if isinstance(results, list) else [results]
        return [self._settled(Padded.of(result), old) for result, old in zip(listed, node.outputs, strict=True)]

    def _settled(self, result: Padded, old: Value) -> Padded | Value:
        """Without the counts that turn out not to depend on the data."""
        value, counts = result.value, {}
        for axis, count in result.counts.items():
            size = old.shape[axis]
            if isinstance(size, int) or not count.from_data:
                value = resized(
                    value, axis, size if isinstance(size, int) else count if count.const is None else int(count.const)
                )
            else:
                counts[axis] = self.intervals.declare(count, 0, value.size(axis))
        return Padded(value, counts) if counts else value

    def _loop(self, body: gs.Graph, args: list[Any]) -> list[Any]:
        """A count of steps that depends on the data runs to its bound, and the spare steps change nothing."""
        trips, start, *state = args
        wanted = None if trips is None or not trips.from_data else self.b.scalar(trips)
        if wanted is not None and (trips := self.intervals.bound(wanted, True)) is None:
            raise UnsupportedError("the number of its steps depends on the data, and has no upper bound")
        firsts = [Padded.of(x) for x in state]
        stacked: list[Padded] = []

        def flat(tensors: Sequence[Padded]) -> list[Value]:
            """Each tensor, and then the counts that its state has."""
            values = []
            for tensor, first in zip(tensors, firsts, strict=True):
                if tensor.counts.keys() - first.counts.keys() and any(isinstance(s, int) for s in first.value.shape):
                    raise UnsupportedError("the size of the loop's state comes to depend on the data")
                value = tensor.value
                for axis in first.counts:
                    value = resized(value, axis, first.value.size(axis))
                values.append(value)
            return values + [
                self.b.scalar(t.sizes[axis]) for t, first in zip(tensors, firsts, strict=True) for axis in first.counts
            ]

        def grouped(values: Sequence[Value]) -> list[Padded]:
            counts = iter(values[len(firsts) :])
            return [
                Padded(
                    value, {axis: self.intervals.declare(next(counts), 0, value.size(axis)) for axis in first.counts}
                )
                for value, first in zip(values, firsts, strict=False)
            ]

        def step(counter: Value, carried: list[Value]) -> tuple[Value | None, list[Value], list[Value]]:
            if trips is not None:
                self.intervals.declare(counter, 0, trips - 1)
            inputs = [tensor if tensor.counts else tensor.value for tensor in grouped(carried)]
            go_on, *results = self.body(body, [counter, self.b.constant(True), *inputs])
            following = flat([Padded.of(x) for x in results[: len(state)]])
            stacked.extend(Padded.of(x) for x in results[len(state) :])
            if wanted is not None:
                following = [(counter < wanted).where(new, old) for new, old in zip(following, carried, strict=True)]
            counts = [count for tensor in stacked for count in tensor.counts.values()]
            return (
                None if go_on.const is not None else go_on,
                following,
                [*(tensor.value for tensor in stacked), *counts],
            )

        carried = flat(firsts)
        outputs = self.b.loop(trips, carried, step, start)
        columns = iter(outputs[len(carried) + len(stacked) :])
        results = grouped(outputs[: len(carried)])
        for value, tensor in zip(outputs[len(carried) :], stacked, strict=False):
            counts = {axis + 1: next(columns).gather(0) for axis in tensor.counts}  # Stacked results share one shape.
            results.append(Padded(value, counts if wanted is None else {0: wanted.maximum(0), **counts}))
        return results
