"""The tuned variants and the precise sums compute what the plain ones do."""

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from migrate.pipeline.precision import fp16
from migrate.pipeline.precision.trials import BUDGET, Trials
from migrate.validation.arrays import Tolerance
from migrate.validation.compare import Criteria, Sample
from rewrites.fuse import as_products as products
from rewrites.fuse.matching import Window
from rewrites.ir.serialise import to_model
from rewrites.precision.half import half_nodes, simulate_half, to_half
from rewrites.tuning import blocks, runs
from tests.rewrites.layers import (
    NETWORKS,
    assert_near,
    conv,
    drawn,
    finite,
    graph_of,
    lstm,
    norm,
    run,
    three_lstms,
    tuned,
)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_tuned_network_keeps_its_values(name):
    network, shape, step = NETWORKS[name]
    graph, x = graph_of(network, shape), drawn(*shape)
    half, steps = tuned(to_half(graph))
    assert step in steps
    assert_near(run(half, x), run(graph, x), 3e-3)
    assert_near(run(tuned(graph)[0], x), run(graph, x), 2e-5)


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(pairs(1, 4), pairs(1, 2), pairs(1, 3), pairs(0, 3), st.sampled_from(runs.BLOCKS), st.sampled_from(runs.BLOCKS))
def test_blocks_and_rows_fit_any_window(kernel, strides, rates, before, taken, given):
    reach = [(size - 1) * rate for size, rate in zip(kernel, rates, strict=True)]
    before = np.minimum(before, reach).tolist()
    pads, shape = [*before, *np.subtract(reach, before).tolist()], (2, 3, 16, 32)

    def window(x):
        return Window(x, drawn(5, 3, *kernel), drawn(5), strides, rates, pads, 1)

    def in_blocks(x):
        blocked = blocks.Blocked.of(window(x), window(x).convolve(), taken, given)
        assume(blocked is not None)
        return blocks.from_blocks(blocked.convolve(blocks.to_blocks(x, taken, 32), 64), given, 5)

    want = run(graph_of(lambda x: window(x).convolve(), shape), drawn(*shape))
    for network in (lambda x: products.by_rows(window(x)), in_blocks):
        assert_near(run(graph_of(network, shape), drawn(*shape)), want, 1e-5)


def test_a_norm_in_strips_is_exact_far_from_zero():
    x = drawn(1, 2, 200, 170) + 1000
    graph, steps = tuned(graph_of(norm, x.shape))
    exact = x.astype(np.float64)
    exact = (exact - exact.mean((2, 3), keepdims=True)) / np.sqrt(exact.var((2, 3), keepdims=True) + 1e-5)
    assert "normalise_in_strips" in steps
    assert_near(run(graph, x), exact * drawn(2)[:, None, None] + (drawn(2) + 1)[:, None, None], 1e-3)


@pytest.mark.parametrize("shape", [(1, 1, 5), (2, 3, 5), (7, 2, 5)])
def test_joined_lstms_take_any_length_and_batch(shape):
    graph = graph_of(three_lstms, ("steps", "batch", 5))
    joined = tuned(graph)[0]
    assert joined.op_counts()["LSTM"] == 1
    assert_near(run(joined, drawn(*shape)), run(graph, drawn(*shape)), 1e-5)


def state_of_the_top(x):
    return x.builder.concat(lstm(lstm(x, 8)[0].squeeze(1), 16)[1:], 0)


def state_of_the_bottom(x):
    every, _, cell = lstm(x, 8)
    return lstm(every.squeeze(1), 8)[1] + cell


def skipping(x):
    below = lstm(x, 8)[0].squeeze(1)
    return lstm(below, 8)[0].squeeze(1) + below


def reversed_top(x):
    return lstm(lstm(x, 8)[0].squeeze(1), 8, direction="reverse")[0]


@pytest.mark.parametrize(
    ("network", "left"), [(state_of_the_top, 1), (state_of_the_bottom, 2), (skipping, 2), (reversed_top, 2)]
)
def test_lstms_are_joined_only_if_nothing_else_needs_the_lower_one(network, left):
    graph, x = graph_of(lambda x: network(finite(x)), (6, 2, 5)), drawn(6, 2, 5)
    result = tuned(graph)[0]
    assert result.op_counts()["LSTM"] == left
    assert_near(run(result, x), run(graph, x), 1e-5)


SUMS = {
    "product": lambda x: x.move_axis(1, -1) @ drawn(128, 16, fan_in=128),
    "1x1": lambda x: conv(x, 12, 1, stride=2),
    "3x3": lambda x: conv(x, 12, rate=2),
    "5x5": lambda x: conv(x, 3, 5),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_precise_sum_is_right_and_is_expected_to_err_less(name):
    graph, x = graph_of(SUMS[name], ("n", 128, "h", "w")), drawn(2, 128, 9, 10)
    names, want = {node.y.name for node in half_nodes(graph)}, run(graph, x)
    precise = to_half(graph, precise=names)
    assert precise.op_counts() != to_half(graph).op_counts()
    assert_near(run(precise, x), want, 2e-3)
    errors = [np.std(run(simulate_half(graph, precise=chosen), x) - want) for chosen in (names, ())]
    assert errors[0] < 0.8 * errors[1]
    matrices = [tensor for tensor in to_model(precise).graph.initializer if len(tensor.dims) > 1]
    assert {tensor.data_type for tensor in matrices} == {onnx.TensorProto.FLOAT16}


def test_precise_sums_come_before_islands(tmp_path):
    graph, x = graph_of(lambda x: conv(x, 16), (1, 512, 16, 16)), drawn(1, 512, 16, 16)
    trials = Trials([Sample({"x": x}, {"y": run(graph, x)}, {})], Criteria(Tolerance(1e-3, 1e-3, 0, 0)), tmp_path)
    halved = fp16.halve(graph, trials)
    assert halved.error > BUDGET
    assert (halved.lowered_layers, halved.graph.op_counts()["MatMul"]) == (1, 1)
