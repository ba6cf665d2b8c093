"""COCO's average precision of boxes, for all areas and up to 100 detections of a class in an image.

pycocotools keeps every detection in memory, and cannot weigh images for a bootstrap. The tests hold this to its values.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from migrate.evaluation.tasks.boxes import overlaps

THRESHOLDS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
MOST_DETECTIONS = 100
BITS = 1 << np.arange(len(THRESHOLDS))
RECORD = np.dtype([("sample", "u4"), ("score", "f4"), ("right", "u2"), ("ignored", "u2")])
"""The last two have a bit for each threshold."""


def matched(sample: int, found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Judge one class's detections in one image, the strongest first. `truth` ends in a column that marks crowds."""
    found, crowds = found[:MOST_DETECTIONS], truth[:, 5] > 0
    records = np.zeros(len(found), RECORD)
    records["sample"], records["score"] = sample, found[:, 5]
    ious, free = overlaps(found, truth, crowds), np.tile(~crowds, (len(THRESHOLDS), 1))
    for row in np.flatnonzero(ious.max(1, initial=0) >= THRESHOLDS[0]):
        fits = ious[row] >= THRESHOLDS[:, None]
        is_right = (fits & free).any(1)
        best = len(truth) - 1 - np.where(fits & free, ious[row], 0)[:, ::-1].argmax(1)  # The last among equals.
        free[is_right, best[is_right]] = False
        records["right"][row], records["ignored"][row] = BITS @ is_right, BITS @ ((fits & crowds).any(1) & ~is_right)
    records["ignored"] |= np.where(found[:, 3] * found[:, 4] < 0, ~records["right"], 0)  # No range has that area.
    return records


class Ledger:
    """One model's judged detections, in a file for each category."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder

    def add(self, category: int, records: np.ndarray) -> None:
        with open(f"{self._folder}/{category}", "ab") as file:
            file.write(records.tobytes())

    def precisions(self, category: int, wanted: np.ndarray, replicates: Iterable[np.ndarray]) -> np.ndarray:
        """Return the average precision by replicate and threshold. `wanted` has the sample of each box to find."""
        file = self._folder / str(category)
        records = np.fromfile(file, RECORD) if file.exists() else np.zeros(0, RECORD)
        records = records[np.argsort(-records["score"], kind="stable")]
        places = np.flatnonzero(records["right"] | records["ignored"])  # Elsewhere the precision only falls.
        right, ignored = ((records[name][places] & BITS[:, None]) > 0 for name in ("right", "ignored"))
        samples, results = records["sample"].copy(), []
        for weights in replicates:
            if not (total := int(weights[wanted].sum())):
                results.append(np.full(len(THRESHOLDS), np.nan))
                continue
            counts = weights[samples]
            judged, row = counts.cumsum(dtype=np.int32)[places], []
            for is_right, is_ignored in zip(right, ignored, strict=True):
                hits, passed_over = (
                    (counts[places] * flags).cumsum(dtype=np.int32) for flags in (is_right, is_ignored)
                )
                curve = np.append(hits / np.maximum(judged - passed_over, 1), 0)
                row.append(np.maximum.accumulate(curve[::-1])[::-1][np.searchsorted(hits / total, RECALLS)].mean())
            results.append(np.array(row))
        return np.array(results)
