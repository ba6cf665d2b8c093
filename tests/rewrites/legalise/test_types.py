"""Types that TensorRT lacks give TensorFlow's values at every size and for every value, or are refused by node."""

import itertools

import numpy as np
import onnx
import pytest

import migrate
from migrate.validation.cpu import CpuSession
from rewrites.ir.builder import Builder
from tests.helpers import graph_def, weights


def converted(build, folder, **options):
    """Two functions from a feed to `y`: the bundle's and TensorFlow's."""
    import tensorflow.compat.v1 as tf

    graph = graph_def(lambda tf: tf.identity(build(tf), "y"))
    session = CpuSession(migrate.convert(graph, folder / "out", outputs=["y"], build=False, **options).onnx_path)
    with tf.Graph().as_default():
        tf.import_graph_def(graph, name="")
        config = tf.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        original = tf.Session(config=config)
    return lambda **feed: session.run(feed)["y"], lambda **feed: original.run(
        "y:0", {f"{k}:0": v for k, v in feed.items()}
    )


def sized(formula):
    def build(tf):
        x = tf.placeholder(tf.float32, [None, None], "x")
        sizes = tf.cast(formula(tf, tf.shape(x)[0], tf.shape(x)[1]), tf.int32)
        return tf.concat([tf.reshape(tf.cast(sizes, tf.float32), [-1]), x[0, :1]], 0)

    return build


def f32(tf, x):
    return tf.cast(x, tf.float32)


def f64(tf, x):
    return tf.cast(x, tf.float64)


FORMULAS = {
    "crop": lambda tf, h, w: (f64(tf, h) - f64(tf, h) * 0.7) / 2,
    "ceil": lambda tf, h, w: tf.ceil(h / 8) * 8 + tf.floor(w / 3),
    "to_range": lambda tf, h, w: f64(tf, tf.stack([h, w])) * (600 / tf.minimum(h, w)),
    "smaller_scale": lambda tf, h, w: tf.round(f64(tf, h) * tf.minimum(50 / h, 75 / w)),
    "float32": lambda tf, h, w: tf.round(f32(tf, tf.stack([h, w])) * (60 / f32(tf, tf.maximum(h, w)))),
    "float32_ceil": lambda tf, h, w: tf.ceil(f32(tf, h) * 1.1),
    "aspect": lambda tf, h, w: tf.where(f64(tf, h) * 1.1 > f64(tf, w), h, w),
    "root": lambda tf, h, w: tf.ceil(tf.sqrt(f64(tf, h * w)) * 0.7),
    "levels": lambda tf, h, w: tf.ceil(tf.log(f64(tf, h)) / np.log(2)),
    "negative": lambda tf, h, w: [tf.round((h - w) / 4), tf.floor((h - w) / 3), (h - w) / 7, tf.ceil((h - w) / 5)],
}


@pytest.mark.parametrize("name", FORMULAS)
def test_size_arithmetic_is_exact_at_every_size(tmp_path, name):
    got, want = converted(sized(FORMULAS[name]), tmp_path, inputs={"x": "20x40..130x55"})
    for shape in itertools.product(range(20, 131), (40, 50, 55)):
        x = np.zeros(shape, np.float32)
        assert got(x=x).tolist() == want(x=x).tolist(), shape


@pytest.mark.parametrize("target", [None, "8.2"])
def test_a_central_crop_has_the_right_size(tmp_path, target):
    def build(tf):
        return tf.image.central_crop(
            tf.nn.max_pool2d(tf.placeholder(tf.float32, [1, None, 4, 1], "x"), 2, 2, "SAME"), 0.8
        )

    got, want = converted(build, tmp_path, inputs={"x": "1x8x4x1..1x300x4x1"}, target=target)
    for x in (np.ones((1, size, 4, 1), np.float32) for size in range(8, 301)):
        assert got(x=x).shape == want(x=x).shape


STAMPS = {
    "since": lambda tf, t: (f64(tf, t) - 1.7e9) / 3600,
    "time_of_day": lambda tf, t: tf.sin(tf.floormod(f64(tf, t), 86400) * (2 * np.pi / 86400)),
    "hour": lambda tf, t: tf.floormod(tf.floor(t / 3600), 24) + f64(tf, t % 2),
    "gaps": lambda tf, t: t[1:] / 60 - t[:-1] / 60,
    "from_first": lambda tf, t: f64(tf, t) - tf.reduce_min(f64(tf, t)),
    "later": lambda tf, t: f64(tf, f64(tf, t) > 1_700_000_010.5) + f64(tf, t % 2),
}


@pytest.mark.parametrize(("name", "dtype"), list(zip(STAMPS, itertools.cycle(["int32", "int64"]))))
def test_timestamps_keep_their_last_digits(tmp_path, name, dtype):
    got, want = converted(lambda tf: STAMPS[name](tf, tf.placeholder(dtype, [6], "t")), tmp_path)
    t = np.array([1, 7, 10, 11, 2799, 2800], dtype) + 1_700_000_000
    np.testing.assert_allclose(got(t=t), want(t=t), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "formula"),
    [
        ("int64", lambda tf, t: tf.sin(f64(tf, t) * (2 * np.pi / 86400), "here")),
        ("int32", lambda tf, t: tf.floor(f64(tf, t) * 0.7, "here")),
        ("float64", lambda tf, t: tf.subtract(t, 1.7e9, "here") / 60 + 1.7e9 / 60),
        ("int32", lambda tf, t: tf.floor(f64(tf, t) * (600 / (t[::-1] + 11)), "here")),
        ("float64", lambda tf, t: tf.floormod(t, 86400, "here")),
        ("float32", lambda tf, t: tf.add(f64(tf, t), 1e8, "here") - 1e8),
        (
            "float32",
            lambda tf, t: tf.subtract(tf.reduce_mean(f64(tf, t) ** 2), tf.reduce_mean(f64(tf, t)) ** 2, "here"),
        ),
        ("float64", lambda tf, t: tf.log(tf.add(tf.abs(t), 1e-300, "here"))),
    ],
)
def test_float64_that_needs_its_digits_is_refused_by_node(tmp_path, dtype, formula):
    with pytest.raises(migrate.ConversionError, match=r"at 'here', .*float64"):
        converted(lambda tf: formula(tf, tf.placeholder(dtype, [6], "t")), tmp_path)


@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_an_ordinary_float64_network_converts(tmp_path, dtype):
    def build(tf):
        x = (f64(tf, tf.placeholder(dtype, [2, 3], "x")) - [2e5, 40.5, 0.1]) / [1e5, 12, 0.01]
        return tf.tanh(x @ (weights(3, 4, dtype=np.float64) / 100)) * 1e5 + 2e5

    got, want = converted(build, tmp_path)
    x = np.array([[250_000, 30, 0], [90_000, 61, 1]], dtype)
    np.testing.assert_allclose(got(x=x.astype(dtype.replace("64", "32"))), want(x=x), rtol=1e-5)


def test_the_upper_half_of_uint64_is_not_negative(tmp_path):
    def build(tf):
        x = tf.cast(tf.placeholder(tf.int64, [5], "x"), tf.uint64)
        results = [x // 10, x % 1000, x // (2**63 + 5), tf.maximum(x, 7), tf.cast(x > 9, tf.uint64)]
        return tf.cast(tf.stack(results), tf.int64)

    got, want = converted(build, tmp_path)
    x = np.array([-1, -(2**63), 2**63 - 1, 3, -12345])
    assert got(x=x).tolist() == want(x=x).tolist()


@pytest.mark.parametrize(
    ("dtype", "formula"),
    [
        ("int64", lambda tf, x: tf.cast(tf.cast(x, tf.int32), tf.int64)),
        ("int32", lambda tf, x: x * 65536 // 65536),
        ("int32", lambda tf, x: x * 1000 % 1000 + x // 2),
        ("int8", lambda tf, x: x * 4 // 4),
    ],
)
def test_integers_that_wrap_around_are_not_simplified(tmp_path, dtype, formula):
    got, want = converted(lambda tf: formula(tf, tf.placeholder(dtype, [3], "x")), tmp_path)
    x = np.array([np.iinfo(dtype).max, np.iinfo(dtype).min + 3, 5], dtype)
    assert got(x=x).tolist() == want(x=x).tolist()


@pytest.mark.parametrize(
    "formula",
    [lambda tf, x: tf.cumsum(x), lambda tf, x: tf.argmax(x, 0), lambda tf, x: tf.stack(tf.nn.top_k(x, 3))],
)
def test_large_integers_stay_apart_on_a_target_that_lacks_the_op(tmp_path, formula):
    got, want = converted(lambda tf: formula(tf, tf.placeholder(tf.int32, [5], "x")), tmp_path, target="8.2")
    x = np.array([2**28 + 1, 2**28 + 3, -(2**29) - 5, 2**28 + 2, 7], np.int32)
    assert got(x=x).tolist() == want(x=x).tolist()


def test_int64_that_outgrows_32_bits_is_refused_before_10(tmp_path):
    def hashed(tf):
        return tf.multiply(tf.cast(tf.placeholder(tf.int32, [5], "x"), tf.int64), 1_000_003, "here") % 97

    def cubed(tf):
        x = tf.placeholder(tf.float32, [None], "x")
        n = tf.size(x, out_type=tf.int64)
        return x + f32(tf, tf.multiply(n * n, n, "here") // 1000)

    for build, options in ((hashed, {}), (cubed, {"inputs": {"x": "2..2000"}})):
        with pytest.raises(migrate.ConversionError, match=r"Mul at 'here'.*32 bits"):
            converted(build, tmp_path, target="8.5", **options)


def onnx_file(folder, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}'), folder / "model.onnx")
    return folder / "model.onnx"


def test_an_infinite_pixel_stays_local_in_an_older_resize(tmp_path):
    text = """g (float[1,1,4,24] x) => (float[1,1,4,50] y) <int64[4] n = {1, 1, 4, 50}> {
        y = Resize<mode = "cubic">(x, , , n)
    }"""
    path = onnx_file(tmp_path, text)
    older = migrate.convert(path, tmp_path / "out", target="8.2", build=False).onnx_path
    x = weights(1, 1, 4, 24)
    want = CpuSession(path).run({"x": x})["y"]
    x[..., 0] = np.inf
    np.testing.assert_allclose(CpuSession(older).run({"x": x})["y"][..., 8:], want[..., 8:], atol=1e-5)


def test_a_tensor_that_is_too_large_at_a_corner_of_the_range_is_refused(tmp_path):
    def build(tf):
        x = tf.placeholder(tf.float32, [1, None, None, 1], "x")
        height = tf.shape(x)[1] * 4000 // tf.shape(x)[2]
        return tf.reduce_mean(tf.image.resize(x, [height, 4000], name="scaled"))

    with pytest.raises(migrate.ConversionError, match=r"at 'scaled.*x=1x400x2x1; TensorRT allows fewer than 2\*\*31"):
        converted(build, tmp_path, inputs={"x": "1x2x2x1..1x400x400x1"})


@pytest.mark.parametrize(("size", "words"), [(2**31, "fewer than 2"), (2**29, "generates a constant")])
def test_a_huge_constant_of_a_tiny_file_is_refused(tmp_path, size, words):
    text = f"""g (float[4] x) => (float[4] y) <int64[1] n = {{{size}}}> {{
        c = ConstantOfShape(n)
        s = ReduceSum(c)
        y = Add(x, s)
    }}"""
    with pytest.raises(migrate.ConversionError, match=f"at 'c'.*{words}"):
        migrate.convert(onnx_file(tmp_path, text), tmp_path / "out", build=False)


def test_a_constant_that_doubles_again_and_again_is_left_unfolded():
    b = Builder()
    x = b.constant(np.arange(100), np.int8)
    for _ in range(22):
        x = b.concat([x, -x])
    assert x.const is None
