"""Call a function in a fresh process, so that a crash in native code becomes a message."""

from __future__ import annotations

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

from migrate.errors import ConversionError, MigrateError

P = ParamSpec("P")
T = TypeVar("T")


def isolated(doing: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """`doing` completes the sentence "TensorRT crashed while ..."."""
    search_path = [str(Path(__file__).resolve().parents[2]), *filter(None, sys.path)]
    start = f"import sys; sys.path[:] = {search_path!r}; from {__name__} import serve; serve()"
    request = pickle.dumps((function, args, kwargs))
    done = subprocess.run([sys.executable, "-c", start], input=request, capture_output=True, check=False)
    if done.stdout:  # The answer counts even if the libraries crash while they unload.
        succeeded, result = pickle.loads(done.stdout)
        if not succeeded:
            raise result
        value: T = result
        return value
    if done.returncode == -signal.SIGINT:
        raise KeyboardInterrupt
    cause = signal.strsignal(-done.returncode) if done.returncode < 0 else f"exit status {done.returncode}"
    raise ConversionError(
        f"TensorRT crashed while {doing} ({cause}).",
        *done.stderr.decode(errors="replace").strip().splitlines()[-3:],
        "The system may have run out of memory: try a smaller shape range or --workspace."
        if done.returncode == -signal.SIGKILL
        else "To find the part that causes it, convert pieces of the model with --input and --output.",
    )


def serve() -> None:
    if sys.platform == "linux":
        parent_death_signal = 1
        ctypes.CDLL(None).prctl(parent_death_signal, int(signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    try:
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        outcome = (True, function(*args, **kwargs))
    except (MigrateError, OSError) as error:
        outcome = (False, error)
    except Exception:
        outcome = (False, RuntimeError(traceback.format_exc()))
    answer.write(pickle.dumps(outcome))
    answer.flush()
    os._exit(0)
