"""A finished bundle: what it records, moving it, and what happens when it has been changed since."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import migrate
from migrate.bundle.folder import Bundle
from tests.helpers import cli, save, small_cnn, weights

STORED = Path(__file__).parent / "bundle_v1"


def hidden_logits(tf):
    logits = tf.matmul(tf.placeholder(tf.float32, [None, 8], "x"), weights(8, 40), name="logits")
    tf.nn.softmax(logits + np.eye(40, dtype=np.float32)[0] * 30, name="scores")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    migrate.convert(save(folder, small_cnn), folder / "plain", inputs={"image": "1x6x8x3..3x6x8x3"})
    migrate.convert(save(folder, hidden_logits, "saturated.pb"), folder / "saturated")
    return folder


@pytest.fixture
def plain(originals, tmp_path):
    return shutil.copytree(originals / "plain", tmp_path / "moved")


@pytest.fixture
def saturated(originals, tmp_path):
    return shutil.copytree(originals / "saturated", tmp_path / "saturated")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_report(bundle, change):
    report = json.loads((bundle / "report.json").read_text())
    change(report)
    (bundle / "report.json").write_text(json.dumps(report))


def alter_one_weight(bundle):
    model = onnx.load(bundle / "model.onnx")
    tensor = next(tensor for tensor in model.graph.initializer if list(tensor.dims) in ([5, 7], [8, 40]))
    array = onnx.numpy_helper.to_array(tensor).copy()
    array[1, 1] += 0.2
    tensor.raw_data = array.tobytes()
    onnx.save(model, bundle / "model.onnx")


def test_the_report_records_the_run(originals):
    text = (originals / "plain" / "report.json").read_text()
    report = json.loads(text)
    assert report["format_version"] == 1
    assert report["model"]["sha256"] == hashlib.sha256((originals / "model.pb").read_bytes()).hexdigest()
    assert {"tensorflow", "tf2onnx", "onnx", "python"} <= set(report["versions"])
    assert {"read", "export", "reference", "rewrite", "build"} <= {stage["name"] for stage in report["stages"]}
    assert all(stage["ok"] and stage["seconds"] >= 0 for stage in report["stages"])
    assert any(record["applied"] for record in report["rewrites"])
    assert ("onnx", "scores", True) in [(c["subject"], c["output"], c["passed"]) for c in report["comparisons"]]
    assert "matches TensorFlow" in report["verdict"]
    assert report["model"].pop("path") == str(originals / "model.pb")
    assert str(originals) not in json.dumps(report)


def test_the_samples_hold_both_ends_of_the_range_and_no_pickle(plain):
    batches = {len(np.load(path, allow_pickle=False)["in:image"]) for path in (plain / "samples").iterdir()}
    assert batches == {1, 2, 3}


def test_a_moved_bundle_builds_and_keeps_the_users_files(plain):
    (plain / "model.engine").unlink()
    (plain / "notes.txt").write_text("mine")
    assert cli("build", plain, "--runs", 2).exit_code == 0
    assert (plain / "model.engine").stat().st_size
    assert (plain / "notes.txt").read_text() == "mine"


def test_a_bundle_of_format_version_1_opens_and_builds(tmp_path):
    bundle = Bundle.open(shutil.copytree(STORED, tmp_path / "old"))
    assert bundle.report.format_version == 1
    assert [(spec.name, spec.max_shape) for spec in bundle.report.inputs] == [("x", [2, 3])]
    assert bundle.report.criteria.tolerance.rtol == 1e-3
    assert all(sample.outputs["y"].shape[1] == 4 for sample in bundle.samples())
    assert migrate.build(bundle.path, runs=2).engine_path.is_file()


@pytest.mark.parametrize("name", ["plain", "saturated"])
def test_one_altered_weight_exits_1_and_changes_nothing(request, name):
    bundle = request.getfixturevalue(name)
    alter_one_weight(bundle)
    before = contents(bundle)
    run = cli("build", bundle, "--runs", 2)
    assert run.exit_code == 1
    assert "model.onnx has changed" in run.output
    assert contents(bundle) == before
    failed = bundle.with_name(bundle.name + ".failed")
    assert json.loads((failed / "report.json").read_text())["status"] == "mismatch"
    assert cli("build", failed).exit_code == 2


@pytest.mark.parametrize("how", ["named", "copied in", "stale"])
def test_another_engine_is_not_validated_on_outputs_that_show_nothing(saturated, plain, how):
    arguments = ["--engine", plain / "model.engine"] if how == "named" else []
    if how == "copied in":
        shutil.copy(plain / "model.engine", saturated)
    if how == "stale":
        alter_one_weight(saturated)
    run = cli("validate", saturated, *arguments)
    assert run.exit_code == 2
    assert "cannot show whether it is right" in run.output


def drop_outputs(bundle):
    with np.load(bundle / "samples" / "001.npz") as stored:
        arrays = {key.replace("out:scores", "out:other"): stored[key] for key in stored}
    np.savez(bundle / "samples" / "001.npz", **arrays)


DAMAGE = {
    "one sample's answer passes": lambda b: edit_report(b, lambda r: r["criteria"]["tolerance"].update(rtol=1e9)),
    "holds no samples": lambda b: edit_report(b, lambda r: r.update(samples=[])),
    "no sample has that shape": lambda b: edit_report(b, lambda r: r["inputs"][0].update(max_shape=[64, 6, 8, 3])),
    "has no values for 'scores'": drop_outputs,
    "002.npz is damaged": lambda b: (b / "samples" / "002.npz").unlink(),
    "000.npz is damaged": lambda b: (b / "samples" / "000.npz").write_bytes(b"PK\x03\x04 cut short"),
    "report.json is damaged": lambda b: (b / "report.json").write_text('{"format_version": 1, "inputs": 3'),
    "newer trt-migrate": lambda b: edit_report(b, lambda r: r.update(format_version=99)),
    "has no model.onnx": lambda b: (b / "model.onnx").unlink(),
    "not a bundle": lambda b: (b / "report.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_changed_bundle_is_refused(plain, message):
    DAMAGE[message](plain)
    run = cli("build", plain)
    assert run.exit_code == 2
    assert message in run.output


def test_a_tolerance_that_passes_anything_is_refused_on_the_target(plain):
    run = cli("build", plain, "--rtol", 0.99, "--atol", 0.99)
    assert run.exit_code == 2
    assert "No check could fail" in run.output


def test_without_a_gpu_the_verdict_says_what_is_left(plain, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = cli("build", plain)
    assert run.exit_code == 0
    assert "ONNX matches TensorFlow; engine built, not run" in run.output
    assert f"trt-migrate build {plain}" in run.output
    for arguments in (["build", plain, "--require-gpu"], ["validate", plain]):
        run = cli(*arguments)
        assert run.exit_code == 3
        assert "there is no GPU here" in run.output
