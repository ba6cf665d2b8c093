"""Run the differential cases on a GPU host that has no TensorFlow.

python -m tests.frontends.tensorflow.ops.on_gpu record FOLDER --each 4     where TensorFlow is
python -m tests.frontends.tensorflow.ops.on_gpu replay FOLDER --jobs 8     where the GPU is; else it only builds
"""

import argparse
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from migrate.errors import MigrateError
from migrate.runtime.cuda import find_gpu
from tests.frontends.tensorflow.ops.trials import Trial


def record(folder, pattern, each):
    from hypothesis import HealthCheck

    from tests.frontends.tensorflow.ops.drawing import drawers
    from tests.frontends.tensorflow.ops.oracle import explore

    folder.mkdir(parents=True, exist_ok=True)
    for drawer in drawers():
        if re.search(pattern, drawer.name):
            trials, wanted = [], each * (3 if drawer.siblings <= 2 else 1)
            explore(
                drawer,
                lambda drawn, trials=trials: trials.append(drawn.trial()),
                max_examples=wanted + 1,
                deadline=None,
                database=None,
                suppress_health_check=list(HealthCheck),
            )
            for index, trial in enumerate(trials[-wanted:]):  # Hypothesis starts with the simplest graph.
                trial.save(folder / f"{index:03}.{drawer.name}.npz")


def work(paths, deadline):
    """Print a line for each trial. It runs in a process of its own, which TensorRT may take down."""
    for path in paths:
        if time.time() > deadline:
            return
        trial = Trial.load(path)
        try:
            faults = trial.faults_on_the_gpu() if find_gpu() else [] if trial.engine() else ["no engine"]
        except MigrateError as error:
            faults = [" ".join(str(error).split())]
        print("=", f"{faults[0]} <- {trial.description}" if faults else "", flush=True)


def replay(folder, pattern, jobs, seconds):
    paths, deadline = [p for p in sorted(folder.glob("*.npz")) if re.search(pattern, p.name)], time.time() + seconds

    def supervise(share):
        outcomes = []
        while len(outcomes) < len(share) and time.time() < deadline:
            command = [sys.executable, "-m", __spec__.name, "work", str(deadline), *map(str, share[len(outcomes) :])]
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
                try:
                    text = child.communicate(timeout=deadline - time.time() + 5)[0]
                except subprocess.TimeoutExpired:
                    child.kill()
                    text = child.communicate()[0]
            lines = [line[1:].strip() for line in text.splitlines() if line.startswith("=")]
            outcomes += lines
            if child.returncode and len(outcomes) < len(share):
                outcomes.append(f"the process ended with status {child.returncode}")
        return list(zip(share, outcomes, strict=False))

    with ThreadPoolExecutor(jobs) as pool:
        done = sorted(pair for pairs in pool.map(supervise, (paths[i::jobs] for i in range(jobs))) for pair in pairs)
    ran, failed = (
        Counter(path.name.split(".")[1] for path, fault in done if fault or every) for every in (True, False)
    )
    print(f"{getattr(find_gpu(), 'name', 'built, not run')}: {ran.total() - failed.total()} of {ran.total()} pass")
    print(
        f"{len({path.name.split('.')[3] for path, _ in done})} ops; {len(paths) - len(done)} trials left out for time"
    )
    print(", ".join(f"{family} {count - failed[family]}/{count}" for family, count in sorted(ran.items())))
    for path, fault in done:
        if fault:
            print(path.stem, fault)
    return int(bool(failed) or not done)


def main():
    if sys.argv[1:2] == ["work"]:
        return work(sys.argv[3:], float(sys.argv[2]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["record", "replay"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a pattern for family.function.op")
    parser.add_argument("--each", type=int, default=2, help="graphs to record for each op")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=3600)
    args = parser.parse_args()
    if args.step == "record":
        return record(args.folder, args.only, args.each)
    return replay(args.folder, args.only, args.jobs, args.seconds)


if __name__ == "__main__":
    sys.exit(main())
