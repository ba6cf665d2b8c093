"""cuDNN's weights as TensorFlow's own code packs them must give what its layers give on a CPU."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import migrate
from tests.helpers import weights
from tests.pipeline.graphs import assert_close, noise, run_onnx

v1 = tf.compat.v1
X = noise(2, 5, 3)


def convert(model, tmp_path, **options):
    return migrate.convert(model, tmp_path / "out", build=False, **options)


def randomised(layer):
    layer.build(X.shape)
    layer.set_weights([weights(*w.shape, seed=seed) for seed, w in enumerate(layer.weights)])
    return layer


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_the_weights_that_keras_packs_for_a_gpu(tmp_path, cell):
    layer, lengths = randomised(getattr(tf_keras.layers, cell)(4, return_sequences=True)), np.int32([5, 3])
    state = [noise(2, 4) * factor for factor in (1, -2)[: 1 + (cell == "LSTM")]]
    on_gpu = getattr(getattr(tf_keras.src.layers.rnn, cell.lower()), f"gpu_{cell.lower()}")

    @tf.function(input_signature=[tf.TensorSpec(X.shape, name="x"), tf.TensorSpec([2], tf.int32, "lengths")])
    def model(x, lengths):
        last, every, *_ = on_gpu(x, *state, *layer.weights, None, False, False, lengths, True)
        return {"last": last, "every": every}

    result = convert(model, tmp_path, data={"x": X, "lengths": lengths})
    assert result.verdict.startswith("ONNX matches TensorFlow (cuDNN's recurrence in plain ops)")
    mask = tf.sequence_mask(lengths)
    got, want = (
        run_onnx(result.onnx_path, x=X, lengths=lengths),
        layer(X, mask=mask, initial_state=list(map(tf.constant, state))).numpy(),
    )
    assert_close(got["every"], want * mask.numpy()[..., None])
    assert_close(got["last"], want[[0, 1], lengths - 1])


def test_a_stateful_cudnn_layer_in_a_keras_file(tmp_path):
    def network(layer):
        return tf_keras.Sequential([tf_keras.Input(batch_shape=X.shape, name="x"), layer])

    network(randomised(v1_layer := tf_keras.src.layers.CuDNNLSTM(4, stateful=True, name="y"))).save(tmp_path / "m.h5")
    assert len(v1_layer.weights) == 3
    plain = network(tf_keras.layers.LSTM(4, stateful=True))
    plain.load_weights(tmp_path / "m.h5")  # Keras converts cuDNN's weights as it loads them.
    result = convert(tmp_path / "m.h5", tmp_path)
    state = dict(np.load(tmp_path / "out" / "state.npz"))
    for _ in range(2):
        got = run_onnx(result.onnx_path, x=X, **state)
        assert_close(got["y"], plain(X).numpy())
        state = {name: got[f"{name}_next"] for name in state}


def test_a_checkpoint_that_packs_the_weights_as_it_is_restored(tmp_path):
    """As tf.contrib.cudnn_rnn saves: matrix by matrix. Two layers in both directions, against Keras."""
    layers = [tf_keras.layers.Bidirectional(tf_keras.layers.LSTM(4, return_sequences=True)) for _ in range(2)]
    plain = randomised(tf_keras.Sequential(layers))
    matrices = [gate.T for w in plain.get_weights() if w.ndim == 2 for gate in np.split(w, 4, 1)]
    biases = [gate for b in plain.get_weights() if b.ndim == 1 for gate in np.split(np.tile(b / 2, 2), 8)]
    with tf.Graph().as_default(), v1.Session() as session:
        stored = [[v1.Variable(part) for part in parts] for parts in (matrices, biases)]
        session.run(v1.global_variables_initializer())
        (saver := v1.train.Saver()).save(session, str(tmp_path / "model"))
        sizes, zeros = {"num_layers": 2, "num_units": 4, "input_size": 3}, tf.zeros([4, 2, 4])
        params = tf.raw_ops.CudnnRNNCanonicalToParams(
            weights=stored[0], biases=stored[1], direction="bidirectional", **sizes
        )
        x = tf.transpose(v1.placeholder(tf.float32, X.shape, "x"), [1, 0, 2])
        y = tf.raw_ops.CudnnRNN(
            input=x, input_h=zeros, input_c=zeros, params=params, direction="bidirectional", dropout=0.5
        )[0]
        tf.transpose(y, [1, 0, 2], name="y")
        saver.export_meta_graph(str(tmp_path / "model.meta"))
    result = convert(tmp_path / "model.meta", tmp_path)
    assert any("dropout between the layers" in warning for warning in result.warnings)
    assert_close(run_onnx(result.onnx_path, x=X)["y"], plain(X).numpy())


def in_a_branch(count):
    @tf.function(input_signature=[tf.TensorSpec(X.shape, name="x")])
    def model(x):
        def run():
            zeros = tf.zeros([1, 5, 1])
            return tf.raw_ops.CudnnRNN(input=x, input_h=zeros, input_c=0.0, params=tf.ones(count), rnn_mode="rnn_relu")

        return {"y": tf.cond(tf.reduce_max(x) > -9, lambda: run().output_h, lambda: tf.zeros([1, 5, 1]))}

    return model


def test_cudnn_inside_a_function(tmp_path):
    first = (X[0].sum(1) + 2).clip(0)
    got = run_onnx(convert(in_a_branch(6), tmp_path).onnx_path, x=X)["y"]
    assert_close(got.ravel(), (X[1].sum(1) + first + 2).clip(0))


def test_weights_of_another_layout_are_refused(tmp_path):
    with pytest.raises(migrate.MigrateError, match=r"7 weights, where cuDNN's layout of its layers has 6|do not fit"):
        convert(in_a_branch(7), tmp_path)
