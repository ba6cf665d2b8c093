"""Several ranges for one input become the engine's optimisation profiles."""

import numpy as np
import onnx
import pytest

import migrate
from migrate.bundle.folder import Bundle
from tests.helpers import cli
from tests.runtime.handmade import noise, onnx_model

RANGES = ["x=1x8..2x8..4x8", "x=16x2..32x3"]


@pytest.fixture
def model(tmp_path):
    onnx.save(onnx_model("g (float[N, M] x, float[1] y) => (float[N, M] z) { z = Add(x, y) }"), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_each_profile_is_sampled_validated_and_run(model, tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_MIGRATE_LIBRARY", "tests.runtime.cpu_backend:OnCpu")
    run = cli("convert", model, "-o", tmp_path / "out", "--runs", 1, *(f"--input={text}" for text in RANGES))
    assert "1x8..2x8..4x8; 16x2..32x3" in run.output
    assert "Engine matches" in run.output
    shapes = {sample.inputs["x"].shape for sample in Bundle.open(tmp_path / "out").samples()}
    assert shapes >= {(1, 8), (2, 8), (4, 8), (16, 2), (32, 3)}
    with migrate.Engine(tmp_path / "out") as engine:
        for x in (noise(3, 8), noise(20, 3), noise(1, 8)):
            np.testing.assert_allclose(engine(x=x, y=[1.0])["z"], x + 1)
        with pytest.raises(migrate.InputError, match=r"takes \[1, 8\] to \[4, 8\], or \[16, 2\] to \[32, 3\]"):
            engine(x=noise(8, 4), y=[1.0])


def test_tensorrt_builds_them(model, tmp_path):
    result = migrate.convert(model, tmp_path / "out", inputs={"x": [text[2:] for text in RANGES]}, runs=1)
    assert result.inputs[0].profiles == [[[1, 8], [2, 8], [4, 8]], [[16, 2], [32, 3], [32, 3]]]
    assert result.engine_path.is_file()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["x=1x8", "x=2x8x1"]}, "differ in rank"),
        ({"inputs": [*RANGES, "y=1", "y=1", "y=1"]}, "2 for 'x', 3 for 'y'"),
        ({"inputs": RANGES, "data": {"x": noise(8, 4), "y": noise(1)}}, "the engine is to take 1x8"),
    ],
)
def test_ranges_that_do_not_fit_are_refused(model, tmp_path, options, message):
    with pytest.raises(migrate.InputError, match=message):
        migrate.convert(model, tmp_path / "out", **options)
