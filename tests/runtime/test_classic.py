"""What only a real TensorRT can show: optimisation profiles, fp32 islands, and the timing cache."""

import json

import numpy as np
import pytest

import migrate
from migrate.bundle.folder import Bundle
from migrate.bundle.report import TensorSpec
from migrate.bundle.writing import write_report, write_samples
from migrate.runtime import caches
from migrate.runtime.backends.installed import backend, machine
from migrate.runtime.backends.interface import BuildRequest
from migrate.validation.arrays import TOLERANCES
from migrate.validation.compare import Criteria, Sample
from tests.runtime.handmade import MATRIX, classifier, noise, onnx_model, write_bundle


def softmax(x):
    return np.exp(x @ MATRIX) / np.exp(x @ MATRIX).sum(1, keepdims=True)


def test_an_engine_changes_between_its_profiles(runtime, tmp_path):
    folder, report = Bundle.open(classifier(tmp_path / "bundle"))
    profiles = [[[1, 8], [4, 8], [4, 8]], [[64, 8], [64, 8], [99, 8]]]
    feeds = [noise(size, 8, seed=seed) for seed, size in enumerate([1, 4, 4, 64, 99])]
    report = report._replace(
        inputs=[report.inputs[0]._replace(max_shape=[99, 8], profiles=profiles)],
        samples=write_samples(folder, [Sample({"x": x}, {"scores": softmax(x)}) for x in feeds]),
        files=[*report.files, "samples/003.npz", "samples/004.npz"],
    )
    write_report(Bundle(folder, report), "")
    assert migrate.build(folder, runs=3).status == "validated"
    with migrate.Engine(folder) as engine:
        for x in (noise(size, 8) for size in (70, 70, 70, 2, 2, 2, 99)):
            np.testing.assert_allclose(engine(x=x)["scores"], softmax(x), rtol=1e-4)
        with pytest.raises(migrate.InputError, match=r"or \[64, 8\] to"):
            engine(x=noise(10, 8))


@pytest.mark.gpu
def test_an_fp32_island_stays_in_fp32(tmp_path):
    """Between two fp16 convolutions the values reach 1e6, which fp16 cannot hold."""
    text = """g (float[1, 32, 32, 32] x) => (float[1, 32, 32, 32] y) {
        a = Cast<to = 10>(x)  b = Conv(a, half)  c = Cast<to = 1>(b)
        large = Conv(c, up)  small = Conv(large, down)
        d = Cast<to = 10>(small)  e = Conv(d, half)  y = Cast<to = 1>(e)
    }"""
    same = np.eye(32, dtype=np.float32).reshape(32, 32, 1, 1)
    model = onnx_model(text, {"half": same.astype(np.float16), "up": same * 3e4 * 32, "down": same / 3e4 / 32})
    feeds = [{"x": noise(1, 32, 32, 32, seed=seed)} for seed in range(3)]
    folder = write_bundle(tmp_path / "b", model, lambda x: {"y": x}, feeds, criteria=Criteria(TOLERANCES["fp16"]))
    assert migrate.build(folder, runs=3).status == "validated"


@pytest.mark.gpu
def test_every_fp16_convolution_runs_in_fp16(tmp_path):
    """The layers are large enough for fp16 to be the faster, so a builder that is left the choice takes it."""
    text = """g (float[8, 64, 64, 64] x) => (float[8, 64, 64, 64] y) {
        a = Cast<to = 10>(x)  b = Conv<pads = [1, 1, 1, 1]>(a, w)  c = Conv<pads = [1, 1, 1, 1]>(b, w)
        d = Conv<pads = [1, 1, 1, 1]>(c, w)  y = Cast<to = 1>(d)
    }"""
    model = onnx_model(text, {"w": noise(64, 64, 3, 3).astype(np.float16)})
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    if not backend().target.is_weakly_typed:
        pytest.skip("the model's types are the engine's")
    trt, plan = backend().trt, backend().build(BuildRequest(path, [TensorSpec("x", "float32", [8, 64, 64, 64])]))
    engine = (_runtime := trt.Runtime(backend().logger)).deserialize_cuda_engine(plan)
    found = json.loads(engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON))
    formats = [layer["Inputs"][0]["Format/Datatype"] for layer in found["Layers"] if "Conv" in layer["LayerType"]]
    assert ["FP16" in text for text in formats] == [True] * 3


@pytest.mark.gpu
def test_the_timing_cache_travels_with_the_bundle(tmp_path, monkeypatch):
    if machine().target.is_rtx:
        pytest.skip("TensorRT-RTX times nothing while it builds")
    monkeypatch.setenv(caches.VARIABLE, "off")
    result, key = migrate.build(classifier(tmp_path / "b"), runs=1), f"{backend().library} {machine().gpu} timings"
    assert "timing.cache" in json.loads(result.to_json())["files"]
    assert caches.read(result.path / "timing.cache", key)
    assert not caches.read(result.path / "timing.cache", "another GPU")
    assert migrate.build(result.path, runs=1).status == "validated"
