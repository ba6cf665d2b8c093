"""Freeze a concrete tf.function. Live models, Keras files and SavedModels of TensorFlow 2 all become one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from migrate.errors import ConversionError, InputError, first_line
from migrate.frontends.model import RejectedError, engine_name
from migrate.frontends.tensorflow.graph import CASES, TfGraph
from migrate.frontends.tensorflow.library import eager_mode, freezer, tf, tf_optimizer, v1
from migrate.frontends.tensorflow.nodes import make_constant
from migrate.frontends.tensorflow.readers import tables
from migrate.frontends.tensorflow.reference.tf_loops import with_step_counter
from migrate.frontends.tensorflow.safety.allowed import called_nodes, has_side_effect
from migrate.frontends.tensorflow.source import Source
from migrate.frontends.tensorflow.variables import UPDATE, assigning_nodes, make_variable
from migrate.options import Options
from migrate.validation.arrays import Tensors
from rewrites.ir.serialise import LARGEST_INLINE


def specs_from_options(options: Options) -> dict[str, tf.TensorSpec]:
    """Describe the inputs of a model that declares none: the given shapes, with the data's types or float32."""
    ranges = {engine_name(name): given for name, given in options.input_ranges().items() if given is not None}
    if not ranges:
        raise InputError(
            "the model declares no inputs.", "Give each argument's shape, as in inputs={'x': (1, 224, 224, 3)}."
        )
    data = options.data[0] if isinstance(options.data, list | tuple) and options.data else options.data
    types = {name: np.asarray(value).dtype for name, value in data.items()} if isinstance(data, Mapping) else {}
    shapes = {name: [None if size < 0 else size for size in given.open_shape] for name, given in ranges.items()}
    return {name: tf.TensorSpec(shape, types.get(name, np.float32), name) for name, shape in shapes.items()}


def _frozen(function: Any) -> tuple[v1.GraphDef, list[Any], list[Any]]:
    """Freeze a function. Return its graph, and the tensors that it takes and gives."""
    settings = {"lower_control_flow": False, "aggressive_inlining": True}
    if sum(variable.shape.num_elements() * variable.dtype.size for variable in function.variables) <= LARGEST_INLINE:
        frozen = freezer.convert_variables_to_constants_v2(function, **settings)
        return frozen.graph.as_graph_def(), frozen.inputs, frozen.outputs
    # That call's first half. Its second loads the graph, which protobuf cannot carry above 2 GB.
    graph, _ = freezer._replace_variables_by_constants(freezer._FunctionConverterDataInEager(function, **settings))
    return graph, function.inputs, function.outputs


def _can_be_frozen(function: Any) -> bool:
    """Tell whether the freezer copes: it fails on an assignment, and turns a Case into ops of its own runtime."""
    nodes = called_nodes(function.graph.as_graph_def())
    return not any(UPDATE.fullmatch(node.op) or node.op in CASES for node in nodes)


def _inlined(function: Any) -> v1.GraphDef:
    """Inline calls as the freezer does, except that a Case stays whole too."""
    graph = function.graph.as_graph_def()
    for node in (*graph.node, *(node for inner in graph.library.function for node in inner.node_def)):
        node.attr.pop("_lower_using_switch_merge", None)
    for inner in graph.library.function:
        inner.attr.pop("api_implements", None)
    meta, config = v1.MetaGraphDef(graph_def=graph), v1.ConfigProto()
    meta.collection_def["train_op"].node_list.value.extend(t.name for t in (*function.inputs, *function.outputs))
    options = config.graph_options.rewrite_options
    options.min_graph_nodes, options.function_optimization = -1, options.AGGRESSIVE
    options.optimizers.append("function")
    return tf_optimizer.OptimizeGraph(config, meta)


def _captured(function: Any) -> dict[str, Any]:
    """Return what the function takes from outside, by the placeholder that stands for it."""
    inner = function.inputs[len(function.inputs) - len(function.captured_inputs) :]
    return {tensor.op.name: outer for tensor, outer in zip(inner, function.captured_inputs, strict=True)}


def _with_variables(function: Any) -> tuple[v1.GraphDef, dict[str, Any]]:
    """Return the inlined graph with a node for each variable that is captured, and those variables by node."""
    graph, variables = _inlined(function), {}
    owners = {id(variable.handle): variable for variable in function.variables}
    captured = _captured(function)
    for node in (node for node in graph.node if node.name in captured):
        if (variable := owners.get(id(captured[node.name]))) is not None:
            variables[node.name] = variable
            node.CopyFrom(make_variable(node.name, "VarHandleOp", np.asarray(variable.numpy())))
        elif captured[node.name].dtype != tf.resource:
            node.CopyFrom(make_constant(node.name, np.asarray(captured[node.name])))
    return graph, variables


def from_function(kind: str, function: Any, keep_alive: object = None) -> Source:
    """Freeze a concrete function. Its inputs and outputs keep the names that its callers use."""
    variables: dict[str, Any] = {}
    try:
        if _can_be_frozen(function):
            graph, fed, computed = _frozen(function)
        else:
            (graph, variables), fed, computed = _with_variables(function), function.inputs, function.outputs
    except (tf.errors.OpError, ValueError, KeyError) as error:
        raise ConversionError(f"TensorFlow cannot freeze the model: {first_line(error)}") from error
    tables.embed_captured(graph, {name: x for name, x in _captured(function).items() if x.dtype == tf.resource})
    placeholders = [tensor for tensor in fed if tensor.dtype != tf.resource]
    positional, by_keyword = function.structured_input_signature
    specs = [spec for spec in tf.nest.flatten((positional, by_keyword)) if isinstance(spec, tf.TensorSpec)]
    keyed = {id(spec): key for key, spec in by_keyword.items()}
    inputs = {
        keyed.get(id(s)) or s.name or engine_name(t.name): t.name for s, t in zip(specs, placeholders, strict=False)
    }
    results = function.structured_outputs
    is_plain_dict = isinstance(results, Mapping) and len(results) == len(computed)
    names = sorted(results) if is_plain_dict else [f"output_{index}" for index in range(len(computed))]

    def original(feed: Tensors) -> Tensors:
        assert keep_alive is None or keep_alive  # A loaded model owns the variables that its functions read.
        values = iter(feed[name] for name in inputs)
        with eager_mode(), tf.device("/CPU:0"):
            args, kwargs = tf.nest.map_structure(
                lambda s: tf.constant(next(values), s.dtype) if isinstance(s, tf.TensorSpec) else s,
                (positional, by_keyword),
            )
            found = [value for value in tf.nest.flatten(function(*args, **kwargs)) if value is not None]
        return {name: np.asarray(value) for name, value in zip(names, found, strict=True)}

    outputs = {name: tensor.name for name, tensor in zip(names, computed, strict=True)}
    whole = function.graph.as_graph_def()
    may_run = not any(map(has_side_effect, called_nodes(whole)))  # Else only the cut graph runs, after its own check.
    if not variables:
        return Source(kind, graph, inputs, outputs, original=original if may_run else None)

    def load(roots: Sequence[str]) -> Tensors:
        with eager_mode():
            return {root: np.array(variables[root].numpy()) for root in roots if root in variables}

    def calls(feeds: Sequence[Tensors]) -> Iterator[tuple[Tensors, Tensors]]:
        """Make all calls before it yields, so that the user's variables always get their values back."""
        done, failure = [], None
        try:
            for feed in feeds:
                done.append((original(feed), load(assigned)))
        except tf.errors.OpError as error:
            failure = error
        finally:
            with eager_mode():
                for root in assigned:
                    variables[root].assign(first[root])
        yield from done
        if failure is not None:
            raise RejectedError(first_line(failure)) from failure

    indexed = TfGraph.of(graph)
    effects = list(assigning_nodes(indexed, indexed.nodes.values()))
    reached = indexed.upstream(ref for node in effects for ref in node.inputs if indexed.dtype(ref) == tf.resource)
    assigned = [root for root in variables if root in reached]
    first = load(assigned)
    return Source(
        kind,
        graph,
        inputs,
        outputs,
        original=None if effects else original,
        load=load,
        variable_names={root: engine_name(variable.name) for root, variable in variables.items()},
        effects=[node.name for node in effects],
        calls=calls if may_run and with_step_counter(whole) is None else None,
    )
