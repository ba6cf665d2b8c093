"""The command that measures accuracy on a data set."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

import migrate
from migrate.cli.shared import output_flags, plugin_flag, running
from migrate.errors import InputError
from migrate.options import BOX_ORDERS, IGNORED_LABEL, TASKS

if TYPE_CHECKING:
    from migrate.cli.terminal import Terminal

SECONDS_BETWEEN_LINES = 10


@click.command()
@click.argument("bundle")
@click.option(
    "--data",
    required=True,
    metavar="PATH",
    help="A folder of images, arrays or class folders; stacked arrays as .npy, .npz or .npz:KEY; or a file of labels.",
)
@click.option("--labels", metavar="PATH", help="A CSV file, a COCO JSON file, a folder of masks, or an array.")
@click.option("--max-drop", type=float, metavar="POINTS", help="Exit 1 if the accuracy is this far below fp32's.")
@click.option("-o", "--output-dir", metavar="DIR", help="Gets the figures and the page.  [default: BUNDLE.evaluation]")
@click.option("--preprocess", metavar="WORDS", help="As for convert. By default the one that the bundle stores.")
@click.option("--allow-code", is_flag=True, help="Let the preprocessing function that the bundle names run.")
@click.option("--classes", metavar="FILE", help="The names of the model's classes, one on each line.")
@click.option("--label-offset", type=int, default=0, metavar="N", help="Is added to a label to give the model's class.")
@click.option("--label-column", metavar="NAME", help="The column of the CSV file that holds the labels.")
@click.option(
    "--ignore-label", type=int, default=IGNORED_LABEL, show_default=True, help="Marks pixels that do not count."
)
@click.option("--skip-unlabelled", is_flag=True, help="Leave out the files that have no label.")
@click.option("--no-labels", is_flag=True, help="Measure only the agreement with fp32; subfolders are no classes.")
@click.option("--task", type=click.Choice(TASKS), help="By default the labels or the outputs tell.")
@click.option(
    "--output", "outputs", multiple=True, metavar="NAME", help="The output to score, or boxes, scores and classes."
)
@click.option("--boxes", type=click.Choice(BOX_ORDERS), help="The order of a box's numbers.")
@click.option("--baseline", metavar="BUNDLE", help="Compare with the fp32 model of this other bundle.")
@click.option("--engine", metavar="FILE", help="An engine that was built elsewhere from the bundle's model.onnx.")
@plugin_flag
@click.option("--require-gpu", is_flag=True, help="Exit 3 unless the engine runs.")
@output_flags
def evaluate(bundle: str, labels: str | None, no_labels: bool, as_json: bool, verbose: bool, **options: Any) -> None:
    """Measure the accuracy of BUNDLE's engine on a whole data set, beside that of the fp32 model."""
    with running(as_json, verbose) as terminal:
        if no_labels and labels is not None:
            raise InputError("--labels and --no-labels contradict each other.", "Leave one out.")
        try:
            with _bar(terminal) as on_sample:
                options |= {"labels": False if no_labels else labels, "on_sample": on_sample}
                found = migrate.evaluate(bundle, progress=terminal.progress, **options)
        except migrate.AccuracyError as error:
            found = error.evaluation
        if as_json:
            terminal.line(found.to_json())
        else:
            if found.metrics or found.agreement:
                terminal.table(found.table())
                terminal.line("  In brackets: 95% intervals.\n", "dim")
            is_proof = found.passed and found.gpu
            terminal.line(
                f"{found.verdict}.", "bold red" if found.passed is False else "bold" + " green" * bool(is_proof)
            )
            terminal.line(f"The worst samples: {found.page_path}")
    sys.exit(int(found.passed is False))


@contextmanager
def _bar(terminal: Terminal) -> Iterator[Callable[[int, int], None]]:
    """Show a bar on a terminal, and elsewhere a line now and then."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = ("Running the samples", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=terminal.err, transient=True, redirect_stdout=False)
    task, last = bar.add_task(""), time.monotonic()

    def on_sample(done: int, total: int) -> None:
        nonlocal last
        if terminal.err.is_terminal:
            bar.update(task, completed=done, total=total)
            if done == 1:
                terminal.stop()
                bar.start()
        elif done == total or time.monotonic() - last > SECONDS_BETWEEN_LINES:
            terminal.err.print(f"{done:,} of {total:,} samples")
            last = time.monotonic()

    try:
        yield on_sample
    finally:
        if bar.live.is_started:
            bar.stop()
