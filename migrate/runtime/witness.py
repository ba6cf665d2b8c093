"""--against: build the engine that the UFF parser made of a file, and set it beside the bundle's."""

import itertools
from pathlib import Path
from typing import Dict, Iterator, List, Optional, Sequence, Tuple

import numpy as np

from migrate.bundle.folder import Bundle, sha256
from migrate.bundle.old_engine import OldEngine
from migrate.bundle.report import Report, TensorSpec
from migrate.errors import ConversionError, InputError
from migrate.runtime import timing
from migrate.runtime.backends.installed import backend
from migrate.runtime.backends.interface import Backend, Shape, UffRequest
from migrate.runtime.backends.uff import with_plugin_defaults
from migrate.runtime.gpu_lock import gpu_lock
from migrate.runtime.proof import TIMED_SECONDS, Settings, distinct_results
from migrate.runtime.runner import Runner, loaded
from migrate.system.processes import isolated
from migrate.validation.arrays import TOLERANCES, Comparison, Tensors
from migrate.validation.compare import Criteria, worst

REORDERED = "the same values, with the axes in another order"


def require_uff(path: Path) -> None:
    """Refuse, before any engine runs, what cannot be compared here."""
    if not path.is_file():
        raise InputError(f"there is no UFF file at {path}.", "Check the path after --against.")
    with_plugin_defaults(path.read_bytes())
    isolated("starting", _require_parser)


def _require_parser() -> None:
    if not backend().has_uff_parser:
        raise ConversionError(
            f"{backend().library} has no UFF parser, so it cannot build the old engine.",
            "Copy the bundle and the file to a machine with TensorRT 8.2 to 8.6, such as the one that ran the old "
            "engine, and run there:  python3 check.py --against FILE",
            "Here, leave out --against.",
        )


def examine(bundle: Bundle, path: Path, settings: Settings) -> OldEngine:
    """Build and run the old engine. The bundle's report is that of the new engine, which has just passed."""
    try:
        return isolated("running the UFF parser", _examine, bundle, path, settings)
    except ConversionError as error:
        raise ConversionError(
            f"the new engine is validated, but there is no old engine of {path} to set beside it.",
            *(line.strip() for line in str(error).splitlines() if "convert pieces" not in line),
            "Check that the file has the bundle's inputs and outputs, and name its own plugins with --plugin.",
            "Without --against, nothing needs the UFF parser.",
        ) from error


def _examine(bundle: Bundle, path: Path, settings: Settings) -> OldEngine:
    report, found = bundle.report, backend(settings.plugins)
    usual = {spec.name: tuple(spec.opt_shape or spec.shape) for spec in report.inputs}
    samples = [s for s in bundle.samples() if all(s.inputs[n].shape[1:] == shape[1:] for n, shape in usual.items())]
    if not samples:
        raise InputError("no sample has the bundle's usual sizes.", "Convert again with one size, as UFF had.")
    feeds, content = [sample.inputs for sample in samples], with_plugin_defaults(path.read_bytes())
    request, plan = build(found, content, feeds, list(samples[0].outputs), orders(report, content), settings.workspace)
    is_reduced = (report.engine or report).precision not in ("fp32", "tf32")
    criteria = (
        settings.criteria
        if report.precision == "fp32"
        else Criteria(TOLERANCES["fp32"], {}, report.criteria.detections)
    )
    with loaded(found, plan) as runner:
        comparisons = [c for s in samples for c in compare(criteria, run(runner, s.inputs), s.outputs)]
        inputs, outputs = bindings(runner, runner.inputs), bindings(runner, runner.outputs)
    timed = found.build_uff(request._replace(fp16=True)) if is_reduced else plan
    with loaded(found, timed) as runner, gpu_lock(runner.gpu.uuids()[0], exclusive=True):
        feed = next((feed for feed in feeds if all(feed[n].shape == shape for n, shape in usual.items())), feeds[0])
        runner.run(_fitted(runner, feed))
        latency = timing.percentiles(timing.gpu_times(runner, TIMED_SECONDS))
    comparisons, precision = worst(comparisons), "fp16" if is_reduced else "fp32"
    old = OldEngine(str(path), inputs, outputs, request.order, comparisons, precision, latency)
    verdict = _verdict(comparisons, report, is_source=sha256([path]) == report.model.get("sha256"))
    return old._replace(agrees=all(c.passed for c in comparisons), lines=_lines(old, report), verdict=verdict)


def orders(report: Report, content: bytes) -> List[str]:
    """Return the orders that the bundle's images may have, the likelier first. The parser refuses a wrong one."""
    if report.io_layout != "keep" or all(len(spec.shape) != 4 for spec in report.inputs):
        return ["NCHW"]
    return ["NCHW", "NHWC"] if b"orders_NC+_" in content else ["NHWC", "NCHW"]


def build(
    found: Backend,
    content: bytes,
    feeds: Sequence[Tensors],
    outputs: Sequence[str],
    possible_orders: Sequence[str],
    workspace: Optional[int] = None,
) -> Tuple[UffRequest, bytes]:
    """Register the inputs in each way that old scripts did, and return the first that builds, with its plan."""
    batches = [{len(array) if array.ndim else 0 for array in feed.values()} for feed in feeds]
    if any(len(sizes) != 1 or 0 in sizes for sizes in batches):
        raise ConversionError("The inputs do not share a batch axis, as those of a UFF engine did.")
    further = {f"{name}_{port}" for name in outputs for port in (1, 2, 3)} if b"NMS_TRT" in content else set()
    marked = [name for name in outputs if name not in further]
    errors = []
    for order, shapes in itertools.product(possible_orders, _registered_shapes(feeds[0])):
        request = UffRequest(content, shapes, order, marked, max(map(max, batches)), workspace=workspace)
        try:
            return request, found.build_uff(request)
        except ConversionError as error:
            errors.append(error)
    raise errors[0]


def _registered_shapes(feed: Tensors) -> Iterator[Dict[str, Shape]]:
    """Yield the shapes without the batch. A dense layer needs a vector as [n, 1, 1], and a Gather needs it as [n]."""
    plain = {name: array.shape[1:] or (1,) for name, array in feed.items()}
    yield plain
    if any(len(shape) < 3 for shape in plain.values()):
        yield {name: shape + (1,) * (3 - len(shape)) for name, shape in plain.items()}


def _fitted(runner: Runner, feed: Tensors) -> Tensors:
    if set(runner.inputs) - set(feed):
        raise ConversionError(f"The old engine takes {runner.inputs}, and the bundle has {list(feed)}.")
    return {name: feed[name].reshape(-1, *runner.context.profiles[0][name][0][1:]) for name in runner.inputs}


def run(runner: Runner, feed: Tensors) -> Tensors:
    return next(distinct_results(runner, _fitted(runner, feed), 1))


def bindings(runner: Runner, names: Sequence[str]) -> List[TensorSpec]:
    return [TensorSpec(name, runner.dtypes[name].name, list(runner.shapes[name][1:])) for name in names]


def compare(criteria: Criteria, old: Tensors, want: Tensors) -> List[Comparison]:
    """Compare the buffers as a program reads them, whatever axes of size 1 the old bindings have."""
    if set(want) - set(old):
        raise ConversionError(f"The old engine gives {list(old)}, and the bundle has {list(want)}.")

    def read(name: str, array: np.ndarray) -> np.ndarray:
        if name in criteria.detections and (array.dtype, want[name].dtype) == (np.float32, np.int32):
            array = array.view(np.int32)  # NMS_TRT writes its count as an integer into a binding of floats.
        return array.reshape(want[name].shape) if array.size == want[name].size else array

    def explained(found: Comparison) -> Comparison:
        name, array = found.output, old[found.output]
        for axes in () if found.passed or array.ndim > 5 else itertools.permutations(range(1, array.ndim)):
            if criteria.compare(found.subject, {name: read(name, array.transpose(0, *axes))}, {name: want[name]})[
                0
            ].passed:
                return found._replace(note=REORDERED)
        return found

    return list(map(explained, criteria.compare("old engine", {name: read(name, old[name]) for name in want}, want)))


def _lines(old: OldEngine, report: Report) -> List[str]:
    new = {spec.name: f"{spec.dtype} {spec.shape}" for spec in (*report.inputs, *report.outputs)}
    lines = [f"The old engine, from {old.file}, with an implicit batch and its inputs registered as {old.order}:"]
    for side, specs in (("input", old.inputs), ("output", old.outputs)):
        lines += [f"  {side} {s.name}: was {s.dtype} {s.shape}, is {new.get(s.name, 'left out')}" for s in specs]
    lines += [f"  values of {comparison.output}: {_difference(comparison)}" for comparison in old.comparisons]
    latency = f"  latency: was {old.latency_ms['median']:.3g} ms in {old.precision}"
    if report.engine and report.engine.latency_ms:
        latency += f", is {report.engine.latency_ms['median']:.3g} ms in {report.engine.precision}"
    return [*lines, latency]


def _difference(c: Comparison) -> str:
    size = f"{c.max_error:.2g}" + (f" ({c.relative_error:.2g} times the largest value)" if c.max_error else "")
    if c.passed:
        return f"the same, with a largest error of {size}" + (c.note and f"; {c.note}")
    return c.note or f"{c.mismatched} of {c.total} differ, by up to {size}"


def _verdict(comparisons: Sequence[Comparison], report: Report, is_source: bool) -> str:
    failed = [comparison for comparison in comparisons if not comparison.passed]
    if not failed:
        return f"Your results stay the same, within the tolerance: both engines match {report.reference}."
    if all(comparison.note == REORDERED for comparison in failed):
        return "Your results will change places: the old engine had other axes first. Adapt the code that reads them."
    doubt = "" if is_source else ", or this file holds another model than the bundle"
    return (
        f"Your results will change: the new engine matches {report.reference}, and the old one does not. "
        f"The UFF parser did not compute what the graph says{doubt}. "
        "Check the code that reads the outputs, and any thresholds that were tuned on the old engine."
    )
