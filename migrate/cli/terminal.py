"""What the commands print. Progress and remarks go to standard error, results to standard output."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from migrate.errors import printable

if TYPE_CHECKING:
    from migrate.bundle.report import TensorSpec
    from migrate.bundle.result import Result
    from migrate.commands.doctor import Checkup
    from migrate.commands.inspect import Inspection

STAGES = {
    "read": "Reading the model",
    "export": "Exporting to ONNX",
    "reference": "Computing the reference outputs",
    "edit": "Applying the edit",
    "rewrite": "Rewriting and checking the graph",
    "check": "Checking the ONNX model",
    "precision": "Choosing each layer's precision",
    "candidates": "Writing other variants for the GPU to choose from",
    "choose": "Building and timing the variants",
    "target": "Applying the target's passes",
    "write": "Writing the bundle",
    "build": "Building the engine",
    "store": "Storing what diagnose needs",
    "run": "Running the engine",
    "against": "Building and running the old engine",
}


class Terminal:
    def __init__(self) -> None:
        self.out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
        columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
        self._live = Progress(
            *columns, console=self.err, transient=True, disable=not self.err.is_terminal, redirect_stdout=False
        )
        self._task = self._live.add_task("Starting")
        self._begun = [("start", time.perf_counter())]

    def __enter__(self) -> Terminal:
        if self.err.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self.err.is_terminal:
            self._live.stop()

    def progress(self, kind: str, text: str) -> None:
        self._begun += [(text, time.perf_counter())] * (kind == "stage")
        if kind != "stage":
            self.err.print(printable(f"{kind.capitalize()}: {text}"), style="yellow" if kind == "warning" else "dim")
        elif self.err.is_terminal:
            self._live.reset(self._task, description=STAGES.get(text, text))
        else:
            self.err.print(f"{STAGES.get(text, text)} ...")

    def line(self, text: str = "", style: str | None = None) -> None:
        self.stop()
        self.out.print(printable(text), style=style)

    def table(self, rows: Iterable[Sequence[str]]) -> None:
        listed = list(rows)
        widths = [max(map(len, column)) for column in zip(*listed, strict=True)]
        for row in listed:
            self.line("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

    def result(self, result: Result, as_json: bool) -> None:
        if as_json:
            return self.line(result.to_json())
        self.table(
            [*(_tensor("input", spec) for spec in result.inputs), *(_tensor("output", spec) for spec in result.outputs)]
        )
        self.line()
        self.table(
            (
                c.subject,
                c.output,
                f"largest error {c.max_error:.2g} ({c.relative_error:.1g} of the largest value)",
                c.note,
            )
            for c in result.comparisons
        )
        self.line(f"\n{result.verdict}.", "bold green" if result.status == "validated" else "bold")
        self.line(f"Time: {self._times()}\nSize: {_sizes(result)}", "dim")
        self.line(f"Bundle: {result.path}")
        for text in result.next_steps:
            self.line(text)
        if result.old_engine is not None:
            self.line("\n" + "\n".join(result.old_engine.lines))
            self.line(result.old_engine.verdict, "bold" if result.old_engine.agrees else "bold yellow")

    def _times(self) -> str:
        """Give the run's seconds, and those of its longest stages."""
        spent: Counter[str] = Counter()
        for (name, start), (_, end) in pairwise([*self._begun, ("", time.perf_counter())]):
            spent[name] += round(10 * (end - start))
        longest = ", ".join(f"{name} {tenths / 10}" for name, tenths in spent.most_common(4) if tenths)
        return f"{spent.total() / 10} s" + f" ({longest})" * bool(longest)

    def inspection(self, found: Inspection, as_json: bool) -> None:
        if as_json:
            return self.line(found.to_json())
        common = ", ".join(f"{count} {op}" for op, count in list(found.ops.items())[:6])
        self.line(f"Format: {found.format}, {sum(found.ops.values())} ops ({common}{', ...' * (len(found.ops) > 6)})")
        self.table(
            [*(_tensor("input", spec) for spec in found.inputs), *(_tensor("output", spec) for spec in found.outputs)]
        )
        for note in found.notes:
            self.line(f"Note: {note}")
        if found.problem:
            self.line(f"\nIt will not convert as it is: {found.problem}", "yellow")
        title = f"{found.remedy}, run" if found.remedy else "The command to change"
        self.line(f"\n{title if found.problem else 'Every op converts. Run'}:\n  {found.command}")

    def checkup(self, checkup: Checkup, as_json: bool) -> None:
        if as_json:
            return self.line(checkup.to_json())
        card = {"GPU": checkup.gpu or "none", "driver": checkup.driver or "none"}
        card |= {"compute capability": checkup.compute_capability} if checkup.compute_capability else {}
        self.table([*checkup.versions.items(), *card.items()])
        self.line()
        for ability in checkup.abilities:
            self.line(
                f"{ability.name}: {'yes' if ability.works else 'no'}; {ability.detail}",
                None if ability.works else "yellow",
            )
        for text in checkup.advice:
            self.line(text)


def _sizes(result: Result) -> str:
    sizes = {path: path.stat().st_size for path in result.path.rglob("*") if path.is_file()}
    named = [path for name in ("model.onnx", "model.weights", "model.engine") if (path := result.path / name) in sizes]
    return f"{decimal(sum(sizes.values()))} ({', '.join(f'{path.name} {decimal(sizes[path])}' for path in named)})"


def _tensor(side: str, spec: TensorSpec) -> tuple[str, ...]:
    from migrate.report.html import shape_text

    return side, spec.name, spec.dtype, shape_text(spec)
