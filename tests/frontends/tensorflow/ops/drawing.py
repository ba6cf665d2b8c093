"""Draw small TensorFlow graphs with Hypothesis. `cases/` has one function for each group of like ops."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

INTEGERS = ("int32", "int64")
NUMBERS = ("float32", *INTEGERS)
ANY_TYPE = ("float32", "int32", "int64", "bool", "uint8", "float16")


class Size(int):
    """A size that the engine takes as a range. The graph runs at the ends and between; as a number it is the least."""

    middle: int
    large: int
    cut: bool = False
    """The input is one longer and the graph cuts that off, since only an inner tensor can be empty."""


class Case:
    """The inputs of one graph, each with a small, a middle and a large sample."""

    def __init__(self, draw, specials=(), empties=False):
        self.draw, self.specials, self.empties = draw, specials, empties
        self.rng = np.random.default_rng(self.integer(0, 2**16))
        self.dynamic = empties or self.flag()
        self.samples = ({}, {}, {})
        self.producer, self.stand_ins = None, {}
        self.tolerance = None
        """Set by a case whose op rounds: the absolute error of one step."""

    def integer(self, low, high):
        return self.draw(st.integers(int(low), int(high)))

    def integers(self, count, low, high):
        return [self.integer(low, high) for _ in range(count)]

    def pick(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def flag(self):
        return self.draw(st.booleans())

    def order(self, count):
        return list(self.draw(st.permutations(range(count))))

    def axis(self, rank):
        return self.integer(-rank, rank - 1)

    def axes(self, rank, least=0):
        return [axis - rank * self.flag() for axis in self.order(rank)[: self.integer(least, rank)]]

    def size(self, low=1, high=5, step=1):
        """A multiple of `step`, which may be open."""
        small = self.integer(low, high) * step
        if self.empties and low == 1:
            size, self.empties = Size(0), False
            size.middle, size.large, size.cut = small, small + step, True
            return size
        if not (self.dynamic and self.flag()):
            return small
        size, steps = Size(small), self.integer(1, 3)
        size.middle, size.large = small + int(self.rng.integers(1, max(steps, 2))) * step, small + steps * step
        return size

    def shape(self, least_rank=0, most_rank=4, low=1):
        return [self.size(low) for _ in range(self.integer(least_rank, most_rank))]

    def broadcastable(self, shape):
        return [self.pick(size, 1) for size in shape[self.integer(0, len(shape)) :]]

    def array(self, shape, dtype="float32", low=-3, high=3, coarse=False):
        """With `coarse`, floats are multiples of a half, so that zeros, ties and exact halves occur."""
        shape = [int(size) for size in shape]
        if dtype == "bool":
            return np.asarray(self.rng.random(shape) < 0.5)
        if np.dtype(dtype).kind in "iu":
            return np.asarray(self.rng.integers(max(low, np.iinfo(dtype).min), high, shape, dtype, endpoint=True))
        values = self.rng.uniform(low, high, shape)
        return np.asarray(np.round(values * 2) / 2 if coarse else values, dtype)

    def weights(self, *shape):
        return self.array(shape, low=-1, high=1)

    def tensor(self, shape, dtype="float32", low=-3, high=3, coarse=False, then=np.asarray):
        """An input. `then` changes the drawn values."""
        import tensorflow.compat.v1 as tf

        name = f"x{len(self.samples[0])}"
        cuts = [int(getattr(size, "cut", 0)) for size in shape]
        for sample, end in zip(self.samples, ("real", "middle", "large"), strict=True):
            x = np.array(
                then(self.array([getattr(size, end, size) for size in shape], dtype, low, high, coarse)), dtype
            )
            if self.specials and x.dtype.kind == "f" and x.size:
                places = self.rng.integers(0, x.size, self.rng.integers(x.size > 1, 2 + x.size // 12))
                x.flat[places] = self.rng.choice(self.specials, len(places))
            sample[name] = np.pad(x, [(cut, 0) for cut in cuts]) if any(cuts) else x
        x = tf.placeholder(dtype, [None if isinstance(size, Size) else size for size in shape], name)
        return x[tuple(slice(cut, None) for cut in cuts)] if any(cuts) else x

    def operand(self, shape, dtype="float32", low=-3, high=3, coarse=False, then=np.asarray):
        """An input or a constant."""
        import tensorflow.compat.v1 as tf

        if any(isinstance(size, Size) for size in shape) or self.flag():
            return self.tensor(shape, dtype, low, high, coarse, then)
        return tf.constant(np.asarray(then(self.array(shape, dtype, low, high, coarse)), dtype))

    def unlisted(self, op, inputs, types, attrs, producer=None):
        """The outputs of a private op, or of one that only graphs of an old `producer` may hold."""
        import tensorflow.compat.v1 as tf

        results = tf.identity_n([tf.zeros([], dtype) for dtype in types])
        node = tf.NodeDef(
            name=results[0].op.name, op=op, input=[tf.convert_to_tensor(x).name for x in inputs], attr=attrs
        )
        node.attr["T"].type = tf.float32.as_datatype_enum
        self.producer, self.stand_ins[node.name] = producer, node
        return results

    def graph_def(self, graph):
        result = graph.as_graph_def()
        result.versions.producer = self.producer or result.versions.producer
        for node in result.node:
            if node.name in self.stand_ins:
                node.CopyFrom(self.stand_ins[node.name])
        return result


@dataclass(frozen=True)
class Drawer:
    op: str
    family: str
    build: Callable
    """Takes a Case and the op's name, and gives the graph's outputs."""
    siblings: int
    """How many ops share the function."""

    @property
    def name(self):
        return f"{self.family}.{self.build.__name__}.{self.op}"


_DRAWERS = []


def draws(ops):
    """Register a function that draws a graph around any one of these space-separated ops."""

    def register(function):
        family = function.__module__.rpartition(".")[2]
        _DRAWERS.extend(Drawer(op, family, function, len(ops.split())) for op in ops.split())
        return function

    return register


@functools.cache
def drawers():
    from tests.frontends.tensorflow.ops import cases

    for module in pkgutil.iter_modules(cases.__path__):
        importlib.import_module(f"{cases.__name__}.{module.name}")
    return _DRAWERS
