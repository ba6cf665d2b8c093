"""Colour spaces and adjustments."""

from __future__ import annotations

from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.values import Value


def _fraction(x: Value) -> Value:
    return x - x.apply("Floor")


def _hue_low_high(rgb: Value) -> tuple[Value, Value, Value]:
    r, g, b = rgb.split([1, 1, 1], -1)
    low, high = r.apply("Min", g, b), r.apply("Max", g, b)
    spread = high - low
    sixths = r.eq(high).where((g - b) / spread, g.eq(high).where((b - r) / spread + 2, (r - g) / spread + 4))
    return (spread > 0).where((sixths < 0).where(sixths + 6, sixths) / 6, 0), low, high


def _rgb(hue: Value, low: Value, high: Value) -> Value:
    """Compute each channel as a trapezium over the hue."""
    shares = (abs(hue * 6 - [3, 2, 4]) * [1, -1, -1] + [-1, 2, 2]).clip(0, 1)
    return low + (high - low) * shares


@lowers("RGBToHSV")
def to_hsv(op: Op, rgb: Value) -> Value:
    hue, low, high = _hue_low_high(rgb)
    return op.b.concat([hue, (high > 0).where((high - low) / high, 0), high], -1)


@lowers("HSVToRGB")
def to_rgb(op: Op, hsv: Value) -> Value:
    hue, saturation, value = hsv.split([1, 1, 1], -1)
    return _rgb(hue, 1 - saturation, value.like(1)) * value


@lowers("AdjustHue")
def turn_hue(op: Op, rgb: Value, delta: Value) -> Value:
    hue, low, high = _hue_low_high(rgb)
    return _rgb(_fraction(hue + delta.cast(rgb.dtype)), low, high)


@lowers("AdjustSaturation")
def scale_saturation(op: Op, rgb: Value, factor: Value) -> Value:
    hue, low, high = _hue_low_high(rgb)
    saturation = (high > 0).where((high - low) / high * factor.cast(rgb.dtype), 0).clip(0, 1)
    return _rgb(hue, high * (1 - saturation), high)


@lowers("AdjustContrastv2")
def scale_contrast(op: Op, x: Value, factor: Value) -> Value:
    mean = x.reduce("Mean", [-3, -2], True)
    return (x - mean) * factor.cast(x.dtype) + mean
