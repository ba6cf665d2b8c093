"""Walk a TensorFlow graph from its inputs, and build the ONNX graph that computes the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from migrate.frontends.tensorflow.cut import TABLE_FILLERS
from migrate.frontends.tensorflow.export import advice, eager, loops
from migrate.frontends.tensorflow.export.frames import Frame, Planner
from migrate.frontends.tensorflow.export.lists import select
from migrate.frontends.tensorflow.export.ops import entries
from migrate.frontends.tensorflow.export.ops.complex import on_complex
from migrate.frontends.tensorflow.export.registry import Entry, Lowering, Op
from migrate.frontends.tensorflow.export.tf2onnx_ops import Tf2onnx, handlers
from migrate.frontends.tensorflow.export.traced import (
    DEAD,
    Complex,
    Failed,
    failed_at,
    from_array,
    merge_failures,
    to_array,
)
from migrate.frontends.tensorflow.graph import CALLS, CASES, IFS, LOOPS, Ref, TfGraph, TfNode
from rewrites.ir.builder import Builder
from rewrites.ir.errors import ShapeError, UnsupportedError
from rewrites.ir.guarded import Guard, under
from rewrites.ir.values import Value

Guards: TypeAlias = frozenset[tuple[Value, bool]]
"""The run-time conditions, and the side of each, under which a tensor exists."""
CONTROL_FLOW = (*CALLS, *IFS, *CASES, *LOOPS, "Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")
GROWING = ("Fill", "Tile", "BroadcastTo")
"""The builder folds these only while the result is small."""


class Tracer:
    def __init__(self, builder: Builder, extra: Mapping[str, Lowering], remark: Callable[[str], None]) -> None:
        self.b, self.remark = builder, remark
        self.entries = {**entries(), **{op: Entry(lower) for op, lower in extra.items()}}
        self.tf2onnx = Tf2onnx(builder)
        self.functions: dict[str, tuple[Planner, list[str], list[Ref]]] = {}
        self.constants: dict[TfNode, Any] = {}

    def knows(self, node: TfNode) -> bool:
        return node.op in self.entries or node.op in CONTROL_FLOW or node.op in handlers()

    def convert(self, node: TfNode, inputs: list[Any], graph: TfGraph | None = None) -> Sequence[Any]:
        entry = self.entries.get(node.op)
        if inputs and not (entry and entry.cheap) and node.op not in GROWING:
            arrays = [array for x in inputs if (array := to_array(x)) is not None]
            if len(arrays) == len(inputs) and (folded := eager.evaluate(node, arrays)) is not None:
                return [from_array(self.b, array) for array in folded]
        if not (entry and entry.any_input) and not all(isinstance(x, Value) for x in inputs):
            if not any(isinstance(x, Complex) for x in inputs):
                raise UnsupportedError(advice.why_not(node) if not self.knows(node) else "it works on strings or lists")
            return on_complex(node, inputs, self.convert)
        if entry is not None:
            result = entry.lower(Op(node, self.b, self.remark, graph), *inputs)
            return result if isinstance(result, list | tuple) else [result]
        if node.op in handlers() and all(dtype.is_numeric or dtype.is_bool for dtype in node.output_types):
            return self.tf2onnx.convert(node, inputs)
        raise UnsupportedError(advice.why_not(node))

    def call(self, graph: TfGraph, name: str, inputs: Sequence[Any]) -> list[Any]:
        if name not in graph.functions:
            raise UnsupportedError(f"the function {name!r} is not in the graph's library")
        if name not in self.functions:
            body, arguments, results = graph.function(name)
            self.functions[name] = Planner(body), arguments, results
        planner, arguments, results = self.functions[name]
        return Walk(self, planner, {argument: [x] for argument, x in zip(arguments, inputs, strict=True)}).run(results)


class Walk:
    """One pass over a graph, a function or the body of a loop."""

    def __init__(
        self, tracer: Tracer, planner: Planner, given: Mapping[str, Sequence[Any]], keep_names: bool = False
    ) -> None:
        self.tracer, self.planner, self.graph, self.b = tracer, planner, planner.graph, tracer.b
        self.given, self.keep_names = tuple(given), keep_names
        self.results: dict[str, Sequence[Any]] = dict(given)
        self.guards: dict[Ref, Guards] = {}
        self.loops: dict[Frame, dict[str, Any]] = {}

    def get(self, ref: Ref) -> Any:
        if (results := self.results.get(ref.node)) is None:
            return None
        if ref.port < len(results):
            return results[ref.port]
        if results and (results[0] is DEAD or isinstance(results[0], Failed)):
            return results[0]
        return failed_at(self.graph.nodes[ref.node], f"its output {ref.port} is not converted")

    def run(self, targets: Sequence[Ref]) -> list[Any]:
        for node in self.planner.order(tuple(ref.node for ref in targets), self.given):
            if node.name not in self.results:
                self.results[node.name] = self._visit(node)
        return [self.get(ref) for ref in targets]

    def _visit(self, node: TfNode) -> Sequence[Any]:
        sources = self.planner.frame_of(node).inputs if node.op == "Exit" else node.inputs
        waits = [] if sources else [Ref(name) for name in self.planner.needs(node)]
        inputs = [self.get(ref) for ref in sources]
        needed = [*([x] for x in inputs), *(self.results[ref.node] for ref in waits)]
        if node.op != "Merge" and any(results and all(x is DEAD for x in results) for results in needed):
            return [DEAD]
        guards: Guards = frozenset().union(*(self.guards.get(ref, ()) for ref in (*sources, *waits)))
        self.b.label = node.name
        try:
            if node.op == "Merge":
                return self._merge(node, inputs)
            with under(self.b, (Guard(*pair) for pair in sorted(guards, key=lambda pair: pair[0].name))):
                results = self._convert(node, inputs)
        except UnsupportedError as error:
            results = [failed_at(node, str(error), isinstance(error, ShapeError))]
        except (IndexError, ValueError, ZeroDivisionError, KeyError, TypeError) as error:
            # Most often a rank or an attribute that TensorFlow would refuse too, which the pipeline then finds out.
            results = [failed_at(node, f"its inputs or attributes do not fit ({error!r})", True)]
        for port in range(max(len(results), len(node.output_types)) if guards else 0):
            self.guards[Ref(node.name, port)] = guards | self.guards.get(Ref(node.name, port), frozenset())
        if self.keep_names:
            names = (Ref(node.name, port).short for port in range(len(results)))
            results = [
                self.b.named(x, n) if isinstance(x, Value) and x.from_data else x
                for x, n in zip(results, names, strict=True)
            ]
        return results

    def _convert(self, node: TfNode, inputs: list[Any]) -> Sequence[Any]:
        tracer, graph = self.tracer, self.graph
        if node.op == "Exit":
            frame = self.planner.frame_of(node)
            if frame not in self.loops:
                merges = [variable.merge for variable in frame.variables]
                self.loops[frame] = dict(zip(merges, self._frame(frame, inputs), strict=True))
            return [self.loops[frame][frame.exits[node.name]]]
        if node.op == "Switch":
            return self._switch(node, *inputs)
        if node.op in CALLS or node.op in graph.functions:
            return tracer.call(graph, node.attrs["f"] if node.op in CALLS else node.op, inputs)
        if node.op in LOOPS:
            return self._while(node, inputs)
        if (failed := merge_failures(inputs)) is not None:
            own = [] if tracer.knows(node) else [failed_at(node, advice.why_not(node))]
            return [merge_failures([failed, *own])]
        if node.op in (*IFS, *CASES):
            return self._branches(node, inputs[0], inputs[1:])
        if node.op in ("Const", "HashTableV2", "HashTable"):
            if node not in tracer.constants:
                tracer.constants[node] = tracer.convert(node, [] if node.op == "Const" else self._table_contents(node))
            constant: Sequence[Any] = tracer.constants[node]
            return constant
        return tracer.convert(node, inputs, graph)

    def _table_contents(self, table: TfNode) -> list[Any]:
        fillers = [reader for reader in self.graph.consumers[table.name] if reader.op in TABLE_FILLERS]
        if len(fillers) != 1 or len(fillers[0].inputs) != 3:
            raise UnsupportedError("the table's contents are not in the graph")
        return Walk(self.tracer, self.planner, {}).run(fillers[0].inputs[1:])

    def _switch(self, node: TfNode, data: Any, condition: Any) -> list[Any]:
        if isinstance(condition, Failed):
            return [condition]
        if condition.const is not None:
            return [DEAD, data] if condition.const.all() else [data, DEAD]
        for port in (0, 1):
            self.guards[Ref(node.name, port)] = frozenset([(condition, bool(port))])
        return [data, data]

    def _merge(self, node: TfNode, inputs: list[Any]) -> list[Any]:
        """Choose between the two sides of a run-time condition, which are both computed."""
        live = [
            (x, self.guards.get(ref, frozenset()), i)
            for i, (x, ref) in enumerate(zip(inputs, node.inputs, strict=True))
            if x is not DEAD
        ]
        if not live:
            return [DEAD]
        result, guards, position = live[0]
        index = self.b.constant(position, "int32")
        for other, other_guards, position in live[1:]:
            deciding = [(condition, side) for condition, side in other_guards if (condition, not side) in guards]
            failed = merge_failures([result, other])
            guards &= other_guards
            if failed is not None:
                result = failed
            elif not deciding:
                raise UnsupportedError("its inputs are not the two sides of one condition")
            else:
                taken = deciding[0][0] if deciding[0][1] else ~deciding[0][0]
                result, index = select(taken, other, result), taken.reshape([]).where(position, index)
        if guards:
            self.guards[Ref(node.name, 0)] = self.guards[Ref(node.name, 1)] = guards
        return [result, index]

    def _branches(self, node: TfNode, selector: Value, inputs: list[Any]) -> list[Any]:
        if node.op.endswith("If"):
            is_true = ~selector.eq(0) if selector.rank == 0 else self.b.scalar(selector.apply("Size")) > 0
            tests = [selector if selector.dtype == bool and not selector.rank else is_true]
            names = [node.attrs["then_branch"], node.attrs["else_branch"]]
        else:
            names = node.attrs["branches"]
            tests = [selector.eq(index) for index in range(len(names) - 1)]
        reachable: list[tuple[Value | None, str]] = []
        for test, name in zip([*tests, None], names, strict=True):
            if test is None or test.const is None or test.const.all():
                reachable.append((test, name))
                if test is None or test.const is not None:
                    break
        last = reachable.pop()[1]
        with under(self.b, (Guard(test, False) for test, _ in reachable if test is not None)):
            results = self.tracer.call(self.graph, last, inputs)
        for test, name in reversed(reachable):
            assert test is not None
            with under(self.b, [Guard(test)]):
                chosen = self.tracer.call(self.graph, name, inputs)
            results = [merge_failures(pair) or select(test, *pair) for pair in zip(chosen, results, strict=True)]
        return results

    def _while(self, node: TfNode, inputs: list[Any]) -> list[Any]:
        return loops.trace_loop(
            self.b,
            inputs,
            lambda state: self.tracer.call(self.graph, node.attrs["cond"], state)[0],
            lambda state: self.tracer.call(self.graph, node.attrs["body"], state),
            self.graph.unchanged(node.attrs["body"]),
        )

    def _frame(self, frame: Frame, inputs: list[Any]) -> list[Any]:
        variables = frame.variables
        captured = {name: [x] for name, x in zip(frame.captured, inputs[len(variables) :], strict=True)}

        def walk(state: list[Any]) -> Walk:
            given: dict[str, Sequence[Any]] = dict(captured)
            for variable, x in zip(variables, state, strict=True):
                given[variable.merge] = [x]
                if variable.switch is not None:
                    given[variable.switch] = [DEAD, x]
            return Walk(self.tracer, self.planner, given)

        return loops.trace_loop(
            self.b,
            inputs[: len(variables)],
            lambda state: walk(state).run([frame.condition])[0],
            lambda state: walk(state).run([variable.following for variable in variables]),
            [self.graph.source_of(variable.following).name == variable.switch for variable in variables],
        )
