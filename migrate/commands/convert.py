"""`convert`: from a model to a bundle."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from migrate.bundle.folder import Bundle
from migrate.bundle.ownership import require_same_model
from migrate.bundle.result import Result
from migrate.bundle.staging import Outcome, publish
from migrate.commands.finish import Run, add_engine
from migrate.errors import InputError, MismatchError
from migrate.events import Log, Progress
from migrate.frontends.detect import detect
from migrate.options import Options, ShapeLike
from migrate.runtime.backends.installed import installed_target, plugin_libraries
from migrate.runtime.proof import Settings
from migrate.system import processes
from migrate.system.garbage import collecting_only_new_objects
from migrate.targets import Target
from migrate.versions import require_converter


def convert(
    model: Any,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    inputs: Mapping[str, ShapeLike] | Sequence[str] | None = Options.inputs,
    outputs: Sequence[str] | None = Options.outputs,
    pins: Mapping[str, Any] | None = Options.pins,
    data: Any = Options.data,
    pixel_range: tuple[float, float] | None = Options.pixel_range,
    preprocess: Any = Options.preprocess,
    calibration_samples: int | None = Options.calibration_samples,
    precision: str = Options.precision,
    finite: bool = Options.finite,
    io_layout: str = Options.io_layout,
    target: str | None = Options.target,
    reference: Any = Options.reference,
    plugins: Sequence[str | os.PathLike[str]] = Options.plugins,
    plugin_outputs: Sequence[str] = Options.plugin_outputs,
    signature: str | None = Options.signature,
    build: bool = Options.build,
    require_gpu: bool = Options.require_gpu,
    workspace: int | str | None = Options.workspace,
    rtol: float | None = Options.rtol,
    atol: float | None = Options.atol,
    runs: int = Options.runs,
    allow_code: bool = Options.allow_code,
    edit: Callable[[Any], Any] | None = Options.edit,
    lowerings: Mapping[str, Callable[..., Any]] | None = Options.lowerings,
    custom_objects: Mapping[str, Any] | None = Options.custom_objects,
    progress: Progress | None = None,
) -> Result:
    """Convert a model to an engine, prove it against the model, and write the bundle.

    Args:
        model: A path, a live GraphDef, tf.function or Keras model, or the bytes of a UFF file.
        output_dir: The bundle's folder. By default NAME-trt in the current folder, unless another model has that.
        inputs: Tensors to feed, each with a shape, a (min, [opt,] max) range, or None. The graph is cut there.
        outputs: Tensors to compute.
        pins: Tensors to fix to a value, as `--set` does.
        data: Real inputs: a path as for `--data`, an array, a mapping of arrays, or a list of those.
        pixel_range: What black and white become when `data` holds images.
        preprocess: How an image becomes the input, as words, a mapping or a function. See docs/evaluate.md.
        calibration_samples: How many samples of `data` INT8 is calibrated on. By default up to 24.
        precision: See docs/precision.md.
        finite: Promise that no input ever holds NaN or infinity, which allows faster variants.
        io_layout: "keep", "nchw" (inputs and outputs become channels-first) or "uff" (only the inputs do).
        target: The TensorRT version or JetPack release that the ONNX model must suit. See docs/targets.md.
        reference: For a UFF file, the TensorFlow model that it was made from, to prove it against.
        plugins: For a UFF file, libraries with plugins of your own, whose nodes are then kept.
        plugin_outputs: The outputs of kept plugins, each as "NODE[:INDEX]=SHAPE[:TYPE]".
        signature: Which signature of a SavedModel to convert.
        build: With False, stop after the ONNX model is proven.
        require_gpu: Fail unless the engine has run and matched.
        workspace: The most scratch memory that the engine may use, in bytes or as "512M".
        rtol: The allowed error, as a share of each value.
        atol: The allowed error, as a share of the output's largest value.
        runs: How often the engine runs on each sample.
        allow_code: Let the model run code that is stored in it, such as a Keras Lambda layer.
        edit: Changes the proven graph, an `onnx_graphsurgeon.Graph`. See `rewrites.edit`.
        lowerings: Conversions of your own, by TensorFlow op or UFF plugin. See docs/ops.md.
        custom_objects: For a Keras file, your own layers and functions, and a Lambda's function by the layer's name.
        progress: Called with ("stage", name), ("note", text) or ("warning", text).

    Raises:
        InputError, ConversionError, MismatchError: `output_dir` is then as it was.
    """
    arguments = locals()
    options = Options(**{name: arguments[name] for name in Options.__dataclass_fields__})
    destination = default_folder(model) if output_dir is None else Path(output_dir)
    if isinstance(model, str | os.PathLike):
        detect(Path(model))
    require_converter()

    log, libraries = Log(progress), plugin_libraries(plugins)
    if plugin_outputs and not libraries:
        raise InputError("--plugin-output describes a kept plugin.", "Name its library with --plugin.")

    def on_read(origin: Mapping[str, str]) -> None:
        if output_dir is None:
            require_same_model(destination, origin)

    @collecting_only_new_objects()
    def fill(folder: Path) -> Outcome:
        if build:
            processes.start_early()
        from migrate.pipeline import stages, writing
        from migrate.pipeline.values import Job

        job = Job(options, _target(options), folder, log)
        if libraries:
            from migrate.pipeline import kept_plugins

            done = kept_plugins.run(model, job, on_read)
        else:
            done = stages.run(model, job, on_read)
        outputs = done.default and done.default.check and done.default.check.outputs
        run = Run(report := writing.write(done, job), done.error, ("ONNX model", outputs) if outputs else None)
        if data is not None and report.samples:
            log.note("The bundle holds copies of the inputs from --data. Share it only as you would those.")
        if build and done.error is None:
            settings = Settings(report.criteria, runs, report.workspace, libraries if report.plugins else ())
            run = add_engine(run, folder, destination, settings, log, require_gpu=require_gpu, is_new=True)
        if isinstance(run.error, MismatchError) and not report.plugins:
            from migrate.diagnosis.matching import store_after_mismatch

            store_after_mismatch(model, options, Bundle(folder, run.report), log)
        return run.outcome(log)

    script = preprocess.rpartition(":")[0] if isinstance(preprocess, str) and ".py:" in preprocess else None
    return Result(destination, publish(destination, fill, inputs=_paths([model, data, reference, plugins, script])))


def _target(options: Options) -> Target:
    if options.target is not None:
        return Target.parse(options.target)
    installed = installed_target()
    return Target(installed.version) if options.plugins else installed  # TensorRT-RTX has no plugins.


def _paths(given: Any) -> list[Path]:
    """List the paths among the arguments, and the links in those that are folders."""
    if isinstance(given, str | os.PathLike):
        with suppress(OSError):
            return [Path(given), *(path for path in Path(given).iterdir() if path.is_symlink())]
        return [Path(given)]
    return [path for item in given for path in _paths(item)] if isinstance(given, list | tuple) else []


def default_folder(model: Any) -> Path:
    return Path(f"{Path(model).resolve().stem if isinstance(model, str | os.PathLike) else 'model'}-trt")
