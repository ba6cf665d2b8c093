"""Small bundles of each kind that `deploy` tells apart. None needs TensorFlow."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from onnx.reference import ReferenceEvaluator

from migrate.bundle.folder import STATE, Bundle
from migrate.bundle.report import Preprocessing, TensorSpec
from migrate.bundle.writing import write_arrays, write_samples
from migrate.validation.arrays import TOLERANCES
from migrate.validation.compare import Criteria, Sample
from migrate.validation.cpu import CpuSession
from tests.runtime.handmade import noise, onnx_model, write_bundle

ODD = 'net/a "b" \\n;\n[property]\n#}??/ */ ü:1'
"""A name that would end a string, a list, a line or a comment."""
PLAIN = Preprocessing("rgb", [127.5] * 3, [127.5] * 3)


def bundle_of(folder, text, feeds, constants=None, rename=(), **fields):
    """The reference is ONNX's own, in NumPy. `rename` gives tensors names that ONNX text cannot spell."""
    model, names = onnx_model(text, constants), dict(rename)
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for side in (side for node in model.graph.node for side in (node.input, node.output)):
        side[:] = [names.get(name, name) for name in side]
    evaluator = ReferenceEvaluator(model)

    def reference(**feed):
        return dict(zip(evaluator.output_names, map(np.asarray, evaluator.run(None, feed)), strict=True))

    feeds = [{names.get(name, name): array for name, array in feed.items()} for feed in feeds]
    folder.parent.mkdir(parents=True, exist_ok=True)
    return write_bundle(folder, model, reference, feeds, **fields)


def changed(folder, **fields):
    (folder / "report.json").write_text(Bundle.open(folder).report._replace(**fields).to_json())
    return folder


def batches(*shape, sizes=(1, 4, 4)):
    return [{"x": noise(size, *shape, seed=seed)} for seed, size in enumerate(sizes)]


def rows(folder, body="y = Tanh(x)", output="float[N, 8] y", sizes=(1, 4, 4), **options):
    return bundle_of(folder, f"g (float[N, 8] x) => ({output}) {{ {body} }}", batches(8, sizes=sizes), **options)


def two_profiles(folder, first=(1, 2), second=(3, 4)):
    (spec,) = Bundle.open(rows(folder, sizes=(*first, *second))).report.inputs
    profiles = [[[low, 8], [high, 8], [high, 8]] for low, high in (first, second)]
    return changed(folder, inputs=[spec._replace(profiles=profiles)])


def padded(folder):
    """`y` is the first columns of the input, as many as its first value says."""
    text = """g (float[2, 8] x) => (float[2, 8] y, int32[2] y_shape) {
        y = Tanh(x)
        flat = Reshape(x, all)
        first = Gather(flat, start)
        count = Cast<to = 6>(first)
        y_shape = Concat<axis = 0>(two, count)
    }"""
    model = onnx_model(text, {"all": np.array([-1]), "start": np.array([0]), "two": np.array([2], np.int32)})
    feeds = [{"x": np.float32(count + noise(2, 8, seed=count) / 4 + 0.5)} for count in (1, 0, 3)]
    write_bundle(folder, model, lambda x: {"y": np.tanh(x)[:, : int(x[0, 0])]}, feeds)
    outputs = [TensorSpec("y", "float32", [2, 8], source="y"), TensorSpec("y_shape", "int32", [2])]
    return changed(folder, outputs=outputs)


def two_states(folder, names=("h", "h_1")):
    """Each state keeps its own share of itself. `triton/stateful.cpp` computes the same."""
    text = """g (float[1, 8] x, float[1, 8] a, float[1, 8] b) => (float[1, 8] y, float[1, 8] p, float[1, 8] q) {
        u = Mul(a, most)
        v = Mul(b, half)
        p = Add(u, x)
        q = Add(v, x)
        y = Sub(p, q)
    }"""
    first = {name: noise(1, 8, seed=20 + seed) for seed, name in enumerate(names)}
    rename = {"a": names[0], "b": names[1], "p": f"{names[0]}_next", "q": f"{names[1]}_next"}
    feeds = [{name: noise(1, 8, seed=3 * seed + i) for i, name in enumerate("xab")} for seed in range(3)]
    bundle_of(folder, text, feeds, {"most": np.array(0.9, np.float32), "half": np.array(0.5, np.float32)}, rename)
    inputs = [{"x": noise(1, 8, seed=30 + seed)} for seed in range(8)]
    results = CpuSession(folder / "model.onnx").run_in_a_row(first, inputs)
    calls = [Sample(feed, {"y": result["y"]}) for feed, result in zip(inputs, results, strict=True)]
    write_arrays(folder / STATE, first)
    return changed(folder, state=names, sequence=write_samples(folder, calls, "sequence"))


def images(folder, body, outputs, constants=None, shape=(3, 6, 10), sizes=(1, 4, 4), preprocessing=PLAIN, **options):
    text = f"g (float[N, {', '.join(map(str, shape))}] x) => ({outputs}) {{ {body} }}"
    return bundle_of(folder, text, batches(*shape, sizes=sizes), constants, preprocessing=preprocessing, **options)


def image_classifier(folder, **options):
    return images(folder, "m = ReduceMean<axes = [2, 3], keepdims = 0>(x) y = Softmax(m)", "float[N, ?] y", **options)


DETECTIONS = np.array(
    [
        [0, 2, 0.9, 0.1, 0.2, 0.5, 0.7],
        [0, 1, 0.8, -0.2, 0.5, 0.3, 1.2],
        [0, 4, 0.6, 0.6, 0.1, 0.9, 0.3],
        [0, 2, 0.2, 0.3, 0.3, 0.4, 0.4],
        [0, -1, 0, 0, 0, 0, 0],
        [0, -1, 0, 0, 0, 0, 0],
    ],
    np.float32,
)
MOVING = """
    mean = ReduceMean<axes = [1, 2, 3]>(x)
    shift = Mul(mean, moves)
    NMS = Add(rows, shift)
    nothing = Mul(mean, zero)
    four = Add(nothing, number)
"""
CONSTANTS = {
    "rows": DETECTIONS[None, None],
    "moves": np.float32((DETECTIONS[:, 1:2] >= 0) * [0, 0, 0.1, 0.5, 0.5, 0.5, 0.5]),
    "zero": np.array(0, np.float32),
    "number": np.array(4, np.float32),
}


def uff_ssd(folder, name="NMS", **options):
    """The old SSD's bindings. The boxes move a little with the image."""
    criteria = Criteria(TOLERANCES["fp32"], detections=[name, f"{name}_1"])
    body, outputs = MOVING + "NMS_1 = Cast<to = 6>(four)", "float[N, 1, 6, 7] NMS, int32[N, 1, 1, 1] NMS_1"
    rename = {"NMS": name, "NMS_1": f"{name}_1"}
    return images(folder, body, outputs, CONSTANTS, rename=rename, criteria=criteria, **options)


def api_detector(folder, prefix=""):
    """The Object Detection API's outputs."""
    body = """
        table = Gather<axis = 1>(NMS, first)
        boxes = Gather<axis = 2>(table, corners)
        scores = Gather<axis = 2>(table, score)
        classes = Gather<axis = 2>(table, label)
        count = Reshape(four, flat)
    """
    places = {"first": 0, "corners": [4, 3, 6, 5], "score": 2, "label": 1, "flat": [-1]}
    constants = {**CONSTANTS, **{name: np.array(place) for name, place in places.items()}}
    rename = {name: f"{prefix}detection_{name}" for name in ("boxes", "scores", "classes")}
    outputs = "float[N, 6, 4] boxes, float[N, 6] scores, float[N, 6] classes, float[N] count"
    return images(folder, MOVING + body, outputs, constants, rename={**rename, "count": f"{prefix}num_detections"})


def run(*words, **options):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=600, **options)


def succeeds(*words, **options):
    done = run(*words, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_engine(folder, *flags):
    paths = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    return run(sys.executable, folder / "build_engine.py", "--runs=2", *flags, env={**os.environ, "PYTHONPATH": paths})


def record(folder):
    return json.loads((folder / "deployment.json").read_text())


def snapshot(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
