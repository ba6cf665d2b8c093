"""`edit=`: let the user change the proven graph. ONNX Runtime on the result then becomes the reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from migrate.errors import ConversionError, InputError, first_line
from migrate.frontends.model import NEXT
from migrate.pipeline.values import Evidence
from migrate.validation.compare import Sample
from migrate.validation.cpu import CpuSession
from migrate.validation.strength import MILD, weakness
from rewrites.edit import EditError, to_editable
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import load


def apply_edit(edit: Callable[[Any], Any], graph: Graph, evidence: Evidence) -> tuple[Graph, Evidence]:
    samples, state = evidence.samples, evidence.first_state
    model, probes = _edited(edit, graph, evidence.probes)
    try:
        edited, session = load(model), CpuSession(model.SerializeToString())
        results = [session.run(sample.inputs) for sample in samples]
    except (UnsupportedError, ConversionError) as error:
        raise InputError(
            f"the edited graph does not run: {error}", "Check the shapes that the edit hands on."
        ) from error
    samples = [
        Sample(sample.inputs, {k: v for k, v in result.items() if k not in probes}, {k: result[k] for k in probes})
        for sample, result in zip(samples, results, strict=True)
    ]
    for name in state:
        if any(name + NEXT not in s.outputs or s.outputs[name + NEXT].shape != s.inputs[name].shape for s in samples):
            raise InputError(
                f"the edit removed or reshaped {name + NEXT!r}, which carries the model's state.", "Keep that output."
            )
    flaws = {value.name: weakness(samples, value.name) for value in edited.outputs if value.inputs[0].x.from_data}
    if flaws and all(why not in (None, *MILD) for why in flaws.values()):
        raise InputError(
            "after the edit no check could fail, so nothing can be proven.",
            *(f"Output {name!r} {why} in every sample." for name, why in flaws.items()),
            "Check the edit, or give other inputs with data=.",
        )
    results = list(session.run_in_a_row(state, (call.inputs for call in evidence.calls)))
    calls = [
        Sample(call.inputs, {name: value for name, value in result.items() if name not in probes})
        for call, result in zip(evidence.calls, results, strict=True)
    ]
    reference = f"ONNX Runtime on the edited graph, which matched {evidence.reference} before the edit"
    return edited, replace(evidence, reference=reference, samples=samples, probes=probes, calls=calls)


def _edited(edit: Callable[[Any], Any], graph: Graph, probes: Sequence[str]) -> tuple[onnx.ModelProto, list[str]]:
    """Return the edited model, and the compared inner tensors that it still has. They become outputs again."""
    editable = to_editable(graph, probes)
    try:
        returned = edit(editable)
    except EditError as error:
        raise InputError(f"the edit cannot be made: {error}") from error
    editable = returned if isinstance(returned, gs.Graph) else editable
    if [tensor.name for tensor in editable.inputs] != [value.name for value in graph.inputs]:
        raise InputError("the edit changed the model's inputs.", "Choose inputs with inputs= and io_layout= instead.")
    if not editable.outputs:
        raise InputError("the edit left the graph without outputs.", "Set graph.outputs to the tensors that you want.")
    try:
        tensors = editable.tensors(check_duplicates=True)
        kept = [name for name in probes if name in tensors and all(name != end.name for end in editable.outputs)]
        editable.outputs = [*editable.outputs, *(tensors[name] for name in kept)]
        version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", graph.opset)])
        model = gs.export_onnx(editable.cleanup().toposort(), do_type_check=False, ir_version=version)
    except gs.OnnxGraphSurgeonException as error:
        raise InputError(f"the edited graph is not valid: {first_line(error)}", "Check the edit.") from error
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.ClearField("type")
    return model, kept
