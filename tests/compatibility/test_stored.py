"""What release 0.1.0 (commit ff9d4ba) stored still opens and builds.

That commit wrote everything in release-0.1.0.tar.xz, on a machine with TensorRT-RTX 1.6.1 and no GPU. The folder's path
was then replaced by /ROOT. cnn.pb is Conv2D, Relu, Mean, MatMul and Softmax on 1x16x16x3. zoo/ holds a dense layer, and
an Svd, which cannot be converted.

    fp32, fp16, auto    convert("cnn.pb", NAME, precision=NAME, build=False)
    jetpack             convert("cnn.pb", "jetpack", target="jetpack-4.6.1", build=False)
    built               build() of a copy of auto
    diagnosed           diagnose(store=True) of a copy of fp32, and diagnose() once its Conv's weights were rolled
    zoo-trt             batch("zoo", "zoo-trt", build=False)
"""

import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import migrate
from migrate.bundle.folder import Bundle
from migrate.zoo import machine

BUNDLES = {
    "fp32": {},
    "fp16": {"precision": "fp16"},
    "auto": {"precision": "auto"},
    "built": {"precision": "auto"},
    "jetpack": {"target": "jetpack-4.6.1"},
}
SET_BY_BUILD = {"status", "verdict", "stages", "engine", "candidates", "comparisons", "notes", "warnings"}
SET_BY_THE_VARIANT = {"onnx_sha256", "ops"}


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("release-0.1.0.tar.xz"), tmp_path)
    for path in tmp_path.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"/ROOT", bytes(tmp_path)))
    return tmp_path


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setenv("TRT_MIGRATE_LIBRARY", "tests.runtime.cpu_backend:OnCpu")


def report(bundle):
    return json.loads((bundle / "report.json").read_text())


def leaves(value, path=()):
    if not isinstance(value, dict | list) or not value:
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {where: leaf for key, part in parts for where, leaf in leaves(part, (*path, key)).items()}


def assert_kept(before, after, but=()):
    """Assert that each stored value is still there. New keys may stand beside it."""
    kept = {where: leaf for where, leaf in leaves(before).items() if where[0] not in but}
    assert {where: leaves(after).get(where, "lost") for where in kept} == kept
    assert before.keys() <= after.keys()


@pytest.mark.parametrize("name", [*BUNDLES, "zoo-trt/dense", "diagnosed/diagnosis/minimal"])
def test_opening_keeps_every_value(stored, name):
    assert_kept(report(stored / name), json.loads(Bundle.open(stored / name).report.to_json()))


@pytest.mark.skipif(importlib.util.find_spec("tensorrt_rtx") is None, reason="TensorRT-RTX is not installed")
@pytest.mark.parametrize("name", BUNDLES)
def test_it_builds_with_tensorrt_rtx(stored, name, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    before, result = report(stored / name), migrate.build(stored / name)
    assert result.status == ("checked" if name == "jetpack" else "built")  # A Jetson cannot load this engine.
    assert_kept(before, report(stored / name), but={"status", "verdict", "stages", "engine", "notes", "candidates"})
    assert report(stored / name)["engine"]["library"].startswith("tensorrt-rtx")


@pytest.mark.parametrize("name", BUNDLES)
def test_it_is_validated_and_a_variant_is_chosen(stored, on_cpu, name):
    before = report(stored / name)
    assert migrate.build(stored / name, runs=2).status == "validated"
    after = report(stored / name)
    assert_kept(before, after, but=SET_BY_BUILD | SET_BY_THE_VARIANT)
    for old, new in zip(before["candidates"], after["candidates"], strict=True):
        assert_kept(old, new, but={"file", "chosen", "passed", "latency_ms"})
        assert (stored / name / new["file"]).is_file()
    chosen = [(variant["file"], variant["passed"]) for variant in after["candidates"] if variant["chosen"]]
    assert chosen == ([] if name in ("fp16", "jetpack") else [("model.onnx", True)])
    assert {comparison["subject"] for comparison in after["comparisons"]} == {"onnx", "engine"}
    with migrate.Engine(stored / name) as engine, np.load(stored / name / "samples/000.npz") as sample:
        np.testing.assert_allclose(engine(image=sample["in:image"])["scores"], sample["out:scores"], atol=2e-3)


@pytest.mark.parametrize("name", [*BUNDLES, "diagnosed"])
def test_converting_again_replaces_it(stored, name):
    assert migrate.convert(stored / "cnn.pb", stored / name, build=False, **BUNDLES.get(name, {})).status == "checked"
    files = {str(path.relative_to(stored / name)) for path in (stored / name).rglob("*") if path.is_file()}
    assert files == set(report(stored / name)["files"])


def test_the_batch_is_resumed_and_built(stored, on_cpu, monkeypatch):
    """Work is keyed by the tools' versions, so this machine claims the stored ones."""
    versions = report(stored / "zoo-trt/dense")["versions"]
    monkeypatch.setattr(machine, "installed_versions", lambda: versions)
    resumed = migrate.batch(stored / "zoo", stored / "zoo-trt", build=False, jobs=1)
    assert [(m.status, m.reused) for m in resumed.models] == [("checked", True), ("failed", True)]
    built = migrate.batch(stored / "zoo", stored / "zoo-trt", runs=2, jobs=1)
    assert [(m.name, m.status, m.causes) for m in built.models] == [
        ("dense", "validated", []),
        ("svd", "failed", ["op Svd"]),
    ]


def test_the_batch_folder_is_built_in_place(stored, on_cpu):
    result = migrate.batch(stored / "zoo-trt", runs=2, jobs=1)
    assert [(model.bundle, model.status) for model in result.models] == [("dense", "validated")]


def test_the_diagnosis_is_repeated_from_its_stored_values(stored, on_cpu):
    (stored / "cnn.pb").unlink()
    with pytest.raises(migrate.MismatchError):
        migrate.build(shutil.copytree(stored / "diagnosed/diagnosis/minimal", stored / "minimal"), runs=1)
    before = json.loads((stored / "diagnosed/diagnosis/diagnosis.json").read_text())
    assert migrate.diagnose(stored / "diagnosed", runs=1).node == "Conv2D"
    after = json.loads((stored / "diagnosed/diagnosis/diagnosis.json").read_text())
    assert_kept(before, after, but={"verdict", "details", "points"})
