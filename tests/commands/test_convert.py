"""A frozen graph, from the command line to a bundle."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import migrate
from migrate.bundle.folder import Bundle
from tests.helpers import cli, save, small_cnn


def test_the_model_alone_is_enough(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = cli("convert", save(tmp_path))
    assert run.exit_code == 0, run.output
    assert "open batch dimension: using 1" in run.output
    assert "Outputs deduced: scores" in run.output
    bundle = tmp_path / "model-trt"
    assert {"model.onnx", "model.engine", "samples", "report.json", "report.html"} <= {p.name for p in bundle.iterdir()}
    report = json.loads((bundle / "report.json").read_text())
    assert [(spec["name"], spec["shape"]) for spec in report["inputs"]] == [("image", [1, 6, 8, 3])]
    assert [(spec["name"], spec["shape"]) for spec in report["outputs"]] == [("scores", [1, 7])]
    assert report["status"] in ("built", "validated")


def test_the_python_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, lambda tf: small_cnn(tf, (None, None, None, 3)), "frozen.pb")
    result = migrate.convert("frozen.pb", "out", inputs={"image": (1, 224, 224, 3)}, precision="fp16")
    assert "matches TensorFlow" in result.verdict
    assert result.engine_path.stat().st_size
    assert result.comparisons
    assert all(comparison.passed for comparison in result.comparisons)


def test_the_libraries_stay_quiet_in_the_real_program(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "TF_CPP_MIN_LOG_LEVEL"}
    command = [
        sys.executable,
        "-m",
        "migrate",
        "convert",
        save(tmp_path),
        "-o",
        tmp_path / "out",
        "--no-build",
        "--json",
    ]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert json.loads(done.stdout)["status"] == "checked"
    assert "Exporting to ONNX ..." in done.stderr
    assert all(line.startswith("Note: ") or line.endswith(" ...") for line in done.stderr.splitlines())


def stored_inputs(result):
    return [sample.inputs["image"] for sample in Bundle.open(result.path).samples()]


def test_more_samples_are_drawn_within_the_range_of_the_data(tmp_path):
    given = np.random.default_rng(0).uniform(40, 50, (1, 6, 8, 3))
    np.savez(tmp_path / "data.npz", **{"image:0": given})
    options = {"inputs": {"image": "1x6x8x3..5x6x8x3"}, "data": tmp_path / "data.npz", "build": False}
    first, *drawn = stored_inputs(migrate.convert(save(tmp_path), tmp_path / "out", **options))
    np.testing.assert_array_equal(first, given.astype(np.float32))
    assert 5 in map(len, drawn)
    assert all(40 <= image.min() < image.max() <= 50 for image in drawn)


@pytest.mark.parametrize(
    ("name", "mode", "colour", "want"),
    [
        ("a.PNG", "RGB", (255, 0, 51), [1, -1, -0.6]),
        ("a.png", "RGBA", (255, 0, 51, 255), [1, -1, -0.6]),
        ("a.bmp", "L", 51, [-0.6] * 3),
        ("a.png", "I;16", 51 * 257, [-0.6] * 3),
        ("a.tiff", "CMYK", (0, 255, 204, 0), [1, -1, -0.6]),
    ],
)
def test_a_folder_of_images(tmp_path, name, mode, colour, want):
    (folder := tmp_path / "photos" / "cats").mkdir(parents=True)
    Image.new(mode, (30, 20), colour).save(folder / name)
    (folder / f"._{name}").write_text("a resource fork")
    (folder / "labels.txt").write_text("cat")
    options = {"data": folder.parent, "pixel_range": (-1, 1), "build": False}
    image = stored_inputs(migrate.convert(save(tmp_path), tmp_path / "out", **options))[0]
    np.testing.assert_allclose(image, np.broadcast_to(want, (1, 6, 8, 3)), atol=1e-6)
