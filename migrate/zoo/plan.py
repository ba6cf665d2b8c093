"""Turn what the user names into a list of jobs."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from migrate.errors import InputError
from migrate.options import Options
from migrate.zoo import archives, discover, manifest
from migrate.zoo.jobs import Job

TIMEOUT = 3600.0


def root_of(zoo: Path) -> Path:
    return zoo if zoo.is_dir() else zoo.parent


def is_listed(zoo: Path) -> bool:
    return not zoo.is_dir()


def plan(zoo: Path, output: Path | None, given: dict[str, Any], note: Callable[[str], None]) -> list[Job]:
    """List the jobs. `given` overrides a manifest's defaults, and a model's own options override both."""
    if not zoo.exists():
        raise InputError(f"{zoo} does not exist.", "Name a folder of models, or a manifest.")
    if zoo.is_dir():
        jobs = discover.find_jobs(zoo, output, note)
    elif archives.is_archive(zoo):
        jobs = [Job(discover.name_for(zoo, zoo.parent), zoo)]
    elif zoo.suffix.lower() in (*manifest.SUFFIXES, ".txt"):
        return _from_manifest(zoo, given)
    else:
        raise InputError(
            f"{zoo} is no folder, archive or manifest (.yaml, .toml or .csv).",
            "Save a spreadsheet as CSV. For one model, use `trt-migrate convert`.",
        )
    return [_with_settings(job, dict(given)) for job in jobs]


def _from_manifest(path: Path, given: dict[str, Any]) -> list[Job]:
    jobs = []
    for values, line in manifest.read(path, given):
        model = Path(os.path.abspath(values.pop("model")))
        name = values.pop("name", None) or discover.name_for(model, path.parent)
        try:
            job = Job(name, model, values.pop("member", None), discover.is_bundle(model))
            if job.member is not None and not archives.SUFFIX.search(model.name):
                raise InputError(f"`member` is for archives, and {model.name} is none.")
            jobs.append(_with_settings(job, values))
        except InputError as error:
            raise InputError(f"{path}, line {line()}: {error}") from None
    return jobs


def _with_settings(job: Job, values: dict[str, Any]) -> Job:
    job.timeout, job.memory = values.pop("timeout", TIMEOUT), values.pop("memory", None)
    if not job.is_bundle and Options(**values).plugins and not values.get("allow_code"):
        raise InputError("a plugin library is code.", "If you trust it, pass --allow-code.")
    if job.is_bundle and not values.get("build", True):
        raise InputError(f"{job.path} is a bundle already, so --no-build leaves nothing to do.")
    # An option that is written out at its default is the same work as one that is left out.
    job.options = {key: value for key, value in values.items() if value != getattr(Options, key)}
    return job
