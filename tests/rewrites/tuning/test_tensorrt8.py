"""The tuning steps for TensorRT 8 leave alone what they do not fit. test_exactness.py checks their values."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from rewrites import driver, tuning
from rewrites.ir.serialise import to_model
from tests.rewrites.layers import conv, drawn, graph_of, lstm, run
from tests.rewrites.tuning.networks import STEPS, stacked
from tests.rewrites.tuning.test_tuning import reversed_top, skipping

LEFT = {
    "small window": (lambda x: conv(x, 16), (1, 3, 128, 128)),
    "strided stem": (lambda x: conv(x, 16, 7, 2), (1, 3, 256, 256)),
    "open size": (lambda x: conv(x, 3, 9), (1, 16, "h", "w")),
    "wide head": (lambda x: conv(x, 16), (1, 16, 128, 128)),
    "one layer": (lambda x: lstm(x, 8)[0], STEPS),
    "unequal units": (lambda x: lstm(lstm(x, 8)[0].squeeze(1), 16)[0], STEPS),
    "more features than units": (lambda x: stacked(x)[0], (6, 3, 9)),
    "open length": (lambda x: stacked(x)[0], ("steps", 3, 5)),
    "reversed": (reversed_top, STEPS),
    "lower layer is read": (skipping, STEPS),
    "huge bias": (lambda x: (x.cast(np.float16) @ drawn(8, 4)).cast(np.float32) + drawn(4) * 1e6, (2, 8)),
}


@pytest.mark.parametrize("name", LEFT)
def test_a_layer_stays_as_it_is(name):
    records = driver.run(graph_of(*LEFT[name]), tuning.TENSORRT_8).records
    assert [record.name for record in records if record.applied or record.rolled_back] == []


def test_a_loop_stores_no_steps_that_nothing_reads():
    graph = graph_of(lambda x: stacked(x)[0].squeeze(1).gather(-1), STEPS)
    (loop,) = (node for node in driver.run(graph, tuning.TENSORRT_8).graph.walk() if node.op in ("Loop", "LSTM"))
    assert (loop.op, len(loop.outputs)) == ("Loop", 2)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("step", [0, 3, 5])
def test_a_loop_has_nan_only_where_the_layers_have(value, step):
    graph, x = graph_of(lambda x: stacked(x, 3)[0], STEPS), drawn(*STEPS)
    x[step, 1, 2] = value
    model = to_model(graph)
    for node in (node for node in model.graph.node if node.op_type == "LSTM"):
        del node.output[1:]
    (want,) = ReferenceEvaluator(model).run(None, {"x": x})
    assert np.isnan(want).sum() == np.isnan(value) * (6 - step) * 8
    np.testing.assert_allclose(run(driver.run(graph, tuning.TENSORRT_8).graph, x), want, atol=1e-5)


def test_channels_first_gets_no_transpose():
    graph = graph_of(lambda x: conv(conv(x, 16, 5), 3), (1, 3, 128, 128))
    counts = driver.run(
        graph, tuning.steps_for(is_rtx=False, is_tensorrt_8=True, may_transpose=False)
    ).graph.op_counts()
    assert ("Slice" in counts, "Transpose" in counts) == (True, False)
