"""What the tuned and the fp16 graphs take for granted about TensorRT, with engines that really run."""

import numpy as np
import pytest

pytest.importorskip("onnx_graphsurgeon")
pytest.importorskip("onnxruntime")

from migrate.bundle.report import TensorSpec
from migrate.runtime.backends.installed import backend
from migrate.runtime.backends.interface import BuildRequest
from migrate.runtime.runner import loaded
from rewrites import driver, tuning
from rewrites.ir.serialise import to_model
from rewrites.precision.half import half_nodes, simulate_half, to_half
from rewrites.precision.islands import islands
from rewrites.targets.fitting import fit
from rewrites.targets.rtx import workarounds
from tests.frontends.tensorflow.ops.trials import Trial
from tests.rewrites.layers import BIASED, CLIPPED, NETWORKS, assert_near, conv, dense, drawn, graph_of, lstm, run, tuned
from tests.rewrites.targets.faults import FAULTS
from tests.rewrites.targets.limits import LIMITS
from tests.rewrites.tuning.networks import FOR_TENSORRT_8

pytestmark = pytest.mark.gpu


def built_and_run(graph, x, folder, quick=False, poison=None):
    (path := folder / "model.onnx").write_bytes(to_model(graph).SerializeToString())
    plan = backend().build(BuildRequest(path, [TensorSpec("x", "float32", list(x.shape))], quick=quick))
    with loaded(backend(), plan) as runner:
        return runner.run({"x": x}, poison)["y"]


def on_gpu(graph, x, folder):
    return built_and_run(workarounds(graph)[0], x, folder)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_tuned_engine_keeps_its_values(tmp_path, name):
    network, shape, _ = NETWORKS[name]
    graph, x = graph_of(network, shape), drawn(*shape)
    want = run(graph, x)
    np.testing.assert_allclose(on_gpu(tuned(to_half(graph))[0], x, tmp_path), want, atol=1e-2 * np.abs(want).max())


@pytest.mark.parametrize("is_precise", [False, True])
def test_the_simulated_error_of_a_long_sum_is_the_gpus(tmp_path, is_precise):
    if not backend().target.is_rtx:
        pytest.skip("tensorrt chooses the type of its sums by timing")
    graph, x = graph_of(lambda x: conv(x, 128), (1, 128, 64, 64)), drawn(1, 128, 64, 64)
    precise, want = [node.y.name for node in half_nodes(graph)] * is_precise, run(graph, x)
    expected = np.std(run(simulate_half(graph, precise=precise), x) - want)
    assert np.std(on_gpu(to_half(graph, precise=precise), x, tmp_path) - want) == pytest.approx(expected, rel=0.3)


@pytest.mark.parametrize("island", [0, 1])
def test_a_clip_at_the_edge_of_an_island(tmp_path, island):
    def network(x):
        x = conv(conv(x, 72, 1), 72, groups=72)
        return conv(x.apply("Clip", x.like(0), x.like(1)), 16, 1)

    graph, x = graph_of(network, (1, 16, 32, 32)), drawn(1, 16, 32, 32)
    names, want = [node.y.name for node in half_nodes(graph)], run(graph, x)
    got = on_gpu(to_half(graph, names[3:] if island else names[:3]), x, tmp_path)
    np.testing.assert_allclose(got, want, atol=1e-2 * np.abs(want).max())


@pytest.mark.parametrize("is_half", [False, True])
@pytest.mark.parametrize("name", CLIPPED)
def test_a_relu6_keeps_its_upper_bound(tmp_path, name, is_half):
    graph, x = graph_of(CLIPPED[name], (1, 64, 24, 24)), 5 * drawn(1, 64, 24, 24)
    got, want = on_gpu(to_half(graph) if is_half else graph, x, tmp_path), run(graph, x)
    np.testing.assert_allclose(got, want, atol=1e-2 * np.abs(want).max())


@pytest.mark.parametrize("is_half", [False, True])
@pytest.mark.parametrize("name", BIASED)
def test_a_dense_layer_keeps_its_bias(tmp_path, name, is_half):
    graph, x = graph_of(BIASED[name], (64, 32)), drawn(64, 32)
    got, want = on_gpu(to_half(graph) if is_half else graph, x, tmp_path), run(graph, x)
    np.testing.assert_allclose(got, want, atol=1e-2 * np.abs(want).max())


@pytest.mark.parametrize("name", FAULTS)
def test_a_guarded_graph_is_right(name):
    fault = FAULTS[name]
    model = to_model(workarounds(fault.graph())[0]).SerializeToString()
    with loaded(backend(), Trial(model, fault.samples(), [], 0, name).engine()) as runner:
        fault.assert_right([runner.run(sample, 0xFF)["y"] for sample in fault.samples()])


def test_an_lstm_keeps_nan(tmp_path):
    """So `drop_nan_marks` changes nothing: a NaN spoils its own row from its step on."""
    x = drawn(6, 3, 8)
    x[2, 1, 0] = np.nan
    got = on_gpu(graph_of(lambda x: lstm(x, 16)[0].squeeze(1), x.shape), x, tmp_path)
    spoiled = np.zeros(got.shape, bool)
    spoiled[2:, 1] = True
    np.testing.assert_array_equal(np.isnan(got), spoiled)


def fitted_on_gpu(graph, x, folder):
    if not backend().target.is_weakly_typed:
        pytest.skip("the fault is one of TensorRT 8")
    return built_and_run(fit(graph, backend().target)[0], x, folder, quick=True, poison=0xFF)


@pytest.mark.parametrize("name", ["column", "sliced column", "infinities", "backtrace"])
def test_a_graph_with_a_workaround_for_tensorrt_8_is_right(tmp_path, name):
    x = LIMITS[name].samples()[0]["x"]
    got = fitted_on_gpu(LIMITS[name].graph(), x, tmp_path)
    np.testing.assert_allclose(got, run(LIMITS[name].graph(), x), 1e-5, 1e-6)


def test_fp32_constants_and_a_loop_follow_an_fp16_layer(tmp_path):
    def network(x):
        scores = conv(conv(x, 8), 8).reshape([8, -1]) / 10 + drawn(64)

        def step(_, state):
            return None, [(state[0] < state[0].reduce("Max", 1, True)).where(state[0], -1e6)], []

        return (x.builder.loop(3, [scores], step)[0] > -1e5).cast(np.float32).reduce("Sum", 1)

    got = fitted_on_gpu(to_half(graph_of(network, (1, 8, 8, 8))), drawn(1, 8, 8, 8), tmp_path)
    assert got.tolist() == [61] * 8


@pytest.mark.parametrize("name", [name for name, case in FOR_TENSORRT_8.items() if "n" not in case[1]])
def test_a_graph_tuned_for_tensorrt_8_keeps_its_values_and_its_nan(tmp_path, name):
    network, shape, _, is_half = FOR_TENSORRT_8[name]
    graph, x = graph_of(network, shape), drawn(*shape)
    x[(*(size // 4 * 2 for size in shape),)] = np.nan
    result = driver.run(to_half(graph) if is_half else graph, tuning.TENSORRT_8).graph
    want = run(result, x)  # ONNX Runtime's own LSTM loses NaN.
    assert np.isnan(want).any()
    np.testing.assert_allclose(fitted_on_gpu(result, x, tmp_path), want, atol=1e-2 * np.nanmax(np.abs(want)))


def simple_rnn(x, is_stacked=False):
    def step(index, state):
        h = (x.gather(index) @ drawn(32, 48, fan_in=32) + dense(state[0])).apply("Tanh")
        return None, [h], [h] * is_stacked

    return x.builder.loop(x.shape[0], [x.like(np.zeros((x.shape[1], 48)))], step)[-1]


RECURRENT = {
    "lstm": lambda x: lstm(x, 48)[0].squeeze(1).gather(-1),
    "scaled": lambda x: lstm(x * drawn(32) + drawn(32), 48)[0].squeeze(1).gather(-1),
    "embedded": lambda x: lstm(x.like(drawn(32, 16)).gather(x.apply("ArgMax", axis=2, keepdims=0)), 48)[1].squeeze(0),
    "loop": simple_rnn,
    "sequence": lambda x: simple_rnn(x, is_stacked=True).reduce("Mean", 0),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_fp32_nodes_surround_an_fp16_recurrence(tmp_path, name):
    graph, x = graph_of(lambda x: dense(RECURRENT[name](x), 8).apply("Softmax"), (12, 4, 32)), drawn(12, 4, 32)
    kept = [name for names in islands(graph, {}, {}).values() for name in names]
    assert_near(fitted_on_gpu(to_half(graph, kept), x, tmp_path), run(graph, x), 1e-2)
