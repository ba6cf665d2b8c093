"""A bundle may have been changed since it was written. Check that passing its samples would still prove something."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from migrate.bundle.folder import Bundle, Sample, sha256
from migrate.errors import InputError
from migrate.events import Journal
from migrate.validation.compare import TOLERANCES, Comparison, Criteria, worst
from migrate.validation.cpu import CpuSession
from migrate.validation.strength import can_fail, stored

AGAIN = "Copy the bundle again, or convert the model again."


def is_own_engine(bundle: Bundle) -> bool:
    """Whether model.engine is the one that the report describes, built from the model.onnx that was proven."""
    report = bundle.report
    return sha256([bundle.engine_path]) == report.engine.get("sha256") and bundle.model_hash() == report.onnx_sha256


def require_telling_samples(bundle: Bundle, journal: Journal, *, with_probes: bool = True) -> None:
    """The samples are whole, and the tolerance in force would reject another sample's answer."""
    report, samples = bundle.report, list(bundle.samples())
    _require_whole(bundle, samples)
    usual = TOLERANCES.get(report.precision, TOLERANCES["fp32"])
    outputs, everything = list(samples[0].outputs), list(stored(samples[0]))
    if can_fail(samples, report.criteria, everything if with_probes else outputs):
        return
    if not with_probes and can_fail(samples, report.criteria, everything):
        raise InputError(
            "this engine's outputs cannot show whether it is right: they are the same for every stored sample.",
            f"The proof rests on {', '.join(report.probes)}, which only `trt-migrate build` can compare.",
            "Run that, or convert again with --data that the model responds to.",
        )
    if can_fail(samples, Criteria(usual, {}, report.criteria.detections), everything):
        given = report.criteria.tolerance
        raise InputError(
            f"with rtol {given.rtol:g} and atol {given.atol:g}, one sample's answer passes for another's.",
            "No check could fail, so nothing can be proven. Give a smaller --rtol or --atol.",
        )
    journal.warn("The stored outputs hardly differ from sample to sample, so the check says little.")


def _require_whole(bundle: Bundle, samples: Sequence[Sample]) -> None:
    report = bundle.report
    # An output without a source is the NAME_shape of a padded one.
    needed = [spec.name for spec in report.outputs if spec.source] + report.probes
    for file, sample in zip(report.samples, samples, strict=True):
        lacking = [spec.name for spec in report.inputs if spec.name not in sample.inputs]
        if lacking := lacking + [name for name in needed if name not in stored(sample)]:
            raise InputError(f"{bundle.path / file} has no values for {lacking[0]!r}.", AGAIN)
    for spec in report.inputs:
        shapes = [list(sample.inputs[spec.name].shape) for sample in samples]
        for end in (spec.min_shape, spec.max_shape):
            if end not in shapes:
                raise InputError(f"the engine is to take {spec.name!r} at {end}, and no sample has that shape.", AGAIN)


def compare_on_cpu(bundle: Bundle) -> list[Comparison]:
    """model.onnx in ONNX Runtime against the samples, their inner tensors too."""
    report = bundle.report
    with tempfile.NamedTemporaryFile(
        dir=bundle.path
    ) as file:  # Beside the weights, which are found by a relative path.
        file.write(bundle.onnx_path.read_bytes())
        file.write(b"".join(map(_one_more_output, report.probes)))
        file.flush()
        session = CpuSession(Path(file.name))
        try:
            results = [report.criteria.compare("onnx", session.run(s.inputs), stored(s)) for s in bundle.samples()]
        except KeyError as error:
            raise InputError(f"model.onnx takes an input {error} that the samples lack.", AGAIN) from error
    return worst(comparison for result in results for comparison in result)


def _one_more_output(name: str) -> bytes:
    """A model that holds only `graph.output.name`. Protobuf merges it into the one before it, so onnx is not needed."""
    message = name.encode()
    for number in (1, 12, 7):
        size, length = len(message), bytearray()
        while size > 0x7F:
            length.append(size & 0x7F | 0x80)
            size >>= 7
        message = bytes([number << 3 | 2, *length, size]) + message
    return message
