"""Helpers for `migrate.convert(edit=...)`. Each changes one named tensor, and all that reads it reads the result.

    def edit(graph):
        rewrites.edit.permute(graph, "features", [1, 0, 2, 3])    # [256, 1, 24, 24] becomes [1, 256, 24, 24]
        rewrites.edit.unsqueeze(graph, "kernel", [2])             # [256, 1, 4, 4] becomes [256, 1, 1, 4, 4]

They work on any `onnx_graphsurgeon.Graph` of opset 13 or later, and return the new tensor.
"""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from rewrites.ir.graph import Graph
from rewrites.ir.serialise import to_model

__all__ = ["EditError", "permute", "reshape", "unsqueeze"]


class EditError(ValueError):
    """The tensor does not exist, or the change does not fit its shape."""


def permute(graph: gs.Graph, name: str, order: Sequence[int]) -> gs.Variable:
    """Put the axes in this order, as `numpy.transpose` does."""
    tensor = _find(graph, name)
    rank = len(order if tensor.shape is None else tensor.shape)
    perm = [axis + rank if axis < 0 else axis for axis in order]
    if sorted(perm) != list(range(rank)):
        raise EditError(f"{list(order)} is no order of the {rank} axes of {name!r}")
    shape = None if tensor.shape is None else [tensor.shape[axis] for axis in perm]
    return _insert(graph, tensor, "Transpose", shape, None, perm=perm)


def unsqueeze(graph: gs.Graph, name: str, axes: Sequence[int]) -> gs.Variable:
    """Add axes of size 1, at these places in the result."""
    tensor, shape = _find(graph, name), None
    if tensor.shape is not None:
        rank, sizes = len(tensor.shape) + len(axes), iter(tensor.shape)
        places = {axis % rank for axis in axes if -rank <= axis < rank}
        if len(places) != len(axes):
            raise EditError(f"the axes {list(axes)} do not fit {name!r}, which has shape {list(tensor.shape)}")
        shape = [1 if axis in places else next(sizes) for axis in range(rank)]
    return _insert(graph, tensor, "Unsqueeze", shape, axes)


def reshape(graph: gs.Graph, name: str, shape: Sequence[int]) -> gs.Variable:
    """Give the same elements another shape, in which one size may be -1."""
    tensor, sizes = _find(graph, name), list(shape)
    if sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
        raise EditError(f"{sizes} is no shape: sizes must be positive, but for one -1")
    if tensor.shape is not None and all(isinstance(size, int) for size in tensor.shape):
        total = math.prod(tensor.shape)
        sizes = [total // -math.prod(shape) if size == -1 else size for size in sizes]
        if math.prod(sizes) != total:
            raise EditError(f"{name!r} has shape {list(tensor.shape)}, which cannot become {list(shape)}")
    return _insert(graph, tensor, "Reshape", [None if size == -1 else size for size in sizes], shape)


def _find(graph: gs.Graph, name: str) -> gs.Tensor:
    tensors = graph.tensors()
    for candidate in (name.removesuffix(":0"), name):
        if candidate in tensors:
            return tensors[candidate]
    near = difflib.get_close_matches(name, [known for known in tensors if "#" not in known and ":0" not in known])
    raise EditError(
        f"the graph has no tensor {name!r}" + (f"; did you mean {' or '.join(map(repr, near))}?" if near else "")
    )


def _insert(
    graph: gs.Graph, tensor: gs.Tensor, op: str, shape: Any, operand: Sequence[int] | None, **attrs: Any
) -> gs.Variable:
    """Add an op after a tensor, and give it the tensor's name so that edits chain. A graph's input keeps its name."""
    spare = f"{tensor.name}#edit{len(graph.nodes)}"
    result = gs.Variable(spare, tensor.dtype, shape)
    for reader in list(tensor.outputs):
        reader.inputs = [result if value is tensor else value for value in reader.inputs]
    graph.outputs = [result if value is tensor else value for value in graph.outputs]
    if not any(value is tensor for value in graph.inputs):
        result.name, tensor.name = tensor.name, spare
    operands = [] if operand is None else [gs.Constant(f"{spare}/operand", np.array(operand, np.int64))]
    graph.nodes.append(gs.Node(op, spare, attrs, [tensor, *operands], [result]))
    return result


def to_editable(graph: Graph, hidden: Collection[str] = ()) -> gs.Graph:
    """Return a copy made of graphsurgeon's own classes, with every tensor's type and shape filled in."""
    editable = gs.import_onnx(to_model(graph, hidden=hidden))
    known = {value.name: value for node in graph.walk() for value in node.outputs}
    for name, tensor in editable.tensors().items():
        if name in known:
            tensor.dtype = known[name].dtype
            tensor.shape = [s if isinstance(s, int) else str(s) for s in known[name].shape]
    return editable
