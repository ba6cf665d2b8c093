"""What whole commands take, from the start of Python to its exit, and how large their bundles are.

python -m benchmarks.commands FOLDER --real-models DIR
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.cases import CASES, Case
from migrate.system.processes import isolated

OPENPOSE = replace(CASES["openpose_v2_small"], shape=(1, 368, 432, 3))


def seconds(commands: list[list[str]], rounds: int) -> list[float]:
    """Run Python modules in alternation, and return each one's median."""

    def once(words: list[str]) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", *words], check=True, capture_output=True)
        return time.perf_counter() - start

    return list(map(statistics.median, zip(*(list(map(once, commands)) for _ in range(rounds)), strict=True)))


def conversions(case: Case, graph: Path, outputs: list[str], *flags: str) -> list[list[str]]:
    """Return the commands for fp32 and fp16."""
    words = ["migrate", "convert", str(graph), f"--input={case.input}={'x'.join(map(str, case.shape))}", *flags]
    words += [f"--output={name}" for name in outputs] + [f"--set={k}={str(v).lower()}" for k, v in case.pins.items()]
    return [[*words, "--precision", name, "-o", str(graph.with_name(name))] for name in ("fp32", "fp16")]


def beside_tf2onnx(folder: Path, real_models: Path, rounds: int) -> None:
    graph, outputs = isolated("preparing", OPENPOSE.graph, folder, real_models)
    peer = ["tf2onnx.convert", f"--graphdef={graph}", "--opset=17", f"--output={folder / 'peer.onnx'}"]
    peer += [f"--inputs={OPENPOSE.input}{list(OPENPOSE.shape)}".replace(" ", ""), f"--outputs={','.join(outputs)}"]
    theirs, fp32, fp16 = seconds([peer, *conversions(OPENPOSE, graph, outputs)], rounds)
    print(f"OpenPose, without data: tf2onnx {theirs:.1f} s, fp32 {fp32:.1f} s, fp16 {fp16:.1f} s\n", flush=True)


def by_precision(case: Case, folder: Path, real_models: Path) -> None:
    graph, outputs = isolated("preparing", case.graph, folder, real_models)
    (folder / "data").mkdir(exist_ok=True)
    for index, sample in enumerate(case.samples()):
        np.save(folder / "data" / f"{index}.npy", sample)
    fp32, fp16 = seconds(conversions(case, graph, outputs, f"--data={folder / 'data'}"), 1)
    size = sum(path.stat().st_size for path in (folder / "fp32").iterdir() if path.suffix in (".onnx", ".delta"))
    print(
        f"| {case.name} | {fp32:.1f} | {fp16:.1f} | {fp16 / fp32:.1f} | {size / graph.stat().st_size:.2f} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--real-models", type=Path, required=True, help="holds NAME/model.pb for each trained graph")
    parser.add_argument("--only", nargs="*", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3, help="beside tf2onnx")
    args = parser.parse_args()
    folder, real_models = args.folder.resolve(), args.real_models.resolve()
    if args.rounds:
        beside_tf2onnx(folder / "openpose_1", real_models, args.rounds)
    print("| Model | fp32, s | fp16, s | Ratio | fp32 model files over the source |\n|---|---|---|---|---|")
    for name in args.only:
        by_precision(CASES[name], folder / name, real_models)


if __name__ == "__main__":
    main()
