"""Call a SavedModel through one of its methods, as Hub models have `__call__` and no signature."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from migrate.errors import InputError
from migrate.events import Log
from migrate.frontends.model import engine_name
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.substitution import reached_nodes
from migrate.frontends.tensorflow.variables import UPDATE
from migrate.options import Options

TRAINING = re.compile(r"(is_?)?train(ing)?(_mode|_phase)?", re.IGNORECASE)
SAVE_AGAIN = "Save it again with tf.saved_model.save(..., signatures=...)."


def names_in(meta: v1.MetaGraphDef) -> list[str]:
    """List the model's public methods that were traced."""
    nodes = meta.object_graph_def.nodes
    children = {
        c.local_name: nodes[c.node_id] for root in nodes[:1] for c in root.children if 0 < c.node_id < len(nodes)
    }
    traced = (n for n, c in children.items() if c.function.concrete_functions or c.HasField("bare_concrete_function"))
    return sorted(name for name in traced if name == "__call__" or not name.startswith("_"))


def is_training_op(node: v1.NodeDef) -> bool:
    if node.op.startswith("FusedBatchNorm"):
        return "is_training" not in node.attr or bool(node.attr["is_training"].b)
    return "Random" in node.op or bool(UPDATE.fullmatch(node.op))


class _Trace:
    """One of a method's traces, with the arguments by which a program that infers would reach it."""

    def __init__(self, concrete: Any, parameters: list[str], defaults: Mapping[str, Any]) -> None:
        positional, self.by_keyword = concrete.structured_input_signature
        self.concrete, self.defaults = concrete, defaults
        self.names = [*parameters, *(f"arg{index}" for index in range(len(positional)))][: len(positional)]
        self.arguments = {**dict(zip(self.names, positional, strict=True)), **self.by_keyword}
        self.settings = {k: v for k, v in self.arguments.items() if not any(map(_is_spec, tf.nest.flatten(v)))}
        self.fixed: dict[str, Any] = {}
        self.inputs: dict[str, Any] = {}
        for name, value in self.arguments.items():
            default = False if TRAINING.fullmatch(name) else defaults.get(name)
            if isinstance(value, tf.TensorSpec) and isinstance(default, bool | int | float) and not value.shape.rank:
                self.fixed[name] = default
                continue
            for path, spec in (pair for pair in _leaves(value) if _is_spec(pair[1])):
                own = path[-1] if path and isinstance(path[-1], str) else getattr(spec, "name", None)
                key = own if own and own not in self.inputs else "_".join(map(str, (name, *path)))
                self.inputs[key] = spec

    @property
    def trains(self) -> bool:
        return any(TRAINING.fullmatch(name) and value for name, value in self.settings.items())

    def rank(self, options: Options) -> tuple[int, ...]:
        """Rank lowest a trace that infers, takes the given shapes and keeps the defaults; then the most general."""
        given = {engine_name(name): found for name, found in options.input_ranges().items() if found}
        shapes = [(spec.shape, given[name]) for name, spec in self.inputs.items() if name in given]
        misfits = sum(not shape.is_compatible_with(end) for shape, found in shapes for end in (found.min, found.max))
        values = {name: value for name, value in self.settings.items() if not TRAINING.fullmatch(name)}
        changed = sum(name in self.defaults and value != self.defaults[name] for name, value in values.items())
        training = sum(map(is_training_op, reached_nodes(self.concrete.graph.as_graph_def())))
        fixed = sum(size is not None for spec in self.inputs.values() if spec.shape.rank for size in spec.shape)
        return self.trains, misfits, changed, len(self.inputs), training, fixed

    def describe(self) -> str:
        words = [f"{name}={value!r}" for name, value in (self.settings | self.fixed).items()]
        return ", ".join([*(f"{name}: {spec.dtype.name}{spec.shape}" for name, spec in self.inputs.items()), *words])

    def call(self, *tensors: Any) -> dict[str, Any]:
        fed = iter(tensors)
        values = {
            name: tf.constant(self.fixed[name], value.dtype)
            if name in self.fixed
            else tf.nest.map_structure(lambda leaf: next(fed) if _is_spec(leaf) else leaf, value)
            for name, value in self.arguments.items()
        }
        results = self.concrete(*(values[name] for name in self.names), **{k: values[k] for k in self.by_keyword})
        found = [(path, leaf) for path, leaf in _leaves(results) if tf.is_tensor(leaf)]
        paths = [path if path and isinstance(path[0], str) else ("output", *(path or [0])) for path, _ in found]
        return {"_".join(map(str, path)): leaf for path, (_, leaf) in zip(paths, found, strict=True)}


def _is_spec(value: Any) -> bool:
    return isinstance(value, tf.TypeSpec)


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each leaf with its keys and positions, in the order of `tf.nest`."""
    if isinstance(value, Mapping | list | tuple):
        keys = sorted(value) if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
        for index, key in enumerate(keys):
            yield from _leaves(value[key if isinstance(value, Mapping) else index], (*path, key))
    else:
        yield path, value


def for_inference(loaded: Any, name: str, options: Options, log: Log) -> Any:
    """Return a concrete function of named tensors that calls the method as a program that infers would."""
    method = getattr(loaded, name)
    if isinstance(method, tf.types.experimental.ConcreteFunction):
        return method
    spec = method.function_spec.fullargspec
    defaults = {**dict(zip(spec.args[::-1], (spec.defaults or ())[::-1], strict=False)), **(spec.kwonlydefaults or {})}
    traces = [_Trace(concrete, spec.args, defaults) for concrete in method.concrete_functions]
    traces = [t for t in traces if t.inputs and all(isinstance(s, tf.TensorSpec) for s in t.inputs.values())]
    if not traces:
        raise InputError(f"the SavedModel's {name} takes no dense tensors.", SAVE_AGAIN)
    (best, chosen), *others = sorted(((trace.rank(options), trace) for trace in traces), key=lambda pair: pair[0])
    if chosen.trains:
        raise InputError(f"the SavedModel's {name} was traced only for training: {chosen.describe()}.", SAVE_AGAIN)

    def switches(trace: _Trace) -> dict[str, Any]:
        return {key: value for key, value in trace.settings.items() if not TRAINING.fullmatch(key)}

    for rival in (other for rank, other in others if rank[:-1] == best[:-1] and switches(other) != switches(chosen)):
        raise InputError(
            f"the SavedModel's {name} has several forms and no default: ({chosen.describe()}), ({rival.describe()}).",
            "Load it in Python, and pass migrate.convert a tf.function that calls the one you want.",
        )
    log.note(f"The SavedModel is called as {name}({chosen.describe()}).")
    specs = [tf.TensorSpec(found.shape, found.dtype, key) for key, found in chosen.inputs.items()]
    return tf.function(chosen.call, autograph=False).get_concrete_function(*specs)
