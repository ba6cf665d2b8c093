"""`build`, `validate` and check.py judge by the same rules."""

import json
import shutil

import numpy as np
import pytest

import migrate
from migrate.validation.arrays import TOLERANCES, Noise
from migrate.validation.compare import Criteria
from tests.helpers import cli
from tests.runtime.handmade import check_py, classifier, classifier_model, noise, onnx_model, smoother, write_bundle
from tests.validation import answers


def assert_both_exit(bundle, status, text=""):
    board, own = check_py(bundle), cli("build", bundle, "--runs", 4)
    assert (board.returncode, own.exit_code) == (status, status), board.stderr + own.output
    assert text in board.stdout + board.stderr
    assert text in own.output
    assert (bundle / "target.engine").exists() == (bundle / "model.engine").exists() == (status == 0)


@pytest.mark.parametrize("bias", [0, 30], ids=["in the output", "behind a saturated softmax"])
def test_one_wrong_weight_exits_1(runtime, tmp_path, bias):
    assert_both_exit(classifier(tmp_path / "right", bias=bias), 0, "Engine matches NumPy on the")
    assert_both_exit(classifier(tmp_path / "wrong", bias=bias, fault=0.1), 1, "logits: " if bias else "scores: ")


@pytest.mark.parametrize("mistake", [None, *answers.FAULTS])
def test_each_sort_of_wrong_detections_exits_1(on_cpu, tmp_path, mistake):
    """The model looks up its answer by the input."""
    given = [answers.wrong(mistake, seed=seed) if mistake else answers.right(seed=seed) for seed in range(3)]
    tables = {f"all_{name}": np.concatenate([answer[name] for answer in given]) for name in answers.OUTPUTS}
    text = "g (int32[1] image) => (float[1, 100, 4] boxes, float[1, 100] scores, float[1, 100] classes, float[1] count)"
    model = onnx_model(text + "{" + " ".join(f"{n} = Gather(all_{n}, image)" for n in answers.OUTPUTS) + "}", tables)
    feeds = [{"image": np.array([seed], np.int32)} for seed in range(3)]
    criteria = Criteria(TOLERANCES["fp16"], {}, answers.OUTPUTS)
    bundle = write_bundle(tmp_path / "b", model, lambda image: answers.right(seed=image[0]), feeds, criteria=criteria)
    assert_both_exit(bundle, 1 if mistake else 0)


def test_a_fault_in_one_run_of_three_exits_1(on_cpu, tmp_path):
    bundle = classifier(tmp_path / "bundle", model=classifier_model(unsteady=0.01))
    assert_both_exit(bundle, 1, "runs differed from the first")


def test_an_error_that_grows_from_call_to_call_exits_1(runtime, tmp_path):
    assert_both_exit(smoother(tmp_path / "bundle", keep=0.9005), 1, "in call ")


def test_a_crash_of_the_builder_is_a_message(on_cpu, tmp_path):
    assert_both_exit(classifier(tmp_path / "bundle", model=classifier_model(crash=1)), 3, "crashed while building")


def test_a_widened_tolerance_shows_in_the_verdict_and_is_not_kept(on_cpu, tmp_path):
    bundle = classifier(tmp_path / "bundle", fault=0.02)
    assert "only within a widened tolerance of rtol 0.1 " in migrate.build(bundle, rtol=0.1, runs=1).verdict
    assert "only within a widened tolerance" in check_py(bundle, "--rtol", "0.1").stdout
    assert cli("validate", bundle).exit_code == cli("build", bundle).exit_code == check_py(bundle).returncode == 1
    assert "only within" not in migrate.build(classifier(tmp_path / "exact"), rtol=0.1, runs=1).verdict


def test_a_pass_within_the_references_noise_shows_in_the_verdict(on_cpu, tmp_path):
    criteria = Criteria(TOLERANCES["fp32"], {"scores": Noise(0.01, 0.001, 0.2)})
    assert_both_exit(classifier(tmp_path / "b", fault=0.02, criteria=criteria), 0, "only within the reference's own")


def test_int8_figures_stand_in_the_verdict_with_their_interval(on_cpu, tmp_path):
    figures = {"cosine": 1, "top1_agreement": 1.0, "top1_low": 0.676, "top1_high": 1.0, "samples": 8, "held_out": True}
    bundle = classifier(tmp_path / "bundle", precision="int8", accuracy={"scores": figures})
    assert_both_exit(bundle, 0, "top-1 agreement 100.0% (95% interval 67.6% to 100.0%) on 8 held-out samples")


def test_an_engine_from_elsewhere_is_held_to_the_bundles_samples(runtime, tmp_path):
    own = classifier(tmp_path / "own")
    same = migrate.build(classifier(tmp_path / "same"), runs=1).engine_path
    other = migrate.build(classifier(tmp_path / "other", bias=30), runs=1).engine_path
    for engine, status in ((same, 0), (other, 1)):
        assert cli("validate", own, "--engine", engine).exit_code == status
        assert check_py(own, "--engine", engine).returncode == status
    shutil.copy(other, own)
    assert cli("validate", own).exit_code == 1
    (own / "model.engine").write_bytes(same.read_bytes()[:1000])
    run = cli("validate", own)
    assert run.exit_code == 3
    assert "Traceback" not in run.output


def test_validate_records_its_runs(runtime, tmp_path):
    bundle = migrate.build(classifier(tmp_path / "bundle"), runs=2).path
    assert migrate.validate(bundle, runs=3).status == "validated"
    assert json.loads((bundle / "report.json").read_text())["engine"]["runs"] == 3


def test_every_type_with_several_inputs_and_outputs(runtime, tmp_path):
    from migrate.runtime.backends.installed import machine

    kinds = {"float": ("f4", 1), "float16": ("f2", 10), "int32": ("i4", 6), "uint8": ("u1", 2), "bool": ("?", 9)}
    kinds |= {} if machine().target.is_weakly_typed else {"int64": ("i8", 7), "int8": ("i1", 3)}
    inputs, outputs = (", ".join(f"{kind}[N, 64] {side}_{kind}" for kind in kinds) for side in ("in", "out"))
    body = "".join(
        f"a_{k} = Cast<to = 1>(in_{k}) b_{k} = Sub(top_{k}, a_{k}) out_{k} = Cast<to = {number}>(b_{k}) "
        for k, (_, number) in kinds.items()
    )
    tops = {kind: 1 if kind == "bool" else 100 for kind in kinds}

    def feed(batch, seed):
        unit = np.abs(noise(batch, 64, seed=seed))
        return {f"in_{kind}": np.round(unit * tops[kind]).astype(dtype) for kind, (dtype, _) in kinds.items()}

    def reference(**fed):
        return {f"out_{k}": (tops[k] - fed[f"in_{k}"].astype("f4")).astype(dtype) for k, (dtype, _) in kinds.items()}

    constants = {f"top_{kind}": np.array([[top]], np.float32) for kind, top in tops.items()}
    model = onnx_model(f"g ({inputs}) => ({outputs}) {{ {body} }}", constants)
    bundle = write_bundle(tmp_path / "b", model, reference, [feed(1, 0), feed(3, 1), feed(3, 2)])
    assert [c.max_error for c in migrate.build(bundle).comparisons if c.subject == "engine"] == [0] * len(kinds)
    with migrate.Engine(bundle) as engine:
        got = engine(feed(2, 3))
    for name, want in reference(**feed(2, 3)).items():
        assert (got[name].dtype, got[name].tolist()) == (want.dtype, want.tolist())


def test_bench(runtime, tmp_path):
    bundle = migrate.build(classifier(tmp_path / "bundle"), runs=1).path
    found = migrate.bench(bundle, inputs={"x": (2, 8)}, seconds=0.05)
    assert found.shapes == {"x": [2, 8]}
    assert 0 < found.latency_ms["median"] <= found.latency_ms["p99"]
    assert found.cuda_graph
    assert found.layers_ms
    assert "inferences a second" in cli("bench", bundle, "--seconds", 0.05).output


def test_doctor_runs_an_engine(runtime):
    assert {ability.name: ability.works for ability in migrate.doctor().abilities}["run"]
