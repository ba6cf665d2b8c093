"""What holds for every kind of deployment, and what Triton is told."""

import ast
import json
import runpy
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import migrate
from migrate.deployment.files import BUILDER, TEMPLATES
from tests.deployment import bundles
from tests.deployment.bundles import build_engine, record, snapshot
from tests.helpers import cli
from tests.runtime.handmade import classifier, smoother

KINDS = {"triton": "net/config.pbtxt", "deepstream": "config_infer.txt", "cpp": "example.cpp"}


@pytest.fixture
def bundle(tmp_path):
    return bundles.image_classifier(tmp_path / "net")


def another(bundle):
    shutil.rmtree(bundle)
    return bundles.images(bundle, "z = Tanh(x)", "float[N, 3, 6, 10] z", sizes=(1, 2))


@pytest.mark.parametrize("to", KINDS)
def test_it_says_what_it_wrote(bundle, tmp_path, to):
    before, run = snapshot(bundle), cli("deploy", bundle, "--to", to, "-o", tmp_path / "out", "--json")
    said = json.loads(run.stdout)
    assert (set(said["files"]), snapshot(bundle)) == (set(snapshot(tmp_path / "out")), before)
    assert (
        Path(said["engines"]["net"]).name
        in (tmp_path / "out" / KINDS[to].replace("example.cpp", "model.h")).read_text()
    )


def test_a_moved_folder_builds_and_validates_its_engine(bundle, tmp_path, on_cpu):
    moved = migrate.deploy(bundle, tmp_path / "out", to="cpp").path.rename(tmp_path / "moved")
    shutil.rmtree(bundle)
    built = build_engine(moved)
    assert (built.returncode, "Engine matches NumPy" in built.stdout) == (0, True), built.stderr
    assert (moved / record(moved)["engines"]["net"]["file"]).is_file()


def test_a_bundle_of_the_first_format_gets_todays_checker(tmp_path, on_cpu):
    done = migrate.deploy(Path(__file__).parents[1] / "bundle/bundle_v1", tmp_path, to="triton")
    assert build_engine(done.path).returncode == 0


def test_a_wrong_engine_is_not_kept_and_stops_no_other(tmp_path, on_cpu):
    done = migrate.deploy(
        [classifier(tmp_path / "bad", fault=0.5), smoother(tmp_path / "good")], tmp_path / "out", to="triton"
    )
    built = build_engine(done.path)
    assert (built.returncode, "no new engine for bad" in built.stderr) == (1, True)
    assert {name: path.exists() for name, path in done.engines.items()} == {"bad": False, "good": True}


def test_the_builder_has_old_syntax():
    ast.parse((TEMPLATES / BUILDER).read_text(), feature_version=(3, 6))


def test_the_bindings_are_those_of_the_systems_tensorrt(monkeypatch):
    library = SimpleNamespace(
        getInferLibVersion=lambda: 101302, cudaRuntimeGetVersion=lambda result: setattr(result._obj, "value", 13000)
    )
    monkeypatch.setattr("ctypes.CDLL", lambda name: library)
    assert runpy.run_path(str(TEMPLATES / BUILDER))["bindings_package"]() == "tensorrt-cu13-bindings==10.13.2.*"


@pytest.mark.parametrize("to", KINDS)
def test_a_users_file_is_never_overwritten(bundle, tmp_path, to):
    (file := tmp_path / "out" / KINDS[to]).parent.mkdir(parents=True)
    file.write_text("mine")
    run = cli("deploy", bundle, "--to", to, "-o", tmp_path / "out")
    assert (run.exit_code, f"{KINDS[to]} is in the way" in run.stderr) == (2, True)
    assert snapshot(tmp_path / "out") == {KINDS[to]: b"mine"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net", "out"]


@pytest.mark.parametrize("to", KINDS)
def test_a_second_run_keeps_changes_and_other_files(bundle, tmp_path, to):
    first = migrate.deploy(bundle, out := tmp_path / "out", to=to)
    original = (out / KINDS[to]).read_bytes()
    for path in (out / KINDS[to], out / "notes.txt", first.engines["net"]):
        path.write_text("mine")
    before = snapshot(out)
    assert "keeps your changes" in migrate.deploy(bundle, out, to=to).notes[-1]
    with pytest.raises(migrate.InputError, match=f"{KINDS[to]} was changed"):
        migrate.deploy(another(bundle), out, to=to)
    assert snapshot(out) == before
    (out / KINDS[to]).write_bytes(original)
    second = migrate.deploy(bundle, out, to=to)
    assert not second.engines["net"].exists()
    assert set(snapshot(out)) == {*second.files, "notes.txt", first.engines["net"].relative_to(out).as_posix()}


def test_links_and_records_lead_nowhere_else(bundle, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out/data").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(migrate.InputError, match="is in the way"):
        migrate.deploy(bundle, tmp_path / "out", to="cpp")
    (tmp_path / "out/data").unlink()
    out = migrate.deploy(bundle, tmp_path / "out", to="cpp").path
    shutil.copy(out / "engine.h", tmp_path / "elsewhere")
    stored = record(out)
    stored["files"]["../elsewhere/engine.h"] = stored["files"]["engine.h"]
    (out / "deployment.json").write_text(json.dumps(stored))
    migrate.deploy(bundle, out, to="cpp")
    assert list(snapshot(tmp_path / "elsewhere")) == ["engine.h"]


def test_a_private_bundle_stays_private(bundle, tmp_path):
    bundle.chmod(0o700)
    out = migrate.deploy(bundle, tmp_path / "out", to="triton").path
    assert [stat.S_IMODE((out / "net" / name).stat().st_mode) for name in ("1", "warmup")] == [0o700] * 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("none --to cpp -o out", "does not exist"),
        ("net --to cpp -o net/cpp", "which is an input"),
        ("net --to triton -o .", "which is an input"),
        ("net --to cpp -o net/model.onnx", "is a file"),
        ("net --to cpp -o out --config old.txt", "only with --to deepstream"),
        ("net --to deepstream -o out --config old.txt", "does not exist"),
        ("net --to triton -o out --name ../up", "--name _up"),
        ("net zoo/net --to cpp -o out", "would both be"),
        ("zoo --to cpp -o out", "takes one bundle"),
        ("zoo --to triton -o out", "scalar: 'y' is a scalar"),
        ("edited --to triton -o out", "trt-migrate build edited"),
        ("failed --to triton -o out", "failed run"),
        ("net --to triton -o foreign", "is not trt-migrate's"),
        ("net --to triton -o newer", "newer trt-migrate"),
        ("net --to cpp -o repository", "holds the files for triton"),
    ],
)
def test_bad_input(bundle, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    for copy in ("zoo/net", "edited", "failed"):
        shutil.copytree(bundle, copy)
    bundles.rows(tmp_path / "zoo/scalar", "y = ReduceSum<keepdims = 0>(x)", "float y")
    bundles.changed(tmp_path / "failed", status="mismatch")
    (tmp_path / "edited/model.onnx").write_bytes(b"other")
    for name, content in ("foreign", []), ("newer", {"format_version": 2, "to": "x"}), ("repository", {"to": "triton"}):
        (tmp_path / name).mkdir()
        (tmp_path / name / "deployment.json").write_text(json.dumps(content))
    before, run = snapshot(tmp_path), cli("deploy", *words.split())
    assert (run.exit_code, message in run.stderr, snapshot(tmp_path)) == (2, True, before), run.stderr


def test_a_folder_of_bundles_gives_one_repository_that_grows(tmp_path):
    for name in ("a", "vision/b c", "d.failed", ".hidden"):
        bundles.rows(tmp_path / "zoo" / name, sizes=(1, 1))
    bundles.changed(tmp_path / "zoo/d.failed", status="failed")
    for _ in range(2):
        done = migrate.deploy(tmp_path / "zoo", out := tmp_path / "zoo/models", to="triton")
        assert (list(done.engines), "d.failed" in done.warnings[0]) == (["a", "vision-b_c"], True)
    before = snapshot(out)
    migrate.deploy(smoother(tmp_path / "e"), out, to="triton", name="stream")
    assert list(record(out)["engines"]) == ["a", "vision-b_c", "stream"]
    assert [name for name in before if before[name] != snapshot(out)[name]] == ["deployment.json"]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (bundles.rows, "batches up to 4"),
        (bundles.two_profiles, "batches up to 4"),
        (lambda f: bundles.two_profiles(f, (1, 2), (4, 5)), "every batch from 1 to 5"),
        (lambda f: bundles.rows(f, sizes=(2, 4)), "every batch from 1 to 4"),
        (lambda f: bundles.rows(f, sizes=(2, 2)), "is fixed"),
        (lambda f: bundles.rows(f, "m = ReduceMean<axes = [0]>(x) y = Sub(x, m)"), "depends on the rest"),
        (lambda f: bundles.rows(f, "y = CumSum(x, a)", constants={"a": np.array(0)}), "depends on the rest"),
        (lambda f: bundles.rows(f, "n = Size(x) c = Cast<to = 1>(n) y = Div(x, c)"), "depends on the rest"),
        (lambda f: bundles.rows(f, "y = Concat<axis = 0>(x, x)", "float[] y"), "no row for each sample"),
        (lambda f: classifier(f, bias=200), "no stored batch has two different results"),
    ],
)
def test_requests_are_joined_only_where_that_changes_no_result(tmp_path, make, reason):
    done = migrate.deploy(make(tmp_path / "net"), tmp_path / "out", to="triton")
    assert reason in done.notes[0]
    assert ("dynamic_batching" in (done.path / "net/config.pbtxt").read_text()) == ("batches up" in reason)
