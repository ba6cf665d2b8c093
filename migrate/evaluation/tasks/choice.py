"""Choose how to score a model: by what the user says, by the labels, or by its outputs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from migrate.errors import InputError
from migrate.evaluation.data.classes import Classes
from migrate.evaluation.data.labels import BoxLabels, ClassLabels, Labels, MaskLabels
from migrate.evaluation.tasks import boxes, classification, segmentation
from migrate.evaluation.tasks.detection import Detection
from migrate.evaluation.tasks.task import Outputs, Task
from migrate.events import Log
from migrate.options import TASKS


@dataclass(frozen=True)
class Choice:
    name: str | None = None
    task: Task | None = None
    is_certain: bool = False
    """Else the outputs may mean something else, and only their values can pass a gate."""


def guess(outputs: Outputs) -> str | None:
    if boxes.is_certain(outputs):
        return "detection"
    if classification.candidates(outputs):
        return "classification"
    return "segmentation" if segmentation.candidates(outputs) else None


def choose(
    asked: str | None,
    outputs: Outputs,
    labels: Labels | None,
    classes: Classes,
    ignored: int,
    order: str | None,
    scratch: Path,
    log: Log,
) -> Choice:
    def started(name: str, log: Log) -> Task:
        if name == "detection":
            found = boxes.BoxOutputs.find(outputs, order)
            return Detection(found, labels if isinstance(labels, BoxLabels) else None, classes, scratch, log)
        if name == "segmentation":
            masks = labels if isinstance(labels, MaskLabels) else None
            return segmentation.Segmentation(outputs, masks, classes, ignored, log)
        return classification.Classification(outputs, labels if isinstance(labels, ClassLabels) else None, classes, log)

    if asked not in (None, *TASKS):
        raise InputError(f"{asked!r} is no task.", f"Use one of {', '.join(TASKS)}.")
    if labels is not None and asked not in (None, labels.task):
        raise InputError(f"the labels are for {labels.task}, not for {asked}.", "Leave out --task, or add --no-labels.")
    if name := asked or (labels.task if labels else None):
        return Choice(name, started(name, log), True)
    log.note("There are no labels, so only the agreement with the fp32 model is measured.")
    if (name := guess(outputs)) is None:
        return Choice()
    try:
        task = started(name, log)
    except InputError as error:
        log.note(f"Only the values are compared: {' '.join(str(error).split())}")
        return Choice()
    is_certain = {"classification": classification, "segmentation": segmentation}.get(name, boxes).is_certain(outputs)
    if not is_certain:
        log.note(f"The outputs may be no classes, so a gate holds them to the tolerance. --task {name} says they are.")
    return Choice(name, task, is_certain)
