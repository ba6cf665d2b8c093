"""Write a run's stages and remarks into its report, and pass them on to whoever is watching."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from migrate.bundle.report import Report, Stage

Progress: TypeAlias = Callable[[str, str], None]
"""Called with ("stage", name), ("note", text) or ("warning", text)."""


class Journal:
    def __init__(self, report: Report | None = None, progress: Progress | None = None) -> None:
        self.report = report or Report()
        self._progress = progress or (lambda kind, text: None)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._progress("stage", name)
        start, ok = time.perf_counter(), False
        try:
            yield
            ok = True
        finally:
            self.report.stages = [stage for stage in self.report.stages if stage.name != name]
            self.report.stages.append(Stage(name, round(time.perf_counter() - start, 3), ok))

    def note(self, text: str) -> None:
        """Something that was chosen for the user."""
        self._add("note", self.report.notes, text)

    def warn(self, text: str) -> None:
        """Something that limits the result or the proof."""
        self._add("warning", self.report.warnings, text)

    def _add(self, kind: str, remarks: list[str], text: str) -> None:
        if text not in remarks:
            remarks.append(text)
            self._progress(kind, text)
