"""Find the models in a folder tree or an archive, from the files' names and first bytes."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from migrate.bundle.folder import ONNX, REPORT
from migrate.errors import InputError
from migrate.frontends.detect import MODEL_SUFFIXES, decode, latest_checkpoint
from migrate.zoo import archives, unread
from migrate.zoo.jobs import FAILED, Job
from migrate.zoo.ledger import STATE, Fingerprints

HEAD = 512
BINARY_GRAPH = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\n[\x01-\x7f][\w./-]+\x12[\x01-\x3f][A-Z]\w+[\x1a\"*\n]")
TEXT_GRAPH = re.compile(r"(\s*#.*\n)*\s*(node|graphs)\s*:?\s*[{<]|version: \d+\s+descriptor_core_version")
PLAIN_NAMES = re.compile(r"model|graph|frozen(_(inference_)?(graph|model))?|saved_model|checkpoint|model\.ckpt(-\d+)?")
Note = Callable[[str], None]


def find_jobs(root: Path, output: Path | None, note: Note) -> list[Job]:
    """List the tree's models and archives or, if it has none, its bundles."""
    files: dict[PurePosixPath, bytes] = {}
    packed, bundles, seen = [], [], set()

    def unreadable(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.", "Check its permissions, or move it away.")

    for top, folders, names in os.walk(root, onerror=unreadable, followlinks=True):
        here, real = Path(top), Path(top).resolve()
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        is_output = here != root and real == output
        if real in seen or is_output or (REPORT in names and is_bundle(here)):
            if real not in seen and not is_output and not FAILED.search(here.name):
                bundles.append(here)
            folders.clear()
        elif not (here / STATE).is_dir():
            for path in (here / name for name in sorted(names) if not name.startswith(".")):
                if archives.is_archive(path):
                    packed.append(path)
                else:
                    files[PurePosixPath(path.relative_to(root))] = _head(path)
        seen.add(real)
    paths = sorted([*(root / found for found in choose(files, False, note)), *packed])
    if paths and bundles:
        note(f"{len(bundles)} bundle(s) among the models are left alone. To build them, name a folder of bundles only.")
    if not paths:
        names = ["-".join(path.relative_to(root).parts) or root.name for path in bundles]
        return [Job(name, path, is_bundle=True) for name, path in zip(names, bundles, strict=True)]
    return [Job(name_for(path, root), path) for path in paths]


def is_bundle(folder: Path) -> bool:
    """Tell whether the folder is a bundle. One whose report is damaged counts too, so that its job can say so."""
    has_parts = all(os.path.exists(folder / name) for name in (REPORT, ONNX, "samples"))
    return has_parts or b'"format_version"' in _head(folder / REPORT)


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") if path.is_file() else open(os.devnull, "rb") as file:
            return file.read(HEAD)
    except OSError:  # If its name says that it is a model, its job reports this.
        return b""


def choose(files: Mapping[PurePosixPath, bytes], packed: bool, note: Note) -> list[PurePosixPath]:
    """Pick the models among these files. Of several formats of one model, only the frozen graph is taken."""
    saved = {path.parent for path in files if path.name in ("saved_model.pb", "saved_model.pbtxt")}
    by_folder = defaultdict(list)
    for path in files:
        inside = any(parent.name in ("variables", "assets") and parent.parent in saved for parent in path.parents)
        is_part = path.parent in saved and re.fullmatch(r"(saved_model|keras_metadata|fingerprint)\.pb\w*", path.name)
        if not inside and not is_part and not path.name.startswith(".") and "__MACOSX" not in path.parts:
            by_folder[path.parent].append(path)
    found, unused = set(saved), []
    for folder, paths in by_folder.items():
        whole = [p for p in paths if _is_whole_model(p, files[p])]
        texts = [p for p in paths if p not in whole and TEXT_GRAPH.match(decode(files[p]))]
        metas = [p for p in paths if p.suffix == ".meta" and (p.with_suffix(".index") in files or b"\0" in files[p])]
        is_release = packed or folder / "pipeline.config" in files
        spare = [p for p in (*texts, *metas) if any(is_release or _same_model(p, other) for other in whole)]
        spare += [p for p in texts if metas and p not in spare]  # Training writes its graph beside the checkpoints.
        if folder / "frozen_inference_graph.pb" in files and folder / "saved_model" in saved:
            spare.append(folder / "saved_model")
        metas = [p for p in metas if p not in spare]
        if len(metas) > 1 and folder / "checkpoint" in files:
            latest = folder / f"{latest_checkpoint(files[folder / 'checkpoint'])}.meta"
            spare += [p for p in metas if latest in metas and p != latest]
        unused += sorted(set(paths) - {*whole, *texts, *metas, *spare})
        found = (found | {*whole, *texts, *metas}) - set(spare)
        if spare:
            note(f"Left out as other formats of a model that is converted: {', '.join(map(str, spare))}.")
    for text in unread.notes(files, unused):
        note(text)
    return sorted(found)


def _is_whole_model(path: PurePosixPath, head: bytes) -> bool:
    """Count a file with a model's suffix whatever it holds, so that a damaged one is reported and not overlooked."""
    if path.name.lower().endswith(".weights.h5"):
        return False
    return path.suffix.lower() in MODEL_SUFFIXES or (path.suffix != ".meta" and BINARY_GRAPH.match(head) is not None)


def _same_model(a: PurePosixPath, b: PurePosixPath) -> bool:
    first, second = (re.sub(r"(\.ckpt(-\d+)?|[_-](frozen|eval))$|^frozen_", "", path.stem) for path in (a, b))
    return first == second


def name_for(path: Path, root: Path) -> str:
    """Name a model after its path below the root, without the parts that say nothing."""
    parts = list(path.relative_to(root).parts if path.is_relative_to(root) else path.parts[-2:])
    if parts and not path.is_dir():
        parts[-1] = archives.SUFFIX.sub("", parts[-1]) if archives.SUFFIX.search(path.name) else path.stem
    return _joined(parts) or (parts[-1] if parts else root.name)


def _joined(parts: Iterable[str]) -> str:
    return "-".join(dict.fromkeys(part for part in parts if not PLAIN_NAMES.fullmatch(part)))


def open_archives(jobs: list[Job], most_bytes: int, prints: Fingerprints, note: Note, listed: bool) -> list[Job]:
    """Make a job for each model in each archive. One that cannot be read stays as it is, and its job says why.

    An archive without a model is a failure only if the user `listed` it.
    """
    opened = []
    for job in jobs:
        if job.member is not None or not archives.is_archive(job.path):
            opened.append(job)
            continue
        try:
            members, notes = prints.remembered(job.path, "contents", lambda path: list_models(path, most_bytes))
        except (InputError, OSError):
            opened.append(job)
            continue
        for text in notes:
            note(f"{job.path.name}: {text}")
        if not members and not listed:
            note(f"{job.path.name} holds no model.")
            continue
        top = os.path.commonpath(members) if members else ""
        for member in members or [None]:
            inner = PurePosixPath(member).relative_to(top) if len(members) > 1 else PurePosixPath()
            suffix = _joined([*inner.parent.parts, inner.stem]) or inner.stem
            opened.append(replace(job, name=f"{job.name}-{suffix}" if suffix else job.name, member=member))
    return opened


def list_models(archive: Path, most_bytes: int) -> tuple[list[str], list[str]]:
    notes: list[str] = []
    heads = archives.read(archive, most_bytes, lambda _, file: file.read(HEAD))
    return list(map(str, choose(heads, True, notes.append))), notes
