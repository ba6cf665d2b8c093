"""Batch norm and local response norm."""

from __future__ import annotations

import numpy as np

from migrate.frontends.tensorflow.export.registry import Op, lowers
from migrate.frontends.tensorflow.export.windows import taps
from rewrites.ir.values import Value, count


@lowers(
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    "In training mode it uses the batch's statistics, as TensorFlow does.",
)
def batch_norm(op: Op, x: Value, scale: Value, offset: Value, mean: Value, variance: Value) -> list[Value]:
    axis = 1 if op["data_format"].startswith("NC") else x.rank - 1
    wide, epsilon = x.cast(scale.dtype), op["epsilon"]
    spare = scale.like(0)  # The last three outputs are for the gradient, which does not read this one.

    def spread(vector: Value) -> Value:
        return vector.along(axis, x.rank)

    if not op["is_training"]:
        factor = scale / (variance + epsilon).apply("Sqrt")
        return [(wide * spread(factor) + spread(offset - mean * factor)).cast(x.dtype), *[mean, variance] * 2, spare]

    others = [other for other in range(x.rank) if other != axis]
    is_layer_norm = x.shape[0] == 1 and x.made_by("Reshape") is not None  # Keras writes its layer norm this way.
    if not is_layer_norm:
        op.remark(
            "A batch norm was frozen in training mode, so it normalises by each batch's own statistics. "
            "The engine does the same. If that is a mistake, freeze the model again with is_training=False."
        )
    centre = wide.reduce("Mean", others, True)
    centred = wide - centre
    spreads = (centred * centred).reduce("Mean", others, True)
    y = centred / (spreads + epsilon).apply("Sqrt") * spread(scale) + spread(offset)
    n = op.b.scalar(count(x.size(other) for other in others)).cast(scale.dtype)
    statistics = [centre.squeeze(*others), spreads.squeeze(*others) * (n / (n - 1).maximum(1))]
    if (rate := op["exponential_avg_factor"]) != 1:
        statistics = [old * (1 - rate) + new * rate for old, new in zip((mean, variance), statistics, strict=True)]
    return [y.cast(x.dtype), *statistics, centre.squeeze(*others), spreads.squeeze(*others), spare]


@lowers("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3")
def batch_norm_slope(op: Op, gradient: Value, x: Value, *vectors: Value) -> list[Value]:
    axis = 1 if op["data_format"].startswith("NC") else x.rank - 1
    others = [other for other in range(x.rank) if other != axis]
    scale, mean, variance = (vector.along(axis, x.rank) for vector in vectors[:3])
    deviation, slope = (variance + op["epsilon"]).apply("Sqrt"), gradient.cast(scale.dtype)
    normal = (x.cast(scale.dtype) - mean) / deviation
    totals = [(slope * normal).reduce("Sum", others), slope.reduce("Sum", others)]
    if op["is_training"]:
        slope = slope - slope.reduce("Mean", others, True) - normal * (slope * normal).reduce("Mean", others, True)
    return [(slope * (scale / deviation)).cast(x.dtype), *totals]


@lowers("BatchNormWithGlobalNormalization", cheap=True)
def retired_batch_norm(op: Op, x: Value, mean: Value, variance: Value, offset: Value, scale: Value) -> Value:
    factor = (scale if op["scale_after_normalization"] else 1) / (variance + op["variance_epsilon"]).apply("Sqrt")
    return x * factor + (offset - mean * factor)


@lowers("LRN", "The number of channels must be fixed.")
def local_response_norm(op: Op, x: Value) -> Value:
    """Use plain ops: TensorRT's layer has a narrow window, and ONNX Runtime's refuses some parameters."""
    channels = x.fixed(3, "the number of channels")
    radius, squares = min(op["depth_radius"], channels - 1), x * x
    if radius == channels - 1:
        total = squares.reduce("Sum", 3, True)
    elif radius <= 5:
        first, *others = taps(squares.pad_axis(3, radius, radius), [3], [2 * radius + 1], [1], [1])
        total = sum(others, first)
    else:
        total = squares @ (abs(np.subtract.outer(np.arange(channels), np.arange(channels))) <= radius)
    return x * (total * op["alpha"] + op["bias"]).apply("Pow", x.like(-op["beta"]))


@lowers("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(op: Op, logits: Value, labels: Value) -> list[Value]:
    logs = logits.apply("LogSoftmax", axis=1)
    if labels.is_float:
        return [-(labels * logs).reduce("Sum", 1), logs.apply("Exp") - labels]
    chosen = labels.cast(np.int64).unsqueeze(1).eq(op.b.arange(logits.size(1)))
    return [-chosen.where(logs, 0).reduce("Sum", 1), logs.apply("Exp") - chosen.cast(logs.dtype)]
