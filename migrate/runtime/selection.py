"""Build, validate and time a bundle's variants, and keep the fastest engine that passes. The bundle is unchanged."""

from contextlib import contextmanager
from pathlib import Path
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence

from migrate.bundle.folder import ONNX, Bundle, sha256
from migrate.bundle.report import EngineRecord, Report, VariantRecord
from migrate.errors import ConversionError, MigrateError
from migrate.events import Log
from migrate.runtime import proof
from migrate.runtime.backends.installed import Machine
from migrate.runtime.backends.interface import BuildRequest
from migrate.runtime.proof import Proof, Settings
from migrate.system.processes import isolated
from migrate.targets import Target
from migrate.validation.compare import fault, mismatch

MARGIN = 1.02
"""A later variant must be this much faster, so that the noise of a timing does not decide."""
CLEAR_LEAD = 1.25
QUICK = "The engine was built with --quick, so it may be slower than it could be. Build again without it."


class EngineResult(NamedTuple):
    record: EngineRecord
    variant: VariantRecord
    proof: Optional[Proof] = None
    """None if the engine has not run."""
    error: Optional[MigrateError] = None
    variants: Sequence[VariantRecord] = ()
    """All of the bundle's, with what was found for each."""

    @property
    def median(self) -> float:
        return self.proof.latency_ms.get("median", 0.0) if self.proof else 0.0


def default_variant(report: Report) -> VariantRecord:
    return report.chosen or VariantRecord(report.precision, ONNX, report.precision, chosen=True)


def select(bundle: Bundle, machine: Machine, settings: Settings, engine: Path, log: Log) -> EngineResult:
    """Write the best variant's engine to `engine`. If none passes, the result is that of the first."""
    default, trial = default_variant(bundle.report), engine.with_name("trial.engine")
    order = in_order(bundle.report.candidates or [default])
    if machine.gpu is None:  # A variant that only serves speed is never used unproven.
        order = [default, *(v for v in order if v.reserve and not v.rewrites and v.precision == default.precision)]
    elif settings.quick:
        order = [default, *(v for v in order if v.precision == default.precision)]
    results: Dict[str, EngineResult] = {}
    best = None
    with log.stage("choose" if machine.gpu and len(order) > 1 else "build"):
        for variant in order:
            passed = {name: result.median for name, result in results.items() if result.error is None}
            if variant.name in results or (settings.quick and passed) or not is_worth_trying(variant, order, passed):
                continue
            result = results[variant.name] = _try(bundle, variant, machine, settings, trial, is_first=best is None)
            if best is None or _beats(result, best):
                best = result
                if trial.exists():
                    trial.replace(engine)
            elif trial.exists():
                trial.unlink()
    assert best is not None
    variants = [
        results[v.name].variant if v.name in results else _untried(v, machine) for v in bundle.report.candidates
    ]
    notes = [*best.record.notes, *_explain_choice(best, list(results.values()), bundle.report, machine)]
    warnings = [*best.record.warnings, *[QUICK] * (settings.quick and not (machine.target.is_rtx or best.error))]
    if best.variant.reserve:
        first = next(
            result.variant for result in results.values() if result.variant.precision == best.variant.precision
        )
        cost = "has fewer rewrites than the report lists" if "unrewritten" in best.variant.name else "may be slower"
        warnings.append(f"The variant {best.variant.name} is used, which {cost}. With {first.name}, {first.problem}")
    return best._replace(variants=variants, record=best.record._replace(notes=notes, warnings=warnings))


def in_order(variants: Sequence[VariantRecord]) -> List[VariantRecord]:
    """Put each precision's plain variant before the tuned ones, tuned fp32 after the others, and reserves last."""
    return [variants[0], *sorted(variants[1:], key=lambda v: (v.reserve, v.name != v.precision, v.precision == "fp32"))]


def is_worth_trying(variant: VariantRecord, variants: Sequence[VariantRecord], passed: Dict[str, float]) -> bool:
    """A reserve is not, once its precision has an engine. Nor is tuned fp32, if fp16 leads and has been tuned too.

    `passed` has the milliseconds of the variants that have passed so far.
    """
    others = [other for other in variants if other.name in passed]
    if variant.reserve:
        return not any(other.precision == variant.precision for other in others)
    is_tuned = any(other.precision == "fp16" != other.name for other in others)
    is_behind = "fp16" in passed and passed.get("fp32", 0) > CLEAR_LEAD * passed["fp16"]
    return not (variant.precision == "fp32" and is_tuned and is_behind)


def _untried(variant: VariantRecord, machine: Machine) -> VariantRecord:
    return variant._replace(passed=None, problem=None, latency_ms=None) if machine.gpu else variant


def _beats(result: EngineResult, best: EngineResult) -> bool:
    is_beatable = best.error is not None or bool(best.record.odd_runs) or result.median * MARGIN < best.median
    return result.error is None and is_beatable


def _try(
    bundle: Bundle, variant: VariantRecord, machine: Machine, settings: Settings, engine: Path, is_first: bool
) -> EngineResult:
    tf32 = variant.allows_tf32
    unsteady = "TF32 engines have given different results for the same input. fp16 is usually faster, and steady."
    record = EngineRecord(machine.library, variant.precision, tf32, tolerance=settings.criteria.tolerance)
    is_unsteady = variant.precision == "tf32"
    record = record._replace(warnings=[unsteady]) if is_unsteady else record._replace(notes=machine.remarks)
    try:
        with _request(bundle, variant, settings, engine.parent) as request:
            isolated("building the engine", proof.build, request, engine, settings.plugins)
        result = EngineResult(record._replace(sha256=sha256([engine])), variant)
        result = examine(bundle, result, engine, machine, settings) if machine.gpu else result
    except ConversionError as error:
        made_for = Target.parse(bundle.report.made_for)
        if machine.target.version < made_for.version:
            error.args = (
                f"{error}\n  The model was made for {made_for}. Convert with  --target {machine.target.name}",
            )
        elif variant.precision in ("fp16", "int8") and "cannot build" in str(error):
            error.args = (f"{error}\n  The fault may be one of {variant.precision} alone: try  --precision fp32",)
        problem = " ".join(str(error).split("\n ")[:2])
        return EngineResult(record, variant._replace(passed=False, problem=problem, latency_ms=None), error=error)
    if result.record.odd_runs and not is_first and result.error is None:  # Only the plain variant may be unsteady.
        problem = f"{result.record.odd_runs} runs differed from the first run on the same input"
        variant = result.variant._replace(passed=False, problem=problem)
        return result._replace(variant=variant, error=ConversionError(problem))
    return result


@contextmanager
def _request(bundle: Bundle, variant: VariantRecord, settings: Settings, scratch: Path) -> Iterator[BuildRequest]:
    tf32, timings = variant.allows_tf32, [bundle.path / name for name in settings.timings]
    with bundle.whole(variant, scratch) as model:
        yield BuildRequest(model, bundle.report.inputs, tf32, settings.workspace, (), timings, settings.quick)


def examine(
    bundle: Bundle, built: EngineResult, engine: Path, machine: Machine, settings: Settings, *, with_probes: bool = True
) -> EngineResult:
    """Run an engine against the bundle's samples, and add what was found to `built`."""
    report, warnings = bundle.report, list(built.record.warnings)
    found = isolated("running the engine", proof.prove, bundle, engine, settings)
    if report.probes and with_probes:
        with _request(bundle, built.variant, settings, engine.parent) as request:
            probed = isolated("checking inner tensors", proof.prove_probes, bundle, request, settings)
        found = found._replace(comparisons=found.comparisons + probed)
    elif report.probes:
        warnings.append(f"This engine does not expose {', '.join(report.probes)}, so only its outputs were compared.")
    unsteady = (
        f"{found.odd_runs} of {settings.runs * len(report.samples)} runs differed from the first on the same input."
    )
    error = mismatch(
        found.comparisons,
        f"the engine's values differ from {report.reference}'s on the {machine.gpu}.",
        unsteady if found.odd_runs else "",
        "Do not use this engine." + ("" if report.plugins else " `trt-migrate diagnose` finds the node."),
        f"Check {', '.join(report.plugins)}: its creator must list each field, and it gets images as NCHW."
        if report.plugins
        else "Convert with --precision fp32."
        if built.variant.precision != "fp32"
        else "If model.onnx matches, the fault is TensorRT's: try another version of it, or another input size.",
    )
    if found.odd_runs and error is None:
        warnings.append(f"{unsteady} All of them were within the tolerance.")
    record = built.record._replace(
        gpu=machine.gpu,
        runs=settings.runs,
        odd_runs=found.odd_runs,
        latency_ms=found.latency_ms,
        tolerance=settings.criteria.tolerance,
        warnings=warnings,
    )
    variant = built.variant._replace(
        passed=error is None, problem=fault(found.comparisons), latency_ms=found.latency_ms
    )
    return EngineResult(record, variant, found, error, built.variants)


def _explain_choice(best: EngineResult, results: List[EngineResult], report: Report, machine: Machine) -> List[str]:
    start, others = (
        f"The engine is built from the variant {best.variant.name}",
        sum(not v.reserve for v in report.candidates),
    )
    if best.error is None and machine.gpu and len(results) > 1:
        figures = (f"{r.variant.name} " + ("failed" if r.error else f"{r.median:.3g} ms") for r in results)
        return [f"{start}. Measured: {', '.join(figures)}."]
    if best.error is None and not machine.gpu and others > 1:
        later = f"On the target, `trt-migrate build` measures the {others} variants, and keeps the fastest that passes."
        return [f"{start}, since nothing can be timed without a GPU. {later}"]
    return []


def with_engine(report: Report, result: EngineResult) -> Report:
    """Return the report with this engine in the place of the one before it."""
    old, new = report.engine or EngineRecord(), result.record
    comparisons = [c for c in report.comparisons if c.subject != "engine"]
    return report._replace(
        engine=new,
        candidates=[variant._replace(chosen=variant.name == result.variant.name) for variant in result.variants],
        comparisons=comparisons + (result.proof.comparisons if result.proof else []),
        notes=[*(note for note in report.notes if note not in old.notes), *new.notes],
        warnings=[*(warning for warning in report.warnings if warning not in old.warnings), *new.warnings],
    )


def announce(result: EngineResult, log: Log) -> None:
    for note in result.record.notes:
        log.progress("note", note)
    for warning in result.record.warnings:
        log.progress("warning", warning)


def unsafe(machine: Machine) -> str:
    return (
        f"{machine.target} is known to compute a part of this model wrongly, and the bundle lacks its workarounds. "
        f"For an engine from it, convert again with  --target {machine.target.name}"
    )
