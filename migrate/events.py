"""Collect a run's stages, notes and warnings, and pass them on to whoever is watching."""

import time
from contextlib import contextmanager
from typing import Callable, Iterator, List, NamedTuple, Optional

Progress = Callable[[str, str], None]
"""Called with ("stage", name), ("note", text) or ("warning", text)."""


class Stage(NamedTuple):
    name: str
    seconds: float
    ok: bool


class Log:
    def __init__(self, progress: Optional[Progress] = None) -> None:
        self.stages: List[Stage] = []
        self.notes: List[str] = []
        self.warnings: List[str] = []
        self.progress = progress or (lambda kind, text: None)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.progress("stage", name)
        start, ok = time.perf_counter(), False
        try:
            yield
            ok = True
        finally:
            self.stages = [stage for stage in self.stages if stage.name != name]
            self.stages.append(Stage(name, round(time.perf_counter() - start, 3), ok))

    def note(self, text: str) -> None:
        """Record something that was chosen for the user."""
        self._add("note", self.notes, text)

    def warn(self, text: str) -> None:
        """Record something that limits the result or the proof."""
        self._add("warning", self.warnings, text)

    def _add(self, kind: str, remarks: List[str], text: str) -> None:
        if text not in remarks:
            remarks.append(text)
            self.progress(kind, text)
