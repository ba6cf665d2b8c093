"""Image resizing, with TensorFlow's own coordinates and weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.errors import ShapeError
from rewrites.ir.values import Size, Value

MOST_TAPS = 32


def _float(op: Op, size: Size) -> Value:
    return op.b.scalar(size).cast(np.float32)


def pixel_ratio(op: Op, old: Size, new: Size) -> Value:
    """Return the input pixels per output pixel, in float32 as TensorFlow computes it."""
    a, b = _float(op, old), _float(op, new)
    return (b > 1).where((a - 1) / (b - 1).maximum(1), a / b) if op.get("align_corners") else a / b


def _places(op: Op, new: Size) -> Value:
    return op.b.arange(new).cast(np.float32)


@lowers("ResizeBilinear")
def resize_bilinear(op: Op, x: Value, size: Value) -> Value:
    corners = op.get("align_corners") or op.get("resize_align_corners")
    mode = "align_corners" if corners else "half_pixel" if op.get("half_pixel_centers") else "asymmetric"
    x, sizes = x.cast(np.float32), size.items()
    if x.rank != 4 or op.get("resize_align_corners") or not _shrinks_a_picture(x, sizes):
        return _native(x, sizes, mode="linear", coordinate_transformation_mode=mode)
    for axis in (2, 1):
        old, new, half = x.size(axis), sizes[axis - 1], 0.5 * (mode == "half_pixel")
        source = (_places(op, new) + half) * pixel_ratio(op, old, new) - half
        low, high = (x.gather(source.apply(end).cast(np.int32).clip(0, old - 1), axis) for end in ("Floor", "Ceil"))
        x = low + (high - low) * (source - source.apply("Floor")).along(axis, 4)
    return x


def _shrinks_a_picture(x: Value, sizes: Sequence[Size]) -> bool:
    """Tell whether raw pixels shrink by a fraction. Resize's rounding would then be a model's largest error."""
    fixed = [size for size in (*x.shape[1:], *sizes) if isinstance(size, int)]
    if len(fixed) < 5:
        return False
    *old, channels, height, width = fixed
    return channels <= 4 and 0 < height < old[0] and 0 < width < old[1] and bool(old[0] % height or old[1] % width)


def _native(x: Value, size: Sequence[Size], **attrs: str) -> Value:
    if x.rank != 4:
        raise ShapeError(f"it takes a batch of images, and gets rank {x.rank}")
    x = x.transpose([0, 3, 1, 2])
    sizes = x.builder.vector([*x.sizes[:2], *size])
    y = x if tuple(x.builder.dims(sizes)) == x.shape else x.apply("Resize", None, None, sizes, **attrs)
    return y.transpose([0, 2, 3, 1])


@lowers("ResizeNearestNeighbor")
def resize_nearest(op: Op, x: Value, size: Value) -> Value:
    """Use a Resize only for powers of two. At other ratios, runtimes round a pixel's edge differently."""
    ratios = [
        new // old if new == new // old * old else None for old, new in zip(x.shape[1:3], op.b.dims(size), strict=True)
    ]
    if x.is_float and not op["align_corners"] and all(ratio in (1, 2, 4, 8, 16, 32) for ratio in ratios):
        return _native(
            x, size.items(), mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
    for axis, new in enumerate(size.items(), 1):
        source = (_places(op, new) + 0.5 * op["half_pixel_centers"]) * pixel_ratio(op, x.size(axis), new)
        index = source.apply("Floor")
        if op["align_corners"]:
            index += (source - index >= 0.5).cast(np.float32)
        x = x.gather(index.cast(np.int64).minimum(x.size(axis) - 1), axis)
    return x


def _weighted(x: Value, axis: int, index: Value | None, weights: Value, skips_zeros: bool = False) -> Value:
    """Compute each pixel as a weighted sum. `index` and `weights` are [pixels, taps]; no `index` means all pixels.

    With `skips_zeros`, a tap of weight 0 is one that TensorFlow does not read, so its NaN or infinity must not show.
    """
    if index is None:
        x, weights = x.move_axis(axis, -1), weights.transpose([1, 0])
        return (_product_of_taps(x, weights) if skips_zeros else x @ weights).move_axis(-1, axis)
    index, terms = index.cast(np.int64).clip(0, x.size(axis) - 1), []
    for tap in range(index.fixed(1)):
        pixels, weight = x.gather(index.gather(tap, 1), axis), weights.gather(tap, 1).along(axis, 4)
        terms.append((weight.eq(0).where(0, pixels) if skips_zeros else pixels) * weight)
    return sum(terms[1:], terms[0])


def _product_of_taps(x: Value, weights: Value) -> Value:
    """Compute x @ weights, where NaN and infinity count only under a weight other than 0."""
    finite, signs = abs(x) < np.inf, weights.apply("Sign")
    odd = (~finite).cast(np.float32) @ abs(signs)
    balance = (x.eq(np.inf).cast(np.float32) - x.eq(-np.inf).cast(np.float32)) @ signs
    return odd.eq(0).where(finite.where(x, 0) @ weights, abs(balance).eq(odd).where(balance * np.inf, np.nan))


def _may_hold_nan(x: Value) -> bool:
    return (x if (cast := x.made_by("Cast")) is None else cast.x).is_float


def _span(op: Op, old: Size, first: Value, width: Value) -> tuple[Value | None, Value]:
    """Return the input pixels that each output pixel may draw on, as (index or None for all, their positions)."""
    if width.const is None or (taps := int(np.ceil(width.const)) + 1) > MOST_TAPS:
        return None, _places(op, old).unsqueeze(0)
    index = first.unsqueeze(1) + np.arange(taps)
    return index, index


@lowers("ResizeBicubic")
def resize_bicubic(op: Op, x: Value, size: Value) -> Value:
    x, centres = x.cast(np.float32), op["half_pixel_centers"]
    a = -0.5 if centres else -0.75
    for axis, new in enumerate(size.items(), 1):
        source = (_places(op, new) + 0.5 * centres) * pixel_ratio(op, x.size(axis), new) - 0.5 * centres
        whole = source.apply("Floor")
        fraction = ((source - whole) * 1024).apply("Round") / 1024  # TensorFlow reads its weights from a table.
        index, t = whole.unsqueeze(1) + np.arange(-1, 3), abs(fraction.unsqueeze(1) - np.arange(-1, 3))
        weights = (t <= 1).where(((a + 2) * t - (a + 3)) * t * t + 1, ((a * t - 5 * a) * t + 8 * a) * t - 4 * a)
        if centres:
            weights = ((index >= 0) & (index < _float(op, x.size(axis)))).where(weights, 0)
            weights /= weights.reduce("Sum", 1, True)
        x = _weighted(x, axis, index, weights)
    return x


@lowers("ResizeArea")
def resize_area(op: Op, x: Value, size: Value) -> Value:
    x, skips_zeros = x.cast(np.float32), _may_hold_nan(x)
    for axis, new in enumerate(size.items(), 1):
        scale, last = pixel_ratio(op, x.size(axis), new), _float(op, x.size(axis)) - 1
        scale = scale.eq(0).where(1, scale)  # One pixel, with its corners aligned.
        start, stop = (_places(op, new) * scale).unsqueeze(1), ((_places(op, new) + 1) * scale).unsqueeze(1)
        index, pixel = _span(op, x.size(axis), start.squeeze(1).apply("Floor"), scale)
        # The last pixel extends outwards.
        end = pixel + 1 if index is not None else pixel.eq(last).where(np.inf, pixel + 1)
        x = _weighted(x, axis, index, (stop.minimum(end) - start.maximum(pixel)).maximum(0) / scale, skips_zeros)
    return x


def _lanczos(t: Value, radius: int) -> Value:
    wave = radius * (t * np.pi).apply("Sin") * (t * (np.pi / radius)).apply("Sin") / (t * t * np.pi**2)
    return (t > radius).where(0, (t <= 1e-3).where(1, wave))


def _cubic(t: Value, near: Sequence[float], far: Sequence[float]) -> Value:
    inner, outer = (((c[0] * t + c[1]) * t + c[2]) * t + c[3] for c in (near, far))
    return (t >= 2).where(0, (t >= 1).where(outer, inner))


KERNELS: dict[str, tuple[float, Any]] = {
    "lanczos1": (1, lambda t: _lanczos(t, 1)),
    "lanczos3": (3, lambda t: _lanczos(t, 3)),
    "lanczos5": (5, lambda t: _lanczos(t, 5)),
    "gaussian": (1.5, lambda t: (t >= 1.5).where(0, (t * t * -2).apply("Exp"))),
    "box": (1, lambda t: (t < 0.5).where(1, t.eq(0.5).cast(np.float32) * 0.5)),
    "triangle": (1, lambda t: (1 - t).maximum(0)),
    "keyscubic": (2, lambda t: _cubic(t, (1.5, -2.5, 0, 1), (-0.5, 2.5, -4, 2))),
    "mitchellcubic": (2, lambda t: _cubic(t, (7 / 6, -2, 0, 8 / 9), (-7 / 18, 2, -10 / 3, 16 / 9))),
}


@lowers("ScaleAndTranslate")
def scale_and_translate(op: Op, x: Value, size: Value, scales: Value, shifts: Value) -> Value:
    radius, kernel = KERNELS[op["kernel_type"].lower()]
    x, skips_zeros = x.cast(np.float32), _may_hold_nan(x)
    for axis, new in enumerate(size.items(), 1):
        step, old = 1 / scales.gather(axis - 1), _float(op, x.size(axis))
        stretch = step.maximum(1) if op["antialias"] else step.like(1)
        centre = (_places(op, new) + 0.5) * step + -step * shifts.gather(axis - 1)
        index, pixel = _span(op, x.size(axis), (centre - stretch * radius - 0.5).apply("Ceil"), stretch * (2 * radius))
        centre = centre.unsqueeze(1)
        inside = (pixel >= 0) & (pixel < old) & (centre >= 0) & (centre <= old)
        weights = inside.where(kernel(abs((pixel + 0.5 - centre) * (1 / stretch))), 0)
        total = weights.reduce("Sum", 1, True)
        x = _weighted(x, axis, index, (abs(total) > 1e-35).where(weights / total, 0), skips_zeros)
    return x
