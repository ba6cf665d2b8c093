"""Read what the user states about kept plugins: their outputs (--plugin-output) and their fields (--set)."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from migrate.errors import InputError, suggest
from migrate.frontends.uff.graph import ORIGINAL, Edge, UffNode
from migrate.options import Options, ShapeRange, split_assignments

TYPES = ("float32", "float16", "int32")
MOST_OUTPUTS = 64
LOOKUP_FIELDS = ("plugin_version", "plugin_namespace")
"""TensorRT's parser finds a plugin by its name and these two strings, which default to "1" and ""."""


class PluginOutput(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float32"


def stated_outputs(options: Options, plugins: Collection[str]) -> dict[Edge, PluginOutput]:
    """Parse each NODE[:INDEX]=SHAPE[:TYPE]."""
    given = [options.plugin_outputs] if isinstance(options.plugin_outputs, str) else options.plugin_outputs
    stated: dict[Edge, PluginOutput] = {}
    for name, text in split_assignments(given, "--plugin-output").items():
        edge = Edge(name, 0) if name in plugins else Edge.parse(name)
        if edge.node not in plugins:
            known = f"The kept plugins are at {', '.join(map(repr, plugins))}." if plugins else "Leave it out."
            raise InputError(f"--plugin-output {name} names no kept plugin.", suggest(name, list(plugins)), known)
        if edge in stated or (edge.port or 0) >= MOST_OUTPUTS:
            raise InputError(f"--plugin-output {name} repeats an output, or its index is {MOST_OUTPUTS} or more.")
        shape, _, dtype = (text or "").partition(":")
        problem = InputError(
            f"--plugin-output {name} needs one shape and, after a colon, one of {', '.join(TYPES)}: not {text!r}.",
            f"Include the batch axis, as in  --plugin-output {name}=1x100:int32",
        )
        try:
            sizes = ShapeRange.parse(name, shape)
        except InputError:
            raise problem from None
        if not 0 < len(sizes.min) <= 8 or sizes.min != sizes.max or dtype not in ("", *TYPES):
            raise problem
        stated[edge] = PluginOutput(sizes.min, dtype or "float32")
    return stated


def split_pins(pins: Mapping[str, Any], nodes: Mapping[str, UffNode]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the values of --set that pin tensors, and those of the form NODE.FIELD for a node that is a plugin."""
    owners = {name: nodes.get(name.rpartition(".")[0]) for name in pins if name not in nodes}
    fields = {name: pins[name] for name, node in owners.items() if node is not None and node.op.startswith("_")}
    return {name: value for name, value in pins.items() if name not in fields}, fields


def attributes(plugin: UffNode, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the ONNX attributes for a plugin's fields.

    TensorRT's parser hands on those that the plugin's creator lists. As in UFF, the value decides the type: an
    integer or a bool becomes kINT32, a float kFLOAT32, and a string kCHAR.
    """
    own = {key.rpartition(".")[2]: value for key, value in overrides.items() if key.rpartition(".")[0] == plugin.name}
    stored = {key: value for key, value in plugin.fields.items() if key not in (ORIGINAL, "inputs_orders")}
    found = {}
    for key, value in sorted({**stored, **own}.items()):
        items = list(value) if isinstance(value, list | tuple) else [value]
        is_text = all(isinstance(item, str) for item in items)
        is_int32 = all(isinstance(item, int) and -(2**31) <= item < 2**31 for item in items)
        is_float = all(isinstance(item, int | float) for item in items) and any(isinstance(i, float) for i in items)
        if not items or not (is_text or is_int32 or is_float):
            if items and (key in own or key in plugin.plugin_fields):
                raise InputError(
                    f"the field {key!r} of the plugin {plugin.name!r} is {value!r:.60}, which TensorRT cannot pass on.",
                    f"Give text, 32-bit integers or floats:  --set {plugin.name}.{key}=VALUE",
                )
            continue
        typed = list(map(str if is_text or key in LOOKUP_FIELDS else int if is_int32 else float, items))
        found[key] = typed if isinstance(value, list | tuple) else typed[0]
    return found
