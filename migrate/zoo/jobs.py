"""A job says what is to be done for one model, and a result says what came of it."""

from __future__ import annotations

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from migrate.runtime.backends.packages import int8_depends_on_build

SUMMARIES = ("summary.html", "summary.json", "summary.csv", "junit.xml")
FAILED = re.compile(r"\.failed(-\d+)?$")
SUCCESSES = ("validated", "built", "checked")


@dataclass
class Job:
    name: str
    path: Path
    member: str | None = None
    """Where the model is inside the archive `path`."""
    is_bundle: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments of `migrate.convert`."""
    timeout: float | None = None
    memory: int | None = None
    folder: str = ""
    """The name of its bundle in the output folder."""

    @property
    def source(self) -> str:
        return str(self.path) if self.member is None else f"{self.path}/{self.member}"

    def builds_while_converting(self, versions: Mapping[str, str]) -> bool:
        """Tell whether the conversion must know of the build, since that decides which layers become INT8."""
        builds_int8 = self.options.get("precision") == "int8" and self.options.get("build", True)
        return builds_int8 and int8_depends_on_build(versions)


@dataclass(frozen=True)
class ModelResult:
    """One model of a batch. docs/batch.md describes each field."""

    name: str
    model: str
    status: str
    """"validated", "built", "checked", "mismatch" or "failed"; until then "waiting" or "running"."""
    verdict: str = ""
    causes: list[str] = field(default_factory=list)
    unconverted_ops: list[str] = field(default_factory=list)
    bundle: str | None = None
    """The folder with its report, relative to the output folder."""
    relative_error: float | None = None
    latency_ms: float | None = None
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0
    peak_memory: int = 0
    reused: bool = False

    @property
    def ok(self) -> bool:
        return self.status in SUCCESSES


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()


def assign_folders(jobs: list[Job], root: Path) -> list[str]:
    """Give each job a folder of its own, even on a disk that ignores case. Return notes for the user."""
    for job in jobs:
        job.folder = job.folder or _safe(job.name)
    uses, taken, renamed = Counter(job.folder.casefold() for job in jobs), set(), []
    for job in jobs:
        if uses[job.folder.casefold()] > 1:
            # The suffix does not depend on the order of the jobs, or on where the zoo is.
            where = job.source.removeprefix(str(root))
            folders = (f"{job.folder}-{digest(where, job.options, number)[:6]}" for number in range(len(jobs) + 1))
            job.folder = next(name for name in folders if name.casefold() not in uses and name.casefold() not in taken)
            taken.add(job.folder.casefold())
            renamed.append(f"Several models are called {job.name!r}: the bundle of {job.source} is {job.folder}.")
            job.name += job.folder[-7:]
    return renamed


def _safe(name: str) -> str:
    plain = re.sub(r"[^\w.+-]+", "_", unicodedata.normalize("NFC", name)).lstrip(".-+") or "model"
    plain = plain.encode()[:120].decode(errors="ignore")
    return f"{plain}_" if plain.casefold() in SUMMARIES or FAILED.search(plain.casefold()) else plain
