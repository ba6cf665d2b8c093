"""Matrix products: attention as TensorRT fuses it, and the input projection of recurrent layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rewrites.driver import Outcome, rewrite
from rewrites.fuse.matching import before_reshapes, has_own_weights, readers
from rewrites.ir import kinds
from rewrites.ir.values import Node, Value

DEEPEST = 8
FEWEST_STEPS = 4


@rewrite(*kinds.RESHAPES)
def drop_flattening(last: Node) -> Outcome:
    """Replace x[N, T, C] -> Reshape[N*T, C] -> MatMul[w] -> Reshape[N, T, D] with x -> MatMul[w]."""
    product = last.x.made_by("MatMul")
    first = None if product is None else product.x.made_by(*kinds.RESHAPES)
    if product is None or first is None or product.inputs[1].rank != 2 or not last.x.used_once or first.x.rank < 2:
        return None
    fits = first.x.shape[-1:] == first.y.shape[-1:] and last.y.shape == (*first.x.shape[:-1], last.x.shape[-1])
    return first.x @ product.inputs[1] if fits else None


@rewrite("MatMul")
def fold_flatten_order(node: Node) -> Outcome:
    """Remove the Transpose in x[N, C, H, W] -> Transpose -> Reshape[N, H*W*C] -> MatMul[w] by reordering w's rows."""
    flatten = node.x.made_by(*kinds.RESHAPES)
    swap = None if flatten is None else flatten.x.made_by("Transpose")
    if swap is None or node.x.rank != 2 or node.inputs[1].rank != 2 or not has_own_weights(node):
        return None
    sizes, perm = [size for size in swap.y.shape[1:] if isinstance(size, int)], swap.attrs["perm"]
    if perm[0] or len(sizes) != swap.y.rank - 1 or np.prod(sizes) != node.x.shape[1]:
        return None
    w = node.inputs[1].array()
    rows = w.reshape(*sizes, -1).transpose(*np.argsort(perm[1:]), len(sizes)).reshape(w.shape)
    return swap.x.reshape([-1, len(w)]) @ rows


@rewrite("MatMul")
def straighten_attention(last: Node) -> Outcome:
    """Remove the transposes that Einsum leaves between attention's products, so that TensorRT fuses them.

    Before: MatMul(k, q') -> Add[mask] -> Softmax[2] -> Transpose -> MatMul(., v)
    After:  MatMul(q, k') -> Add[mask'] -> Softmax[3] -> MatMul(., v)
    """
    rank = last.y.rank
    if rank < 3 or any(operand.rank != rank for operand in last.inputs):
        return None
    straight, turned = list(range(rank)), [*range(rank - 2), rank - 1, rank - 2]
    for (weights, values), order in ((last.inputs, straight), (last.inputs[::-1], turned)):
        swap = weights.made_by("Transpose")
        perm = [swap.attrs["perm"][axis] for axis in order] if swap else order
        softmax = (swap.x if swap else weights).made_by("Softmax")
        if softmax is None or softmax.attrs.get("axis", -1) % rank != perm[-1] or not softmax.y.used_once:
            continue
        scores = _scores(softmax.x, perm, DEEPEST)
        if scores is not None and (scores is not softmax.x or order is turned):
            return (scores.apply("Softmax", axis=-1) @ values.transpose(order)).transpose(order)
    return None


def _scores(value: Value, perm: Sequence[int], depth: int) -> Value | None:
    """Return the tensor transposed, computed from a matrix product with no transpose after it."""
    node, rank = value.node, len(perm)
    if node is None or not depth or not value.used_once:
        return None
    if node.op == "Transpose":
        return _scores(node.x, [node.attrs["perm"][axis] for axis in perm], depth - 1)
    if node.op == "MatMul" and min(perm[-2:]) == rank - 2 and all(x.rank == rank for x in node.inputs):
        left, right = node.inputs[:: 1 if perm[-1] == rank - 1 else -1]
        return value if list(perm) == sorted(perm) else left.transpose(perm) @ right.transpose(perm)
    for x in node.inputs if node.op in ("Add", "Sub", "Mul", "Div", "Where") else ():
        if x.shape == value.shape and (inner := _scores(x, perm, depth - 1)) is not None:
            if inner is x:
                return value
            others = (y if not y.rank else inner if y is x else y.with_rank(rank).transpose(perm) for y in node.inputs)
            return value.builder.op(node.op, *others)
    return None


@rewrite("MatMul")
def hoist_input_projection(node: Node) -> Outcome:
    """Project the inputs of all steps of a recurrent layer, unrolled or in a Loop, with one large MatMul.

    Before: for each t, MatMul(Concat(x[t], h), w).  After: p = MatMul(x, w_x); for each t, p[t] + MatMul(h, w_h)
    """
    w = node.inputs[1]
    if w.const is None or w.rank != 2 or node.x.rank != 2 or _step_input(node) is None:
        return None
    groups: dict[tuple[Value, object], list[tuple[Node, Value, list[Value]]]] = defaultdict(list)
    for reader in readers(w):
        if reader.op == "MatMul" and reader.inputs[1] is w and (found := _step_input(reader)) is not None:
            groups[_sequence(found[0]), found[0].shape].append((reader, *found))
    result: dict[Value, Value] = {}
    for (sequence, _), steps in groups.items():
        rows, gather = steps[0][1].fixed(1), steps[0][1].made_by("Gather")
        axis = 0 if gather is None else gather.attrs.get("axis", 0)
        is_direct = all(_takes_row(x, sequence, axis) for _, x, _ in steps)
        in_loop = is_direct and steps[0][1].scope is not sequence.scope
        if not in_loop and len(steps) < FEWEST_STEPS:
            continue
        own, recurrent = w.like(w.const[:rows]), w.like(w.const[rows:])
        is_whole = is_direct and (in_loop or sequence.shape[axis] == len(steps))
        projected = (sequence if is_whole else w.builder.stack([x for _, x, _ in steps])) @ own
        for index, (reader, x, state) in enumerate(steps):
            y = x.inputs[0].apply_to([projected, x.inputs[0].inputs[1]])[0] if is_whole else projected.gather(index)
            result[reader.y] = y + w.builder.concat(state, 1) @ recurrent if state else y
    return result or None


def _step_input(product: Node) -> tuple[Value, list[Value]] | None:
    """Return the part of the left operand that is cut from a sequence, and the rest of that operand."""
    join = product.x.made_by("Concat")
    x, *state = join.inputs if join is not None and join.attrs["axis"] % join.y.rank == 1 else [product.x]
    return (x, state) if x.rank == 2 and isinstance(x.shape[1], int) and _sequence(x) is not x else None


def _sequence(x: Value) -> Value:
    """Return the tensor that x is a piece of, or x itself."""
    inner = before_reshapes(x)
    cut = inner.made_by("Gather", "Slice", "Split")
    if cut is None or cut.x.const is not None:
        return x
    by_counter = cut.op == "Gather" and inner is x and not cut.inputs[1].rank and x.scope is not cut.x.scope
    return cut.x if by_counter or not any(value.from_data for value in cut.inputs[1:]) else x


def _takes_row(x: Value, sequence: Value, axis: int) -> bool:
    gather = x.made_by("Gather")
    if gather is None or gather.x is not sequence or gather.inputs[1].rank:
        return False
    return bool(gather.attrs.get("axis", 0) == axis and axis % sequence.rank != sequence.rank - 1)
