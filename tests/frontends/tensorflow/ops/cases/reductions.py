import numpy as np

from migrate.frontends.tensorflow.library import tf, v1
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import INTEGERS, NUMBERS, draws


@draws("Sum Mean Max Min Prod All Any EuclideanNorm")
def reduce(c, op):
    dtype = "bool" if op in ("All", "Any") else "float32" if op == "EuclideanNorm" else c.pick(*NUMBERS)
    x = c.tensor(c.shape(0, 2 if op == "Prod" else 4), dtype, -2, 2)
    return raw(op, x, np.array(c.axes(len(x.shape)), c.pick(*INTEGERS)), keep_dims=c.flag())


@draws("L2Loss")
def loss(c, op):
    return raw(op, c.tensor(c.shape()))


@draws("Cumsum Cumprod CumulativeLogsumexp")
def scan(c, op):
    shape = c.shape(1)
    x = c.tensor(shape, "float32" if "Log" in op else c.pick(*NUMBERS), -2, 2)
    return raw(op, x, c.axis(len(shape)), exclusive=c.flag(), reverse=c.flag())


@draws("ArgMax ArgMin")
def best(c, op):
    shape = [*c.shape(0, 3), c.pick(c.size(), 40, 700)]
    x = c.tensor(shape, c.pick(*NUMBERS, "bool", "uint8", "float16"), coarse=c.flag())
    return raw(op, x, c.pick(-1, c.axis(len(shape))), output_type=c.pick(*INTEGERS))


@draws("TopKV2")
def ranking(c, op):
    size = c.pick(c.size(1, 9), 70, 4100)
    x = c.tensor([*c.shape(0, 2), size], c.pick(*NUMBERS), -9, 9, c.flag())
    return list(raw(op, x, c.pick(c.integer(1, size), tf.shape(x)[-1])))


@draws("TopK")
def retired_ranking(c, op):
    attrs = {"k": v1.AttrValue(i=c.integer(1, 3))}
    return c.unlisted(op, [c.tensor([c.size(), c.size(3)])], [tf.float32, tf.int32], attrs, producer=6)


@draws("NthElement")
def nth(c, op):
    size = c.size(1, 9)
    return raw(op, c.tensor([*c.shape(0, 2), size], c.pick(*NUMBERS)), c.integer(0, size - 1), reverse=c.flag())


@draws("InTopK InTopKV2")
def among(c, op):
    rows, classes, dtype = c.size(), c.size(2), c.pick(*INTEGERS)
    scores, targets, k = (
        c.tensor([rows, classes], coarse=True),
        c.tensor([rows], dtype, 0, classes + 2),
        c.integer(1, 3),
    )
    return raw(op, scores, targets, k if op == "InTopK" else tf.constant(k, dtype))


@draws("OneHot")
def one_hot(c, op):
    shape, dtype = c.shape(0, 3), c.pick(*NUMBERS, "bool")
    indices = c.tensor(shape, c.pick(*INTEGERS, "uint8"), -2, 5)
    depth = c.pick(c.integer(1, 4), tf.size(indices))
    return raw(op, indices, depth, c.operand([], dtype), c.operand([], dtype), axis=c.integer(-1, len(shape)))
