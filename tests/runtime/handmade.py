"""Bundles made from ONNX text and a NumPy function, since a machine with a GPU may have no TensorFlow."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

from migrate.bundle.folder import STATE, Bundle, model_hash
from migrate.bundle.ownership import entries
from migrate.bundle.report import Report, TensorSpec, VariantRecord
from migrate.bundle.writing import write_arrays, write_report, write_samples
from migrate.deployment.board import write_board_files
from migrate.validation.compare import Sample


def onnx_model(text, constants=None, **faults):
    """`faults` are those of `cpu_backend`."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 13]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in (constants or {}).items())
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.helper.set_model_props(model, {key: str(value) for key, value in faults.items()})
    return model


def write_bundle(folder, model, reference, feeds, probes=(), **fields):
    """The feeds run from the smallest shapes to the largest. `reference` gives the outputs and the probes."""
    samples, inputs, outputs = [], [], []
    for feed in feeds:
        results = reference(**feed)
        inner = {name: results.pop(name) for name in probes}
        samples.append(Sample(feed, results, inner))

    def shape(small, large):
        return [a if a == b else -1 for a, b in zip(small.shape, large.shape, strict=True)]

    for name, small in samples[0].inputs.items():
        large = samples[-1].inputs[name]
        ends = list(small.shape), list(large.shape), list(large.shape)
        inputs.append(TensorSpec(name, small.dtype.name, shape(small, large), *ends, source=name))
    for name, small in samples[0].outputs.items():
        outputs.append(TensorSpec(name, small.dtype.name, shape(small, samples[-1].outputs[name]), source=name))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    report = Report(status="checked", reference="NumPy", inputs=inputs, outputs=outputs, probes=probes, **fields)
    report = report._replace(onnx_sha256=model_hash(folder), samples=write_samples(folder, samples))
    write_board_files(folder, report)
    write_report(Bundle(folder, report._replace(files=[*entries(folder), "report.json", "report.html"])), "")
    return folder


def check_py(bundle, *arguments):
    """Run the bundle's own checker. It finds its own copy of the runtime first, and the tests' backend after it."""
    paths = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, bundle / "check.py", "--runs", "4", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": paths})


def noise(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


MATRIX = noise(8, 40)


def classifier_model(bias=0.0, fault=0.0, **faults):
    matrix = MATRIX.copy()
    matrix[2, 5] += fault
    text = """g (float[N, 8] x) => (float[N, 40] scores) {
        product = MatMul(x, matrix)
        logits = Add(product, offset)
        scores = Softmax(logits)
    }"""
    return onnx_model(text, {"matrix": matrix, "offset": np.eye(40, dtype=np.float32)[0] * np.float32(bias)}, **faults)


def classifier(folder, *, bias=0.0, fault=0.0, model=None, **fields):
    """With a large `bias` the first class always wins. `fault` is added to one weight, in the model only."""

    def reference(x):
        logits = x @ MATRIX + np.eye(40, dtype=np.float32)[0] * np.float32(bias)
        powers = np.exp(logits - logits.max(1, keepdims=True))
        return {"scores": powers / powers.sum(1, keepdims=True), **({"logits": logits} if bias else {})}

    feeds = [{"x": noise(batch, 8, seed=seed)} for seed, batch in enumerate([1, 4, 4])]
    model = model or classifier_model(bias, fault)
    return write_bundle(folder, model, reference, feeds, ["logits"] * bool(bias), **fields)


def with_variants(folder, **models):
    """A classifier with these variants. One whose name starts with "reserve" is kept in reserve, and "fp16" is that."""
    folder.mkdir()
    variants = []
    for name, model in models.items():
        file = f"candidate-{name}.onnx" if variants else "model.onnx"
        onnx.save(model, folder / file)
        precision = "fp16" if name.startswith("fp16") else "fp32"
        variants.append(VariantRecord(name, file, precision, name.startswith("reserve"), chosen=not variants))
    return classifier(folder, model=next(iter(models.values())), candidates=variants)


FIRST_STATE = noise(1, 8, seed=9)


def following(x, memory, keep=0.9):
    return (np.float32(keep) * memory + np.float32(0.1) * x).astype(np.float32)


def smoother(folder, keep=0.9):
    """A running mean with the state `memory`. `keep` is the model's own factor."""
    text = """g (float[1, 8] x, float[1, 8] memory) => (float[1, 8] y, float[1, 8] memory_next) {
        kept = Mul(memory, keep)
        new = Mul(x, share)
        memory_next = Add(kept, new)
        y = Neg(memory_next)
    }"""

    def reference(x, memory):
        return {"y": -following(x, memory), "memory_next": following(x, memory)}

    folder.mkdir()
    write_arrays(folder / STATE, {"memory": FIRST_STATE})
    calls, memory = [], FIRST_STATE
    for x in (1 + noise(1, 8, seed=seed) for seed in range(30)):
        memory = following(x, memory)
        calls.append(Sample({"x": x}, {"y": -memory}))
    model = onnx_model(text, {"keep": np.array(keep, np.float32), "share": np.array(0.1, np.float32)})
    feeds = [{"x": 2 + noise(1, 8, seed=seed), "memory": 2 + noise(1, 8, seed=seed + 3)} for seed in range(3)]
    return write_bundle(
        folder, model, reference, feeds, state=["memory"], sequence=write_samples(folder, calls, "sequence")
    )
