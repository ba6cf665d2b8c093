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


@draws("CudnnRNN CudnnRNNV2 CudnnRNNV3")
def cudnn(c, op):
    mode, sides, layers = c.pick("lstm", "gru", "rnn_tanh", "rnn_relu"), c.integer(1, 2), c.integer(1, 2)
    steps, batch, units = c.size(1, 5), c.size(1, 3), c.integer(2, 4)
    attrs = {"rnn_mode": mode, "direction": ("unidirectional", "bidirectional")[sides - 1]}
    attrs["input_mode"], size, order = c.pick("linear_input", "auto_select", "skip_input"), units, 1
    width = units if attrs["input_mode"] == "skip_input" else c.integer(1, 4)
    if op.endswith("V3"):
        if mode == "lstm" and attrs["input_mode"] == "linear_input" and c.flag():
            attrs["num_proj"] = size = units - 1
        attrs["time_major"] = (order := c.pick(1, -1)) == 1
    rows, count = {"lstm": 4, "gru": 3}.get(mode, 1) * units, layers * sides
    first = width if attrs["input_mode"] == "linear_input" or width != units else 0
    total = rows * (sides * first + (count - sides) * sides * size) + count * (rows * (size + 2))
    x = c.tensor([*[steps, batch][::order], width])
    states = [c.tensor([*[count, batch][::order], each]) for each in (size, units)]
    inputs = [x, *states, c.weights(total + count * size * units * (size != units))]
    if op.endswith("V3"):
        whole = tf.fill([tf.shape(x)[int(order == 1)]], tf.shape(x)[int(order != 1)])
        inputs.append(whole if c.flag() else c.tensor([batch], "int32", 0, int(steps)))
    return list(raw(op, *inputs, **attrs))[: 2 + (mode == "lstm")]
