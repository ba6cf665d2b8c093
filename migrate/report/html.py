"""Render the pages. Each is self-contained, runs no script, and escapes whatever comes from a model."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from migrate.bundle.folder import Bundle
from migrate.bundle.report import Preprocessing, Report, TensorSpec, profile_numbers
from migrate.bundle.verdict import next_steps
from migrate.options import ShapeRange
from migrate.report import pictures
from migrate.validation.arrays import Tensors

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
    pages.filters.update(words=preprocessing_text)
    pages.globals.update(powers=range(LOWEST, HIGHEST + 1))
    return pages


def warm_up() -> None:
    """Compile the templates now, for the processes that will be forked from this one."""
    for name in ("base.html", "panels.html", "report.html"):
        _pages().get_template(name)


def page(template: str, **values: Any) -> str:
    return _pages().get_template(template).render(**values)


def render(bundle: Bundle, shown: tuple[str, Tensors] | None = None) -> str:
    report = bundle.report
    counts = [report.ops.get(stage, {}) for stage in ("exported", "final")]
    ops = sorted({**counts[0], **counts[1]}, key=lambda op: (-max(side.get(op, 0) for side in counts), op))
    views, steps = pictures.views(bundle, shown), next_steps(report, Path())
    return page("report.html", report=report, views=views, onnx_ops=ops, snippet=snippet(report), steps=steps)


def on_scale(error: float) -> float:
    """Return where an error lies on a plot's logarithmic scale, from 0 to 100."""
    power = min(max(math.log10(error), LOWEST), HIGHEST) if error > 0 else LOWEST
    return round(100 * (power - LOWEST) / (HIGHEST - LOWEST), 2)


def shape_text(spec: TensorSpec) -> str:
    if spec.min_shape:
        ranges = (map(tuple, spec.profile(index)) for index in profile_numbers([spec]))
        return "; ".join(str(ShapeRange(low, usual, high)) for low, usual, high in ranges)
    return "x".join("?" if size < 0 else str(size) for size in spec.shape) or ("scalar" if spec.dtype else "")


def preprocessing_text(settings: Preprocessing) -> str:
    """Write a preprocessing as --preprocess takes it."""
    mean, std = (",".join(f"{number:.7g}" for number in numbers) for numbers in (settings.mean, settings.std))
    more = {"crop": f" crop_fraction={settings.crop_fraction:g}", "letterbox": f" pad={settings.pad:g}"}
    resize = f"{settings.resize}{more.get(settings.resize, '')} {settings.interpolation}"
    return settings.function or f"{settings.channels} mean={mean} std={std} {resize}"


def snippet(report: Report) -> str:
    """Return a program that runs the engine from the bundle's folder."""
    sample = report.samples[0] if report.samples else "samples/000.npz"
    lines = ["import numpy as np", "import migrate", "", f"sample = np.load({sample!r})  # Put in your own inputs."]
    inputs = [spec for spec in report.inputs if spec.name not in report.state]
    outputs = [spec for spec in report.outputs if spec.name not in {f"{name}_next" for name in report.state}]
    lines += [
        "inputs = {",
        *(f"    {s.name!r}: sample[{'in:' + s.name!r}],  # {s.dtype}, {shape_text(s)}" for s in inputs),
    ]
    lines += ["}", "with migrate.Engine('.') as engine:", "    outputs = engine(inputs)"]
    return "\n".join([*lines, *(f"print(outputs[{s.name!r}])  # {s.dtype}, {shape_text(s)}" for s in outputs)])
