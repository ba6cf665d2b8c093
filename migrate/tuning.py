"""The pipeline's stage for `rewrites.tuning`: respell the finished graph for TensorRT-RTX, and prove it again."""

from __future__ import annotations

from dataclasses import asdict

from migrate.bundle import Bundle
from migrate.checking import Checker
from migrate.precision.stage import Proven
from migrate.report.journal import Journal
from migrate.report.record import Report
from rewrites import driver, tuning
from rewrites.core.graph import Graph


def usual_steps(report: Report) -> list[driver.Rewrite]:
    """`tensorrt` times its own kernels, and nothing here was measured with it, so it gets plain convolutions."""
    if report.target is not None or "tensorrt" in report.versions or report.precision in ("tf32", "int8"):
        return []
    return tuning.CHANNELS_FIRST if report.io_layout == "nchw" else tuning.TUNING


def respelled(graph: Graph, steps: list[driver.Rewrite]) -> driver.Result:
    """The graph itself, unless some layer has a faster spelling."""
    result = driver.run(graph, steps)
    records = [record for record in result.records if record.name not in tuning.TIDYING]
    return driver.Result(result.graph if any(record.applied for record in records) else graph, records)


def tune(graph: Graph, proven: Proven, bundle: Bundle, journal: Journal) -> Graph:
    report, steps = bundle.report, usual_steps(bundle.report)
    if not steps:
        return graph
    checker = Checker(proven.samples, report.criteria if report.precision == "fp16" else proven.strict, bundle.path)
    with journal.stage("tune"):
        if (result := respelled(graph, steps)).graph is graph:
            return graph
        if (fault := checker(result.graph)) is not None:
            result = driver.Result(graph, [driver.Record("tuning", rolled_back=f"it changed the values: {fault}")])
        else:
            report.comparisons, report.ops["final"] = checker.comparisons, result.graph.op_counts()
    report.rewrites += [{**asdict(record), "tuning": True} for record in result.records]
    return result.graph
