"""Convolutions and transposed convolutions, in any layout and at fixed or open sizes."""

from __future__ import annotations

from typing import Any

from migrate.frontends.tensorflow.export.ops.resize import resize_bilinear
from migrate.frontends.tensorflow.export.ops.slicing import mirrored, pairs
from migrate.frontends.tensorflow.export.registry import Op, lowers
from migrate.frontends.tensorflow.export.windows import Layout, onnx_pads, padding
from rewrites.ir.errors import ShapeError
from rewrites.ir.values import Value, fixed_size, larger

ONE_IMAGE = "Only a batch of one can be proven: TensorFlow's kernel is wrong for the later images."


def _kernel(op: Op, w: Value) -> Value:
    """Move [spatial..., in, out] to ONNX's [out, in, spatial...]. A depthwise kernel's outputs span two axes."""
    if op.type.startswith("Depthwise"):
        w = w.reshape([*w.sizes[:2], 1, w.size(2) * w.size(3)])
    return w.transpose([-1, -2, *range(w.rank - 2)])


def _geometry(op: Op, layout: Layout, w: Value) -> tuple[list[int], list[int], list[int]]:
    strides, rates = layout.listed(op["strides"])[2:], layout.listed(op.get("dilations"))[2:]
    return strides, rates, [(w.fixed(2 + i, "the kernel's size") - 1) * rate + 1 for i, rate in enumerate(rates)]


@lowers("Conv2D Conv3D Conv DepthwiseConv2dNative", "The number of channels and the kernel's size must be fixed.")
def convolve(op: Op, x: Value, w: Value) -> Value:
    layout = Layout.of(op, x, w.rank)
    x, w = layout.enter(x), _kernel(op, w)
    strides, rates, extents = _geometry(op, layout, w)
    amounts = padding(op, layout, x.sizes[2:], extents, strides)
    channels, each = x.fixed(1, "the number of channels"), w.fixed(1, "the number of channels")
    if channels % each or w.fixed(0) % (channels // each):
        raise ShapeError(f"a kernel for {each} channels gets {channels}")
    attrs: dict[str, Any] = {"strides": strides, "dilations": rates, "group": channels // each}
    if (pads := onnx_pads(amounts)) is not None:
        attrs["pads"] = pads
    elif max(rates) == 1 and all(extent >= stride for extent, stride in zip(extents, strides, strict=True)):
        attrs["auto_pad"] = "SAME_UPPER"
    else:
        x = x.pad([(0, 0), (0, 0), *amounts])
    return layout.leave(x.apply("Conv", w, kernel_shape=list(w.shape[2:]), **attrs))


@lowers("FusedPadConv2D", ONE_IMAGE)
def pad_and_convolve(op: Op, x: Value, amounts: Value, w: Value) -> Value:
    return convolve(op, mirrored(x, pairs(amounts), op["mode"]), w)


@lowers("FusedResizeAndPadConv2D", ONE_IMAGE)
def resize_pad_and_convolve(op: Op, x: Value, size: Value, amounts: Value, w: Value) -> Value:
    return pad_and_convolve(op, resize_bilinear(op, x, size), amounts, w)


@lowers(
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput", "The kernel's size must be fixed."
)
def deconvolve(op: Op, shape: Value, w: Value, x: Value) -> Value:
    """Compute the gradient of the convolution from `shape` to x: the full result, less that one's padding."""
    layout = Layout.of(op, x, w.rank)
    wanted = shape.items()
    _, channels, *sizes = [0, w.fixed(-2), *wanted] if len(wanted) < x.rank else layout.listed(wanted)
    channels = w.fixed(-2) if isinstance(channels, Value) else channels
    x, w = layout.enter(x), _kernel(op, w)
    strides, rates, extents = _geometry(op, layout, w)
    starts = [before for before, _ in padding(op, layout, sizes, extents, strides)]
    full = [(size - 1) * stride + extent for size, stride, extent in zip(x.sizes[2:], strides, extents, strict=True)]
    ends = [fixed_size(total - start - size) for total, start, size in zip(full, starts, sizes, strict=True)]
    attrs = {"strides": strides, "dilations": rates, "group": channels // w.fixed(1), "kernel_shape": list(w.shape[2:])}
    if (pads := onnx_pads(list(zip(starts, ends, strict=True)))) is not None:
        y = x.apply("ConvTranspose", w, pads=[max(amount, 0) for amount in pads], **attrs)
        return layout.leave(y.pad([(0, 0), (0, 0), *((0, larger(-end, 0)) for end in ends)]))
    y = x.apply("ConvTranspose", w, **attrs)
    for axis, (start, size, stride, extent) in enumerate(zip(starts, sizes, strides, extents, strict=True), 2):
        may_fall_short = op["padding"] != "SAME" or extent < stride
        y = y.pad_axis(axis, 0, (stride - 1) * may_fall_short).slice(axis, start, start + size)
    return layout.leave(y.reshape([*y.sizes[:2], *sizes]))
