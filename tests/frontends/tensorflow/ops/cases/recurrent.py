from migrate.frontends.tensorflow.library import tf
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import draws


@draws("LSTMBlockCell BlockLSTM BlockLSTMV2")
def lstm(c, op):
    batch, width, units = c.size(1, 3), c.integer(1, 4), c.integer(1, 4)
    attrs = {"use_peephole": c.flag(), "cell_clip": c.pick(-1.0, 0.4)}
    attrs.update({} if op.endswith("V2") else {"forget_bias": c.pick(1.0, 0.0)})
    state = [c.tensor([batch, units]), c.tensor([batch, units])]
    weights = [c.weights(width + units, 4 * units), *(c.weights(units) for _ in range(3)), c.weights(4 * units)]
    if op == "LSTMBlockCell":
        return list(raw(op, c.tensor([batch, width]), *state, *weights, **attrs))
    x = c.tensor([c.size(2, 6), batch, width])
    length = c.pick(tf.shape(x, tf.int64)[0], c.tensor([], "int64", 1, 2))
    results = raw(op, length, x, *state, *weights, **attrs)
    return results.cs, results.h


@draws("GRUBlockCell")
def gru(c, op):
    batch, width, units = c.size(1, 3), c.integer(1, 4), c.integer(1, 4)
    weights = [
        c.weights(width + units, 2 * units),
        c.weights(width + units, units),
        c.weights(2 * units),
        c.weights(units),
    ]
    return list(raw(op, c.tensor([batch, width]), c.tensor([batch, units]), *weights))
