"""What a conversion costs: beside tf2onnx's own command, and as models grow.

python -m benchmarks.conversion FOLDER [--detector frozen_inference_graph.pb]
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import migrate
from benchmarks import peer
from benchmarks.cases import Case

DETECTIONS = [f"{name}:0" for name in ("detection_boxes", "detection_scores", "detection_classes", "num_detections")]
PRELOADED = (
    "migrate.frontends.tensorflow.export.export",
    "migrate.frontends.tensorflow.readers.formats",
    "migrate.frontends.ssd.bindings",
    "migrate.commands.convert",
    "migrate.pipeline.stages",
    "migrate.pipeline.writing",
    "tf2onnx.convert",
    "onnxruntime",
    "scipy.sparse.csgraph",
)
"""Both routes start from the same imports, which are not timed."""


class Cost(NamedTuple):
    seconds: float
    peak: float
    """MiB of the process that converts."""
    growth: float
    """The same without what the imports take."""


def _memory(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _cost(work: Callable[[], object]) -> Cost:
    for module in PRELOADED:
        importlib.import_module(module)
    before, start = _memory("VmRSS"), time.perf_counter()
    work()
    return Cost(time.perf_counter() - start, _memory("VmHWM"), _memory("VmHWM") - before)


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def compare(title: str, rivals: dict[str, Callable[[], object]], rounds: int) -> None:
    """The ratios are those of the second rival to the first."""
    found = [[_in_new_process(_cost, work) for work in rivals.values()] for _ in range(rounds)]
    medians = []
    for name, costs in zip(rivals, zip(*found, strict=True), strict=True):
        medians.append(cost := Cost(*map(statistics.median, zip(*costs, strict=True))))
        span = f"{min(c.seconds for c in costs):.1f} to {max(c.seconds for c in costs):.1f}"
        print(f"| {title} | {name} | {cost.seconds:.2f} ({span}) | {cost.peak:.0f} | {cost.growth:.0f} |")
    print(f"| | ratio | {' | '.join(f'**{b / a:.1f}**' for a, b in zip(*medians, strict=True))} |", flush=True)


def write_stack(path: Path, layers: int, width: int) -> None:
    """Residual dense layers, of six nodes each."""
    import tensorflow.compat.v1 as tf

    rng = np.random.default_rng(0)
    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.float32, [2, width], "x")
        for _ in range(layers):
            w, bias = rng.standard_normal((width, width), np.float32), rng.standard_normal(width, np.float32)
            x += tf.tanh(x @ (w / (width * layers) ** 0.5) + bias / layers)
        tf.identity(x, "y")
    path.write_bytes(graph.as_graph_def().SerializeToString())


def convert(graph: Path, bundle: Path, **options: Any) -> None:
    migrate.convert(graph, bundle, **options)


def against_tf2onnx(
    folder: Path, graph: Path, inputs: dict[str, tuple[int, ...]], outputs: list[str], build: bool
) -> dict[str, Callable[[], object]]:
    return {
        "trt-migrate": partial(convert, graph, folder / "bundle", inputs=inputs, outputs=outputs, build=build),
        "tf2onnx": partial(peer.tf2onnx, graph, inputs, outputs, folder / "peer.onnx"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--detector", type=Path, help="an SSD from the Object Detection API, to convert and build")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    folder, resnet = args.folder.resolve(), Case("resnet50", (1, 224, 224, 3), (-120, 130))
    graph, outputs = _in_new_process(resnet.graph, folder, None)
    print("| Model | Route | Seconds | Peak MiB | Without imports |\n| --- | --- | --- | --- | --- |")
    compare("ResNet-50", against_tf2onnx(folder, graph, {"x:0": resnet.shape}, outputs, False), args.rounds)
    if args.detector:
        inputs: dict[str, tuple[int, ...]] = {"image_tensor:0": (1, 300, 300, 3)}
        compare("SSD, with our build", against_tf2onnx(folder, args.detector, inputs, DETECTIONS, True), 1)
    for title, sizes in (("Nodes", [(200, 16), (2000, 16)]), ("Weights", [(10, 1000), (10, 3163)])):
        rivals: dict[str, Callable[[], object]] = {}
        for layers, width in sizes:
            _in_new_process(write_stack, path := folder / f"{layers}x{width}.pb", layers, width)
            name = f"{6 * layers:,}" if title == "Nodes" else f"{4e-6 * layers * width**2:.0f} MB"
            rivals[name] = partial(convert, path, folder / "bundle", build=False)
        compare(title, rivals, args.rounds)
    times = []
    for _ in range(9):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "migrate", "--help"], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    print(f"\n--help: {statistics.median(times):.2f} s")


if __name__ == "__main__":
    from benchmarks import conversion  # Child processes find the functions under the module's own name.

    conversion.main()
