"""Tensors whose size depends on the data give TensorFlow's values, whatever their padding holds."""

import numpy as np
import pytest

from migrate.frontends.tensorflow.library import tf, v1
from rewrites.ir.errors import NodeError
from tests.helpers import weights
from tests.pipeline.graphs import spoiled
from tests.rewrites.legalise.pairs import Pair

N = 7


def length(x):
    return tf.shape(x)[0]


def labels(x):
    return tf.clip_by_value(tf.cast(x[:, 0] * 2 + 2, tf.int32), 0, 4)


def best(x):
    return tf.argmax(x[:, 0], output_type=tf.int32)


def keep_rising(x):
    """A list that grows by a row where the data says so."""

    def step(i, kept):
        rises = x[i, 0] > kept[-1, 0]
        return i + 1, tf.cond(rises, lambda: tf.concat([kept, x[i : i + 1]], 0), lambda: kept)

    start = [1, x[:1]]
    return v1.while_loop(lambda i, _: i < length(x), step, start, [tf.TensorShape([]), tf.TensorShape([None, 3])])[1]


def append_twice(x):
    def step(i, kept):
        return i + 1, tf.concat([kept, x[i : i + 1], -x[i : i + 1]], 0)

    start = [0, tf.zeros([0, 3])]
    return v1.while_loop(lambda i, _: i < length(x), step, start, [tf.TensorShape([]), tf.TensorShape([None, 3])])[1]


def shrink(x):
    def step(rest, total):
        return tf.boolean_mask(rest, rest[:, 0] > rest[0, 0]), total + rest[0]

    return v1.while_loop(lambda rest, _: length(rest) > 0, step, [x, tf.zeros(3)])[1]


# Each takes x[?, 3] and y[?, 3], whose lengths differ, and gives rows of three again. So they can be chained.
ROWS = {
    "arithmetic": lambda x, y: tf.tanh(x) * x - 1,
    "centre": lambda x, y: x - tf.reduce_mean(x, 0),
    "concat": lambda x, y: tf.concat([x, y], 0),
    "concat a constant": lambda x, y: tf.concat([x, weights(2, 3), y], 0),
    "cond": lambda x, y: tf.cond(length(x) > length(y), lambda: x + 1, lambda: y),
    "cumsum": lambda x, y: tf.cumsum(x, 0, reverse=True),
    "dense": lambda x, y: x @ weights(3, 3),
    "attend": lambda x, y: tf.nn.softmax(tf.matmul(x, y, transpose_b=True)) @ y,
    "drop the last": lambda x, y: x[:-1],
    "every other": lambda x, y: x[1::2],
    "fill": lambda x, y: tf.fill(tf.shape(x), 2.0) + x,
    "filter": lambda x, y: tf.boolean_mask(x, x[:, 1] > -0.5),
    "first rows": lambda x, y: x[: length(y)],
    "flatten": lambda x, y: tf.reshape(tf.transpose(x), [-1, 3]),
    "last rows": lambda x, y: x[-2:],
    "outer": lambda x, y: tf.reshape(x[:3, None] * y[None, :2], [-1, 3]),
    "pad": lambda x, y: tf.pad(x, [[1, length(y)], [0, 0]], constant_values=0.5),
    "pad or clip": lambda x, y: tf.cond(length(x) > 4, lambda: x[:4], lambda: tf.pad(x, [[0, 4 - length(x)], [0, 0]])),
    "range": lambda x, y: x + tf.cast(tf.range(length(x)), tf.float32)[:, None],
    "reverse": lambda x, y: x[::-1],
    "split": lambda x, y: tf.concat(tf.split(x, [length(x) // 2, -1])[::-1], 0),
    "tile": lambda x, y: tf.tile(x, [2, 1]),
    "top": lambda x, y: tf.gather(x, tf.nn.top_k(x[:, 2], tf.minimum(3, length(x))).indices),
}
OTHERS = {
    "argmax": lambda x, y: [tf.argmax(x), tf.argmin(x[:, 0])],
    "around the best": lambda x, y: tf.concat([x[: best(x)], x[best(x) + 1 :], x[best(x) : best(x) + 1] - y], 0),
    "bincount": lambda x, y: [tf.math.bincount(labels(x)), tf.math.bincount(labels(x), x[:, 1], minlength=3)],
    "booleans": lambda x, y: [tf.reduce_any(x > 1), tf.reduce_all(x > -1, 0), tf.concat([x > 0, y > 0], 0)],
    "broadcast one row": lambda x, y: tf.cond(length(x) > 1, lambda: x[:1], lambda: x) * y,
    "broadcast one matrix": lambda x, y: tf.cond(length(x) > 1, lambda: x[:1], lambda: x)[:, None] @ y[:, :, None],
    # TensorFlow gives an empty batch the wrong number of channels, so the result is reshaped.
    "convolve crops": lambda x, y: tf.reshape(
        tf.nn.conv2d(tf.reshape(x, [-1, 3, 1, 1]), weights(2, 1, 1, 2), 1, "SAME"), [-1, 6]
    ),
    "from the end": lambda x, y: [x[-1], x[-length(x)], x[best(x) - length(x)]],
    "gather_nd": lambda x, y: tf.gather_nd(x, tf.where(x > 0)),
    "grow by the data": lambda x, y: keep_rising(x),
    "grow by two": lambda x, y: append_twice(x),
    "integer division": lambda x, y: [100 // (labels(x) - 5), 100 % (labels(x) + 1)],
    "large integers": lambda x, y: tf.reduce_min(tf.cast(labels(x), tf.int64) + 2**40),
    "map": lambda x, y: tf.map_fn(lambda row: row * tf.reduce_sum(y, 0), x),
    "one_hot": lambda x, y: tf.one_hot(labels(x), 5),
    "partition": lambda x, y: tf.dynamic_partition(x, labels(x) % 2, 2),
    "ranges in steps": lambda x, y: [tf.range(1, length(x) * 2**24 + 2, 2**24), tf.range(length(x), 0, -2)],
    "reductions": lambda x, y: [f(x, 0) for f in (tf.reduce_sum, tf.reduce_prod, tf.reduce_max, tf.reduce_logsumexp)],
    "scatter": lambda x, y: tf.scatter_nd(labels(x)[:, None], x, [5, 3]),
    "segments": lambda x, y: [f(x, tf.sort(labels(x))) for f in (tf.math.segment_sum, tf.math.segment_mean)],
    "shrink": lambda x, y: shrink(x),
    "sort": lambda x, y: [tf.sort(x, 0), tf.argsort(x[:, 0], direction="DESCENDING")],
    "sums by label": lambda x, y: tf.math.unsorted_segment_sum(x, (u := tf.unique(labels(x))).idx, length(u.y)),
    "sums in fixed bins": lambda x, y: tf.math.unsorted_segment_max(x, labels(x), 5),
    "unique": lambda x, y: list(tf.unique_with_counts(labels(x))),
    "update": lambda x, y: tf.tensor_scatter_nd_update(x, tf.where(x[:, 0] > 0), -tf.boolean_mask(x, x[:, 0] > 0)),
    "vectors": lambda x, y: [tf.tensordot(x[:, 0], x[:, 1], 1), tf.linalg.matvec(x, x[0])],
}


def feed(seed):
    """Rows that the masks drop hold NaN, so any padding that is read shows."""
    rng = np.random.default_rng(seed)
    shares = [(0, 0), (1, 1), (0, 1), (1, 0), (0.2, 0.2)][seed] if seed < 5 else (0.6, 0.4)
    a, b = (rng.random(N) < share for share in shares)
    x, y = (np.where(mask[:, None], rng.normal(size=(N, 3)), np.nan).astype(np.float32) for mask in (a, b))
    return {"x": x, "y": y, "a": a, "b": b}


def compared(build):
    pair = Pair(lambda x, y, a, b: build(tf.boolean_mask(x, a), tf.boolean_mask(y, b)), feed(0))
    accepted = 0
    for seed in range(14):
        try:
            pair.expected(feed(seed))
        except tf.errors.OpError:  # Such as the best of no rows.
            continue
        pair.check(feed(seed))
        accepted += 1
    assert accepted >= 8
    assert all(value.static for node in pair.graph.walk() for value in node.outputs)
    return pair


@pytest.mark.parametrize("name", [*ROWS, *OTHERS])
def test_each_rule(name, tmp_path):
    compared({**ROWS, **OTHERS}[name]).assert_builds(tmp_path)


@pytest.mark.parametrize("seed", range(30))
def test_chains_of_rules(seed):
    def build(x, y):
        for name in np.random.default_rng(seed).choice(list(ROWS), 5):
            x, y = y, ROWS[name](x, y)
        return [x, y]

    compared(build)


@pytest.mark.parametrize("name", sorted(ROWS.keys() - {"top"}))
def test_real_rows_may_hold_nan_and_infinity(name):
    pair = Pair(lambda x, y, a, b: ROWS[name](tf.boolean_mask(x, a), tf.boolean_mask(y, b)), feed(0))
    given = feed(6)
    for x in spoiled(given["x"][given["a"]]):
        given["x"][given["a"]] = x
        pair.check(given)


def test_a_list_that_is_cut_and_joined_keeps_its_room():
    def build(x, y):
        for _ in range(3):
            x = tf.concat([x[: best(x)], -x[best(x) : best(x) + 1], x[best(x) + 1 :]], 0)
        return x

    assert compared(build).graph.outputs[0].shape == (N, 3)


def test_the_spare_steps_of_a_loop_neither_read_past_the_end_nor_divide_by_zero(tmp_path):
    def build(x, wanted):
        steps = tf.clip_by_value(wanted, 0, 20)

        def step(i, rows):
            return i + 1, rows.write(i, x[i] * tf.cast(12 // (steps - i), tf.float32))

        rows = tf.TensorArray(tf.float32, steps, element_shape=[3])
        return v1.while_loop(lambda i, _: i < steps, step, [0, rows])[1].stack()

    pair = Pair(build, {"x": weights(5, 3), "wanted": np.int32(2)})
    for wanted in (0, 2, 5):
        assert len(pair.check({"x": weights(5, 3), "wanted": np.int32(wanted)})[0]) == wanted
    pair.assert_builds(tmp_path)


def test_inputs_with_a_range_of_lengths(tmp_path):
    def build(x):
        kept = tf.boolean_mask(x, x[:, 0] > 0)
        return [tf.concat([kept, kept[::-1]], 0), tf.reduce_sum(kept, 0), tf.where(x > 0)]

    pair = Pair(build, {"x": weights(1, 3)}, {"x": weights(20, 3)})
    for n in (1, 2, 9, 20):
        pair.check({"x": weights(n, 3, seed=n)})
    pair.assert_builds(tmp_path)


@pytest.mark.parametrize("n", [1, 40, 5000])
def test_unique(n):
    def draw(seed):
        return {"x": np.random.default_rng(seed).integers(-5, 1 + n // (1 + seed * 9), n, np.int32)}

    pair = Pair(lambda x: list(tf.unique_with_counts(x)), draw(0))
    assert all(pair.check(draw(seed))[2].sum() == n for seed in range(3))
    assert max(np.prod(value.shape) for node in pair.graph.walk() for value in node.outputs) <= 50 * n


@pytest.mark.parametrize(("merges", "blank"), [(True, -1), (False, -1), (True, 0)])
def test_greedy_decoding(merges, blank):
    def build(logits, lengths):
        (sparse,), cost = tf.nn.ctc_greedy_decoder(logits, lengths, merges, blank)
        return [sparse.indices, sparse.values, sparse.dense_shape, cost, tf.sparse.to_dense(sparse, -1)]

    def draw(seed):
        return {"logits": weights(9, 3, 4, seed=seed), "lengths": np.int32([[9, 4, 0], [0, 0, 0], [1, 9, 9]][seed % 3])}

    pair = Pair(build, draw(0))
    assert sum(len(pair.check(draw(seed))[1]) for seed in range(9)) > 20


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda x: tf.range(tf.cast(x[0, 0], tf.int32), name="culprit"), "has no upper bound"),
        (lambda x: tf.range(tf.minimum(tf.cast(x[0, 0], tf.int32), 2**31 - 1) + 5, name="culprit"), "no upper bound"),
        (
            lambda x: tf.nn.max_pool2d(tf.boolean_mask(x[0], x[0] > 0)[None, None, None], 2, 1, "SAME", name="culprit"),
            "only the batch of a MaxPool",
        ),
    ],
)
def test_refusals_name_the_node(build, reason):
    with pytest.raises(NodeError, match=reason) as caught:
        Pair(build, {"x": weights(N, 3)})
    assert caught.value.node == "culprit"
