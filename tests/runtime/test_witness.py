"""`validate --against` and `check.py --against` set the old engine beside the new one."""

import json

import numpy as np
import pytest

import migrate
from migrate.frontends.uff.file import read_uff
from migrate.runtime import witness
from migrate.runtime.backends.uff import with_plugin_defaults
from migrate.validation.arrays import TOLERANCES
from migrate.validation.compare import Criteria
from tests.frontends.uff.files import lenet, ssd
from tests.helpers import cli
from tests.runtime.handmade import MATRIX, check_py, classifier, noise, onnx_model, write_bundle
from tests.runtime.uff_backend import write_uff


@pytest.fixture(autouse=True)
def with_uff_parser(monkeypatch):
    monkeypatch.setenv("TRT_MIGRATE_LIBRARY", "tests.runtime.uff_backend:WithUffParser")


def old_classifier(path, axis=1, **faults):
    """Like a UFF engine, it takes [8, 1, 1] and gives [40, 1, 1]."""
    text = f"""g (float[N, 8, 1, 1] x) => (float[N, 40, 1, 1] scores) {{
        logits = Conv(x, kernel)
        scores = Softmax<axis = {axis}>(logits)
    }}"""
    return write_uff(path, onnx_model(text, {"kernel": MATRIX.T[:, :, None, None]}, **faults))


def built(bundle):
    migrate.build(bundle, runs=1)
    return bundle


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("axis", "verdict"), [(1, "results stay the same"), (3, "results will change")])
def test_the_user_learns_whether_results_change(tmp_path, axis, verdict):
    bundle, old = built(classifier(tmp_path / "bundle")), old_classifier(tmp_path / "old.uff", axis)
    before = contents(tmp_path)
    board, own = check_py(bundle, "--against", old), cli("validate", bundle, "--against", old)
    assert (board.returncode, own.exit_code) == (0, 0), board.stderr + own.output
    for text in (board.stdout, own.output):
        assert verdict in text
        assert "output scores: was float32 [40, 1, 1], is float32 [-1, 40]" in text
        assert "latency: was 3 ms in fp32, is 1 ms in fp32" in text
        assert ("160 of 160 differ, by up to 1 " in text) == (axis == 3)
    assert contents(tmp_path) == before


def test_images_in_another_order(tmp_path):
    text = "g (float[2, 3, 4, 5] x) => (float[?, ?, ?, ?] y) {{ y = Transpose<perm = {}>(x) }}"
    feeds = [{"x": noise(2, 3, 4, 5, seed=seed)} for seed in range(3)]
    model = onnx_model(text.format([0, 3, 1, 2]))
    bundle = write_bundle(tmp_path / "b", model, lambda x: {"y": x.transpose(0, 3, 1, 2)}, feeds, precision="fp16")
    old = write_uff(tmp_path / "old.uff", onnx_model(text.format([0, 1, 2, 3]), order="NCHW"))
    result = migrate.validate(built(bundle), against=old)
    found = json.loads(result.to_json())["old_engine"]
    assert (result.status, found["agrees"], found["order"]) == ("validated", False, "NCHW")
    assert (found["precision"], found["latency_ms"]["median"]) == ("fp16", 2)
    assert "will change places" in result.old_engine.verdict


def test_what_cannot_be_compared(tmp_path, monkeypatch):
    bundle, old = built(classifier(tmp_path / "bundle")), old_classifier(tmp_path / "old.uff", abort=1)
    (cut := tmp_path / "cut.uff").write_bytes(bytes(lenet())[:-9])
    for path, text in ((tmp_path / "none.uff", "no UFF file"), (cut, "whole, binary"), (bundle / "check.py", "binary")):
        with pytest.raises(migrate.InputError, match=text):
            migrate.validate(bundle, against=path)
    with pytest.raises(migrate.ConversionError, match=r"(?s)new engine is validated.*SIGABRT"):
        migrate.validate(bundle, against=old)
    monkeypatch.setenv("TRT_MIGRATE_LIBRARY", "tests.runtime.cpu_backend:OnCpu")
    with pytest.raises(migrate.ConversionError, match=r"(?s)has no UFF parser.*TensorRT 8\.2 to 8\.6"):
        migrate.validate(bundle, against=old)


def test_a_wrong_new_engine_still_exits_1(tmp_path):
    bundle = classifier(tmp_path / "bundle", fault=0.1)
    assert check_py(bundle, "--against", old_classifier(tmp_path / "old.uff")).returncode == 1


def test_the_count_of_detections_is_read_as_an_integer():
    count = np.array([[3], [5]], np.int32)
    criteria = Criteria(TOLERANCES["fp32"], detections=["NMS", "NMS_1"])
    rows = {"NMS": noise(2, 1, 6, 7)}
    for old, passes in ((count, True), (count + 1, False)):
        found = witness.compare(criteria, {**rows, "NMS_1": old.view(np.float32)}, {**rows, "NMS_1": count})
        assert [c.passed for c in found] == [True, passes]


def test_only_the_missing_fields_of_flatten_concat_are_added():
    u = ssd()
    first, second = (node for node in u.nodes if node.operation == "_FlattenConcat_TRT")
    first.fields["axis_u_int"].i = 2
    nodes = read_uff(with_plugin_defaults(bytes(u))).nodes
    assert nodes[first.id].fields == {"axis": 2, "ignoreBatch": 0}
    assert nodes[second.id].fields == {"axis": 1, "ignoreBatch": 0}
    assert with_plugin_defaults(bytes(lenet())) == bytes(lenet())
