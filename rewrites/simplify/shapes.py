"""Shape arithmetic that constant folding cannot remove."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from rewrites.driver import whole_graph
from rewrites.ir import fold, kinds
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Node, Value


def shape_tensors(graph: Graph) -> set[Value]:
    """The run-time tensors whose elements decide some other tensor's shape."""
    pending = [x for node in graph.walk() for i, x in enumerate(node.inputs) if i in kinds.SIZE_INPUTS.get(node.op, ())]
    found: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in found and value.node is not None:
            found.add(value)
            pending.extend(value.node.inputs if value.node.op not in ("Shape", "Size") else ())
    return found


@whole_graph
def flatten_shape_tensors(graph: Graph) -> Graph | None:
    """Compute shapes with vectors only, since TensorRT 8.2 refuses a shape tensor of two or more dimensions.

    Before: pads[8] -> Reshape[4, 2] -> Slice[::-1] -> Transpose -> Reshape[8] -> Pad
    After:  pads[8] -> Gather[6, 4, 2, 0, 7, 5, 3, 1] -> Pad
    """
    wide = {value for value in shape_tensors(graph) if value.rank > 1 and value.static}
    return _Flattener(graph, wide).run() if wide else None


@dataclass(frozen=True)
class _Picked:
    """A tensor whose elements are picked from a vector."""

    vector: Value
    places: np.ndarray

    def flat(self) -> Value:
        whole = np.array_equal(self.places.ravel(), np.arange(self.vector.fixed(0)))
        return self.vector if whole else self.vector.gather(self.places.ravel())


def _picked(tensor: Value | _Picked) -> _Picked:
    if isinstance(tensor, _Picked):
        return tensor
    vector = tensor.reshape([-1])
    return _Picked(vector, np.arange(vector.fixed(0)).reshape([tensor.fixed(axis) for axis in range(tensor.rank)]))


def _plain(tensor: Any) -> Any:
    return tensor.flat().reshape(tensor.places.shape) if isinstance(tensor, _Picked) else tensor


class _Flattener(Retracer):
    def __init__(self, source: Graph, wide: set[Value]) -> None:
        super().__init__(source)
        self.wide = wide

    def output(self, tensor: Any) -> Mapping[str, Value]:
        return {tensor.name: _plain(self.get(tensor))}

    def body(self, body: gs.Graph, inputs: Sequence[Any]) -> list[Any]:
        return [_plain(result) for result in super().body(body, inputs)]

    def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        tensors = (*node.inputs, *node.outputs)
        if not self.wide.isdisjoint(tensors) and all(tensor.static for tensor in tensors):
            results = self._flattened(node, args)
            if results is not None:
                return [result if result.places.ndim > 1 else _plain(result) for result in results]
        return super().node(node, [_plain(x) for x in args])

    def _flattened(self, node: Node, args: list[Any]) -> list[_Picked] | None:
        shape = [node.y.fixed(axis) for axis in range(node.y.rank)]
        if node.op in kinds.MOVES:
            count = len(args) if node.op == "Concat" else 1
            if any(x is not None and x.const is None for x in node.args[count:]):
                return None
            parts = [_picked(x) for x in args[:count]]
            starts = np.cumsum([0, *(part.vector.fixed(0) for part in parts)])
            data: list[Any] = [part.places + start for part, start in zip(parts, starts, strict=False)]
            data += [None if x is None else x.const for x in node.args[count:]]
            vector = self.b.concat([part.vector for part in parts])
            return [
                _Picked(vector, places)
                for places in fold.move(node.op, data, node.attrs, [y.shape for y in node.outputs])
            ]
        if node.op in kinds.ELEMENTWISE and node.op != "Clip":
            operands = [_Picked(part.vector, np.broadcast_to(part.places, shape)).flat() for part in map(_picked, args)]
            result = self.b.op(node.op, *operands, **node.attrs)
        elif node.op in fold.SYMBOLIC_REDUCTIONS and (axes := node.axes) is not None:
            x = _picked(args[0])
            rows = np.moveaxis(x.places, axes, range(len(axes))).reshape(-1, int(np.prod(shape)))
            result = x.vector.gather(rows[0])
            for row in rows[1:]:
                result = result.apply(fold.SYMBOLIC_REDUCTIONS[node.op], x.vector.gather(row))
        else:
            return None
        return [_Picked(result, np.arange(result.fixed(0)).reshape(shape))]
