"""The default rewrites never change a graph's values, and the driver catches one that does."""

import json
import os

import numpy as np
import onnx
import pytest

import migrate
import rewrites
from rewrites import driver, order
from rewrites.ir.retrace import load
from rewrites.ir.serialise import to_model
from rewrites.verify import run_model
from tests.helpers import graph_def, small_cnn
from tests.pipeline.graphs import assert_same, noise, run_onnx
from tests.rewrites.random_graphs import RandomGraph

GRAPHS = int(os.environ.get("TRT_MIGRATE_RANDOM_GRAPHS", 250))


def rewrite_unchecked(seed, equal):
    """The names of the rewrites that applied. The driver has no check here, so it cannot hide a wrong one."""
    drawn = RandomGraph(seed, equal)
    before, feeds = drawn.model(), drawn.feeds()
    result = driver.run(load(before), order.DEFAULT)
    where = f"RandomGraph({seed}, {equal}), after {[record.name for record in result.records if record.applied]}"
    assert not [record for record in result.records if record.rolled_back], where
    for got, want in zip(run_model(to_model(result.graph), feeds), run_model(before, feeds), strict=True):
        for a, b in zip(got, want, strict=True):
            assert_same(a, b, 2e-5, where)
    return {record.name for record in result.records if record.applied}


@pytest.mark.parametrize("equal", [False, True], ids=["distinct sizes", "equal sizes"])
def test_random_graphs_keep_their_values(equal):
    applied = set().union(*(rewrite_unchecked(seed, equal) for seed in range(GRAPHS)))
    assert {"choose_layout", "merge_transposes", "merge_reshapes", "fold_into_producer"} <= applied


@driver.rewrite("Relu")
def forget_relu(node):
    return node.x


@driver.rewrite("MatMul", "Gemm")
def trip_over_products(node):
    raise IndexError("a slip")


def test_the_random_graphs_would_show_a_wrong_rewrite(monkeypatch):
    monkeypatch.setattr(order, "DEFAULT", [*order.DEFAULT, forget_relu])
    with pytest.raises(AssertionError, match="forget_relu"):
        [rewrite_unchecked(seed, False) for seed in range(GRAPHS)]


@pytest.fixture
def with_wrong_rewrites():
    right = list(order.DEFAULT)
    order.DEFAULT[3:3] = [forget_relu, trip_over_products]
    yield
    order.DEFAULT[:] = right


@pytest.mark.usefixtures("with_wrong_rewrites")
def test_a_wrong_rewrite_is_caught_named_and_rolled_back(tmp_path):
    result = migrate.convert(graph_def(small_cnn), tmp_path / "out", build=False)
    records = {record["name"]: record for record in json.loads(result.to_json())["rewrites"]}
    assert "it changed the values: scores" in records["forget_relu"]["rolled_back"]
    assert "a slip" in records["trip_over_products"]["rolled_back"]
    assert sum(bool(record["rolled_back"]) for record in records.values()) == 2
    assert any(record["applied"] for record in records.values())
    assert any("forget_relu was rolled back" in warning for warning in result.warnings)
    assert "Relu" in [node.op_type for node in onnx.load(result.onnx_path).graph.node]
    assert run_onnx(result.onnx_path, image=noise(1, 6, 8, 3))["scores"].shape == (1, 7)


SANDWICH = """<ir_version: 8, opset_import: ["" : 17]> g (float[N, 3, 5] x) => (float[N, 3, 5] y) {
    a = Transpose<perm = [2, 0, 1]>(x)
    b = Relu(a)
    y = Transpose<perm = [1, 2, 0]>(b)
}"""


@pytest.mark.usefixtures("with_wrong_rewrites")
def test_the_rewrites_work_alone():
    model = onnx.parser.parse_model(SANDWICH)
    untouched = model.SerializeToString()
    after, records = rewrites.optimise(model, [{"x": noise(2, 3, 5)}])
    assert "Relu" in [node.op_type for node in after.graph.node]
    assert [record.name for record in records if record.rolled_back] == ["forget_relu"]
    assert model.SerializeToString() == untouched
    np.testing.assert_array_equal(run_model(after, [{"x": noise(4, 3, 5)}])[0][0], noise(4, 3, 5).clip(0))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [([], "at least one feed"), ([{"z": noise(2, 3, 5)}], "cannot run the model on these feeds")],
)
def test_feeds_that_check_nothing_are_refused(feeds, message):
    with pytest.raises(ValueError, match=message):
        rewrites.optimise(onnx.parser.parse_model(SANDWICH), feeds)
