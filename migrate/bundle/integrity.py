"""A bundle may have been changed since it was written. Check that passing its samples would still prove something."""

from typing import Sequence

from migrate.bundle.folder import AGAIN, Bundle, sha256
from migrate.bundle.report import profile_numbers
from migrate.errors import InputError
from migrate.events import Log
from migrate.validation.arrays import TOLERANCES
from migrate.validation.compare import Criteria, Sample
from migrate.validation.strength import can_fail


def is_own_engine(bundle: Bundle) -> bool:
    """Tell whether model.engine is the one that the report describes, built from the model.onnx that was proven."""
    engine, path = bundle.report.engine, bundle.engine_path
    is_same = engine is not None and path.is_file() and sha256([path]) == engine.sha256
    return is_same and bundle.model_hash() == bundle.report.onnx_sha256


def without_stale_proof(bundle: Bundle, log: Log) -> Bundle:
    """If model.onnx is not the file that was proven, drop that proof, and the variants that would replace the file."""
    report = bundle.report
    if not bundle.onnx_path.is_file():
        raise InputError(f"{bundle.path} has no model.onnx.", AGAIN)
    if bundle.model_hash() == report.onnx_sha256:
        return bundle
    log.warn("model.onnx has changed since it was converted.")
    precision = (report.chosen or report).precision
    return Bundle(bundle.path, report._replace(comparisons=(), candidates=(), accuracy={}, precision=precision))


def require_discriminating(bundle: Bundle, criteria: Criteria, log: Log, *, with_probes: bool = True) -> None:
    """Require that the samples are whole, and that the criteria would reject another sample's answer."""
    if bundle.report.plugins and not bundle.report.samples:
        raise InputError(
            f"nothing says what the plugin {bundle.report.plugins[0]} should compute, so no engine can be validated.",
            "Convert again with --reference. `trt-migrate build` and trtexec.sh build an engine without a proof.",
        )
    report, samples = bundle.report, list(bundle.samples())
    _require_whole(bundle, samples)
    outputs, everything = list(samples[0].outputs), list(samples[0].expected)
    if can_fail(samples, criteria, everything if with_probes else outputs):
        return
    if not with_probes and can_fail(samples, criteria, everything):
        raise InputError(
            "this engine's outputs cannot show whether it is right: they are the same for every stored sample.",
            f"The proof rests on {', '.join(report.probes)}, which only `build` and check.py without --engine compare.",
            "Run one of those, or convert again with --data that the model responds to.",
        )
    usual = TOLERANCES.get(report.precision, TOLERANCES["fp32"])
    if can_fail(samples, Criteria(usual, {}, criteria.detections), everything):
        given = criteria.tolerance
        raise InputError(
            f"with rtol {given.rtol:g} and atol {given.atol:g}, one sample's answer passes for another's.",
            "No check could fail, so nothing can be proven. Give a smaller --rtol or --atol.",
        )
    log.warn("The stored outputs hardly differ from sample to sample, so the check says little.")


def _require_whole(bundle: Bundle, samples: Sequence[Sample]) -> None:
    report = bundle.report
    # An output without a source is the NAME_shape of a padded one.
    needed = [*(spec.name for spec in report.outputs if spec.source), *report.probes]
    for file, sample in zip(report.samples, samples):
        lacking = [spec.name for spec in report.inputs if spec.name not in sample.inputs]
        for name in lacking + [name for name in needed if name not in sample.expected]:
            raise InputError(f"{bundle.path / file} has no values for {name!r}.", AGAIN)
    for spec in report.inputs:
        shapes = [list(sample.inputs[spec.name].shape) for sample in samples]
        for end in (end for index in profile_numbers(report.inputs) for end in spec.profile(index)[::2]):
            if end not in shapes:
                raise InputError(f"the engine is to take {spec.name!r} at {end}, and no sample has that shape.", AGAIN)
