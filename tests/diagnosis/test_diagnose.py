"""`diagnose` names the node, and its minimal bundle repeats the fault."""

import json

import numpy as np
import onnx
import pytest

import migrate
from migrate.diagnosis import matching
from tests.diagnosis.faults import deep, spoil_convolution
from tests.helpers import cli, save


@pytest.fixture
def bundle(tmp_path):
    return migrate.convert(save(tmp_path, deep), tmp_path / "out", build=False).path


def test_a_right_bundle_has_no_fault(bundle):
    found = migrate.diagnose(bundle)
    assert (found.exit_status, found.node) == (0, None)


@pytest.mark.parametrize("layer", [0, 3, 5])
def test_a_planted_fault_is_found(bundle, layer):
    spoil_convolution(bundle, (layer + 0.5) / 6)
    run = cli("diagnose", bundle, "--json")
    found = json.loads(run.stdout)
    assert (run.exit_code, found["node"], found["op"]) == (1, f"conv{layer}", "Conv2D")
    assert [point["passed"] for point in found["points"]] == sorted(
        (p["passed"] for p in found["points"]), reverse=True
    )
    minimal = bundle / "diagnosis/minimal"
    assert [node.op_type for node in onnx.load(minimal / "model.onnx").graph.node].count("Conv") == 1
    assert cli("build", minimal).exit_code == 1


def test_stored_values_stand_in_for_the_model(bundle):
    migrate.diagnose(bundle, store=True)
    (bundle.parent / "model.pb").unlink()
    spoil_convolution(bundle, 0.5)
    assert migrate.diagnose(bundle).node == "conv3"


def test_a_model_that_has_gone_is_asked_for(bundle):
    moved = (bundle.parent / "model.pb").rename(bundle.parent / "moved.pb")
    spoil_convolution(bundle, 0.5)
    with pytest.raises(migrate.InputError, match="--model"):
        migrate.diagnose(bundle)
    assert migrate.diagnose(bundle, model=moved).node == "conv3"


def test_a_wrong_conversion_is_found_from_the_failed_run(tmp_path):
    def forgetful(op, x):
        return x if op.name == "tanh2" else x.apply("Tanh")

    with pytest.raises(migrate.MismatchError) as failure:
        migrate.convert(save(tmp_path, deep), tmp_path / "out", lowerings={"Tanh": forgetful})
    assert migrate.diagnose(failure.value.failed_dir).node == "tanh2"


@pytest.mark.parametrize("name", ["squeezenet", "mobilenet_v2_keras"])
def test_a_fault_in_the_middle_of_a_real_model(shared, tmp_path, name):
    bundle = migrate.convert(shared / "models/real" / name / "model.pb", tmp_path / "out", build=False).path
    planted, found = spoil_convolution(bundle, 0.5), migrate.diagnose(bundle)
    assert planted in found.nodes
    assert "Conv" in found.op
    assert len(found.nodes) < 12


def test_a_large_model_is_stored_within_the_limits(bundle, monkeypatch):
    monkeypatch.setattr(matching, "MOST_VALUES", 24 * 32 * 8 * 6)
    monkeypatch.setattr(matching, "MOST_BYTES", 400_000)
    spoil_convolution(bundle, 0.5)
    assert "conv3" in migrate.diagnose(bundle).nodes
    files = list(bundle.glob("diagnosis/reference/*.npz"))
    assert 0 < sum(file.stat().st_size for file in files) <= matching.MOST_BYTES
    assert all(0 < sum(array.size for array in np.load(file).values()) <= matching.MOST_VALUES for file in files)
