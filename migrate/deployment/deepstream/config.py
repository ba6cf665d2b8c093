"""Write a new config for a bundle, or update the one that ran its UFF model."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from migrate.bundle.folder import ONNX, Bundle
from migrate.bundle.report import Preprocessing, Report
from migrate.deployment import files
from migrate.deployment.deepstream.frames import Frames, differences, keys_for
from migrate.deployment.deepstream.keyfile import KeyFile, unescaped
from migrate.deployment.deepstream.results import Classifier, Detector, Segmenter, recognise
from migrate.deployment.folder import Engine
from migrate.errors import InputError
from migrate.events import Log
from migrate.targets import Target

CONFIG, MAKEFILE = "config_infer.txt", "Makefile"
OWN_PARSER = ("NvDsInferParseCustomBoxes", "libboxes.so")
STOCK_PARSER = ("NvDsInferParseCustomTfSSD", "/opt/nvidia/deepstream/deepstream/lib/libnvds_infercustomparser.so")
OF_THE_OLD_ENGINE = """
    uff-file uff-input-blob-name uff-input-dims uff-input-order input-dims tlt-encoded-model tlt-model-key model-file
    proto-file int8-calib-file force-implicit-batch-dim engine-create-func-name custom-network-config output-io-formats
    layer-device-precision enable-dla use-dla-core
""".split()
DETECTOR, CLASSIFIER, SEGMENTER, OTHER = 0, 1, 2, 100
MODES = {"fp32": 0, "tf32": 0, "int8": 1, "fp16": 2}
ENOUGH_CLASSES = 1024
HEADER = f"""\
# Written by trt-migrate deploy. Run {files.BUILDER} first: it builds and validates model-engine-file.
# If that file does not load, nvinfer builds an engine of its own from onnx-file, which nothing has validated.

"""


def write(
    bundle: Bundle, folder: Path, destination: Path, old: Path | None, given: Preprocessing | None, log: Log
) -> Engine:
    """`given` is a preprocessing that the user named for this run. The folder will be moved to `destination`."""
    report, engine = bundle.report, f"{files.engine_stem(bundle)}.engine"
    frames, config = Frames.of(report), KeyFile() if old is None else KeyFile.read(old)
    found = recognise(bundle, frames)
    if given is None:
        _require_same_input(config, report)
    _set_model(config, report, frames, engine, log)
    _set_preprocessing(config, given, report.preprocessing, log)
    if old is None:
        _start_results(config, found, folder, log)
    else:
        _bring_files(config, folder, destination, log)
    kind = config.integer("network-type", CLASSIFIER if config.get("is-classifier") in ("1", "true") else DETECTOR)
    if kind == DETECTOR and isinstance(found, Detector):
        _set_detector(config, found, folder, log)
    elif kind == SEGMENTER and isinstance(found, Segmenter) and config.get("parse-segmentation-func-name") is None:
        config.set("num-detected-classes", found.classes)
        config.set("segmentation-output-order", int(not found.channels_first))
    elif config.get("custom-lib-path") is not None:
        if library := _source(config, "custom-lib-path"):
            config.set("custom-lib-path", os.path.relpath(library, destination.resolve()))
        outputs = ", ".join(f"{spec.name} {spec.shape[1:]}" for spec in report.outputs)
        log.warn(f"Your custom-lib-path is kept. Compile it for the new DeepStream, and check that it reads {outputs}.")
    if old is not None:
        log.note(f"Changed from {old}: {', '.join(config.changes)}.")
    files.write(folder / CONFIG, (HEADER + str(config).removeprefix(HEADER)).encode())
    files.carry(bundle, folder / "bundle")
    files.keep_private(folder, bundle)
    return Engine("bundle", engine)


def next_steps(has_parser: bool, flags: str) -> list[str]:
    preload = ", with LD_PRELOAD=LIBRARY.so" * bool(flags)
    use = f"# Name {CONFIG} as config-file in deepstream-app's config, or as nvinfer's config-file-path{preload}."
    return [f"python3 {files.BUILDER}{flags}", *["make"] * has_parser, use]


def _require_same_input(config: KeyFile, report: Report) -> None:
    """The old model may have been cut behind a normalisation that this one does itself."""
    before, (spec,), stored = config.get("uff-input-blob-name"), report.inputs, report.preprocessing
    is_confirmed = stored is not None and stored.function is None and not differences(config, stored)
    if before is not None and unescaped(before) not in (spec.name, spec.source.removesuffix(":0")) and not is_confirmed:
        raise InputError(
            f"{config.path} prepares frames for {before!r}, and the bundle takes {spec.name!r}.",
            'Convert with --io-layout uff, or say what this input takes, as in  --preprocess "rgb range=0,255"',
        )


def _set_model(config: KeyFile, report: Report, frames: Frames, engine: str, log: Log) -> None:
    precision, batch = (
        (report.chosen or report).precision,
        config.integer("batch-size", 1 if config.path else frames.most),
    )
    mode = MODES.get(precision, 0)
    if batch > frames.most:
        log.warn(
            f"batch-size was {batch}, and the engine takes {frames.most}. For more, convert with a range in --input."
        )
    if config.path and (before := config.integer("network-mode", 0)) != mode and before in (1, 2):
        name = "int8" if before == 1 else "fp16"
        log.warn(
            f"The old engine was {name}, and this one is {precision}. For its speed, convert with --precision {name}."
        )
    if config.get("enable-dla") in ("1", "true"):
        log.warn("The old engine ran on the DLA. This one is built and validated on the GPU.")
    config.drop(*OF_THE_OLD_ENGINE)
    config.set("gie-unique-id", config.integer("gie-unique-id", 1))
    config.set("onnx-file", f"bundle/{ONNX}")
    config.set("model-engine-file", engine)
    config.set("batch-size", min(max(batch, frames.fewest), frames.most))
    config.set("network-mode", mode)
    if mode and not Target.parse(report.made_for).is_weakly_typed:
        config.set("strongly-typed", 1)
    config.set("infer-dims", frames.channels, frames.height, frames.width)
    config.set("network-input-order", int(not frames.channels_first))
    config.set("output-blob-names", *(spec.name for spec in report.outputs))


def _set_preprocessing(config: KeyFile, given: Preprocessing | None, stored: Preprocessing | None, log: Log) -> None:
    """An old config has served the model, whereas the stored preprocessing may be no more than a default."""
    if config.path is not None and given is None:
        if stored is not None and stored.function is None and (other := differences(config, stored)):
            log.warn(
                f"{config.path} prepares frames otherwise than the bundle says: {'; '.join(other)}. "
                "Its values are kept. If they are wrong, give the right ones with --preprocess."
            )
    elif (settings := given or stored) is None:
        raise InputError(
            "the bundle does not say how an image becomes the model's input, and a guess would give wrong results.",
            'Give the config that ran the old model with --config, or say it, as in  --preprocess "rgb range=-1,1"',
        )
    else:
        config.drop("mean-file")
        for key, numbers in keys_for(settings).items():
            config.set(key, *numbers)
        values = f"(pixel - {','.join(f'{mean:g}' for mean in settings.mean)}) / {settings.std[0]:g}"
        log.note(f"Frames become {values}, as {settings.channels}, by {settings.resize}. --preprocess changes that.")


def _start_results(config: KeyFile, found: Detector | Classifier | Segmenter | None, folder: Path, log: Log) -> None:
    if isinstance(found, Detector):
        config.set("network-type", DETECTOR)
        config.set("cluster-mode", 4)  # None: the model has suppressed its boxes.
        config.add_group("class-attrs-all", "pre-cluster-threshold=0.3")
        log.note("It is a detector. Boxes with a score below 0.3 are dropped: see pre-cluster-threshold.")
    elif isinstance(found, Classifier):
        config.set("network-type", CLASSIFIER)
        config.set("classifier-threshold", 0)
        config.set("labelfile-path", "labels.txt")
        files.write(folder / "labels.txt", "".join(";".join(map(str, range(n))) + "\n" for n in found.classes).encode())
        log.note("It is a classifier. Put the classes' names in the place of their numbers in labels.txt.")
    elif isinstance(found, Segmenter):
        config.set("network-type", SEGMENTER)
        config.set("segmentation-threshold", 0)
        log.note(f"It segments into {found.classes} classes.")
    else:
        config.set("network-type", OTHER)
        config.set("output-tensor-meta", 1)
        log.note("The outputs are neither suppressed boxes nor probabilities, so they are attached as tensors.")


def _set_detector(config: KeyFile, found: Detector, folder: Path, log: Log) -> None:
    if config.get("num-detected-classes") is None:
        config.set("num-detected-classes", max(ENOUGH_CLASSES, found.highest_label + 1))
    elif (classes := config.integer("num-detected-classes", 0)) <= found.highest_label:
        log.warn(f"The model finds class {found.highest_label}, which num-detected-classes={classes} drops.")
    function, library = STOCK_PARSER if found.has_stock_parser else OWN_PARSER
    config.set("parse-bbox-func-name", function)
    config.set("custom-lib-path", library)
    if not found.has_stock_parser:
        files.render("deepstream/boxes.cpp", folder, columns=found.columns, count=found.count, function=function)
        files.copy_templates(folder, f"deepstream/{MAKEFILE}")


def _source(config: KeyFile, key: str) -> Path | None:
    """Return the file that a key names by a relative path, which starts at the config's own folder."""
    value = config.get(key)
    if value is None or config.path is None or os.path.isabs(value):
        return None
    return config.path.resolve().parent / unescaped(value)


def _bring_files(config: KeyFile, folder: Path, destination: Path, log: Log) -> None:
    for key, copy in (("labelfile-path", "labels.txt"), ("mean-file", "mean.ppm")):
        if (source := _source(config, key)) and os.path.isfile(source):
            shutil.copyfile(source, folder / copy)
            config.set(key, copy)
        elif source:
            config.set(key, os.path.relpath(source, destination.resolve()))
            log.warn(f"{key} names {source}, which is not here. nvinfer needs it.")
