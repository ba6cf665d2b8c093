"""Rewrite a graph that assigns variables as one that computes their next values from their present ones.

Each assignment makes a new version of its variable. A node reads the latest version that it waits for, through data or
control edges. A function takes versions in place of handles, and returns those that it makes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from migrate.errors import ConversionError
from migrate.frontends.tensorflow.analysis.order import frame_of, run_order
from migrate.frontends.tensorflow.graph import CALLS, CASES, IFS, LOOPS, Ref, TfGraph, TfNode
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.nodes import make_constant, make_node
from migrate.frontends.tensorflow.state.known import Known
from migrate.frontends.tensorflow.variables import UPDATE, Emitter

BRANCHES = (*IFS, *CASES)
STALE = ("_class", "_output_shapes", "_read_only_resource_inputs")
ADVICE = "Pass that value in and out as a tensor instead, or cut the variable's readers off with --input."


@dataclass(frozen=True)
class Rewritten:
    graph: v1.GraphDef
    """Each variable is a constant of its first value, under its own name. Unknown ops get an empty handle."""
    following: Mapping[str, Ref]
    """The last version of each variable that is assigned."""
    moved: Mapping[Ref, Ref]
    """Outputs that share a reference variable's memory, and so show its last version."""


@dataclass(frozen=True)
class Handle:
    """A tensor that stands for a variable."""

    variable: str
    version: int = 0
    """The version that this tensor holds in the rewritten graph."""
    path: tuple[Ref, ...] = ()
    """The Switch and Enter outputs through which it came."""


def rewrite(
    whole: v1.GraphDef,
    graph: TfGraph,
    values: Mapping[str, np.ndarray],
    ends: Sequence[Ref],
    given: Mapping[Ref, np.ndarray | None],
) -> Rewritten:
    """Rewrite the part of the graph that runs for `ends`. `given` has the pinned values, and None for the inputs."""
    order = run_order(graph, ends, [ref for ref in given if ref.node not in values])
    assigned, looped = set(values), set[tuple[str, str]]()
    while True:  # Each pass shows the next which variables are constant, and which loops assign the others.
        fixed = {Ref(name): value for name, value in values.items() if name not in assigned}
        known = fixed | {ref: value for ref, value in given.items() if ref.node not in assigned}
        library = _Library(dict(graph.functions), values, looped)
        roots = {Ref(name): name for name in values}
        scope = _Scope(library, graph, roots, Known(known, roots))
        scope.run(node for node in order if node.name not in values)
        if (scope.assigned, library.found_looped) == (assigned, looped):
            break
        assigned, looped = scope.assigned, library.found_looped
    nodes = {name: make_constant(name, value) for name, value in values.items()} | scope.result()
    kept = (node for node in whole.node if node.name not in nodes)  # What is cut away still gives types and shapes.
    result = v1.GraphDef(node=[*nodes.values(), *kept], versions=whole.versions)
    result.library.function.extend(library.functions.values())
    last = {name: scope.versions[name][-1] for name in values if name in assigned}
    shared = {ref: scope.handles[ref] for ref in ends if ref in scope.handles}
    moved = {ref: last[h.variable] for ref, h in shared.items() if h.version + 1 < len(scope.versions[h.variable])}
    return Rewritten(result, last, moved)


@dataclass
class _Library:
    functions: dict[str, Any]
    values: Mapping[str, np.ndarray]
    looped: set[tuple[str, str]]
    """Each loop of TensorFlow 1 with each variable that it assigns, as the pass before found them."""
    found_looped: set[tuple[str, str]] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    """The variables that have been assigned so far, in any function."""

    def dtype(self, variable: str) -> tf.DType:
        return tf.as_dtype(self.values[variable].dtype)


@dataclass(frozen=True)
class _Carried:
    """The loop variable that holds a variable's value in a loop of TensorFlow 1."""

    outside: Handle
    before: Sequence[Ref]
    merge: Ref
    following: str
    version: int


class _Scope:
    """The rewrite of the main graph, or of one call of a function."""

    def __init__(self, library: _Library, graph: TfGraph, roots: Mapping[Ref, str], known: Known) -> None:
        self.library, self.graph, self.known, self.emit = library, graph, known, Emitter()
        self.handles = {ref: Handle(variable) for ref, variable in roots.items()}
        self.versions = {variable: [ref] for ref, variable in roots.items()}
        self.awaited: dict[str, dict[str, int]] = {}
        """For each node, the latest version of each variable that exists once it has run."""
        self.depths: dict[tuple[str, int], int] = {}
        """For a version that exists in a loop only, the length of the path that leads into that loop."""
        self.carried: dict[str, dict[str, _Carried]] = {}
        self.left: dict[str, dict[str, int]] = {}
        """Both by loop and variable: while the loop's body is visited, and the version after it."""
        self.nodes: dict[str, v1.NodeDef] = {}

    @property
    def assigned(self) -> set[str]:
        return {variable for variable, versions in self.versions.items() if len(versions) > 1}

    def result(self) -> dict[str, v1.NodeDef]:
        return self.nodes | {node.name: node for node in self.emit.nodes}

    def run(self, order: Iterable[TfNode]) -> None:
        for node in order:
            awaited = self.awaited[node.name] = {}
            for name in (*(ref.node for ref in node.inputs), *node.controls):
                for variable, version in self.awaited.get(name, {}).items():
                    awaited[variable] = max(version, awaited.get(variable, 0))
            self.known.visit(node)
            self.emit.prefix = node.name
            self.nodes[node.name] = self._visit(node)
            for ref in self.known.given.keys() & node.outputs:
                self.handles.pop(ref, None)

    def _visit(self, node: TfNode) -> v1.NodeDef:
        handles = {index: self.handles[ref] for index, ref in enumerate(node.inputs) if ref in self.handles}
        for handle in handles.values():
            self._enter_loops(node, handle)
        if node.op.endswith("Exit"):
            self._leave_loop(node)
        is_decided = node.op in BRANCHES and node.inputs[0] in self.known.values
        if not handles and not is_decided:
            return node.proto if node.op == "Const" else _with_inputs(node, node.inputs)
        if node.op in (*CALLS, *BRANCHES, *LOOPS) or node.op in self.graph.functions:
            return self._call(node, handles)
        inputs = [self._read(node, ref) for ref in node.inputs]
        if 0 in handles and (update := UPDATE.fullmatch(node.op)):
            return self._update(node, update["kind"], handles[0], inputs)
        if 0 in handles and (value := self.emit.read(node, inputs, self.library.values[handles[0].variable])):
            dtype = node.output_types[0] if node.output_types else self.library.dtype(handles[0].variable)
            return make_node(node.name, "Identity", value, *_controls(node), T=dtype)
        proto = _with_inputs(node, inputs)
        op = proto.op = node.op.removeprefix("Ref") if node.op.startswith("Ref") else node.op
        enters = op == "Switch" or (op == "Enter" and node.attrs["is_constant"])
        for index, handle in handles.items():
            dtype = self.library.dtype(handle.variable).as_datatype_enum
            handle = replace(handle, version=self.awaited[node.name].get(handle.variable, 0))
            if op == "IdentityN":
                proto.attr["T"].list.type[index], self.handles[Ref(node.name, index)] = dtype, handle
            elif index == 0 and (enters or op == "Identity"):
                proto.attr["T"].type = dtype
                for ref in node.outputs:
                    self.handles[ref] = replace(handle, path=(*handle.path, ref)) if enters else handle
            elif self.graph.dtype(node.inputs[index]) == tf.resource:
                empty = self.emit.add("VarHandleOp", dtype=tf.as_dtype(dtype), shape=tf.TensorShape(None))
                proto.input[index] = empty.node
        return proto

    def _read(self, node: TfNode, ref: Ref) -> Ref:
        if (handle := self.handles.get(ref)) is None:
            return ref
        version = self.awaited[node.name].get(handle.variable, 0)
        return ref if version == handle.version else self._along(handle, version)[-1]

    def _along(self, handle: Handle, version: int) -> list[Ref]:
        """List a version where it was made, and then in each further branch and loop that the handle has entered."""
        steps = [self.versions[handle.variable][version]]
        for step in handle.path[self.depths.get((handle.variable, version), 0) :]:
            passed = self.nodes[step.node]
            condition = passed.input[1:2] if passed.op == "Switch" else []
            steps.append(self.emit.add(passed.op, steps[-1], *condition)._replace(port=step.port))
            self.emit.nodes[-1].attr.MergeFrom(passed.attr)
        return steps

    def _latest(self, handle: Handle) -> list[Ref]:
        """Call `_along` for the last version. Assignments that do not wait for each other are made in turn."""
        return self._along(handle, len(self.versions[handle.variable]) - 1)

    def _add_version(self, variable: str, value: Ref, depth: int) -> int:
        version = len(self.versions[variable])
        self.versions[variable].append(value)
        self.depths[variable, version] = depth
        return version

    def _assign(self, node: TfNode, handle: Handle, value: Ref, before: Sequence[Ref]) -> None:
        """Add a version, which keeps the value `before` in the branches that the node is not in."""
        dtype, depth = self.library.dtype(handle.variable), len(handle.path)
        self.library.changed.add(handle.variable)
        self.library.found_looped.update((frame, handle.variable) for _, frame in self._frames(handle))
        for step, old in zip(handle.path[::-1], before[:0:-1], strict=False):
            if self.nodes[step.node].op == "Switch":
                value = self.emit.add("Merge", old._replace(port=1 - old.port), value, T=dtype, N=2)
            depth -= 1
        self.awaited[node.name][handle.variable] = self._add_version(handle.variable, value, depth)

    def _frames(self, handle: Handle) -> list[tuple[int, str]]:
        """Return the TensorFlow 1 loops that a handle has entered, each with its place in the path."""
        entered = ((place, self.graph.nodes[step.node]) for place, step in enumerate(handle.path))
        return [(place, node.attrs["frame_name"]) for place, node in entered if node.op.endswith("Enter")]

    def _enter_loops(self, node: TfNode, handle: Handle) -> None:
        """Give each TensorFlow 1 loop that assigns the variable a loop variable for it, which the node then reads."""
        emit, variable, dtype = self.emit, handle.variable, self.library.dtype(handle.variable)
        for place, frame in self._frames(handle):
            if (frame, variable) not in self.library.looped:
                continue
            if variable not in (carried := self.carried.setdefault(frame, {})):
                outside, following = replace(handle, path=handle.path[:place]), f"{frame}/next_{len(carried)}"
                before = self._latest(outside)
                enter = emit.add("Enter", before[-1])
                emit.nodes[-1].attr.MergeFrom(self.nodes[handle.path[place].node].attr)
                emit.nodes[-1].attr["is_constant"].b = False
                merge = emit.add("Merge", enter, following, T=dtype, N=2)
                version = self._add_version(variable, emit.add("Identity", merge, T=dtype), place + 1)
                carried[variable] = _Carried(outside, before, merge, following, version)
            awaited = self.awaited[node.name]
            awaited[variable] = max(awaited.get(variable, 0), carried[variable].version)

    def _leave_loop(self, node: TfNode) -> None:
        """Close the loop variables that `_enter_loops` added. An Exit comes after the whole body."""
        emit, frame = self.emit, frame_of(self.graph, node)
        for variable, loop in self.carried.pop(frame, {}).items():
            dtype, condition = self.library.dtype(variable), self.graph.source_of(node.inputs[0]).inputs[1]
            switch = emit.add("Switch", loop.merge, condition, T=dtype)
            goes_on = f"^{emit.add('Identity', switch._replace(port=1), T=dtype).node}"
            emit.nodes.append(make_node(loop.following, "NextIteration", self.versions[variable][-1], goes_on, T=dtype))
            self._assign(node, loop.outside, emit.add("Exit", switch, T=dtype), loop.before)
            self.left.setdefault(frame, {})[variable] = self.awaited[node.name][variable]
        self.awaited[node.name].update(self.left.get(frame, {}))

    def _update(self, node: TfNode, kind: str, handle: Handle, inputs: list[Ref]) -> v1.NodeDef:
        value: Ref | None = inputs[0]
        adds_zero = kind in ("AssignAdd", "AssignSub") and node.inputs[1] in self.known.zeros
        is_same = kind == "Assign" and self.known.copies.get(node.inputs[1]) == handle.variable
        is_idle = adds_zero or (is_same and handle.variable not in self.library.changed)
        if node.name not in self.known.dead_nodes and not is_idle:
            before = self._latest(handle)
            value = self.emit.update(node, kind, [before[-1], *inputs[1:]], self.library.values[handle.variable])
            if value is None:
                raise ConversionError(
                    f"each call changes a variable at node {node.name!r} ({node.op}), which cannot be converted.",
                    "If that is a training step, name outputs that do not wait for it, or another --signature.",
                )
            self._assign(node, handle, Ref(node.name), before)
        if node.output_types:  # An update of a reference variable hands the variable on.
            self.handles[Ref(node.name)] = replace(handle, version=self.awaited[node.name].get(handle.variable, 0))
        assert value is not None
        return make_node(node.name, "Identity", value, T=self.library.dtype(handle.variable))

    def _call(self, node: TfNode, handles: Mapping[int, Handle]) -> v1.NodeDef:
        names, skipped = _callees(node), int(node.op in BRANCHES)
        selector = self.known.values.get(node.inputs[0]) if skipped else None
        if selector is not None:
            choice = int(not selector.item()) if node.op.endswith("If") else int(selector.item())
            names = [names[choice if 0 <= choice < len(names) else -1]]
        handles = {index - skipped: handle for index, handle in handles.items() if index >= skipped}
        arguments = node.inputs[skipped:]
        known = [self.known.values.get(ref) for ref in arguments]
        if node.op in LOOPS:
            known = [x if fixed else None for x, fixed in zip(known, self.graph.unchanged(names[0]), strict=True)]
        variables = {index: handle.variable for index, handle in handles.items()}
        copies = {
            i: self.known.copies[r] for i, r in enumerate(arguments) if r in self.known.copies and node.op not in LOOPS
        }
        calls = [_Call(self.library, self.graph, name, variables, known, copies) for name in names]
        if len(calls) == 1:
            self.known.take_results(node, calls[0].scope.known, calls[0].results)
        if not handles:
            return _with_inputs(node, node.inputs)

        by_variable = {handle.variable: handle for handle in handles.values()}
        is_live = node.name not in self.known.dead_nodes
        assigned = [v for v in by_variable if is_live and any(v in call.scope.assigned for call in calls)]
        before = {variable: self._latest(by_variable[variable]) for variable in assigned}
        inputs = [
            before[variables[i]][-1] if variables.get(i) in before else self._read(node, ref)
            for i, ref in enumerate(arguments)
        ]
        if node.op in LOOPS:
            if calls[1].scope.assigned:
                raise ConversionError(f"the condition of the loop {node.name!r} assigns a variable.", ADVICE)
            returned, ports = variables, {variable: index for index, variable in variables.items()}
            functions = [calls[0].write(variables, []), calls[1].write({}, [])]
        else:
            returned, ports = calls[0].returned, {v: len(node.output_types) + i for i, v in enumerate(assigned)}
            if any(call.returned != returned for call in calls):
                raise ConversionError(f"node {node.name!r} chooses between variables as the model runs.", ADVICE)
            functions = [call.write(returned, assigned) for call in calls]
        for variable in assigned:
            self._assign(node, by_variable[variable], Ref(node.name, ports[variable]), before[variable])
        for port, variable in returned.items():
            version = self.awaited[node.name].get(variable, 0)
            self.handles[Ref(node.name, port)] = replace(by_variable[variable], version=version)
        selectors = [self._read(node, node.inputs[0])] if skipped and selector is None else []
        return _caller(node, functions, [*selectors, *inputs])


class _Call:
    """A copy of a function for the variables that one node passes to it."""

    def __init__(
        self,
        library: _Library,
        outer: TfGraph,
        name: str,
        variables: Mapping[int, str],
        known: Sequence[Any],
        copies: Mapping[int, str],
    ) -> None:
        self.library, self.original, self.variables = library, outer.functions[name], variables
        graph, self.arguments, self.results = outer.function(name)
        roots = {Ref(self.arguments[index]): variable for index, variable in variables.items()}
        given = {Ref(argument): value for argument, value in zip(self.arguments, known, strict=True)}
        self.scope = _Scope(library, graph, roots, Known(given, {Ref(self.arguments[i]): v for i, v in copies.items()}))
        self.scope.run(node for node in run_order(graph, map(Ref, graph.nodes)) if node.name not in self.arguments)
        handles = self.scope.handles
        self.returned = {port: handles[ref].variable for port, ref in enumerate(self.results) if ref in handles}

    def write(self, returned: Mapping[int, str], added: Sequence[str]) -> Any:
        """Add the copy to the library. It gives last versions at the `returned` ports, and those of `added` after."""
        library, scope, function = self.library, self.scope, type(self.original)()
        signature = function.signature
        signature.CopyFrom(self.original.signature)
        signature.name = f"{signature.name}_on_values_{len(library.functions)}"
        function.control_ret.update(self.original.control_ret)
        for index, variable in self.variables.items():
            signature.input_arg[index].type = library.dtype(variable).as_datatype_enum
            signature.input_arg[index].ClearField("handle_data")
        results = dict(enumerate(self.results))
        for port, variable in (*returned.items(), *enumerate(added, len(results))):
            if port == len(signature.output_arg):
                signature.output_arg.add(name=f"next_value_{port}")
            signature.output_arg[port].type = library.dtype(variable).as_datatype_enum
            signature.output_arg[port].ClearField("handle_data")
            results[port] = scope.versions[variable][-1]
        graph = TfGraph(scope.result().values(), library.functions)
        for node in graph.nodes.values():
            function.node_def.append(node.proto)
            function.node_def[-1].input[:] = [*(_in_function(graph, ref) for ref in node.inputs), *_controls(node)]
        function.ret.update({signature.output_arg[port].name: _in_function(graph, r) for port, r in results.items()})
        library.functions[signature.name] = function
        return signature


def _callees(node: TfNode) -> list[str]:
    keys = ("then_branch", "else_branch", "body", "cond", "f")
    return node.attrs.get("branches") or [node.attrs[key] for key in keys if key in node.attrs] or [node.op]


def _caller(node: TfNode, signatures: Sequence[Any], inputs: Sequence[Ref]) -> v1.NodeDef:
    """Make the node call these functions instead. A choice that has one branch left becomes a plain call."""
    op = node.op if node.op in LOOPS or len(inputs) > len(signatures[0].input_arg) else "StatefulPartitionedCall"
    proto = make_node(node.name, op, *inputs, *_controls(node))
    keys = ("body", "cond") if op in LOOPS else ("then_branch", "else_branch") if op.endswith("If") else ("f",)
    for index, signature in enumerate(signatures):
        function = proto.attr["branches"].list.func.add() if op in CASES else proto.attr[keys[index]].func
        function.name = signature.name
    proto.attr["T" if op in LOOPS else "Tin"].list.type[:] = [argument.type for argument in signatures[0].input_arg]
    if op not in LOOPS:
        proto.attr["Tout"].list.type[:] = [argument.type for argument in signatures[0].output_arg]
    if op.endswith("If"):
        proto.attr["Tcond"].CopyFrom(node.proto.attr["Tcond"])
    return proto


def _controls(node: TfNode) -> list[str]:
    return [f"^{name}" for name in node.controls]


def _with_inputs(node: TfNode, inputs: Sequence[Ref]) -> v1.NodeDef:
    proto = make_node(node.name, node.op, *inputs, *_controls(node))
    for key in node.proto.attr.keys() - set(STALE):
        proto.attr[key].CopyFrom(node.proto.attr[key])
    return proto


def _in_function(graph: TfGraph, ref: Ref) -> str:
    """Return a tensor's name as a function's body writes it."""
    node, port = graph.nodes.get(ref.node), ref.port
    for argument in node.signature.output_arg if node and node.signature else ():
        if port < (count := len(graph.nodes[ref.node].argument_types(argument))):
            return f"{ref.node}:{argument.name}:{port}"
        port -= count
    return ref.node if node is None else f"{ref.node}:output:{port}"
