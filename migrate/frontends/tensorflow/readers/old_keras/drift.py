"""What Keras 2 once did by default or on Theano, and today's tf-keras would do differently without a word."""

from __future__ import annotations

import functools
import re
from typing import Any

import tf_keras

from migrate.errors import ConversionError
from migrate.events import Log
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.readers.lambdas.layers import layers_in

OLD_DEFAULTS: dict[str, dict[str, Any]] = {
    "GRU": {"reset_after": False},
    "GRUCell": {"reset_after": False},
    "Flatten": {"data_format": "channels_last"},
}
FOR_TRAINING = re.compile(r"\w+_(initializer|regularizer|constraint)")
ALIASES = {"relu6": tf.nn.relu6, "softmax_v2": tf.nn.softmax, "FixedDropout": tf_keras.layers.Dropout}
"""Names that Keras, its applications and the EfficientNet package saved, and that it no longer knows."""
UNLIKE_ON_THEANO = re.compile(r"Conv\dDTranspose|Deconvolution2D|(Separable|Depthwise)Conv\w+|ConvLSTM2D")


def restore_defaults(config: Any) -> None:
    """Spell out the old defaults in place, and drop what only training needs, which may name the author's classes."""
    for layer in list(layers_in(config)):
        kind, settings = layer["class_name"], layer["config"]
        if kind == "Sequential":
            _add_input(settings["layers"] if isinstance(settings, dict) else settings)
        elif isinstance(settings, dict) and isinstance(kind, str) and hasattr(tf_keras.layers, kind):
            kept = {key: _number(value) for key, value in settings.items() if not FOR_TRAINING.fullmatch(key)}
            settings.clear()
            settings.update(OLD_DEFAULTS.get(kind, {}) | kept)
            if kind == "Embedding" and "int" in str(settings.get("dtype")):  # It once was the type of the input.
                settings["dtype"] = "float32"


def _number(value: Any) -> Any:
    return value["value"] if isinstance(value, dict) and value.get("type") == "ndarray" else value


def _add_input(layers: list[Any]) -> None:
    first = layers[0]["config"] if layers and layers[0]["class_name"] == "Embedding" else {}
    if "batch_input_shape" in first:
        given = {key: first[key] for key in ("batch_input_shape", "dtype") if key in first}
        layers.insert(0, {"class_name": "InputLayer", "config": {"name": f"{first['name']}_input", **given}})


def classes_of(config: Any, version: str, on_theano: bool, log: Log) -> dict[str, Any]:
    """Return the objects that Keras must use in place of its own."""
    classes, layers = dict(ALIASES), [layer for layer in layers_in(config) if isinstance(layer["config"], dict)]
    if any(x["class_name"] == "UpSampling2D" and x["config"].get("interpolation") == "bilinear" for x in layers):
        if re.fullmatch(r"2\.[0-3]\.\d+", version):  # Those in TensorFlow end in "-tf".
            classes["UpSampling2D"] = _CornerUpSampling
        elif version == "2.2.4-tf":
            log.warn("Bilinear upsampling is taken as in TensorFlow 2. This Keras also came with TensorFlow 1.")
    for kind, settings in ((str(layer["class_name"]), layer["config"]) for layer in layers if on_theano):
        is_padded = settings.get("padding", settings.get("border_mode")) == "same"
        if UNLIKE_ON_THEANO.fullmatch(kind) or (is_padded and re.fullmatch(r"AveragePooling\dD|MaxPooling3D", kind)):
            raise ConversionError(
                f"layer {settings.get('name')!r} ({kind}) was trained on Theano, where it computes something else.",
                "Rebuild the model in today's Keras, compare it with the old one, and convert that.",
            )
    if on_theano:
        classes |= {f"Conv{rank}D": _on_theano(f"Conv{rank}D", _TrueConvolution) for rank in (1, 2, 3)}
        classes |= {f"MaxPooling{rank}D": _on_theano(f"MaxPooling{rank}D", _PoolPaddedFirst) for rank in (1, 2)}
    return classes


@functools.cache
def _on_theano(kind: str, mixin: type) -> type:
    return type(kind, (mixin, getattr(tf_keras.layers, kind)), {})


def _padded(layer: Any, x: Any, amounts: list[tuple[int, int]], fill: float = 0) -> Any:
    first = layer.data_format == "channels_first"
    return tf.pad(x, [*[(0, 0)] * (1 + first), *amounts, *[(0, 0)] * (not first)], constant_values=fill)


class _TrueConvolution:
    """Theano turns the kernel round, and pads by half of it at the start whatever the stride."""

    def convolution_op(self: Any, inputs: Any, kernel: Any) -> Any:
        if self.padding == "same":
            spans = [(size - 1) * rate + 1 for size, rate in zip(self.kernel_size, self.dilation_rate, strict=True)]
            inputs = _padded(self, inputs, [(span // 2, (span - 1) // 2) for span in spans])
        axes = ["W", "HW", "DHW"][self.rank - 1]
        layout = f"NC{axes}" if self.data_format == "channels_first" else f"N{axes}C"
        turned = tf.reverse(kernel, list(range(self.rank)))
        return tf.nn.convolution(inputs, turned, list(self.strides), "VALID", layout, list(self.dilation_rate))


class _PoolPaddedFirst:
    """On Theano, "same" puts all of a window's padding at the start, or all but one if its size is odd."""

    def call(self: Any, inputs: Any) -> Any:
        if self.padding != "same":
            return super().call(inputs)  # type: ignore[misc]
        after = [int(size > 2 and size % 2) for size in self.pool_size]
        amounts = [(size - 1 - end, end) for size, end in zip(self.pool_size, after, strict=True)]
        axes = "HW"[-len(amounts) :]
        layout = f"NC{axes}" if self.data_format == "channels_first" else f"N{axes}C"
        padded = _padded(self, inputs, amounts, inputs.dtype.min)
        return tf.nn.max_pool(padded, self.pool_size, self.strides, "VALID", layout)


class _CornerUpSampling(tf_keras.layers.UpSampling2D):
    """Keras on its own resized from the corner of a pixel, and TensorFlow 2 does from its centre."""

    def call(self, inputs: Any) -> Any:
        if self.interpolation != "bilinear":
            return super().call(inputs)
        first = self.data_format == "channels_first"
        x = tf.transpose(inputs, [0, 2, 3, 1]) if first else inputs
        y = v1.image.resize_bilinear(x, tf.shape(x)[1:3] * self.size)
        return tf.ensure_shape(tf.transpose(y, [0, 3, 1, 2]) if first else y, self.compute_output_shape(inputs.shape))
