"""Every model in a bundle for TensorRT-RTX has its workarounds, and the report says so."""

import json
from collections import Counter

import onnx
import pytest

import migrate
from migrate.errors import MismatchError
from migrate.runtime.cuda import find_gpu
from rewrites.driver import rewrite
from rewrites.ir.serialise import save
from rewrites.targets import rtx
from tests.rewrites.layers import graph_of
from tests.rewrites.targets.faults import FAULTS


def converted(folder, graph, **options):
    save(graph, folder / "source.onnx")
    return json.loads(migrate.convert(folder / "source.onnx", folder / "out", **{"build": False, **options}).to_json())


def counts(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node if node.op_type != "Identity")


@pytest.mark.parametrize("name", ["scaled input", "deconvolution, Relu6, cast", "gaps"])
def test_the_report_lists_and_counts_the_workarounds(tmp_path, name):
    fault = FAULTS[name]
    report = converted(tmp_path, graph_of(fault.network, fault.shapes[0]), target="rtx")
    assert fault.workaround in [record["name"] for record in report["rewrites"] if record["applied"]]
    assert report["ops"]["final"] == counts(tmp_path / "out/model.onnx")


def test_another_target_gets_no_workaround_and_is_marked_unsafe_on_rtx(tmp_path):
    fault = FAULTS["gate, Relu"]
    report = converted(tmp_path, fault.graph(), target="8.2")
    assert fault.workaround not in [record["name"] for record in report["rewrites"]]
    assert "Add" not in counts(tmp_path / "out/model.onnx")
    assert report["unsafe_on"] == ["rtx"]


def test_every_candidate_is_guarded(tmp_path):
    first, *others = converted(tmp_path, FAULTS["gate, Relu"].graph(), precision="auto")["candidates"]
    assert first["ops"]["Add"] == 1
    assert others
    for candidate in others:
        assert "keep_product_sign" in [record["name"] for record in candidate["rewrites"]]
        assert counts(tmp_path / "out" / candidate["file"])["Add"] == candidate["ops"]["Add"]


def test_a_workaround_that_changes_the_values_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(rtx, "WORKAROUNDS", [rewrite("Relu")(lambda node: abs(node.x))])
    with pytest.raises(MismatchError, match="as rewritten for TensorRT-RTX"):
        converted(tmp_path, FAULTS["gate, Relu"].graph())


def test_auto_builds_no_tf32_engine_without_a_gpu(tmp_path):
    if find_gpu():
        pytest.skip("a GPU chooses among the candidates")
    report = converted(tmp_path, graph_of(lambda x: x.apply("Tanh"), (4, 8)), precision="auto", build=True)
    assert "tf32" in [candidate["precision"] for candidate in report["candidates"]]
    assert (report["engine"]["precision"], report["engine"]["tf32"]) == ("fp32", False)
