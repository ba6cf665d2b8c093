"""Bundles made from ONNX text and a NumPy function, since a machine with a GPU may have no TensorFlow."""

import numpy as np
import pytest

from migrate.bundle.folder import Bundle, Sample
from migrate.bundle.report import Report, TensorSpec


def write_bundle(folder, text, reference, feeds, constants=None, probes=()):
    """The feeds run from the smallest shapes to the largest. `reference` gives the outputs and the probes."""
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in (constants or {}).items())
    samples = []
    for feed in feeds:
        results = reference(**feed)
        inner = {name: results.pop(name) for name in probes}
        samples.append(Sample(feed, results, inner))

    def shape(small, large):
        return [a if a == b else -1 for a, b in zip(small.shape, large.shape, strict=True)]

    report = Report(status="checked", reference="NumPy", probes=list(probes))
    for name, small in samples[0].inputs.items():
        large = samples[-1].inputs[name]
        ends = list(small.shape), list(large.shape), list(large.shape)
        report.inputs.append(TensorSpec(name, small.dtype.name, shape(small, large), *ends, source=name))
    for name, small in samples[0].outputs.items():
        report.outputs.append(TensorSpec(name, small.dtype.name, shape(small, samples[-1].outputs[name]), source=name))
    folder.mkdir()
    bundle = Bundle(folder, report)
    bundle.onnx_path.write_bytes(model.SerializeToString())
    report.onnx_sha256 = bundle.model_hash()
    bundle.write_samples(samples)
    bundle.write_report()
    return folder


def noise(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


MATRIX = noise(8, 40)


def classifier(folder, *, bias=0.0, fault=0.0):
    """With a large `bias` the first class always wins. `fault` is added to one weight, in the model only."""
    offset, matrix = np.eye(40, dtype=np.float32)[0] * bias, MATRIX.copy()
    matrix[2, 5] += fault

    def reference(x):
        logits = x @ MATRIX + offset
        powers = np.exp(logits - logits.max(1, keepdims=True))
        return {"scores": powers / powers.sum(1, keepdims=True), **({"logits": logits} if bias else {})}

    text = """g (float[N, 8] x) => (float[N, 40] scores) {
        product = MatMul(x, matrix)
        logits = Add(product, offset)
        scores = Softmax(logits)
    }"""
    feeds = [{"x": noise(batch, 8, seed=seed)} for seed, batch in enumerate([1, 4, 4])]
    return write_bundle(folder, text, reference, feeds, {"matrix": matrix, "offset": offset}, ["logits"] * bool(bias))


def with_candidates(folder, *faults):
    """An `auto` bundle. The first candidate is right and slow, and each further one has its fault in one weight."""
    onnx = pytest.importorskip("onnx")
    bundle = Bundle.open(classifier(folder))
    slow = onnx.load(bundle.onnx_path)
    slow.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(40, dtype=np.float32), "same"))
    for step in range(60):
        source = f"detour{step - 1}" if step else "logits"
        slow.graph.node.insert(2 + step, onnx.helper.make_node("MatMul", [source, "same"], [f"detour{step}"]))
    slow.graph.node[-1].input[0] = "detour59"
    models = [slow, *(onnx.load(classifier(folder.with_name(f"f{f}"), fault=f) / "model.onnx") for f in faults)]
    for name, model in zip(["slow", *map(str, faults)], models, strict=True):
        onnx.save(model, folder / (file := "model.onnx" if model is slow else f"candidate-{name}.onnx"))
        entry = {"name": name, "file": file, "precision": "fp32", "chosen": model is slow}
        bundle.report.candidates.append({**entry, "latency_ms": None, "passed": None})
    bundle.report.precision, bundle.report.onnx_sha256 = "auto", bundle.model_hash()
    bundle.write_report()
    return folder
