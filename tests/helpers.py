"""Build small TensorFlow graphs, and run the command line in this process."""

import numpy as np
from click.testing import CliRunner

from migrate.cli import main


def graph_def(build):
    """The graph that `build(tf)` makes with TensorFlow 1's API."""
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default() as graph:
        build(tf)
    return graph.as_graph_def()


def weights(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(0, 0.5, shape).astype(dtype)


def small_cnn(tf, shape=(None, 6, 8, 3)):
    x = tf.placeholder(tf.float32, shape, "image")
    features = tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 3, 5), 1, "SAME") + weights(5), "features")
    logits = tf.matmul(tf.reduce_mean(features, [1, 2]), weights(5, 7), name="logits")
    tf.nn.softmax(logits, name="scores")


def save(folder, build=small_cnn, name="model.pb"):
    path = folder / name
    path.write_bytes(graph_def(build).SerializeToString())
    return path


def cli(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
