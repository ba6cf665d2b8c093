"""What runs, what it is compared with, and when the gate fails."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from scipy.stats import binomtest

import migrate
from migrate.bundle.folder import Bundle
from migrate.bundle.report import Preprocessing
from migrate.validation.intervals import paired
from tests.cli.test_startup import ONNX, TENSORFLOW, TENSORRT, run_without
from tests.evaluation import sets
from tests.helpers import cli
from tests.runtime import handmade

PIXELS, LABELS = sets.striped(400)
MEANS = PIXELS.mean(2)


def test_the_figures_are_those_of_a_count_by_hand(tmp_path):
    found = migrate.evaluate(sets.classifier(tmp_path / "b", damage=0.1001), PIXELS, LABELS)
    scores = MEANS / 255 + 0.1001 * (np.arange(8) == 0)
    ours, theirs = scores.argmax(1), MEANS.argmax(1)
    top1, interval = found.metrics["top1"], binomtest(int((ours == LABELS).sum()), 400).proportion_ci(method="wilson")
    assert (top1.tested.value, top1.fp32.value) == ((ours == LABELS).mean(), (theirs == LABELS).mean())
    assert [top1.tested.low, top1.tested.high] == pytest.approx(interval)
    assert top1.drop.low < top1.drop.value == pytest.approx(top1.fp32.value - top1.tested.value)
    assert found.metrics["top5"].tested.value == (np.argsort(-scores)[:, :5] == LABELS[:, None]).any(1).mean()
    assert found.agreement["same_class"].value == (ours == theirs).mean() < 1
    lost = {f"data[{index}]" for index in np.flatnonzero((theirs == LABELS) & (ours != LABELS))}
    assert {worst.sample for worst in found.worst[: len(lost)]} <= lost
    assert (found.passed, found.gpu) == (None, None)
    assert found.verdict.endswith("engine not run")
    assert json.loads((tmp_path / "b.evaluation/evaluation.json").read_text())["samples"] == 400


def test_the_interval_of_a_drop_covers_the_truth():
    draws = np.random.default_rng(0).multinomial(300, [0.03, 0.01, 0.96], 2000)
    covered = [low <= 0.02 <= high for low, high in (paired(lost, gained, 300) for lost, gained, _ in draws)]
    assert 0.94 < np.mean(covered) < 0.98


@pytest.mark.parametrize("batch", [1, 7])
def test_the_engine_passes_and_a_damaged_one_fails(tmp_path, runtime, batch):
    good, bad = sets.classifier(tmp_path / "good", batch=batch), sets.classifier(tmp_path / "bad", 0.5, batch)
    migrate.build(good, runs=2)
    found = migrate.evaluate(good, PIXELS, LABELS, max_drop=0.5, require_gpu=True)
    assert (found.passed, found.gate, Path(found.file).name) == (True, "top1", "model.engine")
    assert found.metrics["top1"].fp32.value == (MEANS.argmax(1) == LABELS).mean()
    assert found.gpu in found.verdict
    unproven = sets.bundle(tmp_path / "other", lambda _: onnx.load(bad / "model.onnx"), (batch, 8, 12, 1))
    with pytest.raises(migrate.AccuracyError, match="top-1 drops by") as failure:
        migrate.evaluate(good, PIXELS, LABELS, max_drop=0.5, engine=migrate.build(unproven, runs=2).engine_path)
    assert failure.value.evaluation.metrics["top1"].drop.low > 0.05


def test_without_a_gpu_the_verdict_says_so(striped, without_gpu):
    migrate.build("bundle")
    run = cli("evaluate", "bundle", "--data", "set", "--max-drop", "1")
    assert (run.exit_code, "in ONNX Runtime" in run.stdout, "48 of 48" in run.stderr) == (0, True, True)
    assert "there is no GPU here" in run.stderr
    assert cli("evaluate", "bundle", "--data", "set", "--require-gpu").exit_code == 3


@pytest.mark.parametrize("damage", [0.5, np.nan])
@pytest.mark.parametrize(
    ("labels", "last", "gate"),
    [
        (LABELS, "Softmax", "top1"),
        (False, "Softmax", "same_class"),
        (False, "Identity", "within_tolerance"),
        (np.roll(LABELS, 1), "Softmax", "same_class"),  # With wrong labels, neither model has any accuracy to lose.
    ],
)
def test_every_gate_can_fail(tmp_path, labels, last, gate, damage):
    assert migrate.evaluate(sets.classifier(tmp_path / "good", last=last), PIXELS, labels, max_drop=0).gate == gate
    with pytest.raises(migrate.AccuracyError):
        migrate.evaluate(sets.classifier(tmp_path / "bad", damage, last=last), PIXELS, labels, max_drop=1)


def test_the_command_exits_1_with_the_figures(striped):
    sets.classifier(Path("bad"), 0.5)
    run = cli("evaluate", "bad", "--data", "set", "--max-drop", "1", "--json", "-o", "out")
    assert (run.exit_code, json.loads(run.stdout)["passed"]) == (1, False)
    assert Path("out/evaluation.html").read_text().count("data:image/png") == 12


def test_a_damaged_model_is_never_its_own_reference(tmp_path):
    rows, labels = handmade.noise(200, 8), (handmade.noise(200, 8) @ handmade.MATRIX).argmax(1)
    good, bad = handmade.classifier(tmp_path / "good"), handmade.classifier(tmp_path / "bad")
    alone = migrate.evaluate(good, rows, labels, max_drop=0)
    assert (alone.passed, alone.agreement, alone.metrics["top1"].tested.value) == (None, {}, 1)
    assert "it is the fp32 model itself" in alone.verdict
    for name in ("model.onnx", "fp32.onnx"):
        onnx.save(handmade.classifier_model(fault=3), bad / name)
    with pytest.raises(migrate.MismatchError, match="gives other values than NumPy"):
        migrate.evaluate(bad, rows, labels, max_drop=1)
    with pytest.raises(migrate.AccuracyError):
        migrate.evaluate(bad, rows, labels, max_drop=1, baseline=good)
    assert migrate.evaluate(bad, rows, labels).baseline is None
    with pytest.raises(migrate.InputError, match="differ in the input or output"):
        migrate.evaluate(bad, rows, labels, baseline=sets.classifier(tmp_path / "other"))


def test_each_sample_starts_from_the_first_state(tmp_path):
    good, bad = handmade.smoother(tmp_path / "good"), handmade.smoother(tmp_path / "bad", keep=0.8)
    shutil.copytree(good, tmp_path / "same")
    assert migrate.evaluate(tmp_path / "same", handmade.noise(20, 8), max_drop=0, baseline=good).passed
    with pytest.raises(migrate.AccuracyError):
        migrate.evaluate(bad, handmade.noise(20, 8), max_drop=0, baseline=good)


def test_a_stored_function_runs_only_when_allowed(striped):
    pixels, labels, _ = striped
    report = Bundle.open("bundle").report._replace(preprocessing=Preprocessing(function="preprocess.py:prepare"))
    Path("bundle/report.json").write_text(report.to_json())
    source = "import numpy\nopen('ran', 'w').close()\nprepare = lambda image: 1 - numpy.asarray(image) / 255"
    Path("bundle/preprocess.py").write_text(source)
    with pytest.raises(migrate.InputError, match="--allow-code"):
        migrate.evaluate("bundle", "set")
    assert not Path("ran").exists()
    found = migrate.evaluate("bundle", "set", allow_code=True)
    assert found.metrics["top1"].tested.value == (pixels.mean(2).argmin(1) == labels).mean()


def test_only_an_earlier_evaluation_is_replaced(striped):
    before = {path: path.read_bytes() for path in Path("bundle").rglob("*") if path.is_file()}
    Path("out").mkdir()
    Path("out/evaluation.json").write_text("[]")
    for _ in range(2):
        migrate.evaluate("bundle", "set", output_dir="out")
    assert {path.name for path in Path("out").iterdir()} == {
        "evaluation.json",
        "evaluation.json.old",
        "evaluation.html",
    }
    assert {path: path.read_bytes() for path in Path("bundle").rglob("*") if path.is_file()} == before


def test_a_target_needs_neither_tensorflow_nor_onnx(striped, tmp_path):
    code = "from migrate.cli import main\nmain.main(['evaluate', 'bundle', '--data', 'set', '--max-drop', '0'])"
    done = run_without((*TENSORFLOW, *ONNX, *TENSORRT, "scipy", "pycocotools"), code, tmp_path)
    assert (done.returncode, "Passed" in done.stdout) == (0, True), done.stderr
