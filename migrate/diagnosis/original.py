"""Read again the model that a bundle was made from, and compute its inner tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from migrate.bundle.folder import Bundle
from migrate.bundle.report import Report, TensorSpec
from migrate.diagnosis.stored import Origin
from migrate.errors import InputError
from migrate.events import Log
from migrate.frontends.model import Model, RejectedError
from migrate.frontends.read import read
from migrate.options import Options, ShapeRange
from migrate.pipeline.io_layout import moved_shape
from migrate.validation.arrays import Tensors
from migrate.validation.compare import Sample
from rewrites.ir.graph import sorted_nodes
from rewrites.ir.values import Value

PASS_THROUGH_OPS = ("Identity", "IdentityN", "Switch", "Merge", "Enter", "Exit", "PlaceholderWithDefault")


def recorded_source(bundle: Bundle) -> Path:
    recorded = bundle.report.model.get("path")
    if recorded is None or not Path(recorded).exists():
        raise InputError(
            f"{bundle.path} holds no inner values to compare with, and "
            + (f"its model is no longer at {recorded}." if recorded else "does not say where its model is."),
            "Name the model that it was converted from with --model.",
        )
    return Path(recorded)


def recorded_options(report: Report, allow_code: bool) -> Options:
    return Options(
        inputs={spec.name: str(_range(spec)) for spec in report.inputs},
        outputs=[spec.name for spec in report.outputs if spec.source],
        pins=report.pinned,
        signature=report.model.get("signature"),
        reference=report.model.get("reference_path"),
        allow_code=allow_code,
    )


def _as_declared(spec: TensorSpec) -> list[int]:
    """Return the order of axes that undoes --io-layout."""
    axes = list(range(len(spec.shape)))
    return [int(axis) for axis in np.argsort(moved_shape(axes))] if spec.channels_first else axes


def _range(spec: TensorSpec) -> ShapeRange:
    shapes = (spec.min_shape, spec.opt_shape, spec.max_shape)
    least, usual, most = (tuple((shape or spec.shape)[axis] for axis in _as_declared(spec)) for shape in shapes)
    return ShapeRange(least, usual, most)


class Original:
    def __init__(self, source: Any, options: Options, report: Report) -> None:
        self._model = read(source, options, Log())
        if self._model.origin["sha256"] != report.model.get("sha256") and isinstance(source, str | Path):
            raise InputError(
                f"{source} is not the model that the bundle was converted from: its hash differs.",
                "Name that model with --model, or convert this one again.",
            )
        self._specs = {spec.name: spec for spec in report.inputs}
        for spec in self._model.inputs:
            spec.given = _range(self._specs[spec.name])
        self.origins, self.labels, self._dropped = _trace(self._model)
        self._reference = self._model.reference()

    def inner(self, sample: Sample, names: Collection[str]) -> Tensors:
        feed = {
            spec.name: sample.inputs[spec.name].transpose(_as_declared(self._specs[spec.name])).astype(spec.dtype)
            for spec in self._model.inputs
        }
        dropped = {tensor: found for tensor, found in self._dropped.items() if found[2] in names}
        values = self._fetch(feed, [*(name for name in self.origins if name in names), *dropped])
        for tensor, (node, op, kept) in dropped.items():
            own = values.pop(tensor, None)
            if own is not None and kept in values and not np.array_equal(own, values[kept], equal_nan=True):
                # The node does something after all, so what stands in its place should hold the node's result.
                values[kept], self.origins[kept].node, self.origins[kept].op = own, node, op
        return values

    def _fetch(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        """Compute these tensors, less those in a branch that is not taken."""
        try:
            results = self._reference.run(feed, names)
        except (RejectedError, KeyError):
            middle = len(names) // 2
            return self._fetch(feed, names[:middle]) | self._fetch(feed, names[middle:]) if middle else {}
        aliases = {tensor: name for name, tensor in self._model.outputs.items()}
        return {name: results[name if name in results else aliases[name]] for name in names}


def _trace(model: Model) -> tuple[dict[str, Origin], dict[str, str], dict[str, tuple[str, str, str]]]:
    """Return the tensors that depend on the inputs, producers first, and the label that the export gave to each.

    The third result holds those whose node the export dropped, each with the node, its op and its replacement.
    """
    exported = model.export()
    named: dict[Value, tuple[str, str, str]] = {}
    for tensor, node, op in _tensors(model):
        value = exported.find(tensor)
        # Several tensors may be one value, as around an Identity. The node that made it gives the name.
        is_own = value is not None and _label(value) in (node, tensor)
        if value is not None and value.from_data and value.node is not None and (is_own or value not in named):
            named[value] = tensor, node, op
    origins: dict[str, Origin] = {}
    labels = {}
    nearest: dict[Value, list[str]] = {}
    for made in sorted_nodes(list(exported.outputs.values())):
        read_values = [*made.inputs, *(made.attrs["body"].outputs if made.op == "Loop" else ())]
        before = [] if made.op == "Shape" else list(dict.fromkeys(p for x in read_values for p in nearest.get(x, ())))
        for value in made.outputs:
            nearest[value] = before
            if value in named:
                tensor, node, op = named[value]
                origins[tensor] = Origin(node, op, before, 1 + max((origins[p].depth for p in before), default=0))
                nearest[value], labels[tensor] = [tensor], _label(value)
    dropped = {
        tensor: (node, op, kept)
        for tensor, node, op in _tensors(model)
        if op not in PASS_THROUGH_OPS and (found := exported.find(tensor)) is not None and found in named
        if (kept := named[found][0]) != tensor and kept in origins
    }
    return origins, labels, dropped


def _label(value: Value) -> str:
    return value.name.partition("#")[0]


def _tensors(model: Any) -> Iterator[tuple[str, str, str]]:
    """Yield each tensor as the reference names it, with its node and op."""
    from migrate.frontends.onnx_file import OnnxModel
    from migrate.frontends.uff.model import UffModel

    if isinstance(model, OnnxModel):
        for node in model._model.graph.node:
            yield from ((name, node.name or name, node.op_type) for name in node.output if name)
    elif isinstance(model, UffModel):
        yield from ((node.name, node.name, node.op) for node in model.order)
    else:
        for node in model.graph.nodes.values():
            yield from ((f"{node.name}:{port}", node.name, node.op) for port in range(len(node.output_types)))
