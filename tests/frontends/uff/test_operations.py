"""Each UFF operation and stock plugin, against TensorFlow or against its arithmetic spelled out here."""

import numpy as np
import onnx
import pytest

import migrate
from migrate.frontends.tensorflow.library import tf
from migrate.frontends.uff.lower import ACTIVATIONS, OPERATIONS, UNARY
from tests.frontends.uff.files import Uff, random, ssd
from tests.pipeline.graphs import assert_close, noise, run_onnx

SHAPE, W = (2, 7, 6, 4), random(3, 2, 4, 5)
SAME = {"implicit_padding": "same"}
GAMMA, BETA, MEAN, VARIANCE = (random(4, seed=1), random(4, seed=2), random(4, seed=3), abs(random(4, seed=4)) + 0.5)


def op(name, *constants, **fields):
    return name, lambda u, x: u.node(name, x, *constants, **fields)


def plugin(name, **fields):
    return name, lambda u, x: u.plugin(name, x, **fields)


def planar(function):
    return lambda x: tf.transpose(function(tf.transpose(x, [0, 2, 3, 1])), [0, 3, 1, 2])


def zero_padded(x):
    return np.pad(x, [(0, 0), (1, 1), (2, 2), (0, 0)])


CASES = [
    (op("Conv", W, orders="N+C +CK", strides=[2, 2], **SAME), lambda x: tf.nn.conv2d(x, W, 2, "SAME")),
    (op("Conv", W, orders="N+C +CK", padding=[1, 2]), lambda x: tf.nn.conv2d(zero_padded(x), W, 1, "VALID")),
    (op("Conv", W, orders="N+C +CK", dilation=[2, 2], **SAME), lambda x: tf.nn.conv2d(x, W, 1, "SAME", dilations=2)),
    (
        op("Conv", random(3, 3, 7, 2), orders="NC+ +CK", **SAME),
        planar(lambda x: tf.nn.conv2d(x, random(3, 3, 7, 2), 1, "SAME")),
    ),
    (
        op("Conv", W, orders="N+C +CK", number_groups=4, **SAME),
        lambda x: tf.nn.depthwise_conv2d(x, W, [1] * 4, "SAME"),
    ),
    (
        op("ConvTranspose", random(3, 3, 5, 4), [2, 13, 12, 5], orders="N+C +KC", strides=[2, 2], **SAME),
        lambda x: tf.nn.conv2d_transpose(x, random(3, 3, 5, 4), [2, 13, 12, 5], 2, "SAME"),
    ),
    (op("Pool", func="max", kernel=[3, 2], strides=[2, 2], **SAME), lambda x: tf.nn.max_pool2d(x, [3, 2], 2, "SAME")),
    (op("Pool", func="avg", kernel=[3, 3], strides=[2, 2], **SAME), lambda x: tf.nn.avg_pool2d(x, 3, 2, "SAME")),
    (op("Pool", func="avg", kernel=[3, 3], padding=[1, 2]), lambda x: tf.nn.avg_pool2d(zero_padded(x), 3, 1, "VALID")),
    (
        op("BatchNorm", GAMMA, BETA, MEAN, VARIANCE, orders="N+C", epsilon=0.01),
        lambda x: (x - MEAN) / np.sqrt(VARIANCE + 0.01) * GAMMA + BETA,
    ),
    (op("LRN", window_size=1, alpha=0.3, beta=0.75, k=2.0), lambda x: tf.nn.lrn(x, 1, 2.0, 0.3, 0.75)),
    (op("Softmax", orders="N+C", axis=0), tf.nn.softmax),
    (op("Softmax", orders="NC+", axis=0), lambda x: tf.nn.softmax(x, 1)),
    (op("LeakyRelu", alpha=0.3), lambda x: tf.nn.leaky_relu(x, 0.3)),
    (op("Reduce", func="mean", axes=[1, 2], keepdims=True), lambda x: x.mean((1, 2), keepdims=True)),
    (op("Reduce", func="max", axes=[-1], keepdims=False), lambda x: x.max(-1)),
    (op("Reshape", [0, -1, 2]), lambda x: x.reshape(2, -1, 2)),
    (op("Flatten"), lambda x: x.reshape(2, -1)),
    (op("Transpose", permutation=[0, 3, 1, 2]), lambda x: x.transpose(0, 3, 1, 2)),
    (op("ExpandDims", axis=-2), lambda x: x[:, :, :, None]),
    (op("Pad", [[0, 0], [1, 1], [2, 2], [0, 0]]), zero_padded),
    (op("Gather", [1, 0, 1]), lambda x: x[[1, 0, 1]]),
    (op("GatherV2", [3, 0], axis=2), lambda x: x[:, :, [3, 0]]),
    (op("ArgMax", axis=3), lambda x: x.argmax(3)),
    (op("ArgMin", axis=1), lambda x: x.argmin(1)),
    (
        op("StridedSlice", [0, 5, -1], [0, 0, 0], [1, -2, 1], begin_mask=1, end_mask=1, shrink_axis_mask=4),
        lambda x: x[:, 5:0:-2, -1],
    ),
    (("Identity", lambda u, x: u.node("Unary", u.node("Identity", x), func="neg")), lambda x: -x),
    (("Concat", lambda u, x: u.node("Concat", x, x, axis=2)), lambda x: np.concatenate([x, x], 2)),
    (("Stack", lambda u, x: u.node("Stack", x, x, axis=1)), lambda x: np.stack([x, x], 1)),
    (("Squeeze", lambda u, x: u.node("Squeeze", u.node("ExpandDims", x, axis=1), axes=[1])), lambda x: x),
    (("Shape", lambda u, x: u.node("Reshape", u.node("Flatten", x), u.node("Shape", x))), lambda x: x),
    (
        ("FullyConnected", lambda u, x: u.node("FullyConnected", u.node("Flatten", x), random(3, 168), orders="NC KC")),
        lambda x: x.reshape(2, -1) @ random(3, 168).T,
    ),
    *((op("Activation", func=name), getattr(tf.nn, name)) for name in ACTIVATIONS),
    *((op("Unary", func=name), getattr(tf.math, name.replace("neg", "negative"))) for name in UNARY if name != "acosh"),
    *(
        (op("Binary", VARIANCE, func=name), lambda x, function=function: function(x, VARIANCE))
        for name, function in zip(
            "add sub mul div min max pow".split(),
            (np.add, np.subtract, np.multiply, np.divide, np.minimum, np.maximum, np.power),
            strict=True,
        )
    ),
    (op("_AddV2", BETA), lambda x: x + BETA),
    (plugin("LReLU_TRT", negSlope=0.1), lambda x: np.maximum(x, 0.1 * x)),
    (plugin("Clip_TRT", clipMin=0.2, clipMax=0.6), lambda x: x.clip(0.2, 0.6)),
    (plugin("FlattenConcat_TRT"), lambda x: x.reshape(2, -1, 1, 1)),
]
POSITIVE = {"log", "sqrt", "rsqrt", "pow"}


def test_every_operation_has_a_case():
    assert set(OPERATIONS) <= {name for (name, _), _ in CASES}


@pytest.mark.parametrize(("case", "expected"), CASES, ids=[name for (name, _), _ in CASES])
def test_an_operation(tmp_path, case, expected):
    u = Uff()
    last = case[1](u, u.input(SHAPE))
    function = u[last].fields["func"].s if "func" in u[last].fields else ""
    x = abs(noise(*SHAPE)) + 0.1 if function in POSITIVE else noise(*SHAPE) * (9 if function == "relu6" else 1)
    result = migrate.convert(bytes(u.finish(last)), tmp_path / "out", data=x[::-1], build=False)
    assert_close(run_onnx(result.onnx_path, x=x)[last], np.asarray(expected(x)))


def test_a_squeeze_without_axes_over_a_batch_range_names_its_cause(tmp_path):
    u = Uff()
    model = bytes(u.finish(u.node("Squeeze", u.input([-1, 1, 1, 8]))))
    with pytest.raises(migrate.ConversionError, match="Squeeze without axes"):
        migrate.convert(model, tmp_path / "out", inputs={"x": "1x1x1x8..4x1x1x8"}, build=False)


def test_nearest_resize_follows_the_layout_of_the_layer_before(tmp_path):
    u = Uff()
    last = u.plugin("ResizeNearest_TRT", u.node("Conv", u.input(SHAPE), W, orders="N+C +CK"), scale=2.0)
    result, x = migrate.convert(bytes(u.finish(last)), tmp_path / "out", build=False), noise(*SHAPE)
    want = tf.nn.conv2d(x, W, 1, "VALID").numpy().repeat(2, 1).repeat(2, 2)
    assert_close(run_onnx(result.onnx_path, x=x)[last], want)


@pytest.mark.parametrize(
    "fields",
    [{}, {"shareLocation": 0}, {"backgroundLabelId": -1, "keepTopK": 60}, *({"codeType": code} for code in range(3))],
    ids=str,
)
def test_the_ssd_plugins_give_the_old_rows(tmp_path, fields):
    """The conversion itself holds the values against the plugins' arithmetic in NumPy."""
    result = migrate.convert(bytes(ssd(**fields)), tmp_path / "out", build=not fields)
    got, rows = run_onnx(result.onnx_path, Input=noise(1, 3, 12, 12)), fields.get("keepTopK", 10)
    assert (got["NMS"].shape, got["NMS_1"].shape, got["NMS_1"].dtype) == ((1, 1, rows, 7), (1, 1, 1, 1), np.int32)
    found, unused = np.split(got["NMS"][0, 0], [got["NMS_1"].item()])
    assert len(found) > 3
    assert next(c.total for c in result.comparisons if c.output == "NMS" and "detections matched" in c.note) > 3
    assert (np.diff(found[:, 2]) <= 0).all()
    assert found[:, 2].min() > 0.6
    assert found[:, 1].min() >= (0 if "backgroundLabelId" in fields else 1)
    assert (unused[:, 1] == -1).all()


def test_a_wrong_input_order_gets_the_right_one(tmp_path):
    with pytest.raises(migrate.ConversionError, match=r"inputOrder=\[0, 2, 1\] would fit"):
        migrate.convert(bytes(ssd(inputOrder=[1, 0, 2])), tmp_path / "out")


@pytest.fixture
def with_own_plugin():
    u = Uff()
    x = u.plugin("Scale_TRT", u.node("Activation", u.input(SHAPE), func="tanh"), name="scaled", factor=2.5)
    return bytes(u.finish(u.node("Activation", x, name="y", func="relu")))


def test_an_unknown_plugin_is_named_with_its_fields(tmp_path, with_own_plugin):
    with pytest.raises(migrate.ConversionError, match=r"Scale_TRT at 'scaled'.* factor=2.5"):
        migrate.convert(with_own_plugin, tmp_path / "out")


def test_a_lowering_of_the_users_own(tmp_path, with_own_plugin):
    lowerings = {"Scale_TRT": lambda op, x: x * op["factor"]}
    result, x = migrate.convert(with_own_plugin, tmp_path / "out", lowerings=lowerings, build=False), noise(*SHAPE)
    assert_close(run_onnx(result.onnx_path, x=x)["y"], np.maximum(2.5 * np.tanh(x), 0))
    assert "its own reference" in result.warnings[0]


def test_a_plugin_is_kept_as_a_node(tmp_path, with_own_plugin):
    (library := tmp_path / "libscale.so").write_bytes(b"\x7fELF")
    result = migrate.convert(with_own_plugin, tmp_path / "out", plugins=[library], target="8.2", build=False)
    (node,) = (node for node in onnx.load(result.onnx_path).graph.node if node.op_type == "Scale_TRT")
    assert {attribute.name: attribute.f for attribute in node.attribute}["factor"] == 2.5
    assert "libscale.so" in (result.path / "trtexec.sh").read_text()
    assert result.status != "validated"
