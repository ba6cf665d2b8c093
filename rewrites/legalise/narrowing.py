"""Refuse the float64 that float32 cannot stand in for.

float32 keeps seven digits of every value. That is enough until an op throws the leading ones away: a difference of
large numbers, a remainder, a sine or a rounding. So each float64 tensor is followed with how large it may be.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from rewrites.ir import kinds
from rewrites.ir.errors import NodeError
from rewrites.ir.graph import Graph
from rewrites.ir.values import Node, Value
from rewrites.legalise.ratios import ROUNDINGS

MOST_OFFSET = 4096
"""An offset this many times a value's variation leaves float32 about the digits that the tolerance asks for."""
PERIODIC = ("Sin", "Cos", "Tan")
SAME_SCALE = kinds.MOVES | frozenset(
    "Abs Clip CumSum GatherElements GatherND Max Min Neg Pad ReduceMax "
    "ReduceMean ReduceMin ReduceSum Relu TopK Where".split()
)
FLOAT32 = np.finfo(np.float32)
REFUSAL = "float64 cannot become float32, the widest float of TensorRT"


@dataclass(frozen=True)
class _Scale:
    spread: float = 1
    """How much the tensor varies if the inputs and the layers' results vary by about 1."""
    offset: float = 0
    """The largest constant that was added on the way, at this tensor's scale."""
    at: str = ""
    """The node that added it."""
    integers: float = 0
    """How large the tensor can be, if it comes from integers that float32 cannot tell apart."""
    is_input: bool = False
    """It is a float64 input, at most scaled and shifted."""
    is_square: bool = False
    is_rational: bool = False
    """It is computed from integers alone, so it often lies exactly where a rounding changes."""
    is_fraction: bool = False


def check_narrowing(graph: Graph) -> None:
    """Raise NodeError at the first node whose float64 result would be wrong in float32."""
    scales = {x: _Scale(is_input=True) for x in graph.inputs if x.dtype == np.float64}
    _check(graph.nodes, scales)
    for y in graph.outputs:
        _check_offset(scales.get(y, _Scale()))


def _check(nodes: list[Node], scales: dict[Value, _Scale]) -> None:
    for node in nodes:
        if node.op == "Loop":
            body = node.attrs["body"]
            scales.update((x, scales[y]) for x, y in zip(body.inputs[2:], node.inputs[2:], strict=True) if y in scales)
            _check(body.nodes, scales)
            scales.update((x, scales[y]) for x, y in zip(node.outputs, body.outputs[1:], strict=True) if y in scales)
        elif any(x.dtype == np.float64 for x in (*node.inputs, node.y)) and node.op not in ("Shape", "Size"):
            if (reason := _objection(node, scales)) is not None:
                raise NodeError(node.y.label, f"{REFUSAL}: {reason}")
            scales.update(dict.fromkeys(node.outputs, _with_origin(node, _scale(node, scales), scales)))


def _magnitude(array: np.ndarray) -> float:
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def _given(node: Node, scales: Mapping[Value, _Scale]) -> list[_Scale]:
    return [scales.get(x, _Scale()) for x in node.inputs if x.const is None and x.dtype == np.float64]


def _constants(node: Node) -> list[Value]:
    return [x for x in node.inputs if x.const is not None and x.dtype == np.float64]


def _check_offset(scale: _Scale) -> None:
    if scale.offset > MOST_OFFSET * max(scale.spread, 1):
        reason = "a constant is added that is so much larger than the result that too few digits would be left"
        raise NodeError(scale.at, f"{REFUSAL}: {reason}")


def _objection(node: Node, scales: Mapping[Value, _Scale]) -> str | None:
    op = node.op
    for size in (_magnitude(x.array()) for x in _constants(node)):
        is_limit = op in (*kinds.COMPARISONS, "Min", "Max", "Clip")
        if 0 < size < float(FLOAT32.tiny) or (size > float(FLOAT32.max) and not is_limit):
            return f"the constant {size:g} is outside its range"
    if not (given := _given(node, scales)):
        return None
    is_rounding = op in ROUNDINGS or (op == "Cast" and node.y.dtype.kind in "iu")
    integers = max(scale.integers for scale in given)
    subtracts = op == "Sub" and len(given) == 2
    if subtracts and all(scale.is_square for scale in given):
        return "two sums of squares are subtracted, which leaves only their last digits"
    if integers > MOST_OFFSET and (is_rounding or subtracts or op in (*PERIODIC, "Mod", "Equal")):
        return f"{op} needs the last digits of an integer input, whose type allows more than float32 holds"
    if is_rounding and node.y.from_data and given[0].is_rational and given[0].is_fraction:
        return "a quotient of integers is rounded, and float32 can round it the other way"
    if given[0].is_input and (is_rounding or op in (*PERIODIC, "Mod")):
        period = _magnitude(node.inputs[1].const) if op == "Mod" and node.inputs[1].const is not None else 1
        if given[0].spread * (16 if op == "Mod" else 1024) < period:
            return f"this {op} is made for large inputs, such as timestamps, and needs their last digits"
    return None


def _scale(node: Node, scales: Mapping[Value, _Scale]) -> _Scale:
    op = node.op
    if op == "Cast" and not node.x.is_float:
        return _Scale(integers=2.0 ** (8 * node.x.dtype.itemsize - 1) if node.x.unbounded else 0)
    given, constants = _given(node, scales), _constants(node)
    worst = max(given, key=lambda scale: scale.offset, default=_Scale())
    joined = replace(
        worst,
        spread=max((scale.spread for scale in given), default=1),
        integers=max((scale.integers for scale in given), default=0),
        is_input=any(scale.is_input for scale in given),
        is_square=bool(given) and all(scale.is_square for scale in given),
    )
    if op in ("Add", "Sub") and constants and (size := _magnitude(constants[0].array())) > joined.offset:
        return replace(joined, offset=size, at=node.y.label)
    if op in ("Add", "Sub", "Sum") or op in SAME_SCALE:
        return joined
    if constants and (op == "Mul" or (op == "Div" and node.inputs[1].const is not None)):
        return _multiplied(node, joined, constants[0], scales)
    if op != "Div" and op not in kinds.COMPARISONS:  # A quotient of two tensors has a scale of its own.
        for scale in given:
            _check_offset(scale)
    is_square = op in ("Pow", "ReduceSumSquare") or (op == "Mul" and node.inputs[0] is node.inputs[1])
    return _Scale(integers=joined.integers if op in ("Mul", "Pow") else 0, is_square=is_square)


def _with_origin(node: Node, scale: _Scale, scales: Mapping[Value, _Scale]) -> _Scale:
    """Return the scale, with whether the result is a ratio of integers and whether it may be a fraction."""
    if node.op == "Cast":
        return replace(scale, is_rational=not node.x.is_float, is_fraction=False)
    given = _given(node, scales)
    divides = node.op in ("Div", "Reciprocal", "ReduceMean")
    if not (divides or node.op in ("Add", "Sub", "Mul", *SAME_SCALE)) or not all(part.is_rational for part in given):
        return replace(scale, is_rational=False)
    scaled = node.op == "Mul" and any((x.array() != np.round(x.array())).any() for x in _constants(node))
    return replace(scale, is_rational=True, is_fraction=divides or scaled or any(part.is_fraction for part in given))


def _multiplied(node: Node, scale: _Scale, constant: Value, scales: Mapping[Value, _Scale]) -> _Scale:
    with np.errstate(all="ignore"):
        factors = np.abs(constant.array()) if node.op == "Mul" else 1 / np.abs(constant.array())
        factor = _magnitude(factors)
        offset = scale.offset * factor
        # Features are standardised one by one, so each offset goes with its own factor.
        shift = node.other(constant).made_by("Add", "Sub")
        if shift is not None and (added := next((x for x in shift.inputs if x.const is not None), None)) is not None:
            earlier = scales.get(shift.other(added), _Scale()).offset * factor
            offset = max(earlier, _magnitude(added.array() * factors))
    return replace(scale, spread=scale.spread * factor, offset=offset, integers=scale.integers * factor)
