"""Small networks that each tuning step for TensorRT 8 applies to. They need no TensorFlow."""

import numpy as np

from rewrites.fuse.matching import Window
from tests.rewrites.layers import conv, drawn, lstm


def uneven(x, outputs, kernel, pads, strides=(1, 1), rates=(1, 1)):
    w = drawn(outputs, x.shape[1], *kernel, fan_in=x.shape[1] * kernel[0] * kernel[1])
    return Window(x, w, drawn(outputs), list(strides), list(rates), pads, 1).convolve()


def stacked(x, layers=2):
    """The top layer's outputs. Each layer has its own weights."""
    for k in range(1, layers):
        w, r, bias = (drawn(k, *shape, fan_in=8)[-1:] for shape in ((32, x.shape[2]), (32, 8), (64,)))
        x = x.builder.ops("LSTM", [x, *map(x.like, (w / 2, r / 3, -bias))], {"hidden_size": 8}, 3)[0].squeeze(1)
    return lstm(x, 8)


def classifier(x):
    return (x.cast(np.float16) @ drawn(8, 16, fan_in=8)).cast(np.float32) + drawn(16)


STEPS = (6, 3, 5)
_CASES = {
    "gather_window_rows": {
        "grey stem": (lambda x: conv(x, 8, 5), (1, 1, 128, 130)),
        "uneven stem": (lambda x: uneven(x, 8, (3, 6), [0, 2, 1, 4]), ("n", 3, 70, 72)),
    },
    "add_window_rows": {
        "narrow head": (lambda x: conv(x, 3, 9), (1, 16, 128, 130)),
        "dilated head": (lambda x: uneven(x, 4, (3, 2), [1, 0, 3, 2], (1, 2), (2, 3)), ("n", 16, 70, 140)),
    },
    "run_layers_in_one_loop": {
        "every step": (lambda x: stacked(x)[0], STEPS),
        "last step": (lambda x: stacked(x)[0].squeeze(1).gather(-1), STEPS),
        "another step": (lambda x: stacked(x)[0].squeeze(1).gather(4), STEPS),
        "last states": (lambda x: x.builder.concat(stacked(x)[1:]), STEPS),
        "three layers": (lambda x: x.builder.concat([(top := stacked(x, 3))[0].squeeze(1), top[2]]), STEPS),
    },
}
FOR_TENSORRT_8 = {
    **{
        f"{name} in fp{16 if half else 32}": (*case, step, half)
        for step, cases in _CASES.items()
        for name, case in cases.items()
        for half in (False, True)
    },
    "long sums": (lambda x: conv(x, 24), (2, 512, 9, 10), "add_window_rows", False),
    "few padded pixels": (lambda x: conv(x, 6, stride=2), ("n", 64, 5, 8), "multiply_few_pixels", False),
    "few dilated pixels": (lambda x: conv(x, 6, rate=2), (1, 64, 5, 4), "multiply_few_pixels", False),
    "few single pixels": (lambda x: conv(x, 6, 1), (2, 512, 2, 3), "multiply_few_pixels", False),
    "few strided pixels": (lambda x: conv(x, 6, 1, 2), (2, 512, 3, 4), "multiply_few_pixels", False),
    "last bias": (classifier, ("n", 8), "add_bias_before_cast", True),
}
"""A network, its input's shape, the step, and whether the network is lowered to fp16 first."""
