"""An SSD gets its old bindings and a proof against TensorFlow: from its frozen graph, its config or its UFF file."""

from functools import partial

import numpy as np
import pytest

import migrate
from migrate.bundle.folder import Bundle
from migrate.diagnosis.original import recorded_options
from migrate.events import Log
from migrate.frontends.read import read
from migrate.legacy import graphsurgeon as gs
from migrate.legacy import uff
from tests.frontends.uff import small_ssd
from tests.helpers import cli, save
from tests.pipeline.graphs import run_onnx, run_tensorflow

OUTPUTS = ("corners", "strengths", "kinds", "number")


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    return save(tmp_path_factory.mktemp("ssd"), small_ssd.model)


def with_config(frozen, folder, **changes):
    (config := folder / "config.py").write_text(small_ssd.config(**changes))
    return cli("convert-to-uff", frozen, "-p", config, "-O", "NMS", "-o", folder / "ssd.uff", "--no-build")


def both_sides(frozen, bundle, images, offset=0):
    """Return the bundle's outputs, and the rows that the untouched graph gives for the same pictures."""
    pixels = np.random.default_rng(1).integers(0, 256, (images, 32, 32, 3), np.uint8)
    boxes, scores, classes, counts = (run_tensorflow(frozen, name, {"image_tensor": pixels}) for name in OUTPUTS)
    rows = [
        np.column_stack([np.full(12, i), classes[i] + offset, scores[i], boxes[i][:, [1, 0, 3, 2]]])[: int(counts[i])]
        for i in range(images)
    ]
    return run_onnx(bundle / "model.onnx", Input=np.float32(pixels.transpose(0, 3, 1, 2) * (2 / 255) - 1)), rows


def assert_scales_as_the_graph(bundle):
    stored = Bundle.open(bundle).report.preprocessing
    assert (list(stored.mean), list(stored.std)) == ([127.5] * 3, [127.5] * 3)


@pytest.mark.parametrize("first_class", [1, pytest.param(0, marks=pytest.mark.long)])
def test_the_frozen_graph_alone_gives_the_old_bindings(tmp_path, first_class):
    model = save(tmp_path, partial(small_ssd.model, first_class=float(first_class)))
    inputs = {"Input": "1x32x32x3..2x32x32x3"} if first_class else None
    result = migrate.convert(model, tmp_path / "out", io_layout="uff", inputs=inputs, build=False)
    assert "matches TensorFlow" in result.verdict
    assert_scales_as_the_graph(result.path)
    again = read(model, recorded_options(Bundle.open(result.path).report, False), Log())  # As `diagnose` reads it.
    assert list(again.outputs) == ["NMS", "NMS_1"]
    got, want = both_sides(model, result.path, images := 1 + first_class, 1 - first_class)
    assert (list(got), got["NMS"].shape, got["NMS_1"].dtype) == (["NMS", "NMS_1"], (images, 1, 12, 7), np.int32)
    for image, rows in enumerate(want):
        assert got["NMS_1"][image].item() == len(rows) > 2
        np.testing.assert_allclose(got["NMS"][image, 0, : len(rows)], rows, atol=1e-5)
        assert (got["NMS"][image, 0, len(rows) :] == [image, -1, 0, 0, 0, 0, 0]).all()


@pytest.mark.long
def test_naming_the_graphs_own_input_keeps_its_bindings(frozen, tmp_path):
    inputs = {"image_tensor": "1x40x48x3"}
    result = migrate.convert(frozen, tmp_path / "out", io_layout="uff", inputs=inputs, build=False)
    assert [(spec.name, list(spec.shape)) for spec in result.inputs] == [("image_tensor", [1, 3, 40, 48])]
    assert {spec.name for spec in result.outputs} == set(OUTPUTS)


def test_a_true_config_is_proven_against_tensorflow(frozen, tmp_path):
    run = with_config(frozen, tmp_path)
    assert run.exit_code == 0, run.output
    assert "matches TensorFlow" in run.output
    assert "rounded numbers in aspectRatios" in run.output
    assert "Threshold is" not in run.output
    assert_scales_as_the_graph(tmp_path / "ssd-trt")
    got, (rows,) = both_sides(frozen, tmp_path / "ssd-trt", 1)
    np.testing.assert_allclose(got["NMS"][0, 0, :3], rows[:3], atol=1e-5)


def test_thresholds_and_limits_are_the_users_choice(frozen, tmp_path):
    run = with_config(frozen, tmp_path, confidenceThreshold=0.3, nmsThreshold=0.4, topK=5, keepTopK=20)
    assert run.exit_code == 0, run.output
    assert "confidenceThreshold is 0.3, and the graph has 0.55" in run.output
    assert "nmsThreshold is 0.4, and the graph has 0.6" in run.output


@pytest.mark.parametrize(
    ("field", "value", "true"),
    [
        ("minSize", 0.201, "0.2"),
        ("maxSize", 0.95, "0.9"),
        ("variance", [0.1, 0.1, 0.1, 0.1], "[0.1, 0.1, 0.2, 0.2]"),
        ("aspectRatios", [1.0, 0.5, 2.0, 3.0, 0.33], "[1, 2, 0.5, 3, 0.3333]"),
        ("featureMapShapes", [5, 2, 1], "[4, 2, 1]"),
        ("numClasses", 3, "4"),
        ("inputOrder", [0, 1, 2], "[1, 0, 2]"),
        ("confSigmoid", 0, "1"),
        ("backgroundLabelId", -1, "0"),
        ("codeType", 1, "3"),
        ("isNormalized", 0, "1"),
    ],
)
def test_a_wrong_field_is_named_with_the_graphs_value(frozen, tmp_path, field, value, true):
    run = with_config(frozen, tmp_path, **{field: value})
    assert run.exit_code == 1, run.output
    (line,) = [line for line in run.output.splitlines() if "and the graph has" in line]
    assert line.strip().startswith(field)
    assert line.endswith(f"the graph has {true}.")


def test_a_uff_file_is_held_against_its_reference(frozen, tmp_path):
    (config := tmp_path / "config.py").write_text(small_ssd.config())
    uff.from_tensorflow_frozen_model(frozen, ["NMS"], config, output_filename=(path := tmp_path / "ssd.uff"))
    assert "matches TensorFlow" in migrate.convert(path, tmp_path / "a", reference=frozen, build=False).verdict
    retrained = save(tmp_path, partial(small_ssd.model, seed=50))
    with pytest.raises(migrate.MismatchError, match="weights differ"):
        migrate.convert(path, tmp_path / "b", reference=retrained, build=False)


def test_a_script_that_edits_the_graph_itself_is_held_against_it_too(frozen, tmp_path):
    scope = {}
    exec(small_ssd.config(minSize=0.3).replace("import graphsurgeon as gs", ""), {"gs": gs}, scope)
    scope["preprocess"](graph := gs.DynamicGraph(frozen))
    content = uff.from_tensorflow(graph.as_graph_def(), ["NMS"])
    for outputs in (["MarkOutput_0"], ["NMS", "locations"]):
        with pytest.raises(migrate.MismatchError, match=r"minSize of GridAnchor_TRT is 0.3, and the graph has 0.2\."):
            migrate.convert(content, tmp_path / "out", outputs=outputs, build=False)


@pytest.mark.parametrize("route", ["config", pytest.param("frozen graph", marks=pytest.mark.long)])
def test_a_detector_that_ignores_noise_is_proven_on_images_made_for_it(tmp_path, route):
    model = save(tmp_path, partial(small_ssd.model, threshold=0.9))
    (config := tmp_path / "config.py").write_text(small_ssd.config(confidenceThreshold=0.9))
    source = uff.from_tensorflow_frozen_model(model, ["NMS"], config) if route == "config" else model
    result = migrate.convert(source, tmp_path / "out", io_layout="uff", build=False)
    assert "matches TensorFlow" in result.verdict
    assert next(c.total for c in result.comparisons if c.output == "NMS") > 0
