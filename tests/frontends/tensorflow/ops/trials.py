"""An ONNX model with TensorFlow's outputs for it. Nothing here needs TensorFlow, so trials can travel to a GPU."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from migrate.bundle.report import TensorSpec
from migrate.runtime.backends.installed import backend
from migrate.runtime.backends.interface import BuildRequest
from migrate.runtime.runner import loaded
from migrate.validation.arrays import TOLERANCES, Tensors, compare_arrays, errors
from migrate.validation.compare import trimmed
from migrate.validation.cpu import CpuSession

VERSION = 2


@dataclass
class Trial:
    onnx: bytes
    samples: list[Tensors]
    expected: list[Tensors]
    step: float
    """For an op that rounds: one value in fifty may lie on an edge and land this far away."""
    description: str
    target: str = "rtx"

    def faults(self, run):
        found = []
        for sample, expected in zip(self.samples, self.expected, strict=True):
            results = run(sample)
            halves = any(x.dtype == np.float16 for x in (*sample.values(), *expected.values()))
            for name, want in expected.items():
                got = trimmed(results, name)
                result = compare_arrays("", name, got, want, TOLERANCES["fp16" if halves else "fp32"])
                on_edges = 0 < result.mismatched <= 1 + want.size // 50 and result.max_error <= self.step * 1.01
                if not result.passed and not on_edges:
                    wrong = np.argsort(-errors(got, want), None)[:3] if got.shape == want.shape else []
                    found.append(f"{result.describe()} {got.ravel()[wrong]} for {want.ravel()[wrong]}")
        return found

    def faults_in_onnx_runtime(self):
        return self.faults(CpuSession(self.onnx).run)

    def engine(self):
        specs = []
        for name, small in self.samples[0].items():
            low, high = list(small.shape), list(self.samples[-1][name].shape)
            shape = [a if a == b else -1 for a, b in zip(low, high, strict=True)]
            specs.append(TensorSpec(name, small.dtype.name, shape, min_shape=low, opt_shape=high, max_shape=high))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.onnx").write_bytes(self.onnx)
            return backend().build(BuildRequest(Path(folder, "model.onnx"), specs))

    def faults_on_the_gpu(self):
        with loaded(backend(), self.engine()) as runner:
            return self.faults(lambda sample: runner.run(sample, 0xFF))

    def save(self, path):
        sides = {"in": self.samples, "out": self.expected}
        arrays = {
            f"{side}:{i}:{n}": x for side, each in sides.items() for i, s in enumerate(each) for n, x in s.items()
        }
        notes = json.dumps(
            {"version": VERSION, "step": self.step, "description": self.description, "target": self.target}
        )
        np.savez_compressed(path, onnx=np.frombuffer(self.onnx, np.uint8), notes=notes, **arrays)

    @classmethod
    def load(cls, path):
        with np.load(path) as stored:
            notes, sides = json.loads(str(stored["notes"])), {"in": {}, "out": {}}
            if notes["version"] != VERSION:
                raise ValueError(f"{path} is from another version; record the trials again")
            for key in stored.keys() - {"onnx", "notes"}:
                side, index, name = key.split(":")
                sides[side].setdefault(index, {})[name] = stored[key]
            samples, expected = ([side[index] for index in sorted(side)] for side in sides.values())
            return cls(
                stored["onnx"].tobytes(), samples, expected, notes["step"], notes["description"], notes["target"]
            )
