"""Files of earlier releases of Keras 3, and .h5 files that Keras 3 writes but cannot read."""

import json
import zipfile

import keras
import numpy as np
import pytest
from keras import layers, ops

import migrate
from tests.frontends.tensorflow.old_keras.files import converted
from tests.pipeline.graphs import assert_close, noise

IMAGE = noise(1, 4, 8, 3)


def model_of(function, shape):
    x = keras.Input(shape[1:])
    return keras.Model(x, function(x))


def saved_by(version, model, folder, *changes):
    """Save a model, with each pair of texts exchanged in its configuration."""
    model.save(folder / "new.keras")
    with zipfile.ZipFile(folder / "new.keras") as new, zipfile.ZipFile(folder / "old.keras", "w") as old:
        config = new.read("config.json").decode()
        for now, then in changes:
            assert now in config
            config = config.replace(now, then)
        old.writestr("config.json", config)
        old.writestr("metadata.json", json.dumps({"keras_version": version}))
        old.writestr("model.weights.h5", new.read("model.weights.h5"))
    return folder / "old.keras"


def test_classes_and_settings_under_their_old_names(tmp_path):
    model = model_of(lambda x: layers.GRU(2)(ops.reshape(layers.RandomRotation(0.2)(x), (-1, 4, 24))), IMAGE.shape)
    changes = [
        ('"Orthogonal"', '"OrthogonalInitializer"'),
        ('initializers", "class_name": "Zeros"', 'src.initializers.constant_initializers", "class_name": "Zeros"'),
        ('"newshape"', '"new_shape"'),
        ('"fill_mode"', '"value_range": [0, 255], "fill_mode"'),
    ]
    assert_close(converted(saved_by("3.0.0", model, tmp_path, *changes), IMAGE)[1], model.predict(IMAGE, verbose=0))


def test_a_saved_training_argument_gives_way_to_inference(tmp_path):
    flip, norm = layers.RandomFlip(), layers.BatchNormalization(epsilon=3)
    model = model_of(lambda x: norm(flip(x, training=True), training=True), IMAGE.shape)
    assert_close(converted(saved_by("3.11.3", model, tmp_path), IMAGE)[1], IMAGE / 2)


@pytest.mark.parametrize(
    ("version", "want"),
    [("3.5.0", IMAGE[:, :, 2:6].reshape(1, 2, 2, 2, 2, 3).mean((2, 4))), ("3.7.0", IMAGE[:, :2, 2:4])],
)
def test_a_random_crop_does_at_inference_what_its_version_did(tmp_path, version, want):
    model = model_of(layers.RandomCrop(2, 2), IMAGE.shape)
    assert_close(converted(saved_by(version, model, tmp_path), IMAGE)[1], want)


def test_ops_and_masks_in_an_h5_file(tmp_path):
    def network(ids):
        x = layers.SimpleRNN(4, return_sequences=True)(layers.Embedding(3, 2, mask_zero=True)(ids))
        x = layers.Add()([x, layers.Attention()([x, x]) * 2 + x])
        return ops.mean(ops.reshape(x[..., None, 1:] / 3, (-1, 5, 3)), 1)

    ids = np.float32([[2, 1, 2, 0, 0]])
    (model := model_of(network, ids.shape)).save(tmp_path / "m.h5")
    assert_close(converted(tmp_path / "m.h5", ids)[1], np.asarray(model(ids)))


def test_a_layer_of_ones_own_is_named(tmp_path):
    class Halving(layers.Layer):
        def call(self, x):
            return x / 2

    model_of(Halving(), IMAGE.shape).save(tmp_path / "m.keras")
    with pytest.raises(migrate.InputError, match="uses 'Halving', whose code is not in the file"):
        converted(tmp_path / "m.keras", allow_code=True)
    assert_close(converted(tmp_path / "m.keras", IMAGE, custom_objects={"Halving": Halving})[1], IMAGE / 2)


def test_a_loss_from_another_library_is_not_loaded(tmp_path):
    model = model_of(layers.Dense(2), IMAGE.shape)
    model.compile("sgd", keras.losses.Huber())
    path = saved_by("3.5.0", model, tmp_path, ('"keras.losses"', '"tensorflow_addons.losses"'))
    assert_close(converted(path, IMAGE)[1], model(IMAGE).numpy())
