"""The Q/DQ pairs stand where TensorRT can fuse them, and its parser takes each of them."""

import numpy as np
import pytest

from migrate.targets import OPSETS, Target
from migrate.validation.cpu import CpuSession
from rewrites.ir.serialise import to_model
from rewrites.precision.int8 import has_kernel, layers, scale_for, to_int8, weight_scales
from rewrites.precision.placement import needing_scales
from rewrites.precision.trained import known_ranges, quantisers, without_rounding
from rewrites.targets.fitting import fit
from tests.rewrites.layers import conv, dense, drawn, graph_of, relu6

SHAPE = (1, 8, 6, 6)


def relu(x):
    return x.apply("Relu")


def pool(x):
    return x.apply("MaxPool", kernel_shape=[3, 3], pads=[1] * 4)


def resnet(x):
    x = relu(conv(x, 16))
    x = relu(conv(relu(conv(x, 8)), 16) + x)
    x = relu(conv(relu(conv(x, 8)), 32) + conv(x, 32, 1))
    return dense(x.reduce("Mean", [2, 3]), 10)


def unet(x):
    skip = relu(conv(x, 16))
    return conv(x.builder.concat([skip, relu(conv(pool(skip), 12)) * 1], 1), 4)


def mobilenet(x):
    x = conv(x, 12)
    return conv(x + conv(relu6(conv(relu6(conv(x, 24, 1)), 24, groups=24)), 12, 1), 4, 1)


def run(graph, x):
    return CpuSession(to_model(graph).SerializeToString()).run({"x": x})["y"]


def quantised(network, leave_out=()):
    """Each tensor gets a scale of its own, at which INT8 ends just below 6."""
    graph = graph_of(network, SHAPE)
    found = layers(graph)
    scales = {name: (5.9 - index / 50) / 127 for index, name in enumerate(sorted(needing_scales(graph, found)))}
    return graph, to_int8(graph, scales, [node.y.name for i, node in enumerate(found) if i not in leave_out])


def scale_of(value):
    """The one scale at which all readers take the tensor, or None if one takes it in float."""
    steps = {float(node.inputs[1].const) if node.op == "QuantizeLinear" else None for node in value.outputs}
    return steps.pop() if len(steps) == 1 else None


def fused_end(layer):
    """The tensor after the shortcut and the activation that TensorRT fuses into a convolution."""
    y = layer.y
    for op in ("Add", "Relu"):
        y = y.outputs[0].y if [node.op for node in y.outputs] == [op] else y
    return y


@pytest.mark.parametrize("network", [resnet, unet, mobilenet])
def test_every_inner_convolution_reads_and_writes_int8(network):
    graph, lowered = quantised(network)
    convolutions = [node for node in lowered.nodes if node.op == "Conv"]
    assert all(x.made_by("DequantizeLinear") for node in convolutions for x in node.inputs[:2])
    assert all(scale_of(fused_end(node)) for node in convolutions if fused_end(node) is not lowered.results["y"])
    for add in (node for node in lowered.nodes if node.op == "Add" and node.y.rank == 4):
        assert sorted(x.node.op for x in add.inputs) == ["Conv", "DequantizeLinear"]
    for node in (node for node in lowered.nodes if node.op in ("Concat", "MaxPool")):
        assert {float(x.node.inputs[1].const) for x in node.inputs} == {scale_of(node.y)}
    assert "Clip" not in lowered.op_counts()
    got, want = (run(side, drawn(*SHAPE)) for side in (lowered, graph))
    assert 0 < np.abs(got - want).max() < 0.05 * np.abs(want).max()


def test_a_layer_that_is_left_out_reads_float_and_keeps_its_clip():
    _, lowered = quantised(mobilenet, leave_out=[2])
    (depthwise,) = (node for node in lowered.nodes if node.attrs.get("group", 1) > 1)
    assert depthwise.x.made_by("Clip")
    assert depthwise.inputs[1].const is not None


def test_a_clip_within_the_range_of_int8_stays():
    _, lowered = quantised(lambda x: conv(conv(x, 8).apply("Clip", x.like(0), x.like(1)), 4))
    assert lowered.op_counts()["Clip"] == 1


@pytest.mark.parametrize("version", OPSETS)
def test_each_parser_takes_the_pairs(version):
    def network(x):
        w = drawn(8, 8, 3, 3)
        w[2], w[3] = 0, 1e-38
        x = x.apply("Conv", x.like(w)).apply("ConvTranspose", x.like(drawn(8, 12, 2, 2)))
        return x.reshape([1, -1]).apply("Gemm", x.like(drawn(7, 300)), transB=1)

    graph, _ = fit(quantised(network)[1], Target(version))
    weights = [node for node in graph.nodes if node.op == "QuantizeLinear" and node.x.const is not None]
    assert [(n.x.dtype, n.inputs[1].shape, n.attrs.get("axis")) for n in weights] == [
        (np.float32, (8,), 0),
        (np.float32, (), None),
        (np.float32, (7,), 0),
    ]
    for node in (node for node in graph.nodes if node.op.endswith("uantizeLinear")):
        _, scale, zero = (x.const for x in node.inputs)
        assert (scale > 1e-9).all()
        assert (zero.dtype, zero.shape, zero.any()) == (np.int8, scale.shape, False)


@pytest.mark.parametrize(("outputs", "groups", "has"), [(8, 8, True), (16, 8, False), (8, 2, True), (8, 4, False)])
def test_groups_need_four_channels_each_unless_they_are_depthwise(outputs, groups, has):
    assert has_kernel(*layers(graph_of(lambda x: conv(x, outputs, groups=groups), SHAPE))) == has


def test_weights_on_a_trained_grid_keep_it():
    rows = (np.random.default_rng(0).integers(-127, 128, (40, 9)) // np.arange(1, 41)[:, None] * 0.013).astype("f4")
    steps = weight_scales(rows)[:, None]
    np.testing.assert_allclose(np.round(rows / steps).clip(-128, 127) * steps, rows, atol=1e-6)


def test_a_range_is_read_through_the_ops_that_keep_it():
    def network(x):
        y = (x.clip(-1.28, 1.27) / 0.01).apply("Round") * 0.01
        return conv(x.builder.concat([pool(y), y * 0.5], 1), 4)

    graph = graph_of(network, SHAPE)
    bare = without_rounding(graph, quantisers(graph))
    assert "Round" not in bare.op_counts()
    assert scale_for(*known_ranges(bare)[layers(bare)[0].x.name]) == pytest.approx(0.01)


@pytest.mark.parametrize(
    "network",
    [
        lambda x: (x * 255).clip(0, 255).apply("Round"),
        lambda x: (x * 100).apply("Round") / 100,
        lambda x: (x.clip(0, 1) * 255).apply("Floor") / 255,
        lambda x: (x.clip(0, 1) * 255).apply("Round") / 200,
    ],
    ids=["pixels", "no range", "truncation", "another scale"],
)
def test_other_roundings_are_no_fake_quantisation(network):
    assert not quantisers(graph_of(network, SHAPE))
