"""Ranks, channels and sizes that a model leaves open follow from its weights."""

import onnx
import pytest

import migrate
from tests.helpers import graph_def, weights
from tests.pipeline.graphs import assert_close, noise, run_onnx


def fed(tf, name="x", shape=None):
    return tf.placeholder(tf.float32, shape, name)


def pooled(tf, x, padding, channels=1):
    for before in (channels, 2):
        x = tf.nn.max_pool2d(tf.nn.conv2d(x, weights(5, 5, before, 2), 1, padding), 2, 2, padding)
    return x


def dense(tf, x, size):
    return tf.matmul(tf.reshape(x, [-1, size]), weights(size, 3), name="y")


def lenet(tf):
    dense(tf, pooled(tf, fed(tf), "VALID"), 4 * 4 * 2)


def padded(tf):
    dense(tf, pooled(tf, fed(tf) / 255, "SAME", 3), 7 * 7 * 2)


def flat(tf):
    pooled(tf, tf.reshape(fed(tf), [-1, 12, 12, 1]), "SAME")


def perceptron(tf):
    tf.matmul(fed(tf) - 1, weights(7, 3), name="y")


def computed_flatten(tf):
    x = pooled(tf, fed(tf, shape=[None, None, None, 1]), "SAME")
    tf.reshape(x, [tf.shape(x)[0], -1]) @ weights(3 * 3 * 2, 3)


def one_open_side(tf):
    dense(tf, tf.nn.conv1d(fed(tf, shape=[None, None, 2]), weights(3, 2, 4), 1, "VALID"), 4 * 9)


def with_lengths(tf):
    x, lengths = fed(tf, shape=[None, 4]), tf.placeholder(tf.int32, None, "lengths")
    with tf.control_dependencies([tf.assert_equal(tf.shape(lengths), tf.stack([tf.shape(x)[0]]))]):
        lengths = tf.identity(lengths)
    tf.where(lengths > 2, x, -x)


DECIDED = {
    lenet: [1, 28, 28, 1],
    padded: [1, 28, 28, 3],
    flat: [1, 144],
    perceptron: [1, 7],
    computed_flatten: [1, 12, 12, 1],
    one_open_side: [1, 11, 2],
}


def convert(graph, folder):
    return migrate.convert(graph, folder / "out", build=False)


@pytest.mark.parametrize("model", DECIDED)
def test_a_size_that_the_weights_decide_needs_no_flag(tmp_path, model):
    result = convert(graph_def(model), tmp_path)
    assert list(result.inputs[0].shape) == DECIDED[model]
    assert any("takes its shape from the weights" in note for note in result.notes)


def test_a_check_of_the_shape_gives_the_rank():
    assert [spec.opt_shape for spec in migrate.inspect(graph_def(with_lengths)).inputs] == [[1, 4], [1]]


def test_an_old_graph_writes_an_unknown_shape_like_a_scalar(tmp_path):
    graph = graph_def(perceptron)
    graph.versions.producer = 21
    graph.node[0].attr["shape"].shape.unknown_rank = False
    x = noise(1, 7)
    assert_close(run_onnx(convert(graph, tmp_path).onnx_path, x=x)["y"], (x - 1) @ weights(7, 3))


def test_sizes_that_fit_alike_are_listed(tmp_path):
    def oblong(tf):
        dense(tf, tf.nn.conv2d(fed(tf), weights(1, 1, 1, 2), 1, "SAME"), 3 * 5 * 2)

    with pytest.raises(migrate.InputError, match=r"(?s)--input x=1x3x5x1.*fit too: 1x5x3x1"):
        convert(graph_def(oblong), tmp_path)


def test_a_common_size_is_not_passed_over_for_one_that_the_strides_divide(tmp_path):
    def digits(tf):
        dense(tf, tf.nn.max_pool2d(pooled(tf, fed(tf), "SAME"), 2, 2, "SAME"), 4 * 4 * 2)

    with pytest.raises(migrate.InputError, match=r"(?s)--input x=1x28x28x1.*fit too: 1x32x32x1"):
        convert(graph_def(digits), tmp_path)


def test_the_size_that_is_asked_for_comes_with_the_cut_that_it_needs(tmp_path):
    def speech(tf):
        scores = tf.nn.conv1d(fed(tf, shape=[None, None, 2]), weights(3, 2, 4), 1, "SAME")
        tf.random.categorical(tf.identity(scores[0], "scores"), 1)

    with pytest.raises(migrate.InputError, match=r"stop before them.*--input x=1x224x2 --output scores") as caught:
        convert(graph_def(speech), tmp_path)
    assert "Give one size" not in str(caught.value)


def test_no_range_is_offered_that_the_model_rejects(tmp_path):
    def one_at_a_time(tf):
        tf.nn.conv2d(
            tf.ensure_shape(fed(tf, shape=[None, None, None, 1]), [1, None, None, 1]), weights(1, 1, 1, 2), 1, "SAME"
        )

    with pytest.raises(migrate.InputError, match="Give one size:  --input x=1x224x224x1") as caught:
        convert(graph_def(one_at_a_time), tmp_path)
    assert "8x640" not in str(caught.value)


def upscaled(tf):
    x = tf.nn.depth_to_space(tf.nn.conv2d(fed(tf, "low"), weights(3, 3, 1, 9), 1, "SAME"), 3)
    tf.add(x, fed(tf, "skip", [None, None, None, 1]), "y")


def skipped(tf):
    x = fed(tf, shape=[None, None, None, 1])
    small = tf.nn.conv2d(x, weights(1, 1, 1, 64 * 64), 64, "SAME")
    tf.add(x, tf.nn.depth_to_space(small, 64), "y")


def fixed_batch(tf):
    tf.reshape(fed(tf, shape=[None, 6]), [10, 2, 3]) * weights(3)


def rearranged(tf):
    tf.nn.conv2d(tf.nn.space_to_depth(fed(tf), 2), weights(3, 3, 12, 2), 1, "SAME")


def cropped_to_a_pair(tf):
    whole, first, second = (fed(tf, name, [1, None, None, 1]) for name in "abc")
    pair = tf.nn.conv2d(first + second, weights(1, 1, 1, 1), 1, "SAME")
    whole = tf.nn.conv2d(whole, weights(9, 9, 1, 1), 1, "VALID")
    tf.concat([tf.slice(whole, (tf.shape(whole) - tf.shape(pair)) // 2, tf.shape(pair)), pair], 3)


GUESSED = {
    cropped_to_a_pair: [[1, 224, 224, 1], [1, 216, 216, 1], [1, 216, 216, 1]],
    upscaled: [[1, 224, 224, 1], [1, 672, 672, 1]],
    skipped: [[1, 256, 256, 1]],
    fixed_batch: [[10, 6]],
    rearranged: [[1, 224, 224, 3]],
}


@pytest.mark.parametrize("model", GUESSED)
def test_a_guess_fits_the_layers(model):
    found = migrate.inspect(graph_def(model))
    assert (found.problem, [spec.opt_shape for spec in found.inputs]) == (None, GUESSED[model])


def test_a_free_size_is_asked_for_with_flags_that_fit(tmp_path):
    with pytest.raises(migrate.InputError, match="--input low=1x224x224x1 --input skip=1x672x672x1"):
        convert(graph_def(upscaled), tmp_path)


def test_the_users_own_size_stands(tmp_path):
    result = migrate.convert(graph_def(lenet), tmp_path / "out", data={"x": noise(1, 30, 29, 1)}, build=False)
    assert list(result.inputs[0].shape) == [1, 30, 29, 1]


def test_an_onnx_file_is_fitted_too(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[n, 1, h, w] x) => (float[n, 9] y) <int64[2] flat = {-1, 9}> {
            pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
            y = Reshape(pooled, flat)
        }""")
    onnx.save(model, tmp_path / "model.onnx")
    assert list(convert(tmp_path / "model.onnx", tmp_path).inputs[0].shape) == [1, 1, 6, 6]


def test_a_batch_size_that_a_recurrence_has_built_in_needs_no_flag(tmp_path):
    def recurrence(tf):
        x = fed(tf, shape=[None, 3, 2])

        def advance(step, state):
            return step + 1, tf.tanh(tf.concat([x[:, step], state], 1) @ weights(6, 4))

        tf.identity(tf.while_loop(lambda step, _: step < 3, advance, (0, tf.zeros([5, 4])))[1], "y")

    assert list(convert(graph_def(recurrence), tmp_path).inputs[0].shape) == [5, 3, 2]
