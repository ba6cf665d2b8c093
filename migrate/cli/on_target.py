"""The commands that need no TensorFlow."""

from __future__ import annotations

from typing import Any

import click

import migrate
from migrate.cli.shared import build_flags, output_flags, plugin_flag, proof_flags, running


@click.command()
@click.argument("bundle")
@click.option("--quick", is_flag=True, help="Learn soon whether it builds and matches. The engine is slower.")
@build_flags
@proof_flags
@plugin_flag
@output_flags
def build(bundle: str, as_json: bool, verbose: bool, **options: Any) -> None:
    """Build BUNDLE's engine on this machine, then validate it."""
    with running(as_json, verbose) as terminal:
        terminal.result(migrate.build(bundle, progress=terminal.progress, **options), as_json)


@click.command()
@click.argument("bundle")
@click.option("--engine", metavar="FILE", help="An engine that was built elsewhere from the bundle's model.onnx.")
@click.option("--against", metavar="FILE", help="A .uff file: build its old engine too, and compare. Needs TensorRT 8.")
@proof_flags
@plugin_flag
@output_flags
def validate(bundle: str, as_json: bool, verbose: bool, **options: Any) -> None:
    """Run BUNDLE's engine against the stored outputs."""
    with running(as_json, verbose) as terminal:
        terminal.result(migrate.validate(bundle, progress=terminal.progress, **options), as_json)


@click.command()
@output_flags
def doctor(as_json: bool, verbose: bool) -> None:
    """Show the versions, the GPU, what works here and what to install."""
    with running(as_json, verbose) as terminal:
        terminal.checkup(migrate.doctor(), as_json)
