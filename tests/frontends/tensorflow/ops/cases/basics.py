import numpy as np

from migrate.frontends.tensorflow.library import tf, v1
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import ANY_TYPE, INTEGERS, NUMBERS, draws


@draws(
    "Identity StopGradient PreventGradient Snapshot GuaranteeConst DeepCopy DebugGradientIdentity ZerosLike OnesLike"
)
def alone(c, op):
    return raw(op, c.tensor(c.shape(), c.pick(*ANY_TYPE)))


@draws("Const CheckNumerics CheckNumericsV2 EnsureShape Print PlaceholderWithDefault IdentityN")
def passing(c, op):
    x = c.tensor(c.shape()) * c.weights()
    if op == "IdentityN":
        return raw(op, [x, x > 0])
    if op == "Print":
        return raw(op, x, [x], first_n=0)
    return x if op == "Const" else raw(op, x, "message" if "Check" in op else x.shape)


@draws("NoOp Assert PrintV2 ControlTrigger")
def waiting(c, op):
    x = c.tensor(c.shape())
    inputs = {"Assert": [tf.reduce_all(x < 9), [x]], "PrintV2": [""]}.get(op, [])
    with tf.control_dependencies([raw(op, *inputs)]):
        return -x


@draws("Shape ShapeN Size Rank")
def measure(c, op):
    x = c.tensor(c.shape(1))
    result = raw(op, [x, x[1:]] if op == "ShapeN" else x, **({} if op == "Rank" else {"out_type": c.pick(*INTEGERS)}))
    return result, -x


@draws("Cast")
def cast(c, op):
    types = (*ANY_TYPE, "int8", "int16", "uint16", "float64")
    source, target = c.pick(*types), c.pick(*types)
    exact = np.dtype(source).kind in "iu" and np.dtype(target).kind in "iu"  # Floats out of range are undefined.
    high = min(70000, np.iinfo(source).max) if exact else 100
    x = c.tensor(c.shape(), source, -high if exact or target[0] != "u" else 0, high)
    return raw(op, x, target)


@draws("Bitcast")
def same_bits(c, op):
    source, target = c.pick(("uint8", "int8"), ("int8", "uint8"), ("int16", "uint16"), ("int32", "int32"))
    return raw(op, c.tensor(c.shape(), source, np.iinfo(source).min, np.iinfo(source).max), target)


@draws("Fill Empty")
def fill(c, op):
    sizes, dtype = tf.shape(c.tensor(c.shape(1))), c.pick(*ANY_TYPE)
    return raw(op, sizes, c.operand([], dtype)) if op == "Fill" else raw(op, sizes, dtype, init=True)


@draws("BroadcastTo BroadcastArgs")
def broadcast(c, op):
    shape = c.shape(1)
    x, like = c.tensor(c.broadcastable(shape), c.pick(*ANY_TYPE)), c.tensor(shape)
    return raw(op, x if op == "BroadcastTo" else tf.shape(x), tf.shape(like))


@draws("Reshape")
def reshape(c, op):
    x = c.tensor(c.shape(1), c.pick(*ANY_TYPE))
    sizes = [tf.shape(x)[axis] for axis in c.order(len(x.shape))]
    if len(sizes) > 1 and c.flag():
        sizes[:2] = [sizes[0] * sizes[1]]
    if c.flag():
        sizes[c.axis(len(sizes))] = -1
    return raw(op, x, tf.stack([*sizes, 1][:: c.pick(1, -1)]))


@draws("ExpandDims")
def expand(c, op):
    shape = c.shape()
    return raw(op, c.tensor(shape, c.pick(*ANY_TYPE)), c.axis(len(shape) + 1))


@draws("Squeeze")
def squeeze(c, op):
    shape = c.shape(1, low=2)
    axes = c.axes(len(shape))
    for axis in axes:
        shape[axis] = 1
    return raw(op, c.tensor(shape), axis=axes[: c.integer(0, len(axes))])


@draws("Transpose ConjugateTranspose")
def transpose(c, op):
    shape = c.shape(1, 5)
    return raw(op, c.tensor(shape, c.pick(*ANY_TYPE)), np.array(c.order(len(shape)), c.pick(*INTEGERS)))


@draws("Concat ConcatV2")
def concat(c, op):
    shape, dtype = c.shape(1), c.pick(*ANY_TYPE)
    axis = c.axis(len(shape))
    parts = [c.tensor(shape, dtype)]
    for _ in range(c.integer(1, 3)):
        shape[axis] = c.size()
        parts.append(c.operand(shape, dtype))
    if c.flag():
        parts.append(parts[0][(*[slice(None)] * (axis % len(shape)), slice(0, 0))])
    return raw(op, parts, axis) if op == "ConcatV2" else raw(op, axis % len(shape), parts)


@draws("Pack")
def pack(c, op):
    shape, dtype = c.shape(), c.pick(*ANY_TYPE)
    parts = [c.tensor(shape, dtype), *(c.operand(shape, dtype) for _ in range(c.integer(0, 2)))]
    return raw(op, parts, axis=c.axis(len(shape) + 1))


@draws("Unpack Split SplitV")
def split(c, op):
    shape, parts = c.shape(1), c.integer(1 + (op == "SplitV"), 3)
    axis = c.axis(len(shape))
    shape[axis] = parts if op == "Unpack" else c.size(2, 4, parts)
    x = c.tensor(shape, c.pick(*ANY_TYPE))
    if op == "SplitV":
        sizes = c.integers(parts - 1, 0, 2)
        sizes.insert(c.integer(0, parts - 1), -1)
        return raw(op, x, sizes, axis, num_split=parts)
    return raw(op, x, num=parts, axis=axis) if op == "Unpack" else raw(op, axis, x, num_split=parts)


@draws("Tile")
def tile(c, op):
    x = c.tensor(c.shape(1), c.pick(*ANY_TYPE))
    times = [c.pick(1, 2, 3, tf.shape(x)[0]) for _ in x.shape]
    return raw(op, x, tf.cast(tf.stack(times), c.pick(*INTEGERS)))


@draws("Range")
def count(c, op):
    dtype, x = c.pick(*NUMBERS), c.tensor([c.size(1, 9)])
    size, step = tf.cast(tf.shape(x)[0], dtype), c.pick(1, 2, -1, -3, *([0.75] if dtype == "float32" else []))
    ends = [tf.constant(c.integer(-2, 1), dtype), size]
    return raw(op, *ends[:: 1 if step > 0 else -1], tf.constant(step, dtype)), -x


@draws("ListDiff ConcatOffset")
def on_constants(c, op):
    """Ops without a conversion, which TensorFlow itself folds."""
    x = c.tensor([2, 3, 4])
    if op == "ListDiff":
        return tf.reduce_sum(x, v1.setdiff1d(tf.range(v1.rank(x)), [c.integer(0, 2)])[0])
    return x[:, raw(op, 1, [[2, 1], [2, 2]])[1][1] :]


@draws("DataFormatVecPermute DataFormatDimMap")
def data_format(c, op):
    source, target = c.pick(("NHWC", "NCHW"), ("NCHW", "NHWC"), ("NDHWC", "NCDHW"), ("NHWC", "NWHC"))
    rank, dtype = len(source), c.pick("int32", "int64")
    shape = c.shape(0, 2) if op.endswith("Map") else [c.pick(rank, rank - 2), *[2] * c.flag()]
    return raw(op, c.tensor(shape, dtype, -rank, rank - 1), src_format=source, dst_format=target)
