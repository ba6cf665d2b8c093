"""ONNX Runtime on the CPU, with its optimisations off, so that it runs the graph as written."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from migrate.errors import ConversionError, first_line
from migrate.validation.arrays import Tensors
from migrate.validation.compare import trimmed

TYPES = {"float": "float32", "double": "float64"}


class CpuSession:
    def __init__(self, model: Path | bytes, weights: Tensors | None = None) -> None:
        """`weights` are the inputs that are the same in every run."""
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # The file's order. The default holds more tensors.
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise ConversionError(f"ONNX Runtime cannot load the model: {first_line(error, 500)}") from error
        self._weights = {name: np.ascontiguousarray(value) for name, value in (weights or {}).items()}

    def run(self, feed: Mapping[str, np.ndarray]) -> Tensors:
        feed, typed = {**feed, **self._weights}, {}
        for declared in self._session.get_inputs():
            kind = declared.type.removeprefix("tensor(").removesuffix(")")
            typed[declared.name] = np.asarray(feed[declared.name], TYPES.get(kind, kind), order="C")
        try:
            values = self._session.run(None, typed)
        except Exception as error:
            raise ConversionError(f"ONNX Runtime cannot run the model: {first_line(error, 500)}") from error
        return {
            declared.name: np.asarray(value)
            for declared, value in zip(self._session.get_outputs(), values, strict=True)
        }

    def run_in_a_row(self, first: Tensors, feeds: Iterable[Tensors]) -> Iterator[Tensors]:
        """Yield the outputs of consecutive calls, each of which takes the state that the one before it gave."""
        state = first
        for feed in feeds:
            yield (results := self.run({**feed, **state}))
            state = {name: trimmed(results, f"{name}_next") for name in first}
