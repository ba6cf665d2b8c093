"""Files of Keras 1 and early Keras 2, against the arithmetic of those versions in NumPy."""

import json

import keras
import numpy as np
import pytest
import tf_keras
from scipy import signal, special

import migrate
from tests.frontends.tensorflow.old_keras.files import converted, layer, sequential, write
from tests.helpers import weights
from tests.pipeline.graphs import assert_close, noise

IMAGE, KERNEL, STEPS = noise(6, 8), weights(3, 3), noise(1, 4, 3)
W, U, B = (
    [weights(*shape, seed=seed + 4 * len(shape) + shape[0]) for seed in range(4)] for shape in ((3, 2), (2, 2), (2,))
)


def hard_sigmoid(x):
    return (0.2 * x + 0.5).clip(0, 1)


def convolution_of_keras_1(ordering):
    sizes = {"nb_filter": 1, "nb_row": 3, "nb_col": 3, "subsample": [2, 2], "border_mode": "same", "bias": False}
    return layer("Convolution2D", "c", dim_ordering=ordering, activation="linear", W_regularizer=None, **sizes)


@pytest.mark.parametrize("ordering", ["tf", "th"])
@pytest.mark.parametrize(
    ("name", "stated", "theano_for"),
    [
        ("c_W:0", {}, ""),
        ("c_W", {}, "th"),
        ("c_W", {"backend": "tensorflow"}, ""),
        ("c_W", {"backend": "theano"}, "tf th"),
    ],
)
def test_a_kernel_is_read_as_its_backend_ran_it(tmp_path, ordering, name, stated, theano_for):
    x, kernel = (IMAGE[..., None], KERNEL[..., None, None]) if ordering == "tf" else (IMAGE[None], KERNEL[None, None])
    config = sequential(convolution_of_keras_1(ordering), layer("Flatten", "f"), shape=x.shape)
    result, got = converted(write(tmp_path / "m.h5", config, {"c": {name: kernel}, "f": {}}, **stated), x[None])
    assert any("saved on Theano" in warning for warning in result.warnings) == ((name, stated) == ("c_W", {}))
    if on_theano := ordering in theano_for:
        want = signal.convolve2d(IMAGE, KERNEL, "same")[::2, ::2]
    else:
        want = signal.correlate2d(IMAGE, KERNEL, "same")[1::2, 1::2]
    assert_close(got, want.reshape(1, -1))
    assert f"TensorFlow (translated from Keras 1.2.2{' on Theano' * on_theano});" in result.verdict
    assert (result.inputs[0].name, result.outputs[0].name) == ("c_input", "f")


def test_keras_2_on_theano(tmp_path):
    settings = {"filters": 1, "kernel_size": [3, 3], "use_bias": False}
    layers = [layer("Conv2D", "c", **settings), layer("MaxPooling2D", "p", pool_size=[2, 2], padding="same")]
    arrays = {"c": {"c/kernel": KERNEL[..., None, None]}, "p": {}}
    path = write(tmp_path / "m.h5", sequential(*layers, shape=(6, 8, 1)), arrays, "2.0.6", backend="theano")
    want = np.pad(signal.convolve2d(IMAGE, KERNEL, "valid"), (1, 0), constant_values=-np.inf)[:4, :6]
    assert_close(converted(path, IMAGE[None, ..., None])[1][0, ..., 0], want.reshape(2, 2, 3, 2).max((1, 3)))
    layers[0]["class_name"] = "Conv2DTranspose"
    with pytest.raises(migrate.ConversionError, match="trained on Theano"):
        converted(write(path, sequential(*layers), arrays, "2.0.6", backend="theano"))


def test_the_gates_of_an_lstm_of_keras_1(tmp_path):
    lstm = layer("LSTM", "r", output_dim=2, activation="tanh", inner_activation="hard_sigmoid", consume_less="cpu")
    arrays = {
        f"r_{kind}_{gate}:0": x[n] for n, gate in enumerate("icfo") for kind, x in zip("WUb", (W, U, B), strict=True)
    }
    h = c = np.zeros((1, 2), "f")
    for x in STEPS[0]:
        i, new, f, o = (x @ W[n] + h @ U[n] + B[n] for n in range(4))
        c = hard_sigmoid(f) * c + hard_sigmoid(i) * np.tanh(new)
        h = hard_sigmoid(o) * np.tanh(c)
    assert_close(converted(write(tmp_path / "m.h5", sequential(lstm, shape=(4, 3)), {"r": arrays}), STEPS)[1], h)


def test_a_gru_from_before_reset_after(tmp_path):
    own = {"class_name": "AuthorsOwn", "config": {}}
    gru = layer("GRU", "r", units=2, recurrent_activation="hard_sigmoid", implementation=0, kernel_regularizer=own)
    arrays = {f"r/{index}": np.concatenate(parts[:3], -1) for index, parts in enumerate((W, U, B))}
    h = np.zeros((1, 2), "f")
    for x in STEPS[0]:
        z, r = (hard_sigmoid(x @ W[n] + h @ U[n] + B[n]) for n in range(2))
        h = z * h + (1 - z) * np.tanh(x @ W[2] + (r * h) @ U[2] + B[2])
    path = write(tmp_path / "m.net", sequential(gru, shape=(4, 3)), {"r": arrays}, "2.0.6")
    assert_close(converted(path, STEPS)[1], h)


@pytest.mark.parametrize(("version", "want"), [("2.2.4", [0, 2, 4, 4]), ("2.4.0", [0, 1, 3, 4])])
def test_bilinear_upsampling_follows_its_version(tmp_path, version, want):
    config = sequential(layer("UpSampling2D", "u", size=[1, 2], interpolation="bilinear"), shape=(1, 2, 1))
    got = converted(write(tmp_path / "m.h5", config, {"u": {}}, version), np.float32([0, 4]).reshape(1, 1, 2, 1))[1]
    assert got.ravel().tolist() == want


def dense(name):
    return layer("Dense", name, output_dim=2, activation="linear", bias=True, init="glorot_uniform")


def test_branches_that_merge(tmp_path):
    branches = [sequential(dense("a"), shape=(3,)), sequential(layer("Highway", "h", activation="tanh"), shape=(2,))]
    config = sequential(layer("Merge", "m", mode="mul", mode_type="raw", layers=branches))
    highway = {"h_W:0": U[0], "h_b:0": B[1], "h_W_carry:0": U[1], "h_b_carry:0": B[2]}
    path = write(tmp_path / "m.h5", config, {"a": {"a_W:0": W[0], "a_b:0": B[0]}, "h": highway})
    x, y = STEPS[:, 0], STEPS[:, 1, :2]
    gate = special.expit(y @ U[1] + B[2])
    assert_close(converted(path, x, y)[1], (x @ W[0] + B[0]) * (gate * np.tanh(y @ U[0] + B[1]) + (1 - gate) * y))


def test_a_nested_model_that_is_used_twice(tmp_path):
    norm = layer("BatchNormalization", "n", mode=0, axis=-1, epsilon=0.5, momentum=0.9)
    layers = [
        {**layer("InputLayer", "x", batch_input_shape=[None, 2], input_dtype="float32"), "inbound_nodes": []},
        {**sequential(norm, dense("d"), shape=(2,)), "inbound_nodes": [[["x", 0, 0]], [["inner", 1, 0]]]},
    ]
    layers = [{**spec, "name": name} for spec, name in zip(layers, ("x", "inner"), strict=True)]
    config = {"layers": layers, "input_layers": [["x", 0, 0]], "output_layers": [["inner", 2, 0]]}
    names = ("n_gamma", "n_beta", "d_W", "d_b", "n_running_mean", "n_running_std")
    arrays = dict(zip(names, (B[0], B[1], U[0], B[2], B[3], B[3] ** 2), strict=True))
    want = x = STEPS[:, 0, :2]
    for _ in range(2):
        want = ((want - B[3]) / np.sqrt(B[3] ** 2 + 0.5) * B[0] + B[1]) @ U[0] + B[2]
    path = write(tmp_path / "m.h5", {"class_name": "Model", "config": config}, {"x": {}, "inner": arrays})
    assert_close(converted(path, x)[1], want)


def test_an_architecture_with_its_weights_beside_it(tmp_path):
    path, x = write(tmp_path / "best.hdf5", None, {"a": {"a_W:0": W[0], "a_b:0": B[0]}}), STEPS[:, 0]
    with pytest.raises(migrate.InputError, match=r"(?s)weights but no model.*best\.json"):
        converted(path)
    (tmp_path / "labels.json").write_text("[1]")
    (text := tmp_path / "net.json").write_text(
        json.dumps({**sequential(dense("a"), shape=(3,)), "keras_version": "1.1.0"})
    )
    for named in (path, text):
        assert_close(converted(named, x)[1], x @ W[0] + B[0])
    text.write_text(json.dumps(text.read_text()))
    assert_close(converted(text, x)[1], x @ W[0] + B[0])
    write(tmp_path / "last.hdf5", None, {"a": {"a_W:0": W[1], "a_b:0": B[0]}})
    with pytest.raises(migrate.InputError, match=r"best\.hdf5, last\.hdf5"):
        converted(text)


@pytest.mark.parametrize(("package", "name"), [(tf_keras, "m.h5"), (keras, "m.weights.h5")])
def test_an_architecture_of_a_recent_keras(tmp_path, package, name):
    model = package.Sequential([package.Input((4, 3)), package.layers.Dense(2, "hard_sigmoid")])
    model.save_weights(tmp_path / name)
    (tmp_path / "m.json").write_text(model.to_json(), "utf-8-sig")
    assert_close(converted(tmp_path / "m.json", STEPS)[1], np.asarray(model(STEPS)))


def test_a_layer_of_ones_own(tmp_path):
    class Doubling(tf_keras.layers.Layer):
        def call(self, x):
            return x * 2

    path = write(tmp_path / "m.h5", sequential(layer("Doubling", "d"), shape=(4, 3)), {"d": {}}, "2.2.4")
    with pytest.raises(migrate.InputError, match=r"(?s)Doubling.*custom_objects"):
        converted(path)
    assert_close(converted(path, STEPS, custom_objects={"Doubling": Doubling})[1], STEPS * 2)
