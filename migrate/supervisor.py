"""Watch the command from a parent process, so that a crash in native code still ends in a message and a clean folder.

TensorFlow aborts the process on some shapes that it does not expect, and the system kills it when memory runs out.
"""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

STOPS = (signal.SIGINT, signal.SIGTERM)
_files: dict[str, IO[bytes]] = {}


def hidden_log() -> IO[bytes] | None:
    """Where the libraries' logs may go, for the supervisor to quote after a crash."""
    return _files.get("log")


def remove_after_crash(folder: Path) -> None:
    if "folders" in _files:
        with suppress(OSError):
            os.write(_files["folders"].fileno(), bytes(folder) + b"\0")


def die_with_parent() -> None:
    if sys.platform == "linux":
        parent_death_signal = 1
        ctypes.CDLL(None).prctl(parent_death_signal, int(signal.SIGKILL))


def split() -> None:
    """Return in a new process. This one waits for it, and exits with its status."""
    if sys.platform != "linux" or _files:
        return
    sys.stdout.flush()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    try:
        _files.update({name: tempfile.TemporaryFile() for name in ("log", "folders")})  # noqa: SIM115
        child = os.fork()
    except OSError:  # The command matters more than its supervision.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
        return
    if child:
        _watch(child)
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)


def _watch(child: int) -> NoReturn:
    stops: list[float] = []

    def pass_on(number: int, _: object) -> None:
        """Native code can run for minutes before Python sees a signal, so a later one does not wait."""
        stops.append(time.monotonic())
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL if stops[-1] - stops[0] > 1 else number)

    for number in STOPS:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status >= 0:
        sys.exit(status)
    for folder in filter(None, _end_of("folders", 1 << 20).split(b"\0")):
        shutil.rmtree(folder, ignore_errors=True)
    stopped = bool(stops) or -status in STOPS
    message, status = ("Interrupted.", 130) if stopped else (f"Error: {_explain(-status)}", 3)
    show_cursor = "\x1b[?25h\n" if sys.stderr.isatty() else ""
    print(show_cursor + message, file=sys.stderr)
    if "--json" in sys.argv:
        print(json.dumps({"error": message.removeprefix("Error: "), "exit_status": status, "failed_dir": None}))
    sys.exit(status)


def _end_of(name: str, size: int) -> bytes:
    number = _files[name].fileno()
    return os.pread(number, size, max(os.fstat(number).st_size - size, 0))


def _explain(number: int) -> str:
    if number == signal.SIGKILL:
        return "the run was killed, most likely for lack of memory.\n  Try a smaller shape range, or fewer samples."
    lines = _end_of("log", 1 << 14).decode(errors="replace").splitlines()
    fatal = [line.partition("] ")[2] for line in lines if line.startswith("F0") or " F " in line[:40]]
    words = ["".join(filter(str.isprintable, line))[:300] for line in fatal[-1:]]
    advice = "Check the shapes given with --input and --data. With -v, the libraries' logs are shown."
    return "\n  ".join([f"a native library crashed ({signal.strsignal(number)}).", *words, advice])
