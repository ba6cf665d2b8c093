"""What TensorFlow computes from the user's graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from migrate.errors import ConversionError, first_line
from migrate.frontends.model import RejectedError, jittered
from migrate.frontends.step_limit import OutOfStepsError, StepLimit
from migrate.frontends.tensorflow.cut import TABLE_FILLERS, CutGraph
from migrate.frontends.tensorflow.graph import TfGraph
from migrate.frontends.tensorflow.library import imported, plain_array, session, tf, v1
from migrate.frontends.tensorflow.nodes import make_node, replaced, with_ranks
from migrate.frontends.tensorflow.reference import cudnn, runnable, tf_loops
from migrate.frontends.tensorflow.safety import allowed
from migrate.frontends.tensorflow.source import IN_FLOAT32
from migrate.validation.arrays import TOLERANCES, Tensors, compare_arrays

LARGEST_JITTERED = 1 << 16
"""Moving the biases, norms and small kernels is enough to disturb every layer."""


class TfReference:
    def __init__(self, model: CutGraph) -> None:
        self.model = model
        if not model.options.allow_code:
            allowed.refuse_side_effects(model.graph_def)
        altered = (*model.altered, *[cudnn.ALTERED] * cudnn.is_in(model.graph_def))
        self.name = " ".join(["TensorFlow", *[f"({'; '.join(altered)})"] * bool(altered)])
        self._unfrozen = model.unfrozen
        self._may_rewrite, self._limit = True, StepLimit()
        self._open(*runnable.mend(model.graph_def, runnable.ALWAYS))

    def _open(self, graph_def: v1.GraphDef, changes: list[str]) -> None:
        graph_def, self._large = _with_large_weights_fed(graph_def, self.model)
        counting = tf_loops.with_step_counter(graph_def)
        graph_def = graph_def if counting is None else counting
        try:
            try:
                graph = imported(graph_def)
            except ValueError:  # The shape functions of some ops need their input's rank.
                ranks = {self.model.placeholders[s.name]: len(s.given.min) for s in self.model.inputs if s.given}
                graph = imported(with_ranks(graph_def, ranks))
            self._reset = None if counting is None else tf_loops.add_reset(graph)
            self._session = session(graph)
            self._fetch([op for op in graph.get_operations() if op.type in TABLE_FILLERS], {})
        except (ValueError, RejectedError, tf.errors.OpError) as error:
            raise ConversionError(
                f"TensorFlow cannot load the graph, so there is no reference for an engine: {first_line(error)}",
                "Cut around that node with --input and --output.",
            ) from error
        self._changes = changes

    def run(self, feed: Tensors, inner: Sequence[str] = (), jitter: int | None = None) -> Tensors:
        fed = {f"{self.model.placeholders[name]}:0": value for name, value in feed.items()}
        if jitter is not None:
            rng = np.random.default_rng(jitter)
            fed = {name: jittered(value, rng) for name, value in (*fed.items(), *self._weights.items())}
        fetches = {**self.model.outputs, **{name: name for name in inner}}
        try:
            results = self._run(fetches, fed)
        except (tf.errors.OpError, ValueError) as error:
            raise RejectedError(_complaint(error)) from error
        for change in self._changes:
            self.model.log.warn(f"TensorFlow cannot run the graph as it is on a CPU. In the reference, {change}.")
        if self._unfrozen is not None and jitter is None:
            unfrozen, self._unfrozen = self._unfrozen, None
            if runnable.WIDE_STRIDES not in self._changes:  # The unfrozen model would run the faulty kernel.
                self._check_freezing(unfrozen, feed, results)
        return results

    def _run(self, fetches: dict[str, str], fed: Tensors) -> Tensors:
        try:
            results = self._fetch(fetches, fed)
        except tf.errors.OpError:
            if not self._may_rewrite:
                raise
            self._may_rewrite = False
            mended, changes = runnable.mend(self.model.graph_def, (*runnable.ALWAYS, *runnable.ON_FAILURE))
            if changes == self._changes:
                raise
            self._open(mended, changes)
            results = self._fetch(fetches, fed)
        return {name: plain_array(value) for name, value in results.items()}

    def _fetch(self, fetches: Any, fed: Tensors) -> Any:
        def attempt(steps: int) -> Any:
            if self._reset is not None:
                self._session.run(self._reset[0], {self._reset[1]: steps})
            try:
                return self._session.run(fetches, self._large | fed)
            except tf.errors.OutOfRangeError as error:
                if tf_loops.COUNTER in error.message:
                    raise OutOfStepsError from error
                raise

        return self._limit.run(attempt)

    @cached_property
    def _weights(self) -> Tensors:
        weights = {}
        for node in self.model.graph.nodes.values():
            if node.op == "Const" and not node.controls and node.attrs["dtype"].is_floating:
                size = int(np.prod([dim.size for dim in node.attrs["value"].tensor_shape.dim]))
                if 8 <= size <= LARGEST_JITTERED and node.attrs["value"].tensor_content:
                    weights[f"{node.name}:0"] = tf.make_ndarray(node.attrs["value"])
        return weights

    def _check_freezing(self, unfrozen: Callable[[Tensors], Tensors], feed: Tensors, frozen: Tensors) -> None:
        """Refuse a model that gives other values with its variables than its frozen graph gives."""
        try:
            original, again = unfrozen(feed), unfrozen(feed)
        except tf.errors.OpError as error:
            if cudnn.CHANGE not in self._changes:
                self.model.log.warn(f"Only the frozen graph serves as the reference: {_complaint(error)}")
            return
        for name in original:
            want, tolerance = plain_array(original[name]), TOLERANCES["tf32"]
            if not compare_arrays("", name, plain_array(again[name]), want, tolerance).passed:
                self.model.log.warn(
                    f"{name!r} changes from call to call. The engine gives its first value, without dropout."
                )
            elif (found := compare_arrays("", name, frozen[name], want, tolerance)).passed:
                continue
            elif IN_FLOAT32 in self.model.altered:
                share = f"{100 * found.relative_error:.2g}% of the largest value"
                self.model.log.warn(f"In bfloat16 the model gives another {name!r} than in float32, by up to {share}.")
            else:
                raise ConversionError(
                    f"freezing changed the model's values: {found.describe()}", "Export it as a frozen graph yourself."
                )


def _with_large_weights_fed(graph_def: v1.GraphDef, model: CutGraph) -> tuple[v1.GraphDef, Tensors]:
    """Return the graph with placeholders for large weights, and their values. A session copies constants often."""
    placeholders, large = {}, {}
    for node in (model.graph if graph_def is model.graph_def else TfGraph.of(graph_def)).nodes.values():
        if not node.proto.input and (array := node.floats) is not None and array.size > LARGEST_JITTERED:
            shape, large[f"{node.name}:0"] = tf.TensorShape(array.shape), array
            placeholders[node.name] = [make_node(node.name, "Placeholder", dtype=tf.float32, shape=shape)]
    return replaced(graph_def, placeholders), large


def _complaint(error: Exception) -> str:
    """Extract TensorFlow's own sentence from an error, without the stack that it puts before it."""
    lines = [line.strip() for line in str(getattr(error, "message", error)).splitlines() if line.strip()]
    marker = next((index for index, line in enumerate(lines) if line.startswith("[[")), None)
    node = getattr(getattr(error, "node_def", None), "name", "")
    return (f"at node {node!r}: " if node else "") + (lines[marker - 1] if marker else first_line(error))[:300]
