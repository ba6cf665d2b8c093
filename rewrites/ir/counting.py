"""Read from a loop's condition how many steps the loop can take."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rewrites.ir.kinds import RESHAPES
from rewrites.ir.sizes import Dim, may_be_empty, product
from rewrites.ir.values import Node, Scope, Size, Value, fixed_size, larger

NO_LIMIT = 2**30
"""TensorFlow and ONNX write "no limit" as the largest integer."""
SENTINEL = 2**62
"""Numbers this large stand for "no limit", and still do once they are clamped to 32 bits."""
EXACT_IN_FLOAT32 = 2**24
OPPOSITES = {"Less": "GreaterOrEqual", "GreaterOrEqual": "Less", "Greater": "LessOrEqual", "LessOrEqual": "Greater"}


@dataclass(frozen=True)
class Counter:
    """A number in a loop's state, or the size of an axis of it, to which each step adds the same."""

    symbol: Dim
    """The unknown that stands for it in a trial step."""
    first: Size
    step: int


def parts(value: Value, op: str) -> Iterator[Value]:
    """Yield the operands of a tree of one op."""
    if (node := value.made_by(op)) is None:
        yield value
    else:
        for operand in node.inputs:
            yield from parts(operand, op)


def steps_allowed(test: Value, counters: Iterable[Counter], scope: Scope) -> list[Size] | None:
    """Return the limits on the steps for which a test holds, or None unless it compares a counter with a limit."""
    if (node := test.made_by(*OPPOSITES)) is None:
        return None
    b, (low, high) = test.builder, map(_integer, node.inputs[:: 1 if node.op.startswith("Less") else -1])
    for counter in counters:
        moving, limit, sign = (low, high, 1) if counter.step > 0 else (high, low, -1)
        if not counter.step or moving is None or limit is None or limit.scope is scope:
            continue
        if not isinstance(offset := b.dims(moving)[0] - counter.symbol, int):
            continue
        found, stride = [], abs(counter.step)
        for bound in parts(limit, "Min" if sign > 0 else "Max"):
            if bound.const is None or bound.ints()[0] * sign < SENTINEL:
                room = (b.scalar(bound) - b.scalar(counter.first) - offset) * sign + node.op.endswith("Equal")
                found.append(larger(fixed_size((room + (stride - 1)) // stride), 0))
        return [steps for steps in found if not isinstance(steps, int) or steps < NO_LIMIT]
    return None


def limits_within(test: Value, counters: list[Counter], scope: Scope) -> list[Size]:
    """Return the limits that stand anywhere in a condition, as a decoder's does in its ended flags."""
    return [steps for term in _implied(test, True) for steps in steps_allowed(term, counters, scope) or ()]


def _integer(x: Value) -> Value | None:
    """Return the one integer behind an operand. tf2onnx compares counters as floats."""
    if product(x.shape) != 1:
        return None
    if x.const is not None and x.is_float:
        number = x.const.item()
        if number >= NO_LIMIT:
            return x.builder.scalar(SENTINEL)
        return x.cast(np.int64) if abs(number) <= EXACT_IN_FLOAT32 and number % 1 == 0 else None
    cast = x.made_by("Cast") if x.dtype in (np.float32, np.float64) else None
    x = x if cast is None else cast.x
    return x if x.dtype.kind == "i" else None


def _implied(test: Value, answer: bool) -> Iterator[Value]:
    """Yield comparisons of scalars that hold whenever some element of a boolean tensor has this answer."""
    if (node := test.node) is None:
        return
    if node.op == "Not":
        yield from _implied(node.x, not answer)
    elif node.op == ("And" if answer else "Or") or node.op in (*RESHAPES, "Expand", "Identity", "Tile"):
        for operand in node.operands:
            yield from _implied(operand, answer)
    elif node.op == "Where":
        _, a, b = node.inputs
        for side, taken, other in ((True, a, b), (False, b, a)):
            if _is_all(other, not answer):
                yield from (*_implied(node.x, side), *_implied(taken, answer))
    elif (reduced := _over_flags(node)) is not None:
        flags, is_any = reduced.x.inputs[0].x, reduced.op != "ReduceMin"
        if answer == is_any or not (flags.sized_by_data or any(map(may_be_empty, flags.shape))):
            yield from _implied(flags, answer)
    elif node.op in OPPOSITES and None not in map(_integer, node.inputs):
        yield test if answer else node.x.apply(OPPOSITES[node.op], node.inputs[1])


def _is_all(x: Value, answer: bool) -> bool:
    x = x if (spread := x.made_by("Expand")) is None else spread.x
    return x.const is not None and bool((x.const == answer).all())


def _over_flags(node: Node) -> Node | None:
    """Return the reduction if the node ends an `any` or an `all`, which ONNX computes on numbers."""
    is_test = _is_all(node.inputs[1], False) if node.op == "Greater" else node.op == "Cast" and node.y.dtype == bool
    reduced = node.x.made_by("ReduceMax", "ReduceMin", "ReduceSum") if is_test else None
    cast = None if reduced is None else reduced.x.made_by("Cast")
    return reduced if cast is not None and cast.x.dtype == bool else None
