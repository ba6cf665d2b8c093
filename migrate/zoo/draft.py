"""`batch --init`: write a manifest from what `inspect` deduces for each model."""

from __future__ import annotations

import csv
import io
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import yaml

from migrate.errors import InputError
from migrate.events import Progress
from migrate.versions import require_converter
from migrate.zoo import discover, ledger, machine, manifest, plan, settings
from migrate.zoo.jobs import Job, assign_folders
from migrate.zoo.pool import Pool
from migrate.zoo.run import MAX_UNPACKED, read_defaults
from migrate.zoo.steps import Step
from migrate.zoo.summary import spreadsheet_text

Entry = dict[str, Any]


def write_manifest(
    zoo: str | os.PathLike[str],
    path: str | os.PathLike[str] | None = None,
    *,
    jobs: int | None = None,
    max_unpacked: int | str = MAX_UNPACKED,
    allow_code: bool = False,
    progress: Progress | None = None,
    **defaults: Any,
) -> Path:
    """List the models of a folder tree or an archive with their likely inputs and outputs, for you to edit.

    The suffix of `path` chooses YAML, TOML or CSV; the default is NAME.yaml. The other arguments are those of `batch`.
    """
    source, tell = Path(os.path.abspath(zoo)), progress or (lambda kind, text: None)
    target = Path(f"{source.name.partition('.')[0] or 'zoo'}.yaml" if path is None else path)
    target = target if target.suffix.lower() in manifest.SUFFIXES else target / "manifest.yaml"
    _require_new(target)
    if source.is_file() and source.suffix.lower() in manifest.SUFFIXES:
        raise InputError(f"{zoo} is a manifest already.", "Give --init a folder of models, or an archive.")
    given, most_unpacked = read_defaults(defaults, allow_code, jobs), settings.size(max_unpacked)

    def note(text: str) -> None:
        tell("note", text)

    found = [job for job in plan.plan(source, None, given, note) if not job.is_bundle]
    found = discover.open_archives(found, most_unpacked, ledger.Fingerprints(), note, plan.is_listed(source))
    if not found:
        raise InputError(f"there is no model in {zoo}.", "Check the path.")
    assign_folders(found, plan.root_of(source))
    require_converter()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory() as scratch,
            ThreadPoolExecutor(jobs or machine.default_jobs(None)) as threads,
            closing(Pool()) as pool,
        ):
            steps = [Step("convert", job, Path(scratch), "", job.timeout or 0, most_unpacked) for job in found]
            entries: list[Entry] = []
            for job, seen in zip(found, threads.map(pool.inspect, steps), strict=True):
                tell("stage", f"Inspected {len(entries) + 1} of {len(found)}: {job.name}")
                entries.append(_entry(job, seen, target.resolve().parent))
        shared = {key: _typed(key, value, target) for key, value in defaults.items() if value is not None}
        form = manifest.SUFFIXES[target.suffix.lower()]
        text = {"yaml": _yaml, "toml": _toml, "csv": _csv}[form](shared, entries)
        _require_new(target)
        ledger.write_whole(target, text, "utf-8-sig" if form == "csv" else "utf-8")
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}.", "Check its folder.") from error
    return target


def _require_new(target: Path) -> None:
    if os.path.lexists(target):
        raise InputError(f"{target} exists already.", "Name a new file with -o.")


def _typed(key: str, value: Any, target: Path) -> Any:
    if settings.plain_key(key) in ("data", "reference"):
        return os.path.relpath(value, target.resolve().parent)
    return list(value) if isinstance(value, tuple) else value


def _entry(job: Job, seen: dict[str, Any] | str, base: Path) -> Entry:
    entry: Entry = {"name": job.name, "model": os.path.relpath(job.path, base), "member": job.member}
    if isinstance(seen, str):
        notes = [f"It cannot be read: {seen}"]
    else:
        entry["inputs"] = {spec["name"]: "x".join(map(str, spec["opt_shape"])) or "[]" for spec in seen["inputs"]}
        entry["outputs"] = [spec["name"] for spec in seen["outputs"]]
        entry["set"] = seen["pins"]
        notes = [f"It will not convert as it is: {seen['problem']}"] if seen["problem"] else []
        if seen["remedy"]:
            notes = [f"The whole model will not convert: {seen['problem']} {seen['remedy']}, keep this entry."]
        notes += [text for text in seen["notes"] if "is a guess" in text]
    entry["note"] = " ".join(" ".join(notes).split())
    return {key: value for key, value in entry.items() if value}


def _yaml(defaults: Entry, entries: list[Entry]) -> str:
    content = {"version": manifest.FORMAT_VERSION, "defaults": defaults, "models": entries}
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=120)


def _toml(defaults: Entry, entries: list[Entry]) -> str:
    def value(item: Any) -> str:
        if isinstance(item, dict):
            return "{ " + ", ".join(f"{value(key)} = {value(inner)}" for key, inner in item.items()) + " }"
        return json.dumps(item, ensure_ascii=False).replace("\x7f", "\\u007f")

    tables = [("[defaults]", defaults), *(("[[models]]", entry) for entry in entries)]
    blocks = ["\n".join([title, *(f"{key} = {value(item)}" for key, item in table.items())]) for title, table in tables]
    return "\n\n".join([f"version = {manifest.FORMAT_VERSION}", *blocks]) + "\n"


def _csv(defaults: Entry, entries: list[Entry]) -> str:
    def cell(key: str, item: Any) -> Any:
        if isinstance(item, dict):
            item = " ".join(f"{name}={json.dumps(v) if key == 'set' else v}" for name, v in item.items())
        return spreadsheet_text(" ".join(map(str, item)) if isinstance(item, list) else item)

    rows = [*([{"model": "defaults", **defaults}] if defaults else []), *entries]
    columns = dict.fromkeys(["name", "model", "inputs", "outputs", *(key for row in rows for key in row)])
    writer = csv.DictWriter(content := io.StringIO(), list(columns))
    writer.writeheader()
    writer.writerows({key: cell(key, item) for key, item in row.items()} for row in rows)
    return content.getvalue()
