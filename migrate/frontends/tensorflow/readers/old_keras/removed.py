"""The layers that Keras no longer has, as functions of their inputs. Keras 2 kept some of them until 2.1."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tf_keras

from migrate.frontends.tensorflow.library import tf

MERGES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}
layers = tf_keras.layers


def _merge(settings: dict[str, Any], weights: list[np.ndarray], objects: Mapping[str, Any]) -> Any:
    mode, axes = settings["mode"], settings.get("dot_axes", -1)
    if settings.get("mode_type") == "function":
        return layers.Lambda(objects[mode], arguments=settings.get("arguments"))
    if mode == "concat":
        return layers.Concatenate(settings["concat_axis"])
    if mode not in ("dot", "cos"):
        return getattr(layers, MERGES[mode])()

    def cosine(pair: list[Any]) -> Any:
        a, b, both = (layers.Dot(axes)([pair[i], pair[j]]) for i, j in ((0, 0), (1, 1), (0, 1)))
        return tf.expand_dims(both / tf.maximum(tf.sqrt(a * b), 1e-7), 1)

    return layers.Dot(axes) if mode == "dot" else cosine


def _highway(settings: dict[str, Any], weights: list[np.ndarray], objects: Mapping[str, Any]) -> Any:
    w, w_gate, b, b_gate, *_ = *sorted(weights, key=lambda part: -part.ndim), 0, 0  # Their order has changed.
    name = settings["activation"]
    activation = objects.get(name) or tf_keras.activations.get(name)

    def call(x: Any) -> Any:
        gate = tf.sigmoid(x @ w_gate + b_gate)
        return gate * activation(x @ w + b) + (1 - gate) * x

    return layers.Lambda(call)


def _maxout(settings: dict[str, Any], weights: list[np.ndarray], objects: Mapping[str, Any]) -> Any:
    w, b = (*weights, 0)[:2]
    return layers.Lambda(lambda x: tf.reduce_max(tf.einsum("ni,fio->nfo", x, w) + b, 1))


def _own_statistics(settings: dict[str, Any], weights: list[np.ndarray], objects: Mapping[str, Any]) -> Any:
    """Normalise each sample by its own statistics in mode 1, and by those of the batch in mode 2."""
    (gamma, beta), epsilon = weights[:2], settings["epsilon"]

    def call(x: Any) -> Any:
        if settings["mode"] == 1:
            mean, variance = tf.nn.moments(x, [-1], keepdims=True)
            return (x - mean) / (tf.sqrt(variance + epsilon) + epsilon) * gamma + beta
        others = [axis for axis in range(x.shape.rank) if axis != settings["axis"] % x.shape.rank]
        mean, variance = tf.nn.moments(x, others, keepdims=True)
        scale, shift = (np.expand_dims(part, others) for part in (gamma, beta))
        return (x - mean) * tf.math.rsqrt(variance + epsilon) * scale + shift

    return layers.Lambda(call)


def maker_of(spec: dict[str, Any]) -> Callable[..., Any] | None:
    """Return what makes the layer from its settings, its weights and the custom objects, if Keras no longer has it."""
    kind = spec["class_name"]
    if kind == "BatchNormalization" and spec["config"].get("mode"):
        return _own_statistics
    return {"Merge": _merge, "Highway": _highway, "MaxoutDense": _maxout}.get(kind) if isinstance(kind, str) else None
