"""Small fp32 networks that each tuning step applies to. They need no TensorFlow, so the GPU tests use them too."""

import numpy as np
import onnxruntime

from rewrites import driver, tuning
from rewrites.fuse.matching import Window
from rewrites.ir.builder import Builder
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import to_model


def drawn(*shape, fan_in=1):
    return (np.random.default_rng(shape).standard_normal(shape) / fan_in**0.5).astype(np.float32)


def graph_of(network, shape):
    builder = Builder()
    return Graph(builder, {"y": network(builder.input("x", np.float32, shape))})


def run(graph, x):
    return onnxruntime.InferenceSession(to_model(graph).SerializeToString()).run(None, {"x": x})[0]


def tuned(graph):
    """With the names of the steps that changed it."""
    result = driver.run(graph, tuning.TUNING)
    assert [record for record in result.records if record.rolled_back] == []
    return result.graph, {record.name for record in result.records if record.applied}


def conv(x, outputs, size=3, stride=1, rate=1, groups=1):
    inputs = x.shape[1] // groups
    w = drawn(outputs, inputs, size, size, fan_in=inputs * size * size)
    return Window(x, w, drawn(outputs), [stride] * 2, [rate] * 2, [size // 2 * rate] * 4, groups).convolve()


def lstm(x, units, **attrs):
    """The outputs Y, Y_h and Y_c."""
    features = x.shape[2]
    w, r = drawn(1, 4 * units, features, fan_in=features), drawn(1, 4 * units, units, fan_in=units)
    return x.builder.ops("LSTM", [x, *map(x.like, (w, r, drawn(1, 8 * units)))], {"hidden_size": units, **attrs}, 3)


def norm(x):
    return x.apply("InstanceNormalization", x.like(drawn(x.shape[1])), x.like(drawn(x.shape[1]) + 1))


def finite(x):
    """-1 or 1, even for NaN. The steps that add zero weights need that."""
    return (x > 0).cast(np.float32) * 2 - 1


def narrow(x):
    for rate in (1, 1, 2, 4):
        x = conv(x, 24, rate=rate).apply("LeakyRelu", alpha=0.2)
    return conv(x, 3, 1)


def excited(x):
    x = conv(x, 32, groups=32)
    x = x * x.apply("Sigmoid")
    return conv(x * conv(conv(x.reduce("Mean", [2, 3], True), 8, 1).apply("Relu"), 32, 1).apply("Sigmoid"), 16, 1)


def batch_statistics(x):
    rows = conv(x, 8).move_axis(1, -1)
    return norm(rows.reshape([1, -1, *rows.shape[2:]]).move_axis(-1, 1)).move_axis(1, -1).reshape(rows.shape)


def enlarged(x):
    w = x.like(drawn(8, 8, 3, 3, fan_in=18))
    return conv(norm(x.apply("ConvTranspose", w, strides=[2, 2], pads=[0, 0, 1, 1])), 8)


def three_lstms(x):
    return lstm(lstm(lstm(finite(x), 24)[0].squeeze(1), 16)[0].squeeze(1), 8)[0]


NETWORKS = {
    "narrow": (lambda x: narrow(finite(x)), (1, 3, 480, 640), "convolve_runs_in_blocks"),
    "stem": (lambda x: conv(finite(x), 64, 7, 2).apply("Relu"), (8, 3, 224, 224), "convolve_runs_in_blocks"),
    "few pixels": (lambda x: conv(x, 64, rate=2), (2, 256, 7, 9), "convolve_rows_apart"),
    "expansion": (lambda x: conv(x, 144, 1), (2, 24, 14, 14), "widen_window"),
    "swish": (excited, (2, 32, 14, 12), "pool_before_mean"),
    "gate": (excited, (2, 32, 5, 5), "sum_small_products"),
    "large images": (lambda x: conv(norm(conv(x, 8)), 8), (2, 8, 192, 200), "normalise_in_strips"),
    "batch statistics": (batch_statistics, (3, 8, 10, 6), "normalise_in_strips"),
    "enlarged": (enlarged, (2, 8, 96, 100), "normalise_in_strips"),
    "stacked LSTMs": (three_lstms, (9, 4, 5), "run_layers_together"),
}
"""The network, its input's shape, and a step that must apply in fp16."""


def relu6(x):
    return x.apply("Clip", x.like(0), x.like(6))


def deconv(x):
    return x.apply("ConvTranspose", x.like(drawn(64, 64, 3, 3, fan_in=64 * 9)))


def residual(x):
    for _ in range(2):
        x = x + relu6(conv(x, 64, 1))
    return conv(x, 8, 1)


CLIPPED = {
    "scaled": lambda x: conv(relu6(conv(x, 64)) * drawn(64, 1, 1), 8, 1),
    "shifted": lambda x: conv(relu6(conv(x, 64, groups=64)) + drawn(64, 1, 1), 8, 1),
    "cast": lambda x: conv(relu6(conv(x, 64, 1)).cast(np.float16), 8, 1).cast(np.float32),
    "second activation": lambda x: conv(relu6(conv(x, 64, 1)).apply("Sigmoid"), 8, 1),
    "after a sum": lambda x: conv(relu6(x + conv(x, 64, 1)) * drawn(64, 1, 1), 8, 1),
    "after a deconvolution": lambda x: conv(relu6(deconv(x)) * -2, 8, 1),
    "residual": residual,
    "Max and Min": lambda x: conv(conv(x, 64).maximum(0).minimum(6) * drawn(64, 1, 1), 8, 1),
    "Min and Max": lambda x: conv(conv(x, 64).minimum(6).maximum(0) * drawn(64, 1, 1), 8, 1),
    "zero first": lambda x: conv(x.like(0).maximum(conv(x, 64)).minimum(6) * drawn(64, 1, 1), 8, 1),
    "half a Clip": lambda x: conv(conv(x, 64).apply("Clip", x.like(0)).minimum(6) * drawn(64, 1, 1), 8, 1),
}
"""Networks with 64 input channels, in which TensorRT-RTX 1.6 may lose a Clip's upper bound."""


def dense(x, units=48):
    return x @ drawn(x.shape[-1], units, fan_in=x.shape[-1]) + drawn(units)


def gelu(x):
    return x * ((x / 2**0.5).apply("Erf") + 1) * 0.5


def tanh_gelu(x):
    return x * 0.5 * (((x + x.apply("Pow", x.like(3)) * 0.044715) * 0.7978845608).apply("Tanh") + 1)


def squared(x):
    return x * x


BIASED = {
    "batch norm": lambda x: dense(dense(x).apply("Relu") * drawn(1, 48) + drawn(48), 8),
    "scalar": lambda x: dense(x).apply("Relu") / 3,
    "squared": lambda x: squared(dense(x).apply("Relu")),
    "PRelu": lambda x: dense(x).apply("Relu").apply("PRelu", x.like(drawn(48))),
    "cast": lambda x: (dense(x).apply("Relu").cast(np.float16) * 3).cast(np.float32),
    "Gemm": lambda x: x.apply("Gemm", x.like(drawn(32, 48, fan_in=32)), x.like(drawn(48))).apply("Relu") * 2,
    "gated GELU": lambda x: gelu(dense(x)) * dense(x.apply("Tanh")),
    "scaled GELU": lambda x: gelu(dense(x)) * 2,
    "reshaped GELU": lambda x: gelu(dense(x)).reshape([4, -1, 48]) * drawn(48),
    "tanh GELU": lambda x: tanh_gelu(dense(x)) * drawn(48),
}
"""Networks with an input of shape [64, 32], in which TensorRT-RTX 1.6 may lose a dense layer's bias."""


def assert_near(got, want, share):
    np.testing.assert_allclose(got, want, rtol=0, atol=share * np.abs(want).max())
