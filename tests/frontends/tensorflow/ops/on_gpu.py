"""Run the differential cases on a GPU host that has only TensorRT, NumPy and Python 3.10 or later.

python -m tests.frontends.tensorflow.ops.on_gpu record FOLDER --target 8.5     where TensorFlow is
python -m tests.frontends.tensorflow.ops.on_gpu replay FOLDER --jobs 8         where the GPU is; else it only builds
"""

import argparse
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE

from migrate.errors import ConversionError, MigrateError
from migrate.runtime.backends.installed import backend
from migrate.runtime.cuda import find_gpu
from migrate.targets import RTX, Target
from tests.frontends.tensorflow.ops.trials import Trial


def record(folder, pattern, each, target):
    from hypothesis import HealthCheck

    from tests.frontends.tensorflow.ops.drawing import drawers
    from tests.frontends.tensorflow.ops.oracle import explore

    folder.mkdir(parents=True, exist_ok=True)
    for drawer in drawers():
        if re.search(pattern, drawer.name):
            graphs, wanted = [], each * (3 if drawer.siblings <= 2 else 1)
            explore(
                drawer,
                lambda drawn, graphs=graphs: graphs.append(drawn.converted()),
                max_examples=wanted + 1,
                deadline=None,
                database=None,
                suppress_health_check=list(HealthCheck),
            )
            for index, converted in enumerate(graphs[-wanted:]):  # Hypothesis starts with the simplest graph.
                try:
                    converted.trial(target).save(folder / f"{index:03}.{drawer.name}.npz")
                except ConversionError as error:
                    print(drawer.name, "is refused:", " ".join(str(error).split()))


def work():
    """Answer each path that is read with a line. It runs in a process of its own, which TensorRT may take down."""
    for line in sys.stdin:
        trial = Trial.load(line.rstrip("\n"))
        try:
            if (installed := backend().target.name) != trial.target:
                faults = [f"it was recorded for --target {trial.target}, and this is {installed}"]
            else:
                faults = trial.faults_on_the_gpu() if find_gpu() else [] if trial.engine() else ["no engine"]
        except MigrateError as error:
            faults = [str(error)]
        print("=", *(f"{faults[0]} <- {trial.description}" if faults else "").split(), flush=True)


def answers(paths, patience, deadline):
    """Yield each path that is taken from the shared iterator, with its fault. A worker that dies is replaced."""
    command, needs_worker = [sys.executable, "-m", __spec__.name, "work"], True
    while needs_worker:
        needs_worker = False
        with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=subprocess.DEVNULL, text=True) as child:
            while time.time() < deadline and (path := next(paths, None)):
                (timer := threading.Timer(min(patience, deadline - time.time()), child.kill)).start()
                print(path, file=child.stdin, flush=True)
                answer = next((line[1:].strip() for line in child.stdout if line.startswith("=")), None)
                timer.cancel()
                if answer is not None:
                    yield path, answer
                elif time.time() < deadline:
                    yield path, f"the process ended with status {child.wait()}, or took over {patience:g} s"
                    needs_worker = True
                    break


def replay(folder, pattern, jobs, seconds, patience):
    paths, deadline = [p for p in sorted(folder.glob("*.npz")) if re.search(pattern, p.name)], time.time() + seconds
    waiting, done = iter(paths), []

    def supervise(_):
        for path, fault in answers(waiting, patience, deadline):
            done.append((path, fault))
            print(f"{path.stem}: {fault or 'passes'}\n", end="", flush=True)

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(supervise, range(jobs)))
    ran, failed = (
        Counter(path.name.split(".")[1] for path, fault in done if fault or every) for every in (True, False)
    )
    print(f"{getattr(find_gpu(), 'name', 'built, not run')}: {ran.total() - failed.total()} of {ran.total()} pass")
    print(
        f"{len({path.name.split('.')[3] for path, _ in done})} ops; {len(paths) - len(done)} trials left out for time"
    )
    print(", ".join(f"{family} {count - failed[family]}/{count}" for family, count in sorted(ran.items())))
    return int(bool(failed) or not done)


def main():
    if sys.argv[1:2] == ["work"]:
        return work()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["record", "replay"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a pattern for family.function.op")
    parser.add_argument("--each", type=int, default=2, help="graphs to record for each op")
    parser.add_argument("--target", type=Target.parse, default=RTX, help="the TensorRT to record for")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--patience", type=float, default=300, help="seconds for one trial")
    args = parser.parse_args()
    if args.step == "record":
        return record(args.folder, args.only, args.each, args.target)
    return replay(args.folder, args.only, args.jobs, args.seconds, args.patience)


if __name__ == "__main__":
    sys.exit(main())
