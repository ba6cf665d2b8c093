"""Keras 3, Keras 2 and tf.function models, each with a dynamic batch."""

import json

import keras
import numpy as np
import pytest
import tf_keras

import migrate
from migrate.frontends.tensorflow.library import tf
from migrate.validation.cpu import CpuSession

FAMILIES = {
    **dict.fromkeys(["ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0", "MobileNet"], 64),
    **dict.fromkeys(["MobileNetV2", "MobileNetV3Small", "NASNetMobile", "ResNet50", "ResNet50V2"], 64),
    **dict.fromkeys(["InceptionResNetV2", "InceptionV3", "Xception"], 107),
    **dict.fromkeys(["VGG16", "VGG19"], 32),
}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def assert_converts(source, function, shape, folder, scale=1, **options):
    """With an engine for batches of 1 to 4, and a check at a batch and on values that the product never saw."""
    data = [scale * noise(size, *shape, seed=size) for size in (1, 4, 4)]
    result = migrate.convert(source, folder / "bundle", inputs={"x": [(1, *shape), (4, *shape)]}, data=data, **options)
    assert result.engine_path.stat().st_size
    assert result.inputs[0].shape[0] == -1
    x = scale * noise(3, *shape, seed=9)
    (got,), want = CpuSession(result.onnx_path).run({"x": x}).values(), np.asarray(function(x))
    assert np.abs(want[0] - want[1]).max() > 1e-2 * np.abs(want).max()
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3 * np.abs(want).max())
    return json.loads(result.to_json())


def small_cnn(k):
    x = k.Input((8, 10, 3), name="x")
    y = k.layers.BatchNormalization()(k.layers.SeparableConv2D(6, 3, padding="same", activation="swish")(x))
    y = k.layers.Dropout(0.5)(k.layers.UpSampling2D()(y))
    return k.Model(x, k.layers.Dense(5)(k.layers.Flatten()(y)))


@pytest.mark.parametrize(
    ("k", "suffix"), [(keras, "keras"), (keras, "h5"), (keras, ""), (tf_keras, "h5"), (tf_keras, "")]
)
def test_files_and_live_models(tmp_path, k, suffix):
    k.utils.set_random_seed(0)
    source = model = small_cnn(k)
    if suffix:
        model.save(source := tmp_path / f"model.{suffix}")
    assert_converts(source, model, (8, 10, 3), tmp_path)


def encoder(x):
    x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(2, 4)(x, x))
    return keras.layers.LayerNormalization()(x + keras.layers.Dense(8)(keras.layers.Dense(16, activation="gelu")(x)))


@pytest.mark.parametrize(
    ("layer", "fused"),
    [
        (lambda x: keras.layers.LSTM(5, return_sequences=True)(x), "LSTM"),
        (lambda x: keras.layers.Bidirectional(keras.layers.GRU(5, return_sequences=True))(x), "Tanh"),
        (encoder, "LayerNormalization"),
    ],
    ids=["LSTM", "bidirectional GRU", "Transformer encoder"],
)
def test_sequence_models(tmp_path, layer, fused):
    keras.utils.set_random_seed(0)
    model = keras.Model(x := keras.Input((6, 8), name="x"), layer(x))
    assert fused in assert_converts(model, model, (6, 8), tmp_path)["ops"]["final"]


def test_functions_that_call_functions(tmp_path):
    weights = tf.Variable(noise(6, 6))
    inner = tf.function(lambda x: tf.tanh(x @ weights))
    outer = tf.function(lambda x: inner(inner(x) + x), input_signature=[tf.TensorSpec([None, 6], name="x")])
    assert_converts(outer, outer, (6,), tmp_path)


@pytest.mark.parametrize(("k", "suffix"), [(keras, "keras"), (tf_keras, "h5")])
def test_stored_code_runs_only_when_allowed(tmp_path, k, suffix):
    triple = k.layers.Lambda(lambda x: x * 3 if x.shape[1] else x, output_shape=(6,), name="triple")
    model = k.Model(x := k.Input((6,), name="x"), triple(x))
    model.save(path := tmp_path / f"model.{suffix}")
    with pytest.raises(migrate.InputError, match=r"(?s)holds code.*'triple'.*--allow-code"):
        migrate.convert(path, tmp_path / "bundle")
    assert_converts(path, model, (6,), tmp_path, allow_code=True)


@pytest.mark.long
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_of_applications(tmp_path, name):
    keras.utils.set_random_seed(0)
    shape = (FAMILIES[name], FAMILIES[name], 3)
    body = getattr(keras.applications, name)(weights=None, include_top=False, input_shape=shape, pooling="avg")
    model = keras.Model(x := keras.Input(shape, name="x"), keras.layers.Dense(10)(body(x)))
    for layer in body._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0  # So one batch sets its statistics, and the signal neither fades nor grows.
            layer.beta.assign(layer.beta + 1)
        elif type(layer).__name__ == "LayerScale":
            layer.gamma.assign(layer.gamma + 0.3)
    model(100 * noise(16, *shape), training=True)
    assert_converts(model, model, shape, tmp_path, scale=100)
