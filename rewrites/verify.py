"""A check for `rewrites` used alone: the original model's outputs in ONNX Runtime, with optimisations off."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime as ort

from rewrites.driver import Check
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import to_model

Feed = Mapping[str, np.ndarray]
SENTINEL = np.float32(1e9)
"""A mask's -1e9 does not count as an output's largest value, or any error would pass beside it."""


def run_model(model: onnx.ModelProto, feeds: Sequence[Feed]) -> list[list[np.ndarray]]:
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return [session.run(None, dict(feed)) for feed in feeds]


def same_outputs(original: onnx.ModelProto, feeds: Sequence[Feed], rtol: float, atol: float) -> Check:
    """Return a check that a graph gives the original's outputs. `atol` is a share of each output's largest value."""
    try:
        expected = run_model(original, feeds)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise ValueError(f"ONNX Runtime cannot run the model on these feeds: {error}") from error

    def check(graph: Graph) -> str | None:
        try:
            found = run_model(to_model(graph), feeds)
        except Exception as error:
            return f"ONNX Runtime cannot run it: {error}"
        for got, want in zip(found, expected, strict=True):
            for output, a, b in zip(graph.outputs, got, want, strict=True):
                if (a.dtype, a.shape) != (b.dtype, b.shape):
                    return f"{output.name} is {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
                is_float = b.dtype.kind == "f"
                margin = atol * np.abs(b[np.abs(b) < SENTINEL]).max(initial=0) if is_float else 0
                if not (np.allclose(a, b, rtol, margin, equal_nan=True) if is_float else np.array_equal(a, b)):
                    return f"{output.name} differs by up to {np.abs(a.astype(float) - b).max():.3g}"
        return None

    return check
