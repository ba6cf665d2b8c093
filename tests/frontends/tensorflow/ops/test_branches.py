"""What a condition keeps away from an op must not make the engine fail, leak NaN or loop for ever."""

import numpy as np
import pytest

pytest.importorskip("tensorflow")

from migrate.errors import ConversionError
from migrate.frontends.tensorflow.library import tf, v1
from tests.frontends.tensorflow.ops.cases.control_flow import in_its_version
from tests.frontends.tensorflow.ops.oracle import compared

TABLE = np.arange(15, dtype="f4").reshape(5, 3)
both_versions = pytest.mark.parametrize("version", ["Switch", "If"])


def check(version, build, lengths=(4,), numbers=(0,)):
    """Compares build(x, i) with TensorFlow, for x of each length and each number i."""
    rng = np.random.default_rng(0)
    samples = [{"x": rng.uniform(1, 2, (n, 3)).astype("f4"), "i": np.array(i, "i4")} for n in lengths for i in numbers]
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None if len(lengths) > 1 else lengths[0], 3], "x")
        i = v1.placeholder(tf.int32, [], "i")
        tf.identity(in_its_version(lambda *_: build(x, i))(None, version), "y")
        tf.identity(tf.cast(i, tf.float32) + x, "both")
    assert not compared(graph.as_graph_def(), samples, ["y", "both"]).faults_in_onnx_runtime()


def doubled_until_large(x, i):
    return tf.while_loop(lambda y: tf.reduce_max(y) < 50, lambda y: [y * 2], [x * tf.cast(i, tf.float32)])[0]


def counted(x, i):
    return tf.while_loop(lambda k, _: k < i, lambda k, y: (k + 1, tf.sin(y)), [0, x])[1]


ON_NUMBERS = {
    "gather": lambda x, i: x + tf.gather(TABLE, i),
    "gather_nd": lambda x, i: x + tf.gather_nd(TABLE, [[i, i - 1]]),
    "batch_gather": lambda x, i: x + tf.gather(x, tf.fill([4, 1], i), batch_dims=1),
    "index": lambda x, i: x + x[i],
    "slice": lambda x, i: x + tf.slice(x, [i, 0], [1, 3]),
    "update": lambda x, i: tf.tensor_scatter_nd_update(x, [[i]], TABLE[:1]),
    "divide": lambda x, i: x + tf.cast(7 // i + 7 % i + tf.truncatediv(i * 0 - 2**31, i), tf.float32),
    "nan": lambda x, i: tf.math.log(x * tf.cast(i, tf.float32)) / tf.cast(i, tf.float32),
    "reverse": lambda x, i: tf.reverse_sequence(x, tf.fill([4], i), 1, 0),
    "list": lambda x, i: x + tf.TensorArray(tf.float32, 4).unstack(x).read(i),
    "prefix": lambda x, i: x + tf.reduce_mean(tf.slice(x, [0, 0], [i, 3]), 0) + x[:i][i - 1],
    "masked": lambda x, i: x + tf.boolean_mask(x, tf.range(4) < i)[0] + tf.reduce_max(x[tf.range(4) < i]),
    "top_k": lambda x, i: x + tf.reduce_sum(tf.math.top_k(x, i)[0]),
    "open_loop": doubled_until_large,
    "counted_loop": counted,
}


@both_versions
@pytest.mark.parametrize("name", ON_NUMBERS)
def test_a_condition_on_a_number(version, name):
    def build(x, i):
        return tf.cond((i > 0) & (i < 3), lambda: ON_NUMBERS[name](x, i), lambda: -x)

    check(version, build, numbers=(1, 2, 0, -1, -9, 5000, 2**31 - 1))


ON_LENGTHS = {
    "row": (lambda n: n > 4, lambda x, n: x[4]),
    "row_of_none": (lambda n: n > 2, lambda x, n: x[2:][0]),
    "pairs": (lambda n: tf.equal(n % 2, 0), lambda x, n: tf.reshape(x, [-1, 6]) * TABLE.flat[:6]),
    "reshape": (lambda n: tf.equal(n, 4), lambda x, n: tf.reshape(x, [2, 6])[1]),
    "add": (lambda n: tf.equal(n, 5), lambda x, n: x * TABLE),
    "broadcast": (lambda n: tf.equal(n, 5), lambda x, n: tf.broadcast_to(x, [2, 5, 3])),
    "concat": (lambda n: tf.equal(n, 5), lambda x, n: tf.concat([x, TABLE], 1)),
    "matmul": (lambda n: tf.equal(n, 5), lambda x, n: tf.matmul(x, TABLE, True)),
    "squeeze": (lambda n: tf.equal(n, 1), lambda x, n: tf.squeeze(x, [0])),
    "unstack": (lambda n: tf.equal(n, 2), lambda x, n: tf.unstack(x, 2)[1]),
    "split": (lambda n: tf.equal(n % 2, 0), lambda x, n: tf.split(x, 2)[1]),
    "split_sizes": (lambda n: n > 3, lambda x, n: tf.split(x, [3, -1])[1]),
    "fill": (lambda n: n < 3, lambda x, n: tf.concat([x, tf.ones([3 - n, 3])], 0)),
    "tile": (lambda n: n < 3, lambda x, n: tf.tile(x, [3 - n, 1])),
    "pad": (lambda n: n < 3, lambda x, n: tf.pad(x, [[3 - n, 3 - n], [0, 0]], constant_values=1)),
    "reflect": (lambda n: n > 3, lambda x, n: tf.pad(x, [[3, 1], [0, 0]], "REFLECT")),
    "top_k": (lambda n: n > 3, lambda x, n: tf.math.top_k(x[:, 0], 4)[0]),
    "argmax": (lambda n: n > 2, lambda x, n: tf.cast(tf.argmax(x[2:]), tf.float32)),
    "convolve": (lambda n: n > 4, lambda x, n: tf.nn.conv1d(x[None], TABLE[..., None], 1, "VALID")),
    "pool": (lambda n: n > 3, lambda x, n: tf.nn.max_pool1d(x[None], 4, 1, "VALID")),
    "resize": (lambda n: n > 2, lambda x, n: tf.image.resize(x[..., None], [n - 2, 2])),
    "divide": (lambda n: n > 1, lambda x, n: x * tf.cast(9 // (n - 1), tf.float32)),
}


@both_versions
@pytest.mark.parametrize("name", ON_LENGTHS)
def test_a_condition_on_a_length(version, name):
    test, branch = ON_LENGTHS[name]

    def build(x, _):
        n = tf.shape(x)[0]
        return tf.cond(test(n), lambda: tf.reduce_sum(tf.sin(branch(x, n))), lambda: x[0, 0])

    check(version, build, lengths=range(1, 7))


@both_versions
def test_cases_and_nested_conditions(version):
    def build(x, i):
        def nested():
            return tf.cond(x[0, 0] > 0, lambda: doubled_until_large(x, i), lambda: x)

        return tf.switch_case(i, [lambda: x + tf.gather(TABLE, i + 4), nested, lambda: x * tf.cast(6 // i, tf.float32)])

    check(version, build, numbers=(0, 1, 2, 9, -3))


STEPS = {
    "index": lambda x, i, k: x[k],
    "slice": lambda x, i, k: tf.slice(x, [k, 0], [1, 3])[0],
    "divide": lambda x, i, k: tf.cast(12 // (i - k) + 12 // i, tf.float32),
    "inner_loop": lambda x, i, k: doubled_until_large(x[0], i - k),
}


@both_versions
@pytest.mark.parametrize("most", [None, 6, 2000])
@pytest.mark.parametrize("name", STEPS)
def test_steps_that_a_loop_does_not_take(version, name, most):
    def build(x, i):
        def body(k, y):
            return [k + 1, y + STEPS[name](x, i, k)]

        return tf.while_loop(lambda k, _: k < i, body, [0, x[0]], maximum_iterations=most)[1]

    check(version, build, numbers=(0, 2, 4))


def squeezed(then, batches):
    with tf.Graph().as_default() as graph:
        tf.identity(then(tf.squeeze(v1.placeholder(tf.float32, [None, 1, 1, 8], "x"), name="drop")), "y")
    samples = [{"x": np.random.default_rng(n).random((n, 1, 1, 8), "f4")} for n in batches]
    return compared(graph.as_graph_def(), samples, ["y"]).faults_in_onnx_runtime()


@pytest.mark.parametrize("then", [tf.nn.softmax, lambda x: tf.reshape(tf.cumsum(x), [-1, 8])], ids=["rank", "values"])
def test_a_squeeze_that_changes_a_result_is_refused(then):
    with pytest.raises(ConversionError, match="'drop' is a Squeeze without axes"):
        squeezed(then, [1, 4])
    assert not squeezed(then, [2, 4])
    assert not squeezed(then, [1])


def test_a_squeeze_that_a_reshape_hides_converts():
    assert not squeezed(lambda x: tf.reshape(tf.nn.softmax(x * 2), [-1, 8]), [1, 2, 4])


def found_places(then):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [4], "x")
        tf.identity(then(x, tf.squeeze(tf.where(x > 0), name="drop")), "y")
    samples = [{"x": np.arange(4, dtype="f4") + count - 3} for count in (3, 1, 0, 2)]
    return compared(graph.as_graph_def(), samples, ["y"]).faults_in_onnx_runtime()


@pytest.mark.parametrize(
    "then",
    [lambda x, places: places, lambda x, places: tf.reduce_sum(x) * tf.cast(tf.rank(places), tf.float32)],
    ids=["output", "rank"],
)
def test_a_squeeze_whose_rank_follows_the_data_is_refused(then):
    with pytest.raises(ConversionError, match="'drop' is a Squeeze without axes, so its rank changes with the data"):
        found_places(then)


@pytest.mark.parametrize("hide", [lambda y: tf.reduce_sum(tf.reshape(y, [-1])), tf.reduce_sum], ids=["reshape", "sum"])
def test_a_squeeze_of_found_places_converts_where_its_rank_is_hidden(hide):
    assert not found_places(lambda x, places: hide(tf.gather(x, places)))
