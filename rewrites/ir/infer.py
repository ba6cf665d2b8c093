"""The type and shape of an op's outputs: ONNX's own inference, and rules for ops that compute with sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rewrites.ir import kinds, sizes
from rewrites.ir.errors import ShapeError, UnsupportedError
from rewrites.ir.sizes import Dim, Shape, Sym, describe, never_negative, product
from rewrites.ir.values import Attrs, BaseBuilder, Typed

Inputs: TypeAlias = Sequence[Any]
Rule: TypeAlias = Callable[[BaseBuilder, Inputs, Attrs], Sequence[Dim] | None]
HUGE = 2**31 - 1
MOST_READ, MOST_ANSWERS = 64, 1 << 13
_answers: dict[Hashable, list[Typed]] = {}


def infer(b: BaseBuilder, op: str, inputs: Inputs, attrs: Attrs, count: int) -> list[Typed]:
    if op in kinds.ELEMENTWISE:
        return [(_element_type(op, inputs, attrs), broadcast(*(x.shape for x in inputs if x is not None)))]
    if op == "Split" and len(inputs) > 1:
        axis = attrs.get("axis", 0) % inputs[0].rank
        return [(inputs[0].dtype, with_size(inputs[0].shape, axis, size)) for size in b.dims(inputs[1])]
    if op == "TopK":
        shape = with_size(inputs[0].shape, attrs.get("axis", -1) % inputs[0].rank, b.dims(inputs[1])[0])
        return [(inputs[0].dtype, shape), (np.dtype(np.int64), shape)]
    if op == "Detect" or op in kinds.PLUGINS:
        rows = inputs[1].shape[0], attrs["rows" if op == "Detect" else "keepTopK"]
        return [(np.dtype(np.int32), (rows[0], 1)), *((inputs[0].dtype, shape) for shape in ((*rows, 4), rows, rows))]
    if op in kinds.PRIVATE:
        shape = (b.unknown(),) if op == "SelectBoxes" else (inputs[1].shape[0], attrs["limit"])
        return [(np.dtype(np.int64), shape), (np.dtype(np.float32), shape)]
    ruled = RULES[op](b, inputs, attrs) if op in RULES and count == 1 else None
    if ruled is None:
        return _remembered(b, op, inputs, attrs, count)
    if any(isinstance(size, int) and size < 0 for size in ruled):
        raise ShapeError(f"an input of shape {describe(inputs[0].shape)} is too small for this {op}")
    dtype = attrs.get("value", np.float32(0)).dtype if op == "ConstantOfShape" else inputs[0].dtype
    return [(dtype, tuple(ruled))]


def broadcast(*shapes: Shape) -> Shape:
    if all(shape == shapes[0] or not shape for shape in shapes[1:]):
        return tuple(shapes[0])
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for column in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True):
        distinct = set(column) - {1}
        fixed = [size for size in distinct if isinstance(size, int)]
        if len(fixed) > 1:
            raise ShapeError(f"the shapes {' and '.join(map(describe, shapes))} do not broadcast")
        if fixed or len(distinct) < 2:
            result.append(next(iter(fixed or distinct), 1))
        else:
            result.append(
                sizes.opaque("broadcast", *sorted({part for size in distinct for part in broadcast_parts(size)}))
            )
    return tuple(result)


def broadcast_parts(size: Dim) -> tuple[Any, ...]:
    """Return the sizes that were broadcast into this one, so that broadcasting with them again changes nothing."""
    function, arguments = sizes.MEANINGS.get(str(size), ("", ()))
    return arguments if function == "broadcast" else (size,)


def with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _element_type(op: str, inputs: Inputs, attrs: Attrs) -> np.dtype[Any]:
    if op == "Cast":
        return helper.tensor_dtype_to_np_dtype(attrs["to"])
    operands = [x for x in (inputs[1:] if op == "Where" else inputs) if x is not None]
    if op != "Pow" and len({x.dtype for x in operands}) > 1:
        raise ShapeError(f"{op} mixes the types {' and '.join(str(x.dtype) for x in operands)}")
    return np.dtype(bool) if op in kinds.COMPARISONS or op in ("IsInf", "IsNaN") else operands[0].dtype


def make_node(op: str, inputs: Sequence[str], outputs: Sequence[str], attrs: Attrs) -> onnx.NodeProto:
    node = onnx.NodeProto(op_type=op, input=inputs, output=outputs)
    for key, value in attrs.items():
        if isinstance(value, list) and all(type(item) is int for item in value):  # onnx.helper is slow on lists.
            node.attribute.add(name=key, ints=value, type=onnx.AttributeProto.INTS)
            continue
        if isinstance(value, np.ndarray):
            value = numpy_helper.from_array(value)
        node.attribute.append(helper.make_attribute(key, value))
    return node


def value_info(name: str, dtype: np.dtype[Any], shape: Sequence[Dim | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def _remembered(b: BaseBuilder, op: str, inputs: Inputs, attrs: Attrs, count: int) -> list[Typed]:
    """Ask ONNX once about fixed shapes: a model repeats its layers, and each pass builds them all again."""

    def seen(x: Any) -> Hashable:
        return x.dtype, x.shape, x.const.tobytes() if x.const is not None and x.const.size <= MOST_READ else None

    if any(isinstance(value, np.ndarray) for value in attrs.values()):
        return _ask_onnx(b, op, inputs, attrs, count)
    key = op, b.opset, count, repr(attrs), *(None if x is None else seen(x) for x in inputs)
    if (typed := _answers.get(key)) is None:
        typed = _ask_onnx(b, op, inputs, attrs, count)
        if len(_answers) >= MOST_ANSWERS:
            _answers.clear()
        if all(sizes.is_static(shape) for _, shape in typed):
            _answers[key] = typed
    return list(typed)


def _ask_onnx(b: BaseBuilder, op: str, inputs: Inputs, attrs: Attrs, count: int) -> list[Typed]:
    if not onnx.defs.has(op):
        raise UnsupportedError(f"{op} is not a standard ONNX op")
    names = ["" if x is None else f"i{index}" for index, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if name}
    node = make_node(op, names, [f"o{index}" for index in range(count)], attrs)
    types = {name: value_info(name, x.dtype, x.shape).type for name, x in given.items()}
    small = {name: x.const for name, x in given.items() if x.const is not None and x.const.size <= MOST_READ}
    data = {name: numpy_helper.from_array(array) for name, array in small.items()}
    try:
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(op, b.opset), node, types, data, opset_imports=[helper.make_opsetid("", b.opset)]
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError) as error:
        seen = ", ".join(f"{x.dtype}{describe(x.shape)}" for x in given.values())
        raise ShapeError(f"{op} does not accept {seen}: {error}") from error
    symbols: dict[str, Sym] = {s: s for x in given.values() for s in x.shape if isinstance(s, Sym)}
    results = []
    for name in node.output:
        if name not in found or not found[name].tensor_type.HasField("shape"):
            raise UnsupportedError(f"the rank of the result of {op} is not known before run time")
        tensor = found[name].tensor_type
        dims = tensor.shape.dim
        shape = (d.dim_value if d.HasField("dim_value") else symbols.get(d.dim_param) or b.unknown() for d in dims)
        results.append((helper.tensor_dtype_to_np_dtype(tensor.elem_type), tuple(shape)))
    return results


def _reshape(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim]:
    x, target = inputs[0], b.dims(inputs[1])
    if not attrs.get("allowzero"):
        target = [x.shape[axis] if size == 0 and axis < x.rank else size for axis, size in enumerate(target)]
    total, rest = product(x.shape), product(size for size in target if size != -1)
    if -1 in target:
        target[target.index(-1)] = _cancelled(x.shape, [size for size in target if size != -1]) if rest != 0 else 0
    if isinstance(total, int) and isinstance(rest, int) and (product(target) != total or -1 in target):
        raise ShapeError(f"{describe(x.shape)} cannot be reshaped to {describe(b.dims(inputs[1]))}")
    return target


def _cancelled(above: Shape, below: Sequence[Dim]) -> Dim:
    left, divisor = list(above), []
    for size in below:
        if size in left:
            left.remove(size)
        else:
            divisor.append(size)
    return sizes.floor_divide(product(left), product(divisor))


def slice_length(size: Dim, start: Dim, stop: Dim, step: Dim) -> Dim:
    if isinstance(size, int) and isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        return len(range(size)[start:stop:step])
    if step == -1 and start == -1 and isinstance(stop, int) and stop <= -HUGE:
        return size

    def clamped(index: Dim) -> Dim | None:
        if isinstance(index, int) and index >= HUGE:
            return size
        if isinstance(index, int) and index < 0:
            return sizes.maximum(size + index, 0)
        return sizes.minimum(index, size) if never_negative(index) or index == size else None

    first, last = (0 if start == 0 else clamped(start)), clamped(stop)
    if first is None or last is None or not isinstance(step, int) or step < 0:
        return sizes.opaque("slice", size, start, stop, step)
    return ((last if first == 0 else sizes.maximum(last - first, 0)) + (step - 1)) // step


def _slice(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim]:
    x, starts, stops = inputs[:3]
    axes, steps = [*inputs[3:], None, None][:2]
    shape, count = list(x.shape), starts.fixed(0)
    listed = range(count) if axes is None else axes.ints("the axes of a Slice")
    strides = [1] * count if steps is None else b.dims(steps)
    for axis, start, stop, step in zip(listed, b.dims(starts), b.dims(stops), strides, strict=True):
        shape[axis] = slice_length(shape[axis], start, stop, step)
    return shape


def _pad(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim] | None:
    if len(inputs) > 3:
        return None
    x, pads = inputs[0], b.dims(inputs[1])
    return [size + pads[axis] + pads[axis + x.rank] for axis, size in enumerate(x.shape)]


def _concat(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim]:
    mismatch = ShapeError(f"the shapes {', '.join(describe(x.shape) for x in inputs[:8])} cannot be concatenated")
    if len({x.rank for x in inputs}) > 1 or not inputs[0].rank or len({x.dtype for x in inputs}) > 1:
        raise mismatch
    shape: list[Dim] = []
    for axis, column in enumerate(zip(*(x.shape for x in inputs), strict=True)):
        fixed = {size for size in column if isinstance(size, int)}
        if axis == attrs["axis"] % inputs[0].rank:
            shape.append(sum(column))
        elif len(fixed) > 1:
            raise mismatch
        else:
            shape.append(fixed.pop() if fixed else column[0])
    return shape


def _range(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim] | None:
    if inputs[0].is_float:
        return None
    start, stop, step = (b.dims(x)[0] for x in inputs)
    if not isinstance(step, int) or step <= 0:
        return None
    return [sizes.maximum((stop - start + (step - 1)) // step, 0)]


def _windows(x: Shape, kernel: Shape, attrs: Attrs) -> list[Dim]:
    n = len(kernel)
    strides, dilations = attrs.get("strides", [1] * n), attrs.get("dilations", [1] * n)
    pads = attrs.get("pads", [0] * 2 * n)
    if attrs.get("auto_pad", "").startswith("SAME"):
        return [(size + (stride - 1)) // stride for size, stride in zip(x[2:], strides, strict=True)]
    return [(x[2 + i] + pads[i] + pads[i + n] - (kernel[i] - 1) * dilations[i] - 1) // strides[i] + 1 for i in range(n)]


def _conv(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim]:
    x, w = inputs[0].shape, inputs[1].shape
    if len(x) != len(w) or (sizes.is_static((x[1], w[1])) and x[1] != w[1] * attrs.get("group", 1)):
        raise ShapeError(f"a kernel of shape {describe(w)} does not fit an input of shape {describe(x)}")
    return [x[0], w[0], *_windows(x, w[2:], attrs)]


def _pool(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim] | None:
    x = inputs[0].shape
    return None if attrs.get("ceil_mode") else [*x[:2], *_windows(x, attrs["kernel_shape"], attrs)]


def _deconv(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim] | None:
    if "output_shape" in attrs or attrs.get("auto_pad", "").startswith("SAME"):
        return None
    x, w = inputs[0].shape, inputs[1].shape
    n = len(x) - 2
    strides, dilations = attrs.get("strides", [1] * n), attrs.get("dilations", [1] * n)
    pads, extra = attrs.get("pads", [0] * 2 * n), attrs.get("output_padding", [0] * n)
    full = [(x[2 + i] - 1) * strides[i] + (w[2 + i] - 1) * dilations[i] + 1 + extra[i] for i in range(n)]
    return [x[0], w[1] * attrs.get("group", 1), *(full[i] - pads[i] - pads[i + n] for i in range(n))]


def _resize(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim] | None:
    if "axes" in attrs or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    if len(inputs) > 3 and inputs[3] is not None:
        return b.dims(inputs[3])
    scales = inputs[2].const
    if scales is None or (scales % 1).any():
        return None
    return [size * int(scale) for size, scale in zip(inputs[0].shape, scales, strict=True)]


def _flatten(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim]:
    axis = attrs.get("axis", 1)
    return [product(inputs[0].shape[:axis]), product(inputs[0].shape[axis:])]


def _depth_to_space(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim]:
    (n, c, h, w), block = inputs[0].shape, attrs["blocksize"]
    return [n, c // block**2, h * block, w * block]


def _space_to_depth(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim]:
    (n, c, h, w), block = inputs[0].shape, attrs["blocksize"]
    if any(isinstance(size, int) and size % block for size in (h, w)):
        raise ShapeError(f"{describe((h, w))} cannot be cut into blocks of {block}")
    return [n, c * block**2, h // block, w // block]


def _squeeze(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim] | None:
    return [size for size in inputs[0].shape if size != 1] if len(inputs) == 1 else None


def _transpose(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim]:
    shape = inputs[0].shape
    if sorted(attrs["perm"]) != list(range(len(shape))):
        raise ShapeError(f"{attrs['perm']} is no order of the axes of {describe(shape)}")
    return [shape[axis] for axis in attrs["perm"]]


def _gather(b: BaseBuilder, inputs: Inputs, attrs: Attrs) -> list[Dim]:
    x, indices = inputs
    if not x.rank:
        raise ShapeError("a scalar cannot be indexed")
    axis = attrs.get("axis", 0) % x.rank
    return [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]


RULES: dict[str, Rule] = {
    "AveragePool": _pool,
    "Concat": _concat,
    "ConstantOfShape": lambda b, inputs, attrs: b.dims(inputs[0]),
    "Conv": _conv,
    "ConvTranspose": _deconv,
    "DepthToSpace": _depth_to_space,
    "Expand": lambda b, inputs, attrs: broadcast(inputs[0].shape, tuple(b.dims(inputs[1]))),
    "Flatten": _flatten,
    "Gather": _gather,
    "MaxPool": _pool,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Squeeze": _squeeze,
    "Tile": lambda b, inputs, attrs: [s * r for s, r in zip(inputs[0].shape, b.dims(inputs[1]), strict=True)],
    "Transpose": _transpose,
}
