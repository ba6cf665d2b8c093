"""What each TensorRT's ONNX parser rejects or misreads, from the source of onnx-tensorrt 8.2 to 10.1.

A rule holds until the first version whose source and documentation both allow the case.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Protocol

import numpy as np
import onnx

from rewrites.ir import kinds
from rewrites.ir.counting import SENTINEL
from rewrites.ir.graph import Graph
from rewrites.ir.sweep import NotSweptError, Sweep
from rewrites.ir.values import Node, Value
from rewrites.targets import loops


class Target(Protocol):
    @property
    def version(self) -> tuple[int, int]: ...

    @property
    def opset(self) -> int: ...


OPS = {
    (8, 2): "Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil Celu "
    "Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace DequantizeLinear Div Dropout "
    "Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather GatherElements GatherND Gemm GlobalAveragePool "
    "GlobalLpPool GlobalMaxPool Greater GreaterOrEqual HardSigmoid Identity If InstanceNormalization IsNaN LRN LSTM "
    "LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization LpPool MatMul Max MaxPool Mean Min Mul Neg Not Or "
    "PRelu Pad Pow QuantizeLinear RNN RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum "
    "ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize "
    "ReverseSequence Round Scan ScatterElements ScatterND Selu Shape Sigmoid Sign Sin Sinh Size Slice Softmax Softplus "
    "Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Unsqueeze Where",
    (8, 4): "HardSwish Shrink Xor",
    (8, 5): "GridSample MeanVarianceNormalization Mod NonMaxSuppression NonZero OneHot RandomNormal RandomNormalLike "
    "RoiAlign Trilu",
    (8, 6): "GroupNormalization IsInf LayerNormalization",
    (10, 0): "CastLike Gelu Hardmax Mish",
}
FIRST_VERSION = {op: version for version, ops in OPS.items() for op in ops.split()}
NEVER = (99, 0)
NO_INTEGERS = {
    **dict.fromkeys("ArgMax ArgMin TopK ReverseSequence".split(), (8, 6)),
    **dict.fromkeys("CumSum Einsum Pow Relu Resize Sign".split(), (10, 0)),
    **dict.fromkeys("Gemm MatMul PRelu".split(), NEVER),
}
NO_BOOLEANS = {
    **dict.fromkeys("Gather GatherElements GatherND Where".split(), (8, 5)),
    **dict.fromkeys("DepthToSpace Equal Pad Resize ScatterElements ScatterND SpaceToDepth".split(), (10, 0)),
}
CONSTANT_INPUTS = {
    "Conv": ((1, 2), (8, 5)),
    "ConvTranspose": ((1, 2), (8, 5)),
    "CumSum": ((1,), NEVER),
    "InstanceNormalization": ((1, 2), (8, 6)),
    "OneHot": ((1,), NEVER),
    "ReduceSum": ((1,), NEVER),
    "Resize": ((2,), (8, 4)),
    "Slice": ((3,), NEVER),
    "Squeeze": ((1,), NEVER),
    "TopK": ((1,), (8, 6)),
    "Unsqueeze": ((1,), NEVER),
}
SHAPE_OPS = frozenset(
    "Add And Clip Concat ConstantOfShape Div Equal Expand Flatten Gather Greater "
    "GreaterOrEqual Identity Less LessOrEqual Max Min Mul Neg Or Pad Range ReduceMax ReduceMin ReduceProd "
    "ReduceSum Reshape Shape Size Slice Split Squeeze Sub Sum Tile Transpose Unsqueeze "
    "Where".split()
)
"""All that 8.2 can compute a shape with. It also drops every cast on the way to one."""
NO_SHAPES = {
    **dict.fromkeys("ArgMax ArgMin Einsum GatherElements GatherND MatMul TopK".split(), (8, 5)),
    "CumSum": (10, 0),
    **dict.fromkeys("OneHot ScatterElements ScatterND".split(), NEVER),
}
"""Ops whose layers cannot compute a shape."""
LARGE_FACTOR = 2**16
"""A smaller factor is taken for a stride, whose product is an index and so fits."""


def objection(node: Node, target: Target, shapes: Collection[Value] = ()) -> str | None:
    """Return why the target cannot take the node. `shapes` are the tensors that decide another tensor's shape."""
    if node.op in kinds.PLUGINS:  # Only a target that has the plugin gets one.
        return None
    for rule in (_op, _opset, _types, _constants, _attributes):
        if (found := rule(node, target)) is not None:
            return found
    if target.version < NO_SHAPES.get(node.op, (0, 0)) and any(y in shapes for y in node.outputs):
        return f"a shape is computed with {node.op}"
    if target.version < (8, 4) and node.y in shapes:
        if node.y.is_float or (node.op == "Cast" and node.x.is_float):
            return "a shape is computed with floats"
        if node.op not in SHAPE_OPS and not (node.op == "Cast" and node.x.dtype.kind == node.y.dtype.kind):
            return f"a shape is computed with {node.op}"
    return None


def overflows(graph: Graph, target: Target) -> list[tuple[Node, str]]:
    """Find the int64 arithmetic that leaves 32 bits, in which TensorRT computes it before 10."""
    found, sweep = [], Sweep.sampled(graph.builder)

    def peak(x: Value) -> float:
        if x.const is not None:
            return float(np.abs(x.const.astype(np.float64)).max(initial=0))
        return max((float(np.abs(entry.astype(np.float64)).max()) for entry in sweep.elements(x).flat), default=0)

    for node in graph.walk() if target.version < (10, 0) else ():
        if node.y.dtype != np.int64 or node.op not in ("Add", "Sub", "Mul", "ReduceProd", "ReduceSum"):
            continue
        if node.y.unbounded and node.op == "Mul":
            if all(x.unbounded or (x.const is not None and peak(x) >= LARGE_FACTOR) for x in node.inputs):
                found.append((node, "a product of int64 can leave the 32 bits in which it is computed"))
            continue
        with suppress(NotSweptError):
            if peak(node.y) >= 2**31 > max(map(peak, node.inputs)):
                found.append((node, "within the inputs' range, an int64 leaves the 32 bits in which it is computed"))
    return found


def _op(node: Node, target: Target) -> str | None:
    return "the parser does not have this op" if FIRST_VERSION.get(node.op, NEVER) > target.version else None


def _opset(node: Node, target: Target) -> str | None:
    opset = node.y.builder.opset
    if not onnx.defs.has(node.op, opset):
        return f"opset {opset} does not have this op"
    schema = onnx.defs.get_schema(node.op, opset)
    if later := sorted(node.attrs.keys() - schema.attributes.keys()):
        return f"opset {opset} does not have its attribute {later[0]!r}"
    if len(node.inputs) > schema.max_input or (
        node.op == "GridSample" and node.attrs.get("mode") == "linear" and opset < 20
    ):
        return f"opset {opset} defines it differently"
    return None


def _types(node: Node, target: Target) -> str | None:
    kind, tensors = (node.inputs[1] if node.op == "Where" else node.x).dtype.kind, [*node.args, *node.outputs]
    if kind == "i" and target.version < NO_INTEGERS.get(node.op, (0, 0)):
        return "it takes no integers"
    if kind == "b" and target.version < NO_BOOLEANS.get(node.op, (0, 0)):
        return "it takes no booleans"
    if target.version < (8, 5) and any(x is not None and x.dtype == np.uint8 for x in tensors):
        return "there is no uint8"
    if node.op == "Cast" and node.y.dtype == bool and target.version < (8, 5):
        return "there is no cast to bool"
    if target.version >= (10, 0):
        return None
    for array in (x.const for x in node.inputs if x.const is not None and x.dtype == np.int64 and node.op != "Slice"):
        if ((array != array.astype(np.int32)) & (np.abs(array.astype(np.float64)) < SENTINEL)).any():
            return "an int64 constant does not fit 32 bits, to which the parser clamps it"
    misread = {"Clip": (8, 5), "BatchNormalization": (8, 6), "InstanceNormalization": (8, 6)}.get(node.op, (0, 0))
    if node.x.dtype == np.float16 and target.version < misread:
        return "the parser reads its float16 constants as float32"
    if node.op == "Pad" and (fill := node.arg(2)) is not None and fill.const is not None and fill.dtype != np.float32:
        return f"the parser reads its {fill.dtype} filling as float32"
    return None


def _constants(node: Node, target: Target) -> str | None:
    positions, until = CONSTANT_INPUTS.get(node.op, ((), NEVER))
    for x in map(node.arg, positions if target.version < until else ()):
        if x is not None and x.const is None and not _is_quantised_weight(x):
            return "an operand that must be constant is computed at run time"
    return None


def _is_quantised_weight(x: Value) -> bool:
    while (producer := x.made_by("DequantizeLinear", "QuantizeLinear")) is not None:
        x = producer.x
    return x.const is not None


def _attributes(node: Node, target: Target) -> str | None:
    for ops, until, applies, reason in LIMITS:
        if node.op in ops.split() and target.version < until and applies(node):
            return reason
    return None


def _overhangs(node: Node) -> list[int]:
    """Return, for each spatial axis, how much more padding there is after than before."""
    pads = node.attrs.get("pads", [])
    return [after - before for before, after in zip(pads, pads[len(pads) // 2 :], strict=False)]


def _is_unusual_einsum(node: Node) -> bool:
    terms = node.attrs["equation"].replace(" ", "").partition("->")[0].split(",")
    return len(terms) > 2 or any(re.search("[^a-z]", term) or len(set(term)) < len(term) for term in terms)


def has_more_updates_than_places(node: Node) -> bool:
    pairs = zip(node.inputs[1].shape, node.x.shape, strict=False)
    return node.op == "ScatterElements" and any(isinstance(a, int) and isinstance(b, int) and a > b for a, b in pairs)


def resized_axes(node: Node) -> list[int]:
    return [axis for axis in range(node.x.rank) if node.x.shape[axis] != node.y.shape[axis]]


RESIZE_MODES = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
LIMITS: list[tuple[str, tuple[int, int], Callable[[Node], bool], str]] = [
    ("AveragePool", (10, 0), lambda n: bool(set(_overhangs(n)) - {0, 1}), "its padding is too uneven"),
    ("AveragePool MaxPool", NEVER, lambda n: max(n.attrs.get("dilations", [1])) > 1, "pooling cannot be dilated"),
    ("ConvTranspose", (8, 4), lambda n: n.x.rank == 5 and any(_overhangs(n)), "in 3-D its padding must be even"),
    ("Einsum", (10, 0), _is_unusual_einsum, "it has an ellipsis, a diagonal, capitals or three operands"),
    ("GroupNormalization", NEVER, lambda n: n.inputs[1].shape != (n.attrs["num_groups"],), "it scales whole groups"),
    ("GRU LSTM RNN", NEVER, lambda n: bool(n.attrs.get("layout")), "its first axis must be the time"),
    ("LSTM", NEVER, lambda n: bool(n.attrs.get("input_forget")), "its gates cannot be coupled"),
    ("Loop", (8, 6), loops.reads_counter, "its counter is a vector"),
    ("Loop", NEVER, lambda n: loops.is_uncounted(n) and loops.reads_counter(n), "it has no counter"),
    ("MaxPool LayerNormalization", NEVER, lambda n: len(n.outputs) > 1, "it gives only its first output"),
    ("Pad", NEVER, lambda n: n.inputs[1].const is not None and min(n.inputs[1].ints()) < 0, "it cannot crop"),
    ("Pad", (10, 0), lambda n: n.y.scope.depth > 0, "inside a loop it has no kernel"),
    ("Pad", (10, 0), lambda n: n.attrs.get("mode") == "wrap", "it cannot wrap"),
    ("Range", (8, 4), lambda n: n.y.is_float, "a range of floats must be constant"),
    ("Resize", (8, 5), lambda n: n.attrs.get("mode") == "cubic", "it has no cubic mode"),
    (
        "Resize",
        NEVER,
        lambda n: n.attrs.get("coordinate_transformation_mode", "half_pixel") not in RESIZE_MODES,
        "it does not have this coordinate mode",
    ),
    (
        "Resize",
        NEVER,
        lambda n: n.attrs.get("mode") == "linear" and n.x.static and min(resized_axes(n), default=8) < n.x.rank - 3,
        "it is linear only along the last three axes",
    ),
    ("Resize", NEVER, lambda n: bool(n.attrs.get("antialias")), "it has no antialiasing"),
    ("ReverseSequence", (8, 6), lambda n: not n.x.static, "its shape must be fixed"),
    ("ScatterElements", (10, 0), lambda n: n.attrs.get("reduction", "none") != "none", "it cannot reduce"),
    ("ScatterElements", NEVER, has_more_updates_than_places, "it has more updates than places"),
    ("ScatterND", NEVER, lambda n: "reduction" in n.attrs, "it cannot reduce"),
    ("Shape", (8, 6), lambda n: bool(n.attrs), "it gives only the whole shape"),
    ("Trilu", (8, 6), lambda n: n.x.rank > 3, "it takes at most three axes"),
    ("Trilu", NEVER, lambda n: "upper" not in n.attrs, "the parser takes the lower half by default"),
    ("Trilu", NEVER, lambda n: n.x.is_float, "it multiplies by zero, which keeps a NaN"),
]
"""The ops, the version that lifts the limit, whether a node is beyond it, and the reason."""
