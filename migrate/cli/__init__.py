"""The command line. A command parses, calls one API function and prints. Nothing heavy is imported until it runs.

Every click command in the modules that are listed below is a subcommand.
"""

from __future__ import annotations

import atexit
import gc
import importlib
import sys
from typing import Any

import click

import migrate
from migrate.cli.shared import fail
from migrate.system import supervisor


class _Program(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """As a program, but not through `main.main(...)`, a command runs under a supervisor."""
        supervisor.split(lambda message, status: fail(message, status, "--json" in sys.argv))
        atexit.register(gc.freeze)  # Collecting TensorFlow's objects at the exit takes a second.
        return super().__call__(*args, **kwargs)


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(migrate.__version__, prog_name="trt-migrate")
def main() -> None:
    """Convert TensorFlow models to TensorRT engines, and prove the engines against TensorFlow.

    Exit status: 0 done; 1 the values differ; 2 bad input or usage; 3 cannot convert or build.
    """


for name in ("converting", "on_target", "timing", "evaluating", "diagnosing", "deploying", "zoo", "legacy"):
    for value in vars(importlib.import_module(f"{__name__}.{name}")).values():
        if isinstance(value, click.Command):
            main.add_command(value)
