"""The inputs of a UFF graph. The old parser took them in other shapes than the layers behind them, and adapted them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from migrate.errors import InputError
from migrate.frontends.model import Input
from migrate.frontends.uff import layouts
from migrate.frontends.uff.file import MOST_AXES, element_type
from migrate.frontends.uff.graph import UffGraph, UffNode
from migrate.options import ShapeRange

LARGEST_DECLARED = 1 << 27
"""An input with more elements is accepted only if the user gives its shape."""


def describe(graph: UffGraph, node: UffNode, given: ShapeRange | None) -> Input:
    dtype = element_type(node) if node.op == "Input" else np.dtype(np.float32)
    if dtype is None:
        raise InputError(
            f"input {node.name!r} has a type that UFF could not store, such as uint8 or bool.",
            "Name the node that casts it with --input, or pin it with --set.",
        )
    declared = None if given else layouts.likely_shape(graph, node)
    if declared and (len(declared) > MOST_AXES or abs(math.prod(declared)) > LARGEST_DECLARED):
        raise InputError(
            f"input {node.name!r} declares the absurd shape {declared[:12]}.",
            f"Give its own:  --input {node.name}=SHAPE",
        )
    return Input(node.name, node.name, dtype, declared, given)


def adapted(graph: UffGraph, node: UffNode, x: Any) -> Any:
    """Adapt an array or a `Value` to the layers: planar images become NHWC, and [n, 1, 1] becomes a vector."""
    shape = [size if isinstance(size, int) else -1 for size in x.shape]
    if layouts.is_planar(graph, node, shape):
        return x.transpose([0, 2, 3, 1])
    likely = layouts.likely_shape(graph, node)
    if likely and likely[0] < 0 and len(likely) != len(shape) and min(*likely[1:], *shape[1:], 1) > 0:
        return x.reshape(likely) if math.prod(likely[1:]) == math.prod(shape[1:]) else x
    return x
