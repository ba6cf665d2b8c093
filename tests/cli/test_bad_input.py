"""Each mistake gets one clear message and the right exit status, and an earlier good bundle survives it."""

import errno
import json
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from google.protobuf import text_format

import migrate
from migrate.bundle import replacing, staging
from migrate.bundle.folder import Bundle
from tests.helpers import cli, graph_def, save, small_cnn, weights

IMAGE = weights(1, 6, 8, 3)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def unfrozen(tf):
    tf.matmul(tf.placeholder(tf.float32, [1, 3], "x"), tf.get_variable("kernel", [3, 4]), name="y")


def shapeless(tf):
    tf.nn.conv2d(tf.placeholder(tf.float32, None, "x"), weights(3, 3, 3, 4), 1, "VALID", name="y")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    whole = save(folder).read_bytes()
    migrate.convert(folder / "model.pb", folder / "out", build=False)
    save(folder, unfrozen, "unfrozen.pb")
    save(folder, shapeless, "shapeless.pb")
    save(folder, lambda tf: small_cnn(tf, (None, None, None, 3)), "open.pb")
    files = {
        "empty.pb": b"",
        "short.pb": whole[: len(whole) // 2],
        "short.pbtxt": text_format.MessageToString(graph_def(small_cnn)).encode()[:700],
        "short.onnx": (folder / "out" / "model.onnx").read_bytes()[:700],
        "pointer.pb": POINTER,
        "pointer.npz": POINTER,
        "picture.pb": b"\x89PNG\r\n\x1a\n",
        "page.pb": b"<!DOCTYPE html><html>",
        "notes.pb": b"hello",
        "empty.npy": b"",
        "table.csv": b"1,2,3\n",
        "broken.jpg": b"\xff\xd8\xff",
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    arrays = {
        "single": IMAGE[0],
        "planar": IMAGE.transpose(0, 3, 1, 2),
        "small": IMAGE[:, :4],
        "none": IMAGE[:0],
        "bytes": IMAGE.astype(np.uint8),
        "huge": IMAGE.astype(float) * 1e300,
        "pickled": np.array({"image": IMAGE}),
    }
    for name, array in arrays.items():
        np.save(folder / name, array)
    np.savez(folder / "misspelt.npz", imgae=IMAGE)
    (folder / "nothing").mkdir()
    return folder


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def here(prepared, tmp_path, monkeypatch):
    """A folder of inputs with a good bundle in out/, which the test must leave as it found it."""
    folder = shutil.copytree(prepared, tmp_path / "here")
    monkeypatch.chdir(folder)
    yield folder
    assert contents(folder) == contents(prepared)


MISTAKES = {
    "missing.pb": ["missing.pb does not exist"],
    "empty.pb": ["empty.pb is empty"],
    "short.pb": ["cut short"],
    "short.pbtxt": ["not a whole text graph"],
    "short.onnx": ["cut short"],
    "pointer.pb": ["Git LFS pointer", "git lfs pull"],
    "picture.pb": ["is an image"],
    "page.pb": ["web page"],
    "notes.pb": ["not a model"],
    "single.npy": ["--data"],
    "nothing": ["neither a SavedModel"],
    "unfrozen.pb": ["not frozen", "'kernel'", "checkpoint"],
    "model.pb --output score": ["no tensor 'score'", "Did you mean 'scores'?"],
    "model.pb --input imgae=1x6x8x3": ["Did you mean 'image'?"],
    "model.pb --set Logits=1": ["Did you mean 'logits'"],
    "model.pb --output scores:1": ["no tensor 'scores:1'"],
    "model.pb --output logits,scores": ["a flag of its own"],
    "model.pb --output image": ["both an input and an output"],
    "model.pb --input image:1x6x8x3": ["--input image=1x6x8x3"],
    "model.pb --input image:0[1,6,8,3]": ["--input image:0=1,6,8,3"],
    "model.pb --input 1x6x8x3": ["--input NAME=1x6x8x3"],
    "model.pb --input image=6x8x3": ["rank 4", "batch axis", "--input image=1x6x8x3"],
    "model.pb --input image=3x6x8": ["rank 4", "--io-layout nchw"],
    "model.pb --input image=1x3x6x8": ["declared as [?, 6, 8, 3]", "--io-layout nchw"],
    "model.pb --input image=-1x6x8x3": ["needs a range"],
    "model.pb --input image=8x6x8x3..1x6x8x3": ["does not grow"],
    "model.pb --set image=1": ["declares [-1, 6, 8, 3]"],
    "model.pb --set image=abc": ["JSON value"],
    "open.pb": ["[?, ?, ?, 3]", "--input image=1x224x224x3.."],
    "shapeless.pb": ["[?, ?, ?, 3]", "--input x=1x224x224x3"],
    "shapeless.pb --input x=8x8x3": ["x=8x8x3", "must be rank 4"],
    "shapeless.pb --input x=1x8x8x4": ["x=[1, 8, 8, 4]", "node 'y'"],
    "model.pb --data missing.npz": ["does not exist"],
    "model.pb --data single.npy": ["single.npy", "[6, 8, 3]", "Add the batch axis"],
    "model.pb --data planar.npy": ["planar.npy", "channels to the last axis"],
    "model.pb --data small.npy": ["small.npy", "[1, 4, 8, 3]", "[?, 6, 8, 3]"],
    "model.pb --data none.npy": ["no values"],
    "model.pb --data bytes.npy": ["as uint8, and the model takes float32"],
    "model.pb --data huge.npy": ["do not fit in float32"],
    "model.pb --data pickled.npy": ["not a plain NumPy file"],
    "model.pb --data table.csv": ["not a plain NumPy file"],
    "model.pb --data empty.npy": ["is empty"],
    "model.pb --data pointer.npz": ["Git LFS pointer"],
    "model.pb --data misspelt.npz": ["Did you mean 'image'?"],
    "model.pb --data broken.jpg": ["cannot read the image broken.jpg"],
    "model.pb --data broken.jpg --pixel-range 1 1": ["no range of float32"],
    "model.pb --data nothing": ["holds no .npz"],
    "model.pb --pixel-range 0 1": ["applies to images"],
    "model.pb --workspace lots": ["512M"],
    "model.pb --rtol 1": ["no check could fail"],
    "model.pb --no-build --require-gpu": ["contradict"],
    "model.pb -o .": ["holds model.pb"],
    "model.pb -o open.pb": ["is a file"],
    "model.pb -o open.pb/out": ["a part of that path is a file"],
    "model.pb -o " + "x" * 300: ["File name too long"],
    "out/model.onnx": ["would be replaced"],
}


@pytest.mark.parametrize("typed", MISTAKES, ids=lambda typed: typed[:60])
def test_a_mistake_exits_2(here, typed):
    run = cli("convert", "-o", "out", *shlex.split(typed))
    assert run.exit_code == 2, run.output
    assert run.stderr.count("Error:") == 1
    assert "Traceback" not in run.output
    assert not run.stdout
    for words in MISTAKES[typed]:
        assert words in run.stderr


def test_with_json_an_error_is_json_too(here):
    run = cli("convert", "model.pb", "-o", "out", "--output", "score", "--json")
    assert json.loads(run.stdout)["exit_status"] == run.exit_code == 2


@pytest.mark.parametrize("name", ["notes.txt", "samples/mine.npz"])
def test_a_folder_that_holds_other_files_is_left_alone(here, name):
    (here / "out" / name).write_text("mine")
    run = cli("convert", "model.pb", "-o", "out")
    assert run.exit_code == 2
    assert f"holds other files ({name})" in run.stderr
    (here / "out" / name).unlink()


def test_a_full_disk(here):
    """The limit on a file's size stands in for it: the write fails half-way, in the same place."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        run = cli("convert", "open.pb", "--input", "image=1x64x64x3", "-o", "out", "--no-build")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run.exit_code == 2
    assert "cannot write out" in run.stderr
    assert "Free some space" in run.stderr


def test_a_disk_that_fills_at_the_last_file(here, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(staging, "write_report", full)
    run = cli("convert", "model.pb", "-o", "out", "--no-build")
    assert run.exit_code == 2
    assert "No space left on device" in run.stderr


# The real program, in which the long work is replaced by something quicker that ends the same way.
PROGRAM = """
import os, signal, time
from migrate.commands import convert

signal.signal(signal.SIGINT, signal.default_int_handler)

def fill(folder):
    (folder / "model.onnx").write_text("half")
    print("working", flush=True)
    {work}

convert.publish = lambda destination, *_, publish=convert.publish, **more: publish(destination, fill, **more)
from migrate.cli import main
main(["convert", "model.pb", "-o", "out"])
"""


def start(work):
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(migrate.__path__[0])}
    process = subprocess.Popen(
        [sys.executable, "-c", PROGRAM.format(work=work)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
        start_new_session=True,
    )
    assert process.stdout.readline() == "working\n", process.communicate()
    return process


@pytest.mark.parametrize(
    "stop",
    [
        pytest.param(lambda pid: os.killpg(pid, signal.SIGINT), id="Ctrl-C"),
        pytest.param(lambda pid: os.kill(pid, signal.SIGTERM), id="kill"),
    ],
)
def test_an_interrupt_exits_130(here, stop):
    process = start("time.sleep(60)")
    stop(process.pid)
    _, said = process.communicate(timeout=30)
    assert process.returncode == 130
    assert said == "Interrupted. Nothing was left half-written.\n"


def test_one_interrupt_ends_native_code(here):
    """A sum over a C iterator never returns to the interpreter, which is where signals are handled."""
    process = start("import itertools; sum(itertools.repeat(0), print('native', flush=True) or 0)")
    assert process.stdout.readline() == "native\n"
    os.killpg(process.pid, signal.SIGINT)
    _, said = process.communicate(timeout=30)
    assert process.returncode == 130
    assert said.startswith("Interrupted.")


def test_a_second_interrupt_ends_native_code_that_does_not_listen(here):
    process = start("signal.signal(2, signal.SIG_IGN); print('deaf', flush=True); time.sleep(60)")
    assert process.stdout.readline() == "deaf\n"
    for _ in range(20):
        process.send_signal(signal.SIGINT)
        try:
            process.communicate(timeout=1.2)
            break
        except subprocess.TimeoutExpired:
            continue
    assert process.returncode == 130


@pytest.mark.parametrize(
    ("work", "words"),
    [
        ("os.write(2, b'F0000 1 conv.cc:4] Check failed: rank\\n'); os.abort()", "crashed (Aborted).\n  Check failed"),
        ("os.kill(os.getpid(), 9)", "lack of memory"),
    ],
)
def test_a_native_crash_becomes_a_message(here, work, words):
    process = start(f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {work}")
    _, said = process.communicate(timeout=30)
    assert process.returncode == 3
    assert words in said


def test_what_a_killed_run_left_behind_goes_with_the_next(tmp_path):
    (left := tmp_path / ".out.partial-abc").mkdir()
    (left / "locked").touch()
    with replacing.work_folder(tmp_path / "out") as first, replacing.work_folder(tmp_path / "out") as second:
        assert set(tmp_path.iterdir()) == {first.parent, second.parent}
    assert not os.listdir(tmp_path)


def test_an_interrupt_waits_until_the_new_bundle_is_in_place(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared / "out", tmp_path / "out"))  # Its files are replaced one by one.
    move = shutil.move
    monkeypatch.setattr(shutil, "move", lambda *paths: (signal.raise_signal(signal.SIGTERM), move(*paths)))
    run = cli("convert", prepared / "model.pb", "-o", ".", "--output", "logits", "--no-build")
    assert run.exit_code == 130
    assert [list(sample.outputs) for sample in Bundle.open(".").samples()] == [["logits"]] * 3
    assert sorted(os.listdir()) == sorted(os.listdir(prepared / "out"))


def test_a_failed_run_is_kept_beside_the_good_bundle_until_the_next_success(prepared, tmp_path):
    out = shutil.copytree(prepared / "out", tmp_path / "out")
    bad = graph_def(lambda tf: tf.math.zeta(x := tf.placeholder(tf.float32, [3], "x"), x))
    with pytest.raises(migrate.ConversionError) as caught:
        migrate.convert(bad, out)
    assert contents(out) == contents(prepared / "out")
    assert Bundle.open(caught.value.failed_dir).report.status == "failed"
    migrate.convert(prepared / "model.pb", out, build=False)
    assert os.listdir(tmp_path) == ["out"]
