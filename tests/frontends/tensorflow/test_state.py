"""Variables that a call assigns become state. Each model's own calls give the values that the ONNX model must give."""

import shlex

import keras
import numpy as np
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf
import tf_keras

import migrate
from migrate.bundle.folder import Bundle
from migrate.frontends.tensorflow.variables import Emitter
from migrate.validation.cpu import CpuSession
from tests.helpers import cli, weights
from tests.pipeline.graphs import assert_close, noise

MATRIX, START = weights(4, 4), noise(3, 4, seed=9)
XS = [noise(3, 4, seed=seed) for seed in range(6)]
KINDS = pytest.mark.parametrize("resource", [False, True], ids=["reference", "resource"])


def convert(model, tmp_path, **options):
    return Bundle.open(migrate.convert(model, tmp_path / "out", build=False, **options).onnx_path.parent)


def assert_calls(bundle, feeds, wanted, output="y"):
    session, state = CpuSession(bundle.onnx_path), bundle.first_state()
    for feed, want in zip(feeds, wanted, strict=True):
        got = session.run({**(feed if isinstance(feed, dict) else {"x": feed}), **state})
        assert_close(got[output], np.asarray(want))
        state = {name: got[f"{name}_next"] for name in state}


def after(op, make):
    with tf.control_dependencies([op]):
        return make()


@pytest.fixture
def checkpoint(tmp_path):
    """Saves the model, with TensorFlow 1's control flow. Gives its path, and what its calls give."""

    def write(model, resource=False, feeds=XS, also=(), **settings):
        tf.disable_control_flow_v2()
        with tf.Graph().as_default(), tf.Session() as session:
            x = tf.placeholder(tf.float32, feeds[0].shape, "x")
            y = tf.identity(model(x, tf.Variable(START, name="state", use_resource=resource, **settings)), "y")
            session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
            tf.train.Saver(allow_empty=True).save(session, str(tmp_path / "model"))
            write.frozen = (
                tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["y"])
                if not resource
                else None
            )
            return tmp_path / "model.meta", [session.run([y, *also], {x: feed})[0].copy() for feed in feeds]

    yield write
    tf.enable_control_flow_v2()


def recurrent(x, v):
    following = tf.tanh(x @ MATRIX + v)
    return after(tf.assign(v, following), lambda: following * 2)


def read_before_and_after(x, v):
    before = v * 2
    return after(after(before, lambda: tf.assign_sub(v, x)), lambda: before + v * x)


def in_branches(x, v):
    def inner():
        return tf.cond(x[0, 1] > 0, lambda: tf.assign_add(v, x) * 2, lambda: v * 3)

    chosen = tf.cond(x[0, 0] > 0, inner, lambda: after(tf.assign(v, v / 2), lambda: v + x))
    return after(chosen, lambda: chosen + v * x)


def scattered(x, v):
    step = tf.scatter_update(v, [2], x[:1])
    step = after(step, lambda: tf.scatter_add(v, [0, 0], x[1:]))
    step = after(step, lambda: tf.scatter_mul(v, [1, 0, 1], tf.cos(x)))
    step = after(step, lambda: tf.scatter_nd_sub(v, [[1, 2]], x[0, :1]))
    step = after(step, lambda: v[1, :2].assign(x[2, 2:]))
    return after(step, lambda: x + tf.gather(v, [2, 0, 1]))


def read_in_a_loop(x, v):
    def loop():
        return tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.tanh(h + v)), (0, x))[1]

    return after(tf.assign_add(v, x), loop)


def assigned_in_a_loop(x, v):
    def step(i, h):
        before = after(h, lambda: v * h)
        return after(after(before, lambda: tf.assign_add(v, h / 4)), lambda: (i + 1, tf.tanh(before + v * x)))

    result = tf.while_loop(lambda i, _: i < 3, step, (0, x), parallel_iterations=1)[1]
    return after(result, lambda: result + v * x)


def in_nested_loops_and_a_branch(x, v):
    def inner(i, h):
        grown = tf.cond(h[0, 0] > 0, lambda: after(tf.assign_add(v, h / 4), lambda: h / 2), lambda: -h)
        return after(grown, lambda: (i + 1, tf.sin(grown + v)))

    def outer(i, h):
        return i + 1, tf.while_loop(lambda j, _: j < 2, inner, (0, h), parallel_iterations=1)[1]

    return tf.while_loop(lambda i, _: i < 2, outer, (0, x), parallel_iterations=1)[1]


@KINDS
@pytest.mark.parametrize(
    "model",
    [
        recurrent,
        read_before_and_after,
        in_branches,
        scattered,
        read_in_a_loop,
        assigned_in_a_loop,
        in_nested_loops_and_a_branch,
    ],
)
def test_a_checkpoint_carries_its_state(checkpoint, tmp_path, model, resource):
    path, wanted = checkpoint(model, resource)
    bundle = convert(path, tmp_path, outputs=["y"])
    assert bundle.report.state == ["state"]
    assert_calls(bundle, XS, wanted)


def test_the_bundle_holds_a_sequence_without_state_and_samples_with_it(checkpoint, tmp_path):
    path, wanted = checkpoint(recurrent)
    bundle = convert(path, tmp_path, data=[{"x": x} for x in XS])
    sequence, samples = list(bundle.sequence()), list(bundle.samples())
    assert [(list(call.inputs), list(call.outputs)) for call in sequence] == [(["x"], ["y"])] * 100
    assert_close(np.stack([call.outputs["y"] for call in sequence[:6]]), np.stack(wanted))
    assert_close(samples[1].inputs["state"], samples[0].outputs["state_next"])
    assert cli(*shlex.split(migrate.inspect(path).command)[1:], "-o", tmp_path / "again", "--no-build").exit_code == 0
    assert Bundle.open(tmp_path / "again").report.state == ["state"]


def test_a_graph_that_was_frozen_with_its_assignments(checkpoint, tmp_path):
    _, wanted = checkpoint(recurrent)
    assert_calls(convert(checkpoint.frozen, tmp_path), XS, wanted)


def test_a_local_variable_starts_from_its_initialiser(checkpoint, tmp_path):
    path, wanted = checkpoint(recurrent, collections=[tf.GraphKeys.LOCAL_VARIABLES])
    assert_calls(convert(path, tmp_path), XS, wanted)


def test_an_update_that_no_output_waits_for_runs_on_request(checkpoint, tmp_path):
    def model(x, v):
        following = tf.tanh(x + v)
        tf.assign(v, following, name="update")
        return following * 2

    path, wanted = checkpoint(model, also=["update"])
    bundle = convert(path, tmp_path, outputs=["y"])
    assert not bundle.report.state
    assert any("--output state_next" in note for note in bundle.report.notes)
    assert_calls(convert(path, tmp_path, outputs=["y", "state_next"]), XS, wanted)


@KINDS
def test_training_updates_are_no_state(checkpoint, tmp_path, resource):
    def model(x, mean):
        def train():
            batch_mean, variance = tf.nn.moments(x, [0])
            return after(tf.assign_sub(mean, (mean - batch_mean) / 10), lambda: (x - batch_mean) * tf.rsqrt(variance))

        training = tf.placeholder_with_default(False, [], "is_training")
        y = tf.cond(training, train, lambda: (x - mean) * tf.rsqrt(2.0))
        y = after(tf.assign_sub(mean, (mean - y) * tf.cond(training, lambda: 0.1, lambda: 0.0)), lambda: y * 2)
        step = tf.train.get_or_create_global_step()
        tf.train.AdamOptimizer().minimize(tf.reduce_sum(y), step)
        return after(tf.assign_add(step, 1), lambda: y + 1)

    path, wanted = checkpoint(model, resource)
    bundle = convert(path, tmp_path, outputs=["y"])
    assert [spec.name for spec in (*bundle.report.inputs, *bundle.report.outputs)] == ["x", "y"]
    assert_calls(bundle, XS, wanted)


def test_a_batch_norm_that_stores_its_statistics_again_keeps_no_state(tmp_path):
    norm, x = tf_keras.layers.BatchNormalization(), noise(1, 3, 4, 2)
    norm.build(x.shape)

    @tf2.function(input_signature=[tf2.TensorSpec(x.shape, name="x"), tf2.TensorSpec([], tf2.bool, name="mode")])
    def model(x, mode):
        return {"y": norm(x, training=mode)}

    bundle = convert(model, tmp_path)
    assert not bundle.report.state
    assert_calls(bundle, [x], [norm(x)])


def test_a_ring_buffer_with_a_reset(tmp_path):
    ring, place = tf2.Variable(np.zeros((4, 3, 4), np.float32), name="ring"), tf2.Variable(0, name="place")

    @tf2.function(input_signature=[tf2.TensorSpec([3, 4], name="x"), tf2.TensorSpec([], tf2.bool, name="reset")])
    def model(x, reset):
        if reset:
            ring.assign(tf2.zeros_like(ring))
        ring[place].assign(x)
        place.assign((place + 1) % 4)
        return {"y": tf2.reduce_mean(ring, 0)}

    feeds = [{"x": x, "reset": np.array(call == 6)} for call, x in enumerate(XS * 2)]
    assert_calls(convert(model, tmp_path), feeds, [model(**feed)["y"] for feed in feeds])


def test_a_switch_case_that_only_reads_variables(tmp_path):
    offset = tf2.Variable(START)

    @tf2.function(input_signature=[tf2.TensorSpec([3, 4], name="x")])
    def model(x):
        return {"y": tf2.switch_case(tf2.cast(x[0, 0] > 0, tf2.int32), [lambda: x + offset, lambda: x * offset])}

    assert_calls(convert(model, tmp_path), XS, [model(x)["y"] for x in XS])


def test_a_wrong_rewrite_of_an_assignment_is_caught(checkpoint, tmp_path, monkeypatch):
    path, _ = checkpoint(read_before_and_after)
    monkeypatch.setattr(Emitter, "update", lambda self, node, kind, inputs, like: inputs[1])
    with pytest.raises(migrate.MismatchError, match="state_next"):
        convert(path, tmp_path, outputs=["y"])


def test_rounding_errors_that_add_up_in_fp16_are_caught(tmp_path):
    total = tf2.Variable(np.ones((1, 64), np.float32), name="total")
    turn = np.eye(64, dtype=np.float32) * np.float32(1 + 2**-11 - 2**-20)  # In fp16 it is 1.

    @tf2.function(input_signature=[tf2.TensorSpec([1, 64], name="x")])
    def model(x):
        return {"y": total.assign(total @ turn + x / 1000) + x / 4}

    with pytest.raises(migrate.MismatchError, match=r"(?s)sequence of calls.*in call \d\d,.*fp32"):
        convert(model, tmp_path, precision="fp16")


def test_a_variable_that_grows_is_refused(tmp_path):
    seen = tf2.Variable(START, shape=[None, 4], name="seen")

    @tf2.function(input_signature=[tf2.TensorSpec([3, 4], name="x")])
    def model(x):
        return tf2.reduce_sum(seen.assign(tf2.concat([seen, x], 0)), 0)

    with pytest.raises(migrate.ConversionError, match="'seen' changes its shape"):
        convert(model, tmp_path)
    assert_close(seen.numpy(), START)


class Streaming(tf2.Module):
    def __init__(self):
        self.state, self.count = tf2.Variable(START, name="state"), tf2.Variable(0, name="count")
        self.matrix, self.calls = tf2.Variable(MATRIX), tf2.Variable(0, name="calls")

    @tf2.function
    def advance(self, x):
        self.state.assign(tf2.tanh(self.state @ self.matrix + x))

    @tf2.function(input_signature=[tf2.TensorSpec([3, 4], name="x")])
    def __call__(self, x):
        before = self.state.read_value()
        if x[0, 0] > 0:
            self.advance(x)
        for row in tf2.range(2):
            self.state.scatter_add(tf2.IndexedSlices(x[row] / 2, row))
        tf2.switch_case(self.count % 2, [lambda: self.state.assign_sub(x / 3).read_value(), lambda: x])
        y = before + self.state * tf2.cast(self.count, tf2.float32) + tf2.gather(self.matrix, self.count % 4)
        self.count.assign_add(1)
        self.calls.assign_add(1)
        return {"y": y, "z": x * before}


@pytest.mark.parametrize("how", ["live", "saved", "one output"])
def test_assignments_in_functions_branches_and_loops(tmp_path, how):
    module = Streaming()
    tf2.saved_model.save(module, tmp_path / "saved")
    output = "z" if how == "one output" else "y"
    options = {"outputs": ["z"]} if how == "one output" else {}
    bundle = convert(module.__call__ if how == "live" else tmp_path / "saved", tmp_path, **options)
    assert sorted(bundle.report.state) == ["count", "state"]
    assert_calls(bundle, XS, [module(x)[output] for x in XS], output)  # The live variables have their first values.


def test_a_function_that_is_cut_inside(tmp_path):
    state = tf2.Variable(START, name="state")

    @tf2.function(input_signature=[tf2.TensorSpec([3, 4], name="raw")])
    def model(raw):
        y = tf2.add(tf2.negative(raw, "x"), state, "y")
        state.assign(tf2.tanh(y))
        return y * 2

    bundle = convert(model, tmp_path, inputs=["x"], outputs=["y"])
    assert_calls(bundle, XS, [model(-x) / 2 for x in XS])


@pytest.mark.parametrize("package", [keras, tf_keras], ids=["Keras 3", "Keras 2"])
def test_stateful_keras_layers(tmp_path, package):
    x = package.Input(batch_shape=(1, 3, 4), name="x")
    h = package.layers.BatchNormalization()(package.layers.LSTM(5, stateful=True, return_sequences=True)(x))
    model = package.Model(x, package.layers.GRU(2, stateful=True, name="y")(h))
    bundle = convert(model, tmp_path)
    assert len(bundle.report.state) == 3
    assert_calls(bundle, [x[None] for x in XS], [model(x[None]) for x in XS])


def test_the_seed_of_a_dropout_is_no_state(tmp_path):
    x, dense = keras.Input(batch_shape=(3, 4), name="x"), keras.layers.Dense(5)
    bundle = convert(keras.Model(x, keras.layers.Dropout(0.5, name="y")(dense(x), training=True)), tmp_path)
    assert not bundle.report.state
    assert_calls(bundle, XS[:1], [dense(XS[0])])


@pytest.mark.parametrize("layout", ["nchw", "uff"])
def test_state_goes_in_and_comes_out_in_one_layout(tmp_path, layout):
    state = tf2.Variable(noise(1, 5, 6, 2), name="state")

    @tf2.function(input_signature=[tf2.TensorSpec([1, 5, 6, 2], name="x")])
    def model(x):
        return {
            "y": tf2.reduce_sum(
                state.assign(tf2.tanh(tf2.nn.conv2d(state + x, weights(3, 3, 2, 2) / 4, 1, "SAME"))), (1, 2)
            )
        }

    bundle, xs = convert(model, tmp_path, io_layout=layout), [noise(1, 5, 6, 2, seed=seed) for seed in range(3)]
    assert bundle.first_state()["state"].shape == (1, 2, 5, 6)
    assert_calls(bundle, [x.transpose(0, 3, 1, 2) for x in xs], [model(x)["y"] for x in xs])


def test_an_edit_must_keep_the_state(checkpoint, tmp_path):
    path, wanted = checkpoint(recurrent)
    assert_calls(convert(path, tmp_path, edit=lambda graph: None), XS, wanted)
    with pytest.raises(migrate.InputError, match="removed or reshaped 'state_next'"):
        convert(path, tmp_path, edit=lambda graph: setattr(graph, "outputs", graph.outputs[:1]))


@pytest.mark.parametrize(
    ("training", "inference"), [(["train"], []), (["tune"], ["use"]), (["eval"], ["serve", "gpu"])], ids=str
)
@pytest.mark.parametrize("first", [True, False], ids=["training first", "inference first"])
def test_the_inference_graph_of_several(tmp_path, training, inference, first):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    saved, folder = SavedModel(), tmp_path / "module"
    (folder / "variables").mkdir(parents=True)
    for is_training in (first, not first):
        with tf.Graph().as_default() as graph, tf.Session() as session:
            x, w = tf.placeholder(tf.float32, [3, 4], "x"), tf.Variable(MATRIX, name="w")
            y = tf.identity((x + tf.random.normal([3, 4]) if is_training else x) @ w, "y")
            meta = saved.meta_graphs.add(graph_def=graph.as_graph_def())  # As in a Hub module, it has no saver.
            meta.meta_info_def.tags.extend(training if is_training else inference)
            meta.signature_def["default"].CopyFrom(tf.saved_model.predict_signature_def({"x": x}, {"y": y}))
            session.run(w.initializer)
            tf.train.Saver().save(session, str(folder / "variables" / "variables"), write_meta_graph=False)
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    assert_calls(convert(folder, tmp_path), XS[:1], [XS[0] @ MATRIX])
