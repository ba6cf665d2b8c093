"""Small models for a zoo, and what a finished batch comes down to."""

from tests.helpers import save, weights


def dense(seed):
    return lambda tf: tf.tanh(tf.matmul(tf.placeholder(tf.float32, [2, 4], "x"), weights(4, 3, seed=seed)), "y")


def with_op(name):
    """A model that holds an op which cannot be converted."""

    def build(tf):
        x = tf.placeholder(tf.float32, [3, 3], "x")
        y = getattr(tf.raw_ops, name)(input=tf.matmul(x, x, transpose_b=True))
        tf.identity(tf.nest.flatten(y)[0], "y")

    return build


def endless(tf):
    x = tf.placeholder(tf.float32, [4], "x")
    tf.identity(tf.while_loop(lambda i, x: i < 2**30, lambda i, x: (i + 1, tf.sin(x)), [0, x])[1], "y")


def zoo_of(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        save(folder, dense(seed), f"m{seed:02}.pb")
    return folder


def outcome(result):
    """Each model's status, and the ONNX model that it got."""
    return {m.name: (m.status, m.ok and (result.path / m.bundle / "model.onnx").read_bytes()) for m in result.models}
