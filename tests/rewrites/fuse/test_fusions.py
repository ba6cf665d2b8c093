"""Each pattern ends as the op that TensorRT runs fastest. The conversion itself proves the values."""

import numpy as np
import pytest

from migrate.pipeline import writing
from tests.helpers import weights
from tests.rewrites.reports import report_of

SHAPE = (2, 12, 10, 8)
ARITHMETIC = {"Add", "Sub", "Mul", "Div"}


def conv(tf, x, seed=0, padding="SAME", size=3):
    return tf.nn.conv2d(x, weights(size, size, 8, 8, seed=seed), 1, padding)


def normalised(tf, x, axes):
    mean, variance = tf.nn.moments(x, axes, keepdims=True)
    return (x - mean) / tf.sqrt(variance + 1e-3)


def sandwich(tf, x):
    inner = tf.nn.relu(conv(tf, tf.space_to_batch_nd(x, [2, 2], [[2, 2], [2, 2]]), padding="VALID") + weights(8))
    return tf.batch_to_space_nd(inner, [2, 2], [[0, 0], [0, 0]])


def batch_norm(tf, x):
    statistics = (weights(8, seed=1), weights(8, seed=2), weights(8, seed=3), abs(weights(8, seed=4)) + 0.5)
    return tf.nn.fused_batch_norm(conv(tf, x), *statistics, is_training=False)[0]


def recurrent(step, columns):
    def build(tf, x):
        h = c = tf.zeros([2, 8])
        w = tf.constant(weights(168, columns) / 4)
        for frame in tf.unstack(tf.reshape(x, [2, 6, 160]), axis=1):
            h, c = step(tf, tf.matmul(tf.concat([frame, h], 1), w), c)
        return h

    return build


def lstm_step(tf, product, c):
    i, j, f, o = tf.split(product + weights(32), 4, 1)
    c = c * tf.sigmoid(f + 1) + tf.sigmoid(i) * tf.tanh(j)
    return tf.tanh(c) * tf.sigmoid(o), c


def plain_step(tf, product, c):
    return tf.tanh(product), c


CASES = {
    "atrous": (sandwich, "dilate_convolutions", {"Pad", "Reshape", "DepthToSpace", "SpaceToDepth"}),
    "instance norm": (lambda tf, x: normalised(tf, conv(tf, x), [1, 2]) * weights(8), "fuse_norm", {"ReduceMean"}),
    "layer norm": (lambda tf, x: normalised(tf, x, [3]) * weights(8) + weights(8), "fuse_norm", {"ReduceMean", "Add"}),
    "group norm": (
        lambda tf, x: tf.reshape(normalised(tf, tf.reshape(conv(tf, x), [2, 12, 10, 2, 4]), [1, 2, 4]), SHAPE),
        "fuse_norm",
        {"ReduceMean"},
    ),
    "gelu": (lambda tf, x: 0.5 * x * tf.erfc(-x / np.sqrt(2)), "fuse_gates", {"Sub", "Neg"}),
    "swish": (lambda tf, x: x / (1 + tf.exp(-x)), "fuse_gates", {"Exp"}),
    "hard swish": (lambda tf, x: x * tf.nn.relu6(x + 3) / 6, "fuse_gates", {"Clip", "Add"}),
    "prelu": (lambda tf, x: tf.nn.relu(x) - weights(8) * tf.nn.relu(-x), "fuse_leaky_relu", {"Relu", *ARITHMETIC}),
    "clip": (lambda tf, x: tf.minimum(tf.maximum(x, 0.0), 0.5), "fuse_clip", {"Min", "Max"}),
    "relu after relu6": (lambda tf, x: tf.nn.relu(tf.nn.relu6(x * 9)), "drop_idle_relu", {"Relu"}),
    "pad": (lambda tf, x: conv(tf, tf.pad(x, [[0, 0], [1, 2], [2, 1], [0, 0]]), 0, "VALID"), "fold_pad", {"Pad"}),
    "batch norm": (batch_norm, "fold_into_producer", {"BatchNormalization", *ARITHMETIC}),
    "input scale": (lambda tf, x: conv(tf, (x - weights(8)) / 3, 0, "VALID"), "fold_into_consumer", ARITHMETIC),
    "chain": (lambda tf, x: conv(tf, conv(tf, tf.tanh(x)), 1, size=1), "merge_chained", set()),
    "lstm": (recurrent(lstm_step, 32), "fuse_lstm", {"Sigmoid", "Tanh"}),
    "projection": (recurrent(plain_step, 8), "hoist_input_projection", set()),
}


@pytest.mark.parametrize("name", CASES)
def test_a_pattern_is_fused(tmp_path, name):
    build, rewrite, gone = CASES[name]
    report, applied = report_of(tmp_path, build, SHAPE)
    assert rewrite in applied
    assert not gone & report["ops"]["final"].keys()


@pytest.mark.parametrize(
    ("build", "kept"),
    [
        (lambda tf, x: conv(tf, tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT"), 0, "VALID"), "Pad"),
        (lambda tf, x: conv(tf, x + weights(8)), "Add"),
        (lambda tf, x: (x - tf.reduce_mean(x, 3, True)) / tf.sqrt(tf.reduce_mean(x * x, 3, True) + 1), "ReduceMean"),
    ],
    ids=["a mirrored border", "a shift before zero padding", "an uncentred variance"],
)
def test_a_near_miss_is_left_alone(tmp_path, build, kept):
    assert kept in report_of(tmp_path, build, SHAPE)[0]["ops"]["final"]


def test_a_norm_of_single_values_builds(tmp_path):
    def network(tf, x):
        mean, variance = tf.nn.moments(x, [2, 3], keepdims=True)
        return x + (x - mean) / tf.sqrt(variance + 1e-3)

    report, _ = report_of(tmp_path, network, (1, 24, 1, 1), build=True)
    assert not report["warnings"]
    assert "InstanceNormalization" not in report["ops"]["final"]


def test_a_long_chain_of_lookups_gives_a_small_engine(tmp_path):
    def backtrace(tf, x):
        index = tf.zeros([1], tf.int32)
        for table in tf.unstack(tf.cast(abs(x) * 25, tf.int32)):
            index = tf.gather_nd(table, tf.stack([[0], index], 1))
        return index

    assert "break_gather_chains" in report_of(tmp_path, backtrace, (20, 1, 26), build=True)[1]
    assert (tmp_path / "out/model.engine").stat().st_size < 5 << 20


def test_the_graph_before_the_rewrites_is_built_if_the_one_after_is_not(tmp_path, monkeypatch):
    def write_badly(path, pieces, write=writing.write_whole):
        return write(path, [b"\xff" * len(next(pieces)), *pieces])  # The nodes are lost, and the weights are not.

    monkeypatch.setattr(writing, "write_whole", write_badly)
    report, _ = report_of(tmp_path, lambda tf, x: tf.maximum(x, 0.2 * x), SHAPE, build=True)
    assert [variant["name"] for variant in report["candidates"] if variant["chosen"]] == ["fp32-unrewritten"]
    assert "does not accept the model" in report["candidates"][0]["problem"]
    assert any("fewer rewrites" in warning for warning in report["warnings"])
    assert report["ops"]["final"].keys() == {"Mul", "Max"}  # They are not fused.
    assert (tmp_path / "out/model.engine").stat().st_size
