"""Suppressions with hard inputs, in the plugin's form and in standard ops, and what NumPy makes of them.

    python -m tests.detectors.cases FOLDER [TARGET]

records them for test_on_gpu.py, which then needs only NumPy and TensorRT.
"""

import functools
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from migrate.frontends.uff.evaluate_plugins import selected
from migrate.frontends.uff.plugin_fields import Selection
from migrate.targets import Target
from rewrites import driver
from rewrites.ir.builder import Builder
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import save
from rewrites.legalise.detections import Rule, detect
from rewrites.legalise.steps import legalise
from rewrites.legalise.suppression import suppress
from rewrites.order import DEFAULT
from rewrites.targets.fitting import fit
from rewrites.targets.plugins import suppress_in_plugin

SSD = Rule(0, True, True, 0.5, 0.5, 100, 100)
CASES = {
    # The images, the boxes, their kinds, the classes, and the rule. Without a rule it is TensorFlow's suppression.
    "ssd_2": (1, 1917, 1, 2, SSD),
    "ssd_91": (1, 1917, 1, 91, SSD),
    "boxes_by_class": (2, 40, 3, 3, Rule(-1, False, False, 0.25, 0.5, 23, 17)),
    "looped": (1, 700, 1, 3, Rule(2, False, True, 0.0, 0.25, 600, 50)),
    "tensorflow": (3, 300, 1, 1, None),
}
PICKS = Rule(-1, False, False, -0.25, 0.5, 300, 40)
KINDS = ("crowded", "sparse", "empty", "chain", "tied")
"""TensorRT's TopK promises no order among equal scores, so only the plugin is held to the last on a GPU."""


def graph_of(images, n, kinds, classes, rule):
    b = Builder()
    boxes, scores = b.input("boxes", "f4", [images, n, kinds, 4]), b.input("scores", "f4", [images, n, classes])
    if rule is not None:
        found = detect(boxes, scores, rule)
        rows = b.concat([found.classes.unsqueeze(2), found.scores.unsqueeze(2), found.boxes], 2)
        return Graph(b, {"rows": rows, "number": found.number})
    boxes = boxes.squeeze(2)
    indices, picked, valid = suppress(boxes, scores.squeeze(2), PICKS.rows, PICKS.iou_threshold, PICKS.score_threshold)
    corners = boxes.apply("GatherElements", indices.unsqueeze(2).expand([1, 1, 4]), axis=1)
    rows = b.concat([b.full([*picked.sizes, 1], 0, np.float32), picked.unsqueeze(2), corners], 2)
    rows = valid.unsqueeze(2).where(rows, np.float32([[[-1, 0, 0, 0, 0, 0]]]))
    return Graph(b, {"rows": rows, "number": valid.cast(np.int32).reduce("Sum", 1, True)})


def form(source, target, with_plugin):
    legal = legalise(source, before_expanding=[suppress_in_plugin(target)] if with_plugin else [])
    return fit(driver.run(legal, DEFAULT).graph, target)[0]


def drawn(kind, images, n, kinds, classes, rule):
    """Boxes that overlap a lot, some flipped or flat. Where scores tie, overlaps also fall on the threshold."""
    rng, shape = np.random.default_rng(KINDS.index(kind)), (images, n, kinds, 2)
    centre = rng.uniform(0, 1, shape)
    size = rng.uniform(0.05, 0.4, shape) * rng.choice([1, -1, 0], shape, p=[0.9, 0.07, 0.03])
    boxes = np.concatenate([centre - size, centre + size], -1)
    scores = rng.permutation(images * n * classes).reshape(images, n, classes) / (images * n * classes)
    if kind == "chain":  # Each box suppresses the next, which spares the one after it.
        left = np.broadcast_to(np.arange(n)[:, None] / 1024, shape[:3])
        boxes = np.stack([0 * left, left, 0 * left + 1, left + 1 / 256], -1)
        scores = 1 - (np.arange(n)[:, None] + np.arange(classes) / classes + 0 * scores) / n
    elif kind == "tied":
        boxes, scores = np.round(boxes * 8) / 8, np.round(scores * 4) / 4
    elif kind != "crowded":
        scores = np.where(rng.random(scores.shape) < (kind == "sparse") * 20 / n / classes, scores, -1)
        scores[:, 0] = np.nan
    scores = scores - 0.5 if rule is None or rule.sigmoid else scores
    return {"boxes": boxes.astype(np.float32), "scores": scores.astype(np.float32)}


def expected(feed, rule):
    rule, (images, _, classes) = rule or replace(PICKS, candidates=feed["scores"].shape[1]), feed["scores"].shape
    selection = Selection(
        classes, shared=feed["boxes"].shape[2] == 1, normalised=True, widens_overlap=False, **asdict(rule)
    )
    rows, number = np.tile(np.float32([-1, 0, 0, 0, 0, 0]), (images, rule.rows, 1)), np.zeros((images, 1), np.int32)
    for image in range(images):
        with np.errstate(invalid="ignore"):
            found = selected(selection, feed["boxes"][image], feed["scores"][image])
        rows[image, : len(found)], number[image] = found, len(found)
    return {"rows": rows, "number": number}


@functools.cache
def samples(name):
    feeds = {kind: drawn(kind, *CASES[name]) for kind in KINDS}
    return {kind: (feed, expected(feed, CASES[name][-1])) for kind, feed in feeds.items()}


def record(folder, target):
    folder.mkdir(parents=True, exist_ok=True)
    for name, case in CASES.items():
        for kind in ("plugin", "standard"):
            save(form(graph_of(*case), target, kind == "plugin"), folder / f"{name}.{kind}.onnx")
        arrays = {f"{kind} {key}": x for kind, (a, b) in samples(name).items() for key, x in {**a, **b}.items()}
        np.savez_compressed(folder / f"{name}.npz", **arrays)


if __name__ == "__main__":
    record(Path(sys.argv[1]), Target.parse([*sys.argv[2:], "8.5"][0]))
