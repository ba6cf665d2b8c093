"""The `bench` command."""

from __future__ import annotations

from typing import Any

import click

import migrate
from migrate.cli.shared import output_flags, plugin_flag, running

SHOWN_LAYERS = 10


@click.command()
@click.argument("bundle")
@click.option("--input", "inputs", multiple=True, metavar="NAME=SHAPE", help="A shape within the engine's range.")
@click.option("--seconds", type=float, default=2.0, show_default=True, help="How long to run the engine for.")
@plugin_flag
@output_flags
def bench(bundle: str, as_json: bool, verbose: bool, **options: Any) -> None:
    """Measure the latency, throughput and memory of BUNDLE's engine."""
    with running(as_json, verbose) as terminal:
        found = migrate.bench(bundle, **options)
        if as_json:
            return terminal.line(found.to_json())
        shapes = ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in found.shapes.items())
        terminal.line(f"{found.gpu}, {found.library}, {shapes}, {found.runs} runs{', CUDA graph' * found.cuda_graph}")
        times = {"on the GPU": found.latency_ms, "with copies": found.end_to_end_ms}
        terminal.table(
            [("", *found.latency_ms), *((k, *(f"{ms:.3f} ms" for ms in v.values())) for k, v in times.items())]
        )
        terminal.line(f"Throughput: {found.inferences_per_second:,.0f} inferences a second", "bold")
        memory = ", ".join(f"{name} {size / 2**20:,.1f} MiB" for name, size in found.memory_bytes.items())
        terminal.line(f"Memory: {memory}\nLoading: {found.load_seconds} s")
        if found.layers_ms:
            terminal.line(f"The slowest of {len(found.layers_ms)} layers (--json lists all):")
            terminal.table((f"{ms:.3f} ms", name[:100]) for name, ms in list(found.layers_ms.items())[:SHOWN_LAYERS])
