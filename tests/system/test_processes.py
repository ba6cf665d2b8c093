"""A call in a process of its own sees what its caller sees, ends with its caller, and runs none of the user's code."""

import multiprocessing
import os
import select
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest

import migrate
from migrate.system.processes import ForkServer, Limits, isolated, tell
from migrate.zoo.machine import memory_in_use

ROOT = {**os.environ, "PYTHONPATH": os.path.dirname(migrate.__path__[0])}


def run(code):
    return isolated("testing", exec, code, {})


def test_results_and_errors_come_back():
    assert isolated("testing", bytes, 3 << 20) == bytes(3 << 20)
    with pytest.raises(migrate.InputError, match="wrong"):
        run("import migrate; raise migrate.InputError('wrong')")
    with pytest.raises(FileNotFoundError):
        isolated("testing", os.stat, "/no/such/file")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run("1 / 0")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("os.write(2, b'noise\\n' * 10**5 + b'fatal'); os.kill(os.getpid(), 15)", r"(?s)\(SIGTERM\).*noise\n  fatal"),
        ("os._exit(7)", "exit status 7"),
        ("os.kill(os.getpid(), 9)", "run out of memory"),
        ("os.kill(os.getppid(), 9); time.sleep(60)", "supervisor has ended"),
    ],
)
def test_a_crash_becomes_a_message(code, words):
    with pytest.raises(migrate.ConversionError, match=words):
        run(f"import os, time; {code}")


def test_a_child_sees_the_callers_present_state(tmp_path, monkeypatch):
    monkeypatch.setenv("GONE", "1")
    isolated("testing", os.getpid)
    (tmp_path / "late_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GONE")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert isolated("testing", os.getenv, "GONE") is None
    assert isolated("testing", os.getcwd) == isolated("testing", tempfile.gettempdir) == str(tmp_path)
    before = os.umask(0o077)
    try:
        run("import late_module; open('private', 'w')")
    finally:
        os.umask(before)
    assert Path("private").stat().st_mode & 0o777 == 0o600


def test_threads_a_killed_server_and_a_daemonic_process():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(partial(isolated, "testing", abs), range(0, -12, -1))) == list(range(12))
    server = psutil.Process(isolated("testing", eval, "__import__('psutil').Process().parent().ppid()", {}))
    assert server.ppid() == os.getpid()
    server.kill()
    server.wait()
    assert isolated("testing", abs, -1) == 1
    with multiprocessing.get_context("spawn").Pool(1) as daemons:
        assert daemons.apply(isolated, ("testing", isolated, "nesting", abs, -2)) == 2


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_unguarded_script_runs_once_and_its_child_ends_with_it(tmp_path, stop):
    os.mkfifo(tmp_path / "alive")
    (tmp_path / "script.py").write_text(
        "import signal; signal.signal(2, signal.default_int_handler)\n"
        "from migrate.system.processes import isolated\n"
        "open('runs', 'a').write('.')\n"
        "isolated('testing', exec, 'import time; pipe = open(\"alive\", \"w\"); time.sleep(600)', {})\n"
    )
    script = subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, env=ROOT, stderr=subprocess.DEVNULL)
    with script, (tmp_path / "alive").open() as alive:
        script.send_signal(stop)
        assert select.select([alive], [], [], 60)[0]
    assert (tmp_path / "runs").read_text() == "."


def test_limits_cover_the_descendants():
    told, greedy = [], "import time; held = b'x' * 300_000_000; time.sleep(600)"
    with closing(ForkServer(["migrate.zoo.machine"])) as server:
        limits = Limits(60, 250_000_000, memory_in_use)
        assert server.run(partial(tell, "stage"), limits, told.append).how == "returned"
        assert server.run(partial(isolated, "nesting", exec, greedy, {}), limits).how == "memory"
        assert server.run(partial(signal.pause), limits._replace(seconds=0.1)).how == "time"
    assert told == ["stage"]
