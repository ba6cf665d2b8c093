"""`batch` converts many models."""

from __future__ import annotations

import json
import shlex
import sys
from typing import Any

import click
from click.core import ParameterSource

import migrate
from migrate.cli.shared import build_flags, output_flags, proof_flags, running
from migrate.errors import InputError
from migrate.options import IO_LAYOUTS, PRECISIONS


@click.command()
@click.argument("zoo")
@click.option("-o", "--output-dir", metavar="DIR", help="Gets the bundles and the summaries.  [default: NAME-trt]")
@click.option("--init", is_flag=True, help="Only write a manifest of ZOO, to the .yaml, .toml or .csv file after -o.")
@click.option("-j", "--jobs", type=int, help="Models at once. The default follows the cores and the memory.")
@click.option("--timeout", metavar="TIME", help="Time limit of each model, as in 90, 10m or 2h.  [default: 1h]")
@click.option("--memory", metavar="SIZE", help="Memory limit of each model, as in 8G.  [default: 80% of the machine]")
@click.option("--max-unpacked", metavar="SIZE", help="The most that one archive may unpack to.  [default: 20G]")
@click.option("--retry-failed", is_flag=True, help="Try again the models that failed in an earlier run.")
@click.option("--scheduler", metavar="ADDRESS", help="Do the work on the workers of this Dask scheduler.")
@click.option("--precision", type=click.Choice(PRECISIONS, case_sensitive=False), help="As for convert.")
@click.option("--data", metavar="PATH", help="As for convert, for every model that has no data of its own.")
@click.option("--pixel-range", type=float, nargs=2, metavar="LOW HIGH", help="As for convert.")
@click.option("--io-layout", type=click.Choice(IO_LAYOUTS, case_sensitive=False), help="As for convert.")
@click.option("--target", metavar="NAME", help="As for convert.")
@click.option("--no-build", is_flag=True, help="Stop after each ONNX model is proven.")
@click.option("--allow-code", is_flag=True, help="Let the models run code that is stored in them.")
@build_flags
@proof_flags
@output_flags
def batch(zoo: str, output_dir: str | None, init: bool, as_json: bool, verbose: bool, **flags: Any) -> None:
    """Convert every model in ZOO: a folder tree, an archive or a manifest.

    A folder of bundles is built and validated instead. Run the same command again to finish what is left.
    """
    source = click.get_current_context().get_parameter_source
    typed = {name: value for name, value in flags.items() if source(name) is not ParameterSource.DEFAULT}
    with running(as_json, verbose) as terminal:
        if init:
            if typed.keys() & {"scheduler", "retry_failed"}:
                raise InputError("--init converts nothing, so --scheduler and --retry-failed do not go with it.")
            path = str(migrate.write_manifest(zoo, output_dir, progress=terminal.progress, **typed))
            advice = f"Check the manifest, then run:  trt-migrate batch {shlex.quote(path)}"
            return terminal.line(json.dumps({"manifest": path}) if as_json else advice)

        from migrate.cli import zoo_table

        with zoo_table.LiveTable(terminal) as live:
            result = migrate.batch(zoo, output_dir, progress=terminal.progress, watch=live.watch, **typed)
        terminal.line(result.to_json()) if as_json else zoo_table.show(result, terminal)
    sys.exit(result.exit_status)
