"""Bring a configuration of Keras 3 into the form that today's Keras reads, with the meaning that it was saved with."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import keras
from keras.src import api_export, ops

from migrate.frontends.tensorflow.readers.lambdas.layers import layers_in

FAMILIES = {name: getattr(keras, name) for name in ("constraints", "initializers", "layers", "regularizers")}
OPS = {
    name.lower(): kind
    for module in (ops.image, ops.linalg, ops.math, ops.nn, ops.core, ops.numpy)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, keras.Operation) and kind.__module__ == module.__name__
}
"""The ops that a model may hold beside its layers. Some have moved, or changed their case."""
RENAMED: dict[str, dict[str, str | None]] = {
    "RandomRotation": {"value_range": None},
    "Reshape": {"new_shape": "newshape"},
    "Threshold": {"threshold_value": "threshold", "value": "default_value"},
}
FIRST_TO_KEEP_TRAINING = (3, 16)
"""Earlier versions save a call's default, which is `training=True` for augmentation, and override it in each run."""
WHOLE_AXIS = {"class_name": "__slice__", "config": {"start": None, "stop": None, "step": None}}


class RandomCrop(keras.layers.RandomCrop):
    """As in Keras 3.6 and 3.7, which crop at inference too. Earlier versions resize, and later ones do nothing."""

    def transform_images(self, images: Any, transformation: Any, training: bool = True) -> Any:
        return super().transform_images(images, transformation, True)


def update(config: Any, version: tuple[int, ...], own: Collection[str]) -> dict[str, type]:
    """Change the configuration in place, and return the classes that it then needs. `own` names the user's."""
    classes: dict[str, type] = {}
    for entry in list(layers_in(config)):
        name, settings = str(entry["class_name"]), entry["config"]
        for call in (call for call in entry.get("inbound_nodes", ()) if isinstance(call, dict)):
            if version < FIRST_TO_KEEP_TRAINING and call["kwargs"].get("training") is True:
                call["kwargs"]["training"] = False
            if name == "GetItem" and "module" not in entry:
                _spell_out_ellipsis(*call["args"])
        if name in own and "module" in entry:
            entry.update(module=None, registered_name=name)
        if name in own or not isinstance(settings, dict):
            continue
        if name == "RandomCrop" and version < (3, 6):
            entry.update(module="keras.layers", class_name="Resizing", registered_name=None)
            settings.pop("seed", None)
            settings["crop_to_aspect_ratio"] = True
        elif name == "RandomCrop" and version < (3, 8):
            entry["registered_name"], classes[name] = name, RandomCrop
        elif path := _present_name(entry):
            entry["module"], _, entry["class_name"] = path.rpartition(".")
            entry["registered_name"] = None
        for old, new in RENAMED.get(name, {}).items():
            if old in settings:
                value = settings.pop(old)
                settings.update({new: value} if new else {})
    return classes


def _present_name(entry: dict[str, Any]) -> str | None:
    """Return the one path by which Keras still loads a class of its own, if the entry needs one."""
    name, module = str(entry["class_name"]), str(entry.get("module"))
    # An .h5 file names no modules, so Keras takes its ops for layers. Only a layer can be trainable.
    is_node = "module" not in entry and "inbound_nodes" in entry
    if "trainable" not in entry["config"] if is_node else module.startswith("keras.src.ops."):
        op = OPS.get(name.lower())
        return f"{op.__module__}.{op.__name__}" if op else None
    if is_node and name == "Attention":  # Else its score_mode "dot" is taken for the function of that name.
        return "keras.layers.Attention"
    package, _, rest = module.replace(".src.", ".").partition(".")
    kind = getattr(FAMILIES.get(rest.partition(".")[0]), name, None)
    return api_export.get_name_from_symbol(kind) if package == "keras" and isinstance(kind, type) else None


def _spell_out_ellipsis(tensor: Any, key: Any) -> None:
    """Keras cannot read x[..., 0] back from an .h5 file."""
    for place, part in enumerate(key if isinstance(key, list) else ()):
        if isinstance(part, dict) and part.get("class_name") == "__ellipsis__":
            named = sum(other is not None for other in key) - 1
            key[place : place + 1] = [WHOLE_AXIS] * (len(tensor["config"]["shape"]) - named)
