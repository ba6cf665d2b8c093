"""Switches, rates and dropout are known by what they control. Their names mislead on purpose."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import migrate
from migrate.frontends.tensorflow.analysis import endpoints, training
from migrate.frontends.tensorflow.graph import Ref, TfGraph
from tests.helpers import graph_def, weights
from tests.pipeline.graphs import assert_close, noise, run_onnx

ONES = np.ones(4, np.float32)


@pytest.fixture(params=["Switch", "If"])
def control_flow(request):
    (tf.disable_control_flow_v2 if request.param == "Switch" else tf.enable_control_flow_v2)()
    yield
    tf.enable_control_flow_v2()


def built(model, dtype=tf.bool):
    def build(tf):
        tf.identity(model(tf.placeholder(tf.float32, [2, 4], "x"), tf.placeholder(dtype, [], "is_training")), "y")

    return graph_def(build)


def drop(x, rate=0.25):
    return tf.nn.dropout(x, rate=rate)


def old_drop(x, keep):
    return x / keep * tf.floor(keep + tf.random_uniform(tf.shape(x)))


def fused(x, training):
    stored = [None, None] if training else [ONES, ONES]
    return tf.nn.fused_batch_norm(x[:, None, None], ONES, ONES, *stored, is_training=training)[0]


def chosen_moments(x, flag):
    moments = tf.nn.moments(x, [0])
    mean, variance = tf.cond(flag, lambda: moments, lambda: (tf.constant(ONES), tf.constant(ONES)))
    return tf.nn.batch_normalization(x, mean, variance, None, None, 1e-3)


def standardised(x):
    mean, variance = tf.nn.moments(x, [0])
    return (x - mean) * tf.rsqrt(variance)


def in_loop(x, flag):
    return tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.cond(flag, lambda: drop(h), lambda: h)), [0, x])[1]


def two_modes(x, mode):
    return tf.cond(tf.equal(mode, 0), lambda: drop(x), lambda: tf.cond(tf.equal(mode, 1), lambda: x, lambda: -x))


PINS = {
    "dropout when true": (lambda x, p: tf.cond(p, lambda: drop(x), lambda: x), tf.bool, False),
    "dropout when false": (lambda x, p: tf.cond(p, lambda: x, lambda: drop(x)), tf.bool, True),
    "negated": (lambda x, p: tf.cond(~p, lambda: drop(x), lambda: x), tf.bool, True),
    "selected": (lambda x, p: tf.where_v2(p, x, drop(x)), tf.bool, True),
    "chooses a rate": (lambda x, p: drop(x, tf.cond(p, lambda: 0.0, lambda: 0.5)), tf.bool, True),
    "scales a rate": (lambda x, p: drop(x, 0.5 * tf.cast(p, tf.float32)), tf.bool, False),
    "fused norm": (lambda x, p: tf.cond(p, lambda: fused(x, False), lambda: fused(x, True)), tf.bool, True),
    "moments": (chosen_moments, tf.bool, False),
    "in a loop": (in_loop, tf.bool, False),
    "integer": (lambda x, p: tf.cond(tf.equal(p, 0), lambda: drop(x), lambda: x), tf.int32, 1),
    "rate": (drop, tf.float32, 0.0),
    "keep": (lambda x, p: drop(x, 1 - p), tf.float32, 1.0),
    "old keep": (old_drop, tf.float32, 1.0),
    "plain choice": (lambda x, p: tf.cond(p, lambda: tf.tanh(x), lambda: x), tf.bool, None),
    "noise": (lambda x, p: tf.cond(p, lambda: x + tf.random_normal([4]), lambda: x), tf.bool, None),
    "standardise": (lambda x, p: tf.cond(p, lambda: standardised(x), lambda: x), tf.bool, None),
    "two heads": (
        lambda x, p: tf.cond(p, lambda: drop(x) @ weights(4, 4), lambda: x @ weights(4, 4, seed=1)),
        tf.bool,
        None,
    ),
    "three modes": (two_modes, tf.int32, None),
    "a number": (lambda x, p: x * tf.cast(p, tf.float32), tf.int32, None),
    "rate and data": (lambda x, p: drop(x, p) + p, tf.float32, None),
    "threshold": (lambda x, p: x * tf.cast(tf.random_uniform([4]) < p, tf.float32), tf.float32, None),
}


@pytest.mark.parametrize("case", PINS)
def test_a_pin_follows_what_the_input_controls(control_flow, case):
    model, dtype, wanted = PINS[case]
    graph = TfGraph.of(built(model, dtype))
    found = {node.name: value for node, value, _ in training.inference_values(graph, graph.upstream([Ref("y")]), ())}
    assert found == ({} if wanted is None else {"is_training": wanted})


def test_a_batch_mean_that_updates_the_stored_one_is_training():
    def model(x, flag):
        mean, stored = tf.reduce_mean(x, 0), tf.Variable(ONES, use_resource=False)
        tf.assign_sub(stored, 0.1 * (stored - mean))
        return x - tf.raw_ops.Merge(inputs=[side(stored, flag)[0], side(mean, flag)[1]])[0]

    def side(data, flag):
        return tf.raw_ops.Switch(data=data, pred=flag)

    graph = TfGraph.of(built(model))
    assert [value for _, value, _ in training.inference_values(graph, graph.upstream([Ref("y")]), ())] == [False]


def seeded(x):
    return x / 0.5 * tf.cast(tf.random.stateless_uniform([4], [1, 2]) < 0.5, tf.float32)


MASKS = {
    "dropout": (drop, True),
    "old dropout": (lambda x: old_drop(x, 0.8), True),
    "seeded": (seeded, False),
    "not rescaled": (lambda x: x * tf.cast(tf.random_uniform([4]) < 0.5, tf.float32), False),
    "sampling": (lambda x: x * tf.cast(tf.random_uniform([2, 4]) < tf.sigmoid(x), tf.float32), False),
}


@pytest.mark.parametrize("case", MASKS)
def test_only_a_fresh_rescaled_mask_is_dropout(case):
    model, wanted = MASKS[case]
    graph = TfGraph.of(built(lambda x, _: model(x)))
    assert bool(training.live_dropout(graph, graph.upstream([Ref("y")]))) == wanted


def test_a_seeded_mask_and_an_inference_switch_give_tensorflows_values(tmp_path):
    def model(x, flag):
        return seeded(tf.cond(flag, lambda: x, lambda: drop(x)))

    result, x = migrate.convert(built(model), tmp_path / "out", build=False), noise(2, 4)
    assert_close(run_onnx(result.onnx_path, x=x)["y"], np.asarray(seeded(tf.constant(x))))


def test_an_undecided_switch_over_noise_is_asked_for(control_flow, tmp_path):
    graph = built(PINS["noise"][0])
    with pytest.raises(migrate.ConversionError, match=r"To take only the other branch: .* --set is_training=false"):
        migrate.convert(graph, tmp_path / "out", build=False)
    migrate.convert(graph, tmp_path / "out", pins={"is_training": False}, build=False)


def test_a_scope_called_gradients_is_no_backward_pass():
    def edges(tf):
        x = tf.placeholder(tf.float32, [2, 4], "x")
        tf.tanh(x, "y")
        tf.subtract(x[:, 1:], x[:, :-1], "gradients/dx")

    assert endpoints.likely_outputs(TfGraph.of(graph_def(edges)), []) == [Ref("y"), Ref("gradients/dx")]
