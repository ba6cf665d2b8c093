"""`evaluate`: run a whole data set through a bundle's engine and its fp32 model, and compare."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from migrate.bundle import replacing
from migrate.bundle.folder import Bundle
from migrate.errors import InputError
from migrate.evaluation import models
from migrate.evaluation.data.classes import Classes
from migrate.evaluation.data.dataset import Reader
from migrate.evaluation.feeding import Feeder, fed_inputs
from migrate.evaluation.figures import Metric
from migrate.evaluation.result import PAGE, RECORD, AccuracyError, Evaluation, Worst, judged
from migrate.evaluation.scoring import score
from migrate.evaluation.tasks import choice
from migrate.evaluation.tasks.task import SIDES, Outputs, Seen
from migrate.events import Log, Progress
from migrate.options import IGNORED_LABEL
from migrate.report import html, pictures
from migrate.runtime.backends.installed import plugin_libraries


def evaluate(
    bundle: str | os.PathLike[str],
    data: Any,
    labels: Any = None,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    max_drop: float | None = None,
    preprocess: Any = None,
    classes: str | os.PathLike[str] | Sequence[str] | None = None,
    label_offset: int = 0,
    label_column: str | None = None,
    ignore_label: int = IGNORED_LABEL,
    skip_unlabelled: bool = False,
    task: str | None = None,
    outputs: Sequence[str] = (),
    boxes: str | None = None,
    baseline: str | os.PathLike[str] | None = None,
    engine: str | os.PathLike[str] | None = None,
    plugins: Sequence[str | os.PathLike[str]] = (),
    require_gpu: bool = False,
    allow_code: bool = False,
    progress: Progress | None = None,
    on_sample: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Measure the engine's accuracy, or without a GPU that of model.onnx. The bundle does not change.

    Args:
        bundle: The folder that `convert` wrote.
        data: A folder, a list of files with their labels, stacked arrays in a file, an array or a mapping of arrays.
        labels: A table, a COCO file, a folder of masks or an array. By default those in `data`, and with False none.
        output_dir: The folder for evaluation.json and evaluation.html. By default BUNDLE.evaluation.
        max_drop: By how many percentage points the accuracy may lie below the fp32 model's.
        preprocess: As for `convert`. By default the one that the bundle stores.
        classes: The names of the model's classes, or a file of them.
        label_offset: What is added to a label to give the model's class.
        label_column: The table's column of labels.
        ignore_label: The value of the pixels in a mask that do not count.
        skip_unlabelled: Leave out the files that have no label, with a warning.
        task: "classification", "detection" or "segmentation". By default the labels or the outputs tell.
        outputs: The output to score. For a detector: its boxes, scores and classes.
        boxes: The order of a box's numbers: "yxyx", "xyxy", "xywh" or "cxcywh".
        baseline: Another bundle, whose fp32 model to compare with.
        engine: An engine that was built elsewhere from the bundle's model.onnx.
        plugins: The libraries of the bundle's kept plugins.
        require_gpu: Fail unless the engine runs.
        allow_code: Let the preprocessing function that the bundle names run.
        progress: Called with ("stage", name), ("note", text) or ("warning", text).
        on_sample: Called with the number of samples that are done, and their total.

    Raises:
        AccuracyError: The drop is larger than `max_drop`.
    """
    if max_drop is not None and not 0 <= max_drop < 100:
        raise InputError(f"--max-drop is {max_drop}.", "Give percentage points from 0 to below 100, as in 0.5.")
    opened, log, libraries = Bundle.open(bundle).usable(), Log(progress), plugin_libraries(plugins)
    other = opened if baseline is None else Bundle.open(baseline).usable()
    models.require_alike(opened, other)
    shown = Outputs(opened, [outputs] if isinstance(outputs, str) else outputs)
    destination = _beside(opened.path) if output_dir is None else Path(output_dir)
    with _publishing(destination) as folder:
        with log.stage("Checking the data"):
            names = Classes.read(Path(classes) if isinstance(classes, str | os.PathLike) else classes, label_offset)
            has_classes = (task or choice.guess(shown)) == "classification"
            inputs = [spec.name for spec in fed_inputs(opened)]
            dataset = Reader(inputs, has_classes, label_column, skip_unlabelled, log).open(data, labels)
            chosen = choice.choose(task, shown, dataset.labels, names, ignore_label, boxes, folder.parent, log)
            feeder = Feeder(opened, dataset, preprocess, allow_code, log)
        with models.tested(opened, None if engine is None else Path(engine), libraries, require_gpu, log) as tested:
            with log.stage("Loading the fp32 model"):
                fp32 = _fp32(other, tested, max_drop is not None, dataset.labels is not None, log)
            with log.stage("Running the samples"):
                tell, total = on_sample or (lambda done, total: None), len(dataset)
                scored = score(feeder, tested, fp32 or tested, chosen.task, lambda done: tell(done, total), log)
        scores, worst = scored.scores, [(index, _shown(seen, scored.scores.agreement)) for index, seen in scored.worst]
        found = Evaluation(
            path=destination,
            bundle=str(opened.path),
            data=dataset.where,
            samples=total,
            task=chosen.name,
            file=str(tested.file),
            precision=(opened.report.chosen or opened.report).precision,
            gpu=tested.gpu,
            baseline=None if fp32 is None else str(fp32.file),
            preprocessing=None if feeder.prepare is None else html.preprocessing_text(feeder.prepare.settings),
            metrics={n: m if scores.agreement else Metric(m.tested, None, None) for n, m in scores.metrics.items()},
            agreement=scores.agreement,
            worst=[Worst(dataset.name(index), seen.answers) for index, seen in worst],
            max_drop=max_drop,
        )
        found = judged(found, scores.chance, chosen.is_certain, max_drop, log)
        found = replace(found, notes=log.notes, warnings=log.warnings)
        drawn = {index: _panels(opened, feeder, index, seen, bool(scores.agreement)) for index, seen in sorted(worst)}
        panels = [drawn[index] for index, _ in worst]
        page = html.page("evaluation.html", found=found, report=opened.report, panels=panels)
        for name, text in ((RECORD, found.to_json()), (PAGE, page)):
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
    if found.passed is False:
        error = AccuracyError(f"{found.verdict}.", f"The worst samples are in {found.page_path}")
        error.evaluation = found
        raise error
    return found


def _fp32(bundle: Bundle, tested: models.Model, is_gate: bool, has_labels: bool, log: Log) -> models.Model | None:
    """Find the model to compare with. Without one, only the accuracy against the labels can be measured."""
    found = models.fp32(bundle, tested)
    if found is tested and (is_gate or not has_labels):
        log.warn(
            "Here the fp32 model would be compared with itself, so no drop can show. Run this where the engine runs."
        )
    if isinstance(found, models.Model):
        return found
    if is_gate or not has_labels:
        raise tested.fault() or found
    log.warn(f"Nothing is compared: {' '.join(str(found).split())}")
    return None


def _shown(seen: Seen, is_compared: object) -> Seen:
    return replace(seen, answers={who: text for who, text in seen.answers.items() if is_compared or who != SIDES[1]})


def _panels(bundle: Bundle, feeder: Feeder, index: int, seen: Seen, is_compared: bool) -> list[pictures.Panel]:
    pixels = feeder.picture(index)
    image = pictures.of_input(bundle.report, feeder.read(index).inputs) if pixels is None else pictures.png(pixels)
    panels = seen.draw(image) if seen.draw else [pictures.Panel("", image)] if image else []
    return [panel for panel in panels if is_compared or panel.caption != SIDES[1]]


def _beside(bundle: Path) -> Path:
    named = bundle.resolve() if bundle.name in ("", "..") else bundle
    return named.with_name(f"{named.name}.evaluation")


@contextmanager
def _publishing(destination: Path) -> Iterator[Path]:
    """Yield a folder whose files replace an earlier evaluation. Any other file in their way is kept as NAME.old."""
    if destination.exists() and not destination.is_dir():
        raise InputError(f"the output {destination} is a file.", "Name a folder with -o.")
    try:
        with replacing.work_folder(destination.resolve()) as folder:
            yield folder
            is_ours = False
            with suppress(OSError, ValueError, AttributeError):
                is_ours = json.loads((destination / RECORD).read_bytes()).keys() >= {"format_version", "agreement"}
            replacing.replace(folder, destination.resolve(), (RECORD, PAGE) if is_ours else ())
    except OSError as error:
        problem = f"cannot use {error.filename or destination}: {error.strerror or error}."
        raise InputError(
            problem, "Check its permissions and the free space, or name another folder with -o."
        ) from error
