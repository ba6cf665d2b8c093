"""Pads before a window and crops after it, folded into the window's own padding."""

from __future__ import annotations

from dataclasses import replace

from rewrites.driver import Outcome, Skipped, rewrite
from rewrites.fuse.matching import Window, is_pointwise, number
from rewrites.ir.values import Node, Value


@rewrite("Conv", "MaxPool")
def fold_pad(node: Node) -> Outcome:
    """Replace Pad[0] -> Conv with Conv[pads], and likewise for a MaxPool of values that are never negative."""
    pad, n = node.x.made_by("Pad"), node.x.rank - 2
    if pad is None or pad.attrs.get("mode", "constant") != "constant" or len(pad.inputs) > 3 or len(node.outputs) > 1:
        return None
    if (pad.arg(2) is not None and number(pad.arg(2)) != 0) or node.attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    if pad.inputs[1].const is None:
        return Skipped("the padding is computed at run time")
    amounts = pad.inputs[1].ints()
    if min(amounts) < 0 or any(amounts[:2] + amounts[n + 2 : n + 4]):
        return None
    own = node.attrs.get("pads", [0] * 2 * n)
    pads = [a + b for a, b in zip(amounts[2 : n + 2] + amounts[n + 4 :], own, strict=True)]
    if node.op == "MaxPool":
        sees_data = all(amount < size for amount, size in zip(pads, node.attrs["kernel_shape"] * 2, strict=True))
        is_plain = not node.attrs.get("ceil_mode") and max(node.attrs.get("dilations", [1])) == 1
        if not (sees_data and is_plain and _never_negative(pad.x)):
            return None
    return pad.x.apply(node.op, *node.args[1:], **{**node.attrs, "pads": pads})


def _never_negative(x: Value) -> bool:
    clip = x.made_by("Clip")
    if clip is None:
        return x.made_by("Relu") is not None
    return number(clip.arg(1)) == 0 and ((high := clip.arg(2)) is None or high.never_negative)


@rewrite("Slice")
def fold_crop(node: Node) -> Outcome:
    """Replace Conv[pads 4, 7] -> Relu -> Slice[:-3] with Conv[pads 4, 4] -> Relu."""
    x, between = node.x, list[tuple[Node, Value]]()
    while x.used_once and x.node is not None and x.rank > 2:
        source = next((value for value in x.node.inputs if value.name and value.const is None), None)
        if source is None or not is_pointwise(x.node, source):
            break
        between.insert(0, (x.node, source))
        x = source
    conv = Window.of(x.node)
    if conv is None or not x.used_once or any(value.const is None for value in node.inputs[1:]):
        return None
    pads, n, (starts, stops) = list(conv.pads), x.rank - 2, (value.ints() for value in node.inputs[1:3])
    axes, steps = (None if (value := node.arg(index)) is None else value.ints() for index in (3, 4))
    for start, stop, axis, step in zip(starts, stops, axes or range(x.rank), steps or [1] * x.rank, strict=False):
        size, spatial = x.shape[axis], axis % x.rank - 2
        if spatial < 0 or step != 1 or not isinstance(size, int) or not (kept := range(size)[start:stop]):
            return None
        pads[spatial] -= kept.start * conv.strides[spatial]
        pads[spatial + n] -= (size - kept.stop) * conv.strides[spatial]
    if min(pads) < 0:
        return None
    y = replace(conv, pads=pads).convolve()
    for step_node, source in between:
        (y,) = step_node.apply_to([y if value is source else value for value in step_node.args])
    return y
