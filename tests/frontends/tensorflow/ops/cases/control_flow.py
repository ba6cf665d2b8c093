"""Each graph is drawn in TensorFlow 1's version (Switch, Merge, TensorArray) or 2's (If, While, TensorList)."""

import functools

from tensorflow.python.ops import control_flow_util

from migrate.frontends.tensorflow.library import tf, v1
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import draws


def in_its_version(build):
    @functools.wraps(build)
    def drawn(c, op):
        before = control_flow_util.ENABLE_CONTROL_FLOW_V2
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = not op.startswith(("Switch", "Merge", "Enter", "TensorArray"))
        try:
            return build(c, op)
        finally:
            control_flow_util.ENABLE_CONTROL_FLOW_V2 = before

    return drawn


def _test(c, x):
    return c.pick(tf.reduce_sum(x) > 0, tf.shape(x)[0] > 2, tf.identity(c.flag()))


@draws("Switch StatelessIf")
@in_its_version
def condition(c, op):
    x = c.tensor([c.size(2), 3])
    inner = _test(c, x)
    branches = [
        lambda: x * 2,
        lambda: tf.zeros([1, 3]) if x.shape[0] is None else tf.ones_like(x),
        lambda: tf.cond(inner, lambda: tf.sin(x), lambda: -x),
    ]
    if isinstance(outer := _test(c, x), tf.Tensor) and outer.op.type != "Greater":
        outer = v1.placeholder_with_default(outer, [], "choice")
    return tf.cond(outer, c.pick(*branches), c.pick(*branches)), x


@draws("Switch StatelessIf")
@in_its_version
def resize_by_shape(c, op):
    x = c.tensor([1, c.size(2, 6), c.size(2, 6), 2])
    wide = tf.shape(x)[1] < tf.shape(x)[2]
    return tf.cond(wide, lambda: tf.image.resize(x, [3, 5]), lambda: tf.image.resize(x, [6, 2]))


@draws("Merge StatelessCase")
@in_its_version
def cases(c, op):
    x, index = c.tensor([c.size(), 3]), c.tensor([], "int32", -1, 3)
    branches = [lambda: x + 1, lambda: x * x, lambda: -x]
    if op == "Merge":
        return tf.case([(tf.equal(index, i), branch) for i, branch in enumerate(branches)], lambda: x)
    return tf.switch_case(index, branches)


@draws("Enter StatelessWhile")
@in_its_version
def counted_loop(c, op):
    x, w = c.tensor([c.size(), 3]), c.weights(3, 3)
    stop = c.pick(c.integer(0, 4), tf.shape(x)[0], c.tensor([], "int32", 0, 5), 9000)
    start, step, test = c.integer(0, 1), c.integer(1, 2), c.pick(tf.less, tf.less_equal)
    w = w / (1.2 * tf.norm(w))  # A map that contracts: thousands of steps of any other amplify rounding errors.

    def body(i, y):
        y = tf.cond(i % 2 > 0, lambda: y + 1, lambda: y) if branches else y
        return i + step, tf.tanh(y @ w) + x

    branches = c.flag()
    return tf.while_loop(lambda i, _: test(i, stop), body, [start, x])


@draws("Enter StatelessWhile")
@in_its_version
def open_loop(c, op):
    x, most = c.tensor([c.size(), 3], low=0.1), c.pick(None, 3, 2000)
    down = c.flag()

    def going(i, y):
        return (i > -4) & (tf.reduce_max(y) < 40) if down else tf.reduce_max(y) < 40

    return tf.while_loop(going, lambda i, y: [i - 1, y * 1.7], [0, x], maximum_iterations=most)


@draws("Enter StatelessWhile")
@in_its_version
def growing_state(c, op):
    x = c.tensor([c.size(), 2])
    loose = [tf.TensorShape([]), tf.TensorShape([None, None])]
    steps = c.integer(1, 4)
    return tf.while_loop(lambda i, _: i < steps, lambda i, y: (i + 1, tf.concat([y, y[:, -1:] * 2], 1)), [0, x], loose)[
        1
    ]


@draws("TensorArrayScatterV3 TensorArrayGatherV3 TensorListFromTensor TensorListStack")
@in_its_version
def maps_and_scans(c, op):
    x = c.tensor([c.size(), c.size(), 2])
    step = c.pick(
        lambda: tf.map_fn(lambda row: row - tf.reduce_mean(row), x),
        lambda: tf.map_fn(lambda row: tf.map_fn(lambda pair: pair[::-1] * row[0], row), x),
        lambda: tf.scan(lambda total, row: tf.tanh(total) + row, x, reverse=c.flag()),
        lambda: tf.scan(lambda total, row: (total[0] + row, total[1] * 0.5), x, (x[0], x[0]))[0],
    )
    return step()


@draws("TensorArrayReadV3 TensorListGetItem")
@in_its_version
def folds(c, op):
    return c.pick(tf.foldl, tf.foldr)(lambda total, row: total * 0.5 + row, c.tensor([c.size(2), c.size()]))


@draws("TensorArrayV3 TensorArrayWriteV3 TensorListReserve TensorListSetItem")
@in_its_version
def masked_recurrence(c, op):
    """What dynamic_rnn builds for sequences of different lengths."""
    steps, batch = c.size(2, 6), c.size()
    x, lengths, w = c.tensor([steps, batch, 3]), c.tensor([batch], "int32", 0, steps), c.weights(3, 3)
    time = tf.shape(x)[0]
    stop, grows = c.pick(time, tf.minimum(time, tf.maximum(1, tf.reduce_max(lengths)))), c.flag()
    rows = tf.TensorArray(tf.float32, time).unstack(x)

    def body(t, state, results):
        new = tf.tanh(state @ w + rows.read(t))
        return [t + 1, v1.where(t < lengths, new, state), results.write(t, v1.where(t < lengths, new, new * 0))]

    grows = grows and stop is time
    results = tf.TensorArray(tf.float32, 0 if grows else time, dynamic_size=grows, element_shape=[x.shape[1], 3])
    if x.shape[1] is None:
        stop = time  # TensorFlow cannot fill in elements of an unknown shape.
    _, state, results = tf.while_loop(lambda t, *_: t < stop, body, [0, x[0] * 0, results], maximum_iterations=time)
    return state, results.stack()


@draws("TensorArrayConcatV3 TensorArraySizeV3 TensorListConcatV2 TensorListLength TensorListGather")
@in_its_version
def arrays(c, op):
    x, order = c.tensor([3, c.size(), 2]), c.order(3)
    array = tf.TensorArray(tf.float32, 3, clear_after_read=False, dynamic_size=True)
    for row, index in enumerate(order):
        array = array.write(index, x[row])
    return (
        array.concat(),
        array.size(),
        array.gather(c.operand([2], "int32", 0, 2)),
        array.read(c.operand([], "int32", 0, 2)),
    )


@draws("TensorArraySplitV3 TensorListSplit")
@in_its_version
def pieces(c, op):
    lengths = c.integers(3, 1, 3)
    array = tf.TensorArray(tf.float32, 3, infer_shape=False).split(c.tensor([sum(lengths), c.size()]), lengths)
    return array.read(c.integer(0, 2))


@draws(
    "EmptyTensorList TensorListPushBack TensorListPopBack TensorListConcat TensorListResize TensorListElementShape "
    "TensorListScatter TensorListScatterV2 TensorListScatterIntoExistingList"
)
def lists(c, op):
    x, shape, typed = c.tensor([3, c.size(), 2]), [-1, 2], {"element_dtype": tf.float32}
    items = raw("EmptyTensorList", shape, -1, **typed)
    for row in c.order(3):
        items = raw("TensorListPushBack", items, x[row])
    if op == "TensorListConcat":
        return raw(op, items, **typed)[0]
    if op == "TensorListPopBack":
        items, last = raw(op, items, shape, **typed)
        return last, raw("TensorListStack", items, shape, **typed)
    if op == "TensorListElementShape":
        return raw(op, items, tf.int32), -x
    if op == "TensorListResize":
        items = raw(op, items, c.integer(1, 3))
    elif op.endswith("List") and "Scatter" in op:
        items = raw(op, items, -x[:2], c.order(3)[:2])
    elif "Scatter" in op:
        items = raw(op, x, c.order(3), shape, *[3] * op.endswith("V2"))
    return raw("TensorListStack", items, shape, **typed)


@draws("PartitionedCall")
def nested_calls(c, op):
    x, w = c.tensor([c.size(), 3]), c.weights(3, 3)
    inner = tf.function(lambda y: (tf.tanh(y @ w), tf.shape(y)[0]), autograph=False)
    outer = tf.function(lambda y: inner(inner(y)[0])[0] * tf.cast(inner(y)[1], tf.float32), autograph=False)
    return outer(x)
