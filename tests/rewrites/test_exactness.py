"""Every rewrite holds for NaN, infinity, empty tensors and sizes that no sample has, or says why it stays away.

A new rewrite needs a network here: `test_every_rewrite_has_a_network` fails until it has one.
"""

import functools

import numpy as np
import pytest

from migrate.pipeline.sigmoids import spell_out_small_sigmoids
from migrate.targets import Target
from migrate.validation.compare import Sample
from rewrites import driver, order, tuning
from rewrites.fuse.matching import Window
from rewrites.ir.serialise import to_model
from rewrites.precision.half import to_half
from rewrites.targets.chains import break_gather_chains
from rewrites.targets.fitting import fit
from rewrites.tuning.recurrent import drop_nan_marks
from rewrites.verify import run_model, same_outputs
from tests.pipeline.graphs import assert_same, spoiled
from tests.rewrites.layers import NETWORKS, conv, dense, drawn, finite, graph_of, lstm, narrow, norm, relu6
from tests.rewrites.tuning.networks import FOR_TENSORRT_8

ROWS, IMAGES = ("n", 8), ("n", 4, 8, 6)
SLOPES = np.float32([0.2, 0, -0.5, 3, 0.1, 1, 0.7, -2])
SCALES = np.float32([2, 0, -0.5, 1e-3]).reshape(4, 1, 1)


def relu(x):
    return x.apply("Relu")


def logistic(x):
    return (-x).apply("Exp") + 1


def through_absolute(x):
    return relu(x) + (x - abs(x)) * 0.1


def standardised(x, axes):
    centred = x - x.reduce("Mean", axes, True)
    return centred / ((centred * centred).reduce("Mean", axes, True) + 1e-3).apply("Sqrt")


def batch_norm(x, mean, variance):
    statistics = (SCALES.ravel(), drawn(4), np.full(4, mean), np.full(4, variance))
    return x.apply("BatchNormalization", *map(x.like, statistics), epsilon=0.0)


def sandwich(x, inside):
    cells = x.move_axis(1, -1).reshape([2, 4, 2, 4, 2, 4]).transpose([2, 4, 0, 1, 3, 5]).reshape([8, 4, 4, 4])
    return inside(cells).reshape([2, 2, 2, 4, 4, 4]).transpose([2, 3, 0, 4, 1, 5]).reshape([2, 8, 8, 4])


def two_heads(x):
    def listed(width):
        heads = (conv(y, anchors * width).move_axis(1, -1) for y, anchors in ((x, 1), (relu(x), 2)))
        return x.builder.concat([y.reshape([x.size(0), 48 * y.shape[3] // width, width]) for y in heads], 1)

    return x.builder.concat([listed(4), listed(3)], 2)


def unrolled(x, has_state=False, gate="Sigmoid"):
    """The first two rows of x[7, n, 3] can be the state."""
    w, steps = x.like(drawn(6, 12)), []
    h, c = (x.gather(0), x.gather(1)) if has_state else [x.builder.full([x.size(1), 3], 0.5, x.dtype)] * 2
    for time in range(2, 7):
        i, g, f, o = (x.builder.concat([x.gather(time), h], 1) @ w).split([3] * 4, 1)
        c = c * f.apply(gate) + i.apply(gate) * g.apply("Tanh")
        steps.append(h := c.apply("Tanh") * o.apply(gate))
    return x.builder.stack([*steps, c])


def projected(x):
    w, h = x.like(drawn(6, 3)), x.gather(0)
    for time in range(1, 7):
        h = (x.builder.concat([x.gather(time), h], 1) @ w).apply("Tanh")
    return h


def attention(x):
    weights = (dense(x, 3) @ x.transpose([0, 2, 1]) + drawn(5, 1)).apply("Softmax", axis=1)
    return weights.transpose([0, 2, 1]) @ x


def lookups(x):
    index, table = x.builder.constant([0]), (x > 0).cast(np.int32)
    for row in range(8):
        index = table.gather(row).gather(index)
    return index


def computed_padding(x):
    amounts = x.builder.vector([0, x.size(0), 1, 0]).reshape([2, 2]).transpose([1, 0])
    return x.apply("Pad", (amounts * np.int64([[1, 2], [2, 1]])).reshape([4]))


def emptied(x):
    """Two rows are cut off, which leaves none of two."""
    rest = x.slice(0, 2)
    return rest.unsqueeze(1).reshape([rest.size(0), x.size(1) * 2, 3])


def enlarged(x, size):
    pad = (size - 1) // 2
    return x.apply("ConvTranspose", x.like(drawn(4, 4, size, size)), strides=[2, 2], pads=[pad] * 4)


def unpadded(x):
    return Window(x, drawn(3, 4, 2, 2), drawn(3), [1, 1], [1, 1], [0] * 4, 1).convolve()


def bordered(x):
    return x.pad([(0, 0), (0, 0), (1, 1), (0, 1)])


def pooled(x):
    return bordered(x).apply("MaxPool", kernel_shape=[2, 2])


APPLIES = {
    "heads": (two_heads, IMAGES, "merge_heads"),
    "clip": (lambda x: x.maximum(0).minimum(0.5), ROWS, "fuse_clip"),
    "idle relu": (lambda x: relu(relu6(x)), ROWS, "drop_idle_relu"),
    "where that keeps NaN": (lambda x: (x < 0).where(0, x), ROWS, "fuse_leaky_relu"),
    "where of finite numbers": (lambda x: ((y := dense(finite(x))) > 0).where(y, 0), ROWS, "fuse_leaky_relu"),
    "leaky where": (lambda x: (x > 0).where(x, x * 0.2), ROWS, "fuse_leaky_relu"),
    "negative slope": (lambda x: x.maximum(x * -0.3), ROWS, "fuse_leaky_relu"),
    "slopes": (lambda x: relu(x) - relu(-x) * SLOPES, ROWS, "fuse_leaky_relu"),
    "absolute of bounded numbers": (lambda x: through_absolute(dense(relu6(x))), ROWS, "fuse_leaky_relu"),
    "swish": (lambda x: x / logistic(x), ROWS, "fuse_gates"),
    "sigmoid": (lambda x: 1 / logistic(x), ROWS, "fuse_gates"),
    "hard swish": (lambda x: x * relu6(x + 3) / 6, ROWS, "fuse_gates"),
    "gelu": (lambda x: x * 0.5 * (1 - (-x / 2**0.5).apply("Erf")), ROWS, "fuse_gates"),
    "layer norm": (lambda x: standardised(x, [1]) * SLOPES + 1, ROWS, "fuse_norm"),
    "instance norm": (lambda x: standardised(x, [2, 3]) * SCALES, IMAGES, "fuse_norm"),
    "batch norm": (lambda x: batch_norm(conv(x, 4), 0.5, 2), IMAGES, "spell_out_batch_norm"),
    "scales after": (lambda x: relu(conv(x, 4) * SCALES - 1), IMAGES, "fold_into_producer"),
    "shared layer": (lambda x: dense(y := dense(x, 8), 8) * SLOPES + y * -2, ROWS, "fold_into_producer"),
    "scales before": (lambda x: conv(x * (SCALES - 1) + 3, 5), IMAGES, "fold_into_consumer"),
    "depthwise": (lambda x: conv(x, 4, 1, groups=4), IMAGES, "spell_out_channel_scale"),
    "chain": (lambda x: relu(conv(conv(relu6(x), 4), 3, 1)), IMAGES, "merge_chained"),
    "pad": (lambda x: unpadded(bordered(x)), IMAGES, "fold_pad"),
    "crop": (lambda x: relu(conv(x, 3)).slice(2, 1, -1), IMAGES, "fold_crop"),
    "atrous": (
        lambda x: sandwich(x, lambda y: conv(y.move_axis(-1, 1), 4).move_axis(1, -1)),
        (2, 4, 8, 8),
        "dilate_convolutions",
    ),
    "blocks": (
        lambda x: x.reshape([-1, 2, 2, 1, 8, 6]).transpose([0, 3, 4, 1, 5, 2]).reshape([-1, 1, 16, 12]),
        IMAGES,
        "recognise_block_moves",
    ),
    "rows": (
        lambda x: (x.reshape([-1, 6]) @ drawn(6, 5)).reshape([x.size(0), 4, 8, 5]),
        IMAGES,
        "drop_flattening",
    ),
    "flatten": (lambda x: dense(conv(x, 2).move_axis(1, -1).reshape([-1, 96])), IMAGES, "fold_flatten_order"),
    "attention": (attention, ("n", 5, 3), "straighten_attention"),
    "lstm": (unrolled, (7, "n", 3), "fuse_lstm"),
    "lstm with state": (lambda x: unrolled(x, True, "HardSigmoid"), (7, "n", 3), "fuse_lstm"),
    "projection": (projected, (7, "n", 3), "hoist_input_projection"),
    "pieces": (lambda x: x.builder.stack([x.gather(i, 1) for i in (3, 2, 1, 0)], 1), IMAGES, "join_pieces"),
    "transposes": (lambda x: x.move_axis(1, -1).move_axis(1, -1), IMAGES, "merge_transposes"),
    "layout": (lambda x: conv(relu(conv(x, 4).move_axis(1, -1)).move_axis(-1, 1), 4), IMAGES, "choose_layout"),
    "unit axis": (lambda x: x.slice(0, 2).move_axis(1, -1), ("n", 1, 8), "reshape_instead_of_transpose"),
    "reshapes": (lambda x: x.slice(0, 2).unsqueeze(0).unsqueeze(-1).squeeze(0), ROWS, "merge_reshapes"),
    "computed padding": (computed_padding, ROWS, "flatten_shape_tensors"),
}
"""A network, its input's shape, and the rewrite that must apply."""
SKIPS = {
    "where that removes NaN": (lambda x: (x > 0).where(x, 0), ROWS, "another value for nan"),
    "slope of zero": (lambda x: x.maximum(x * 0), ROWS, "another value for inf"),
    "absolute": (through_absolute, ROWS, "another value for inf"),
    "signed zero": (lambda x: 1 / (relu(x) - relu(-x) * SLOPES), ROWS, "zero of the other sign"),
    "large factor": (lambda x: (-x * 30).apply("Exp") / logistic(x * 30), ROWS, "digits of small values"),
    "logarithm": (lambda x: (1 / logistic(x * 9)).apply("Log"), ROWS, "digits of small values"),
    "huge scale": (lambda x: (x * 1e-30) @ (drawn(8, 4) * 1e20) * 1e20, ROWS, "would not be finite"),
    "far from zero": (lambda x: unpadded(relu(x + 1e6) - 1e6), IMAGES, "lose their digits"),
    "chain": (lambda x: relu(conv(conv(x, 4), 3, 1)), IMAGES, "an infinite input"),
    "swapped blocks": (lambda x: sandwich(x, lambda y: y.transpose([0, 2, 1, 3])), (2, 4, 8, 8), "blocks alike"),
    "empty": (emptied, ("n", "m", 6), "can be empty"),
}
"""A network, its input's shape, and the reason why a rewrite leaves it alone."""
LARGE = (1, 4, 128, 128)
TUNED = {
    **{name: (*case, True) for name, case in NETWORKS.items()},
    "stem in blocks": (lambda x: conv(finite(x), 40), LARGE, "convolve_in_blocks", False),
    "before a norm": (lambda x: norm(conv(x, 40)), LARGE, "convolve_in_blocks", False),
    "subpixels": (lambda x: enlarged(x, 4), LARGE, "convolve_into_subpixels", False),
    "product": (lambda x: conv(x, 128), (1, 128, 7, 9), "multiply_instead_of_convolving", False),
    "activation": (lambda x: relu(conv(x, 4).move_axis(1, -1)), IMAGES, "activate_before_transposing", False),
    **FOR_TENSORRT_8,
    **{  # ONNX Runtime's LSTM loses NaN. test_tensorrt8.py has another reference for that.
        name: (lambda x, network=network: network(finite(x)), shape, step, half)
        for name, (network, shape, step, half) in FOR_TENSORRT_8.items()
        if step == "run_layers_in_one_loop"
    },
    "pixels": (lambda x: conv(x, 5, 1), IMAGES, "multiply_pixels", False),
}
"""The same as APPLIES, and whether the network is in fp16."""
NOT_TUNED = {
    "stem": (lambda x: conv(x, 40), LARGE, False),
    "subpixels": (lambda x: enlarged(x, 3), LARGE, False),
    "run": (narrow, (1, 3, 480, 640), True),
    "stack": (lambda x: lstm(lstm(x, 8)[0].squeeze(1), 8)[0], (6, 2, 5), False),
}
STEPS = {
    "multiply_pixels": tuning.AS_PRODUCTS,
    "activate_before_transposing": tuning.AS_PRODUCTS[3:],
    **{case[2]: tuning.TENSORRT_8 for case in FOR_TENSORRT_8.values()},
}


@functools.cache
def feeds(shape):
    """Open axes take several sizes. A large image gets one feed, with a NaN and an infinity."""
    sizes = [tuple(n if isinstance(size, str) else size for size in shape) for n in (2, 3, 5)]
    found = [x for own in dict.fromkeys(sizes) for x in (drawn(*own), *spoiled(drawn(*own)))]
    return [{"x": x} for x in (found if found[0].size < 10_000 else found[-1:])]


def rewritten(network, shape, steps, half=False):
    """The records, once the values are shown to be the same. The driver has no check, so it hides no fault."""
    graph = to_half(graph_of(network, shape)) if half else graph_of(network, shape)
    result = driver.run(graph, steps)
    assert not [record for record in result.records if record.rolled_back]
    for (got,), (want,) in zip(*(run_model(to_model(g), feeds(shape)) for g in (result.graph, graph)), strict=True):
        assert_same(got, want, 5e-3 if half else 2e-5)
    return result.records


def applied(records):
    return {record.name for record in records if record.applied}


def reasons(records):
    return "\n".join(reason for record in records for reason in record.skipped)


@pytest.mark.parametrize("name", APPLIES)
def test_an_exact_rewrite_applies(name):
    network, shape, rewrite = APPLIES[name]
    assert rewrite in applied(rewritten(network, shape, order.DEFAULT))


def test_breaking_a_chain_of_lookups_is_exact():
    assert applied(rewritten(lookups, (8, 2), [break_gather_chains]))


@pytest.mark.parametrize("name", SKIPS)
def test_an_inexact_rewrite_says_why_it_stays_away(name):
    network, shape, reason = SKIPS[name]
    assert reason in reasons(rewritten(network, shape, order.DEFAULT))


@pytest.mark.parametrize("name", TUNED)
def test_an_exact_tuning_step_applies(name):
    network, shape, step, half = TUNED[name]
    assert step in applied(rewritten(network, shape, STEPS.get(step, tuning.TUNING), half))


@pytest.mark.parametrize("name", NOT_TUNED)
def test_zero_weights_are_not_added_where_they_would_spread_nan(name):
    network, shape, half = NOT_TUNED[name]
    assert "zero weights would spread" in reasons(rewritten(network, shape, tuning.TUNING, half))


def test_every_rewrite_has_a_network():
    covered = {case[2] for case in (*APPLIES.values(), *TUNED.values())} | {"drop_nan_marks"}
    assert {step.name for step in (*order.DEFAULT, *tuning.TUNING, *tuning.AS_PRODUCTS, *tuning.TENSORRT_8)} <= covered


@pytest.mark.parametrize("half", [False, True])
def test_an_lstm_loses_only_the_marks_that_onnx_runtime_needs(half):
    """ONNX Runtime cannot show that NaN survives this. test_on_gpu.py does."""
    marked = driver.run(graph_of(lambda x: unrolled(x).apply("Tanh"), (7, 2, 3)), order.DEFAULT).graph
    assert "Where" in marked.op_counts()
    counts = driver.run(to_half(marked) if half else marked, [drop_nan_marks]).graph.op_counts()
    assert ("LSTM" in counts, {"Where", "IsNaN", "CumSum"} & set(counts)) == (True, set())


@pytest.mark.parametrize(("target", "half", "stay"), [("8.5", True, False), ("8.5", False, True), ("10.3", True, True)])
def test_tensorrt_8_gets_no_marks_beside_an_fp16_lstm(target, half, stay):
    marked = driver.run(graph_of(lambda x: unrolled(x).apply("Tanh"), (7, 2, 3)), order.DEFAULT).graph
    counts = fit(to_half(marked) if half else marked, Target.parse(target))[0].op_counts()
    assert ("LSTM" in counts, "Where" in counts) == (True, stay)


def test_a_models_own_nan_after_an_lstm_stays():
    def network(x):
        late = (x @ drawn(3, 4)).apply("IsNaN").cast(np.int32).cumsum(0) > 0
        return late.where(np.nan, lstm(x, 4)[0].squeeze(1))

    assert "Where" in driver.run(graph_of(network, (7, 2, 3)), [drop_nan_marks]).graph.op_counts()


@pytest.mark.parametrize(("high", "folds"), [(6, True), (-1, False)])
def test_zero_padding_is_dropped_before_a_maximum_only_if_no_value_is_negative(high, folds):
    graph = graph_of(lambda x: pooled(x.apply("Clip", x.like(0), x.like(high))), IMAGES)
    assert ("Pad" not in driver.run(graph, order.DEFAULT).graph.op_counts()) == folds


@pytest.mark.parametrize(("mean", "variance"), [(0.5, 0), (1e6, 3)])
def test_a_batch_norm_centres_first_where_that_matters(mean, variance):
    graph = driver.run(graph_of(lambda x: batch_norm(x, mean, variance), IMAGES), order.DEFAULT).graph
    x = drawn(2, 4, 8, 6) + np.float32(mean)
    with np.errstate(all="ignore"):
        want = (x - mean) * (SCALES / np.sqrt(variance)) + drawn(4).reshape(4, 1, 1)
    assert_same(run_model(to_model(graph), [{"x": x}])[0][0], want, 2e-5)


def test_the_logarithm_of_a_sigmoid_keeps_its_digits_beyond_the_samples():
    graph = graph_of(lambda x: x.apply("Sigmoid").reshape([-1]).apply("Log"), (1, 2))
    spell_out_small_sigmoids(graph, [Sample({"x": drawn(1, 2)}, {"y": np.float32([-1, -1])}, {})])
    ((y,),) = run_model(to_model(driver.run(graph, order.DEFAULT).graph), [{"x": np.float32([[-20, -40]])}])
    np.testing.assert_allclose(y, [-20, -40], rtol=1e-5)


def test_a_mask_does_not_hide_an_error_from_the_check():
    right, wrong = (graph_of(lambda x, k=k: (x > 0).where(x * k, -1e9), (4, 8)) for k in (2, 3))
    check = same_outputs(to_model(right), [{"x": drawn(4, 8)}], 1e-3, 1e-4)
    assert (check(right), "differs" in check(wrong)) == (None, True)
