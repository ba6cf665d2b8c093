"""The benchmark's networks that are built in code, with seeded weights.

Every kernel repeats one block of random numbers, and each batch norm has one scale for all its channels. That changes
no timing, and lets the bundles be packed small for a target machine.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tf_keras import layers

BLOCK = np.random.default_rng(7).standard_normal(4099).astype(np.float32)


def application(name: str) -> Callable[[tuple[int, ...]], Any]:
    return lambda shape: getattr(keras.applications, name)(
        weights=None, input_shape=shape[1:], classifier_activation=None
    )


def transformer(shape: tuple[int, ...]) -> Any:
    """Six post-norm layers with eight heads, as in the original base encoder, with BERT's GELU."""
    x = start = keras.Input(shape[1:])
    for _ in range(6):
        x = layers.LayerNormalization(epsilon=1e-6)(x + layers.MultiHeadAttention(8, shape[-1] // 8)(x, x))
        wide = layers.Dense(4 * shape[-1], activation="gelu")(x)
        x = layers.LayerNormalization(epsilon=1e-6)(x + layers.Dense(shape[-1])(wide))
    return keras.Model(start, layers.GlobalAveragePooling1D()(x))


def lstm(shape: tuple[int, ...]) -> Any:
    stack = [layers.LSTM(512, return_sequences=True), layers.LSTM(512), layers.Dense(64)]
    return keras.Sequential([keras.Input(shape[1:]), *stack])


def style_net(shape: tuple[int, ...]) -> Any:
    """Johnson's image transformation network, with instance norm spelled as TensorFlow 1 projects spell it."""
    rng = np.random.default_rng(3)

    def norm(x: Any) -> Any:
        mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
        scale, shift = (rng.uniform(*span, x.shape[-1]).astype(np.float32) for span in ((0.5, 1.5), (-0.5, 0.5)))
        return scale * ((x - mean) / (variance + 1e-3) ** 0.5) + shift

    def block(x: Any, channels: int, kernel: int, stride: int = 1, kind: Any = layers.Conv2D) -> Any:
        return norm(kind(channels, kernel, stride, padding="same", use_bias=False)(x))

    x = start = keras.Input(shape[1:])
    for channels, kernel, stride in ((32, 9, 1), (64, 3, 2), (128, 3, 2)):
        x = tf.nn.relu(block(x, channels, kernel, stride))
    for _ in range(5):
        x = x + block(tf.nn.relu(block(x, 128, 3)), 128, 3)
    for channels in (64, 32):
        x = tf.nn.relu(block(x, channels, 3, 2, layers.Conv2DTranspose))
    return keras.Model(start, tf.tanh(block(x, 3, 9)) * 150 + 127.5)


def frozen(model: Any, sample: np.ndarray) -> tuple[bytes, str]:
    """The graph, with an input `x` of the sample's shape, and the name of its output."""
    _fill(model)
    _calibrate(model, sample[:1])
    function = tf.function(lambda x: model(x, training=False)).get_concrete_function(tf.TensorSpec(sample.shape))
    result = convert_variables_to_constants_v2(function, lower_control_flow=False, aggressive_inlining=True)
    return result.graph.as_graph_def().SerializeToString(), result.outputs[0].name


def _fill(model: Any) -> None:
    rng = np.random.default_rng(5)
    for weight in model.weights:
        shape = tuple(weight.shape)
        if "kernel" in weight.name:
            is_projection = any(part in weight.name for part in ("query", "key", "value"))
            fan_in = shape[0] if is_projection else np.prod(shape[: 2 if "depthwise" in weight.name else -1])
            weight.assign(np.resize(rng.permutation(BLOCK), shape) / np.float32(np.sqrt(fan_in)))
        elif "bias" in weight.name or "beta" in weight.name:
            weight.assign_add(rng.normal(0, 0.1, shape).astype(np.float32))


def _calibrate(model: Any, sample: np.ndarray) -> None:
    """Set each batch norm's variance to what reaches it, so that the signal neither fades nor grows."""

    def measuring(layer: Any) -> Callable[..., Any]:
        def call(x: Any, **options: Any) -> Any:
            layer.moving_variance.assign(tf.fill(layer.moving_variance.shape, tf.reduce_mean(x * x)))
            return type(layer).call(layer, x, **options)

        return call

    norms = [layer for layer in model.layers if isinstance(layer, layers.BatchNormalization)]
    for layer in norms:
        layer.call = measuring(layer)
    model(sample, training=False)
    for layer in norms:
        del layer.call


BUILDERS = {
    "resnet50": application("ResNet50"),
    "mobilenet_v2": application("MobileNetV2"),
    "mobilenet_v3": application("MobileNetV3Large"),
    "efficientnet_b0": application("EfficientNetB0"),
    "transformer": transformer,
    "lstm": lstm,
    "style_net": style_net,
}
