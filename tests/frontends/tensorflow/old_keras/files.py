"""Write HDF5 files as old versions of Keras did."""

import json

import h5py
import numpy as np

import migrate
from tests.pipeline.graphs import run_onnx


def layer(kind, name, **settings):
    return {"class_name": kind, "config": {"name": name, "trainable": True, **settings}}


def sequential(*layers, shape=None):
    if shape:
        layers[0]["config"]["batch_input_shape"] = [None, *shape]
    return {"class_name": "Sequential", "config": list(layers)}


def write(path, config, weights, version="1.2.2", **attrs):
    """`weights` has each group's arrays by name. Without a `config` the file is one of `save_weights`."""
    with h5py.File(path, "w") as file:
        root = file.create_group("model_weights") if config else file
        if config:
            file.attrs.update(keras_version=np.bytes_(version), model_config=np.bytes_(json.dumps(config)), **attrs)
        root.attrs["layer_names"] = np.array(list(weights), "S")
        for group, arrays in weights.items():
            root.create_group(group).attrs["weight_names"] = np.array(list(arrays), "S")
            root[group].update(arrays)
    return path


def converted(path, *inputs, **options):
    """Return the result of the conversion, and its one output for these inputs of batch size 1."""
    result = migrate.convert(path, path.parent / "out", build=False, **options)
    feed = {spec.name: x for spec, x in zip(result.inputs, inputs, strict=True)}
    (output,) = run_onnx(result.onnx_path, **feed).values()
    return result, output
