"""Each workaround for TensorRT-RTX 1.6 applies where it must, keeps the values, and leaves other graphs alone."""

import numpy as np
import onnx
import pytest

from rewrites.ir.serialise import to_model
from rewrites.targets.rtx import workarounds
from tests.rewrites.layers import conv, deconv, dense, drawn, graph_of, run
from tests.rewrites.targets.faults import FAULTS, IMAGE, relu, scale, spread


@pytest.mark.parametrize("name", FAULTS)
def test_a_workaround_applies_and_keeps_the_values(name):
    fault = FAULTS[name]
    source = fault.graph()
    before = to_model(source)
    graph, records = workarounds(source)
    assert fault.workaround in [record.name for record in records]
    assert to_model(source) == before
    onnx.checker.check_model(to_model(graph), full_check=True)
    fault.assert_right(fault.on_cpu(graph))


@pytest.mark.parametrize(
    "network",
    [
        lambda x: relu(x * scale() + scale()),
        lambda x: relu(x * 2),
        lambda x: relu(x * x),
        lambda x: conv(x * x.apply("Sigmoid"), 8),
        lambda x: conv(relu(deconv(x)), 8),
        lambda x: spread(x, 1, [4, 4], [2, 2], group=64, pads=[1, 1, 1, 1]),
        lambda x: dense(dense(x, 3), 16),
    ],
    ids=["scale and shift", "scalar", "square", "swish", "no cast", "upsampling", "one short product"],
)
def test_an_unaffected_graph_is_returned_as_it_is(network):
    source = graph_of(network, ["n", *IMAGE[0][1:]])
    graph, records = workarounds(source)
    assert graph is source
    assert records == []


def test_a_sign_is_guarded_through_scalars_and_sums_of_products():
    source = graph_of(lambda x: relu((x * scale() + x * drawn(24)).transpose([0, 2, 3, 1]) / 2 + 1), IMAGE[0])
    assert [(record.name, record.applied) for record in workarounds(source)[1]] == [("keep_product_sign", 1)]


def test_the_zeros_that_guard_a_sign_change_no_bit():
    source = graph_of(lambda x: 1 / (x * np.float32([1, -1, 2, -2, 3])).minimum(np.inf), (2, 5))
    x = np.float32([[0, 0, -0.0, 1e-30, np.inf], [-np.inf, 1, -1, -0.0, 5]])
    graph, records = workarounds(source)
    assert records
    assert run(graph, x).tobytes() == run(source, x).tobytes()
