"""Small whole models, and their comparison with TensorFlow. In a shape, "B" and "T" are the batch and the time."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tensorflow.python.ops import control_flow_util

from migrate.frontends.tensorflow.library import tf, v1
from tests.frontends.tensorflow.ops.oracle import convert

SMALLEST, BETWEEN, LARGEST = {"B": 1, "T": 4}, {"B": 2, "T": 5}, {"B": 3, "T": 7}
DRAWS = 8
MODELS = {}


@dataclass(frozen=True)
class Drawn:
    """An input. Its limits may be "T" too. The first two draws of integers are all low and all high."""

    shape: tuple
    low: object = -1
    high: object = 1
    dtype: str = "float32"

    def draw(self, seed, rng, sizes):
        low, high, *shape = (sizes.get(size, size) for size in (self.low, self.high, *self.shape))
        if self.dtype == "float32":
            return rng.uniform(low, high, shape).astype(self.dtype)
        if seed in (1, 2):
            return np.full(shape, (low, high)[seed - 1], self.dtype)
        return np.asarray(rng.integers(low, high, shape, self.dtype, endpoint=True))


def floats(*shape):
    return Drawn(shape)


def integers(low, high, *shape, dtype="int32"):
    return Drawn(shape, low, high, dtype)


@contextlib.contextmanager
def control_flow(version):
    before, control_flow_util.ENABLE_CONTROL_FLOW_V2 = control_flow_util.ENABLE_CONTROL_FLOW_V2, version == 2
    try:
        yield
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = before


@dataclass(frozen=True)
class Model:
    build: Callable
    inputs: dict

    def graph(self, ranged, version):
        with control_flow(version), tf.Graph().as_default() as graph:
            tensors = {}
            for name, x in self.inputs.items():
                shape = [None if ranged and size in LARGEST else LARGEST.get(size, size) for size in x.shape]
                tensors[name] = v1.placeholder(x.dtype, shape, name)
            results = tf.nest.flatten(self.build(**tensors))
            outputs = [tf.identity(y, f"y{index}").op.name for index, y in enumerate(results)]
        return graph.as_graph_def(), outputs

    def samples(self, ranged):
        found = []
        for seed in range(DRAWS):
            rng = np.random.default_rng(seed)
            sizes = (SMALLEST, BETWEEN, LARGEST)[seed * 3 // DRAWS] if ranged else LARGEST
            found.append({name: x.draw(seed, rng, sizes) for name, x in self.inputs.items()})
        return found

    def converted(self, ranged=False, version=2):
        graph, outputs = self.graph(ranged, version)
        return convert(graph, self.samples(ranged), outputs)


def model(variants=(None,), **inputs):
    """Register a function of these inputs. With `variants`, its first argument is each of them in turn."""

    def register(build):
        for variant in variants:
            if variant is None:
                MODELS[build.__name__] = Model(build, inputs)
            else:
                MODELS[f"{build.__name__}.{variant}"] = Model(lambda v=variant, **given: build(v, **given), inputs)
        return build

    return register
