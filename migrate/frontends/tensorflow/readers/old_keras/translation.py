"""The settings and weights of Keras 1's layers, in the terms of Keras 2."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

CLASSES = {
    **{f"{kind}Convolution{rank}D": f"Conv{rank}D" for kind in ("", "Atrous") for rank in (1, 2, 3)},
    **{f"SpatialDropout{rank}D": "Dropout" for rank in (1, 2, 3)},
    "Deconvolution2D": "Conv2DTranspose",
    "SeparableConvolution2D": "SeparableConv2D",
    "TimeDistributedDense": "Dense",
}
KEYS = {
    **dict.fromkeys(("subsample", "subsample_length", "stride"), "strides"),
    **{"nb_filter": "filters", "filter_length": "kernel_size", "atrous_rate": "dilation_rate", "length": "size"},
    **{"border_mode": "padding", "pool_length": "pool_size", "bias": "use_bias", "p": "rate", "sigma": "stddev"},
    **{"output_dim": "units", "inner_activation": "recurrent_activation"},
}
DROPPED = re.compile(
    r"(\w+_)?(init|regularizer|constraint)|dropout(_[WU])?|consume_less|input_(dim|length|dtype)|batch_input_shape|"
    r"dim_ordering|output_shape|mode|nb_row|nb_col|kernel_dim\d"
)
SPATIAL = re.compile(r"\w*(Conv|Pooling|UpSampling|ZeroPadding|Cropping)[23]D\w*")


def translated(spec: dict[str, Any], ordering: str) -> dict[str, Any]:
    """Translate a layer. `ordering` is the model's, since Keras 1 left it out of some layers."""
    kind, old = CLASSES.get(spec["class_name"], spec["class_name"]), spec["config"]
    new = {KEYS.get(key, key): value for key, value in old.items() if not DROPPED.fullmatch(key)}
    if sizes := [old[key] for key in ("nb_row", "nb_col", "kernel_dim1", "kernel_dim2", "kernel_dim3") if key in old]:
        new["kernel_size"] = sizes
    if SPATIAL.fullmatch(kind):
        new["data_format"] = "channels_first" if old.get("dim_ordering", ordering) == "th" else "channels_last"
    if kind == "Embedding":
        new |= {"input_dim": old["input_dim"], "output_dim": new.pop("units")}
    elif kind.startswith("ZeroPadding"):
        new["padding"] = _padding(old["padding"], kind)
    elif kind in ("TimeDistributed", "Bidirectional"):
        new["layer"] = translated(old["layer"], ordering)
    elif kind == "Lambda":
        new["output_shape"] = None
    elif kind == "GRU":
        new["reset_after"] = False
    elif kind == "Flatten":
        new["data_format"] = "channels_last"
    return {"class_name": kind, "config": new}


def _padding(old: Any, kind: str) -> Any:
    if isinstance(old, dict):
        old = [old.get(f"{side}_pad", 0) for side in ("top", "bottom", "left", "right")[2 * (kind[-2] == "1") :]]
    return [old[:2], old[2:]] if kind == "ZeroPadding2D" and len(old) == 4 else old


def converted(layer: Any, weights: list[np.ndarray]) -> list[np.ndarray]:
    """Arrange the weights of Keras 1 as this layer, which is built, takes them."""
    kind = type(layer).__name__
    if kind == "TimeDistributed":
        return converted(layer.layer, weights)
    if kind == "Bidirectional":
        half = len(weights) // 2
        return [*converted(layer.forward_layer, weights[:half]), *converted(layer.backward_layer, weights[half:])]
    if kind in ("LSTM", "GRU") and len(weights) > 3:  # W, U and b for each gate. An LSTM has i, c, f, o.
        gates = (0, 2, 1, 3) if kind == "LSTM" else (0, 1, 2)
        return [np.concatenate([weights[3 * gate + part] for gate in gates], -1) for part in range(3)]
    if kind == "PReLU":  # Its shared axes were not saved.
        return [np.broadcast_to(weights[0], layer.weights[0].shape)]
    if "Conv" not in kind:
        return weights

    def kernel(w: np.ndarray) -> np.ndarray:
        if kind == "Conv1D":  # Keras 1.0 had the filters first.
            is_newer = w.shape[:2] == (layer.kernel_size[0], 1) and w.shape[3] == layer.filters
            return (w if is_newer else w.transpose(2, 3, 1, 0))[:, 0]
        w = w.transpose(*range(2, w.ndim), 1, 0) if layer.data_format == "channels_first" else w
        return w.swapaxes(2, 3) if kind == "Conv2DTranspose" else w

    return [kernel(w) if w.ndim > 1 else w for w in weights]
