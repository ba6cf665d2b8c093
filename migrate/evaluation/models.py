"""The two models of an evaluation: the one that is tested, and the fp32 model that it is compared with."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from migrate.bundle.folder import AGAIN, BOARD_ENGINE, ENGINE, FP32, ONNX, Bundle, next_command, sha256
from migrate.errors import ConversionError, InputError, MismatchError, first_line
from migrate.events import Log
from migrate.runtime.backends.installed import backend, machine
from migrate.runtime.gpu_lock import gpu_lock
from migrate.runtime.plugins import require_registered
from migrate.runtime.runner import loaded
from migrate.validation.arrays import Tensors
from migrate.validation.compare import mismatch, trimmed
from migrate.validation.cpu import CpuSession

INSTALL = "Install it:  pip install onnxruntime"


@dataclass(frozen=True)
class Model:
    bundle: Bundle
    file: Path
    run: Callable[[Tensors], Tensors]
    state: Tensors
    gpu: str | None = None
    """None for an ONNX model."""

    def __call__(self, inputs: Tensors) -> Tensors:
        """Run from the first state, and return the outputs without their padding."""
        results = self.run({**self.state, **inputs})
        names = [spec.name for spec in self.bundle.report.outputs if spec.source]
        for name in (name for name in names if name not in results):
            raise InputError(f"{self.file} has no output {name!r}.", "It must be made from this bundle's model.")
        return {name: trimmed(results, name, names) for name in names}

    def fault(self) -> MismatchError | None:
        """Compare with the bundle's stored outputs."""
        report = self.bundle.report
        for sample in self.bundle.samples() if report.samples else ():
            found = report.criteria.compare("onnx", self(sample.inputs), sample.outputs)
            if error := mismatch(found, f"{self.file} gives other values than {report.reference}.", AGAIN):
                return error
        return None


def _on_cpu(bundle: Bundle, file: Path) -> Model:
    if not file.is_file():
        raise InputError(f"{bundle.path} has no {file.name}.", AGAIN)
    return Model(bundle, file, CpuSession(file).run, bundle.first_state())


@contextmanager
def tested(bundle: Bundle, engine: Path | None, plugins: Sequence[str], require_gpu: bool, log: Log) -> Iterator[Model]:
    """Load the engine or, where none can run, model.onnx."""
    if engine is not None and not engine.is_file():
        raise InputError(f"there is no engine at {engine}.", "Check the path.")
    if (obstacle := _obstacle(bundle, engine)) is not None:
        if require_gpu or engine is not None or bundle.report.plugins:
            advice = f"On the machine with the GPU, first run:  {next_command(bundle.path)}"
            raise ConversionError(f"the engine cannot be evaluated: {obstacle}.", advice)
        if not importlib.util.find_spec("onnxruntime"):
            raise ConversionError(f"nothing can run the model: {obstacle}, and ONNX Runtime is missing.", INSTALL)
        log.warn(f"The engine does not run, because {obstacle}. ONNX Runtime runs {ONNX} in its place.")
        yield _on_cpu(bundle, bundle.onnx_path)
        return
    require_registered(bundle.report.plugins, plugins)
    found, record = backend(plugins), bundle.report.engine
    file, gpu = engine or bundle.engine_for(found.library), found.require_gpu()
    if file == bundle.engine_path and (record is None or sha256([file]) != record.sha256):
        log.warn(f"{ENGINE} is not the engine that the report describes.")
    if bundle.model_hash() != bundle.report.onnx_sha256:
        log.warn(f"{ONNX} has changed, and the engine may be older. To build it again:  {next_command(bundle.path)}")
    with gpu_lock(gpu.uuids()[0]), loaded(found, file.read_bytes()) as runner:
        if set(runner.inputs) != {spec.name for spec in bundle.report.inputs}:
            raise InputError(f"{file} has other inputs than the bundle.", f"Build it from the bundle's {ONNX}.")
        yield Model(bundle, file, runner.run, bundle.first_state(), gpu.name)


def _obstacle(bundle: Bundle, engine: Path | None) -> str | None:
    if engine is None and not any((bundle.path / name).is_file() for name in (ENGINE, BOARD_ENGINE)):
        return "the bundle has none"
    try:
        return None if machine().gpu else "there is no GPU here"
    except ConversionError as error:
        return first_line(error).rstrip(".")


def fp32(bundle: Bundle, subject: Model) -> Model | InputError:
    """Find a file of the bundle that is the proven fp32 model, or else say why there is none."""
    report, advice = bundle.report, "Convert the model again, or name a bundle of it in fp32 with --baseline."
    if report.plugins:
        return InputError("ONNX Runtime cannot run the fp32 model, since it has plugins.", "Leave out --max-drop.")
    if not importlib.util.find_spec("onnxruntime"):
        return InputError("the fp32 model runs in ONNX Runtime, which is missing.", INSTALL)
    if (report.chosen or report).precision in ("fp32", "tf32") and bundle.model_hash() == report.onnx_sha256:
        return subject if subject.file == bundle.onnx_path else _on_cpu(bundle, bundle.onnx_path)
    others = [v.file for v in report.candidates if v.precision in ("fp32", "tf32") and v.file != ONNX]
    for file in (file for file in map(bundle.file, (FP32, *others)) if file.is_file() and file.suffix == ".onnx"):
        with suppress(ConversionError, KeyError):
            if (found := _on_cpu(bundle, file)).fault() is None:
                return found
    return InputError(f"{bundle.path} holds no fp32 model that gives the stored outputs.", advice)


def require_alike(bundle: Bundle, baseline: Bundle) -> None:
    def bindings(side: Bundle) -> set[tuple[object, ...]]:
        specs = (*side.report.inputs, *side.report.outputs)
        return {(spec.name, *(spec.min_shape or spec.shape), spec.channels_first) for spec in specs if spec.source}

    for name, *_ in sorted(bindings(bundle) ^ bindings(baseline), key=str):
        problem = f"{baseline.path} and {bundle.path} differ in the input or output {name!r}."
        raise InputError(problem, "Convert both with the same --input, --output and --io-layout.")
