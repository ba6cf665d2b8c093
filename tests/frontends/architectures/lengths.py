"""Masks that are as wide as the longest row, and layers over a length that the model predicts."""

from migrate.frontends.tensorflow.library import tf, v1
from tests.frontends.architectures.catalogue import floats, integers, model
from tests.helpers import weights

PADDED = {"x": floats("B", "T", 2), "lengths": integers(0, "T", "B")}


def one_is_whole(x, lengths):
    """Give the first row its full length, in a way that leaves the lengths without a bound."""
    return lengths + tf.one_hot(0, tf.shape(x)[0], dtype=tf.int32) * (tf.shape(x)[1] - lengths)


def cell(row, states):
    h = tf.tanh(row @ weights(2, 3) + states[0] @ weights(3, 3))
    return h, [h]


def recur(x, mask=None, **options):
    import tf_keras

    return tf_keras.backend.rnn(cell, x, [tf.zeros([tf.shape(x)[0], 3])], mask=mask, **options)[:2]


@model(["forwards", "backwards", "zeros"], **PADDED)
def masked_recurrence(kind, x, lengths):
    mask = tf.sequence_mask(one_is_whole(x, lengths))
    return recur(x, mask, go_backwards=kind == "backwards", zero_output_for_mask=kind == "zeros")


@model(["product", "where", "attention", "rows", "concat", "matmul"], **PADDED)
def masked(kind, x, lengths):
    mask = tf.sequence_mask(one_is_whole(x, lengths))
    ones = tf.cast(mask, tf.float32)
    if kind == "attention":
        return tf.nn.softmax(tf.matmul(x, x, transpose_b=True) + (ones[:, None] * ones[..., None] - 1) * 1e4) @ x
    return {
        "product": lambda: tf.reduce_sum(x * ones[..., None], 1) / tf.maximum(tf.reduce_sum(ones, 1, True), 1),
        "where": lambda: tf.reduce_max(tf.where(mask[..., None], x, -9.0), 1),
        "rows": lambda: tf.boolean_mask(x, mask),
        "concat": lambda: tf.concat([x, ones[..., None]], 2),
        "matmul": lambda: ones[:, None] @ x,
    }[kind]()


@model(["product", "recurrence", "convolution"], **PADDED)
def cut_to_the_longest(kind, x, lengths):
    lengths = tf.maximum(lengths, 1)
    x, mask = x[:, : tf.reduce_max(lengths)], tf.sequence_mask(lengths)
    if kind == "recurrence":
        return recur(x, mask)
    x *= tf.cast(mask, tf.float32)[..., None]
    return x if kind == "product" else tf.nn.conv1d(x, weights(3, 2, 2), 1, "SAME")


@model(**PADDED)
def up_to_the_longest(x, lengths):
    """The loop of `dynamic_rnn`, which ends with the longest row."""
    steps = tf.minimum(tf.shape(x)[1], tf.maximum(1, tf.reduce_max(lengths)))

    def step(i, h, rows):
        new, running = cell(x[:, i], [h])[0], (i < lengths)[:, None]
        return i + 1, tf.where(running, new, h), rows.write(i, tf.where(running, new, 0))

    first = [0, tf.zeros([tf.shape(x)[0], 3]), tf.TensorArray(tf.float32, tf.shape(x)[1])]
    _, h, rows = v1.while_loop(lambda i, *_: i < steps, step, first)
    return h, tf.reverse_sequence(rows.stack(), lengths, 0, 1)


def frames(ids, least=1):
    """Repeat each phoneme by its predicted duration."""
    x = tf.gather(weights(9, 2), ids[0])
    durations = tf.clip_by_value(tf.round(tf.exp(x[:, 0] * 2 + x[:, 1])), least, 4)
    return tf.repeat(x, tf.cast(durations, tf.int32), 0)[None]


def normalised(x, axes):
    mean, variance = tf.nn.moments(x, axes, keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 0.1)


def upsampled(x, padding):
    length = tf.shape(x)[1] * 2 + (padding == "VALID") * 2
    return tf.nn.conv1d_transpose(x, weights(4, 3, 2), [1, length, 3], 2, padding)


KERNEL = weights(3, 2, 2)
LAYERS = {
    "same": lambda x: tf.nn.conv1d(tf.nn.conv1d(x, KERNEL, 1, "SAME") + 1, weights(4, 2, 2), 1, "SAME"),
    "valid": lambda x: tf.nn.conv1d(x, KERNEL, 1, "VALID"),
    "strided": lambda x: tf.nn.conv1d(x, weights(5, 2, 2), 3, "SAME"),
    "causal": lambda x: tf.nn.conv1d(tf.pad(x, [[0, 0], [4, 0], [0, 0]]), KERNEL, 1, "VALID", dilations=2),
    "dilated": lambda x: tf.nn.convolution(x, KERNEL, padding="SAME", dilations=2),
    "depthwise": lambda x: tf.nn.depthwise_conv2d(x[:, None], weights(1, 3, 2, 2), [1] * 4, "SAME"),
    "image": lambda x: tf.nn.conv2d(x[..., None], weights(3, 2, 1, 2), 2, "SAME"),
    "transposed": lambda x: upsampled(x, "SAME"),
    "transposed valid": lambda x: upsampled(x, "VALID"),
    "max pool": lambda x: tf.nn.max_pool1d(x, 3, 2, "SAME"),
    "average pool": lambda x: [tf.nn.avg_pool1d(x, 3, 2, padding) for padding in ("SAME", "VALID")],
    "reflected": lambda x: [tf.pad(x, [[0, 0], [2, 3], [1, 0]], mode) for mode in ("REFLECT", "SYMMETRIC")],
    "nearest": lambda x: tf.image.resize(x[:, None], [1, tf.shape(x)[1] * 2], "nearest"),
    "bilinear": lambda x: tf.image.resize(x[:, None], [1, tf.shape(x)[1] * 2]),
    "to one size": lambda x: tf.image.resize(x[:, None], [1, 5]),
    "batch norm": lambda x: v1.nn.fused_batch_norm(x[:, None], *abs(weights(4, 2)), is_training=False)[0],
    "norms": lambda x: [normalised(x, [1]), normalised(x, [2])],
    "fused layer norm": lambda x: v1.nn.fused_batch_norm(
        tf.reshape(x, [1, -1, 2, 1]), *[tf.ones(tf.shape(x)[1:2])] * 2, data_format="NCHW"
    )[0],
    "positions": lambda x: x + tf.constant(weights(40, 2))[: tf.shape(x)[1]],
    "attention": lambda x: tf.einsum("bqk,bkd->bqd", tf.nn.softmax(tf.einsum("bqd,bkd->bqk", x, x)), x),
    "causal mask": lambda x: tf.linalg.band_part(tf.matmul(x, x, transpose_b=True), -1, 0) @ x,
    "dense": lambda x: [tf.tensordot(x, weights(2, 3), 1), tf.einsum("btd,dhk->bthk", x, weights(2, 2, 3))],
    "recurrent": lambda x: [recur(x), recur(x, go_backwards=True)],
    "shuffled": lambda x: tf.nn.depth_to_space(tf.tile(x, [1, 1, 2])[:, None], 2),
    "reversed": lambda x: tf.reverse_sequence(x, tf.shape(x)[1:2] - 1, 1),
}


@model(LAYERS, ids=integers(0, 8, 1, "T"))
def regulated(layer, ids):
    return LAYERS[layer](frames(ids))


@model(ids=integers(0, 8, "B", "T"))
def regulated_by_a_mask(ids):
    """A batch, as FastSpeech 2 expands it with a matrix of ones."""
    x = tf.gather(weights(9, 2), ids)
    durations = tf.cast(tf.clip_by_value(tf.round(tf.exp(x[..., 0] * 2)), 1, 4), tf.int32)
    ends = tf.cumsum(durations, 1)
    time = tf.range(tf.reduce_max(ends))[:, None]
    path = (time < ends[:, None]) & (time >= (ends - durations)[:, None])
    return tf.nn.conv1d(tf.cast(path, tf.float32) @ x, KERNEL, 1, "SAME")


@model(ids=integers(0, 8, "B", "T"))
def regulated_row_by_row(ids):
    """A batch, as TensorFlowTTS expands it."""
    x = tf.gather(weights(9, 2), ids)
    durations = tf.cast(tf.clip_by_value(tf.round(tf.exp(x[..., 0] * 2)), 1, 4), tf.int32)
    longest = tf.reduce_max(tf.reduce_sum(durations, 1))

    def step(i, rows):
        row = tf.repeat(x[i], durations[i], 0)
        return i + 1, tf.concat([rows, tf.pad(row, [[0, longest - tf.shape(row)[0]], [0, 0]])[None]], 0)

    shapes = [tf.TensorShape([]), tf.TensorShape([None, None, 2])]
    rows = v1.while_loop(lambda i, _: i < tf.shape(x)[0], step, [0, tf.zeros([0, longest, 2])], shapes)[1]
    return tf.nn.conv1d(rows, KERNEL, 1, "SAME")
