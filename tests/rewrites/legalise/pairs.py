"""A graph in TensorFlow beside its legalised graph in ONNX Runtime, compared element by element and in order."""

import numpy as np

from migrate.events import Log
from migrate.frontends.read import read
from migrate.frontends.tensorflow.library import tf, v1
from migrate.options import Options
from migrate.validation.compare import trimmed
from migrate.validation.cpu import CpuSession
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import to_model
from rewrites.legalise.steps import legalise


class Pair:
    """`build` takes a placeholder for each array of `example`. With `largest`, the axes that differ are left open."""

    def __init__(self, build, example, largest=None):
        ends = {name: [list(x.shape), list((largest or example)[name].shape)] for name, x in example.items()}
        with tf.Graph().as_default() as graph:
            shapes = {name: [a if a == b else None for a, b in zip(*ends[name], strict=True)] for name in ends}
            results = build(*(v1.placeholder(x.dtype, shapes[name], name) for name, x in example.items()))
            self.outputs = [tf.identity(y, f"y{index}").op.name for index, y in enumerate(tf.nest.flatten(results))]
        inputs = {name: shapes if shapes[0] else "[]" for name, shapes in ends.items()}
        self.exported = read(graph.as_graph_def(), Options(inputs=inputs, outputs=self.outputs), Log()).export()
        self.tensorflow, self.ends, self.records, self.notes = v1.Session(graph=graph), ends, [], []
        self.graph = legalise(Graph(self.exported.builder, self.exported.outputs), self.records, self.notes.append)
        self.onnx = to_model(self.graph).SerializeToString()
        self.session = CpuSession(self.onnx)

    def expected(self, feed):
        return self.tensorflow.run({n: f"{n}:0" for n in self.outputs}, {f"{n}:0": x for n, x in feed.items()})

    def check(self, feed):
        """TensorFlow's outputs, once ours are shown to be the same."""
        want, got = self.expected(feed), self.session.run(feed)
        for name, value in want.items():
            ours = trimmed(got, name)
            assert (ours.shape, ours.dtype) == (value.shape, value.dtype), name
            np.testing.assert_allclose(ours, value, rtol=2e-5, atol=2e-6, err_msg=name)
            assert np.count_nonzero(got[name]) == np.count_nonzero(ours), "the padding is not zero"
        return list(want.values())

    def assert_builds(self, folder):
        from migrate.bundle.report import TensorSpec
        from migrate.runtime.backends.installed import backend
        from migrate.runtime.backends.interface import BuildRequest

        (folder / "model.onnx").write_bytes(self.onnx)
        specs = [
            TensorSpec(x.name, x.dtype.name, [s if isinstance(s, int) else -1 for s in x.shape], low, low, high)
            for x in self.graph.inputs
            for low, high in [self.ends[x.name]]
        ]
        assert backend().build(BuildRequest(folder / "model.onnx", specs))


def scene(seed, *shape, classes=(), levels=None):
    """Boxes [*shape, 4] that overlap a lot, some flipped, flat or repeated, and scores. `levels` makes scores tie."""
    rng = np.random.default_rng(seed)
    centre, size = rng.uniform(0, 1, (*shape, 2)), rng.uniform(0.05, 0.4, (*shape, 2))
    size *= rng.choice([1, -1, 0], size.shape, p=[0.9, 0.07, 0.03])
    boxes = np.concatenate([centre - size, centre + size], -1)
    boxes = np.round(boxes * 8) / 8 if seed % 2 else boxes  # On a grid, overlaps fall exactly on the threshold.
    scores = rng.random((*shape[:2], *classes) if classes else shape)
    scores = np.round(scores * levels) / levels if levels else scores
    return {"boxes": boxes.astype(np.float32), "scores": scores.astype(np.float32)}
