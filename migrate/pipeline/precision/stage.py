"""The pipeline's stage for fp16 and INT8: lower the graph, prove it again, and say what was done."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass

from migrate.bundle.folder import Bundle, Sample
from migrate.bundle.report import Report
from migrate.commands.finish import require_match
from migrate.errors import ConversionError, InputError
from migrate.events import Journal
from migrate.frontends.model import Input
from migrate.options import Options
from migrate.pipeline.checking import Checker
from migrate.pipeline.io_layout import moved_shape
from migrate.pipeline.precision import fp16, int8
from migrate.pipeline.precision.accuracy import describe
from migrate.pipeline.precision.ranges import common_ranges
from migrate.pipeline.precision.trials import Trials
from migrate.samples.data import unused_data
from migrate.validation.compare import Criteria, Tensors
from migrate.validation.strength import can_fail, stored
from rewrites.ir.graph import Graph
from rewrites.precision.half import with_roundings


@dataclass
class Proven:
    """A model that matches its reference in fp32."""

    graph: Graph
    legal: Graph
    """The same before the optional rewrites."""
    samples: Sequence[Sample]
    strict: Criteria
    real: int
    """How many of the first samples are the user's data."""
    halved: fp16.Halved | None = None
    unused: Iterable[tuple[str, Tensors]] = ()
    """The user's data beyond those samples. It is read as it is needed, and only once."""

    def is_telling(self, criteria: Criteria) -> bool:
        """Whether a check by these wider criteria could fail, wherever the strict one could."""
        names = list(stored(self.samples[0]))
        return can_fail(self.samples, criteria, names) or not can_fail(self.samples, self.strict, names)


def lower(proven: Proven, bundle: Bundle, options: Options, journal: Journal) -> tuple[Graph, bool]:
    """The graph in the precision that was asked for, and whether the installed TensorRT can be expected to build it."""
    report, precision, buildable = bundle.report, options.precision, True
    proven.unused = _unused(options, report, proven.samples[0])
    if precision not in ("fp16", "int8"):
        return proven.graph, buildable
    if not proven.is_telling(report.criteria):
        raise InputError(
            f"within the tolerance of {precision}, one sample's answer passes for another's, so no check could fail.",
            "Give inputs that the model responds to with --data, a smaller --rtol and --atol, or use --precision fp32.",
        )
    with journal.stage("precision"):
        if precision == "fp16":
            graph = _fp16(halve(proven, bundle, journal), journal)
        else:
            is_for_here = options.build and options.target is None
            buildable = not options.build or int8.builds_convolutions(bundle.path)
            trials = Trials(proven.samples, report.criteria, bundle.path)
            graph = _int8(proven, trials, buildable or not is_for_here, journal)
            buildable = buildable or is_for_here or not any(node.op.startswith("Conv") for node in graph.walk())
        checker = Checker(proven.samples, report.criteria, bundle.path)
        checker(with_roundings(graph) if precision == "fp16" else graph)
        if checker.cannot_run:
            raise ConversionError(
                f"the {precision} model cannot be checked: {checker.cannot_run}", "Use --precision fp32."
            )
        report.comparisons, report.ops["final"] = checker.comparisons, graph.op_counts()
        require_match(
            checker.comparisons,
            f"in {precision}, the values differ from {report.reference}'s.",
            "Use --precision fp32.",
        )
    if not buildable:
        journal.warn("The installed TensorRT has no INT8 convolution, so no engine was built or run.")
    return graph, buildable


def _unused(options: Options, report: Report, like: Sample) -> Iterator[tuple[str, Tensors]]:
    """The data that the proof left out, in the engine's layout."""
    specs = [spec for spec in report.inputs if spec.name not in report.state]
    inputs, orders = [], {}
    for spec in specs:
        axes = list(range(len(spec.shape)))
        orders[spec.name] = moved_shape(axes) if spec.channels_first else axes
        shape = [(spec.opt_shape or spec.shape)[orders[spec.name].index(axis)] for axis in axes]
        inputs.append(Input(spec.name, spec.name, like.inputs[spec.name].dtype, shape))
    for where, feed in unused_data(options, inputs, [*report.pinned, *report.state]):
        if wrong := [name for name, order in orders.items() if feed[name].ndim != len(order)]:
            raise InputError(f"{where} gives {wrong[0]!r} another rank than the other samples do.", "Reshape it.")
        yield where, {name: feed[name].transpose(order) for name, order in orders.items()}


def halve(proven: Proven, bundle: Bundle, journal: Journal) -> fp16.Halved:
    """Chooses the fp16 graph. Without data it must hold on the common ranges too, whose samples join the bundle."""
    trials = Trials(proven.samples, bundle.report.criteria, bundle.path)
    wider = [] if proven.real else common_ranges(proven.graph, trials, bundle.report.state)
    halved = proven.halved = fp16.halve(proven.graph, trials, wider)
    if len(halved.trials.samples) > len(proven.samples) and trials.criteria != proven.strict:
        proven.samples = halved.trials.samples
        bundle.write_samples(proven.samples)
    held, saturated = (", ".join(f"{a:g}..{b:g}" for a, b in spans) for spans in (halved.held, halved.saturated))
    if held:
        journal.note(f"Without --data, fp16 is also held to inputs in {held}. With it, more layers may run in fp16.")
    if saturated:
        journal.note(f"Inputs in {saturated} saturate the model, so there fp16 is only kept from overflowing.")
    return halved


def _fp16(halved: fp16.Halved, journal: Journal) -> Graph:
    journal.report.rewrites.append(asdict(halved.record))
    share = f"{halved.lowered_layers} of the {halved.layers} convolutions and matrix products run in fp16"
    if 2 * halved.lowered_layers >= halved.layers > 0:
        journal.note(f"{share}. The report lists what stays in fp32, and why.")
    elif halved.layers:
        journal.warn(f"Only {share}: the others would overflow or leave the tolerance. --rtol and --atol widen it.")
    else:
        journal.warn("The model has no fp32 convolution or matrix product, so fp16 changes nothing.")
    return halved.graph


def _int8(proven: Proven, trials: Trials, convolutions: bool, journal: Journal) -> Graph:
    found = int8.quantise(proven.graph, trials, proven.real, convolutions, proven.unused)
    record, report = found.record, journal.report
    report.rewrites.append(asdict(record))
    report.accuracy = found.accuracy
    better = "TensorRT-RTX 1.7 and tensorrt have one; for those, convert with --no-build or --target."
    if not record.applied:
        raise ConversionError(
            "no layer of this model can run in INT8.",
            *(f"{number} layer(s): {reason}." for reason, number in record.skipped.items()),
            better if int8.NO_FORM in record.skipped else "",
            "Use --precision fp16" + (", or a wider --rtol and --atol." if int8.COSTLY in record.skipped else "."),
        )
    journal.note(f"{record.applied} layers run in INT8, and {record.skipped.get(int8.COSTLY, 0)} are too sensitive.")
    if left := record.skipped.get(int8.NO_FORM):
        journal.warn(f"{left} convolutions stay in fp32, because {int8.NO_FORM}. {better}")
    for name, figures in found.accuracy.items():
        journal.note(f"INT8 {name!r}: {describe(figures)}.")
    return found.graph
