"""Without data, fp16 holds over the ranges that an input commonly has, and ordinary networks keep their fp16 layers."""

import json

import numpy as np
import onnx.reference
import pytest

import migrate
from migrate.bundle.folder import Bundle
from migrate.pipeline.checking import session_for
from rewrites.precision.half import to_half, with_roundings
from tests.helpers import graph_def, weights
from tests.pipeline.graphs import run_onnx
from tests.rewrites.layers import drawn, graph_of

IMAGE = (1, 12, 14, 3)


def conv(tf, x, channels=16, seed=0):
    kernel = np.random.default_rng(seed).standard_normal((3, 3, int(x.shape[-1]), channels), np.float32)
    return tf.nn.conv2d(x, kernel / np.float32(9 * int(x.shape[-1])) ** 0.5, 1, "SAME")


def between(middle):
    return lambda tf, x: conv(tf, middle(tf, conv(tf, x)), 4)


def standardised(tf, x):
    mean, variance = tf.nn.moments(x := x * 4, [1, 2], keep_dims=True)
    return (x - mean) * tf.rsqrt(variance + 1e-3)


def energy(tf, x):
    frames = tf.nn.conv1d(tf.reshape(tf.cast(x, tf.float32), [1, -1, 1]), weights(16, 1, 8) / 16, 8, "VALID")
    return tf.matmul(tf.abs(frames * 12) / 1000, weights(8, 4))


def stack(activation):
    def model(tf, x):
        for layer in range(8):
            x = activation(tf, conv(tf, x, seed=layer))
        return conv(tf, x, 4)

    return model


def converted(tmp_path, model, shape=IMAGE, dtype="float32", **options):
    graph = graph_def(lambda tf: tf.identity(model(tf, tf.placeholder(dtype, shape, "x")), "y"))
    result = migrate.convert(graph, tmp_path / "out", build=False, **{"precision": "fp16", **options})
    return graph, result


def error_on(graph, path, x):
    """ONNX's own evaluator computes each fp16 node in fp16."""
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        tf.import_graph_def(graph, name="")
        want = session.run("y:0", {"x:0": x})
    with np.errstate(all="ignore"):
        got = onnx.reference.ReferenceEvaluator(onnx.load(path)).run(None, {"x": x})[0]
    return np.abs(got - want).max() / np.abs(want).max()


def uniform(span, shape=IMAGE, dtype="float32"):
    return np.random.default_rng(7).uniform(*span, shape).astype(dtype)


def layers_in_fp16(result):
    (share,) = (text for text in (*result.notes, *result.warnings) if "run in fp16" in text and "of the" in text)
    return int(share.removeprefix("Only ").split()[0])


MIDDLES = {
    "lrn": lambda tf, x: tf.nn.lrn(tf.nn.relu(x)),
    "square": lambda tf, x: x * x,
    "l2 norm": lambda tf, x: tf.nn.l2_normalize(x, -1),
    "instance norm": standardised,
    "tanh": lambda tf, x: tf.tanh(x),
    "softmax": lambda tf, x: tf.nn.softmax(x),
    "sine": lambda tf, x: tf.sin(x),
    "square in a loop": lambda tf, x: (
        tf.while_loop(
            lambda step, _: step < 40, lambda step, y: (step + 1, y / 2 + tf.square(conv(tf, x + y * 1e-9))), (0, x)
        )[1]
        / 1e3
    ),
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_fp16_holds_on_pixels(tmp_path, middle):
    graph, result = converted(tmp_path, between(MIDDLES[middle]))
    for span in [(-1, 1), (0, 1), (0, 255), (-124, 151)]:
        assert error_on(graph, result.onnx_path, uniform(span)) < 0.02


def test_the_fp16_variants_of_auto_hold_on_pixels(tmp_path):
    graph, result = converted(tmp_path, between(MIDDLES["lrn"]), precision="auto")
    files = [entry["file"] for entry in json.loads(result.to_json())["candidates"] if entry["precision"] == "fp16"]
    assert files
    assert all(error_on(graph, result.path / file, uniform((0, 255))) < 0.02 for file in files)
    assert max(sample.inputs["x"].max() for sample in Bundle.open(result.path).samples()) > 200


@pytest.mark.parametrize("dtype", ["float32", "int16", "int32"])
def test_fp16_holds_on_16_bit_audio(tmp_path, dtype):
    graph, result = converted(tmp_path, energy, (1, 1024), dtype)
    assert error_on(graph, result.onnx_path, uniform((-32768, 32767), (1, 1024), dtype)) < 0.02


@pytest.mark.parametrize("length", [784, 2048])
def test_features_are_not_taken_for_audio(tmp_path, length):
    _, result = converted(tmp_path, lambda tf, x: tf.nn.relu(x @ weights(length, 32) / 8) @ weights(32, 9), (1, length))
    assert layers_in_fp16(result) == 2


@pytest.mark.parametrize("activation", ["relu", "relu6", "tanh"])
def test_an_ordinary_network_keeps_most_layers_in_fp16(tmp_path, activation):
    graph, result = converted(tmp_path, stack(lambda tf, x: getattr(tf.nn, activation)(x)))
    assert layers_in_fp16(result) >= 7
    assert error_on(graph, result.onnx_path, uniform((0, 255))) < 0.02


def test_a_state_that_joins_the_features_is_not_taken_for_audio(tmp_path):
    def model(tf, x):
        joined = tf.concat([x, tf.placeholder(tf.float32, [1, 256], "h")], 1)
        return tf.nn.relu(joined @ weights(264, 32) / 8) @ weights(32, 9)

    assert layers_in_fp16(converted(tmp_path, model, (1, 8))[1]) == 2


def test_data_narrows_the_ranges(tmp_path):
    _, result = converted(tmp_path, between(MIDDLES["square"]), data=uniform((0, 1)))
    assert layers_in_fp16(result) == 2


def test_a_range_without_an_answer_is_left_out(tmp_path):
    _, result = converted(tmp_path, lambda tf, x: conv(tf, tf.log(x + 3)))
    assert layers_in_fp16(result) == 1
    assert np.isfinite(run_onnx(result.onnx_path, x=uniform((0, 255)))["y"]).all()


def test_the_check_sees_an_overflow_between_fp16_nodes(tmp_path):
    def model(x):
        y = x @ drawn(8, 8)
        return (y * y).apply("Sqrt") @ drawn(8, 8)

    with session_for(with_roundings(to_half(graph_of(model, (2, 8)))), tmp_path) as session:
        small, large = (session.run({"x": uniform((0, top), (2, 8))})["y"] for top in (1, 10_000))
    assert np.isfinite(small).all()
    assert not np.isfinite(large).all()
