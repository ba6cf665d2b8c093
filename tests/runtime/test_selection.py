"""`bench`, the choice among candidates, device arrays and the board's checker, with engines that really run."""

import json
import subprocess
import sys

import numpy as np
import pytest

import migrate
from migrate.runtime import checker as check
from tests.helpers import cli
from tests.runtime.handmade import classifier, noise, with_candidates

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return migrate.build(classifier(tmp_path_factory.mktemp("speed") / "bundle"), runs=1).path


def test_bench(bundle):
    found = migrate.bench(bundle, inputs={"x": (2, 8)}, seconds=0.05)
    assert found.shapes == {"x": [2, 8]}
    assert 0 < found.latency_ms["median"] <= found.latency_ms["p99"]
    assert found.cuda_graph
    assert found.layers_ms
    assert "inferences a second" in cli("bench", bundle, "--seconds", 0.05).output


def test_a_wrong_candidate_is_never_chosen(tmp_path):
    result = migrate.build(with_candidates(tmp_path / "bundle", 1.0, 0.0), runs=3)
    candidates = {entry["name"]: entry for entry in json.loads(result.to_json())["candidates"]}
    assert {name: entry["passed"] for name, entry in candidates.items()} == {"slow": True, "1.0": False, "0.0": True}
    (chosen,) = (entry for entry in candidates.values() if entry["chosen"])
    assert chosen["latency_ms"]["median"] <= 1.02 * min(candidates[n]["latency_ms"]["median"] for n in ("slow", "0.0"))
    assert chosen["file"] == "model.onnx"
    assert sorted(path.name for path in result.path.glob("*.onnx")) == sorted(c["file"] for c in candidates.values())
    assert result.status == "validated"


def test_device_arrays_go_in_and_out_without_a_copy(bundle):
    torch = pytest.importorskip("torch")
    x = noise(3, 8)
    with migrate.Engine(bundle) as engine:
        want = engine(x=x)["scores"]
        scores = engine.on_device(x=torch.from_numpy(x).cuda())["scores"]
        tensor = torch.as_tensor(scores, device="cuda")
        assert tensor.data_ptr() == scores.__cuda_array_interface__["data"][0]
        np.testing.assert_array_equal(tensor.cpu().numpy(), want)


@pytest.mark.parametrize(("fault", "status"), [(0.0, 0), (0.1, 1)])
def test_the_boards_checker(tmp_path, fault, status):
    folder = classifier(tmp_path / "bundle", fault=fault)
    done = subprocess.run([sys.executable, check.__file__, folder], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    assert (folder / "target.engine").exists() == (status == 0)
