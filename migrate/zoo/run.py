"""Convert a zoo of models: this is `migrate.batch`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from migrate.bundle import ownership
from migrate.bundle.folder import sha256
from migrate.errors import InputError
from migrate.events import Progress
from migrate.frontends.detect import detect
from migrate.frontends.read import model_files
from migrate.zoo import archives, discover, ledger, machine, plan, settings, summary
from migrate.zoo.jobs import Job, ModelResult, assign_folders
from migrate.zoo.pool import Pool
from migrate.zoo.schedule import Executor, Schedule
from migrate.zoo.summary import BatchResult

MAX_UNPACKED = "20G"


def batch(
    zoo: str | os.PathLike[str],
    output_dir: str | os.PathLike[str] | None = None,
    *,
    jobs: int | None = None,
    retry_failed: bool = False,
    scheduler: str | None = None,
    max_unpacked: int | str = MAX_UNPACKED,
    allow_code: bool = False,
    progress: Progress | None = None,
    watch: Callable[[ModelResult], None] | None = None,
    **defaults: Any,
) -> BatchResult:
    """Convert every model of a zoo, or build every bundle of a folder. A model that fails does not stop the others.

    Args:
        zoo: A folder tree, an archive or a manifest.
        output_dir: Gets a bundle for each model, and the summaries. By default NAME-trt; bundles are built in place.
        jobs: How many models are worked on at once. By default it follows the cores and the memory.
        retry_failed: Try again the models that failed in an earlier run.
        scheduler: The address of a Dask scheduler whose workers do the work.
        max_unpacked: The most that one archive may unpack to.
        allow_code: Let the models run code that is stored in them.
        progress: Called with ("note", text).
        watch: Called whenever a model's state changes.
        defaults: Keys of a manifest, such as `timeout`, `memory` or `precision`, for every model that has none.

    Raises:
        InputError: The zoo, an option or the output folder is wrong.
        ConversionError: The machine or the cluster cannot do the work.
    """
    start, source, notes = time.monotonic(), Path(os.path.abspath(zoo)), []

    def note(text: str) -> None:
        notes.append(text)
        tell(text)

    def tell(text: str) -> None:
        if progress is not None:
            progress("note", text)

    given, most_unpacked = read_defaults(defaults, allow_code, jobs), settings.size(max_unpacked)
    usual = Path(f"{archives.SUFFIX.sub('', source.name) if archives.is_archive(source) else source.stem}-trt")
    output = Path(usual if output_dir is None else output_dir).resolve()
    found = plan.plan(source, output, given, note)
    if not found:
        raise InputError(f"there is no model or bundle in {zoo}.", "Check the path, or list the files in a manifest.")
    if output_dir is None and source.is_dir() and found[0].is_bundle:
        output = source.resolve()
    _check_output(output, found)
    state = output / ledger.STATE
    try:
        (state / "models").mkdir(parents=True, exist_ok=True)
        with ledger.locked(state / "lock", lambda: tell(f"Another run is using {output}. Waiting for it to end.")):
            prints = ledger.Fingerprints(state / "fingerprints.json")
            found = discover.open_archives(found, most_unpacked, prints, note, plan.is_listed(source))
            if not found:
                raise InputError(f"there is no model in {zoo} or its archives.", "Check the path.")
            for text in _place(found, source, output):
                note(text)
            _check_bundles(output, found, output_dir is not None, prints)
            if with_data := sum("data" in job.options and not job.is_bundle for job in found):
                note(
                    f"The bundles of {with_data} model(s) get copies of their data. Share them only as you would that."
                )
            executor, shown = _executor(scheduler, jobs, found, source, output, note), watch or (lambda result: None)
            results = Schedule(found, output, executor, prints, most_unpacked, retry_failed, shown).run()
            result = BatchResult(output, results, notes, round(time.monotonic() - start, 3))
            summary.write(result)
    except OSError as error:
        raise InputError(
            f"cannot write {output}: {error.strerror or error}.",
            "Check its permissions and free space. What is finished is kept.",
        ) from error
    return result


def read_defaults(defaults: dict[str, Any], allow_code: bool, jobs: int | None) -> dict[str, Any]:
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs is {jobs}.", "Give 1 or more.")
    values = dict(
        settings.read(key, list(value) if isinstance(value, tuple) else value)
        for key, value in defaults.items()
        if value is not None
    )
    for key in values.keys() & {"model", "name", "member", "note"}:
        raise InputError(f"{key!r} belongs to one model, and cannot be a default.")
    values = {key: settings.located(value, Path.cwd()) for key, value in values.items()}
    return {**values, "allow_code": allow_code}


def _check_output(output: Path, jobs: list[Job]) -> None:
    for job in jobs:
        inside = job.path.resolve()
        if (inside.is_relative_to(output) and not job.is_bundle) or output.is_relative_to(inside):
            problem = f"the output folder {output} is, holds or is inside {job.path}."
            raise InputError(problem, "Name another with -o. For a single bundle, use `trt-migrate build`.")
    if output.exists() and not output.is_dir():
        raise InputError(f"the output {output} is a file.", "Name a folder with -o.")
    for path in summary.foreign(output):
        raise InputError(f"{path} would be replaced.", "Move it, or name another folder with -o.")


def _check_bundles(output: Path, jobs: list[Job], is_named: bool, prints: ledger.Fingerprints) -> None:
    """Another model's bundle is replaced only if a batch wrote it, into a folder that the user has named."""
    listed = ledger.recall(output / "summary.json").get("models", [])
    sources = {model["bundle"]: model["model"] for model in listed}
    for job in jobs:
        folder = output / job.folder
        is_batchs = ledger.model_file(output, job.folder, "lock").exists()
        if (is_named and is_batchs) or not (earlier := ownership.record(folder).get("model")):
            continue
        if job.is_bundle:
            ownership.require_same_model(folder, ownership.record(job.path).get("model") or earlier)
        elif ledger.STATE in Path(earlier.get("path", "")).parts:  # It was unpacked: only the summary has its source.
            archive = next(filter(archives.is_archive, Path(sources.get(job.folder, "")).parents), None)
            if archive is not None and prints.file(archive) != prints.file(job.path):
                problem = f"{folder} is the bundle of another model, {sources[job.folder]}."
                raise InputError(problem, "Name a new folder with -o. To replace that bundle, delete it first.")
        elif earlier.get("path") != str(job.path):
            ownership.require_same_model(folder, {"path": str(job.path), "sha256": _model_hash(job.path)})


def _model_hash(path: Path) -> str:
    try:
        return sha256(model_files(*detect(path)))
    except (InputError, OSError):
        return ""


def _place(jobs: list[Job], source: Path, output: Path) -> list[str]:
    """Give each job a folder. A bundle that is in the output folder already is built where it is."""
    in_place = [job for job in jobs if job.is_bundle and job.path.resolve().is_relative_to(output)]
    for job in in_place:
        job.folder = str(job.path.resolve().relative_to(output))
    return assign_folders(jobs, plan.root_of(source))


def _executor(
    scheduler: str | None, count: int | None, jobs: list[Job], source: Path, output: Path, note: discover.Note
) -> Executor:
    if scheduler is None:
        limits = sorted(job.memory or machine.USUAL_MEMORY for job in jobs)
        return Pool(count or machine.default_jobs(limits[len(limits) // 2]))
    if count is not None:
        raise InputError("--jobs is for one machine.", "With --scheduler, start workers with the --nthreads you want.")
    try:
        from migrate.zoo.cluster import Cluster
    except ImportError as error:
        raise InputError("--scheduler needs Dask.", "Install it:  pip install 'dask[distributed]'") from error
    return Cluster(scheduler, output, source, not all(job.is_bundle for job in jobs), note)
