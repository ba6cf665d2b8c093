"""Count the steps of the TensorFlow loops that values alone can end. This serves the reference, never the export."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from migrate.frontends.step_limit import MOST_STEPS
from migrate.frontends.tensorflow.analysis.scalars import Scalars
from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode, callees
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.nodes import make_node, with_nodes
from migrate.frontends.tensorflow.safety.allowed import called_functions
from rewrites.ir.counting import NO_LIMIT

COUNTER = "trt_migrate_steps"


def with_step_counter(graph_def: v1.GraphDef) -> v1.GraphDef | None:
    """Return a copy whose uncounted loops fail after `MOST_STEPS` steps, or None if it has no such loop."""
    graph = TfGraph.of(graph_def)
    graphs = {"": graph}
    for function in called_functions(graph_def.library, (name for node in graph_def.node for name in callees(node))):
        if any(node.op.endswith(("While", "LoopCond")) for node in function.node_def):
            graphs[function.signature.name] = graph.function(function.signature.name)[0]
    loops = [(owner, node) for owner, part in graphs.items() for node in part.nodes.values() if _is_open(part, node)]
    if not loops:
        return None
    copy = with_nodes(graph_def, graph_def.node)
    functions = {function.signature.name: function for function in copy.library.function}
    for owner, loop in loops:
        if loop.op == "LoopCond":
            nodes = functions[owner].node_def if owner else copy.node
            _add_count(nodes, loop.name, [f"^{loop.inputs[0].node}"], bool(owner))
            next(node for node in nodes if node.name == loop.name).input.append(f"^{loop.name}/{COUNTER}")
        elif all(COUNTER not in node.name for node in functions[loop.attrs["cond"]].node_def):
            condition = functions[loop.attrs["cond"]]
            result = condition.signature.output_arg[0]
            _add_count(condition.node_def, "loop", [], True)
            inputs = condition.ret[result.name], f"^loop/{COUNTER}"
            last = make_node(f"loop/{COUNTER}/result", "Identity", *inputs, T=tf.as_dtype(result.type))
            condition.node_def.append(last)
            condition.signature.is_stateful, condition.ret[result.name] = True, f"{last.name}:output:0"
    return copy


def add_reset(graph: tf.Graph) -> tuple[Any, Any]:
    """Add an op that allows a number of steps. Return it, and the placeholder for that number."""
    with graph.as_default(), tf.name_scope(COUNTER):
        steps = tf.raw_ops.Placeholder(dtype=tf.int64, shape=[])
        handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=COUNTER)
        return tf.raw_ops.AssignVariableOp(resource=handle, value=MOST_STEPS - steps), steps


def _add_count(nodes: Any, scope: str, after: list[str], in_function: bool) -> None:
    name, attrs = f"{scope}/{COUNTER}", {"dtype": tf.int64, "shape": tf.TensorShape([]), "shared_name": COUNTER}
    handle = make_node(f"{name}/handle", "VarHandleOp", *after, **attrs)
    read = handle.name + ":resource:0" * in_function
    nodes.extend([handle, make_node(name, "ResourceCountUpTo", read, limit=MOST_STEPS, T=tf.int64)])


def _is_open(graph: TfGraph, loop: TfNode) -> bool:
    """Tell whether this is a loop whose condition compares no counter with a limit."""
    if loop.op == "LoopCond":
        return not any(_counts_in_frame(graph, *test) for test in _comparisons(graph, loop.inputs[0]))
    if not loop.op.endswith("While") or not {loop.attrs.get("cond"), loop.attrs.get("body")} <= graph.functions.keys():
        return False
    condition, tested, results = graph.function(loop.attrs["cond"])
    body, arguments, following = graph.function(loop.attrs["body"])
    changing = {name for name, fixed in zip(tested, graph.unchanged(loop.attrs["body"]), strict=False) if not fixed}
    limits = Scalars(graph, {}).inside(loop.attrs["cond"], loop.inputs)[0]
    for moving, limit, direction in _comparisons(condition, results[0]):
        if (name := condition.source_of(moving).name) in changing and not changing & condition.upstream([limit]).keys():
            index = tested.index(name)
            is_counter = _moves(body, following[index], direction, arguments[index])
            if is_counter and abs(limits(limit) or 0) < NO_LIMIT:
                return False
    return True


def _counts_in_frame(graph: TfGraph, moving: Ref, limit: Ref, direction: int) -> bool:
    merge = graph.source_of(moving)
    steps = [node for ref in merge.inputs if (node := graph.nodes[ref.node]).op == "NextIteration"]
    if merge.op != "Merge" or not steps or not _moves(graph, steps[0].inputs[0], direction, merge.name):
        return False
    entries = [Ref(node.name) for node in graph.nodes.values() if node.op == "Enter"]
    is_fixed = all(node.op != "Merge" for node in graph.upstream([limit], entries).values())
    return is_fixed and abs(Scalars(graph, {})(limit) or 0) < NO_LIMIT


def _comparisons(graph: TfGraph, test: Ref) -> Iterator[tuple[Ref, Ref, int]]:
    """Yield each comparison that must hold, both ways round: (one side, the other, the direction between them)."""
    node = graph.source_of(test, "Squeeze")
    if node.op == "LogicalAnd":
        for part in node.inputs:
            yield from _comparisons(graph, part)
    elif node.op in ("Less", "LessEqual", "Greater", "GreaterEqual") and node.attrs["T"].is_integer:
        direction = 1 if node.op.startswith("Less") else -1
        yield node.inputs[0], node.inputs[1], direction
        yield node.inputs[1], node.inputs[0], -direction


def _moves(graph: TfGraph, following: Ref, direction: int, counter: str) -> bool:
    """Tell whether the next value is the counter and a constant step in this direction."""
    node = graph.source_of(following)
    if node.op not in ("Add", "AddV2", "Sub") or graph.source_of(node.inputs[0], "Switch").name != counter:
        return False
    return (Scalars(graph, {})(node.inputs[1]) or 0) * direction * (-1 if node.op == "Sub" else 1) > 0
