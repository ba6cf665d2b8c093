"""Values at which a lowering that is right on ordinary samples can still differ from TensorFlow."""

import numpy as np
import pytest

pytest.importorskip("tensorflow")

from migrate.frontends.tensorflow.library import tf, v1
from migrate.validation.cpu import CpuSession
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.oracle import compared

ODD = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -2.0], "f4")


def trial(build, *arrays):
    sample = {f"x{index}": np.asarray(x) for index, x in enumerate(arrays)}
    with tf.Graph().as_default() as graph:
        results = tf.nest.flatten(build(*(v1.placeholder(x.dtype, x.shape, name) for name, x in sample.items())))
        outputs = [tf.identity(result, f"y{index}").op.name for index, result in enumerate(results)]
    return compared(graph.as_graph_def(), [sample], outputs)


def assert_close(build, *arrays):
    assert not trial(build, *arrays).faults_in_onnx_runtime()


def assert_equal(build, *arrays):
    made = trial(build, *arrays)
    results = CpuSession(made.onnx).run(made.samples[0])
    for name, want in made.expected[0].items():
        np.testing.assert_array_equal(results[name], want, name)


def ranges(number):
    rng = np.random.default_rng(0)
    return [(-3.0, 3.0), (0.0, 6.0), (-1.0, 1.0), *rng.uniform([-4, 0.1], [0, 7], (number, 2)).astype("f4").tolist()]


@pytest.mark.parametrize("kind", ["Args", "Vars", "VarsPerChannel"])
def test_fake_quantisation_at_the_edge_of_each_step(kind):
    def edges(low, high):
        middles = ((np.arange(-255, 256) + 0.5) * (high - low) / 255).astype("f4")
        return (middles.view("i4")[:, None] + np.arange(-3, 4, dtype="i4")).view("f4").reshape(-1, 1)

    def build(*inputs):
        ends = np.array(ranges(5), "f4")[..., None] if "Channel" in kind else ranges(5)
        return [raw(f"FakeQuantWithMinMax{kind}", x, *pair) for x, pair in zip(inputs, ends, strict=True)]

    assert_equal(build, *(edges(*pair) for pair in ranges(5)))


@pytest.mark.parametrize("fed", [False, True], ids=["constant ranges", "run-time ranges"])
def test_quantised_concat_gives_every_code_as_tensorflow_does(fed):
    ends = np.array(ranges(6), "f4")

    def build(codes, given):
        codes, table = tf.bitcast(codes, tf.quint8), given if fed else ends
        pairs = [(a, b) for a in range(len(ends)) for b in range(a) if b < 3]
        joined = [raw("QuantizedConcat", 0, [codes] * 2, *([table[i, s] for i in p] for s in (0, 1))) for p in pairs]
        return [tf.bitcast(codes, tf.uint8) for codes, _, _ in joined], -given

    assert_equal(build, np.arange(256, dtype="u1"), ends)


@pytest.mark.parametrize("mode", ["MIN_FIRST", "MIN_COMBINED", "SCALED"])
def test_dequantising_an_empty_range(mode):
    def build(codes):
        types = (tf.quint8, tf.qint8)
        return [raw("Dequantize", tf.bitcast(codes, t), end, end, mode=mode) for end in (0.0, 2.0) for t in types]

    assert_close(build, np.arange(0, 256, 51, dtype="u1"))


def test_atan2_of_signed_zeros_and_infinities():
    assert_close(tf.atan2, ODD[:, None], ODD)


def test_a_cast_to_bfloat16_rounds():
    ties = (np.arange(0x3F80, 0x4100, dtype="i4") << 16 | 0x8000).view("f4")
    x = np.concatenate([ties, -ties, ODD, np.random.default_rng(0).normal(0, 99, 500).astype("f4")])
    assert_equal(lambda x: tf.cast(tf.cast(x, tf.bfloat16), tf.float32), x)


def test_the_tail_of_a_normal_distribution_is_no_gelu():
    assert_close(lambda x: tf.math.log(tf.math.erfc(x / 2**0.5)), np.linspace(0, 12, 25, dtype="f4"))


def test_gelu_keeps_its_one_erf():
    assert b"Erf" in trial(tf.nn.gelu, ODD[3:]).onnx.replace(b"Erfc", b"")


def test_shifts_by_the_whole_width():
    x, places = np.array([[-(2**63)], [-5], [1], [2**63 - 1]]), np.array([0, 62, 63, 64, -1])
    assert_equal(lambda *args: [tf.bitwise.left_shift(*args), tf.bitwise.right_shift(*args)], x, places)


@pytest.mark.parametrize("places", [[2, 0], [1, 1], [4, 3]])
def test_a_stitch_keeps_the_last_of_equal_indices(places):
    def build(x, i):
        return tf.dynamic_stitch([tf.range(3), i], [x[:3], x[3:]]), tf.dynamic_stitch([[1, 0, 1]], [x[:3]])

    assert_close(build, np.arange(10, dtype="f4").reshape(5, 2), np.array(places, "i4"))


def test_searches_put_nan_where_tensorflow_does():
    def build(x):
        return raw("Bucketize", x, [-1.0, 0.0, 1.0]), [tf.searchsorted([-1.0, 0.0], x, s) for s in ("left", "right")]

    assert_equal(build, ODD)


def test_segments_of_infinities():
    def build(x):
        ids = np.arange(len(ODD) - 1)
        return (
            [f(x, ids) for f in (tf.math.segment_max, tf.math.segment_min)],
            [f(x, ids, 7) for f in (tf.math.unsorted_segment_max, tf.math.unsorted_segment_min)],
            [f(x, [[5]], x[3:4]) for f in (tf.tensor_scatter_nd_max, tf.tensor_scatter_nd_min)],
        )

    assert_equal(build, ODD[1:])


@pytest.mark.parametrize("size", [(3, 2), (2, 40)], ids=["taps", "matrix"])
def test_a_resize_keeps_nan_to_the_pixels_that_read_it(size):
    image = np.random.default_rng(0).random((1, 90, 80, 1), "f4")
    image[0, 29, 39], image[0, 70, 60], image[0, 80, 5] = np.inf, np.nan, -np.inf
    assert_close(lambda x: tf.image.resize(x, size, "area"), image)


def test_cholesky_of_a_matrix_that_is_not_positive_definite():
    assert_close(tf.linalg.cholesky, np.array([[[4, 1], [1, -3]], [[4, 1], [1, 3]]], "f4"))


def test_a_triangular_solve_reads_no_later_row():
    matrix, right = np.tril(np.ones((3, 3), "f4")), np.array([[1], [2], [np.nan]], "f4")
    assert_close(tf.linalg.triangular_solve, matrix, right)


@pytest.mark.parametrize(
    ("op", "window"),
    [(tf.nn.conv3d, np.ones((1,) * 5, "f4")), (tf.nn.avg_pool3d, 1), (tf.nn.max_pool3d, 1)],
    ids=["conv", "average", "max"],
)
def test_a_3d_window_starts_at_the_first_element_when_its_stride_skips_some(op, window):
    """With SAME, the documented padding is never negative. TensorFlow's CPU kernels would start in the middle."""
    x = np.arange(27, dtype="f4").reshape(1, 3, 3, 3, 1) + 1
    made = trial(lambda x: op(x, window, [1, 3, 3, 3, 1], "SAME"), x)
    assert made.expected[0]["y0"].item() == 1
    assert not made.faults_in_onnx_runtime()
