"""Rules for convolutions, pooling and resizing over an axis whose length depends on the data."""

from __future__ import annotations

from typing import Any

import numpy as np

from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Size, Value, fixed_size, larger
from rewrites.legalise.bounded.padded import Padded, resized
from rewrites.legalise.bounded.rules import Context

SLIDING = ("AveragePool", "Conv", "ConvTranspose", "MaxPool")
FRAMES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
NEAREST = {
    "floor": (0, "Floor"),
    "ceil": (0, "Ceil"),
    "round_prefer_floor": (-0.5, "Ceil"),
    "round_prefer_ceil": (0.5, "Floor"),
}


def slide(c: Context, x: Padded, *weights: Value | None) -> Padded:
    """Fill the padding with what the op itself pads with, so that it acts as the true border."""
    op, attrs, n = c.node.op, dict(c.node.attrs), x.value.rank - 2
    mode = attrs.pop("auto_pad", "NOTSET")
    is_implied = op == "ConvTranspose" and (mode.startswith("SAME") or "output_shape" in attrs)
    if is_implied or attrs.get("ceil_mode") or len(c.node.outputs) > 1:
        raise UnsupportedError(f"this variant of {op} is not converted for a length that depends on the data")
    kernel = attrs.get("kernel_shape") or [c.node.inputs[1].fixed(2 + i, "the kernel's size") for i in range(n)]
    strides, rates = attrs.get("strides", [1] * n), attrs.get("dilations", [1] * n)
    pads = attrs.pop("pads", [0] * 2 * n)
    extents = [(k - 1) * rate + 1 for k, rate in zip(kernel, rates, strict=True)]
    axes, counts = range(2, 2 + n), dict(x.counts)
    if op == "ConvTranspose":
        y = x.filled(0, axes).apply(op, *weights, pads=pads, **attrs)
        for axis in counts.keys() & set(axes):
            spare = (x.value.size(axis) - counts[axis]) * strides[axis - 2]
            counts[axis] = (y.size(axis) - spare).maximum(0)
        return Padded(y, counts)

    fill = -np.inf if op == "MaxPool" else 0
    value, amounts = x.filled(fill, axes), []
    for i, (size, extent, stride) in enumerate(zip(x.sizes[2:], extents, strides, strict=True)):
        before, after = _same(size, extent, stride, mode) if mode.startswith("SAME") else pads[i::n]
        amounts.append((before, after))
        if 2 + i in counts:
            counts[2 + i] = (size + before + after - extent + stride).maximum(0) / stride

    def windows(value: Value) -> Value:
        for axis, (before, after), extent in zip(axes, amounts, extents, strict=True):
            value = _bordered(value, axis, before, after, extent, fill, axis in counts)
        return value.apply(op, *weights, **attrs)

    if op == "AveragePool" and not attrs.get("count_include_pad") and (mode.startswith("SAME") or any(pads)):
        ones = Padded(c.b.full([1, 1, *value.sizes[2:]], 1, value.dtype), x.counts)
        return Padded(windows(value) / windows(ones.filled(0, axes)), counts)
    return Padded(windows(value), counts)


def _same(size: Size, extent: int, stride: int, mode: str) -> tuple[Size, Size]:
    total = extent - 1 if stride == 1 else larger(fixed_size(extent - 1 - (size + (stride - 1)) % stride), 0)
    small = fixed_size(total // 2)
    return (small, total - small) if mode == "SAME_UPPER" else (total - small, small)


def _bordered(x: Value, axis: int, before: Size, after: Size, extent: int, fill: Any, is_padded: bool) -> Value:
    """Pad an axis. The result's size never depends on the data, and holds at least one window."""
    if not is_padded:
        return x.pad_axis(axis, before, after, fill)
    if isinstance(before, int) and isinstance(after, int):
        return x.pad_axis(axis, before, larger(fixed_size(extent - before - x.size(axis)), after), fill)
    most = extent - 1
    return x.pad_axis(axis, most, most, fill).gather(x.builder.arange(x.size(axis) + most) + (most - before), axis)


def _mean(c: Context, x: Padded) -> Value:
    axes = range(2, x.value.rank)
    return x.filled(0, axes).reduce("Sum", axes, True) / c.b.vector(x.sizes[2:]).reduce("Prod").cast(x.value.dtype)


def pool_globally(c: Context, x: Padded) -> Padded:
    axes = range(2, x.value.rank)
    y = x.filled(-np.inf, axes).reduce("Max", axes, True) if c.node.op == "GlobalMaxPool" else _mean(c, x)
    return Padded(y, {axis: size for axis, size in x.counts.items() if axis < 2})


def normalise(c: Context, x: Padded, *vectors: Any) -> Padded:
    """Compute an InstanceNormalization."""
    scale, bias = (vector.along(1, x.value.rank) for vector in vectors)
    centred = x.value - _mean(c, x)
    variance = _mean(c, Padded(centred * centred, x.counts))
    return Padded(centred / (variance + c.node.attrs.get("epsilon", 1e-5)).apply("Sqrt") * scale + bias, x.counts)


def move_blocks(c: Context, x: Padded) -> Padded:
    block, value, counts = c.node.attrs["blocksize"], x.value, dict(x.counts)
    for axis in counts.keys() - {0}:
        if c.node.op == "DepthToSpace":
            counts[axis] *= block
        else:
            value = resized(value, axis, (value.size(axis) + (block - 1)) // block * block)
            counts[axis] /= block
    return Padded(c.same_op(value)[0], counts)


def resize(c: Context, x: Padded, *options: Value | None) -> Padded:
    """Gather the nearest pixels, or the two around each place, along one axis after another."""
    attrs, (_, scales, wanted) = c.node.attrs, [*options, None, None][:3]
    mode, frame = attrs.get("mode", "nearest"), attrs.get("coordinate_transformation_mode", "half_pixel")
    is_plain = "axes" not in attrs and attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if mode == "cubic" or frame not in FRAMES or attrs.get("antialias") or not is_plain:
        raise UnsupportedError("this variant of Resize is not converted for a length that depends on the data")
    value, sizes = x.value, x.sizes
    for axis, size in enumerate(x.sizes):
        old = c.b.scalar(size).cast(np.float32)
        if wanted is not None:
            if c.node.x.shape[axis] == c.node.y.shape[axis]:
                continue
            sizes[axis] = wanted.items()[axis]
            scale = c.b.scalar(sizes[axis]).cast(np.float32) / old
        else:
            assert scales is not None
            if (scale := scales.gather(axis)).array("the scale") == 1:
                continue
            sizes[axis] = fixed_size((old * scale).cast(np.int64))
        new, place = c.b.scalar(sizes[axis]).cast(np.float32), c.b.arange(c.room(sizes[axis], axis)).cast(np.float32)
        if frame == "align_corners":
            source = place * (old - 1) / (new - 1).maximum(1)
        else:
            source = place / scale if frame == "asymmetric" else (place + 0.5) / scale - 0.5
        source = ((source > 0) & ((new > 1) | (frame != "pytorch_half_pixel"))).where(source, 0)
        last = (old - 1).maximum(0)
        source = source.minimum(last)
        if mode == "nearest":
            shift, rounding = NEAREST[attrs.get("nearest_mode", "round_prefer_floor")]
            value = value.gather((source + shift).apply(rounding).cast(np.int64), axis)
        else:
            low, high = (value.gather(source.apply(end).cast(np.int64), axis) for end in ("Floor", "Ceil"))
            value = low + (high - low) * (source - source.apply("Floor")).cast(value.dtype).along(axis, value.rank)
    return c.padded(value, sizes)
