"""Which ops can work in any layout, and how the axes of their tensors correspond. Any other op keeps its layout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from rewrites.ir import kinds
from rewrites.ir.values import Node, Value

Order: TypeAlias = tuple[int, ...]
"""A layout: the tensor is stored as `tensor.transpose(order)`."""

ONE_AXIS = ("Concat", "Split", "Softmax", "LogSoftmax", "ArgMax", "ArgMin", "Gather")
PER_AXIS_INPUT = ("Slice", "Pad", "Tile", "CumSum", "Expand")


@dataclass(frozen=True)
class Follows:
    """An op has `rank` axes of its own. Each tensor that carries the layout lists which of them it has."""

    rank: int
    inputs: dict[int, Order]
    output: Order

    def tensors(self, node: Node) -> list[tuple[Value, Order]]:
        return [*((node.inputs[i], axes) for i, axes in self.inputs.items()), *((y, self.output) for y in node.outputs)]


def induced(order: Order, axes: Order) -> Order:
    """Return the layout of a tensor that has these of the op's axes, when the op works in `order`."""
    return tuple(axes.index(axis) for axis in order if axis in axes)


def extended(order: Order, axes: Order, rank: int) -> Order:
    """Return an order for the op that gives a tensor with these axes this layout. Others stay by their neighbours."""
    result = [axes[position] for position in order]
    for axis in range(rank):
        if axis not in result:
            is_before_channels = axis + 1 in result[2:] and axis == 1
            place = result.index(axis + 1) if is_before_channels else result.index(axis - 1) + 1 if axis else 0
            result.insert(place, axis)
    return tuple(result)


def follows(node: Node) -> Follows | None:
    op, rank = node.op, max(node.y.rank, node.x.rank if node.inputs else 0)
    every = tuple(range(rank))
    if rank < 2 or (op == "Identity" and not node.y.outputs) or not node.y.from_data:
        return None
    if any(value.dtype.name in ("int8", "uint8") for value in (node.x, node.y)):
        return None  # TensorRT has bytes only at the boundary, so it cannot transpose them.
    if op in kinds.ELEMENTWISE or op == "Concat":
        return Follows(rank, {i: every[rank - x.rank :] for i, x in enumerate(node.inputs) if x.rank}, every)
    if op in kinds.REDUCTIONS or op in ("Squeeze", "Unsqueeze"):
        if (axes := node.axes) is None:
            return None
        rest = tuple(axis for axis in every if axis not in axes)
        return Follows(rank, {0: every if node.x.rank == rank else rest}, every if node.y.rank == rank else rest)
    if op in ONE_AXIS and node.x.rank == rank and (op != "Gather" or node.inputs[1].rank <= 1):
        return Follows(rank, {0: every}, every if node.y.rank == rank else every[: node.axis] + every[node.axis + 1 :])
    if op in PER_AXIS_INPUT and node.x.rank == rank:
        axes_input = node.arg({"Slice": 3, "CumSum": 1}.get(op, 99))
        is_plain = (op != "Pad" or len(node.inputs) < 4) and (op != "Expand" or node.inputs[1].shape == (rank,))
        if is_plain and (axes_input is None or axes_input.const is not None):
            return Follows(rank, {0: every}, every)
    return None
