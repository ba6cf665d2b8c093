"""The pages. Each needs nothing but itself, runs no script, and escapes whatever comes from a model."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import jinja2

from migrate.options import ShapeRange
from migrate.report import pictures

if TYPE_CHECKING:
    from migrate.bundle.folder import Bundle
    from migrate.bundle.report import Report, TensorSpec

LOWEST, HIGHEST = -9, 1
"""The powers of ten at the ends of a plot's scale of errors."""


@functools.cache
def _pages() -> jinja2.Environment:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("migrate.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    pages.filters.update(shape=shape_text, on_scale=on_scale, link=lambda path: quote(path, errors="replace"))
    pages.globals.update(powers=range(LOWEST, HIGHEST + 1))
    return pages


def warm_up() -> None:
    """Compile the templates now, for the processes that will be forked from this one."""
    for name in ("base.html", "report.html"):
        _pages().get_template(name)


def page(template: str, **values: Any) -> str:
    return _pages().get_template(template).render(**values)


def render(bundle: Bundle) -> str:
    report = bundle.report
    counts = [report.ops.get(stage, {}) for stage in ("exported", "final")]
    ops = sorted({**counts[0], **counts[1]}, key=lambda op: (-max(side.get(op, 0) for side in counts), op))
    return page("report.html", report=report, views=pictures.views(bundle), onnx_ops=ops, snippet=snippet(report))


def on_scale(error: float) -> float:
    """Where an error lies on a plot's logarithmic scale, from 0 to 100."""
    power = min(max(math.log10(error), LOWEST), HIGHEST) if error > 0 else LOWEST
    return round(100 * (power - LOWEST) / (HIGHEST - LOWEST), 2)


def shape_text(spec: TensorSpec) -> str:
    if spec.min_shape and spec.opt_shape and spec.max_shape:
        return str(ShapeRange(tuple(spec.min_shape), tuple(spec.opt_shape), tuple(spec.max_shape)))
    return "x".join("?" if size < 0 else str(size) for size in spec.shape) or ("scalar" if spec.dtype else "")


def snippet(report: Report) -> str:
    """Runs in the bundle's folder, wherever that has been moved."""
    sample = report.samples[0] if report.samples else "samples/000.npz"
    lines = ["import numpy as np", "import migrate", "", f"sample = np.load({sample!r})  # Put in your own inputs."]
    lines += ["inputs = {"]
    lines += [f"    {s.name!r}: sample[{'in:' + s.name!r}],  # {s.dtype}, {shape_text(s)}" for s in report.inputs]
    lines += ["}", "with migrate.Engine('.') as engine:", "    outputs = engine(inputs)"]
    return "\n".join([*lines, *(f"print(outputs[{s.name!r}])  # {s.dtype}, {shape_text(s)}" for s in report.outputs)])
