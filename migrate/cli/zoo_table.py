"""Show a batch's progress and its result on the terminal."""

from __future__ import annotations

import time
from collections import Counter

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from migrate.cli.terminal import STAGES, Terminal
from migrate.errors import printable
from migrate.zoo.jobs import ModelResult
from migrate.zoo.summary import BatchResult

MOST_ROWS, MOST_NAMES = 16, 8


class LiveTable:
    """Each model gets a line when it ends. On a terminal, those under way are in a table below."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._states: dict[str, str] = {}
        self._running: dict[str, tuple[str, float]] = {}
        self._live = Live(console=terminal.err, transient=True, get_renderable=self._table, redirect_stdout=False)

    def __enter__(self) -> LiveTable:
        self._terminal.stop()
        if self._terminal.err.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def watch(self, model: ModelResult) -> None:
        self._states[model.name] = model.status
        if model.status == "running":
            since = self._running.get(model.name, ("", time.monotonic()))[1]
            self._running[model.name] = STAGES.get(model.verdict, "Converting"), since
            return
        self._running.pop(model.name, None)
        if model.status != "waiting" and not model.reused:
            done = sum(state not in ("waiting", "running") for state in self._states.values())
            why = "" if model.ok else ": " + model.verdict.partition("\n")[0]
            line = f"[{done}/{len(self._states)}] {model.status:9} {model.name} ({model.seconds:.1f} s){why}"
            self._terminal.err.print(printable(line), style=None if model.ok else "red")

    def _table(self) -> RenderableType:
        counts = Counter(list(self._states.values()))
        table = Table("Model", "Stage", "Time", box=None)
        for name, (stage, since) in list(self._running.items())[:MOST_ROWS]:
            table.add_row(Text(printable(name)), stage, f"{time.monotonic() - since:.0f} s")
        total = counts.total()
        bar = ProgressBar(max(total, 1), total - counts["waiting"] - counts["running"], width=40)
        return Group(table, bar, Text("  " + ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))))


def show(result: BatchResult, terminal: Terminal) -> None:
    if result.failures:
        for model in result.models:
            if not model.ok:
                terminal.line(f"{model.name}: {model.verdict}\n")
        terminal.line("Failures by cause:")
        terminal.table((str(len(models)), cause, _names(models)) for cause, models in result.failures.items())
        terminal.line()
    terminal.line(f"{result.verdict}.", "bold red" if result.exit_status else "bold")
    if reused := [model for model in result.models if model.reused]:
        retry = "" if all(model.ok for model in reused) else " --retry-failed tries the failed ones again."
        terminal.line(f"{len(reused)} of these results are from an earlier run.{retry}")
    terminal.line(f"Summary: {result.path / 'summary.html'}")
    if any(model.status in ("built", "checked") for model in result.models):
        terminal.line(
            "To finish the proof, copy the folder to the machine with the GPU and run `trt-migrate batch` on it."
        )


def _names(models: list[ModelResult]) -> str:
    return ", ".join(model.name for model in models[:MOST_NAMES]) + ", ..." * (len(models) > MOST_NAMES)
