"""Watch the command from a parent process, so that a crash in native code still ends in a message and a clean folder.

TensorFlow aborts the process on some shapes that it does not expect, and the system kills it when memory runs out.
"""

from __future__ import annotations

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

from migrate.system.processes import die_with_parent

STOPS = (signal.SIGINT, signal.SIGTERM)
PING = signal.SIGURG
"""Python answers this signal as soon as it runs. Native code leaves it unanswered."""
SECONDS_TO_PING, SECONDS_TO_ANSWER = 0.1, 2.0
_files: dict[str, IO[bytes]] = {}


def hidden_log() -> IO[bytes] | None:
    """Where the libraries' logs may go, for the supervisor to quote after a crash."""
    return _files.get("log")


def remove_after_crash(folder: Path) -> None:
    if "folders" in _files:
        with suppress(OSError):
            os.write(_files["folders"].fileno(), bytes(folder) + b"\0")


def split() -> None:
    """Return in a new process. This one waits for it, and exits with its status."""
    if sys.platform != "linux" or _files:
        return
    sys.stdout.flush()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    try:
        _files.update({name: tempfile.TemporaryFile() for name in ("log", "folders", "answers")})  # noqa: SIM115
        child = os.fork()
    except OSError:  # The command matters more than its supervision.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
        return
    if child:
        _watch(child)
    die_with_parent()
    signal.signal(PING, lambda *_: os.write(_files["answers"].fileno(), b"."))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)


def _watch(child: int) -> NoReturn:
    stops: list[float] = []

    def pass_on(number: int, _: object) -> None:
        """The child cleans up after itself if it can. A later signal does not wait for that."""
        stops.append(time.monotonic())
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL if stops[-1] - stops[0] > 1 else number)
        if len(stops) == 1:
            signal.setitimer(signal.ITIMER_REAL, SECONDS_TO_PING)

    def ping(*_: object) -> None:
        """Not together with the stop, or another thread may take both and leave the main one asleep."""
        with suppress(ProcessLookupError):
            os.kill(child, PING)
        signal.signal(signal.SIGALRM, end_native_code)
        signal.setitimer(signal.ITIMER_REAL, SECONDS_TO_ANSWER)

    def end_native_code(*_: object) -> None:
        if not _end_of("answers", 1):
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)

    signal.signal(signal.SIGALRM, ping)
    for number in STOPS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.setitimer(signal.ITIMER_REAL, 0)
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
