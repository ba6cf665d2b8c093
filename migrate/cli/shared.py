"""Flags that several commands take, and the frame in which every command runs."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import click

from migrate.errors import MigrateError, printable
from migrate.options import Options
from migrate.system import supervisor

if TYPE_CHECKING:
    from migrate.cli.terminal import Terminal

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def flags(*decorators: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


output_flags = flags(
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON on standard output."),
    click.option("-v", "--verbose", is_flag=True, help="Show the logs of TensorFlow and the other libraries."),
)
proof_flags = flags(
    click.option(
        "--runs", type=int, default=Options.runs, show_default=True, help="Runs of the engine on each sample."
    ),
    click.option(
        "--rtol", type=float, help="Allowed error, as a share of each value. The default follows the precision."
    ),
    click.option("--atol", type=float, help="Allowed error, as a share of the output's largest value."),
)
plugin_flag = click.option(
    "--plugin",
    "plugins",
    multiple=True,
    metavar="LIBRARY",
    help="A library with the bundle's kept plugins. Repeatable.",
)
build_flags = flags(
    click.option("--workspace", metavar="SIZE", help="The most scratch memory that the engine may use, as in 512M."),
    click.option("--require-gpu", is_flag=True, help="Exit 3 unless the engine has run and matched."),
)


@contextmanager
def _library_logs_hidden() -> Iterator[None]:
    """Native code writes straight to descriptor 2. Point that at the hidden log, and `sys.stderr` at where it led."""
    original, kept = sys.stderr, os.dup(2)
    with open(os.devnull, "w") as nothing, open(kept, "w", errors="backslashreplace") as shown:
        os.dup2(supervisor.hidden_log() or nothing.fileno(), 2)
        sys.stderr = shown if original is sys.__stderr__ else original
        try:
            yield
        finally:
            sys.stderr = original
            os.dup2(kept, 2)


def _interrupt(number: int, _: object) -> None:
    """Once only: the supervisor passes on a signal that the terminal has sent here too, and cleaning up must go on."""
    signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


@contextmanager
def running(as_json: bool, verbose: bool) -> Iterator[Terminal]:
    """Show progress, and turn each way of failing into one message and an exit status."""
    import logging
    import warnings
    from contextlib import ExitStack

    from migrate.cli.terminal import Terminal

    with ExitStack() as stack:
        if verbose:
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0")
        else:
            stack.enter_context(_library_logs_hidden())
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            logging.disable(logging.ERROR)
            stack.callback(logging.disable, logging.NOTSET)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not signal.SIG_IGN:
                    stack.callback(signal.signal, number, signal.signal(number, _interrupt))
        try:
            with Terminal() as terminal:
                yield terminal
        except MigrateError as error:
            fail(f"Error: {error}", error.exit_status, as_json, error.failed_dir)
        except KeyboardInterrupt:
            fail("Interrupted. Nothing was left half-written.", 130, as_json)
        except MemoryError:
            fail("Error: out of memory.\n  Try a smaller shape range, or fewer samples.", 3, as_json)
        except Exception:
            advice = "This is a bug in trt-migrate. Please report it with the lines above."
            fail(traceback.format_exc() + advice, 3, as_json)


def fail(message: str, status: int, as_json: bool, failed_dir: os.PathLike[str] | None = None) -> NoReturn:
    where = f"\n  The report of this run is in {failed_dir}" if failed_dir else ""
    print(printable(message + where), file=sys.stderr, flush=True)
    if as_json:
        error, folder = message.removeprefix("Error: "), failed_dir and str(failed_dir)
        print(json.dumps({"error": error, "exit_status": status, "failed_dir": folder}))
    sys.exit(status)
