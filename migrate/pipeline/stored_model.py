"""Check a bundle's model.onnx in ONNX Runtime, as the file is now."""

from __future__ import annotations

import tempfile
from pathlib import Path

import onnx

from migrate.bundle.folder import AGAIN, Bundle
from migrate.errors import InputError
from migrate.validation.arrays import Comparison
from migrate.validation.compare import Criteria, worst
from migrate.validation.cpu import CpuSession


def check_file(bundle: Bundle, criteria: Criteria) -> list[Comparison]:
    probes = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in bundle.report.probes])
    with tempfile.NamedTemporaryFile(dir=bundle.path) as file:  # Beside the weights, which have a relative path.
        file.write(bundle.onnx_path.read_bytes())
        file.write(onnx.ModelProto(graph=probes).SerializeToString())  # Protobuf merges it into the model before it.
        file.flush()
        session, calls = CpuSession(Path(file.name)), list(bundle.sequence())
        try:
            found = [c for s in bundle.samples() for c in criteria.compare("onnx", session.run(s.inputs), s.expected)]
        except KeyError as error:
            raise InputError(f"model.onnx takes an input {error} that the samples lack.", AGAIN) from error
        results = session.run_in_a_row(bundle.first_state(), (call.inputs for call in calls))
        return worst([*found, *criteria.compare_calls("onnx", zip(results, (c.outputs for c in calls), strict=True))])
