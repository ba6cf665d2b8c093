"""Shape arithmetic that constant folding cannot remove."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rewrites.driver import whole_graph
from rewrites.ir import fold, kinds
from rewrites.ir.graph import Graph, reachable
from rewrites.ir.retrace import Retracer
from rewrites.ir.values import Node, Value


def shape_tensors(graph: Graph) -> set[Value]:
    """Return the run-time tensors whose elements decide some other tensor's shape."""
    sizes = [x for node in graph.walk() for i, x in enumerate(node.inputs) if i in kinds.SIZE_INPUTS.get(node.op, ())]
    found = reachable(sizes, lambda x: () if x.node is None or x.node.op in ("Shape", "Size") else x.node.inputs)
    return {x for x in found if x.node is not None}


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


class _Flattener(Retracer):
    def __init__(self, source: Graph, wide: set[Value]) -> None:
        super().__init__(source)
        self.wide = wide

    def plain(self, translated: Any) -> Any:
        return translated.flat().reshape(translated.places.shape) if isinstance(translated, _Picked) else translated

    def node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        tensors = (*node.inputs, *node.outputs)
        if not self.wide.isdisjoint(tensors) and all(tensor.static for tensor in tensors):
            results = self._flattened(node, args)
            if results is not None:
                return [result if result.places.ndim > 1 else self.plain(result) for result in results]
        return super().node(node, [self.plain(x) for x in args])

    def _flattened(self, node: Node, args: list[Any]) -> list[_Picked] | None:
        shape = [node.y.fixed(axis) for axis in range(node.y.rank)]
        if node.op in kinds.MOVES and node.has_constant_options:
            parts = [_picked(x) for x in args[: len(node.operands)]]
            starts = np.cumsum([0, *(part.vector.fixed(0) for part in parts)])
            data = [part.places + start for part, start in zip(parts, starts, strict=False)]
            vector = self.b.concat([part.vector for part in parts])
            return [_Picked(vector, places) for places in fold.move_like(node, data)]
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
