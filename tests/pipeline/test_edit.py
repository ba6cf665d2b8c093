"""`edit=` and its helpers."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest

import migrate
from rewrites import edit
from tests.helpers import graph_def, weights
from tests.pipeline.graphs import assert_close, noise, run_onnx


def model(tf):
    middle = tf.multiply(tf.placeholder(tf.float32, [None, 3, 4, 5], "x"), 2.0, "middle")
    tf.add(tf.nn.relu(middle), middle, "y")


def convert(tmp_path, change, build=model, **options):
    options.setdefault("inputs", {"x": (2, 3, 4, 5)})
    return migrate.convert(graph_def(build), tmp_path / "out", edit=change, build=False, **options)


@pytest.mark.parametrize(
    ("change", "in_numpy"),
    [
        (lambda g: edit.permute(g, "middle", [1, 0, -1, 2]), lambda y: y.transpose(1, 0, 3, 2)),
        (lambda g: edit.unsqueeze(g, "middle:0", [2, -1]), lambda y: y[:, :, None, :, :, None]),
        (lambda g: edit.reshape(g, "middle", [4, -1]), lambda y: y.reshape(4, -1)),
        (lambda g: edit.permute(g, "x", [3, 2, 1, 0]), lambda y: y.T),
        (lambda g: edit.permute(g, "y", [3, 2, 1, 0]), lambda y: y.T),
        (
            lambda g: (edit.reshape(g, "middle", [6, 20]), edit.permute(g, "middle", [1, 0])),
            lambda y: y.reshape(6, 20).T,
        ),
    ],
)
def test_every_reader_sees_the_changed_tensor(tmp_path, change, in_numpy):
    result, x = convert(tmp_path, change), noise(2, 3, 4, 5)
    want = in_numpy((2 * x).clip(0) + 2 * x)
    assert_close(run_onnx(result.onnx_path, x=x)["y"], want)
    assert result.outputs[0].shape == list(want.shape)
    assert "edited graph, which matched TensorFlow before the edit" in result.verdict


def test_an_open_batch_stays_open(tmp_path):
    result = convert(tmp_path, lambda g: edit.permute(g, "middle", [1, 0, 2, 3]), inputs={"x": "1x3x4x5..7x3x4x5"})
    assert run_onnx(result.onnx_path, x=noise(6, 3, 4, 5))["y"].shape == (3, 6, 4, 5)


def test_an_edit_may_add_nodes_and_outputs(tmp_path):
    def add_exponent(graph):
        result = gs.Variable("exponent", np.float32)
        graph.nodes.append(gs.Node("Exp", inputs=[graph.tensors()["middle"]], outputs=[result]))
        graph.outputs.append(result)

    result, x = convert(tmp_path, add_exponent), noise(2, 3, 4, 5)
    assert [spec.name for spec in result.outputs] == ["y", "exponent"]
    assert_close(run_onnx(result.onnx_path, x=x)["exponent"], np.exp(2 * x))


def test_inner_tensors_are_still_compared_after_an_edit(tmp_path):
    def saturated(tf):
        tf.sigmoid(tf.add(tf.placeholder(tf.float32, [2, 3, 4, 5], "x"), weights(5) * 0.1 + 25, "logits"), "y")

    result = convert(tmp_path, lambda g: edit.permute(g, "logits:0", [3, 2, 1, 0]), saturated)
    assert {comparison.output for comparison in result.comparisons} == {"y", "logits:0"}
    assert [(spec.name, spec.shape) for spec in result.outputs] == [("y", [5, 4, 3, 2])]


def zero_the_factor(graph):
    graph.tensors()["middle"].i().inputs[0].inputs[1] = gs.Constant("zero", np.zeros((), np.float32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: edit.permute(g, "midle", [0, 1, 2, 3]), "did you mean 'middle'"),
        (lambda g: edit.permute(g, "middle", [0, 1, 1, 3]), "no order of the 4 axes"),
        (lambda g: edit.unsqueeze(g, "middle", [7]), "do not fit"),
        (lambda g: edit.reshape(g, "middle", [7, -1]), "cannot become"),
        (lambda g: edit.permute(g, "Relu", [3, 2, 1, 0]), "does not run"),
        (lambda g: g.inputs.clear(), "changed the model's inputs"),
        (lambda g: g.outputs.clear(), "without outputs"),
        (zero_the_factor, "no check could fail"),
    ],
)
def test_a_bad_edit_is_explained(tmp_path, change, message):
    with pytest.raises(migrate.InputError, match=message):
        convert(tmp_path, change)
    assert not list(tmp_path.iterdir())
