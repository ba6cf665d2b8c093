"""A frozen graph, from the command line to a bundle."""

import json

from tests.helpers import cli, save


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
