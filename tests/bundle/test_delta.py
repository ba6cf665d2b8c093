"""Variants that share their weights with model.onnx."""

import json

import numpy as np
import onnx
import pytest

import migrate
from migrate.bundle import delta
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


def test_pieces_that_only_begin_alike_are_not_shared(tmp_path):
    a, b = bytes(1000) + b"a", bytes(1000) + b"b"
    places = delta.write_whole(tmp_path / "base", [b"head", a, b"tail"])
    delta.write(tmp_path / "delta", [b"other", b, a, b"x", a], "plain", tmp_path / "base", places)
    delta.expand(tmp_path / "delta", {"plain": tmp_path / "base"}, tmp_path / "whole")
    assert (tmp_path / "whole").read_bytes() == b"other" + b + a + b"x" + a
    assert (tmp_path / "delta").stat().st_size < 2 * len(a)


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
