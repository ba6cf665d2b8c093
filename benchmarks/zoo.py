"""`batch` beside a shell loop over `convert`, and its memory over many models.

python -m benchmarks.zoo FOLDER --manifest MANIFEST     the models of a manifest, both ways
python -m benchmarks.zoo FOLDER --tiny 1000             that many small models
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from benchmarks.conversion import write_stack
from migrate.zoo import plan
from migrate.zoo.jobs import Job

COMMAND = [sys.executable, "-m", "migrate"]


def timed(commands: Sequence[Sequence[str | Path]]) -> tuple[float, int]:
    """The seconds that the commands take one after another, and how many of them failed."""
    start = time.perf_counter()
    failed = sum(subprocess.run(command, capture_output=True, check=False).returncode != 0 for command in commands)
    return time.perf_counter() - start, failed


def convert_command(job: Job, folder: Path) -> list[str | Path]:
    options, words = job.options, [*COMMAND, "convert", str(job.path), "-o", str(folder / job.name)]
    words += [f"--input={name}{f'={shape}' if shape else ''}" for name, shape in options.get("inputs", {}).items()]
    words += [f"--set={name}={json.dumps(value)}" for name, value in options.get("pins", {}).items()]
    words += [f"--output={name}" for name in options.get("outputs", [])]
    return [*words, *([f"--data={options['data']}"] if "data" in options else [])]


def against_a_loop(manifest: Path, folder: Path) -> None:
    jobs = plan.plan(manifest.resolve(), None, {}, print)
    command = [*COMMAND, "batch", str(manifest), "-o", str(folder / "batch"), "-j", "2"]
    (first, status), (again, _) = timed([command]), timed([command])
    loop, failed = timed([convert_command(job, folder / "loop") for job in jobs])
    print(f"{len(jobs)} models. The loop: {loop:.1f} s, {failed} failed.")
    print(f"batch -j 2: {first:.1f} s, {loop / first:.1f} times faster, {'some' if status else '0'} failed.")
    print(f"batch again: {again:.1f} s.")


def many_models(count: int, folder: Path) -> None:
    (zoo := folder / "tiny").mkdir(parents=True)
    write_stack(zoo / "0.pb", 1, 4)
    for number in range(1, count):
        shutil.copyfile(zoo / "0.pb", zoo / f"{number}.pb")
    start, sizes = time.perf_counter(), []
    with psutil.Popen([*COMMAND, "batch", zoo, "-o", folder / "batch", "--no-build"], stderr=subprocess.PIPE) as run:
        for line in run.stderr:
            if line.startswith(b"[") and len(sizes) < count - 1:
                sizes.append(sum(process.memory_info().rss for process in (run, *run.children())) / 2**20)
    print(f"{count} models in {time.perf_counter() - start:.0f} s, exit status {run.returncode}.")
    print("The parent's MiB, by tenths of the run:", *(f"{size:.1f}" for size in sizes[count // 20 :: count // 10]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="must not exist yet")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--manifest", type=Path)
    what.add_argument("--tiny", type=int, metavar="COUNT")
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists, and batch would reuse what is in it")
    against_a_loop(args.manifest, args.folder) if args.manifest else many_models(args.tiny, args.folder)


if __name__ == "__main__":
    main()
