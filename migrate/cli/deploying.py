"""The `deploy` command."""

from __future__ import annotations

from typing import Any

import click

import migrate
from migrate.cli.shared import output_flags, running

WRITTEN = {"triton": "Model repository", "deepstream": "nvinfer config", "cpp": "CMake project"}


@click.command()
@click.argument("bundle", nargs=-1, required=True)
@click.option(
    "--to", type=click.Choice(list(WRITTEN), case_sensitive=False), required=True, help="What runs the engine."
)
@click.option("-o", "--output-dir", metavar="DIR", required=True, help="The folder to write. Other files there stay.")
@click.option("--name", help="Triton: the model's name. The default is that of the bundle's folder.")
@click.option("--config", metavar="FILE", help="DeepStream: the old nvinfer config, of which an updated copy is made.")
@click.option(
    "--preprocess", metavar="WORDS", help='DeepStream: how a frame becomes the input, as in "bgr range=-1,1".'
)
@output_flags
def deploy(bundle: tuple[str, ...], output_dir: str, as_json: bool, verbose: bool, **options: Any) -> None:
    """Write what Triton, DeepStream or a C++ program needs to run BUNDLE.

    For Triton, BUNDLE may also be several bundles, or a folder of them.
    """
    with running(as_json, verbose) as terminal:
        done = migrate.deploy(bundle, output_dir, progress=terminal.progress, **options)
        if as_json:
            return terminal.line(done.to_json())
        terminal.line(f"{WRITTEN[done.to]} for {', '.join(done.engines)}: {done.path}", "bold")
        terminal.line("No engine is built yet. Copy the folder to the machine with the GPU, and run:")
        for step in done.next_steps:
            terminal.line(f"  {step}")
