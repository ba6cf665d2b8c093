"""UFF's standard operations as ONNX. Each has TensorFlow's meaning, with the batch as axis 0."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.export.windows import onnx_pads, same_padding
from migrate.frontends.uff.graph import UffNode
from rewrites.ir.errors import ShapeError
from rewrites.ir.values import END, Size, Value, count, fixed_size

BINARY = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "min": "Min", "max": "Max", "pow": "Pow"}
UNARY = "neg exp log abs sqrt rsqrt square sin cos tan sinh cosh asin acos atan asinh acosh atanh ceil floor".split()
ACTIVATIONS = "relu relu6 sigmoid tanh elu selu softsign softplus".split()


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def _channels_first(node: UffNode, x: Value) -> tuple[Value, Callable[[Value], Value]]:
    """Return the image as NCHW, and a function that restores the order."""
    if x.rank != 4:
        raise ShapeError(f"it takes a batch of images, of rank 4, and gets rank {x.rank}")
    if node.order(0, ("N+C", "NC+")) == "NC+":
        return x, lambda y: y
    return x.move_axis(3, 1), lambda y: y.move_axis(1, 3)


def _padding(node: UffNode, sizes: Sequence[Size], extents: Sequence[int]) -> list[tuple[Size, Size]]:
    if node.is_same_padded:
        return [same_padding(*parts) for parts in zip(sizes, extents, node.pair("strides", 1), strict=True)]
    return [(amount, amount) for amount in node.pair("padding", 0)]


def _extents(node: UffNode, w: Value) -> list[int]:
    return [(w.fixed(2 + axis) - 1) * rate + 1 for axis, rate in enumerate(node.pair("dilation", 1))]


def _conv(node: UffNode, x: Value, w: Value) -> Value:
    x, back = _channels_first(node, x)
    order, groups = node.order(1, ("+CK", "+KC", "KC+")), node.integer("number_groups", 1)
    w = w.transpose({"+CK": (0, 1, 2, 3), "+KC": (0, 1, 3, 2), "KC+": (2, 3, 1, 0)}[order])
    if groups > 1 and w.fixed(2) == groups == x.shape[1]:  # Depthwise: the last axis is the multiplier.
        w = w.reshape([w.fixed(0), w.fixed(1), 1, -1])
    w = w.transpose([3, 2, 0, 1])
    if groups < 1 or w.fixed(0) % groups:
        raise ShapeError(f"{w.fixed(0)} filters do not make {groups} groups")
    amounts = _padding(node, x.sizes[2:], _extents(node, w))
    if (pads := onnx_pads(amounts)) is None:
        x, pads = x.pad([(0, 0), (0, 0), *amounts]), [0] * 4
    geometry = {"strides": node.pair("strides", 1), "dilations": node.pair("dilation", 1), "pads": pads}
    return back(x.apply("Conv", w.cast(x.dtype), kernel_shape=list(w.shape[2:]), group=groups, **geometry))


def _conv_transpose(node: UffNode, x: Value, w: Value, shape: Value | None = None) -> Value:
    """Compute the full result, and crop the padding of the convolution that this is the gradient of."""
    x, back = _channels_first(node, x)
    w = w.transpose([3, 2, 0, 1] if node.order(1, ("+KC", "+CK")) == "+KC" else [2, 3, 0, 1]).cast(x.dtype)
    strides, extents = node.pair("strides", 1), _extents(node, w)
    if shape is None:
        sizes = [x.size(2 + i) * s + max(extents[i] - s, 0) * (not node.is_same_padded) for i, s in enumerate(strides)]
    else:
        sizes = shape.items()[1:3] if node.order(0, ("N+C", "NC+")) == "N+C" else shape.items()[2:]
    starts = [before for before, _ in _padding(node, sizes, extents)]
    ends = [
        fixed_size((x.size(2 + i) - 1) * strides[i] + extents[i] - starts[i] - sizes[i]) for i in range(len(strides))
    ]
    attrs = {"strides": strides, "dilations": node.pair("dilation", 1), "kernel_shape": list(w.shape[2:])}
    if (pads := onnx_pads(list(zip(starts, ends, strict=True)))) is not None:
        y = x.apply("ConvTranspose", w, pads=[max(amount, 0) for amount in pads], **attrs)
        return back(y.pad([(0, 0), (0, 0), *((0, max(-amount, 0)) for amount in pads[2:])]))
    y = x.apply("ConvTranspose", w, **attrs).pad([(0, 0), (0, 0), *((0, stride - 1) for stride in strides)])
    return back(y.slice(2, starts[0], starts[0] + sizes[0]).slice(3, starts[1], starts[1] + sizes[1]))


def _pool(node: UffNode, x: Value) -> Value:
    x, back = _channels_first(node, x)
    is_max = node.choice("func", ("max", "avg")) == "max"
    op, kernel = "MaxPool" if is_max else "AveragePool", node.pair("kernel", 1)
    attrs = {"kernel_shape": kernel, "strides": node.pair("strides", 1)}
    amounts = _padding(node, x.sizes[2:], kernel)
    around = [(0, 0), (0, 0), *amounts]
    if not node.is_same_padded:  # Stored padding was a Pad node once, so its zeros count.
        return back(x.pad(around).apply(op, **attrs))
    if (pads := onnx_pads(amounts)) is not None:
        return back(x.apply(op, pads=pads, **attrs))
    if is_max:
        return back(x.pad(around, np.finfo(x.dtype).min).apply(op, **attrs))
    ones = x.builder.full([1, 1, *x.sizes[2:]], 1, x.dtype)
    return back(x.pad(around).apply(op, **attrs) / ones.pad(around).apply(op, **attrs))


def _fully_connected(node: UffNode, a: Value, w: Value) -> Value:
    if (a.rank, w.rank) != (2, 2):
        raise ShapeError(f"it multiplies two matrices, and gets the ranks {a.rank} and {w.rank}")
    a = a.transpose([1, 0]) if node.order(0, ("NC", "CN")) == "CN" else a
    return a @ (w.transpose([1, 0]) if node.order(1, ("CK", "KC")) == "KC" else w).cast(a.dtype)


def _lrn(node: UffNode, x: Value) -> Value:
    """Sum the last axis through a band matrix. The stored order says NC+, although the data is NHWC."""
    channels = np.arange(min(x.fixed(-1, "the number of channels"), 1 << 14))
    band = np.abs(channels[:, None] - channels) <= node.integer("window_size")
    return x / (((x * x) @ band) * node.number("alpha") + node.number("k")).apply("Pow", x.like(node.number("beta")))


def _binary(node: UffNode, a: Value, b: Value) -> Value:
    if a.is_float and b.is_float:  # Weights may be stored in float16 beside float32 data.
        a, b = (a.cast(b.dtype), b) if a.const is not None and b.const is None else (a, b.cast(a.dtype))
    function = node.choice("func", BINARY)
    return a // b if function == "div" and not a.is_float else a.apply(BINARY[function], b)


def _unary(node: UffNode, x: Value) -> Value:
    function = node.choice("func", UNARY)
    if function == "square":
        return x * x
    return 1 / x.apply("Sqrt") if function == "rsqrt" else x.apply(function.title())


def _activation(node: UffNode, x: Value) -> Value:
    function = node.choice("func", ACTIVATIONS)
    return x.apply("Clip", x.like(0), x.like(6)) if function == "relu6" else x.apply(function.title())


def _softmax(node: UffNode, x: Value) -> Value:
    return x.apply("Softmax", axis=1 if node.order(0, ("N+C", "NC+", "NC")) == "NC+" else _axis(-1, x.rank))


def _batch_norm(node: UffNode, x: Value, *statistics: Value) -> Value:
    axis = 1 if node.order(0, ("N+C", "NC+")) == "NC+" else -1
    gamma, beta, mean, variance = (part.cast(np.float32).along(axis, x.rank) for part in statistics)
    scale = gamma / (variance + node.number("epsilon")).apply("Sqrt")
    return x * scale.cast(x.dtype) + (beta - mean * scale).cast(x.dtype)


def _reshape(node: UffNode, x: Value, shape: Value) -> Value:
    """A 0 copies the input's size, as in the old parser."""
    return x.reshape(x.size(i) if isinstance(s, int) and s == 0 else s for i, s in enumerate(shape.items()))


def _reduce(node: UffNode, x: Value) -> Value:
    function = node.choice("func", ("sum", "prod", "max", "min", "mean"))
    axes = [_axis(axis, x.rank) for axis in node.integers("axes", [])]
    return x.reduce(function.title(), axes, bool(node.integer("keepdims")))


def _strided_slice(node: UffNode, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    shrunk = []
    for axis, (start, stop, step) in enumerate(zip(begin.items(), end.items(), strides.ints("strides"), strict=True)):
        from_start, to_end, shrinks = (
            node.integer(f"{mask}_mask", 0) >> axis & 1 for mask in ("begin", "end", "shrink_axis")
        )
        if not step:
            raise ShapeError("a stride is 0")
        if shrinks:
            shrunk.append((axis, start))
        else:
            first, last = (0, END) if step > 0 else (-1, -END)
            x = x.slice(_axis(axis, x.rank), first if from_start else start, last if to_end else stop, step)
    for axis, index in reversed(shrunk):
        x = x.gather(index % x.size(axis), _axis(axis, x.rank))
    return x


def _squeeze(node: UffNode, x: Value) -> Value:
    axes = [_axis(axis, x.rank) for axis in node.integers("axes", [])]
    return x.squeeze(*(axes or [axis for axis, size in enumerate(x.shape) if size == 1]))


def _pad(node: UffNode, x: Value, amounts: Value) -> Value:
    flat = amounts.items()
    if len(flat) != 2 * x.rank:
        raise ShapeError(f"{len(flat)} amounts do not pad a tensor of rank {x.rank}")
    return x.pad(list(zip(flat[::2], flat[1::2], strict=True)))


def _gather(node: UffNode, x: Value, indices: Value) -> Value:
    return x.gather(indices, _axis(node.integer("axis", 0), x.rank))


def _arg_extreme(node: UffNode, x: Value) -> Value:
    """Return int32 indices, as a UFF engine did."""
    return x.apply(node.op, axis=_axis(node.integer("axis", 0), x.rank), keepdims=0).cast(np.int32)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "Activation": _activation,
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "BatchNorm": _batch_norm,
    "Binary": _binary,
    "Concat": lambda node, *xs: xs[0].builder.concat(xs, _axis(node.integer("axis", 0), xs[0].rank)),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "ExpandDims": lambda node, x: x.unsqueeze(_axis(node.integer("axis", 0), x.rank + 1)),
    "Flatten": lambda node, x: x.reshape([x.size(0), count(x.sizes[1:])]),
    "FullyConnected": _fully_connected,
    "Gather": _gather,
    "GatherV2": _gather,
    "Identity": lambda node, x: x,
    "LRN": _lrn,
    "LeakyRelu": lambda node, x: x.apply("LeakyRelu", alpha=node.number("alpha")),
    "Pad": _pad,
    "Pool": _pool,
    "Reduce": _reduce,
    "Reshape": _reshape,
    "Shape": lambda node, x: x.apply("Shape").cast(np.int32),
    "Softmax": _softmax,
    "Squeeze": _squeeze,
    "Stack": lambda node, *xs: xs[0].builder.stack(xs, _axis(node.integer("axis", 0), xs[0].rank + 1)),
    "StridedSlice": _strided_slice,
    "Transpose": lambda node, x: x.transpose(_axis(axis, x.rank) for axis in node.integers("permutation")),
    "Unary": _unary,
}
