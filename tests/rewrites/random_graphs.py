"""Seeded random ONNX graphs, shaped like what comes out of TensorFlow: channels-last, with transposes at each Conv."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.pipeline.graphs import spoiled


@dataclass(frozen=True)
class Tensor:
    name: str
    dims: tuple
    """Each axis has two sizes, one for each run. They differ where the axis is open."""

    @property
    def rank(self):
        return len(self.dims)


def fixed(*sizes):
    return tuple((size, size) for size in sizes)


ONE = (1, 1)


class RandomGraph:
    """With `equal`, most sizes are the same, so a wrong axis still broadcasts. Otherwise a wrong axis cannot hide."""

    def __init__(self, seed, equal):
        self.rng, self.equal = np.random.default_rng([seed, equal]), equal
        self.nodes, self.constants = [], []
        rank = self.pick([4, 4, 4, 4, 3, 5, 2, 1])
        sizes = [3] * rank if equal else self.rng.permutation([2, 3, 4, 5, 6])[:rank].tolist()
        is_open = self.rng.random(rank) < self.pick([0, 0.4])
        dims = tuple(
            (size, size + (1 + axis) * int(is_open[axis] and axis < rank - 1)) for axis, size in enumerate(sizes)
        )
        self.input = Tensor("x", dims)
        self.tensors = [self.input]
        steps = (
            [self.conv] * 4 + [self.broadcast] * 4 + [self.transpose, self.expand_dims, self.squeeze, self.reduce] * 2
        )
        steps += [
            self.concat,
            self.concat,
            self.combine,
            self.combine,
            self.activate,
            self.activate,
            self.pad,
            self.crop,
        ]
        steps += [self.dense, self.normalise, self.flatten, self.softmax]
        length = self.rng.integers(4, 16)
        while len(self.tensors) < length:
            made = self.pick(steps)(self.tensors[-1] if self.chance(0.8) else self.pick(self.tensors))
            if made is not None:
                self.tensors.append(made)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, share):
        return bool(self.rng.random() < share)

    def size(self):
        return 3 if self.equal else self.pick([1, 2, 4, 7])

    def axes(self, among, rank, most=2):
        """Some of these axes, and the same with some counted from the end."""
        chosen = self.rng.permutation(list(among))[: self.rng.integers(1, most + 1)].tolist()
        return chosen, [axis - rank * self.chance(0.5) for axis in chosen]

    def constant(self, array, dtype=np.int64):
        self.constants.append(numpy_helper.from_array(np.asarray(array, dtype), f"c{len(self.constants)}"))
        return Tensor(self.constants[-1].name, fixed(*np.shape(array)))

    def weights(self, *shape, spread=0.6):
        values = self.rng.normal(0, spread, shape)
        return self.constant(values * (self.rng.random(shape) >= self.pick([0, 0, 0, 0.3])), np.float32)

    def op(self, op, inputs, dims=None, **attrs):
        result = Tensor(f"t{len(self.nodes)}", tuple(inputs[0].dims if dims is None else dims))
        self.nodes.append(helper.make_node(op, [x.name for x in inputs], [result.name], **attrs))
        return result

    def transpose(self, x, perm=None):
        perm = perm or self.rng.permutation(x.rank).tolist()
        return self.op("Transpose", [x], [x.dims[axis] for axis in perm], perm=perm) if x.rank else None

    def conv(self, x):
        if x.rank not in (3, 4, 5):
            return None
        channels_last, spatial = self.chance(0.85), x.rank - 2
        channels, other = x.dims[-1 if channels_last else 1]
        if channels != other:
            return None
        x = self.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)]) if channels_last else x
        group = self.pick([1, 1, channels])
        filters, stride = self.size() if group == 1 else channels, self.pick([1, 1, 1, 2])
        kernel = [self.pick([1, 1, 2, 3]) for _ in range(spatial)]
        bias = [self.weights(filters)] * self.chance(0.5)
        if self.chance(0.15):
            sizes = [tuple((n - 1) * stride + k for n in dim) for dim, k in zip(x.dims[2:], kernel, strict=True)]
            op, shape, pads = "ConvTranspose", (channels, filters // group), [0] * 2 * spatial
        else:
            totals = [
                0 if dim[0] >= k and self.chance(0.4) else k - 1 for dim, k in zip(x.dims[2:], kernel, strict=True)
            ]
            pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
            each = zip(x.dims[2:], kernel, totals, strict=True)
            sizes = [tuple((n + total - k) // stride + 1 for n in dim) for dim, k, total in each]
            op, shape = "Conv", (filters, channels // group)
        inputs = [x, self.weights(*shape, *kernel, spread=0.4), *bias]
        dims = [x.dims[0], *fixed(filters), *sizes]
        y = self.op(op, inputs, dims, group=group, pads=pads, strides=[stride] * spatial)
        return self.transpose(y, [0, *range(2, y.rank), 1]) if channels_last else y

    def expand_dims(self, x):
        if x.rank > 6:
            return None
        rank = x.rank + self.pick([1, 1, 2])
        places = self.rng.permutation(rank)[: rank - x.rank].tolist()
        rest = iter(x.dims)
        dims = [ONE if axis in places else next(rest) for axis in range(rank)]
        return self.op("Unsqueeze", [x, self.constant([axis - rank * self.chance(0.5) for axis in places])], dims)

    def squeeze(self, x):
        ones = [axis for axis, dim in enumerate(x.dims) if dim == ONE]
        if not ones:
            return None
        axes, typed = self.axes(ones, x.rank)
        return self.op("Squeeze", [x, self.constant(typed)], [d for i, d in enumerate(x.dims) if i not in axes])

    def reduce(self, x, axes=None, keep=None, op=None):
        if not x.rank:
            return None
        axes, typed = axes or self.axes(range(x.rank), x.rank)
        keep, op = keep or self.chance(0.5), op or self.pick(["ReduceMean", "ReduceMax", "ReduceSum"])
        dims = [ONE if i in axes else dim for i, dim in enumerate(x.dims) if keep or i not in axes]
        if op == "ReduceSum":
            return self.op(op, [x, self.constant(typed)], dims, keepdims=int(keep))
        return self.op(op, [x], dims, axes=typed, keepdims=int(keep))

    def broadcast(self, x):
        """A constant of a lower or the same rank, which may get one of its axes from an Unsqueeze."""
        tail = x.dims[x.rank - self.pick([0, 1, 1, 1, 2, 3, x.rank]) :][-x.rank :] if x.rank else ()
        shape = [a if a == b and (i == len(tail) - 1 or self.chance(0.5)) else 1 for i, (a, b) in enumerate(tail)]
        if 1 in shape and self.chance(0.5):
            axis = shape.index(1)
            inputs = [self.weights(*shape[:axis], *shape[axis + 1 :]), self.constant([axis - len(shape)])]
            other = self.op("Unsqueeze", inputs, fixed(*shape))
        else:
            other = self.weights(*shape)
        return self.op(self.pick(["Add", "Add", "Mul", "Mul", "Sub", "Max"]), [x, other][:: self.pick([1, -1])], x.dims)

    def combine(self, x):
        def joined(other):
            a, b = ((ONE,) * (max(x.rank, other.rank) - t.rank) + t.dims for t in (x, other))
            fits = all(p == q or ONE in (p, q) for p, q in zip(a, b, strict=True))
            return [q if p == ONE else p for p, q in zip(a, b, strict=True)] if fits else None

        other = self.pick([tensor for tensor in self.tensors if joined(tensor) is not None])
        return self.op(self.pick(["Add", "Mul", "Sub"]), [x, other], joined(other))

    def concat(self, x):
        if not x.rank:
            return None
        (axis,), (typed,) = self.axes(range(x.rank), x.rank, 1)

        def rest(tensor):
            return tensor.rank, tensor.dims[:axis], tensor.dims[axis + 1 :]

        other = self.pick([tensor for tensor in self.tensors if rest(tensor) == rest(x)])
        total = tuple(a + b for a, b in zip(x.dims[axis], other.dims[axis], strict=True))
        return self.op("Concat", [x, other], [*x.dims[:axis], total, *x.dims[axis + 1 :]], axis=typed)

    def activate(self, x):
        number = lambda value: self.constant(value, np.float32)  # noqa: E731
        return self.pick(
            [
                lambda: self.op("Relu", [x]),
                lambda: self.op("Max", [x, self.op("Mul", [x, number(self.pick([0.2, 1.5, -0.3, 0]))])]),
                lambda: self.op("Where", [self.op("Greater", [x, number(0)]), x, number(0)]),
                lambda: self.op("Where", [self.op("Less", [x, number(0)]), self.op("Mul", [x, number(0.1)]), x]),
                lambda: self.op("Mul", [self.op("Add", [x, self.op("Abs", [x])]), number(0.5)]),
                lambda: self.op("Min", [self.op("Max", [x, number(self.pick([0, -0.5, 0.9]))]), number(0.7)]),
                lambda: self.op("Mul", [x, self.op("Sigmoid", [x])]),
            ]
        )()

    def pad(self, x):
        if not x.rank:
            return None
        axes = range(1, x.rank - 1) if x.rank > 2 and self.chance(0.7) else self.axes(range(x.rank), x.rank)[0]
        pads = self.rng.integers(0, 3, (2, x.rank)) * np.isin(range(x.rank), axes)
        dims = [tuple(size + int(more) for size in dim) for dim, more in zip(x.dims, pads.sum(0), strict=True)]
        return self.op("Pad", [x, self.constant(pads.ravel()), self.constant(self.pick([0, 0, 0.5]), np.float32)], dims)

    def crop(self, x):
        if not (long := [axis for axis, dim in enumerate(x.dims) if min(dim) > 2]):
            return None
        axes, typed = self.axes(long, x.rank)
        dims = [(a - 2, b - 2) if axis in axes else (a, b) for axis, (a, b) in enumerate(x.dims)]
        return self.op("Slice", [x, *map(self.constant, ([1] * len(axes), [-1] * len(axes), typed))], dims)

    def dense(self, x):
        if x.rank < 2 or x.dims[-1][0] != x.dims[-1][1]:
            return None
        width = self.size()
        return self.op("MatMul", [x, self.weights(x.dims[-1][0], width, spread=0.3)], [*x.dims[:-1], *fixed(width)])

    def normalise(self, x):
        if x.rank < 2:
            return None
        axes = self.pick(
            [([x.rank - 1], [-1]), ([*range(1, max(x.rank - 1, 2))],) * 2, self.axes(range(x.rank), x.rank)]
        )
        centred = self.op("Sub", [x, self.reduce(x, axes, True, "ReduceMean")])
        variance = self.reduce(self.op("Mul", [centred, centred]), axes, True, "ReduceMean")
        return self.op("Div", [centred, self.op("Sqrt", [self.op("Add", [variance, self.constant(0.1, np.float32)])])])

    def flatten(self, x):
        if x.rank < 3 or any(a != b for a, b in x.dims[1:]):
            return None
        width = int(np.prod([size for size, _ in x.dims[1:]]))
        return self.op("Reshape", [x, self.constant([-1, width])], [x.dims[0], *fixed(width)])

    def softmax(self, x):
        return self.op("Softmax", [x], axis=self.axes(range(x.rank), x.rank, 1)[1][0]) if x.rank else None

    def model(self):
        read = {name for node in self.nodes for name in node.input}
        ends = [tensor for tensor in self.tensors[1:] if tensor.name not in read or self.chance(0.1)]
        shape = [a if a == b else f"size{axis}" for axis, (a, b) in enumerate(self.input.dims)]
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
        outputs = [helper.make_tensor_value_info(end.name, TensorProto.FLOAT, [None] * end.rank) for end in ends]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def feeds(self):
        """Both ends of the sizes and one between them, and then NaN, infinity and zeros."""
        low, high = zip(*self.input.dims, strict=True)
        between = self.rng.integers(low, high, endpoint=True)
        found = [self.rng.normal(size=shape).astype(np.float32) for shape in (low, high, between)]
        if not any(node.op_type == "ReduceMax" for node in self.nodes):  # ONNX does not say what that makes of NaN.
            found += spoiled(found[-1])
        return [{"x": x} for x in found]
