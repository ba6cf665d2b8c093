"""Run consecutive calls of a TensorFlow graph with its real variables and assignments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from migrate.errors import first_line
from migrate.frontends.model import NEXT, RejectedError
from migrate.frontends.step_limit import MOST_STEPS
from migrate.frontends.tensorflow.cut import TABLE_FILLERS, cut, stand_in
from migrate.frontends.tensorflow.graph import Ref, TfGraph, by_tensor
from migrate.frontends.tensorflow.library import imported, session, tf, v1
from migrate.frontends.tensorflow.nodes import make_node
from migrate.frontends.tensorflow.reference import runnable, tf_loops
from migrate.frontends.tensorflow.safety import allowed
from migrate.frontends.tensorflow.source import Source
from migrate.frontends.tensorflow.state.stateful import Lifted
from migrate.frontends.tensorflow.variables import Access
from migrate.validation.arrays import Tensors

CALL = "trt_migrate/call"


@dataclass(frozen=True)
class Replay:
    source: Source
    lifted: Lifted
    inputs: Mapping[str, Ref]
    outputs: Mapping[str, Ref]
    state: Mapping[str, str]
    """Each name of the state, and its variable's node."""
    effects: Sequence[Ref]
    pins: Mapping[Ref, np.ndarray]
    allow_code: bool

    def __call__(self, feeds: Sequence[Tensors]) -> Iterator[Tensors]:
        """Call the user's own function if there is one and the model is not cut inside it, and else the graph."""
        takes, gives, calls = by_tensor(self.source.inputs), by_tensor(self.source.outputs), self.source.calls
        is_cut = {*self.inputs.values(), *self.pins} != set(takes) or set(self.outputs.values()) - set(gives)
        if calls is None or is_cut:
            yield from self._call_graph(feeds)
            return
        for results, variables in calls([{takes[ref]: x for ref, x in self._given(feed).items()} for feed in feeds]):
            after = {name + NEXT: variables[root] for name, root in self.state.items()}
            yield {name: results[gives[ref]] for name, ref in self.outputs.items()} | after

    def _given(self, feed: Tensors) -> dict[Ref, np.ndarray]:
        return {**self.pins, **{ref: feed[name] for name, ref in self.inputs.items()}}

    def _call_graph(self, feeds: Sequence[Tensors]) -> Iterator[Tensors]:
        real, roots = self.lifted.real, self.lifted.values
        call = make_node(CALL, "NoOp", *(f"^{ref.node}" for ref in self.effects))
        graph = TfGraph([*real.node, call], TfGraph.of(real).functions)
        ends = [*self.outputs.values(), Ref(CALL), *map(Ref, roots)]
        inputs = [ref for ref in self.inputs.values() if ref.node not in roots]
        pins = {ref: value for ref, value in self.pins.items() if ref.node not in roots}
        part = cut(real, graph, ends, inputs, pins, keep_variables=True)
        if not self.allow_code:
            allowed.refuse_side_effects(part)
        names = {ref: f"{stand_in(graph, ref)}:0" for ref in (*inputs, *pins)}
        calls = self._run(runnable.mend(part, runnable.ALWAYS)[0], names, feeds)
        try:
            yield next(calls)
        except RejectedError:
            calls = self._run(runnable.mend(part, (*runnable.ALWAYS, *runnable.ON_FAILURE))[0], names, feeds)
        yield from calls

    def _run(self, part: v1.GraphDef, names: Mapping[Ref, str], feeds: Sequence[Tensors]) -> Iterator[Tensors]:
        values = self.lifted.values
        try:
            with imported(tf_loops.with_step_counter(part) or part).as_default() as graph:
                reset, steps = tf_loops.add_reset(graph)
                access = {root: Access.of(graph, root) for root in values}
            with closing(session(graph)) as running:
                running.run([op for op in graph.get_operations() if op.type in TABLE_FILLERS])
                running.run([a.write for a in access.values()], {access[root].new: values[root] for root in values})
                fetches = {name: names.get(ref, str(ref)) for name, ref in self.outputs.items()}
                for feed in feeds:
                    running.run(reset, {steps: MOST_STEPS})
                    given = self._given(feed)
                    for root in values.keys() & {ref.node for ref in given}:
                        running.run(access[root].write, {access[root].new: given[Ref(root)]})
                    fed = {names[ref]: feed[name] for name, ref in self.inputs.items() if ref in names}
                    # A fetched array may share a variable's memory, which the next call would change.
                    results = {name: np.array(x) for name, x in running.run([fetches, CALL], fed)[0].items()}
                    after = running.run({name + NEXT: access[root].read for name, root in self.state.items()})
                    yield results | {name: np.array(value) for name, value in after.items()}
        except (tf.errors.OpError, ValueError) as error:
            raise RejectedError(first_line(error)) from error
