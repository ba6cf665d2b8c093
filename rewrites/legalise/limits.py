"""Ops outside the limits of a TensorRT layer or an ONNX Runtime kernel, rewritten with ops that are inside them."""

from __future__ import annotations

import numpy as np

from rewrites.driver import Outcome, rewrite
from rewrites.ir.values import Node, Value
from rewrites.simplify.pieces import join_pieces

LARGEST_K = 3840


@rewrite("TopK")
def split_large_top_k(node: Node) -> Outcome:
    """Replace TopK[6000] with TopK[3840] and a TopK[2160] of the elements that are left."""
    if node.inputs[1].const is None or (k := node.inputs[1].ints()[0]) <= LARGEST_K:
        return None
    axis, x = node.attrs.get("axis", -1), node.x
    lowest = -np.inf if x.is_float else np.iinfo(x.dtype).min
    keys = x if node.attrs.get("largest", 1) else -x
    keys = keys.maximum(np.finfo(x.dtype).min if x.is_float else lowest + 1)  # What is struck out must lose every tie.
    rounds: list[Value] = []
    for start in range(0, k, LARGEST_K):
        if rounds:
            struck = x.builder.full(rounds[-1].sizes, lowest, x.dtype)
            keys = keys.apply("ScatterElements", rounds[-1], struck, axis=axis)
        rounds.append(keys.top_k(min(LARGEST_K, k - start), axis)[1])
    indices = x.builder.concat(rounds, axis)
    return {node.outputs[0]: x.apply("GatherElements", indices, axis=axis), node.outputs[1]: indices}


@rewrite("MatMul", "Relu", "Round", "Floor", "Ceil", "ReduceMean", "ArgMax", "ArgMin")
def spell_out_integer_ops(node: Node) -> Outcome:
    """Compute with other ops what TensorRT's layer computes only for floats."""
    x = node.x
    if x.is_float:
        return None
    if node.op == "MatMul":
        w = node.inputs[1]
        return (x.unsqueeze(-1) * w.unsqueeze(-3)).reduce("Sum", -2) if min(x.rank, w.rank) > 1 else None
    if node.op.startswith("Arg"):
        return x.cast(np.int32).apply(node.op, **node.attrs) if x.dtype == bool else None
    if node.op == "ReduceMean":
        axes, keep = node.axes or [], bool(node.attrs.get("keepdims", 1))
        total = x.reduce("Sum", axes, keep)
        return total / x.builder.vector(x.size(axis) for axis in axes).reduce("Prod").cast(x.dtype)
    return x.maximum(0) if node.op == "Relu" else x


@rewrite("Where", "Pad", "ScatterND", "ScatterElements", "Trilu", "ReverseSequence")
def carry_booleans_as_integers(node: Node) -> Outcome:
    """Run in int32 the ops that have no boolean kernels."""
    if node.y.dtype != bool:
        return None
    args = [
        x.cast(np.int32) if x is not None and x.dtype == bool and (i or node.op != "Where") else x
        for i, x in enumerate(node.args)
    ]
    return node.apply_to(args)[0] > 0


@rewrite("ArgMax", "ArgMin")
def search_vectors_as_rows(node: Node) -> Outcome:
    """Give a vector the second dimension that TensorRT's ArgMax and ArgMin need."""
    if node.x.rank != 1:
        return None
    return node.x.unsqueeze(0).apply(node.op, **{**node.attrs, "axis": 1}).squeeze(0)


@rewrite("Softmax", "LogSoftmax")
def mend_softmax(node: Node) -> Outcome:
    """Give a Softmax two dimensions, and expand LogSoftmax: TensorRT's is -inf where the softmax rounds to zero."""
    x, axis = node.x, node.attrs.get("axis", -1)
    if node.op == "LogSoftmax":
        shifted = x - x.reduce("Max", axis, True)
        return shifted - shifted.apply("Exp").reduce("Sum", axis, True).apply("Log")
    return x.unsqueeze(0).apply("Softmax", axis=1).squeeze(0) if x.rank == 1 else None


@rewrite("Pow")
def multiply_out_integer_powers(node: Node) -> Outcome:
    """Compute an integer power by squaring. TensorRT computes it in floats, which are exact only up to 2**24."""
    x, exponent = node.inputs
    if x.is_float or exponent.is_float:
        return None
    exponent = exponent.minimum(exponent % 2 + 62)  # Beyond this, only 0, 1 and -1 do not overflow.
    bits = 6 if exponent.const is None else int(exponent.const.max(initial=1)).bit_length()
    y = x * 0 + 1
    for _ in range(max(bits, 1)):
        y, x, exponent = y * (exponent % 2).eq(1).where(x, 1), x * x, exponent / 2
    return y


LIMITS = [
    search_vectors_as_rows,
    split_large_top_k,
    spell_out_integer_ops,
    multiply_out_integer_powers,
    carry_booleans_as_integers,
    mend_softmax,
    join_pieces,
]
