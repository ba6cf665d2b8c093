"""Run each job in a process of its own, forked from one that has already imported what the job needs.

    caller --- server (imports once, and only forks)
         \\------ keeper (one per job: watches time, memory and the caller) --- worker (its own process group)

If the caller dies, even by SIGKILL, its sockets close: the server ends, and each keeper kills its worker.
"""

from __future__ import annotations

import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import IO, Any, NoReturn

import psutil

from migrate.system.processes import die_with_parent, python_command

TICK = 0.1
Tell = Callable[[str], None]


@dataclass
class Ending:
    how: str
    """"returned", "raised" (`value` is the traceback), "time", "memory", "killed" or "crashed"."""
    value: Any = None
    seconds: float = 0.0
    peak_memory: int = 0
    last_words: str = ""


class ClosedError(Exception):
    """The nursery was closed while the job ran."""


class Nursery:
    """Any number of threads may call `run` at once. The server starts with the first call."""

    def __init__(self, preload: Sequence[str] = ()) -> None:
        """`preload` names modules, or "module:function" to call as well. None of them may start threads."""
        self._preload = list(preload)
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._open: set[socket.socket] = set()
        self._closed = False

    def run(
        self, function: Callable[[Any, Tell], Any], argument: Any, seconds: float, memory: int, tell: Tell
    ) -> Ending:
        """Call `function(argument, tell)` in a new process. The time limit starts when that process does."""
        ours = self._connect()
        try:
            with Connection(os.dup(ours.fileno())) as line:
                line.send((pickle.dumps((function, argument)), seconds, memory))
                while not isinstance(message := line.recv(), Ending):
                    tell(message)
                return message
        except (EOFError, OSError):
            if self._closed:
                raise ClosedError from None
            return Ending("killed")
        finally:
            with self._lock, ours:
                self._open.discard(ours)

    def _connect(self) -> socket.socket:
        with self._lock:
            if self._closed:
                raise ClosedError
            if self._server is None or self._server[0].poll() is not None:
                self._stop_server()
                control, far = socket.socketpair()
                with far:
                    command = python_command(f"from {__name__} import serve; serve({self._preload!r})")
                    quiet = subprocess.DEVNULL
                    process = subprocess.Popen(
                        command, stdin=far.fileno(), stdout=quiet, stderr=quiet, start_new_session=True
                    )
                self._server = process, control
            ours, theirs = socket.socketpair()
            for end in (ours, theirs):
                end.setblocking(True)
            with theirs, suppress(OSError):  # If the server has just died, the job reads as killed.
                socket.send_fds(self._server[1], [b"."], [theirs.fileno()])
            self._open.add(ours)
            return ours

    def _stop_server(self) -> None:
        if self._server is not None:
            process, control = self._server
            control.close()
            process.kill()
            process.wait()
            self._server = None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for line in self._open:
                line.shutdown(socket.SHUT_RDWR)
            self._stop_server()


def serve(preload: list[str]) -> None:
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for module, _, function in (entry.partition(":") for entry in preload):
        with suppress(Exception):  # The job that needs it fails on the same import, and can report that.
            loaded = importlib.import_module(module)
            if function:
                getattr(loaded, function)()
    gc.freeze()  # A collection would write to every object, and so copy all shared pages into each worker.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            try:
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.set_inheritable(descriptors[0], False)
                _keep(Connection(descriptors[0]))
            finally:
                os._exit(0)
        os.close(descriptors[0])


def _keep(caller: Connection) -> None:
    request, seconds, memory = caller.recv()
    reading, writing = Pipe(duplex=False)
    start = time.monotonic()
    with tempfile.TemporaryFile() as log:
        if (pid := os.fork()) == 0:
            caller.close()
            _work(request, writing, log)
        writing.close()
        with suppress(OSError):
            os.setpgid(pid, pid)
        try:
            ending = _watch(psutil.Process(pid), reading, caller, start + seconds, memory)
        finally:
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            _, status, usage = os.wait4(pid, 0)
        if ending.how == "crashed":
            code = os.waitstatus_to_exitcode(status)
            ending.how = "killed" if code == -signal.SIGKILL else "crashed"
            ending.value = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            log.seek(max(log.seek(0, os.SEEK_END) - 1000, 0))
            ending.last_words = "\n  ".join(log.read().decode(errors="replace").strip().splitlines()[-3:])
    ending.seconds, ending.peak_memory = time.monotonic() - start, max(ending.peak_memory, usage.ru_maxrss * 1024)
    caller.send(ending)


def _watch(worker: psutil.Process, reading: Connection, caller: Connection, deadline: float, memory: int) -> Ending:
    family, peak, next_census, sources = [worker], 0, time.monotonic() + 5 * TICK, [caller, reading]
    while True:
        has_ended = os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        ready = wait(sources, 0 if has_ended else TICK)
        if caller in ready:
            raise EOFError
        if reading in ready:
            try:
                message = reading.recv()
            except (EOFError, OSError):
                sources.remove(reading)
                continue
            if isinstance(message, Ending):
                message.peak_memory = peak
                return message
            caller.send(message)
        elif has_ended:
            return Ending("crashed", peak_memory=peak)
        if time.monotonic() > next_census:  # Listing children reads all of /proc, so it is done less often.
            family, next_census = [worker, *worker.children(recursive=True)], time.monotonic() + 5 * TICK
        peak = max(peak, sum(map(_resident, family)))
        if peak > memory or time.monotonic() > deadline:
            return Ending("memory" if peak > memory else "time", peak_memory=peak)


def _resident(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.Error:
        return 0


def _work(request: bytes, keeper: Connection, log: IO[bytes]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        die_with_parent()
        with suppress(OSError):  # If the machine runs out of memory, the system takes this process and not the run.
            Path("/proc/self/oom_score_adj").write_text("900")
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        try:
            function, argument = pickle.loads(request)
            ending = Ending("returned", function(argument, keeper.send))
        except MemoryError:
            ending = Ending("memory")
        except Exception:
            ending = Ending("raised", traceback.format_exc())
        keeper.send(ending)
    finally:
        sys.stderr.flush()
        os._exit(1)
