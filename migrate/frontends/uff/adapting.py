"""Hand a node its operands as the UFF parser did: a plugin's images as NCHW, and crops to a layer one by one.

TensorRT's layers took any leading axes as a batch, so the configs of two-stage detectors deleted the reshapes that
TensorFlow needs around a box head. Arrays and `Value`s are only transposed and reshaped here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

from migrate.frontends.uff import layouts
from migrate.frontends.uff.graph import UffGraph, UffNode
from migrate.frontends.uff.stock.catalogue import CATALOGUE

DENSE = frozenset(["FullyConnected", "_MatMul", "Flatten"])
SOFTMAX = frozenset(["Softmax", "_Softmax"])
LAYERS = layouts.SPATIAL | DENSE | SOFTMAX | {"_BiasAdd", "Pad", "_Pad"}
KEEPS_BOXES = LAYERS | layouts.ELEMENTWISE | {"Concat", "_ConcatV2", "Squeeze", "_Squeeze"}


def mark_box_heads(graph: UffGraph, cuts: Collection[str]) -> None:
    """Mark the nodes whose results are [images, boxes, ...], from each plugin that crops."""
    pending = [node for node in graph.nodes.values() if node.is_stock and CATALOGUE[node.op].gives == "crops"]
    found = {node.name for node in pending}
    while pending:
        source = pending.pop()
        for node in graph.consumers[source.name] if source.name not in cuts else ():
            if node.name not in found and node.op in KEEPS_BOXES:
                _drop_output_shape(node, source.name)
                found.add(node.name)
                pending.append(node)
    for node in graph.nodes.values():
        node.per_box = node.name in found


def _drop_output_shape(node: UffNode, source: str) -> None:
    """A transposed convolution's shape was read from a deleted reshape, so it follows from the strides instead."""
    if node.op == "_Conv2DBackpropInput" and len(node.inputs) >= 3:
        is_planar, strides = not layouts.is_channels_last(node), node.integers("strides")
        is_first = node.inputs[0].node == source  # As the sample's config connects it: data, shape, kernel.
        node.op, node.inputs = "ConvTranspose", node.inputs[:3:2] if is_first else node.inputs[2:0:-1]
        node.fields = {
            "inputs_orders": ["NC+" if is_planar else "N+C", "+KC"],
            "strides": strides[2:] if is_planar else strides[1:3],
            "implicit_padding": node.choice("padding", ("SAME", "VALID")).lower(),
        }
    elif node.op == "ConvTranspose":
        node.inputs = node.inputs[:2]


def computed(node: UffNode, operands: list[Any], compute: Callable[[list[Any]], list[Any]]) -> list[Any]:
    if node.is_stock and node.fields.get("channels_last"):
        plugin = CATALOGUE[node.op]
        results = compute([_moved(x, -1, 1) if i in plugin.images else x for i, x in enumerate(operands)])
        axis = {"image": 1, "crops": 2}.get(plugin.gives)
        return results if axis is None else [_moved(results[0], axis, -1)]
    if not node.per_box or node.op not in LAYERS:
        return compute(operands)
    _, boxes, *sizes = operands[0].shape
    is_flat = node.op in DENSE or (node.op in SOFTMAX and sizes[1:] == [1, 1])
    y = compute([operands[0].reshape([-1, *([math.prod(sizes)] if is_flat else sizes)]), *operands[1:]])[0]
    return [y.reshape([-1, boxes, *y.shape[1:]])]


def _moved(x: Any, source: int, target: int) -> Any:
    order = list(range(len(x.shape)))
    order.insert(target % len(x.shape), order.pop(source))
    return x.transpose(order)
