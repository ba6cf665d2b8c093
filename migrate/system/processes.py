"""Call a function in a fresh process, so that a crash in native code becomes a message."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any, Callable, List, TypeVar

from migrate.errors import ConversionError, MigrateError

T = TypeVar("T")

FORK = False
"""A process that knows itself to have one thread may set this, and so save each child the start of Python."""


def die_with_parent() -> None:
    if sys.platform == "linux":
        parent_death_signal = 1
        ctypes.CDLL(None).prctl(parent_death_signal, int(signal.SIGKILL))


def isolated(doing: str, function: Callable[..., T], *args: Any) -> T:
    """`doing` completes the sentence "TensorRT crashed while ..."."""
    request = pickle.dumps((function, args))
    # CUDA does not work in a process that was forked after the driver had started.
    if FORK and "libcuda.so" not in Path("/proc/self/maps").read_text(errors="replace"):
        done = _forked(request)
    else:
        command = python_command(f"from {__name__} import serve; serve(sys.stdin.buffer.read())")
        done = subprocess.run(command, input=request, stdout=subprocess.PIPE, stderr=subprocess.PIPE, check=False)  # noqa: UP022
    if done.stdout:  # The answer counts even if the libraries crash while they unload.
        succeeded, result = pickle.loads(done.stdout)
        if not succeeded:
            raise result
        value: T = result
        return value
    if done.returncode == -signal.SIGINT:
        raise KeyboardInterrupt
    cause = signal.Signals(-done.returncode).name if done.returncode < 0 else f"exit status {done.returncode}"
    raise ConversionError(
        f"TensorRT crashed while {doing} ({cause}).",
        *done.stderr.decode(errors="replace").strip().splitlines()[-3:],
        "The system may have run out of memory: try a smaller shape range or --workspace."
        if done.returncode == -signal.SIGKILL
        else "To find the part that causes it, convert pieces of the model with --input and --output.",
    )


def python_command(code: str) -> List[str]:
    """Runs the code in a Python that finds the same modules as this one."""
    search_path = [str(Path(__file__).resolve().parents[2]), *filter(None, sys.path)]
    return [sys.executable, "-c", f"import sys; sys.path[:] = {search_path!r}; {code}"]


def _forked(request: bytes) -> "subprocess.CompletedProcess[bytes]":
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        pid = os.fork()
        if pid == 0:
            try:
                os.dup2(out.fileno(), 1)
                os.dup2(err.fileno(), 2)
                serve(request)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess([], status, out.read(), err.read())


def serve(request: bytes) -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    try:
        function, args = pickle.loads(request)
        outcome = (True, function(*args))
    except (MigrateError, OSError) as error:
        outcome = (False, error)
    except Exception:
        outcome = (False, RuntimeError(traceback.format_exc()))
    answer.write(pickle.dumps(outcome))
    answer.flush()
    os._exit(0)
