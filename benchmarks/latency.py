"""Engine latency beside the by-hand route.

python -m benchmarks.latency FOLDER --real-models DIR     both steps, on one machine
python -m benchmarks.latency FOLDER --step prepare        where TensorFlow is
python -m benchmarks.latency FOLDER --step run            where the GPU is
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import migrate
from benchmarks import peer
from benchmarks.cases import CASES, Case
from migrate.bundle.folder import Bundle
from migrate.errors import MigrateError, MismatchError
from migrate.runtime import timing
from migrate.runtime.backends import installed
from migrate.runtime.backends.installed import backend
from migrate.runtime.backends.interface import BuildRequest
from migrate.runtime.gpu_lock import gpu_lock
from migrate.runtime.proof import distinct_results
from migrate.runtime.runner import Runner, loaded
from migrate.system.processes import isolated
from migrate.validation.arrays import Tensors
from migrate.validation.compare import fault

ROUNDS, SECONDS = 7, 0.04
CONTESTS = {"fp32": ("peer-fp32", "fp32"), "fp16": ("peer-fp16", "fp16"), "auto": ("peer-tf32", "auto")}
"""The peer's engine and the product's. TF32 is what TensorRT builds by default."""
Row = dict[str, dict[str, Any]]


def prepare(case: Case, folder: Path, real_models: Path | None) -> None:
    graph, outputs = case.graph(folder, real_models)
    if not (folder / "peer-fp16.onnx").exists():
        peer.tf2onnx(graph, {case.input: case.shape}, outputs, folder / "peer.onnx", list(case.pins))
        peer.fold(folder / "peer.onnx", case.pins)
        peer.to_half(folder / "peer.onnx", folder / "peer-fp16.onnx")
    options: dict[str, Any] = {"inputs": {case.input: case.shape}, "outputs": outputs, "pins": case.pins}
    for precision in CONTESTS:
        migrate.convert(graph, folder / precision, data=case.samples(), precision=precision, build=False, **options)


def _feed(runner: Runner, inputs: Tensors) -> Tensors:
    return {name: inputs[name.removesuffix(":0")] for name in runner.inputs}


def build_peer(folder: Path, name: str, runs: int) -> str | None:
    """Write NAME.engine, and say what is wrong with its values, by the rules that its rival is held to."""
    bundle = Bundle.open(folder / next(ours for theirs, ours in CONTESTS.values() if theirs == name))
    specs = [spec._replace(name=f"{spec.name}:0") for spec in bundle.report.inputs]
    model = folder / f"{name if name == 'peer-fp16' else 'peer'}.onnx"
    plan = backend().build(BuildRequest(model, specs, tf32=name == "peer-tf32"))
    (folder / f"{name}.engine").write_bytes(plan)
    with loaded(backend(), plan) as runner:
        for sample in bundle.samples():
            for results in distinct_results(runner, _feed(runner, sample.inputs), runs):
                got = {key.removesuffix(":0"): value for key, value in results.items()}
                if problem := fault(bundle.report.criteria.compare("engine", got, sample.outputs)):
                    return problem
    return None


def build_one(folder: Path, name: str, runs: int) -> dict[str, Any]:
    try:
        if name not in CONTESTS:
            problem = isolated("building", build_peer, folder, name, runs)
            return {"problem": problem, "built": True, "engine": f"{name}.engine", "tf32": name == "peer-tf32"}
        report = json.loads(migrate.build(folder / name, runs=runs, require_gpu=True).to_json())
    except (MigrateError, OSError) as error:
        return {"problem": " ".join(str(error).split())[:200], "built": isinstance(error, MismatchError)}
    chosen = next((candidate["name"] for candidate in report["candidates"] if candidate["chosen"]), name)
    found = {"engine": f"{name}/model.engine", "tf32": report["engine"]["tf32"], "candidates": report["candidates"]}
    return {"problem": None, "built": True, "chosen": chosen, **found}


_runners: dict[str, Runner] = {}
"""Those of the timing process in which this module runs."""


def load(folder: Path, files: dict[str, str]) -> None:
    inputs = next(Bundle.open(folder / "fp32").samples()).inputs
    with backend().require_gpu().context():
        while _runners:
            _runners.popitem()[1].close()
        for name, file in files.items():
            runner = _runners[name] = Runner(backend(), (folder / file).read_bytes())
            runner.run(_feed(runner, inputs))


def time_round() -> dict[str, float]:
    with (gpu := backend().require_gpu()).context(), gpu_lock(gpu.uuids()[0], exclusive=True):
        return {name: statistics.median(timing.gpu_times(runner, SECONDS)) for name, runner in _runners.items()}


def measure(folders: list[Path], runs: int) -> dict[str, Row]:
    """Engines are built and checked side by side, and timed only when all of that is over.

    They run in alternation, so that a drift of the clocks meets them all. TF32 is a setting of the process, so those
    engines have their own.
    """
    names = [*reversed(CONTESTS), *(theirs for theirs, _ in CONTESTS.values())]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        futures = {(folder, name): pool.submit(build_one, folder, name, runs) for name in names for folder in folders}
        rows = {folder.name: {name: futures[folder, name].result() for name in names} for folder in folders}
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as strict, ProcessPoolExecutor(1, spawn) as loose:
        for folder in folders:
            row, medians = rows[folder.name], defaultdict(list)
            groups = [{n: f["engine"] for n, f in row.items() if f.get("tf32") is tf32} for tf32 in (False, True)]
            for loading in [strict.submit(load, folder, groups[0]), loose.submit(load, folder, groups[1])]:
                loading.result()
            for process in (strict, loose) * ROUNDS:
                for name, median in process.submit(time_round).result().items():
                    medians[name].append(median)
            for name, times in medians.items():
                row[name].update(ms=statistics.median(times), spread=max(times) / min(times) - 1)
    return rows


def table(rows: dict[str, Row]) -> str:
    def cell(found: dict[str, Any]) -> str:
        if "ms" not in found:
            return "refused" if found["built"] else "no engine"
        return f"{found['ms']:.3f}{'*' * bool(found['problem'])}"

    lines = [["Model", *(title for name in CONTESTS for title in (CONTESTS[name][0], name, "gain")), "auto chose"]]
    gains: dict[str, list[float]] = {name: [] for name in CONTESTS}
    for model, row in rows.items():
        lines.append([model])
        for contest, (theirs, ours) in CONTESTS.items():
            if is_pair := "ms" in row[theirs] and "ms" in row[ours]:
                gains[contest].append(row[theirs]["ms"] / row[ours]["ms"])
            lines[-1] += [cell(row[theirs]), cell(row[ours]), f"{gains[contest][-1]:.2f}" if is_pair else ""]
        lines[-1].append(row["auto"].get("chosen", ""))
    means = [f"**{statistics.geometric_mean(g):.2f}** of {len(g)}" if g else "" for g in gains.values()]
    lines.append(["Geometric mean", *(text for mean in means for text in ("", "", mean)), ""])
    lines.insert(1, ["---"] * len(lines[0]))
    spreads = [found["spread"] for row in rows.values() for found in row.values() if "ms" in found] or [0.0]
    notes = [
        f"Milliseconds. Spread over {ROUNDS} rounds: median {statistics.median(spreads):.1%}, most {max(spreads):.1%}.",
        "* timed, though it fails validation.",
        *(f"{m} {n}: {found['problem']}" for m, row in rows.items() for n, found in row.items() if found["problem"]),
    ]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *notes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--step", choices=["prepare", "run"])
    parser.add_argument("--real-models", type=Path, help="holds NAME/model.pb for each trained graph")
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--runs", type=int, default=100, help="validating runs on each sample")
    args = parser.parse_args()
    for name in args.only if args.step != "run" else ():
        print(f"Preparing {name}", flush=True)
        isolated("preparing", prepare, CASES[name], (args.folder / name).resolve(), args.real_models)
    if args.step != "prepare":
        machine = installed.machine()
        if machine.gpu is None:
            raise SystemExit(f"There is no GPU here. Copy {args.folder} to one, and use --step run.")
        rows = measure([args.folder / name for name in args.only], args.runs)
        results = {"format_version": 1, "gpu": machine.gpu, "library": machine.library, "models": rows}
        (args.folder / "latency.json").write_text(json.dumps(results))
        print(f"{machine.gpu}, {machine.library}\n\n{table(rows)}")


if __name__ == "__main__":
    from benchmarks import latency  # Child processes find the functions under the module's own name.

    latency.main()
