"""Hold the result of a batch, and write its four files: HTML, JSON, CSV and JUnit XML."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from migrate.bundle.ownership import spare_name
from migrate.zoo import ledger
from migrate.zoo.jobs import SUMMARIES, ModelResult

FORMAT_VERSION = 1
COLUMNS = "name status causes verdict model bundle relative_error latency_ms seconds peak_memory reused".split()
MARKS = (
    rb'<table id="models">\s*<tr><th>Model<th>Status',
    rb'\A\{\s*"format_version": \d+,\s*"verdict": .*\s*"exit_status"',
    rb'\A\xef\xbb\xbf"name","status","causes",.*"reused"\r?\n',
    rb'<testsuites name="trt-migrate"',
)
"""These patterns show that each of SUMMARIES came from a batch."""


@dataclass(frozen=True)
class BatchResult:
    """`migrate.batch` returns this, whether or not models failed."""

    path: Path
    models: list[ModelResult]
    notes: list[str]
    seconds: float

    def __repr__(self) -> str:
        return f"<BatchResult {self.path}: {self.verdict}>"

    @property
    def failures(self) -> dict[str, list[ModelResult]]:
        """Group the failed models by cause. Ops come before other causes, and what blocks most models comes first."""
        groups = defaultdict(list)
        for model in self.models:
            for cause in model.causes:
                groups[cause].append(model)
        order = sorted(groups, key=lambda cause: (not cause.startswith("op "), -len(groups[cause]), cause))
        return {cause: groups[cause] for cause in order}

    @property
    def exit_status(self) -> int:
        """Return 0 if no model failed, 1 if the values of any differ, and otherwise 3."""
        statuses = {model.status for model in self.models}
        return 1 if "mismatch" in statuses else 3 if "failed" in statuses else 0

    @property
    def verdict(self) -> str:
        counts = Counter(model.status for model in self.models)
        meanings = {
            "validated": "validated on a GPU",
            "built": "built but not run",
            "checked": "checked as ONNX, not built",
            "mismatch": "with wrong values",
            "failed": "failed",
        }
        parts = ", ".join(f"{counts[status]} {meaning}" for status, meaning in meanings.items() if counts[status])
        return f"{len(self.models)} model{'s' * (len(self.models) != 1)}: {parts}"

    def to_json(self) -> str:
        """Return the content of summary.json."""
        content = {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            "exit_status": self.exit_status,
            "seconds": self.seconds,
            "counts": Counter(model.status for model in self.models),
            "failures": [{"cause": c, "models": [m.name for m in models]} for c, models in self.failures.items()],
            "notes": self.notes,
            "models": [dataclasses.asdict(model) for model in self.models],
        }
        return json.dumps(content, indent=1)


def foreign(folder: Path) -> list[Path]:
    """List the files that have a summary's name, but are not as a batch wrote them."""
    marks = {folder / name: mark for name, mark in zip(SUMMARIES, MARKS, strict=True) if os.path.lexists(folder / name)}
    return [path for path, mark in marks.items() if not (path.is_file() and re.search(mark, path.read_bytes()))]


def remove(folder: Path) -> None:
    for path in {folder / name for name in SUMMARIES}.difference(foreign(folder)):
        path.unlink(missing_ok=True)


def write(result: BatchResult) -> None:
    from migrate.report import html

    for path in foreign(result.path):  # It was saved while the batch ran.
        result.notes.append(f"{path.name} was not written by a batch, and is now {path.rename(spare_name(path)).name}.")
    page, as_json, table, junit = (result.path / name for name in SUMMARIES)
    ledger.write_whole(page, html.page("summary.html", result=result))
    ledger.write_whole(table, _csv(result), "utf-8-sig")  # Without the mark, Excel misreads accents.
    ledger.write_whole(junit, _junit(result))
    ledger.write_whole(as_json, result.to_json())


def spreadsheet_text(value: Any) -> Any:
    """Mark text that a spreadsheet would run as a formula, so that it stays text."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-]|[\t\r]", value) else value


def _csv(result: BatchResult) -> str:
    writer = csv.writer(content := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(COLUMNS)
    for model in result.models:
        values = {**vars(model), "causes": ", ".join(model.causes), "verdict": " ".join(model.verdict.split())}
        writer.writerow([spreadsheet_text(values[column]) for column in COLUMNS])
    return content.getvalue()


def _junit(result: BatchResult) -> str:
    def legal(text: str) -> str:
        return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", lambda c: ascii(c[0])[1:-1], text)

    counts = Counter(model.status for model in result.models)
    totals = {"tests": len(result.models), "failures": counts["mismatch"] + counts["failed"], "errors": 0}
    attributes = {"name": "trt-migrate", "time": str(result.seconds), **{k: str(v) for k, v in totals.items()}}
    root = ElementTree.Element("testsuites", attributes)
    suite = ElementTree.SubElement(root, "testsuite", attributes)
    for model in result.models:
        case = ElementTree.SubElement(
            suite, "testcase", classname="trt-migrate", name=legal(model.name), time=str(model.seconds)
        )
        if model.ok:
            ElementTree.SubElement(case, "system-out").text = legal("\n".join([model.verdict, *model.warnings]))
        else:
            message, cause = legal(model.verdict.partition("\n")[0]), legal(", ".join(model.causes))
            ElementTree.SubElement(case, "failure", message=message, type=cause).text = legal(model.verdict)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"
