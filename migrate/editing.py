"""`edit=`: let the user change the proven graph. ONNX Runtime on the result then becomes the reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from migrate.bundle import Sample
from migrate.errors import ConversionError, InputError
from migrate.report.record import Report
from migrate.target.cpu import CpuSession
from rewrites.core.errors import UnsupportedError
from rewrites.core.graph import Graph
from rewrites.core.retrace import load
from rewrites.edit import EditError, to_editable


def apply_edit(
    edit: Callable[[Any], Any], graph: Graph, samples: list[Sample], report: Report
) -> tuple[Graph, list[Sample]]:
    editable = to_editable(graph, report.probes)
    try:
        returned = edit(editable)
    except EditError as error:
        raise InputError(f"the edit cannot be made: {error}") from error
    editable = returned if isinstance(returned, gs.Graph) else editable
    if [tensor.name for tensor in editable.inputs] != [value.name for value in graph.inputs]:
        raise InputError("the edit changed the model's inputs.", "Choose inputs with inputs= and io_layout= instead.")
    model = gs.export_onnx(editable.cleanup().toposort(), do_type_check=False, ir_version=_ir_version(graph))
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.ClearField("type")
    try:
        edited, session = load(model), CpuSession(model.SerializeToString())
        samples = [Sample(sample.inputs, session.run(sample.inputs)) for sample in samples]
    except (UnsupportedError, ConversionError) as error:
        raise InputError(
            f"the edited graph does not run: {error}", "Check the shapes that the edit hands on."
        ) from error
    report.probes = []
    report.reference = f"ONNX Runtime on the edited graph, which matched {report.reference} before the edit"
    return edited, samples


def _ir_version(graph: Graph) -> int:
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", graph.opset)])
