"""Export a cut TensorFlow graph, or list everything that stands in the way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from migrate.errors import InputError
from migrate.frontends.model import Exported, Input, UnconvertedError
from migrate.frontends.tensorflow.analysis import endpoints
from migrate.frontends.tensorflow.cut import CutGraph
from migrate.frontends.tensorflow.export import advice
from migrate.frontends.tensorflow.export.frames import Planner
from migrate.frontends.tensorflow.export.registry import Lowering
from migrate.frontends.tensorflow.export.squeezes import Squeezes
from migrate.frontends.tensorflow.export.traced import DEAD, Failed, Failure, failed_at, merge_failures
from migrate.frontends.tensorflow.export.tracer import Tracer, Walk
from migrate.frontends.tensorflow.graph import Ref
from migrate.frontends.tensorflow.safety.allowed import called_nodes
from rewrites.ir.builder import Builder
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.guarded import GuardedBuilder
from rewrites.ir.values import Value


def _walk(model: CutGraph, inputs: Sequence[Input], squeeze: Lowering, keep_names: bool = False) -> Walk:
    b = GuardedBuilder()
    given: dict[str, list[Any]] = {}
    for spec in inputs:
        reason = f"an engine cannot take {'strings' if spec.dtype.kind == 'O' else spec.dtype}"
        unusable = Failed((Failure(spec.name, "Placeholder", reason),))
        given[model.placeholders[spec.name]] = [spec.declare(b) if spec.dtype.kind in "fiub" else unusable]
    tracer = Tracer(b, {"Squeeze": squeeze, **(model.options.lowerings or {})}, model.log.warn)
    return Walk(tracer, Planner(model.graph), given, keep_names)


def _outputs(model: CutGraph, walk: Walk) -> dict[str, Any]:
    return dict(zip(model.results, walk.run(list(model.results.values())), strict=True))


def export(model: CutGraph, keep_names: bool) -> Exported:
    squeezes = Squeezes()
    walk = _walk(model, model.inputs, squeezes.lower, keep_names)
    try:
        traced = _outputs(model, walk)
    except UnsupportedError as error:
        raise InputError(
            f"the graph cannot run: {error}.", "Choose inputs and outputs that are outside its loops."
        ) from error

    for name, value in traced.items():
        if value is DEAD:
            raise InputError(
                f"output {name!r} is in a branch that is never taken.", "Choose another output, or other --set values."
            )
        if not isinstance(value, Value | Failed):
            node = model.graph.nodes[model.results[name].node]
            traced[name] = failed_at(node, "an engine cannot give strings, lists or complex numbers")
    if (failed := merge_failures(traced.values())) is not None:
        _refuse_wrong_ranks(model)
        raise _unconverted(failed.failures, walk.b)
    squeezes.check(model.inputs, lambda inputs, squeeze: _outputs(model, _walk(model, inputs, squeeze)))

    found = {Ref(node, i): y for node, ys in walk.results.items() for i, y in enumerate(ys) if isinstance(y, Value)}
    return Exported(walk.b, traced, lambda name: found.get(Ref.parse(name)), _detections(model))


def _refuse_wrong_ranks(model: CutGraph) -> None:
    """Refuse a wrong rank for an input that declares none. TensorFlow's kernels abort the process on some."""
    guessed = [spec for spec in model.inputs if spec.declared is None]
    ranks = {model.placeholders[spec.name]: len(spec.range.min) for spec in guessed}
    if ranks and (complaint := endpoints.rank_complaint(model.graph_def, ranks)):
        given = ", ".join(f"{spec.name}={spec.range}" for spec in guessed)
        raise InputError(f"the model cannot take {given}: {complaint}.", "Give every axis, the batch too.")


def _detections(model: CutGraph) -> list[str]:
    graph = model.graph
    if not any("NonMaxSuppression" in proto.op for proto in called_nodes(model.graph_def)):
        return []
    after = graph.downstream(
        n.name for n in graph.nodes.values() if "NonMaxSuppression" in n.op or n.op.endswith(("While", "Call"))
    )
    return [name for name, ref in model.results.items() if ref.node in after]


def _unconverted(failures: Sequence[Failure], b: Builder) -> UnconvertedError:
    error = UnconvertedError(f"{len(failures)} node(s) cannot be converted.", *advice.listing(failures))
    error.bad_shapes, error.builder = any(failure.bad_shapes for failure in failures), b
    return error.at([{k: v for k, v in asdict(f).items() if isinstance(v, str)} for f in failures])
