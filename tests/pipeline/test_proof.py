"""Try to get a wrong model past the check: by weak samples, by outputs that hide faults, or by changing a bundle."""

import json

import numpy as np
import onnx
import pytest

import migrate
from migrate.bundle.folder import Bundle
from migrate.frontends.tensorflow.tf_model import TfModel
from migrate.pipeline import stages as pipeline
from migrate.samples.evidence import _hides_faults
from migrate.validation.arrays import TOLERANCES, Noise
from migrate.validation.compare import Criteria, Sample
from migrate.validation.strength import can_fail
from tests.helpers import cli, graph_def, save, weights


@pytest.fixture
def convert_wrongly(tmp_path, monkeypatch):
    """Convert `model(tf, wrong=False)` with an exporter that gives `model(tf, wrong=True)` instead."""

    def convert(model, **options):
        right = migrate.convert(graph_def(lambda tf: model(tf, False)), tmp_path / "right", build=False, **options)
        read = pipeline.read

        def read_both(source, given, log):
            opened, other = read(source, given, log), read(graph_def(lambda tf: model(tf, True)), given, log)
            other.inputs = opened.inputs
            opened.export = lambda *args, **kwargs: TfModel.export(other, *args, **kwargs)
            return opened

        monkeypatch.setattr(pipeline, "read", read_both)
        with pytest.raises(migrate.MismatchError):
            migrate.convert(graph_def(lambda tf: model(tf, False)), tmp_path / "wrong", build=False, **options)
        assert not (tmp_path / "wrong").exists()
        return right

    return convert


def dense(tf, wrong, name="dense", x=None):
    """A layer in which one weight may be off by a tenth."""
    matrix = weights(8, 40)
    matrix[2, 5] += 0.1 * wrong
    return tf.matmul(tf.placeholder(tf.float32, [4, 8], "x") if x is None else x, matrix, name=name)


def first_class_wins(tf, wrong):
    return tf.nn.softmax(dense(tf, wrong) + np.eye(40, dtype=np.float32)[0] * 30, name="y")


HIDING = {
    "plain": lambda tf, wrong: dense(tf, wrong, "y"),
    "tiny values": lambda tf, wrong: tf.multiply(dense(tf, wrong), 1e-20, "y"),
    "one-hot softmax": first_class_wins,
    "saturated sigmoid": lambda tf, wrong: tf.sigmoid(dense(tf, wrong) + 20, "y"),
    "tiny probabilities": lambda tf, wrong: tf.reshape(tf.sigmoid(dense(tf, wrong) - 18), [-1], "y"),
    "dead relu": lambda tf, wrong: tf.nn.relu(dense(tf, wrong) - 50, "y"),
    "class index": lambda tf, wrong: tf.argmax(first_class_wins(tf, wrong), 1, name="index"),
    "threshold": lambda tf, wrong: tf.greater(dense(tf, wrong), 9.0, "y"),
    "under an offset": lambda tf, wrong: tf.add(dense(tf, wrong), 500.0, "y"),
    "beside large values": lambda tf, wrong: tf.concat(
        [dense(tf, False, x=(x := tf.placeholder(tf.float32, [4, 8], "x"))) * 900, dense(tf, wrong, x=x)], 1, "y"
    ),
    "in a saturated part": lambda tf, wrong: tf.concat(
        [dense(tf, False, x=(x := tf.placeholder(tf.float32, [4, 8], "x"))), tf.sigmoid(dense(tf, wrong, x=x) - 20)],
        1,
        "y",
    ),
    "beside a mask's -1e9": lambda tf, wrong: tf.where(np.eye(4, 40) > 0, tf.fill([4, 40], -1e9), dense(tf, wrong)),
    "NaN for negative inputs": lambda tf, wrong: dense(tf, wrong, "y", tf.log(tf.placeholder(tf.float32, [4, 8], "x"))),
}


@pytest.mark.parametrize("case", HIDING)
def test_one_wrong_weight_is_found(convert_wrongly, case):
    convert_wrongly(HIDING[case])


def test_the_run_names_the_inner_tensor_that_it_compares(convert_wrongly):
    result = convert_wrongly(first_class_wins)
    assert any("'add:0' is compared too" in note for note in result.notes)
    assert [spec.name for spec in result.outputs] == ["y"]
    assert [output.name for output in onnx.load(result.onnx_path).graph.output] == ["y"]


def test_a_fault_behind_either_side_of_a_switch_is_found(convert_wrongly):
    def model(tf, wrong):
        x, a, b = tf.placeholder(tf.float32, [4, 8], "x"), *(tf.placeholder(tf.bool, [], name) for name in "ab")
        tf.add(tf.where_v2(a, x * (2 + wrong), x), tf.where_v2(b, x, -x), "y")

    samples = list(Bundle.open(convert_wrongly(model).path).samples())
    assert [{bool(sample.inputs[name]) for sample in samples} for name in "ab"] == [{False, True}] * 2


def test_a_fault_on_negative_integers_is_found(convert_wrongly):
    def model(tf, wrong):
        x = tf.placeholder(tf.int32, [50], "x")
        tf.identity(tf.truncatediv(x, 3) if wrong else x // 3, "y")

    convert_wrongly(model)


def test_a_fault_in_a_small_one_hot_table_is_found(convert_wrongly):
    def model(tf, wrong):
        dense(tf, wrong, "y", tf.one_hot(tf.placeholder(tf.int32, [40], "ids"), 8))

    convert_wrongly(model)


def test_token_ids_are_not_held_to_the_range_of_segment_ids(convert_wrongly):
    def model(tf, wrong):
        table = weights(150, 4)
        table[10:] += wrong
        tokens, segments = (tf.placeholder(tf.int32, [1, 20], name) for name in ("tokens", "segments"))
        tf.add(tf.gather(table, tokens), tf.gather(weights(2, 4), segments), "y")

    for sample in Bundle.open(convert_wrongly(model).path).samples():
        assert 0 <= sample.inputs["tokens"].min() <= sample.inputs["tokens"].max() < 150
        assert set(sample.inputs["segments"].flat) <= {0, 1}


def test_an_integer_divisor_is_never_zero(tmp_path):
    graph = graph_def(lambda tf: tf.floordiv(1000, tf.placeholder(tf.int32, [9000], "x"), "y"))
    assert migrate.convert(graph, tmp_path / "out", build=False).status == "checked"


def test_a_state_of_zeros_does_not_hide_its_weights(convert_wrongly):
    def model(tf, wrong):
        x, state = (tf.placeholder(tf.float32, [4, 8], name) for name in ("x", "state"))
        tf.add(dense(tf, False, x=x), dense(tf, wrong, x=state), "y")

    convert_wrongly(model, data=[{"x": weights(4, 8, seed=i), "state": np.zeros((4, 8))} for i in range(3)])


@pytest.mark.parametrize(
    "condition",
    [
        pytest.param(lambda tf, h, w: tf.equal(h, 32), id="at the largest size"),
        pytest.param(lambda tf, h, w: tf.equal(w, 8), id="at the smallest size"),
        pytest.param(lambda tf, h, w: tf.equal(h % 2, 1), id="at odd sizes"),
        pytest.param(lambda tf, h, w: tf.not_equal(h, w), id="when height and width differ"),
        pytest.param(lambda tf, h, w: tf.not_equal(h % 2, w % 2), id="when one is odd and one is even"),
    ],
)
def test_a_fault_at_some_shapes_of_a_range_is_found(convert_wrongly, condition):
    def model(tf, wrong):
        x = tf.placeholder(tf.float32, [1, None, None, 2], "x")
        tf.add(x, tf.cast(condition(tf, tf.shape(x)[1], tf.shape(x)[2]), tf.float32) * float(wrong), "y")

    convert_wrongly(model, inputs={"x": "1x8x8x2..1x32x32x2"})


@pytest.mark.parametrize(
    ("output", "why"),
    [
        (lambda tf, x: tf.reduce_sum(x * 0, [1]) + weights(3), "is the same"),
        (lambda tf, x: tf.sqrt(-1 - x * x), "is NaN or infinite"),
        (lambda tf, x: tf.boolean_mask(x, x > 1e6), "is empty"),
    ],
)
@pytest.mark.parametrize("shape", ["1x5x3", "1x5x3..4x9x3"])
def test_outputs_that_show_nothing_prove_nothing(tmp_path, output, why, shape):
    path = save(tmp_path, lambda tf: tf.identity(output(tf, tf.placeholder(tf.float32, [None, None, 3], "x")), "y"))
    run = cli("convert", path, "--input", f"x={shape}", "-o", tmp_path / "out", "--no-build")
    assert run.exit_code == 2
    assert f"Output 'y' {why}" in run.output
    assert "--data" in run.output


def test_one_blind_output_among_others_is_named(tmp_path):
    def model(tf):
        x = dense(tf, False)
        tf.identity(x, "good"), tf.reduce_sum(x * 0, name="blind")

    (warning,) = migrate.convert(graph_def(model), tmp_path / "out", build=False).warnings
    assert "'blind' is the same" in warning


def test_a_model_that_needs_pixel_values_gets_them(convert_wrongly):
    def model(tf, wrong):
        dense(tf, wrong, "y", tf.nn.relu(tf.placeholder(tf.float32, [4, 8], "x") - 100))

    convert_wrongly(model)


def test_a_tolerance_that_passes_anything_is_refused(tmp_path):
    graph = graph_def(lambda tf: tf.sqrt(tf.placeholder(tf.float32, [4, 8], "x") + 5))
    with pytest.raises(migrate.InputError, match="smaller --rtol"):
        migrate.convert(graph, tmp_path / "out", build=False, rtol=0.9, atol=0.9)


def test_the_references_own_noise_widens_the_tolerance_and_is_reported(convert_wrongly):
    def model(tf, wrong):
        tf.round(dense(tf, wrong, x=tf.placeholder(tf.float32, [4000, 8], "x")) * 300, "y")

    result = convert_wrongly(model)
    assert any("tolerance is widened" in warning for warning in result.warnings)


def test_noise_may_not_excuse_another_samples_answer():
    samples = [Sample({"x": np.zeros(1)}, {"y": np.arange(1000) * (np.arange(1000) % 9 != i)}) for i in range(3)]
    tolerance = TOLERANCES["fp32"]
    assert _hides_faults(samples, "y", Noise(largest=1, rms=0.1, share=0.1), tolerance)
    assert not _hides_faults(samples, "y", Noise(largest=1, rms=0.01, share=0.001), tolerance)
    assert can_fail(samples, Criteria(tolerance), ["y"])
    assert not can_fail(samples, Criteria(tolerance._replace(ties=0.5)), ["y"])


def test_nan_in_the_users_data_is_pointed_out(tmp_path):
    data = weights(4, 8)
    data[0, 0] = np.nan
    result = migrate.convert(graph_def(lambda tf: dense(tf, False)), tmp_path / "out", build=False, data=data)
    assert any("gives NaN" in warning for warning in result.warnings)
    assert json.loads(result.to_json(), parse_constant=pytest.fail)["status"] == "checked"
