"""UFF's standard operations in NumPy: the reference for a file that comes without its frozen graph.

Nothing here is shared with `lower`, so that a mistake in either shows as a mismatch.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from migrate.frontends.uff.graph import UffNode

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
NUMPY_NAMES = "exp log abs sqrt square sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh ceil floor".split()


def _elu(x: np.ndarray, alpha: float) -> np.ndarray:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else a // b,
    "min": np.minimum,
    "max": np.maximum,
    "pow": np.power,
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "elu": lambda x: _elu(x, 1),
    "selu": lambda x: SELU_SCALE * _elu(x, SELU_ALPHA),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    **{name: getattr(np, name) for name in NUMPY_NAMES},
}


def _function(node: UffNode, *operands: np.ndarray) -> np.ndarray:
    return FUNCTIONS[node.fields["func"]](*operands)


def _on_nhwc(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    @functools.wraps(function)
    def run(node: UffNode, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        if node.order(0, ("N+C", "NC+")) == "N+C":
            return function(node, x, *others)
        return np.moveaxis(function(node, np.moveaxis(x, 1, -1), *others), -1, 1)

    return run


def _margins(node: UffNode, sizes: Sequence[int], kernel: Sequence[int]) -> list[tuple[int, int]]:
    if not node.is_same_padded:
        return [(amount, amount) for amount in node.pair("padding", 0)]
    totals = [
        max((-(-size // stride) - 1) * stride + (k - 1) * rate + 1 - size, 0)
        for size, k, stride, rate in zip(sizes, kernel, node.pair("strides", 1), node.pair("dilation", 1), strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def _taps(node: UffNode, padded: np.ndarray, kernel: Sequence[int]) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Yield each place in the window, with a view of what all the windows hold there."""
    (sh, sw), (dh, dw) = node.pair("strides", 1), node.pair("dilation", 1)
    rows, columns = padded.shape[1] - (kernel[0] - 1) * dh, padded.shape[2] - (kernel[1] - 1) * dw
    if min(rows, columns) < 1:
        raise ValueError("the window is larger than the image")
    for i, j in itertools.product(range(kernel[0]), range(kernel[1])):
        yield (i, j), padded[:, i * dh : i * dh + rows : sh, j * dw : j * dw + columns : sw]


def _padded(node: UffNode, x: np.ndarray, kernel: Sequence[int], fill: float = 0) -> np.ndarray:
    return np.pad(x, [(0, 0), *_margins(node, x.shape[1:3], kernel), (0, 0)], constant_values=fill)


@_on_nhwc
def _conv(node: UffNode, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    stored = {"+CK": "hwck", "+KC": "hwkc", "KC+": "kchw"}[node.order(1, ("+CK", "+KC", "KC+"))]
    w, groups = np.einsum(f"{stored}->hwck", w), node.integer("number_groups", 1)

    def product(tap: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        if groups > 1 and len(matrix) == x.shape[3]:
            return (tap[..., None] * matrix).reshape(*tap.shape[:3], -1)
        pairs = zip(np.split(tap, groups, 3), np.split(matrix, groups, 1), strict=True)
        return np.concatenate([np.tensordot(part, columns, 1) for part, columns in pairs], 3)

    taps = _taps(node, _padded(node, x, w.shape[:2]), w.shape[:2])
    return functools.reduce(np.add, (product(tap, w[place]) for place, tap in taps))


@_on_nhwc
def _conv_transpose(node: UffNode, x: np.ndarray, w: np.ndarray, shape: np.ndarray | None = None) -> np.ndarray:
    """Each input element is spread over the window that a convolution would have gathered it from."""
    w = w.swapaxes(2, 3) if node.order(1, ("+KC", "+CK")) == "+KC" else w
    if shape is None:
        axes = zip(x.shape[1:3], w.shape[:2], node.pair("strides", 1), strict=True)
        height, width = (n * s if node.is_same_padded else (n - 1) * s + max(k, s) for n, k, s in axes)
    else:
        height, width = (int(size) for size in (shape[2:] if node.order(0, ("N+C", "NC+")) == "NC+" else shape[1:3]))
    canvas = _padded(node, np.zeros((len(x), height, width, w.shape[3]), x.dtype), w.shape[:2])
    for place, tap in _taps(node, canvas, w.shape[:2]):
        tap += x @ w[place]
    (top, _), (left, _) = _margins(node, (height, width), w.shape[:2])
    return canvas[:, top : top + height, left : left + width]


@_on_nhwc
def _pool(node: UffNode, x: np.ndarray) -> np.ndarray:
    kernel = node.pair("kernel", 1)

    def over_windows(combine: np.ufunc, image: np.ndarray, fill: float) -> np.ndarray:
        return functools.reduce(combine, (tap for _, tap in _taps(node, _padded(node, image, kernel, fill), kernel)))

    if node.fields["func"] == "max":
        return over_windows(np.maximum, x, -np.inf if node.is_same_padded else 0)
    return over_windows(np.add, x, 0) / over_windows(np.add, np.ones_like(x), 0 if node.is_same_padded else 1)


def _fully_connected(node: UffNode, a: np.ndarray, w: np.ndarray) -> np.ndarray:
    return np.einsum(f"{node.order(0, ('NC', 'CN'))},{node.order(1, ('CK', 'KC'))}->NK", a, w, optimize=True)


def _lrn(node: UffNode, x: np.ndarray) -> np.ndarray:
    radius = node.integer("window_size")
    sums = [np.square(x[..., max(c - radius, 0) : c + radius + 1]).sum(-1) for c in range(x.shape[-1])]
    return x / (node.number("k") + node.number("alpha") * np.stack(sums, -1)) ** node.number("beta")


def _softmax(node: UffNode, x: np.ndarray) -> np.ndarray:
    axis = 1 if node.order(0, ("N+C", "NC+", "NC")) == "NC+" else -1
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@_on_nhwc
def _batch_norm(node: UffNode, x: np.ndarray, *statistics: np.ndarray) -> np.ndarray:
    gamma, beta, mean, variance = statistics
    return gamma * (x - mean) / np.sqrt(variance + node.number("epsilon")) + beta


def _reduce(node: UffNode, x: np.ndarray) -> np.ndarray:
    axes, keep = tuple(node.integers("axes", [])), bool(node.integer("keepdims"))
    return np.asarray(getattr(np, node.fields["func"])(x, axes, keepdims=keep)).astype(x.dtype)


def _strided_slice(node: UffNode, x: np.ndarray, *bounds: np.ndarray) -> np.ndarray:
    def has(mask: str, axis: int) -> bool:
        return bool(node.integer(mask, 0) & 1 << axis)

    index = [
        start
        if has("shrink_axis_mask", axis)
        else slice(None if has("begin_mask", axis) else start, None if has("end_mask", axis) else stop, step)
        for axis, (start, stop, step) in enumerate(zip(*(bound.tolist() for bound in bounds), strict=True))
    ]
    return x[tuple(index)]


def _gather(node: UffNode, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    if (indices < 0).any():
        raise ValueError("an index is negative")
    return np.take(x, indices, node.integer("axis", 0))


OPERATIONS: dict[str, Callable[..., Any]] = {
    "Activation": _function,
    "ArgMax": lambda node, x: x.argmax(node.integer("axis", 0)).astype(np.int32),
    "ArgMin": lambda node, x: x.argmin(node.integer("axis", 0)).astype(np.int32),
    "BatchNorm": _batch_norm,
    "Binary": _function,
    "Concat": lambda node, *xs: np.concatenate(xs, node.integer("axis", 0)),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "ExpandDims": lambda node, x: np.expand_dims(x, node.integer("axis", 0)),
    "Flatten": lambda node, x: x.reshape(len(x), -1),
    "FullyConnected": _fully_connected,
    "Gather": _gather,
    "GatherV2": _gather,
    "Identity": lambda node, x: x,
    "LRN": _lrn,
    "LeakyRelu": lambda node, x: np.where(x > 0, x, x * node.number("alpha")),
    "Pad": lambda node, x, amounts: np.pad(x, amounts.reshape(-1, 2)),
    "Pool": _pool,
    "Reduce": _reduce,
    "Reshape": lambda node, x, shape: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.ravel())]),
    "Shape": lambda node, x: np.array(x.shape, np.int32),
    "Softmax": _softmax,
    "Squeeze": lambda node, x: x.squeeze(tuple(node.integers("axes", [])) or None),
    "Stack": lambda node, *xs: np.stack(xs, node.integer("axis", 0)),
    "StridedSlice": _strided_slice,
    "Transpose": lambda node, x: x.transpose(node.integers("permutation")),
    "Unary": _function,
}
