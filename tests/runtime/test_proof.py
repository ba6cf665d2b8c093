"""`build` and `validate` with an engine that really runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import migrate
from tests.helpers import cli
from tests.runtime.handmade import classifier, noise, write_bundle

pytestmark = pytest.mark.gpu


def test_a_stored_bundle_is_validated_against_tensorflows_outputs(tmp_path):
    bundle = shutil.copytree(Path(__file__).parents[1] / "spine" / "bundle_v1", tmp_path / "bundle")
    run = cli("build", bundle, "--require-gpu")
    assert run.exit_code == 0, run.output
    assert "Engine matches TensorFlow" in run.output
    report = json.loads((bundle / "report.json").read_text())
    assert (report["status"], report["engine"]["runs"]) == ("validated", 100)
    assert migrate.validate(bundle, runs=3).status == "validated"


@pytest.mark.parametrize("bias", [0, 30], ids=["in the output", "behind a saturated softmax"])
def test_one_wrong_weight_exits_1(tmp_path, bias):
    assert cli("build", classifier(tmp_path / "right", bias=bias)).exit_code == 0
    run = cli("build", classifier(tmp_path / "wrong", bias=bias, fault=0.1))
    assert run.exit_code == 1
    assert ("logits: " if bias else "scores: ") in run.output
    assert not (tmp_path / "wrong" / "model.engine").exists()


def test_an_engine_from_elsewhere_is_held_to_the_bundles_samples(tmp_path):
    own = classifier(tmp_path / "own")
    same = migrate.build(classifier(tmp_path / "same"), runs=1).engine_path
    assert cli("validate", own, "--engine", same).exit_code == 0
    other = migrate.build(classifier(tmp_path / "other", bias=30), runs=1).engine_path
    assert cli("validate", own, "--engine", other).exit_code == 1
    shutil.copy(other, own)
    assert cli("validate", own).exit_code == 1
    (own / "model.engine").write_bytes(same.read_bytes()[:1000])
    run = cli("validate", own)
    assert run.exit_code in (2, 3)
    assert "Traceback" not in run.output


def test_every_type_with_several_inputs_and_outputs(tmp_path):
    kinds = {"float": "f4", "float16": "f2", "int32": "i4", "int64": "i8", "int8": "i1", "uint8": "u1", "bool": "?"}
    inputs, outputs = (", ".join(f"{kind}[N, 64] {side}_{kind}" for kind in kinds) for side in ("in", "out"))
    numbers = {"float": 1, "float16": 10, "int32": 6, "int64": 7, "int8": 3, "uint8": 2, "bool": 9}
    body = "".join(
        f"a_{k} = Cast<to = 1>(in_{k}) b_{k} = Sub(top_{k}, a_{k}) out_{k} = Cast<to = {numbers[k]}>(b_{k}) "
        for k in kinds
    )
    tops = {kind: 1 if kind == "bool" else 100 for kind in kinds}

    def feed(batch, seed):
        unit = np.abs(noise(batch, 64, seed=seed))
        return {f"in_{kind}": np.round(unit * tops[kind]).astype(dtype) for kind, dtype in kinds.items()}

    def reference(**fed):
        return {f"out_{k}": (tops[k] - fed[f"in_{k}"].astype("f4")).astype(dtype) for k, dtype in kinds.items()}

    constants = {f"top_{kind}": np.array(top, np.float32) for kind, top in tops.items()}
    feeds = [feed(1, 0), feed(3, 1), feed(3, 2)]
    bundle = write_bundle(tmp_path / "b", f"g ({inputs}) => ({outputs}) {{ {body} }}", reference, feeds, constants)
    assert [c.max_error for c in migrate.build(bundle).comparisons if c.subject == "engine"] == [0] * len(kinds)
    with migrate.Engine(bundle) as engine:
        got = engine(feed(2, 3))
    for name, want in reference(**feed(2, 3)).items():
        np.testing.assert_array_equal(got[name], want, strict=True)


def test_doctor_runs_an_engine():
    assert {ability.name: ability.works for ability in migrate.doctor().abilities}["run"]
