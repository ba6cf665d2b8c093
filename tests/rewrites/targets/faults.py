"""Graphs that TensorRT-RTX 1.6 computes wrongly or cannot load without a workaround. Only one needs TensorFlow."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnxruntime
import pytest

from rewrites.ir.builder import Builder
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import to_model
from rewrites.legalise.steps import legalise
from tests.rewrites.layers import conv, deconv, drawn, relu6

SWAP = [0, 1, 3, 2]


@dataclass
class Fault:
    workaround: str
    network: object
    shapes: list
    """The input's smallest and largest shape, or its only one."""
    tolerance: float = 1e-4

    def graph(self):
        b, ends = Builder(), zip(self.shapes[0], self.shapes[-1], strict=True)
        x = b.input("x", np.float32, [low if low == high else f"d{axis}" for axis, (low, high) in enumerate(ends)])
        return legalise(Graph(b, {"y": self.network(x)}))

    def samples(self):
        return [{"x": 3 * drawn(*shape)} for shape in self.shapes]

    def on_cpu(self, graph):
        session = onnxruntime.InferenceSession(to_model(graph).SerializeToString())
        return [session.run(None, sample)[0] for sample in self.samples()]

    def assert_right(self, results):
        for got, want in zip(results, self.on_cpu(self.graph()), strict=True):
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, rtol=0, atol=self.tolerance * np.abs(want).max())


def relu(x):
    return x.apply("Relu")


def scale():
    return drawn(1, 64, 1, 1)


def gated(x):
    return relu(x * x.reduce("Mean", [2, 3], True))


def halved_conv(x):
    return conv(x.cast(np.float16), 8, 1).cast(np.float32)


def spread(x, outputs, kernel, strides, **attrs):
    w = drawn(x.shape[1], outputs, *kernel, fan_in=x.shape[1])
    return x.apply("ConvTranspose", x.like(w), strides=strides, **attrs)


class BlockLstm(dict):
    """What the lowering reads of a TensorFlow node."""

    type = "BlockLSTMV2"


def block_lstm(x, units=3):
    """The length is computed from the data, and is all of the steps."""
    pytest.importorskip("tensorflow", reason="the lowering needs TensorFlow; without it, replay the op cases")
    from migrate.frontends.tensorflow.export.ops import recurrent

    op, state = BlockLstm(use_peephole=True, cell_clip=-1), x.gather(0).slice(1, 0, units)
    op.b, length = x.builder, (abs(x).reduce("Sum") + 100).cast(np.int64)
    weights = [drawn(x.shape[2] + units, 4 * units), *drawn(3, units), drawn(4 * units)]
    results = recurrent.lstm(op, length, x, state, state * -0.5, *map(x.like, weights))
    return op.b.concat([results[1], results[6]], 2)


IMAGE, IMAGES = [(1, 64, 24, 24)], [(1, 64, 24, 24), (2, 64, 24, 24)]
sign, enlarge = partial(Fault, "keep_product_sign"), partial(Fault, "enlarge_deconvolution")
FAULTS = {
    "swap, scale, Relu": sign(lambda x: conv(relu(conv(x, 64).transpose(SWAP) * scale()), 8, 1), IMAGE),
    "swap, scale, Tanh": sign(lambda x: conv((conv(x, 64).transpose(SWAP) * scale()).apply("Tanh"), 8), IMAGES, 1e-3),
    "swap, quotient, Relu": sign(lambda x: conv(relu(conv(x, 64).transpose(SWAP) / scale()), 8), IMAGE),
    "scaled input": sign(lambda x: conv(relu(x * scale()), 8), IMAGES),
    "scaled output": sign(lambda x: relu(relu(conv(x, 64)) * scale()), IMAGE),
    "gate, Relu": sign(lambda x: gated(conv(x, 64)), IMAGE),
    "two tensors, Abs": sign(lambda x: abs(conv(x, 64) * conv(x, 64, 1)), IMAGE),
    "no fixed size": sign(lambda x: relu(x * x.apply("Sin")).transpose([1, 0]), [(3, 5), (64, 48)]),
    "deconvolution, Relu6, cast": enlarge(lambda x: halved_conv(relu6(deconv(x))), IMAGE, 1e-2),
    "deconvolution, swap, cast": enlarge(lambda x: halved_conv(deconv(x).transpose(SWAP)), IMAGES, 1e-2),
    "fp16 deconvolution, cast": enlarge(lambda x: conv(deconv(x.cast(np.float16)).cast(np.float32), 8), IMAGE, 1e-2),
    "output below the stride": enlarge(
        lambda x: spread(x, 2, [2, 2, 2], [2, 3, 3]), [(1, 2, 4, 1, 2), (2, 2, 4, 2, 2)]
    ),
    "cropped below the stride": enlarge(
        lambda x: spread(x, 2, [3, 3], [3, 3], pads=[0, 0, 2, 0]), [(1, 3, 1, 2), (1, 3, 3, 4)]
    ),
    "gaps": Fault("fill_deconvolution_gaps", lambda x: spread(x, 2, [2], [3]), [(1, 16, 2), (3, 16, 2)]),
    "stride and dilation": Fault(
        "undilate_deconvolution", lambda x: spread(x, 2, [3, 2], [2, 3], dilations=[2, 3]), [(1, 3, 4, 5)]
    ),
    "wide groups": Fault(
        "ungroup_deconvolution", lambda x: spread(x, 16, [2, 2], [2, 2], group=2), [(1, 6, 4, 3), (2, 6, 4, 3)]
    ),
    "groups that grow from one pixel": Fault(
        "ungroup_deconvolution", lambda x: spread(x, 1, [3, 1], [2, 1], group=2), [(2, 2, 1, 1), (2, 2, 3, 3)]
    ),
    "BlockLSTMV2, open steps": Fault("lengthen_short_product", block_lstm, [(3, 1, 4), (7, 1, 4)], 1e-3),
    "BlockLSTMV2, fixed steps": Fault("lengthen_short_product", block_lstm, [(6, 1, 4)], 1e-3),
}
