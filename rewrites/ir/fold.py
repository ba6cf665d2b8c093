"""Evaluate ops while the graph is built: on constants, and on the symbolic elements of shape tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import helper

from rewrites.ir import kinds, sizes
from rewrites.ir.errors import ShapeError
from rewrites.ir.infer import make_node, value_info
from rewrites.ir.sizes import Dim, never_negative
from rewrites.ir.values import Attrs, Node, Typed

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": lambda a, b: truncate(a, b) if a.dtype.kind in "iu" else a / b,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *values: functools.reduce(np.maximum, values),
    "Min": lambda *values: functools.reduce(np.minimum, values),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}


def move(op: str, data: Sequence[Any], attrs: Attrs, shapes: Sequence[Any]) -> list[np.ndarray]:
    """Evaluate one of `kinds.MOVES` on arrays of any type. `shapes` are the outputs' shapes."""
    x = data[0]
    if op == "Concat":
        return [np.concatenate(data, attrs["axis"])]
    if op == "Transpose":
        return [x.transpose(attrs["perm"])]
    if op == "Gather":
        try:
            return [np.take(x, data[1].ravel(), attrs.get("axis", 0)).reshape(shapes[0])]
        except IndexError as error:
            raise ShapeError(str(error)) from error
    if op == "Expand":
        return [np.broadcast_to(x, shapes[0])]
    if op == "Tile":
        return [np.tile(x, data[1])]
    if op == "Split":
        axis = attrs.get("axis", 0)
        return np.split(x, np.cumsum([shape[axis] for shape in shapes[:-1]], dtype=int), axis)
    if op == "Slice":
        starts, stops = data[1:3]
        axes, steps = [*data[3:], None, None][:2]
        index = [slice(None)] * x.ndim
        for i in range(len(starts)):
            step = 1 if steps is None else int(steps[i])
            index[i if axes is None else axes[i]] = slice(int(starts[i]), int(stops[i]), step)
        return [x[tuple(index)]]
    return [x.reshape(shapes[0])]


def move_like(node: Node, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Rearrange arrays as the node rearranges its operands. Its options must be constant."""
    options = [x.const for x in node.inputs[len(operands) :]]
    return move(node.op, [*operands, *options], node.attrs, [y.shape for y in node.outputs])


def truncate(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def on_constants(op: str, data: Sequence[Any], attrs: Attrs, typed: list[Typed], opset: int) -> list[np.ndarray] | None:
    """Compute the outputs of an op whose inputs are all constant. Return None if nothing here can."""
    dtype = typed[0][0]
    with np.errstate(all="ignore"):
        if op in kinds.MOVES:
            return move(op, data, attrs, [shape for _, shape in typed])
        if op in ARITHMETIC:
            return [np.asarray(ARITHMETIC[op](*data), dtype)]
        if op == "Cast":
            return [data[0].astype(dtype)]

        if op == "Mod":
            return [np.asarray((np.fmod if attrs.get("fmod") else np.mod)(*data), dtype)]
        if op == "ConstantOfShape":
            return [np.full(data[0], attrs.get("value", np.zeros(1)).flat[0], dtype)]
        if op == "Range" and dtype.kind == "i":
            return [np.arange(*data, dtype=dtype)]
    return _in_onnx_runtime(op, data, attrs, len(typed), opset)


def _in_onnx_runtime(op: str, data: Sequence[Any], attrs: Attrs, count: int, opset: int) -> list[np.ndarray] | None:
    names = ["" if array is None else f"i{index}" for index, array in enumerate(data)]
    feed = {name: np.asarray(array, order="C") for name, array in zip(names, data, strict=True) if name}
    node = make_node(op, names, [f"o{index}" for index in range(count)], attrs)
    inputs = [value_info(name, array.dtype, array.shape) for name, array in feed.items()]
    graph = helper.make_graph([node], "fold", inputs, [helper.make_empty_tensor_value_info(n) for n in node.output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return [np.asarray(value) for value in session.run(None, feed)]
    except Exception:  # ONNX Runtime's errors share no base class. The op stays in the graph, which is still right.
        return None


def _divide(a: Dim, b: Dim) -> Dim:
    if (exact := sizes.exact_quotient(a, b)) is not None:
        return exact
    if never_negative(a) and never_negative(b):
        return sizes.floor_divide(a, b)
    if isinstance(a, int) and isinstance(b, int) and b:
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return sizes.opaque("truncate", a, b, signed=True)


def _less(a: Dim, b: Dim) -> bool | None:
    return True if never_negative(b - a - 1) else False if never_negative(a - b) else None


def _equal(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if _less(a, b) or _less(b, a) else None


SYMBOLIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Div": _divide,
    "Equal": _equal,
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: _less(b - 1, a),
    "Less": _less,
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "Max": lambda *values: functools.reduce(sizes.maximum, values),
    "Min": lambda *values: functools.reduce(sizes.minimum, values),
    "Mod": lambda a, b: a - sizes.floor_divide(a, b) * b,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
SYMBOLIC_REDUCTIONS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}


def on_sizes(op: str, inputs: Sequence[Any], attrs: Attrs, typed: list[Typed]) -> list[np.ndarray] | None:
    """Return the elements of small integer or boolean outputs, where they follow from the inputs' elements."""
    dtype, shape = typed[0]
    if op == "Shape":
        return [np.array(inputs[0].shape[attrs.get("start", 0) : attrs.get("end")], object)]
    if op == "Size":
        return [np.array(sizes.product(inputs[0].shape), object)]
    is_exact = op in (*kinds.MOVES, "Where") or (op == "Cast" and np.can_cast(inputs[0].dtype, dtype))
    may_wrap = any(x is not None and (x.unbounded or x.dtype in (np.int8, np.int16)) for x in inputs)
    if may_wrap and not is_exact:
        return None  # These may wrap around, which sizes do not.
    count = len(inputs) if op == "Concat" or op in SYMBOLIC or op == "Where" else 1
    if any(x is not None and x.const is None for x in inputs[count:]):
        return None
    elements = [x.const if op == "Where" and not i else x.builder.elements(x) for i, x in enumerate(inputs[:count])]
    if any(array is None for array in elements):
        return None
    if op in kinds.MOVES:
        rest = [None if x is None else x.const for x in inputs[count:]]
        return move(op, [*elements, *rest], attrs, [shape for _, shape in typed])
    if op == "Where":
        return [np.where(*elements)]
    if op == "Cast" and dtype in (np.int32, np.int64):
        return elements
    if op in SYMBOLIC and not attrs.get("fmod"):
        spread = np.broadcast_arrays(*elements)
        results = [SYMBOLIC[op](*column) for column in zip(*(array.flat for array in spread), strict=True)]
        return None if None in results else [np.array(results, object).reshape(spread[0].shape)]
    if op in SYMBOLIC_REDUCTIONS and sizes.product(shape) == 1 and elements[0].size:
        total = functools.reduce(SYMBOLIC[SYMBOLIC_REDUCTIONS[op]], elements[0].flat)
        return [np.array(total, object).reshape((1,) * len(shape))]
    return None
