"""The by-hand route: tf2onnx's own command, Polygraphy's constant folding, and ONNX Runtime's cast to fp16."""

from __future__ import annotations

import contextlib
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from unittest.mock import patch


def tf2onnx(
    graph: Path, inputs: Mapping[str, Sequence[int]], outputs: Sequence[str], target: Path, pins: Sequence[str] = ()
) -> None:
    shaped = [f"{name}{list(shape)}".replace(" ", "") for name, shape in inputs.items()]
    arguments = ["--graphdef", str(graph), "--opset", "17", "--output", str(target)]
    arguments += ["--inputs", ",".join([*shaped, *pins]), "--outputs", ",".join(outputs)]
    with patch.object(sys, "argv", ["tf2onnx", *arguments]):
        runpy.run_module("tf2onnx.convert", run_name="__main__")


def fold(path: Path, pins: Mapping[str, bool]) -> None:
    """Pinned inputs become constants first, as they do for the product."""
    import numpy as np
    import onnx
    from polygraphy.backend.onnx import fold_constants

    model = onnx.load(path)
    for declared in [value for value in model.graph.input if value.name in pins]:
        model.graph.input.remove(declared)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(pins[declared.name]), declared.name))
    with contextlib.chdir(path.parent):  # Polygraphy leaves files in the current folder.
        folded = fold_constants(model)
    onnx.save(folded, path)


def to_half(source: Path, target: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    half = OnnxModel(convert_float_to_float16(onnx.load(source), keep_io_types=True))
    half.topological_sort()
    onnx.save(half.model, target)
