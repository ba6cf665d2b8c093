"""Random samples are drawn until the model responds to them."""

import migrate
from tests.helpers import graph_def, weights


def test_a_model_that_full_scale_saturates_gets_quiet_samples(tmp_path):
    def loudness(tf):
        level = tf.reduce_sum(tf.abs(tf.placeholder(tf.float32, [1, 64], "sound")), 1, keepdims=True)
        tf.matmul(tf.tanh(level * 3), weights(1, 2), name="y")

    result = migrate.convert(graph_def(loudness), tmp_path / "out", build=False)
    assert not result.warnings


def test_a_model_that_full_scale_makes_chaotic_gets_smaller_samples(tmp_path):
    def chaotic(tf):
        x = y = tf.placeholder(tf.float32, [1, 64], "x")
        for _ in range(12):
            y = tf.sin(y * (1 + 400 * x * x))
        tf.identity(y, "y")

    result = migrate.convert(graph_def(chaotic), tmp_path / "out", build=False)
    assert [warning for warning in result.warnings if "100 times smaller" in warning] == result.warnings != []
    assert all(comparison.passed and not comparison.excuse for comparison in result.comparisons)
