"""The command that finds where values part."""

from __future__ import annotations

import sys
from typing import Any

import click

import migrate
from migrate.cli.shared import output_flags, running
from migrate.options import Options


@click.command()
@click.argument("bundle")
@click.option("--model", metavar="MODEL", help="The model that BUNDLE was converted from, if it has moved.")
@click.option("--store", is_flag=True, help="Only store the model's inner values, for a machine without TensorFlow.")
@click.option("--runs", type=int, default=Options.runs, show_default=True, help="Runs of each engine that is tried.")
@click.option("--allow-code", is_flag=True, help="Let the model run code that is stored in it.")
@output_flags
def diagnose(bundle: str, as_json: bool, verbose: bool, **options: Any) -> None:
    """Find the first node at which BUNDLE's values part from the original model's."""
    with running(as_json, verbose) as terminal:
        found = migrate.diagnose(bundle, progress=terminal.progress, **options)
        if as_json:
            terminal.line(found.to_json())
        else:
            terminal.line(f"{found.verdict}.", "bold red" if found.exit_status else "bold")
            for text in found.details:
                terminal.line(f"  {text}")
            if found.points:
                terminal.line(f"Error against depth: {found.path / 'diagnosis.html'}")
            if found.minimal_path is not None:
                terminal.line(f"Minimal bundle: {found.minimal_path}")
    sys.exit(found.exit_status)
