"""Say what was proven, and no more."""

import shlex
from pathlib import Path
from typing import List, Optional

from migrate.bundle.folder import next_command
from migrate.bundle.report import Report
from migrate.errors import MigrateError, MismatchError
from migrate.targets import Target
from migrate.validation.arrays import BY_NOISE, BY_USER


def judged(report: Report, error: Optional[MigrateError] = None) -> Report:
    """Return the report with the status and the verdict that follow from its comparisons and its engine."""
    if error is not None:
        return report._replace(status="mismatch" if isinstance(error, MismatchError) else "failed", verdict=str(error))
    engine = report.engine
    if engine is None:
        status, verdict = "checked", f"{_match(report, 'onnx')}; engine not built"
    elif engine.sha256 is None:
        check = f"{engine.library} built {'and validated ' * bool(engine.gpu)}one as a check"
        status, verdict = (
            "checked",
            f"{_match(report, 'onnx')}; no engine for {Target.parse(report.made_for)} yet ({check})",
        )
    elif engine.gpu is None:
        status, verdict = "built", f"{_match(report, 'onnx')}; engine built, not run"
    else:
        calls = f", and {len(report.sequence)} calls in a row" * bool(report.sequence)
        proof = f"{len(report.samples)} samples, {engine.runs} runs each{calls}"
        status, verdict = "validated", f"{_match(report, 'engine')} on the {engine.gpu} ({proof})"
    return report._replace(status=status, verdict=verdict + _accuracy(report))


def _match(report: Report, subject: str) -> str:
    excused = [c for c in report.comparisons if c.subject == subject and c.excuse]
    words = f"{'ONNX' if subject == 'onnx' else 'Engine'} matches {report.reference}"
    if report.plugins and subject == "onnx":
        if not any(c.subject == "onnx" for c in report.comparisons):
            return "model.onnx has changed, and nothing but an engine can check a model with plugins"
        return "ONNX matches the UFF graph around the plugins; the plugins are not proven"
    if not excused:
        return words
    used = (report.engine and report.engine.tolerance) or report.criteria.tolerance
    reasons = {
        BY_NOISE: "the reference's own rounding noise",
        BY_USER: f"a widened tolerance of rtol {used.rtol:g} and atol {used.atol:g}",
    }
    within = " and ".join(text for excuse, text in reasons.items() if any(c.excuse == excuse for c in excused))
    error = max(c.relative_error for c in excused)
    return f"{words} only within {within} (off by up to {100 * error:.2g}% of the largest value)"


def _accuracy(report: Report) -> str:
    """Give the INT8 figure of the output that agrees least."""
    ranked = [figures for figures in report.accuracy.values() if "top1_agreement" in figures]
    if not ranked or (report.chosen or report).precision != "int8":
        return ""
    least = min(ranked, key=lambda figures: figures["top1_agreement"])
    interval = f" (95% interval {least['top1_low']:.1%} to {least['top1_high']:.1%})" if "top1_low" in least else ""
    samples = f"{least['samples']:.0f} {'held-out' if least['held_out'] else 'calibration'} samples"
    return f"; INT8 top-1 agreement {least['top1_agreement']:.1%}{interval} on {samples}"


def next_steps(report: Report, folder: Path) -> List[str]:
    """Say which TensorRT built the engine, where it loads, and what finishes the proof on the target."""
    engine, lines = report.engine, []
    if engine is not None and engine.sha256 is not None:
        where = "on the GPUs that it supports" if engine.library.startswith("tensorrt-rtx") else "on this kind of GPU"
        lines.append(f"model.engine loads only in {engine.library}, which built it, {where}.")
    if report.status == "validated" or not report.samples:
        return lines
    flags, target = " --plugin LIBRARY.so" * bool(report.plugins), Target.parse(report.made_for)
    has = "TensorRT 10 or later, or TensorRT-RTX" if target.is_rtx else str(target)
    lines.append(f"To finish the proof, copy the bundle to the machine with the GPU and {has}, and run:")
    has_checker = "check.py" in report.files
    if has_checker:
        lines.append(f"  python3 {shlex.quote(str(folder / 'check.py'))}{flags}")
    if target.version >= (8, 6) or not has_checker:  # Older JetPacks have too old a Python for the package.
        lines.append(f"  {'or, where trt-migrate is installed:  ' * has_checker}{next_command(folder)}{flags}")
    if target.is_rtx:
        lines.append("For a Jetson or TensorRT 8, convert with --target, as in  --target jetpack-5.1.2")
    return lines
