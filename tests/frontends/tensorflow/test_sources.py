"""Each format, told by its content; deduced and chosen endpoints; pins; what is stripped."""

import json

import numpy as np
import onnx
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf
from google.protobuf import text_format

import migrate
from tests.helpers import cli, graph_def, save, small_cnn, weights
from tests.pipeline.graphs import assert_close, noise, run_onnx, run_tensorflow

X, MATRIX = noise(1, 3), weights(3, 4)


def convert(model, tmp_path, **options):
    return migrate.convert(model, tmp_path / "out", build=False, **options)


def names(specs):
    return [spec.name for spec in specs]


def format_of(result):
    return json.loads(result.to_json())["model"]["format"]


def refusal(*arguments):
    run = cli("convert", *arguments, "--no-build")
    assert run.exit_code == 2, run.output
    return run.output


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def product(tf):
    tf.matmul(tf.placeholder(tf.float32, [None, 3], "x"), MATRIX, name="y")


def as_text(build):
    return text_format.MessageToString(graph_def(build))


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(lambda: graph_def(product).SerializeToString(), id="binary"),
        pytest.param(lambda: as_text(product).encode(), id="text"),
        pytest.param(
            lambda: ("# Frozen\n\n" + as_text(product)).replace("\n", "\r\n").encode("utf-8-sig"), id="Windows"
        ),
        pytest.param(lambda: as_text(product).encode("utf-16"), id="UTF-16"),
        pytest.param(lambda: tf.MetaGraphDef(graph_def=graph_def(product)).SerializeToString(), id="in a MetaGraph"),
    ],
)
def test_a_frozen_graph_under_a_misleading_name(tmp_path, content):
    (path := tmp_path / "my model é.onnx").write_bytes(content())
    assert_close(run_onnx(convert(path, tmp_path).onnx_path, x=X)["y"], X @ MATRIX)


def training_graph(resource):
    """With labels, a loss, an optimiser and a summary, none of which belongs in an engine."""
    x, labels = tf.placeholder(tf.float32, [None, 3], "x"), tf.placeholder(tf.int32, [None], "labels")
    logits = tf.matmul(x, tf.get_variable("w", initializer=MATRIX, use_resource=resource))
    y = tf.nn.relu(logits, "y")
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))
    tf.summary.scalar("loss", loss)
    tf.train.AdamOptimizer().minimize(loss)
    return x, logits, y


def write_checkpoints(folder, resource=False):
    with tf.Graph().as_default(), tf.Session() as session:
        training_graph(resource)
        saver, double = tf.train.Saver(), tf.trainable_variables()[0].assign(MATRIX * 2)
        session.run(tf.global_variables_initializer())
        saver.save(session, str(folder / "model.ckpt"), 9)
        session.run(double)
        saver.save(session, str(folder / "model.ckpt"), 10)
    return folder


@pytest.mark.parametrize("resource", [False, True], ids=["reference variables", "resource variables"])
def test_a_checkpoint_by_each_of_its_names(tmp_path, resource):
    folder = write_checkpoints(tmp_path / "run", resource)
    for typed, factor in {"": 2, "model.ckpt-9": 1, "model.ckpt-9.meta": 1, "model.ckpt-10.index": 2}.items():
        result = convert(folder / typed, tmp_path)
        assert (format_of(result), names(result.inputs), names(result.outputs)) == ("checkpoint", ["x"], ["y"])
        assert_close(run_onnx(result.onnx_path, x=X)["y"], (X @ MATRIX * factor).clip(0))


def test_a_checkpoint_that_lacks_a_part(tmp_path):
    folder = write_checkpoints(tmp_path / "run")
    (data := folder / "model.ckpt-9.data-00000-of-00001").write_bytes(data.read_bytes()[:20])
    assert "cannot restore" in refusal(folder / "model.ckpt-9")
    (folder / "model.ckpt-10.index").unlink()
    assert "weights are missing" in refusal(folder)


def write_saved_model_1(folder):
    with tf.Graph().as_default(), tf.Session() as session:
        x, logits, y = training_graph(False)
        session.run(tf.global_variables_initializer())
        signatures = {
            key: tf.saved_model.predict_signature_def({"features": x}, {key: tensor})
            for key, tensor in (("raw", logits), ("clipped", y))
        }
        builder = tf.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    return folder


def test_a_saved_model_of_tensorflow_1(tmp_path):
    folder = write_saved_model_1(tmp_path / "saved")
    assert "clipped, raw" in refusal(folder)
    assert "Did you mean 'clipped'?" in refusal(folder, "--signature", "cliped")
    for key, want in (("raw", X @ MATRIX), ("clipped", (X @ MATRIX).clip(0))):
        result = convert(folder / "saved_model.pb", tmp_path, signature=key)
        assert format_of(result) == "saved_model"
        (got,) = run_onnx(result.onnx_path, x=X).values()
        assert_close(got, want)
    assert names(convert(folder, tmp_path, signature="raw", inputs={"features": (2, 3)}).inputs) == ["features"]


class Module(tf2.Module):
    def __init__(self):
        self.matrix = tf2.Variable(MATRIX)

    @tf2.function(input_signature=[tf2.TensorSpec([None, 3], name="x")])
    def forward(self, x):
        return {"y": x @ self.matrix}

    @tf2.function(input_signature=[tf2.TensorSpec([None, 4], name="y")])
    def backward(self, y):
        return {"x": y @ tf2.transpose(self.matrix)}


def test_a_saved_model_of_tensorflow_2(tmp_path):
    module, folder = Module(), tmp_path / "saved"
    tf2.saved_model.save(module, folder, {"serving_default": module.forward, "backward": module.backward})
    result = convert(folder, tmp_path)
    assert any("--signature chooses another" in note for note in result.notes)
    assert_close(run_onnx(result.onnx_path, x=X)["y"], X @ MATRIX)
    result = convert(folder, tmp_path, signature="backward")
    assert_close(run_onnx(result.onnx_path, y=X @ MATRIX)["x"], X @ MATRIX @ MATRIX.T)
    (folder / "variables" / "variables.index").unlink()
    assert "with variables/" in refusal(folder)
    (folder / "saved_model.pb").write_bytes((folder / "saved_model.pb").read_bytes()[:999])
    assert "cut short" in refusal(folder)


def test_live_models(tmp_path):
    module = Module()
    for model in (graph_def(product), module.forward, module.forward.get_concrete_function()):
        assert_close(run_onnx(convert(model, tmp_path).onnx_path, x=X)["y"], X @ MATRIX)
    with pytest.raises(migrate.InputError, match="a dict is no model"):
        convert({}, tmp_path)


ONNX_TEXT = """<ir_version: 7, opset_import: ["" : 12]> g (float[N, 3] x, float gain) => (float[N, 4] y) {
    product = MatMul(x, matrix)
    scaled = Mul(product, gain)
    y = Softmax(scaled)
}"""


def write_onnx(path, **options):
    model = onnx.parser.parse_model(ONNX_TEXT)
    model.graph.initializer.append(onnx.numpy_helper.from_array(MATRIX, "matrix"))
    onnx.save(model, path, "protobuf", **options)
    return path


def test_an_onnx_file_cut_and_pinned(tmp_path):
    path = write_onnx(tmp_path / "model.pb")
    result = convert(path, tmp_path, pins={"gain": 2}, outputs=["scaled"])
    assert result.verdict.startswith("ONNX matches the original ONNX model")
    assert_close(run_onnx(result.onnx_path, x=X)["scaled"], X @ MATRIX * 2)
    assert names(convert(path, tmp_path, inputs={"scaled": (2, 4)}).inputs) == ["scaled"]
    assert "Did you mean 'scaled'?" in refusal(path, "--output", "scald")


@pytest.mark.parametrize("edit", [None, lambda graph: None], ids=["as it is", "edited"])
def test_an_onnx_file_with_a_saturated_output_is_checked_before_it(tmp_path, edit):
    result = convert(write_onnx(tmp_path / "model.onnx"), tmp_path, pins={"gain": 1e4}, edit=edit)
    assert {comparison.output for comparison in result.comparisons} == {"y", "scaled"}


def test_an_onnx_file_with_its_weights_beside_it(tmp_path):
    path = write_onnx(tmp_path / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    assert names(convert(path, tmp_path).inputs) == ["x", "gain"]
    (tmp_path / "weights").unlink()
    assert "cannot read the weights" in refusal(path)


def test_a_graph_is_cut_at_any_tensor(tmp_path):
    path = save(tmp_path)
    result = convert(path, tmp_path, inputs={"features:0": "[2, 6, 8, 5]"}, outputs=["logits:0", "scores"])
    assert (names(result.inputs), names(result.outputs)) == (["features"], ["logits", "scores"])
    feed = {"features": noise(2, 6, 8, 5)}
    assert_close(run_onnx(result.onnx_path, **feed)["logits"], run_tensorflow(path, "logits", feed))


def test_a_second_output_of_a_node_keeps_its_number(tmp_path):
    def model(tf):
        first, second = tf.split(tf.placeholder(tf.float32, [1, 6], "net/x"), 2, 1, name="net/split")
        tf.subtract(first, second, "net/y")

    result = convert(graph_def(model), tmp_path, outputs=["net/split:1", "net/split:0"])
    assert names(result.outputs) == ["net/split:1", "net/split"]
    result = convert(graph_def(model), tmp_path, inputs=["net/split:1"])
    got = run_onnx(result.onnx_path, **{"net/split:1": X, "net/x": noise(1, 6)})
    assert_close(got["net/y"], noise(1, 6)[:, :3] - X)


def test_set_casts_its_value_and_removes_the_input(tmp_path):
    def model(tf):
        x, flip = tf.placeholder(tf.float32, [1, 3], "x"), tf.placeholder(tf.bool, [], "flip")
        scaled = x * tf.placeholder(tf.float32, [3], "gains") + tf.placeholder(tf.float32, [], "shift")
        tf.identity(tf.cond(flip, lambda: -scaled, lambda: scaled), "y")

    pins = ["--set", "flip=true", "--set", "gains:0=[0.5, 2, 3]", "--set", "shift=1"]
    run = cli("convert", save(tmp_path, model), *pins, "-o", "out", "--no-build", "--json")
    report = json.loads(run.stdout)
    assert [spec["name"] for spec in report["inputs"]] == ["x"]
    assert report["pinned"] == {"flip": True, "gains": [0.5, 2, 3], "shift": 1}
    assert_close(run_onnx(tmp_path / "out" / "model.onnx", x=X)["y"], -(X * [0.5, 2, 3] + 1))


def test_training_switches_are_pinned_and_named(tmp_path):
    def model(tf):
        x = tf.nn.dropout(
            tf.placeholder(tf.float32, [1, 3], "x"), keep_prob=tf.placeholder(tf.float32, [], "keep_prob")
        )
        flag = tf.placeholder(tf.bool, [], "is_training")
        tf.identity(tf.cond(flag, lambda: tf.nn.dropout(x, rate=0.5), lambda: x * 2), "y")

    result = convert(graph_def(model), tmp_path)
    assert names(result.inputs) == ["x"]
    assert sum("pinned" in note for note in result.notes) == 2
    assert_close(run_onnx(result.onnx_path, x=X)["y"], X * 2)


@pytest.mark.parametrize(
    ("dtype", "in_engine"),
    [(name, name) for name in ("float32", "float16", "int32", "int64", "int8", "uint8", "bool")]
    + [("float64", "float32"), ("uint16", "int32"), ("int16", "int32")],
)
def test_each_type_goes_in_and_comes_out(tmp_path, dtype, in_engine):
    result = convert(graph_def(lambda tf: tf.reverse(tf.placeholder(dtype, [4, 50], "x"), [1], "y")), tmp_path)
    assert [spec.dtype for spec in (*result.inputs, *result.outputs)] == [in_engine] * 2
    assert any(f"TensorRT has no {dtype}" in warning for warning in result.warnings) == (dtype != in_engine)


def test_every_unconverted_op_is_listed_at_once(tmp_path):
    def model(tf):
        x = tf.placeholder(tf.float32, [3, 3], "x")
        tf.add(tf.linalg.svd(x, compute_uv=False, name="net/spectrum"), tf.math.zeta(x, x, "net/zeta"), "y")

    run = cli("convert", save(tmp_path, model), "-o", "out")
    assert run.exit_code == 3
    assert all(word in run.output for word in ("net/spectrum", "Svd", "net/zeta", "Zeta", "--input"))
    assert not (tmp_path / "out").exists()
    assert len(json.loads((tmp_path / "out.failed" / "report.json").read_text())["unconverted"]) == 2


def test_inspect_gives_a_command_that_works(tmp_path):
    import shlex

    found = migrate.inspect(save(tmp_path, lambda tf: small_cnn(tf, (None, None, None, 3)), "my model.pb"))
    assert (names(found.inputs), names(found.outputs), found.problem) == (["image"], ["scores"], None)
    assert cli(*shlex.split(found.command)[1:], "--no-build").exit_code == 0
    assert np.load(tmp_path / "my model-trt" / "samples" / "000.npz")["in:image"].shape == (1, 224, 224, 3)
