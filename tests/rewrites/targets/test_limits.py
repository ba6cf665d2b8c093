"""What a classic TensorRT's parser or builder lacks is rewritten with the same values, or named."""

import numpy as np
import onnx
import pytest

from migrate.errors import ConversionError
from migrate.pipeline.targeting import rewritten
from migrate.targets import RTX, Target
from migrate.validation.cpu import CpuSession
from rewrites.ir.serialise import to_model
from rewrites.precision.half import to_half
from rewrites.simplify.shapes import shape_tensors
from tests.rewrites.layers import assert_near, conv, dense, drawn, graph_of, lstm, norm, run
from tests.rewrites.targets.limits import LIMITS, Limit, heads, ranked


def fitted(graph, target):
    return rewritten(graph, Target.parse(target), pytest.fail)[0]


def nodes(graph, op):
    return [node for node in graph.walk() if node.op == op]


@pytest.mark.parametrize(("name", "target"), [(n, t) for n, limit in LIMITS.items() for t in limit.targets.split()])
def test_the_rewrite_keeps_the_values(name, target):
    limit = LIMITS[name]
    graph, records = rewritten(limit.graph(), Target.parse(target), pytest.fail)
    assert limit.rewrite in [record.name for record in records]
    onnx.checker.check_model(to_model(graph), full_check=True)
    for sample in limit.samples():
        np.testing.assert_allclose(run(graph, sample["x"]), run(limit.graph(), sample["x"]), 1e-6, 1e-6, strict=True)


@pytest.mark.parametrize("name", ["recurrent", "nested"])
def test_no_loop_reads_its_counter_on_8_5(name):
    graph = fitted(LIMITS[name].graph(), "8.5")
    counters = {loop.attrs["body"].inputs[0] for loop in nodes(graph, "Loop")}
    assert counters
    assert counters.isdisjoint(x for node in graph.walk() for x in node.inputs)


def test_the_data_read_no_boolean_that_decides_a_shape():
    graph = fitted(LIMITS["by_aspect"].graph(), "8.5")
    booleans = {x for x in shape_tensors(graph) if x.dtype == bool}
    assert booleans
    assert {reader.y for x in booleans for reader in x.outputs} <= shape_tensors(graph)


def test_no_column_is_read_from_a_concat():
    graph = fitted(LIMITS["column"].graph(), "8.5")
    pending, before = [nodes(graph, "TopK")[0]], set()
    while pending:
        before.add((node := pending.pop()).op)
        pending += [x.node for x in node.inputs if x.node is not None]
    assert "ReduceMin" in before
    assert before.isdisjoint({"Concat", "ReduceMax"})


def test_infinity_is_found_where_its_constant_is_read_as_1e38():
    model, x = to_model(fitted(graph_of(lambda x: abs(x).eq(np.inf), (4,)), "8.5")), [np.inf, -np.inf, np.nan, 1e30]
    for tensor in model.graph.initializer:
        if np.isinf(values := onnx.numpy_helper.to_array(tensor)).any():
            tensor.CopyFrom(onnx.numpy_helper.from_array(values.clip(-1e38, 1e38), tensor.name))
    (found,) = CpuSession(model.SerializeToString()).run({"x": np.float32(x)}).values()
    assert found.tolist() == [True, True, False, False]


def test_a_detector_is_compiled_in_one_piece_after_its_fp16_heads():
    graph = fitted(LIMITS["heads"].graph(), "8.5")
    assert [node.x.node.x.node.op for node in nodes(graph, "AveragePool")] == ["Concat"]
    assert not nodes(graph, "Clip")


def test_a_graph_without_fp16_keeps_its_clip():
    graph = fitted(graph_of(lambda x: heads(x, np.float32), (2, 4, 3, 3)), "8.5")
    assert nodes(graph, "Clip")
    assert not nodes(graph, "AveragePool")


def test_padding_is_not_ranked_above_minus_infinity():
    graph, x = fitted(LIMITS["top_k"].graph(), "8.5"), np.array([[-np.inf, 1, -np.inf], [3, 2, 1]], np.float32)
    assert [node.inputs[1].ints() for node in nodes(graph, "TopK")] == [[6]]
    np.testing.assert_array_equal(run(graph, x), [[11, -np.inf, -np.inf], [3, 12, 21]])


def test_a_sort_of_a_long_open_axis_takes_several_rounds():
    limit = Limit(lambda x: x.top_k(x.size(1))[0], [(1, 5), (1, 4000)], "", "")
    graph = fitted(limit.graph(), "8.5")
    assert [node.inputs[1].ints() for node in nodes(graph, "TopK")] == [[3840], [160]]
    for sample in limit.samples():
        np.testing.assert_array_equal(run(graph, sample["x"]), -np.sort(-sample["x"]))


def test_k_without_a_range_is_refused():
    with pytest.raises(ConversionError, match=r"TopK at .*computed at run time"):
        fitted(graph_of(ranked, (2, "n")), "8.5")


def test_two_to_the_31_does_not_fit():
    with pytest.raises(ConversionError, match="does not fit 32 bits"):
        fitted(graph_of(lambda x: x.cast(np.int64) < 2**31, (3,)), "8.5")


def test_without_a_target_a_graph_that_suits_tensorrt_10_is_untouched():
    graph = LIMITS["recurrent"].graph()
    assert rewritten(graph, RTX, pytest.fail)[0] is graph


def test_without_a_target_what_tensorrt_10_lacks_is_kept_and_named():
    def network(x):
        x.builder.label = "determinant"
        return x.apply("Pad", x.builder.vector([0, -1, 0, 0])).apply("Det")

    warnings = []
    graph, _ = rewritten(graph_of(network, (3, 4)), RTX, warnings.append)
    assert graph.op_counts() == {"Slice": 1, "Det": 1}
    assert len(warnings) == 1
    assert "TensorRT 10 cannot take this model" in warnings[0]
    assert "Det at 'determinant'" in warnings[0]


@pytest.mark.parametrize("target", ["8.2", "8.5"])
def test_statistics_and_carried_integers_stay_fp32_in_an_fp16_graph(target):
    def network(x):
        y = (x @ drawn(8, 8)).apply("LayerNormalization", x.like(drawn(8)))
        return (y > 0).cast(np.int32).cumsum(1, reverse=1).apply("ArgMax", axis=1)

    graph = fitted(to_half(graph_of(network, (2, 8))), target)
    assert [node.y.dtype for node in nodes(graph, "MatMul")] == [np.float16]
    for op in ("ReduceMean", "Sqrt", "CumSum", "ArgMax"):
        assert {node.x.dtype.name for node in nodes(graph, op)} == {"float32"}


def fitted_alike(graph, shape, target="8.5"):
    want, result = run(graph, drawn(*shape)), fitted(graph, target)
    assert_near(run(result, drawn(*shape)), want, 2e-3)
    return result


@pytest.mark.parametrize(("target", "ranks"), [("8.5", [4]), ("10.3", [2])])
def test_the_mean_of_a_small_image_keeps_its_axes(target, ranks):
    graph = fitted_alike(graph_of(lambda x: dense(x.reduce("Mean", [2, 3])), ("n", 8, 5, 6)), (3, 8, 5, 6), target)
    assert [node.y.rank for node in nodes(graph, "ReduceMean")] == ranks


def test_a_gate_reads_the_mean_without_a_reshape():
    graph = graph_of(lambda x: x * conv(x.reduce("Mean", [2, 3]).reshape([2, 8, 1, 1]), 8, 1), (2, 8, 5, 6))
    assert fitted_alike(graph, (2, 8, 5, 6)).op_counts() == {"ReduceMean": 1, "Conv": 1, "Mul": 1}


def test_the_mean_of_a_large_image_drops_its_axes():
    graph = fitted(graph_of(lambda x: x.reduce("Mean", [2, 3]), (1, 8, 200, 200)), "8.5")
    assert graph.op_counts() == {"ReduceMean": 1}


def test_an_fp16_instance_norm_stays_one_node_in_fp32():
    graph = fitted_alike(to_half(graph_of(lambda x: conv(norm(conv(x, 8)), 8), (2, 4, 6, 6))), (2, 4, 6, 6))
    (node,) = nodes(graph, "InstanceNormalization")
    assert {x.dtype.name for x in node.inputs} == {"float32"}


@pytest.mark.parametrize(("ending", "cuts"), [(lambda y: y.apply("Softmax"), 1), (lambda y: y, 0)])
def test_fp32_nodes_are_cut_off_from_an_fp16_lstm(ending, cuts):
    def network(x):
        return ending((lstm(x.cast(np.float16), 8)[0].squeeze(1) @ drawn(8, 4)).cast(np.float32))

    assert len(nodes(fitted_alike(graph_of(network, ("steps", 3, 5)), (6, 3, 5)), "AveragePool")) == cuts
