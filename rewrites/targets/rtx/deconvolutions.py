"""Transposed convolutions for which TensorRT-RTX 1.6 has no kernel, or a wrong one."""

from __future__ import annotations

import numpy as np

from rewrites.driver import Outcome, rewrite
from rewrites.ir import kinds
from rewrites.ir.values import Node, Value

FUSIBLE = kinds.ELEMENTWISE | kinds.RESHAPES | {"BatchNormalization", "Transpose"}
WIDEST_GROUP = 3
"""Groups with up to this many output channels are known to load with dynamic shapes."""


@rewrite("ConvTranspose", sweeps=1)
def ungroup_deconvolution(node: Node) -> Outcome:
    """Merge the groups where a shape is dynamic: wide ones crash TensorRT, and a size that grows from 1 can go wrong.

    Before: 2 groups, with weights [a, b].  After: 1 group, with weights [[a, 0], [0, b]].
    """
    w, groups = node.inputs[1], node.attrs.get("group", 1)
    if groups == 1 or node.x.static or not w.static:
        return None
    dynamic = [axis for axis in range(2, node.y.rank) if not isinstance(node.y.shape[axis], int)]
    if w.fixed(1) <= WIDEST_GROUP and all(_smallest_output(node, axis) > 1 for axis in dynamic):
        return None
    channels, outputs, *kernel = w.sizes
    is_own = np.arange(w.fixed(0))[:, None] * groups // channels == np.arange(groups)
    w = w.unsqueeze(1) * is_own.reshape([*is_own.shape, *[1] * (w.rank - 1)])
    w = w.reshape([channels, groups * outputs, *kernel])
    return node.x.apply(node.op, w, node.arg(2), **{**node.attrs, "group": 1})


@rewrite("ConvTranspose", sweeps=1)
def undilate_deconvolution(node: Node) -> Outcome:
    """Put the dilation into the weights where there is also a stride, since TensorRT cannot build both at once.

    Before: weights [a, b] with a dilation of 2.  After: weights [a, 0, b].
    """
    w, (strides, rates, _) = node.inputs[1], _geometry(node)
    if max(strides) == 1 or max(rates) == 1 or not w.static:
        return None
    for axis, rate in enumerate(rates, 2):
        places = np.arange((w.fixed(axis) - 1) * rate + 1)
        w = w.pad_axis(axis, 0, 1).gather(np.where(places % rate, w.fixed(axis), places // rate), axis)
    changes = {"kernel_shape": list(w.shape[2:]), "dilations": [1] * len(rates)}
    return node.x.apply(node.op, w, node.arg(2), **{**node.attrs, **changes})


@rewrite("ConvTranspose", sweeps=1)
def fill_deconvolution_gaps(node: Node) -> Outcome:
    """Lengthen a kernel that is shorter than its stride with zeros, or the gaps between its copies may stay unwritten.

    Before: a kernel of 2 with a stride of 3.  After: a kernel of 3, and one more pixel cropped from the end.
    """
    w, (strides, rates, pads) = node.inputs[1], _geometry(node)
    if not w.static or "output_shape" in node.attrs or node.attrs.get("auto_pad", "NOTSET").startswith("SAME"):
        return None
    if not any(extras := [max(stride - w.fixed(axis), 0) for axis, stride in enumerate(strides, 2)]):
        return None
    w = w.pad([(0, 0), (0, 0), *((0, extra) for extra in extras)])
    ends = [end + extra * rate for end, extra, rate in zip(pads[len(extras) :], extras, rates, strict=True)]
    changes = {"kernel_shape": list(w.shape[2:]), "pads": [*pads[: len(extras)], *ends], "auto_pad": "NOTSET"}
    return node.x.apply(node.op, w, node.arg(2), **{**node.attrs, **changes})


@rewrite("ConvTranspose", sweeps=1)
def enlarge_deconvolution(node: Node) -> Outcome:
    """Compute one more stride of output and cut it off again.

    The engine fails to load if an output is smaller than its stride, or if a Cast is fused into the kernel, which the
    Slice prevents.

    Before: ConvTranspose(x).  After: Slice(ConvTranspose(Pad(x))).
    """
    strides = dict(enumerate(_geometry(node)[0], 2))
    axes = [axis for axis, stride in strides.items() if _smallest_output(node, axis) < stride]
    axes = axes or [2] * _is_cast(node.y)
    if not axes or "output_shape" in node.attrs:
        return None
    y = node.x.pad([(0, int(axis in axes)) for axis in range(node.x.rank)]).apply(node.op, *node.args[1:], **node.attrs)
    for axis in axes:
        y = y.slice(axis, 0, -strides[axis])
    return y


def _geometry(node: Node) -> tuple[list[int], list[int], list[int]]:
    """Return the strides, the dilations and the pads."""
    ones = [1] * (node.x.rank - 2)
    return (
        node.attrs.get("strides", ones),
        node.attrs.get("dilations", ones),
        node.attrs.get("pads", [0, 0] * len(ones)),
    )


def _smallest_output(node: Node, axis: int) -> int:
    if isinstance(size := node.y.shape[axis], int):
        return size
    (_, rates, pads), taps = _geometry(node), node.inputs[1].shape[axis]
    return max(
        ((taps if isinstance(taps, int) else 1) - 1) * rates[axis - 2] + 1 - sum(pads[axis - 2 :: len(rates)]), 1
    )


def _is_cast(y: Value) -> bool:
    """Say whether ops that TensorRT fuses or looks past lead from the tensor to a Cast."""
    pending, seen = list(y.outputs), set[Node]()
    while pending:
        if (reader := pending.pop()) not in seen and reader.op in FUSIBLE:
            seen.add(reader)
            pending += reader.y.outputs
    return any(reader.op == "Cast" for reader in seen)
