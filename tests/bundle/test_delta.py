"""Variants that share their weights with model.onnx."""

import json
import os
import subprocess
import zipfile

import numpy as np
import onnx
import pytest

import migrate
from migrate.bundle import delta
from migrate.bundle.delta_writing import Base, write_whole
from migrate.bundle.folder import Bundle
from migrate.runtime import selection
from tests.helpers import cli, save, weights


def network(tf):
    x = tf.placeholder(tf.float32, [1, 8, 8, 64], "x")
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = tf.nn.conv2d(x, rng.normal(0, 0.05, (3, 3, 64, 64)).astype(np.float32), 1, "SAME")
        statistics = rng.uniform(0.5, 1.5, (4, 64)).astype(np.float32)
        x = tf.nn.relu(tf.nn.fused_batch_norm(x, *statistics, is_training=False)[0])
    tf.add(x, weights(64), "y")


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_MIGRATE_LIBRARY", "tests.runtime.cpu_backend:OnCpu")
    return Bundle.open(migrate.convert(save(tmp_path, network), tmp_path / "out", build=False, target="rtx").path)


def models(folder):
    opened, found = Bundle.open(folder), {}
    for variant in opened.report.candidates:
        with opened.whole(variant, folder.parent) as path:
            onnx.checker.check_model(path)
            found[variant.name] = path.read_bytes()
    return found


A, B, C = np.random.default_rng(0).normal(size=(3, 48, 40, 3, 3)).astype(np.float32)
HALF = A.astype(np.float16)
SWAPPED = A.copy()
SWAPPED.flat[[5, 6]] = A.flat[[6, 5]]
ODD = np.resize(np.float32([np.nan, -0.0, 0.0, np.inf, 1]), (30, 31))
MOVED = {
    "the same": A,
    "two values swapped": SWAPPED,
    "transposed": A.transpose(2, 3, 1, 0).reshape(-1, 48),
    "transposed in fp16": HALF.transpose(1, 2, 3, 0),
    "padded": np.pad(A, [(0, 16), (0, 24), (0, 0), (0, 1)]),
    "flipped and split": A[:, :, ::-1, ::-1].reshape(4, 12, 40, 9)[[0, 2, 1, 3]],
    "repeated in blocks": np.kron(np.eye(2, dtype=np.float32), A.reshape(48, -1)) + np.float32(0),
    "joined, with new values": np.concatenate([A, B, C[:1]]).T,
    "a half": A[:, ::2],
    "NaN and both zeros": ODD.T,
}


def round_trip(folder, pieces):
    """Return the size of the pieces' delta, which must expand to their bytes."""
    base = Base("plain", write_whole(folder / "base", [b"head", A, b"x", B, HALF, ODD, np.arange(99), b"tail"]))
    base.write_delta(folder / "delta", pieces)
    delta.expand(folder / "delta", {"plain": folder / "base"}, folder / "whole")
    assert (folder / "whole").read_bytes() == b"".join(x if isinstance(x, bytes) else x.tobytes() for x in pieces)
    return (folder / "delta").stat().st_size


@pytest.mark.parametrize("name", MOVED)
def test_moved_weights_are_not_stored_again(tmp_path, name):
    assert round_trip(tmp_path, [b"other", MOVED[name], b"x"]) < A.nbytes / 12


def test_new_weights_are_stored_without_their_zeros(tmp_path):
    small = [np.array(1.5), np.zeros((0, 3)), np.ones(300, bool), np.broadcast_to(np.float32(2), (40, 40))]
    padded = np.pad(C.astype(np.float16), [(0, 200), (0, 0), (0, 0), (0, 0)])
    assert C.nbytes < round_trip(tmp_path, [C, *small, b"x", padded]) < 1.6 * C.nbytes


def test_a_delta_of_the_first_format_opens(tmp_path):
    (tmp_path / "base").write_bytes(b"0123456789")
    with zipfile.ZipFile(tmp_path / "delta", "w") as archive:
        archive.writestr("own", b"abc")
        archive.writestr("index.json", '{"format_version": 1, "base": "p", "pieces": [[null, 1], [2, 3], [null, 2]]}')
    delta.expand(tmp_path / "delta", {"p": tmp_path / "base"}, tmp_path / "whole")
    assert (tmp_path / "whole").read_bytes() == b"a234bc"


def test_a_changed_byte_never_gives_another_model(tmp_path):
    round_trip(tmp_path, [b"nodes" * 99, MOVED["padded"], MOVED["transposed"]])
    good, model = (tmp_path / "delta").read_bytes(), (tmp_path / "whole").read_bytes()
    for place in range(60, zipfile.ZipFile(tmp_path / "delta").getinfo("own").compress_size, 37):
        (tmp_path / "delta").write_bytes(good[:place] + bytes([good[place] ^ 16]) + good[place + 1 :])
        try:
            delta.expand(tmp_path / "delta", {"plain": tmp_path / "base"}, tmp_path / "whole")
        except (ValueError, EOFError, zipfile.BadZipFile):
            continue
        assert (tmp_path / "whole").read_bytes() == model


@pytest.mark.skipif("TRT_MIGRATE_PYTHON36" not in os.environ, reason="TRT_MIGRATE_PYTHON36 names no Python 3.6")
def test_a_board_expands_every_kind_of_piece(tmp_path):
    round_trip(tmp_path, [b"nodes", *MOVED.values(), C])
    code = "import runpy, sys; from pathlib import Path as P; "
    code += "runpy.run_path(sys.argv[1])['expand'](P('delta'), {'plain': P('base')}, P('board'))"
    subprocess.run([os.environ["TRT_MIGRATE_PYTHON36"], "-c", code, delta.__file__], cwd=tmp_path, check=True)
    assert (tmp_path / "board").read_bytes() == (tmp_path / "whole").read_bytes()


def test_the_reserve_holds_no_weights_of_its_own(bundle):
    reserve = bundle.report.candidates[-1]
    assert reserve.reserve
    assert bundle.file(reserve.file).stat().st_size < bundle.onnx_path.stat().st_size / 20


def test_any_variant_becomes_a_whole_model_and_the_others_stay_usable(bundle, monkeypatch):
    before, select = models(bundle.path), selection.select
    assert len(before) == 3
    for name in ("fp32-tuned", "fp32-unrewritten", "fp32", "fp32-tuned"):

        def prefer(work, *others, name=name):
            variants = work.report.candidates
            with monkeypatch.context() as patch:
                patch.setattr(selection, "_beats", lambda result, _: result.variant.name == name)
                unreserved = [variant._replace(reserve=False) for variant in variants]
                return select(Bundle(work.path, work.report._replace(candidates=unreserved)), *others)

        monkeypatch.setattr(selection, "select", prefer)
        report = json.loads(migrate.build(bundle.path, runs=1).to_json())
        assert (report["status"], bundle.onnx_path.read_bytes()) == ("validated", before[name])
        assert models(bundle.path) == before
        assert {path.name for path in bundle.path.glob("candidate*")} == {v["file"] for v in report["candidates"]} - {
            "model.onnx"
        }


def test_a_damaged_delta_is_named(bundle):
    path = bundle.path / "candidate-fp32-tuned.delta"
    path.write_bytes(path.read_bytes()[:-100])
    run = cli("build", bundle.path, "--runs", 1)
    assert (run.exit_code, "candidate-fp32-tuned.delta is damaged" in run.output) == (2, True)


def test_a_run_ends_with_its_times_and_sizes(bundle):
    lines = dict(
        line.split(": ", 1) for line in cli("build", bundle.path, "--runs", 1).output.splitlines() if ": " in line
    )
    assert "choose" in lines["Time"]
    assert f"model.onnx {bundle.onnx_path.stat().st_size / 1000:,.1f} kB" in lines["Size"]
