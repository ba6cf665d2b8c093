"""Call a function in a process of its own, so that a crash in native code becomes a message.

    caller --- server (imports once, then only forks) --- supervisor (one for each call) --- child

When the caller dies, even by SIGKILL, its sockets close: the server ends, and each supervisor kills its child.

The fork server of `multiprocessing` does not fit. It runs the user's main script again in every child, it refuses to
work in a daemonic process such as a Dask worker, and a program has only one, whose imports are the user's to choose.
"""

import ctypes
import functools
import gc
import importlib
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple, TypeVar

from migrate.errors import ConversionError, MigrateError

T = TypeVar("T")
Tell = Callable[[str], None]
TICK = 0.1
_supervisor: Optional[Connection] = None
"""In a child of the fork server, this leads to its supervisor."""


class Limits(NamedTuple):
    seconds: float
    memory: int
    measure: Callable[[int], Iterator[int]]
    """Given a process's id, it yields the bytes that the process and its descendants hold."""


class Ending(NamedTuple):
    how: str
    """"returned", "raised", "time", "memory", "crashed", or "lost" if the supervisor died."""
    value: Any = None
    """The result, an expected exception, or a crash's exit status, which is negative for a signal."""
    details: str = ""
    """The traceback, or the last lines that a crashed process wrote."""
    seconds: float = 0.0
    peak_memory: int = 0


class ClosedError(Exception):
    """The fork server was closed while a call ran."""


class Child:
    """Fork a process that dies with this one. It has `pid` 0, and writes to `messages` and `log`; this one reads."""

    def __init__(self) -> None:
        pipes = Pipe(duplex=False), Pipe(duplex=False)
        self.pid, self.output, self.peak_memory = os.fork(), b"", 0
        self.status: Optional[int] = None
        self.messages, self.log = (pipe[self.pid == 0] for pipe in pipes)
        for pipe in pipes:
            pipe[self.pid != 0].close()
        if self.pid == 0 and sys.platform == "linux":
            parent_death_signal = 1
            ctypes.CDLL(None).prctl(parent_death_signal, int(signal.SIGKILL))

    def watch(self) -> Iterator[Any]:
        """Yield each message, and None at least once a tick, until the process has ended. Keep the end of its log."""
        sources: List[Any] = [self.messages, self.log]
        while True:
            has_ended, message = self.reap(os.WNOHANG), None
            ready = wait(sources, 0 if has_ended else TICK if self.messages in sources else TICK / 50)
            if has_ended and not ready:
                return
            if self.log in ready:
                text = os.read(self.log.fileno(), 1 << 16)
                self.output = (self.output + text)[-(1 << 14) :]
                if not text:
                    sources.remove(self.log)
            if self.messages in ready:
                try:
                    message = self.messages.recv()
                except (EOFError, OSError):
                    sources.remove(self.messages)
            yield message

    def reap(self, flags: int = 0) -> bool:
        """Wait for the process, and tell whether it has ended."""
        if self.status is None:
            pid, status, usage = os.wait4(self.pid, flags)
            if pid:
                self.status = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                self.peak_memory = usage.ru_maxrss * 1024
        return self.status is not None

    def kill(self, number: int = signal.SIGKILL) -> None:
        if self.status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class ForkServer:
    """Start processes from one that has imported `preload`: modules, or "module:function" to call as well.

    None of those may start threads. The server starts with the first call, and any number of threads may call at once.
    With `detached`, the terminal's signals do not reach its processes.
    """

    def __init__(self, preload: Sequence[str], *, detached: bool = False) -> None:
        self._preload, self._detached, self._lock, self.closed = list(preload), detached, threading.RLock(), False
        self._server: Optional[Tuple[subprocess.Popen[bytes], Connection]] = None
        self._calls: Set[socket.socket] = set()

    def run(self, call: Callable[[], Any], limits: Optional[Limits] = None, on_tell: Tell = print) -> Ending:
        """Run `call` with this process's current environment, folder and module path."""
        folder = os.sep
        with suppress(OSError):
            folder = os.getcwd()
        request, ours = (dict(os.environ), folder, _module_path(), pickle.dumps(call), limits), self._connect()
        with ours, Connection(os.dup(ours.fileno())) as line:
            try:
                line.send(request)
                for message in iter(line.recv, None):
                    if isinstance(message, Ending):
                        return _unpickled(message)
                    on_tell(message)
            except (EOFError, OSError):
                if self.closed:
                    raise ClosedError from None
            finally:
                with self._lock, suppress(OSError):
                    self._calls.discard(ours)
                    ours.shutdown(socket.SHUT_WR)
                line.poll(5)  # After Ctrl-C the child must be gone before the caller removes its files.
        return Ending("lost")

    def start(self) -> Tuple["subprocess.Popen[bytes]", Connection]:
        """Start the server unless it runs, and do not wait for its imports."""
        with self._lock:
            if self.closed:
                raise ClosedError
            if self._server is None or self._server[0].poll() is not None:
                (control, far), quiet = Pipe(), subprocess.DEVNULL
                with far:
                    streams: Dict[str, Any] = {"stdin": far.fileno(), "stdout": quiet, "stderr": quiet}
                    process = subprocess.Popen(_command(self._preload), start_new_session=self._detached, **streams)
                self._server = process, control
            return self._server

    def _connect(self) -> socket.socket:
        with self._lock:
            process, control = self.start()
            ours, theirs = socket.socketpair()
            for end in (ours, theirs):
                end.setblocking(True)
            with theirs, suppress(OSError):  # If the server has just died, the call is lost.
                send_handle(control, theirs.fileno(), process.pid)
            self._calls.add(ours)
            return ours

    def close(self) -> None:
        """End the server, and the calls that are under way."""
        with self._lock:
            self.closed = True
            for line in self._calls:
                line.shutdown(socket.SHUT_WR)
            if self._server is not None:
                self._server[0].kill()
                self._server[0].wait()


def isolated(doing: str, function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)` from a new process. `doing` completes the sentence "TensorRT crashed while ..."."""
    call = functools.partial(function, *args)
    if _supervisor is not None and len(os.listdir("/proc/self/task")) == 1 and not _cuda_has_started():
        ending = _unpickled(_supervise(pickle.dumps(call)))
    else:
        ending = _current_server().run(call)
    if ending.how == "returned":
        value: T = ending.value
        return value
    if ending.how == "raised":
        raise ending.value or RuntimeError(ending.details)
    if ending.value == -signal.SIGINT:
        raise KeyboardInterrupt
    raise ConversionError(
        f"TensorRT crashed while {doing} ({cause(ending)}).",
        ending.details,
        "The system may have run out of memory: try a smaller shape range or --workspace."
        if ending.value in (None, -signal.SIGKILL)
        else "To find the part that causes it, convert pieces of the model with --input and --output.",
    )


def start_early() -> None:
    """Let the server of `isolated` do its imports while this process works."""
    if _supervisor is None:
        with suppress(OSError):  # The first call tries again.
            _current_server().start()


def cause(ending: Ending) -> str:
    if ending.how != "crashed":
        return "out of memory" if ending.how == "memory" else "its supervisor has ended"
    return signal.Signals(-ending.value).name if ending.value < 0 else f"exit status {ending.value}"


def tell(text: str) -> None:
    """Send a text from a child to the `on_tell` of its caller."""
    assert _supervisor is not None
    _supervisor.send(text)


def _current_server() -> ForkServer:
    umask = os.umask(0o077)
    os.umask(umask)
    limits = map(resource.getrlimit, (resource.RLIMIT_AS, resource.RLIMIT_FSIZE))
    variables = map(os.environ.get, ("TRT_MIGRATE_LIBRARY", "LD_LIBRARY_PATH", "LD_PRELOAD"))
    return _server(*variables, *limits, umask, os.getpid(), os.geteuid())


@functools.lru_cache(maxsize=None)
def _server(library: Optional[str], *_: Any) -> ForkServer:
    """Return one server for each set of what a process takes from its parent only as it starts."""
    own_backend = library.split(":")[:-1] if library else []
    return ForkServer(["migrate.runtime.proof", *own_backend])


def _module_path() -> List[str]:
    return [str(Path(__file__).resolve().parents[2]), *map(str, filter(None, sys.path))]


def _command(preload: List[str]) -> List[str]:
    code = f"import sys; sys.path[:] = {_module_path()!a}; from {__name__} import _serve; _serve({preload!a})"
    return [sys.executable, "-c", code]


def _cuda_has_started() -> bool:
    """CUDA does not work in a process that was forked after the driver had started."""
    not_initialised = 3
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != not_initialised)


def _serve(preload: List[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    before = set(os.environ.items())
    for entry in preload:
        module, _, function = entry.partition(":")
        with suppress(Exception):  # The call that needs it fails on the same import, and can report that.
            getattr(importlib.import_module(module), function, lambda: None)()
        if _cuda_has_started():
            os.execv(sys.executable, _command(preload[: preload.index(entry)]))
    set_by_imports = dict(set(os.environ.items()) - before)
    control = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.chdir(os.sep)
    getattr(gc, "freeze", gc.collect)()  # A later collection would copy every shared page into the child.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        try:
            caller = Connection(recv_handle(control))
        except (EOFError, OSError):
            os._exit(0)
        if os.fork() == 0:
            try:
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                environment, folder, sys.path[:], call, limits = caller.recv()
                os.environ.clear()
                os.environ.update({**set_by_imports, **environment})
                tempfile.tempdir = None
                with suppress(OSError):
                    os.chdir(folder)
                caller.send(_supervise(call, limits, caller))
            finally:
                os._exit(0)
        caller.close()


def _supervise(call: bytes, limits: Optional[Limits] = None, caller: Optional[Connection] = None) -> Ending:
    """Run a pickled call in a child until it ends, passes a limit, or its caller hangs up."""
    start, child = time.monotonic(), Child()
    if child.pid == 0:
        _work(call, child, has_own_group=limits is not None)
    ending, peak, memory = None, 0, limits.measure(child.pid) if limits else iter(())
    try:
        for message in child.watch():
            if isinstance(message, Ending):  # The answer counts even if the libraries crash while they unload.
                ending = message
                break
            if caller is not None and caller.poll():
                raise EOFError
            if caller is not None and message is not None:
                caller.send(message)
            peak = max(peak, next(memory, 0))
            if limits and (peak > limits.memory or time.monotonic() - start > limits.seconds):
                ending = Ending("memory" if peak > limits.memory else "time")
                break
    finally:
        child.kill()
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
        child.reap()
    last_lines = child.output[-1000:].decode(errors="replace").strip().splitlines()[-3:]
    ending = ending or Ending("crashed", child.status, "\n  ".join(last_lines))
    return ending._replace(seconds=time.monotonic() - start, peak_memory=max(peak, child.peak_memory))


def _work(call: bytes, child: Child, has_own_group: bool) -> None:
    global _supervisor
    try:
        _supervisor = child.messages
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if has_own_group:
            os.setpgid(0, 0)
        with suppress(OSError):  # If the machine runs out of memory, the system takes this process and not the run.
            Path("/proc/self/oom_score_adj").write_text("900")
        for stream in (1, 2):
            os.dup2(child.log.fileno(), stream)
        try:
            ending = Ending("returned", pickle.dumps(pickle.loads(call)()))
        except MemoryError:
            ending = Ending("memory")
        except Exception as error:
            expected = error if isinstance(error, (MigrateError, OSError)) else None
            ending = Ending("raised", pickle.dumps(expected), traceback.format_exc())
        child.messages.send(ending)
    finally:
        os._exit(1)


def _unpickled(ending: Ending) -> Ending:
    return ending._replace(value=pickle.loads(ending.value)) if isinstance(ending.value, bytes) else ending
