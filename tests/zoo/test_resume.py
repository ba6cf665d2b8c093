"""Killed, doubled or spread over a cluster, a batch ends as an undisturbed one does."""

import errno
import json
import random
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

import migrate
from migrate.bundle.replacing import work_folder
from migrate.zoo.ledger import Fingerprints
from tests.helpers import save
from tests.zoo.models import dense, outcome, zoo_of

MODELS = 6


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return zoo_of(tmp_path_factory.mktemp("zoo"), MODELS)


@pytest.fixture(scope="module")
def undisturbed(zoo, tmp_path_factory):
    result = migrate.batch(zoo, tmp_path_factory.mktemp("out"))
    assert result.exit_status == 0
    return outcome(result)


def start(zoo, output):
    command = [sys.executable, "-m", "migrate", "batch", zoo, "-o", output, "-j", "2", "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def finished(output):
    return {path.name.partition(".")[0] for path in output.glob(".trt-migrate/models/*.build.json")}


def test_a_killed_run_loses_nothing_and_repeats_nothing(zoo, undisturbed, tmp_path):
    rng, stamps = random.Random(0), {}
    for _ in range(2):
        with start(zoo, tmp_path) as run:
            while finished(tmp_path) <= stamps.keys() and run.poll() is None:
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 0.3))
            run.kill()
        stamps = {name: (tmp_path / name / "model.engine").stat().st_mtime_ns for name in finished(tmp_path)} | stamps
    assert stamps
    assert outcome(migrate.batch(zoo, tmp_path)) == undisturbed
    assert stamps == {name: (tmp_path / name / "model.engine").stat().st_mtime_ns for name in stamps}
    assert not list(tmp_path.glob(".*partial*"))


def test_two_runs_share_one_folder(zoo, undisturbed, tmp_path):
    with start(zoo, tmp_path) as first, start(zoo, tmp_path) as second:
        models = [model for run in (first, second) for model in json.loads(run.communicate()[0])["models"]]
    assert sum(not model["reused"] for model in models) == MODELS
    assert outcome(migrate.batch(zoo, tmp_path)) == undisturbed


def test_work_is_keyed_by_content_and_options(tmp_path):
    def redone(**options):
        result = migrate.batch(tmp_path / "zoo", tmp_path / "out", build=False, **options)
        return [model.name for model in result.models if not model.reused]

    zoo = zoo_of(tmp_path / "zoo", 3)
    assert redone() == ["m00", "m01", "m02"]
    (zoo / "m00.pb").touch()
    save(zoo, dense(99), "m01.pb")
    (tmp_path / "out/m02/model.onnx").unlink()
    assert redone() == ["m01", "m02"]
    assert redone(precision="fp32") == []
    assert redone(target="8.2") == ["m00", "m01", "m02"]


def test_work_is_keyed_by_external_weights(tmp_path):
    model = onnx.parser.parse_model("<ir_version: 8> g (float[2] x) => (float[2] y) {y = Mul(x, w)}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, "f4"), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    before = Fingerprints().model(tmp_path / "m.onnx")
    (tmp_path / "other.bin").touch()
    assert Fingerprints().model(tmp_path / "m.onnx") == before
    (tmp_path / "w.bin").write_bytes(bytes(8))
    assert Fingerprints().model(tmp_path / "m.onnx") != before


def test_a_file_system_without_locks_is_refused(zoo, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(migrate.InputError, match="has no locks"):
        migrate.batch(zoo, tmp_path)
    with work_folder(tmp_path / "bundle") as folder:
        assert folder.is_dir()


def test_a_cluster_that_loses_a_worker(zoo, undisturbed, tmp_path):
    distributed = pytest.importorskip("distributed")
    psutil = pytest.importorskip("psutil")
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**settings) as cluster:
        victims = [cluster.workers[0].pid]

        def kill(model):
            if model.ok and victims:
                psutil.Process(victims.pop()).kill()

        result = migrate.batch(zoo, tmp_path, scheduler=cluster.scheduler_address, watch=kill)
        assert set(cluster.scheduler.worker_plugins) <= {"shuffle"}  # That one is Dask's own.
        for worker in cluster.scheduler.workers.values():
            assert not worker.resources
        for nanny in cluster.workers.values():
            assert not psutil.Process(nanny.pid).children()
    assert not victims
    assert outcome(result) == undisturbed
