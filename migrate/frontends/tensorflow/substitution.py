"""Put functions of plain ops in the place of ops that TensorFlow cannot run here, in a graph and in its library."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from migrate.frontends.tensorflow.graph import TfNode, callees, depth_first
from migrate.frontends.tensorflow.library import eager_mode, op_def_registry, tf, v1


def all_nodes(graph: v1.GraphDef) -> Iterator[v1.NodeDef]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def reached_nodes(graph: v1.GraphDef) -> Iterator[v1.NodeDef]:
    """Yield the graph's nodes, and those of the functions that they name."""
    bodies = {function.signature.name: function.node_def for function in graph.library.function}

    def called(nodes: Any) -> list[str]:
        return [name for node in nodes for name in callees(node) if name in bodies]

    yield from graph.node
    for name in depth_first(called(graph.node), lambda name: called(bodies[name])) if bodies else ():
        yield from bodies[name]


def substitute(graph: v1.GraphDef, ops: Sequence[str], compute: Callable[..., Sequence[tf.Tensor]]) -> None:
    """Make each node of these ops call a trace of `compute(node, *inputs)`, which gives all its outputs."""
    for proto in [proto for proto in all_nodes(graph) if proto.op in ops]:
        node = TfNode(proto, op_def_registry.get(proto.op))
        specs = [tf.TensorSpec(None, t) for argument in node.signature.input_arg for t in node.argument_types(argument)]
        with eager_mode():
            function = tf.function(lambda *inputs, node=node: list(compute(node, *inputs)), autograph=False)
            traced = function.get_concrete_function(*specs)
        graph.library.function.extend(traced.graph.as_graph_def().library.function)
        definition = graph.library.function.add()
        definition.CopyFrom(traced.function_def)
        definition.signature.name = f"trt_migrate_{proto.op}_{len(graph.library.function)}"
        # Inside a function, a tensor goes by the name of its op's output.
        results = [definition.ret.pop(output.name) for output in definition.signature.output_arg]
        for output, own, result in zip(
            definition.signature.output_arg, node.signature.output_arg, results, strict=True
        ):
            output.name = own.name
            definition.ret[own.name] = result
        proto.op, proto.device = definition.signature.name, ""
        proto.ClearField("attr")
