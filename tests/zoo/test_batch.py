"""A model that fails costs only itself, and the summaries say why."""

import csv
import io
import json
import os
import shutil
import signal
import tarfile
import zipfile
from xml.etree import ElementTree

import psutil
import pytest

import migrate
from migrate.zoo import archives
from tests.helpers import cli, graph_def, save
from tests.zoo.models import dense, endless, with_op, zoo_of

FORMULA = "=1+1 <b>"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = zoo_of(tmp_path_factory.mktemp("mixed"), 1)
    (folder / "corrupt.pb").write_bytes((folder / "m00.pb").read_bytes()[:50])
    for name, build in (("slow", endless), ("qr", with_op("Qr")), ("svd", with_op("Svd"))):
        save(folder, build, f"{name}.pb")
    for seed in (1, 2):
        save(zoo_of(folder / str(seed), 0), dense(seed), "net.pb")
    models = [
        {"model": "m00.pb", "name": FORMULA},
        {"model": "corrupt.pb"},
        {"model": "slow.pb", "timeout": 2},
        {"model": "slow.pb", "name": "greedy", "memory": "20M"},
        {"model": "qr.pb"},
        {"model": "svd.pb"},
        {"model": "svd.pb", "name": "svd again"},
        {"model": "1/net.pb", "name": "twin"},
        {"model": "2/net.pb", "name": "Twin"},
    ]
    (folder / "zoo.yaml").write_text(json.dumps({"models": models}))
    return folder / "zoo.yaml", migrate.batch(folder / "zoo.yaml", folder / "out", jobs=2)


def test_each_failure_costs_one_model(mixed):
    result = mixed[1]
    causes = [[], ["bad input"], ["time limit"], ["memory limit"], ["op Qr"], ["op Svd"], ["op Svd"], [], []]
    assert [model.causes for model in result.models] == causes
    assert list(result.failures)[:2] == ["op Svd", "op Qr"]
    assert result.exit_status == 3
    engines = {(result.path / model.bundle / "model.engine").read_bytes() for model in result.models if model.ok}
    assert len(engines) == 3


def test_the_summaries_agree_and_names_stay_text(mixed):
    folder = mixed[1].path
    assert json.loads((folder / "summary.json").read_text())["counts"]["failed"] == 6
    rows = list(csv.DictReader((folder / "summary.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert (len(rows), rows[0]["name"]) == (9, f"'{FORMULA}")
    suite = ElementTree.parse(folder / "junit.xml").find("testsuite")
    assert (suite.get("failures"), len(suite.findall("*/failure")), suite[0].get("name")) == ("6", 6, FORMULA)
    assert FORMULA not in (folder / "summary.html").read_text()


def test_failures_are_remembered_until_a_retry(mixed):
    manifest, first = mixed
    run = cli("batch", manifest, "-o", first.path, "--json")
    assert run.exit_code == 3
    assert all(model["reused"] for model in json.loads(run.stdout)["models"])
    again = migrate.batch(manifest, first.path, retry_failed=True)
    assert [model.reused for model in again.models] == [model.ok for model in first.models]


def test_a_crash_costs_one_model(tmp_path):
    save(zoo_of(tmp_path / "zoo", 1), endless, "crashing.pb")

    def crash(model):
        if (model.name, model.verdict) == ("crashing", "reference"):
            family = psutil.Process().children(recursive=True)
            os.kill(max(family, key=lambda process: len(process.parents())).pid, signal.SIGSEGV)

    result = migrate.batch(tmp_path / "zoo", tmp_path / "out", jobs=1, build=False, timeout=60, watch=crash)
    assert {model.name: model.causes for model in result.models} == {"crashing": ["crash"], "m00": []}


def tar_of(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname = tarfile.SYMTYPE, content
            else:
                info.size = len(content)
            archive.addfile(info, io.BytesIO(content) if info.size else None)
    return path


def test_a_tree_with_archives_then_its_bundles(tmp_path):
    zoo, graph = zoo_of(tmp_path / "zoo", 1), graph_def(dense(5)).SerializeToString()
    tar_of(
        zoo / "ssd.tar.gz", {"ssd/frozen_inference_graph.pb": graph, "ssd/model.ckpt.meta": b"\0", "ssd/a.txt": b"a"}
    )
    with zipfile.ZipFile(zoo / "packed.zip", "w") as archive:
        archive.writestr("deep/model.pb", graph)
    first = migrate.batch(zoo, tmp_path / "out", build=False)
    assert {model.name: model.status for model in first.models} == dict.fromkeys(["m00", "packed", "ssd"], "checked")
    moved = shutil.copytree(first.path, tmp_path / "on the target", ignore=shutil.ignore_patterns(".*"))
    assert migrate.batch(moved).exit_status == 0
    assert len(list(moved.glob("*/model.engine"))) == 3


@pytest.mark.parametrize(
    ("members", "cause"),
    [({"../outside.pb": b"x"}, "points outside"), ({"big.pb": bytes(5000)}, "more than 4,096 bytes")],
)
def test_an_archive_stays_within_its_limits(tmp_path, members, cause):
    with pytest.raises(migrate.InputError, match=cause):
        archives.unpack(tar_of(tmp_path / "a.tgz", members), tmp_path / "inside", 4096)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["a.tgz"]


def test_a_link_in_an_archive_leads_nowhere(tmp_path):
    archives.unpack(tar_of(tmp_path / "a.tgz", {"door": "..", "door/file": b"x"}), tmp_path / "inside", 4096)
    assert (tmp_path / "inside/door/file").read_bytes() == b"x"
    assert not (tmp_path / "file").exists()
