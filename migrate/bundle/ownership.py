"""Tell the files that trt-migrate wrote into a folder from those of the user. Only the former may be replaced."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from migrate.bundle.folder import ENGINE, ONNX, PAGE, REPORT, STATE, WEIGHTS
from migrate.errors import InputError

WORK_FOLDER = re.compile(r"\.(.*\.)?partial-\w{8}")
SUBFOLDERS = ("samples", "sequence", "diagnosis")
DIAGNOSIS_RESULTS = ("diagnosis.json", "diagnosis.html")
INDEX = "index.json"


class OccupiedError(InputError):
    """The output would replace something that must stay."""


def entries(folder: Path) -> set[str]:
    """List the files, links and empty folders below a folder, without the work folders. No link is followed."""
    found = set()
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.is_symlink() or not path.is_dir():
            found.add(path.name)
        elif not WORK_FOLDER.fullmatch(path.name):
            inner = entries(path) if os.access(path, os.R_OK | os.X_OK) else set()
            found |= _below(path.name, inner) if inner or path.name in SUBFOLDERS else {path.name}
    return found


def record(folder: Path) -> dict[str, Any]:
    """Read a bundle's report as plain JSON. It is empty if the folder is no bundle."""
    return _read(folder / REPORT, "verdict")


def of_bundle(folder: Path) -> set[str]:
    """List the files of a bundle, and those that `diagnose` has added to it."""
    if report := record(folder):
        with suppress(KeyError, TypeError):
            return set(report.get("files") or _named(folder, report)) | _below("diagnosis", of_diagnosis(folder))
    return set()


def of_diagnosis(bundle: Path) -> set[str]:
    """List the files in a bundle's folder `diagnosis`. Each part of it has a record of its own."""
    folder = bundle / "diagnosis"
    found = set(DIAGNOSIS_RESULTS if _read(folder / DIAGNOSIS_RESULTS[0], "points") else ())
    for piece in folder.glob("minimal*"):
        if re.fullmatch(r"minimal(\.failed(-\d+)?)?", piece.name) and not piece.is_symlink():
            found |= _below(piece.name, of_bundle(piece))
    return found | _below("reference", of_reference(folder / "reference"))


def of_reference(folder: Path) -> set[str]:
    """List the files with the inner values that `diagnose` stored."""
    index = _read(folder / INDEX, "anchors")
    return {INDEX, *(Path(name).name for name in index["anchors"])} if index else set()


def _named(folder: Path, report: dict[str, Any]) -> list[str]:
    """Derive the list for a report without `files`."""
    names = [REPORT, PAGE, ONNX, WEIGHTS, *report.get("samples", ()), *report.get("sequence", ())]
    names += [candidate["file"] for candidate in report.get("candidates", ())]
    names += [ENGINE] if report.get("engine") else []
    names += [STATE] if report.get("state") else []
    with suppress(OSError), (folder / "trtexec.sh").open("rb") as script:  # A kept plugin brings it without a target.
        if re.match(rb"#!/bin/sh\n# Build with .*python3 check\.py", script.read(300)):
            names += ["check.py", "trtexec.sh"]
    return names


def _read(path: Path, key: str) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        content = json.loads(path.read_bytes()) if path.is_file() else None
        if isinstance(content, dict) and {"format_version", key} <= content.keys():
            return content
    return {}


def _below(folder: str, names: set[str]) -> set[str]:
    return {f"{folder}/{name}" for name in names}


def require_replaceable(folder: Path) -> None:
    """Refuse a folder that holds anything but a bundle: a file left beside a new model would seem to belong to it."""
    if folder.exists() and not folder.is_dir():
        raise OccupiedError(f"the output {folder} is a file.", "Name a new folder with -o.")
    if foreign := sorted(entries(folder) - of_bundle(folder)):
        raise OccupiedError(
            f"the output folder {folder} holds other files ({', '.join(foreign[:3])}{', ...' * (len(foreign) > 3)}).",
            "A bundle replaces its whole folder. Name a new or empty one with -o, or move those files.",
        )


def require_same_model(folder: Path, model: Mapping[str, str]) -> None:
    """Refuse a folder that the user did not name, if its bundle comes from another path and other content."""
    earlier = record(folder).get("model")
    if not isinstance(earlier, dict) or not earlier or earlier.get("sha256") == model.get("sha256"):
        return
    if "path" in earlier and "path" in model and os.path.realpath(earlier["path"]) == os.path.realpath(model["path"]):
        return
    raise OccupiedError(
        f"{folder} is the bundle of another model, {earlier.get('path') or earlier.get('name')}.",
        "Name a new folder with -o. To replace that bundle, delete it first.",
    )


def spare_name(path: Path) -> Path:
    """Give the name under which a user's file is kept when an output needs its place."""
    number = 0
    while os.path.lexists(spare := path.with_name(f"{path.name}.old{number or ''}")):
        number += 1
    return spare
