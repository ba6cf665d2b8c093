"""Keras 2 has written the weights of a .keras file under several paths."""

import re
import zipfile

import h5py
import pytest
import tf_keras

from tests.frontends.tensorflow.old_keras.files import converted
from tests.pipeline.graphs import assert_close, noise


def of_2_14(path):
    return path.replace("layers", "_layer_checkpoint_dependencies")


def of_2_13(path):
    return re.sub(r"dense_(\d+)", lambda found: f"dense_{2 * int(found[1])}", of_2_14(path))


def on_windows(path):
    return path.replace("/", "\\").replace("\\vars\\", "/vars/")


@pytest.mark.parametrize("rename", [of_2_14, of_2_13, on_windows, lambda path: on_windows(of_2_13(path))])
def test_each_layer_gets_its_own_weights(tmp_path, rename):
    layers = tf_keras.layers
    inner = tf_keras.Sequential([layers.Dense(3), layers.Dense(3)])
    model = tf_keras.Sequential([layers.InputLayer([3]), *(layers.Dense(3) for _ in range(7)), inner])
    model.save(tmp_path / "new.keras")
    with zipfile.ZipFile(tmp_path / "new.keras") as new, zipfile.ZipFile(tmp_path / "old.keras", "w") as old:
        with h5py.File(new.open("model.weights.h5")) as source, h5py.File(tmp_path / "old.h5", "w") as target:
            target.create_group("vars")
            source.visititems(lambda path, x: target.copy(x, rename(path)) if isinstance(x, h5py.Dataset) else None)
        old.write(tmp_path / "old.h5", "model.weights.h5")
        for name in ("config.json", "metadata.json"):
            old.writestr(name, new.read(name))
    x = noise(1, 3)
    assert_close(converted(tmp_path / "old.keras", x)[1], model(x).numpy())
