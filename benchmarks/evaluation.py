"""Measure the peak memory and the time of `evaluate` at two sizes of a data set:  python -m benchmarks.evaluation

The models are tiny, so that whatever grows with the data shows.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tests.evaluation import sets

PROGRAM = """
import re, sys, migrate
migrate.evaluate(*sys.argv[1:], max_drop=0)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def class_folders(folder: Path, count: int) -> list[Path]:
    sets.class_folders(folder / "set", *sets.striped(count))
    return [sets.classifier(folder / "bundle"), folder / "set"]


def stacked_arrays(folder: Path, count: int) -> list[Path]:
    pixels, labels = sets.striped(count)
    np.savez(folder / "set.npz", x=pixels.repeat(8, 1).repeat(8, 2), y=labels)  # 6 kB a sample
    return [sets.classifier(folder / "bundle"), folder / "set.npz"]


def coco(folder: Path, count: int) -> list[Path]:
    sets.coco_set(folder, count)
    return [sets.detector(folder / "bundle"), folder / "images", folder / "coco.json"]


def masks(folder: Path, count: int) -> list[Path]:
    sets.masked_set(folder, count, (64, 64))
    return [sets.segmenter(folder / "bundle"), folder / "images", folder / "masks"]


def measure(make: Callable[[Path, int], list[Path]], count: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        command, start = [sys.executable, "-c", PROGRAM, *map(str, make(Path(folder), count))], time.perf_counter()
        kibibytes = int(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
        return f"{kibibytes / 1024:.0f} MiB, {time.perf_counter() - start:.0f} s"


if __name__ == "__main__":
    print("| Data | 1,000 samples | 10,000 samples |\n|---|---|---|")
    for kind in (class_folders, stacked_arrays, coco, masks):
        if kind.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(f"| {kind.__name__} | {measure(kind, 1_000)} | {measure(kind, 10_000)} |", flush=True)
