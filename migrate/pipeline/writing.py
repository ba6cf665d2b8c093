"""Write a conversion's files, and put its report together."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import onnx

from migrate.bundle import delta
from migrate.bundle.delta_writing import Base, write_whole
from migrate.bundle.folder import FP32, FP32_WEIGHTS, ONNX, STATE, WEIGHTS, model_hash, sha256
from migrate.bundle.report import Report, RewriteRecord, VariantRecord
from migrate.bundle.writing import write_arrays, write_samples
from migrate.deployment.board import write_board_files
from migrate.options import parse_bytes
from migrate.pipeline.state import without_state
from migrate.pipeline.values import Conversion, Job, Variant
from migrate.runtime.backends.installed import plugin_libraries
from migrate.versions import installed_versions
from rewrites.ir.serialise import LARGEST_INLINE, WeightFile, pieces, save, weight_bytes


def write(done: Conversion, job: Job) -> Report:
    options, model, evidence, default = job.options, done.model, done.evidence, done.default
    pins = model.pins if model else {}
    report = Report(
        model=done.origin,
        versions=installed_versions(),
        precision=options.precision,
        io_layout=options.io_layout,
        target=None if options.target is None else job.target.name,
        made_for=job.target.name,
        workspace=None if options.workspace is None else parse_bytes(options.workspace),
        pinned={name: value.tolist() if value.dtype.kind != "O" else str(value) for name, value in pins.items()},
        ops={"original": model.op_counts()} if model else {},
        unconverted=getattr(done.error, "nodes", ()),
    )
    if evidence is None or default is None:
        return report
    variants, accuracy, digest = _write_models(done, default, job)
    if evidence.first_state:
        write_arrays(job.folder / STATE, evidence.first_state)
    report = report._replace(
        reference=evidence.reference,
        unsafe_on=done.unsafe_on,
        inputs=done.inputs,
        outputs=done.outputs,
        preprocessing=done.preprocessing,
        probes=evidence.probes,
        plugins=done.plugins,
        rewrites=[RewriteRecord(**asdict(record)) for record in default.records],
        ops={**report.ops, "exported": done.exported_ops, "final": variants[0].ops},
        criteria=evidence.criteria if default.precision == options.precision or not done.error else evidence.strict,
        samples=write_samples(job.folder, evidence.samples),
        state=list(evidence.first_state),
        sequence=write_samples(job.folder, without_state(evidence.calls, evidence.first_state), "sequence"),
        comparisons=default.check.comparisons if default.check else (),
        onnx_sha256=digest,
        accuracy=accuracy,
        candidates=variants if len(variants) > 1 or options.precision == "auto" else (),
    )
    if done.error is None:
        write_board_files(job.folder, report, plugin_libraries(options.plugins) if done.plugins else ())
    return report


def _write_models(done: Conversion, default: Variant, job: Job) -> tuple[list[VariantRecord], dict[str, Any], str]:
    """Write each variant, and return their records, their accuracy and the model's hash.

    Those of `auto` share one file of weights, and so do those too large for one file.
    Otherwise model.onnx is whole, and the others are deltas against it.
    """
    is_auto, shown = job.options.precision == "auto", {spec.name for spec in done.outputs}
    weights = WeightFile(job.folder / WEIGHTS)
    base = Base(default.name, [])

    def written(variant: Variant) -> VariantRecord:
        file = ONNX if variant is default else f"candidate-{variant.name}.onnx"
        graph, tuning = variant.graph, [] if variant is default else variant.records
        if variant.with_plugins is not None:
            onnx.save(variant.with_plugins, job.folder / file)
        else:
            if is_auto and not job.target.is_weakly_typed:  # There a layer's weights must be no Cast.
                weights.share(graph)
            is_external = is_auto or weight_bytes(graph) > LARGEST_INLINE
            content = pieces(graph, weights if is_external else None, {y.name for y in graph.outputs} - shown)
            if variant is default:
                base.weights += write_whole(job.folder / file, content)
            elif is_external:
                write_whole(job.folder / file, content)
            else:
                file = f"candidate-{variant.name}{delta.SUFFIX}"
                base.write_delta(job.folder / file, content)
        accuracy.update(variant.accuracy)
        records = [RewriteRecord(**asdict(record)) for record in tuning]
        return VariantRecord(
            variant.name, file, variant.precision, variant.reserve, records, graph.op_counts(), file == ONNX
        )._replace(tf32_islands=variant.tf32_islands)

    accuracy: dict[str, Any] = {}
    with job.log.stage("write"):
        variants = [written(default)]
        if (fp32 := done.fp32) is not None:  # It shares no weights, so that damage to model.onnx shows against it.
            own = WeightFile(job.folder / FP32_WEIGHTS) if weight_bytes(fp32) > LARGEST_INLINE else None
            save(fp32, job.folder / FP32, own, {y.name for y in fp32.outputs} - shown)
    with ThreadPoolExecutor(1) as beside:
        hashing = beside.submit(sha256, [job.folder / ONNX])
        if done.others:
            with job.log.stage("candidates"):
                variants += map(written, done.others)
    return variants, accuracy, model_hash(job.folder) if weights.path.exists() else hashing.result()
