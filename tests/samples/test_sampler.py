"""Random samples are drawn until the model responds to them."""

import migrate
from tests.helpers import graph_def, weights


def test_a_model_that_full_scale_saturates_gets_quiet_samples(tmp_path):
    def loudness(tf):
        level = tf.reduce_sum(tf.abs(tf.placeholder(tf.float32, [1, 64], "sound")), 1, keepdims=True)
        tf.matmul(tf.tanh(level * 3), weights(1, 2), name="y")

    result = migrate.convert(graph_def(loudness), tmp_path / "out", build=False)
    assert not result.warnings
