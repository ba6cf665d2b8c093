"""Run the original model, for the evidence that every later graph is held to."""

from __future__ import annotations

import numpy as np

from migrate.frontends.model import Exported, Model
from migrate.pipeline import state
from migrate.pipeline.legalising import cut_advice
from migrate.pipeline.sigmoids import spell_out_small_sigmoids
from migrate.pipeline.values import Evidence, Job
from migrate.samples.evidence import gather_samples
from migrate.validation.arrays import TOLERANCES, Tensors
from migrate.validation.compare import Criteria
from rewrites.ir.graph import Graph
from rewrites.precision.trained import quantisers


def gather(model: Model, exported: Exported, data: list[tuple[str, Tensors]], job: Job) -> tuple[Graph, Evidence]:
    """Return the exported graph, with the compared inner tensors as further outputs, and the evidence."""
    options, reference = job.options, model.reference()
    graph = Graph(exported.builder, exported.outputs)
    nodes = graph.walk()
    is_half = any(value.dtype == np.float16 and value.const is None for node in nodes for value in node.inputs)
    if is_half:
        job.log.note("The model itself computes in float16, so the fp16 tolerance applies.")

    def criteria(precision: str) -> Criteria:
        return Criteria(TOLERANCES["fp16" if is_half and precision in ("fp32", "tf32") else precision])

    asked, strict = criteria(options.precision).overridden(options.rtol, options.atol), criteria("fp32")
    if options.precision in ("fp32", "tf32"):  # Else the user's tolerance is for the lowered model only.
        strict = strict.overridden(options.rtol, options.atol)
    elif options.precision == "int8" and quantisers(graph):
        strict = asked  # A value at the edge of a step may round either way in fp32 too, and moves all that follows.
    data = state.with_state(model, data, run=True)
    found = gather_samples(
        model, exported, reference, data, strict.tolerance, options.precision, lambda: cut_advice(exported), job.log
    )
    calls = state.record(model, found.samples)
    samples = found.samples + state.reached_samples(calls, reference, found.probes)
    probes = {name: value for name in found.probes if (value := exported.find(name)) is not None}
    graph = Graph(exported.builder, {**exported.outputs, **probes})
    spell_out_small_sigmoids(graph, samples)
    strict, asked = (c._replace(noise=found.noise, detections=exported.detections) for c in (strict, asked))
    first = state.first_values(model)
    return graph, Evidence(reference.name, samples, found.probes, strict, asked, len(data), first, calls)
