"""Run the command itself as a child process, so that a crash in native code still ends in a message and a clean folder.

TensorFlow aborts the process on some shapes that it does not expect, and the system kills it when memory runs out.
"""

from __future__ import annotations

import math
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from migrate.system.processes import TICK, Child

STOPS = (signal.SIGINT, signal.SIGTERM)
PING, SECONDS_TO_ANSWER = signal.SIGURG, 2.0
"""Python answers this signal as soon as it runs. Native code leaves it unanswered."""
_child: Child | None = None


def hidden_log() -> int | None:
    """Return a descriptor for the libraries' logs, which the parent quotes after a crash."""
    return _child.log.fileno() if _child else None


def remove_after_crash(folder: Path) -> None:
    if _child:
        _child.messages.send(folder)


def split(fail: Callable[[str, int], NoReturn]) -> None:
    """Return in a new process. This one exits with its status, or calls `fail` with a message and a status."""
    global _child
    if sys.platform != "linux" or _child:
        return
    sys.stdout.flush()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    with suppress(OSError):  # The command matters more than its supervision.
        _child = Child()
    if child := _child:
        if child.pid:
            fail(*_watch(child))
        signal.signal(PING, lambda *_: child.messages.send(True))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)


def _watch(child: Child) -> tuple[str, int]:
    stopped, pinged, answered, folders = math.inf, False, False, []

    def pass_on(number: int, _: object) -> None:
        """The child cleans up after itself if it can. A later signal does not wait for that."""
        nonlocal stopped
        stopped = min(stopped, time.monotonic())
        child.kill(signal.SIGKILL if time.monotonic() - stopped > 1 else number)

    for number in STOPS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
    for message in child.watch():
        folders += [message] if isinstance(message, Path) else []
        answered, waited = answered or message is True, time.monotonic() - stopped
        if waited > TICK and not pinged:  # Sent with the stop, both may go to a thread and leave the main one asleep.
            child.kill(PING)
            pinged = True
        elif waited > SECONDS_TO_ANSWER and not answered:
            child.kill()
    if child.status is None or child.status >= 0:
        sys.exit(child.status)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    if sys.stderr.isatty():
        print("\x1b[?25h", file=sys.stderr)  # Show the cursor.
    if stopped < math.inf or -child.status in STOPS:
        return "Interrupted.", 130
    return f"Error: {_explain(-child.status, child.output.decode(errors='replace'))}", 3


def _explain(number: int, log: str) -> str:
    if number == signal.SIGKILL:
        return "the run was killed, most likely for lack of memory.\n  Try a smaller shape range, or fewer samples."
    fatal = [line.partition("] ")[2][:300] for line in log.splitlines() if line.startswith("F0") or " F " in line[:40]]
    advice = "Check the shapes given with --input and --data. With -v, the libraries' logs are shown."
    return "\n  ".join([f"a native library crashed ({signal.strsignal(number)}).", *fatal[-1:], advice])
