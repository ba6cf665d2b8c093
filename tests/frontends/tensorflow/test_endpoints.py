"""A training graph's outputs are known by its structure. Only the expected ones have a name."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import migrate
from migrate.frontends.tensorflow.analysis import endpoints
from migrate.frontends.tensorflow.graph import TfGraph
from tests.helpers import weights
from tests.pipeline.graphs import assert_close, noise, run_onnx


def fed(name=None):
    return tf.placeholder(tf.float32, [None, 4], name)


def dense(x, name=None):
    return tf.nn.bias_add(x @ tf.Variable(weights(4, 4)), tf.Variable(weights(4)), name=name)


def watched(x):
    tf.summary.scalar("spread", tf.sqrt(tf.reduce_mean(tf.square(x - tf.reduce_mean(x)))))
    tf.summary.scalar("zeros", tf.reduce_mean(tf.cast(tf.equal(x, 0), tf.float32)))
    tf.summary.histogram("values", x)
    return x


def skip_input():
    return tf.reduce_mean(tf.square(watched(tf.add(dense(watched(dense(fed()))), fed(), "y")) - fed()))


def masked():
    return tf.reduce_mean(tf.abs(tf.multiply(dense(fed()), fed(), "y") - fed()) * fed())


def written_entropy():
    y, labels = tf.nn.softmax(dense(fed()), name="y"), fed()
    tf.reduce_mean(tf.cast(tf.equal(tf.argmax(y, 1), tf.argmax(labels, 1)), tf.float32))
    return -tf.reduce_sum(labels * tf.log(tf.clip_by_value(y / tf.reduce_sum(y, 1, True), 1e-9, 1)))


def binary_entropy():
    y, labels = tf.sigmoid(dense(fed()), "y"), fed()
    return -tf.reduce_mean(labels * tf.log(y + 1e-9) + (1 - labels) * tf.log(1 - y + 1e-9))


def sigmoid_entropy():
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=fed(), logits=dense(fed(), "y")))


def unread_head():
    logits = dense(fed())
    tf.nn.softmax(logits, name="y")
    return tf.losses.softmax_cross_entropy(fed(), logits)


def autoencoder():
    code = dense(x := fed())
    return tf.reduce_mean(tf.squared_difference(dense(code, "y"), x)) + tf.reduce_mean(tf.exp(code))


def dice():
    y, labels = tf.sigmoid(dense(fed()), "y"), fed()
    return -tf.reduce_sum(y * labels) / (tf.reduce_sum(y) + tf.reduce_sum(labels))


def queued():
    x, labels = tf.FIFOQueue(8, [tf.float32, tf.int64], [[4], []]).dequeue_many(2)
    y = dense(x, "y")
    tf.metrics.accuracy(labels, tf.argmax(y, 1))
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=y))


def switched():
    x, flag = dense(fed()), tf.placeholder(tf.bool)
    tf.identity(flag)
    mean, variance = tf.nn.moments(x, [0])
    x = tf.cond(flag, lambda: (x - mean) * tf.rsqrt(variance), lambda: x)
    return tf.nn.l2_loss(dense(x, "y") - fed())


def weighted_entropy():
    return tf.reduce_mean(tf.nn.weighted_cross_entropy_with_logits(fed(), dense(fed(), "y"), 3.0))


def fixed_batch_entropy():
    logits = dense(tf.placeholder(tf.float32, [2, 4]))
    tf.sigmoid(logits, "y")
    rectified = tf.where(logits >= 0, logits, tf.zeros([2, 4]))
    return tf.reduce_mean(rectified - logits * fed() + tf.log1p(tf.exp(-tf.abs(logits))))


def keras_entropy():
    least = tf.constant(1e-7)
    y = tf.clip_by_value(tf.sigmoid(dense(fed()), "y"), least, 1 - least)
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=fed(), logits=tf.log(y / (1 - y))))


def relative_error():
    error = dense(fed(), "y") - (labels := fed())
    tf.multiply(error / labels, 100)
    return tf.nn.l2_loss(error)


def chosen(scores):
    return tf.reduce_sum(scores * tf.one_hot(tf.placeholder(tf.int32, [None]), 4), 1)


def policy_gradient():
    return -tf.reduce_sum(tf.placeholder(tf.float32, [None]) * tf.log(chosen(tf.nn.softmax(dense(fed()), name="y"))))


def q_learning():
    target = tf.placeholder(tf.float32, [None]) + tf.reduce_max(dense(fed()), 1)
    return tf.reduce_mean(tf.squared_difference(tf.stop_gradient(target), chosen(dense(fed(), "y"))))


def unread_target_network():
    dense(fed())
    return tf.reduce_mean(tf.squared_difference(fed(), dense(fed(), "y")))


def towers():
    kernel, labels = tf.Variable(weights(4, 4)), fed()
    training = tf.matmul(tf.nn.dropout(fed(), rate=0.5), kernel)
    tf.reduce_mean(tf.square(tf.matmul(fed(), kernel, name="y") - labels))
    return tf.reduce_mean(tf.square(training - labels))


def evaluated_twice():
    logits = dense(fed())
    tf.argmax(logits, 1, name="y"), tf.argmax(logits, 1)
    return tf.losses.softmax_cross_entropy(fed(), logits)


def margin(anchor, near, far):
    distances = [tf.reduce_sum(tf.square(anchor - other), 1) for other in (near, far)]
    return tf.reduce_mean(tf.maximum(distances[0] - distances[1] + 1, 0))


def triplets_in_one_batch():
    y = dense(fed(), "y")
    return margin(y[0::3], y[1::3], y[2::3])


def triplet_towers():
    kernel = tf.Variable(weights(4, 4))
    return margin(*(tf.matmul(fed(), kernel, name="y") for _ in range(3)))


def outputs(model, optimised=True):
    with tf.Graph().as_default() as graph:
        loss = model()
        if optimised:
            tf.train.AdamOptimizer(tf.placeholder(tf.float32, [])).minimize(loss)
        tf.train.Saver()
    return [ref.short for ref in endpoints.likely_outputs(TfGraph.of(graph.as_graph_def()), [])]


WRITTEN = [skip_input, masked, written_entropy, binary_entropy]


ENTROPIES = [sigmoid_entropy, weighted_entropy, fixed_batch_entropy, keras_entropy]
COPIES = [triplets_in_one_batch, triplet_towers, q_learning, unread_target_network, towers, evaluated_twice]
OTHERS = [unread_head, autoencoder, dice, queued, switched, relative_error, policy_gradient]


@pytest.mark.parametrize("model", [*WRITTEN, *ENTROPIES, *COPIES, *OTHERS])
def test_the_prediction_is_the_only_output(model):
    assert outputs(model) == ["y"]


@pytest.mark.parametrize("model", WRITTEN)
def test_a_written_loss_is_known_without_an_optimiser(model):
    assert outputs(model, optimised=False) == ["y"]


def test_rival_predictions_are_listed():
    def adversarial():
        real, fake = dense(fed(), "real"), dense(tf.tanh(dense(fed()), "image"), "fake")
        return tf.reduce_mean(real) - tf.reduce_mean(fake)

    with pytest.raises(migrate.InputError, match="candidates: real, fake, image"):
        outputs(adversarial)


def test_what_a_loop_leaves_unread_is_no_output():
    def step(row):
        tf.exp(row)
        return tf.sin(row), tf.cos(row)

    def encoder():
        def advance(step, state, states):
            return step + 1, tf.tanh(state), states.write(step, state)

        _, last, states = tf.while_loop(lambda step, *_: step < 3, advance, (0, fed(), tf.TensorArray(tf.float32, 3)))
        tf.transpose(states.stack(), [1, 0, 2])
        dense(last, "y")

    tf.disable_control_flow_v2()
    try:
        assert outputs(encoder, optimised=False) == ["y"]
        assert outputs(lambda: dense(tf.map_fn(step, fed(), (tf.float32, tf.float32))[0], "y"), False) == ["y"]
    finally:
        tf.enable_control_flow_v2()


def test_a_detector_gives_the_tensors_that_its_exporter_marked():
    def detector():
        boxes = dense(fed())
        kept = tf.gather(boxes, tf.image.non_max_suppression(boxes, boxes[:, 0], 3))
        tf.square(kept)
        return [tf.identity(kept[:, column], name) for column, name in enumerate("abc")]

    assert outputs(detector, optimised=False) == ["a", "b", "c"]


def test_separate_networks_are_listed():
    def notebook():
        heads = [dense(fed()), dense(fed())]
        tf.nn.softmax(heads[0], name="first"), tf.nn.softmax(heads[1], name="second")
        return sum(tf.losses.softmax_cross_entropy(fed(), logits) for logits in heads)

    with pytest.raises(migrate.InputError, match="candidates: first, second"):
        outputs(notebook)


def checkpoint(folder, model, saved):
    with tf.Graph().as_default(), tf.Session() as session:
        model(fed("x"))
        session.run(tf.global_variables_initializer())
        return tf.train.Saver(saved()).save(session, str(folder / "model")) + ".meta"


def test_an_unsaved_constant_takes_its_first_value(tmp_path):
    path = checkpoint(
        tmp_path, lambda x: tf.multiply(dense(x), tf.Variable(3.0, trainable=False), "y"), tf.trainable_variables
    )
    result, x = migrate.convert(path, tmp_path / "out", build=False), noise(1, 4)
    assert_close(run_onnx(result.onnx_path, x=x)["y"], 3 * (x @ weights(4, 4) + weights(4)))


def test_an_unsaved_weight_is_refused_by_name(tmp_path):
    path = checkpoint(tmp_path, lambda x: dense(x, "y"), lambda: tf.trainable_variables()[:1])
    with pytest.raises(migrate.InputError, match="no value for the variable 'Variable_1'"):
        migrate.convert(path, tmp_path / "out", build=False)


def test_the_oldest_variable_op_is_frozen(tmp_path):
    path = checkpoint(
        tmp_path, lambda x: tf.multiply(x, tf.Variable(3.0, use_resource=False), "y"), tf.global_variables
    )
    meta = tf.MetaGraphDef.FromString(Path(path).read_bytes())
    next(node for node in meta.graph_def.node if node.op == "VariableV2").op = "Variable"
    Path(path).write_bytes(meta.SerializeToString())
    result, x = migrate.convert(path, tmp_path / "out", build=False), noise(1, 4)
    assert_close(run_onnx(result.onnx_path, x=x)["y"], 3 * x)


def test_missing_data_files_are_named(tmp_path):
    path = checkpoint(tmp_path, dense, tf.global_variables)
    next(tmp_path.glob("*.data-*")).unlink()
    with pytest.raises(migrate.InputError, match=r"there is no .*model\.data-"):
        migrate.inspect(path)


def test_a_switch_that_was_saved_while_training_is_pinned(tmp_path):
    def model(x):
        flag, x = tf.Variable(True, trainable=False, name="flag", use_resource=False), dense(x)
        tf.identity(tf.cond(flag, lambda: tf.nn.dropout(x, rate=0.5), lambda: x), "y")

    assert migrate.inspect(checkpoint(tmp_path, model, tf.global_variables)).pins == {"flag": False}


def test_a_signature_may_take_an_inner_tensor(tmp_path):
    with tf.Graph().as_default(), tf.Session() as session:
        features = {"x": tf.FixedLenFeature([4], tf.float32)}
        x = tf.identity(tf.parse_example(tf.placeholder(tf.string, [None]), features)["x"], "x")
        tf.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": tf.tanh(x, "y")})
    result, x = migrate.convert(tmp_path / "model", tmp_path / "out", build=False), noise(1, 4)
    assert_close(run_onnx(result.onnx_path, x=x)["y"], np.tanh(x))


def test_each_of_two_trained_networks_gets_flags_that_were_tried(tmp_path):
    def players(x):
        for board, name in ((x, "main"), (fed("other"), "best")):
            tf.train.GradientDescentOptimizer(1).minimize(tf.nn.l2_loss(dense(board, name) - fed()))

    path = checkpoint(tmp_path, players, tf.global_variables)
    with pytest.raises(migrate.InputError, match=r"(?s)x=1x4 --output main\n.*other=1x4 --output best\n"):
        migrate.convert(path, tmp_path / "out", build=False)
    found = migrate.inspect(path)
    assert found.command.endswith("--input x=1x4 --output main")
    assert "candidates: main, best" in found.problem


def test_of_a_gan_the_generator_is_offered_first(tmp_path):
    def gan(x):
        critic = tf.Variable(weights(4, 1))
        real, fake = x @ critic, tf.nn.relu(dense(fed("z")), "image") @ critic
        tf.train.GradientDescentOptimizer(1).minimize(tf.reduce_mean(real) - tf.reduce_mean(fake))

    assert migrate.inspect(checkpoint(tmp_path, gan, tf.global_variables)).command.endswith("z=1x4 --output image")


def test_a_head_on_the_training_tower_does_not_bring_that_tower_along():
    def towers():
        layer = tf.Variable(weights(4, 4))
        logits = fed() @ layer
        tf.nn.softmax(logits), tf.matmul(fed(), layer, name="y")
        return tf.losses.softmax_cross_entropy(fed(), logits)

    assert outputs(towers) == ["y"]


def test_a_contrastive_loss_gives_the_embedding():
    def pairs():
        layer, same = tf.Variable(weights(4, 4)), tf.placeholder(tf.float32, [None])
        distance = tf.sqrt(tf.reduce_sum(tf.pow(tf.matmul(fed(), layer, name="y") - fed() @ layer, 2), 1))
        return tf.reduce_mean(same * tf.square(distance) + (1 - same) * tf.square(tf.maximum(1 - distance, 0)))

    assert outputs(pairs) == ["y"]


def test_a_graph_that_was_frozen_at_its_initialiser_is_named():
    with tf.Graph().as_default() as graph:
        dense(fed())
        start = tf.global_variables_initializer()
    with pytest.raises(migrate.InputError, match="holds no network"):
        migrate.inspect(tf.graph_util.extract_sub_graph(graph.as_graph_def(), [start.name]))
