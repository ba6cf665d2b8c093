"""What `convert`, `build` and `validate` return."""

from __future__ import annotations

import json
from pathlib import Path

from migrate.bundle.folder import ENGINE, ONNX, REPORT
from migrate.bundle.old_engine import OldEngine
from migrate.bundle.plain import to_plain
from migrate.bundle.report import Report, TensorSpec
from migrate.bundle.verdict import next_steps
from migrate.validation.arrays import Comparison


class Result:
    """A run that succeeded. A run that fails raises a `MigrateError` instead."""

    def __init__(self, path: Path, report: Report, old_engine: OldEngine | None = None) -> None:
        self.path = path
        self.old_engine = old_engine
        """What `validate` has found with `against`."""
        self._report = report

    def __repr__(self) -> str:
        return f"<Result {self.path}: {self.verdict}>"

    @property
    def verdict(self) -> str:
        """What was proven, as a sentence."""
        return self._report.verdict

    @property
    def status(self) -> str:
        """ "validated" (the engine ran and matched), "built" (it was not run) or "checked" (there is no engine)."""
        return self._report.status

    @property
    def engine_path(self) -> Path | None:
        return None if self.status == "checked" else self.path / ENGINE

    @property
    def onnx_path(self) -> Path:
        return self.path / ONNX

    @property
    def report_path(self) -> Path:
        return self.path / REPORT

    @property
    def comparisons(self) -> list[Comparison]:
        return list(self._report.comparisons)

    @property
    def inputs(self) -> list[TensorSpec]:
        return list(self._report.inputs)

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(self._report.outputs)

    @property
    def notes(self) -> list[str]:
        """What was chosen for you."""
        return list(self._report.notes)

    @property
    def warnings(self) -> list[str]:
        """What limits the result or its proof."""
        return list(self._report.warnings)

    @property
    def next_steps(self) -> list[str]:
        """Where the engine loads, and the command that finishes the proof."""
        return next_steps(self._report, self.path)

    def to_json(self) -> str:
        """Return the report as in report.json, with the key "old_engine" if there is one."""
        if self.old_engine is None:
            return self._report.to_json()
        return json.dumps({**json.loads(self._report.to_json()), "old_engine": to_plain(self.old_engine)}, indent=1)
