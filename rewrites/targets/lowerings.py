"""Rewrite the nodes that a target objects to with simpler ops, which are then held against the rules again."""

from __future__ import annotations

import functools
import itertools
import math
import string
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from rewrites.driver import Outcome
from rewrites.ir import kinds
from rewrites.ir.builder import Builder
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import END, Node, Value, count
from rewrites.targets import indexing, rules
from rewrites.targets.rules import Target

RESIZE_OPSET = 19
"""This opset has every mode of Resize. ONNX Runtime may not run the newest one that onnx knows."""


def lower(node: Node, target: Target, is_shape: bool) -> Outcome:
    """Return what replaces the node. Where nothing can, return None or raise UnsupportedError."""
    if is_shape and (simpler := indexing.for_shape(node) if node.op in rules.NO_SHAPES else None) is not None:
        return simpler
    kind = (node.inputs[1] if node.op == "Where" else node.x).dtype.kind
    if kind == "b" and target.version < rules.NO_BOOLEANS.get(node.op, (0, 0)):
        return _carried(node, np.int32)
    if kind == "i" and target.version < rules.NO_INTEGERS.get(node.op, (0, 0)):
        if node.op in INTEGER_LOWERINGS:
            return INTEGER_LOWERINGS[node.op](node)
        return _exactly_in_floats(node) if node.y.unbounded or node.x.unbounded else _carried(node, np.float32)
    if node.op in kinds.REDUCTIONS and node.axes is not None:
        return node.x.reduce(node.op.removeprefix("Reduce"), node.axes, bool(node.attrs.get("keepdims", 1)))
    if (plain := _without_later_defaults(node)) is not None:
        return plain
    return LOWERINGS[node.op](node) if node.op in LOWERINGS else None


def _again(node: Node, args: list[Any], attrs: dict[str, Any]) -> dict[Value, Value]:
    return dict(zip(node.outputs, node.y.builder.ops(node.op, args, attrs, len(node.outputs)), strict=True))


def _carried(node: Node, carrier: Any) -> Outcome:
    """Apply the same op to its data in another type. float32 holds integers exactly up to 2**24."""
    data = {"Where": (1, 2), "Pad": (0, 2), "ScatterND": (0, 2), "ScatterElements": (0, 2)}.get(node.op, (0,))
    every = node.op in ("Equal", "Einsum", "Gemm", "MatMul", "PRelu", "Pow")
    args = [x.cast(carrier) if x is not None and (every or i in data) else x for i, x in enumerate(node.args)]
    results = _again(node, args, node.attrs)
    if node.op == "Pow":  # The GPU's power is not exact.
        return results[node.y].apply("Round").cast(node.y.dtype)
    return {old: new > 0 if old.dtype == bool != new.dtype else new.cast(old.dtype) for old, new in results.items()}


def _exactly_in_floats(node: Node) -> Outcome:
    """Apply an op that takes only floats to integers that may be too large for float32 to tell apart."""
    op, x = node.op, node.x
    axis = node.attrs.get("axis", -(op == "TopK"))
    if op in ("ArgMax", "ArgMin"):
        return x.eq(x.reduce(op.removeprefix("Arg"), axis, True)).where(1.0, 0.0).apply("ArgMax", **node.attrs)
    if op == "TopK":  # The number of smaller elements is in the same order.
        row = x.move_axis(axis, -1)
        ranks = (row.unsqueeze(-2) < row.unsqueeze(-1)).where(1.0, 0.0).reduce("Sum", -1).move_axis(-1, axis)
        indices = x.builder.ops(op, [ranks, node.inputs[1]], node.attrs, 2)[1]
        return {node.outputs[0]: x.apply("GatherElements", indices, axis=axis), node.outputs[1]: indices}
    is_linear = op in ("CumSum", "ReverseSequence") or (
        op == "Resize" and node.attrs.get("mode", "nearest") == "nearest"
    )
    if not is_linear:
        return None
    total = x.like(0)
    for place in range(4):  # One byte at a time, whose sums float32 holds.
        byte, x = (x - x / 256 * 256 if place < 3 else x), x / 256
        total = total + byte.cast(np.float32).apply(op, *node.args[1:], **node.attrs).cast(x.dtype) * 256**place
    return total


def _without_later_defaults(node: Node) -> Outcome:
    """Drop the attributes that the opset lacks, if they only state what it does anyway."""
    opset = node.y.builder.opset
    if not onnx.defs.has(node.op, opset):
        return None
    later = node.attrs.keys() - onnx.defs.get_schema(node.op, opset).attributes.keys()
    newest = onnx.defs.get_schema(node.op).attributes
    for key in later:
        default = onnx.helper.get_attribute_value(newest[key].default_value) if key in newest else None
        if node.attrs[key] != (default.decode() if isinstance(default, bytes) else default) and not (
            key == "dilations" and max(node.attrs[key]) == 1
        ):
            return None
    return _again(node, node.args, {k: v for k, v in node.attrs.items() if k not in later}) if later else None


def _differs(a: Value, b: Any) -> Value:
    return (a < b) | (a > b)


def _mod(node: Node) -> Value:
    a, b = node.inputs
    quotient = (a / b).apply("Sign") * abs(a / b).apply("Floor") if a.is_float else a / b
    rest = quotient.eq(0).where(a, a - quotient * b) if a.is_float else a - quotient * b  # The divisor may be infinite.
    if node.attrs.get("fmod") or (a.never_negative and b.never_negative):
        return rest
    return (rest < 0 if b.never_negative else ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))).where(rest + b, rest)


def _normalised(x: Value, axes: list[int], epsilon: float) -> Value:
    wide = x.cast(np.float32)
    centred = wide - wide.reduce("Mean", axes, True)
    return (centred / ((centred * centred).reduce("Mean", axes, True) + epsilon).apply("Sqrt")).cast(x.dtype)


def _layer_norm(node: Node) -> Outcome:
    if any(extra.outputs for extra in node.outputs[1:]):
        return None
    x, axis = node.x, node.attrs.get("axis", -1) % node.x.rank
    y = _normalised(x, list(range(axis, x.rank)), node.attrs.get("epsilon", 1e-5)) * node.inputs[1]
    return y if node.arg(2) is None else y + node.inputs[2]


def _group_norm(node: Node) -> Value:
    """Write out a group or instance norm. Before opset 21 each group has a scale, and from then on each channel."""
    x, scale, bias = node.inputs
    grouped = x.reshape([x.size(0), node.attrs.get("num_groups", scale.fixed(0)), -1])
    y = _normalised(grouped, [2], node.attrs.get("epsilon", 1e-5)).reshape([x.size(0), scale.fixed(0), -1])
    return (y * scale.along(1, 3) + bias.along(1, 3)).reshape(x.sizes)


def _instance_norm(node: Node) -> Value:
    """An fp16 one is computed in fp32, whose kernel is faster than its parts are."""
    if node.x.dtype != np.float16 or any(operand.const is None for operand in node.inputs[1:]):
        return _group_norm(node)
    return node.apply_to([operand.cast(np.float32) for operand in node.inputs])[0].cast(np.float16)


def _batch_norm(node: Node) -> Outcome:
    x = node.x
    gamma, beta, mean, variance = (part.cast(np.float32).along(1, x.rank) for part in node.inputs[1:])
    scale = gamma / (variance + node.attrs.get("epsilon", 1e-5)).apply("Sqrt")
    return None if node.attrs.get("training_mode") else x * scale.cast(x.dtype) + (beta - mean * scale).cast(x.dtype)


def _gelu(node: Node) -> Value:
    x = node.x
    if node.attrs.get("approximate") == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("Tanh") + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("Erf") + 1)


def _is_infinite(node: Node) -> Value:
    x, largest = node.x, np.finfo(node.x.dtype).max
    return ((x > largest) & bool(node.attrs.get("detect_positive", 1))) | (
        (x < -largest) & bool(node.attrs.get("detect_negative", 1))
    )


def _shrink(node: Node) -> Value:
    x, limit, bias = node.x, node.attrs.get("lambd", 0.5), node.attrs.get("bias", 0.0)
    return (x > limit).where(x - bias, (x < -limit).where(x + bias, 0))


def _one_hot(node: Node) -> Value:
    indices, depth, values = node.x.cast(np.int64), node.inputs[1].ints("the depth")[0], node.inputs[2]
    axis = node.attrs.get("axis", -1) % node.y.rank
    chosen = (indices < 0).where(indices + depth, indices).unsqueeze(axis)
    return chosen.eq(indices.builder.arange(depth).along(axis, node.y.rank)).where(values.gather(1), values.gather(0))


def _hardmax(node: Node) -> Value:
    x, axis = node.x, node.attrs.get("axis", -1)
    return x.apply("ArgMax", axis=axis).eq(x.builder.arange(x.size(axis)).along(axis, x.rank)).cast(x.dtype)


def _triangle(node: Node) -> Value:
    x, b = node.x, node.y.builder
    above = b.arange(x.size(-1)) - b.arange(x.size(-2)).unsqueeze(1)
    k = 0 if node.arg(1) is None else node.inputs[1]
    return (above >= k if node.attrs.get("upper", 1) else above <= k).where(x, 0)


def _grid_sample(node: Node) -> Outcome:
    """Gather each corner from the flattened image."""
    (x, grid), mode, outside = node.inputs, node.attrs.get("mode", "linear"), node.attrs.get("padding_mode", "zeros")
    if x.rank != 4 or "cubic" in mode or outside == "reflection":
        return None
    b, (images, channels, height, width) = x.builder, x.sizes
    corners = []
    for axis, size in ((1, height), (0, width)):
        extent = b.scalar(size).cast(np.float32)
        unit = (grid.cast(np.float32).gather(axis, 3).reshape([images, 1, -1]) + 1) / 2
        place = unit * (extent - 1) if node.attrs.get("align_corners") else unit * extent - 0.5
        place = place.clip(0, extent - 1) if outside == "border" else place
        low = place.apply("Round" if mode == "nearest" else "Floor")
        weighted = [(low, place.like(1))] if mode == "nearest" else [(low, 1 - (place - low)), (low + 1, place - low)]
        inside = [((at >= 0) & (at < extent)).where(weight, 0) for at, weight in weighted]
        corners.append(
            [(at.clip(0, extent - 1).cast(np.int64), w) for (at, _), w in zip(weighted, inside, strict=True)]
        )
    flat, total = x.reshape([images, channels, -1]), x.like(0)
    for (row, down), (column, across) in itertools.product(*corners):
        index = (row * width + column).expand([1, channels, 1])
        weight = (down * across).cast(x.dtype)  # A pixel that does not count may be NaN.
        total = total + weight.eq(0).where(0, flat.apply("GatherElements", index, axis=2) * weight)
    return total.reshape([images, channels, grid.size(1), grid.size(2)])


def _windows(x: Value, attrs: dict[str, Any], kernel: list[int], fill: Any = 0) -> Value:
    """Rearrange [N, C, *spatial] as [N, C, *kernel, *windows]."""
    if attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID") or attrs.get("ceil_mode"):
        raise UnsupportedError("its padding is not explicit")
    n, b = len(kernel), x.builder
    pads, strides, rates = (
        attrs.get("pads", [0] * 2 * n),
        attrs.get("strides", [1] * n),
        attrs.get("dilations", [1] * n),
    )
    x = x.pad([(0, 0), (0, 0), *zip(pads[:n], pads[n:], strict=True)], fill)
    for i in reversed(range(n)):
        starts = b.arange((x.size(2 + i) - (kernel[i] - 1) * rates[i] - 1) // strides[i] + 1) * strides[i]
        x = x.gather(starts + (np.arange(kernel[i]) * rates[i])[:, None], 2 + i)
    return x.transpose([0, 1, *range(2, 2 + 2 * n, 2), *range(3, 2 + 2 * n, 2)])


def _conv(node: Node) -> Value:
    """Multiply the windows by the kernel as a matrix, if it is computed at run time, as in a Siamese tracker."""
    x, w, groups = node.x, node.inputs[1], node.attrs.get("group", 1)
    if w.const is not None:
        y = x.apply("Conv", w, **node.attrs)
    else:
        windows = _windows(x, node.attrs, [w.fixed(axis, "the kernel's size") for axis in range(2, w.rank)])
        spatial, depth = windows.sizes[x.rank :], count(w.sizes[1:])
        product = w.reshape([groups, -1, depth]) @ windows.reshape([x.size(0), groups, depth, count(spatial)])
        y = product.reshape([x.size(0), w.size(0), *spatial])
    return y if node.arg(2) is None else y + node.inputs[2].along(1, y.rank)


def _conv_transpose(node: Node) -> Outcome:
    if node.inputs[1].const is None or "pads" not in node.attrs:
        return None
    pads = node.attrs["pads"]
    y = node.x.apply(node.op, node.inputs[1], **{key: value for key, value in node.attrs.items() if key != "pads"})
    for axis, (before, after) in enumerate(zip(pads, pads[len(pads) // 2 :], strict=False), 2):
        y = y.slice(axis, before, -after or END)
    return y if node.arg(2) is None else y + node.inputs[2].along(1, y.rank)


def _pool(node: Node) -> Outcome:
    x, kernel = node.x, node.attrs["kernel_shape"]
    axes = range(2, 2 + len(kernel))
    if node.op == "MaxPool":
        return None if node.outputs[1:] else _windows(x, node.attrs, kernel, np.finfo(x.dtype).min).reduce("Max", axes)
    ones = _windows(x.builder.full([1, 1, *x.sizes[2:]], 1, x.dtype), node.attrs, kernel)
    divisor = math.prod(kernel) if node.attrs.get("count_include_pad") else ones.reduce("Sum", axes)
    return _windows(x, node.attrs, kernel).reduce("Sum", axes) / divisor


def _pad(node: Node) -> Outcome:
    x, fill, flat = node.x, node.arg(2), node.inputs[1].items()
    axes = range(x.rank) if node.arg(3) is None else [axis % x.rank for axis in node.inputs[3].ints()]
    given = {axis: (flat[i], flat[i + len(axes)]) for i, axis in enumerate(axes)}
    mode, amounts = node.attrs.get("mode", "constant"), []
    for axis in range(x.rank):
        before, after = given.get(axis, (0, 0))
        if isinstance(before, int) and before < 0:
            x, before = x.slice(axis, -before), 0
        if isinstance(after, int) and after < 0:
            x, after = x.slice(axis, 0, after), 0
        amounts.append((before, after))
    if node.y.scope.depth or mode == "wrap":
        return indexing.pad(x, amounts, mode, x.like(0) if fill is None else fill)
    if mode != "constant":
        return x.apply("Pad", x.builder.vector(pair[side] for side in (0, 1) for pair in amounts), mode=mode)
    if fill is None or fill.const is None or fill.dtype == np.float32 or not fill.const.any():
        return x.pad(amounts, 0 if fill is None else fill)
    sizes = [1 if pair == (0, 0) else x.size(axis) for axis, pair in enumerate(amounts)]
    return (x.builder.full(sizes, 1, np.int32).pad(amounts) > 0).where(x.pad(amounts), fill)


def _resize(node: Node) -> Outcome:
    """Resize each axis with the weights that resizing an identity matrix gives."""
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    x, scales = node.x, node.arg(2)
    listed = [axis % x.rank for axis in node.attrs.get("axes", range(x.rank))]
    attrs = {key: value for key, value in node.attrs.items() if key not in ("axes", "keep_aspect_ratio_policy")}
    newest = Builder(RESIZE_OPSET)
    for axis in rules.resized_axes(node):
        identity = newest.constant(np.eye(x.fixed(axis, "the size of the image"), dtype=np.float32))
        if scales is None or scales.shape == (0,):
            wanted = [None, newest.vector([x.fixed(axis), node.y.fixed(axis, "the new size")])]
        else:
            wanted = [newest.constant([1, scales.array("the scale")[listed.index(axis)]], np.float32)]
        matrix = identity.apply("Resize", None, *wanted, **attrs).array("the resizing matrix")
        x = _weighted_pixels(x, matrix, axis)
    return x


def _weighted_pixels(x: Value, matrix: np.ndarray, axis: int) -> Value:
    """Return x @ matrix along an axis, without the zero weights, which would spread a NaN or an infinity."""
    used = (matrix != 0).sum(0)
    slots = np.arange(used.max())[:, None] % np.maximum(used, 1)  # A short column reads a pixel again, in shares.
    pixels = np.take_along_axis(np.argsort(matrix == 0, 0, kind="stable"), slots, 0)
    weights = np.take_along_axis(matrix, pixels, 0) / (slots[:, None] == slots).sum(1)
    terms = (
        x.gather(at, axis) * x.like(weight).along(axis, x.rank) for at, weight in zip(pixels, weights, strict=True)
    )
    return functools.reduce(Value.__add__, terms)


def _einsum(node: Node) -> Outcome:
    """Write the ellipsis out in small letters, and take the operands two at a time."""
    left, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
    named = sorted(set(left) - set(".,"))
    letters = dict(zip(named, string.ascii_lowercase, strict=False))
    spare = string.ascii_lowercase[len(named) :]
    result = result if arrow else "..." * ("..." in left) + "".join(c for c in named if left.count(c) == 1)

    def written_out(term: str, rank: int) -> str:
        hidden = spare[: rank - len(term.replace("...", ""))][::-1]
        return "".join(letters.get(c, c) for c in term).replace("...", hidden)

    terms, wanted = (
        [written_out(t, x.rank) for t, x in zip(left.split(","), node.inputs, strict=True)],
        written_out(result, node.y.rank),
    )
    if any(len(set(term)) < len(term) for term in terms):
        return None
    y, have = node.x, terms[0]
    for index, (x, term) in enumerate(zip(node.inputs[1:], terms[1:], strict=True), 2):
        kept = "".join(c for c in dict.fromkeys(have + term) if c in wanted + "".join(terms[index:]))
        y, have = y.apply("Einsum", x, equation=f"{have},{term}->{kept}"), kept
    return y if have == wanted else y.apply("Einsum", equation=f"{have}->{wanted}")


def _range(node: Node) -> Outcome:
    """Count in integers, if the floats are whole numbers."""
    parts = [x.node.x if x.node is not None and x.node.op == "Cast" else x for x in node.inputs]
    if any(x.is_float and (x.const is None or x.const % 1) for x in parts):
        return None
    return node.y.builder.op("Range", *(x.cast(np.int64) for x in parts)).cast(node.y.dtype)


def _cast(node: Node) -> Outcome:
    """Replace a cast to bool, or one from bool to an integer, which 8.2 drops on the way to a shape."""
    if node.x.is_float and node.y.dtype == bool:
        return ~node.x.eq(0)
    if node.x.is_float or node.y.is_float:
        return None
    return _differs(node.x, 0) if node.y.dtype == bool else node.x.where(node.y.like(1), 0)


def _split(node: Node) -> Outcome:
    axis = node.attrs.get("axis", 0)
    parts = node.x.split([y.fixed(axis, "the size of each part") for y in node.outputs], axis)
    return dict(zip(node.outputs, parts, strict=True))


def _clip(node: Node) -> Value:
    x = node.x if node.arg(1) is None else node.x.maximum(node.inputs[1])
    return x if node.arg(2) is None else x.minimum(node.inputs[2])


def _reshape(node: Node) -> Outcome:
    """Drop `allowzero`. A 0 then copies a size, which is the same unless the tensor is empty."""
    return None if 0 in node.y.shape else node.x.apply("Reshape", node.inputs[1])


LOWERINGS: dict[str, Callable[[Node], Outcome]] = {
    "Abs": lambda node: node.x.maximum(-node.x),
    "AveragePool": _pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
    "Gelu": _gelu,
    "GridSample": _grid_sample,
    "GroupNormalization": _group_norm,
    "HardSwish": lambda node: node.x * node.x.apply("HardSigmoid", alpha=1 / 6, beta=0.5),
    "Hardmax": _hardmax,
    "InstanceNormalization": _instance_norm,
    "IsInf": _is_infinite,
    "LayerNormalization": _layer_norm,
    "MaxPool": _pool,
    "MeanVarianceNormalization": lambda node: _normalised(node.x, node.attrs.get("axes", [0, 2, 3]), 1e-18),
    "Mish": lambda node: node.x * node.x.apply("Softplus").apply("Tanh"),
    "Mod": _mod,
    "Not": lambda node: node.x.where(0, 1) > 0,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "ScatterElements": indexing.scatter,
    "ScatterND": indexing.scatter,
    "Shape": lambda node: node.x.apply("Shape").slice(0, node.attrs.get("start", 0), node.attrs.get("end", END)),
    "Shrink": _shrink,
    "Split": _split,
    "TopK": indexing.top_k,
    "Trilu": _triangle,
    "Xor": lambda node: _differs(node.x.where(1, 0), node.inputs[1].where(1, 0)),
}
INTEGER_LOWERINGS: dict[str, Callable[[Node], Outcome]] = {
    "Relu": lambda node: node.x.maximum(0),
    "Sign": lambda node: node.x.clip(-1, 1),
}
"""Exact at any size, unlike a detour through floats."""
