"""Build a model of Keras 1, or one of Keras 2 that has its layers, from today's layers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tf_keras

from migrate.frontends.tensorflow.readers.lambdas.layers import layers_in
from migrate.frontends.tensorflow.readers.old_keras import removed, translation

MODELS = ("Sequential", "Model")
WEIGHT = r"(_([WUb](_[a-z]|_carry)?|gamma|beta|running_(mean|std)|alphas|\w+wise_kernel)(_\d+)?|(_\d+)?/\w+)(:0)?"
"""What follows a layer's name in the name of one of its weights."""


def texts(values: Any) -> list[str]:
    return [value.decode() if isinstance(value, bytes) else str(value) for value in values]


def weight_names(root: Any) -> list[str]:
    return [name for layer in texts(root.attrs["layer_names"]) for name in texts(root[layer].attrs["weight_names"])]


def _members(spec: dict[str, Any]) -> Any:
    return spec["config"]["layers"] if isinstance(spec["config"], dict) else spec["config"]


class Builder:
    """Nested models are laid flat. `root` is the HDF5 group with a group of weights for each of the model's layers."""

    def __init__(self, config: dict[str, Any], root: Any, is_keras_1: bool, objects: Mapping[str, Any]) -> None:
        self.config, self.root, self.is_keras_1, self.objects = config, root, is_keras_1, objects
        orderings = [x["config"].get("dim_ordering") for x in layers_in(config) if isinstance(x["config"], dict)]
        self.ordering = next(filter(None, orderings), "tf")
        self.inputs: dict[str, Any] = {}
        self.layers: dict[str, Any] = {}

    def build(self) -> Any:
        for settings in [layer["config"] for layer in layers_in(self.config) if layer["class_name"] == "Lambda"]:
            settings |= {"function": self.objects[settings["function"]], "function_type": "raw"}
        outputs = self._model(self.config, None, None)
        return tf_keras.Model(list(self.inputs.values()), outputs)

    def _input(self, name: str, settings: dict[str, Any]) -> Any:
        if name not in self.inputs:
            dtype = settings.get("input_dtype") or settings.get("dtype") or "float32"
            self.inputs[name] = tf_keras.Input(batch_shape=settings["batch_input_shape"], dtype=dtype, name=name)
        return self.inputs[name]

    def _model(self, spec: dict[str, Any], given: Any, group: str | None) -> dict[str, Any]:
        """Apply a model to tensors, or to inputs of its own. Return its outputs by name."""
        if spec["class_name"] != "Sequential":
            return self._graph(spec["config"], given, group)
        name = ""
        for member in _members(spec):
            name = member["config"].get("name", name) if isinstance(member["config"], dict) else name
            given = self._apply(member, given, group)
        return {name: given}

    def _graph(self, config: dict[str, Any], given: Any, group: str | None) -> dict[str, Any]:
        specs = {layer["name"]: layer for layer in config["layers"]}
        starts = [name for name, *_ in config["input_layers"]]
        fed = [self._input(name, specs[name]["config"]) for name in starts] if given is None else _listed(given)
        done = {(name, 0): [tensor] for name, tensor in zip(starts, fed, strict=True)}
        waiting = [
            (name, number, node)
            for name, spec in specs.items()  # A nested model's first node is its own.
            for number, node in enumerate(spec["inbound_nodes"], spec["class_name"] in MODELS)
        ]
        while waiting:
            later = []
            for name, number, node in waiting:
                if all((source, index) in done for source, index, *_ in node):
                    tensors = [done[source, index][port] for source, index, port, *_ in node]
                    done[name, number] = _listed(self._apply(specs[name], _single(tensors), group))
                else:
                    later.append((name, number, node))
            if len(later) == len(waiting):
                raise ValueError(f"layer {later[0][0]!r} reads a tensor that no layer gives")
            waiting = later
        ends = [name for name, *_ in config["output_layers"]]
        names = [f"{name}_{index}" if ends.count(name) > 1 else name for index, name in enumerate(ends)]
        return {key: done[n, i][port] for key, (n, i, port) in zip(names, config["output_layers"], strict=True)}

    def _apply(self, spec: dict[str, Any], given: Any, group: str | None) -> Any:
        kind, settings = spec["class_name"], spec["config"]
        name = spec.get("name") or (settings.get("name") if isinstance(settings, dict) else None)
        if kind in MODELS:
            inner = name if group is None and name and name in self.root else group or ""
            return _single(list(self._model(spec, given, inner).values()))
        if kind == "Merge" and given is None:
            given = [self._apply(branch, None, group) for branch in settings["layers"]]
        elif given is None:
            given = self._input(str(name) if kind == "InputLayer" else f"{name}_input", settings)
        if kind == "InputLayer":
            return given
        if (key := f"{group}_{name}" if group else str(name)) in self.layers:
            return self.layers[key](given)
        weights = self._weights(spec, group)
        if (make := removed.maker_of(spec)) is not None:
            self.layers[key] = make(settings, weights, self.objects)
            return self.layers[key](given)
        new = translation.translated(spec, self.ordering) if self.is_keras_1 else spec
        new = {"class_name": new["class_name"], "config": {**new["config"], "name": key}}
        layer = self.layers[key] = tf_keras.layers.deserialize(new, dict(self.objects), use_legacy_format=True)
        result = layer(given)
        layer.set_weights(translation.converted(layer, weights) if self.is_keras_1 else weights)
        if kind == "Deconvolution2D" and list(result.shape[1:]) != settings["output_shape"][1:]:
            raise ValueError(f"layer {name!r} gave the shape {settings['output_shape']}, and now gives {result.shape}")
        return result

    def _weights(self, spec: dict[str, Any], group: str | None) -> list[np.ndarray]:
        """Read a layer's own group. The layers of a nested model share one, where only their names tell them apart."""
        name = spec["config"]["name"]
        if not group and name in self.root:
            return [np.asarray(self.root[name][key]) for key in texts(self.root[name].attrs["weight_names"])]
        inner = [re.sub("^forward_", "", x["config"]["name"]) for x in layers_in(spec) if "name" in x["config"]]
        pattern = re.compile(f"(forward_|backward_)?({'|'.join(map(re.escape, inner))}){WEIGHT}")
        groups = [self.root[key] for key in ([group] if group else texts(self.root.attrs["layer_names"]))]
        return [np.asarray(g[key]) for g in groups for key in texts(g.attrs["weight_names"]) if pattern.fullmatch(key)]


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]


def _single(tensors: list[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors
