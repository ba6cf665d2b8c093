"""ONNX to ONNX, usable without TensorFlow or TensorRT.

`optimise` and the helpers in `rewrites.edit` are the public API. The other modules may change between releases.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from rewrites import driver, edit
from rewrites.driver import Record
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.retrace import load
from rewrites.ir.serialise import to_model
from rewrites.order import DEFAULT
from rewrites.verify import Feed, same_outputs

__all__ = ["Record", "UnsupportedError", "edit", "optimise"]


def optimise(
    model: onnx.ModelProto, feeds: Sequence[Feed], *, rtol: float = 1e-3, atol: float = 1e-4
) -> tuple[onnx.ModelProto, list[Record]]:
    """Rewrite a model, and say what each rewrite did. One that changes the outputs for `feeds` is rolled back.

    `atol` is a share of each output's largest value. Raises UnsupportedError for a model that cannot be analysed.
    """
    if not feeds:
        raise ValueError("at least one feed is needed, or no rewrite could be found wrong")
    result = driver.run(load(model), DEFAULT, same_outputs(model, feeds, rtol, atol))
    if result.fault is not None:
        raise UnsupportedError(f"the model changes when it is only read and written again: {result.fault}")
    return to_model(result.graph), result.records
