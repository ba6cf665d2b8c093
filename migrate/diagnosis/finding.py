"""Turn a search's result into the Diagnosis that `diagnose` returns."""

from __future__ import annotations

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from migrate.bundle.folder import ONNX
from migrate.bundle.report import Report, TensorSpec
from migrate.bundle.staging import Outcome, write_record
from migrate.bundle.writing import write_samples
from migrate.report import html
from migrate.validation.arrays import Comparison

if TYPE_CHECKING:
    from migrate.diagnosis.search import Search
    from migrate.diagnosis.stored import Origin
    from migrate.diagnosis.trials import Piece

FORMAT_VERSION = 1
LARGEST_HALF = 65504.0
WEIGHTED = re.compile(r"Conv\w*|Depthwise\w*|(Batch)?MatMul\w*|Gemm|FullyConnected")


@dataclass(frozen=True)
class Point:
    """One tensor of the original model, and how far off its counterpart is."""

    tensor: str
    op: str
    depth: int
    relative_error: float
    passed: bool
    isolated: bool
    """Measured on an engine that ends there, and not on one with every tensor as an output."""


@dataclass
class Diagnosis:
    """docs/diagnose.md describes each field."""

    path: Path
    verdict: str
    subject: str | None = None
    node: str | None = None
    op: str | None = None
    tensor: str | None = None
    nodes: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    sample: str | None = None
    minimal_path: Path | None = None
    points: list[Point] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<Diagnosis {self.path}: {self.verdict}>"

    @property
    def exit_status(self) -> int:
        return int(self.subject is not None)

    def to_json(self) -> str:
        """Return the text of diagnosis.json."""
        return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=1, default=str)


def describe(search: Search, end: str, origins: dict[str, Origin], folder: Path) -> Diagnosis:
    report, anchors, subject = search.report, search.anchors, search.failure.subject
    known = {**search.surveyed, search.failure.output: search.failure, **search.isolated}
    who = "The engine" if subject == "engine" else "The ONNX model"
    found = Diagnosis(folder, "", subject, points=_points(search, origins))
    source = next((spec.source for spec in report.outputs if spec.name == end), end)
    by_label = (name for name, origin in origins.items() if origin.node == search.net.label(end))
    found.tensor = anchors[end].origin if end in anchors else source if source in origins else next(by_label, None)
    if found.tensor is None:
        found.verdict = f"{who} differs from {report.reference} at the output {end!r}, and at no node before it"
        found.details.append(_difference(known[end]))
        return found

    right = {anchors[name].origin for name, result in known.items() if name in anchors and result.passed}
    span = [found.tensor]
    for name in span:
        span += [parent for parent in origins[name].parents if parent not in right and parent not in span]
    span.sort(key=lambda name: origins[name].depth)
    # What was folded into a convolution's weights is not the cause: the convolution is.
    weighted = [name for name in span if WEIGHTED.fullmatch(origins[name].op)]
    is_folded = len(weighted) == 1 and WEIGHTED.fullmatch(search.net.producers[end].op_type)
    culprit = origins[weighted[0] if is_folded else found.tensor]
    found.node, found.op = culprit.node, culprit.op
    found.nodes = list(dict.fromkeys(origins[name].node for name in span))
    found.verdict = f"{who} first differs from {report.reference} at {culprit.node!r} ({culprit.op})"
    found.details.append(f"At {found.tensor!r}, {_difference(known[end])}")
    if others := [repr(node) for node in found.nodes if node != culprit.node]:
        listed = ", ".join(others[-6:]) + f" and {len(others) - 6} more" * (len(others) > 6)
        found.details.append(f"It is computed together with {listed}; the fault may be in any of them.")
    around = [*span, *(parent for name in span for parent in origins[name].parents)]
    if search.net.uses_half and (large := [name for name in around if origins[name].peak > LARGEST_HALF]):
        found.details.append(
            f"{large[0]!r} reaches {origins[large[0]].peak:.3g}, and float16 ends at {LARGEST_HALF:.0f}: it overflows. "
            "Convert with --precision fp32, or with --data that holds such inputs, so that it stays in fp32."
        )
    if subject == "engine" and end in search.surveyed and search.surveyed[end].passed:
        found.details.append("The fault vanishes when every tensor is an output, so a TensorRT fusion causes it.")
    return found


def _difference(comparison: Comparison) -> str:
    if comparison.note:
        return f"{comparison.note}."
    return (
        f"{comparison.mismatched} of {comparison.total} values differ, by up to {comparison.max_error:.3g} "
        f"({comparison.relative_error:.2g} of the largest value)."
    )


def _points(search: Search, origins: dict[str, Origin]) -> list[Point]:
    points = []
    for isolated, results in ((False, search.surveyed), (True, search.isolated)):
        for name, result in results.items():
            if name in search.anchors:
                origin = origins[tensor := search.anchors[name].origin]
                points.append(Point(tensor, origin.op, origin.depth, result.relative_error, result.passed, isolated))
    return sorted(points, key=lambda point: point.depth)


def write_minimal(piece: Piece, found: Diagnosis, parent: Report, folder: Path) -> None:
    """Write the piece as a bundle without a proven model's hash, so that `build` checks it again and fails."""
    from migrate.diagnosis.network import save

    sample = piece.samples[0]
    report = Report(
        status="unproven",
        verdict=f"A piece of the model that reproduces a fault\n{found.verdict}. `trt-migrate build .` shows it.",
        reference=parent.reference,
        model={"name": f"a piece of {parent.model.get('name', 'a model')}", "format": "onnx"},
        versions=parent.versions,
        precision=parent.precision,
        workspace=parent.workspace,
        inputs=piece.inputs,
        outputs=[TensorSpec(n, a.dtype.name, list(a.shape), source=n) for n, a in sample.outputs.items()],
        criteria=piece.criteria,
        made_for=parent.made_for,
        samples=write_samples(folder, [sample]),
    )
    save(piece.model, folder / ONNX)
    write_record(folder, Outcome(report, html.render))
