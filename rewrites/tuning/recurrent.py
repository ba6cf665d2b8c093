"""An LSTM without what only ONNX Runtime needs."""

from __future__ import annotations

import numpy as np

from rewrites.driver import Outcome, rewrite
from rewrites.ir.graph import reachable
from rewrites.ir.values import Node, Value

MARKING = ("Cast", "CumSum", "Gather", "Greater", "IsNaN", "Or", "ReduceMax", "Split")
"""The ops by which `fuse_lstm` gets from the gates' sums to the places of NaN, where the state starts finite."""


@rewrite("Where")
def drop_nan_marks(node: Node) -> Outcome:
    """Replace Where(a gate's sum is NaN, NaN, LSTM) with the LSTM.

    `fuse_lstm` adds that since ONNX Runtime's LSTM loses NaN. TensorRT computes the steps as they are defined.
    """
    return unmarked(node)


def unmarked(node: Node) -> Value | None:
    mask, mark, result = node.inputs
    squeeze = result.made_by("Squeeze")
    lstm = squeeze and squeeze.x.made_by("LSTM")
    if lstm is None or mark.const is None or not np.isnan(mark.const).all():
        return None
    steps = [x for x in reachable([mask], _marked_from) if x.from_data]
    sources = [x for x in steps if not x.made_by(*MARKING)]
    product = sources[0].made_by("MatMul") if len(sources) == 1 and any(x.made_by("CumSum") for x in steps) else None
    if product is None or _uncast(product.x) is not _uncast(lstm.x) or product.inputs[1].const is None:
        return None
    ours, theirs = product.inputs[1].array().T[None], lstm.inputs[1].array()
    return result if np.array_equal(ours.astype(np.float16), theirs.astype(np.float16)) else None


def _marked_from(x: Value) -> list[Value]:
    return list(node.inputs) if (node := x.made_by(*MARKING)) else []


def _uncast(x: Value) -> Value:
    return _uncast(cast.x) if (cast := x.made_by("Cast")) else x
