"""Engine latency beside the by-hand route and, on TensorRT 8, beside the old UFF engine.

python -m benchmarks.latency FOLDER --real-models DIR                                all steps, on one machine
python -m benchmarks.latency FOLDER --real-models DIR --step prepare --target 8.5    where TensorFlow is
python -m benchmarks.latency FOLDER --step run                                       where the GPU is: build, then time
"""

from __future__ import annotations

import argparse
import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import migrate
from benchmarks import engines, peer, rounds
from benchmarks.cases import CASES, CLASSIC, DETECTORS
from benchmarks.latency_tables import tables
from migrate.errors import ConversionError
from migrate.runtime.backends import installed
from migrate.system.processes import isolated
from migrate.targets import Target


def prepare(name: str, folder: Path, models: Path | None, target: str | None) -> None:
    """Each bundle is made with --finite, which only adds variants. The tables give the gains without them too."""
    is_weak = (Target.parse(target) if target else installed.installed_target()).is_weakly_typed
    if name in DETECTORS:
        from benchmarks.detectors import ssd

        found = ssd(DETECTORS[name], folder, models or Path())
        source, options = found.path, found.options
    else:
        source, options = _with_peers(name, folder, models, is_weak)
    shutil.rmtree(folder / "engines", ignore_errors=True)
    for precision in engines.PRECISIONS:
        migrate.convert(
            source, folder / precision, precision=precision, finite=True, target=target, build=False, **options
        )


def _with_peers(name: str, folder: Path, models: Path | None, is_weak: bool) -> tuple[Path, dict[str, Any]]:
    from benchmarks import old_route

    case = CASES[name]
    graph, outputs = case.graph(folder, models)
    if not (folder / "peer.onnx").exists():
        peer.tf2onnx(graph, {case.input: case.shape}, outputs, folder / "unfolded.onnx", list(case.pins))
        peer.fold(folder / "unfolded.onnx", case.pins)
        (folder / "unfolded.onnx").replace(folder / "peer.onnx")
    if not is_weak:
        peer.to_half(folder / "peer.onnx", folder / "peer-fp16.onnx")
    else:
        try:
            old_route.write(graph, case.input, outputs, folder / "model.uff")
        except old_route.NoUffError as error:
            print(f"{name} has no old engine: {error}")
    return graph, {"inputs": {case.input: case.shape}, "outputs": outputs, "pins": case.pins, "data": case.samples()}


def build(folder: Path, runs: int) -> None:
    """Each precision starts from the timings of the one before it. After a crash, the next engine is built."""
    for precision, tf32 in itertools.product(engines.PRECISIONS, (False, True)):
        known = -1
        while known < (known := len(engines.results(folder))):
            try:
                isolated("building", engines.build_all, folder, precision, runs, tf32)
                break
            except ConversionError as error:
                print(folder.name, error, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--step", choices=["prepare", "run", "time"], help="`time` takes the engines that there are")
    parser.add_argument(
        "--real-models", dest="models", type=Path, help="has NAME/model.pb for each trained graph, and the SSDs' dump"
    )
    parser.add_argument("--target", help="by default the installed TensorRT")
    parser.add_argument("--only", nargs="+", choices=[*CASES, *DETECTORS])
    parser.add_argument("--runs", type=int, default=100, help="validating runs on each sample")
    parser.add_argument("--jobs", type=int, default=1, help="models that are built at once, which can disturb builders")
    args = parser.parse_args()
    root = args.folder.resolve()
    if args.step in (None, "prepare"):
        is_rtx = (Target.parse(args.target) if args.target else installed.installed_target()).is_rtx
        for name in args.only or (CASES if is_rtx else CLASSIC):
            print(f"Preparing {name}", flush=True)
            isolated("preparing", prepare, name, root / name, args.models, args.target)
    if args.step == "prepare":
        return
    machine = installed.machine()
    if machine.gpu is None:
        raise SystemExit(f"There is no GPU here. Copy {args.folder} to one, and use --step run.")
    folders = [root / name for name in args.only or [*CASES, *DETECTORS] if (root / name / "auto").is_dir()]
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(lambda folder: build(folder, args.runs), folders if args.step != "time" else ()))
    rows = rounds.measure(folders)
    results = {"format_version": 2, "gpu": machine.gpu, "library": machine.library, "models": rows}
    (root / "latency.json").write_text(json.dumps(results))
    print(f"{machine.gpu}, {machine.library}\n\n{tables(root, rows)}")


if __name__ == "__main__":
    from benchmarks import latency  # Child processes find the functions under the module's own name.

    latency.main()
