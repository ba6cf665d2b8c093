import numpy as np

from migrate.frontends.tensorflow.library import tf
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import ANY_TYPE, INTEGERS, NUMBERS, draws


def _index(c, x, shape):
    """Anything that may stand between brackets."""

    def end(axis):
        return c.pick(None, c.integer(-7, 7), tf.shape(x)[axis] - 1, tf.shape(x)[axis] // 2)

    parts = [
        c.axis(size) if c.integer(0, 3) == 3 else slice(end(axis), end(axis), c.pick(1, 2, -1, -2, 3))
        for axis, size in enumerate(shape)
    ]
    if c.flag():
        start = c.integer(0, len(parts))
        parts[start : c.integer(start, len(parts))] = [...]
    else:
        del parts[c.integer(1, len(parts)) :]
    for _ in range(c.integer(0, 2)):
        parts.insert(c.integer(0, len(parts)), None)
    return tuple(parts)


@draws("StridedSlice")
def brackets(c, op):
    shape = c.shape(1, low=2)
    x = c.tensor(shape, c.pick(*ANY_TYPE))
    return x[_index(c, x, shape)]


@draws("StridedSlice")
def at_computed_places(c, op):
    x, place = c.tensor([c.size(5, 7), c.size()]), c.tensor([], "int32", 0, 2)
    return c.pick(lambda: x[place], lambda: x[place - 3], lambda: x[place : place + 2], lambda: x[None, place, ::-1])()


@draws("TensorStridedSliceUpdate StridedSliceGrad")
def assignment(c, op):
    shape = c.shape(1, 3, low=2)
    x = c.tensor(shape)
    part = x[_index(c, x, shape)]
    masks = {
        f"{key}_mask": part.op.get_attr(f"{key}_mask")
        for key in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    }
    return raw(op, tf.shape(x) if "Grad" in op else x, *part.op.inputs[1:], part + 9, **masks)


@draws("Slice")
def window(c, op):
    shape = c.shape(1, low=2)
    x = c.tensor(shape, c.pick(*ANY_TYPE))
    begin = c.integers(len(shape), 0, 1)
    sizes = [c.pick(-1, c.integer(0, size - 1), tf.shape(x)[axis] - 1) for axis, size in enumerate(shape)]
    if c.flag():
        begin[0], sizes[0] = c.tensor([], "int32", 0, 1), c.integer(1, shape[0] - 1)
    return raw(op, x, tf.stack(begin), tf.stack(sizes))


@draws("Gather GatherV2")
def gather(c, op):
    shape = c.shape(1)
    axis = c.integer(0, len(shape) - 1) if op == "GatherV2" else 0
    batch, x = c.integer(0, axis), c.tensor(shape, c.pick(*ANY_TYPE))
    indices = c.operand([*shape[:batch], *c.shape(0, 2)], c.pick(*INTEGERS), 0, shape[axis] - 1)
    return (
        raw(op, x, indices, axis - len(shape) * c.flag(), batch_dims=batch) if op == "GatherV2" else raw(op, x, indices)
    )


@draws("GatherNd")
def gather_nd(c, op):
    shape = c.shape(1)
    x, depth = c.tensor(shape, c.pick(*ANY_TYPE)), c.integer(1, len(shape))
    return raw(op, x, c.operand([*c.shape(0, 2), depth], c.pick(*INTEGERS), 0, 9, then=lambda i: i % shape[:depth]))


@draws("Pad PadV2 MirrorPad")
def pad(c, op):
    shape, dtype, mode = c.shape(1, low=2), c.pick(*ANY_TYPE), c.pick("REFLECT", "SYMMETRIC")
    x = c.tensor(shape, dtype)
    amounts = [
        [c.pick(0, c.integer(0, size - (mode == "REFLECT")), tf.shape(x)[0] % 2) for _ in "ab"] for size in shape
    ]
    return raw(op, x, amounts, *{"Pad": [], "PadV2": [c.operand([], dtype)], "MirrorPad": [mode]}[op])


@draws("Reverse ReverseV2")
def reverse(c, op):
    x = c.tensor(c.shape(1), c.pick(*ANY_TYPE))
    return raw(op, x, np.array(c.axes(len(x.shape)), "int32") if op == "ReverseV2" else [c.flag() for _ in x.shape])


@draws("ReverseSequence")
def reverse_sequence(c, op):
    shape = c.shape(2)
    time, batch = c.order(len(shape))[:2]
    x, lengths = c.tensor(shape, c.pick(*ANY_TYPE)), c.operand([shape[batch]], c.pick(*INTEGERS), 0, shape[time])
    return raw(op, x, lengths, seq_dim=time, batch_dim=batch)


@draws("Roll")
def roll(c, op):
    x = c.tensor(c.shape(1), c.pick(*NUMBERS))
    axes = [c.axis(len(x.shape)) for _ in range(c.integer(1, 3))]
    return raw(op, x, c.operand([len(axes)], "int32", -9, 9), axes)


@draws("SpaceToDepth DepthToSpace")
def blocks(c, op):
    k, layout = c.integer(2, 3), c.pick("NHWC", "NCHW")
    step, channels = (k, c.integer(1, 3)) if op == "SpaceToDepth" else (1, k * k * c.integer(1, 2))
    shape = [{"N": c.size(1, 2), "C": channels}.get(letter) or c.size(1, 3, step) for letter in layout]
    return raw(op, c.tensor(shape, c.pick(*ANY_TYPE)), block_size=k, data_format=layout)


@draws("SpaceToBatchND SpaceToBatch BatchToSpaceND BatchToSpace")
def batches(c, op):
    general = op.endswith("ND")
    block = c.integers(c.integer(1, 3), 1, 3) if general else [c.integer(2, 3)] * 2
    rest = c.shape(0, 4 - len(block) if len(block) > 1 else 2) if general else [c.size()]
    if op.startswith("Space"):
        shape = [c.size(1, 2), *(c.size(1, 3, k) for k in block), *rest]
        amounts = [[before := c.integer(0, k), c.pick(k, 2 * k) - before] for k in block]
    else:
        shape = [c.size(1, 2, int(np.prod(block))), *(c.size(3) for _ in block), *rest]
        amounts = [c.integers(2, 0, 1) for _ in block]
    x = c.tensor(shape, c.pick(*NUMBERS))
    return raw(op, x, block, amounts) if general else raw(op, x, amounts, block_size=block[0])


@draws("UnravelIndex")
def unravel(c, op):
    sizes, dtype = c.integers(c.integer(1, 3), 1, 5), c.pick(*INTEGERS)
    return raw(op, c.tensor(c.shape(0, 1), dtype, 0, np.prod(sizes) - 1), np.array(sizes, dtype))


@draws("DynamicPartition ParallelDynamicStitch")
def sharded_embedding(c, op):
    shards, rows = c.integer(2, 4), c.integer(9, 12)
    tables = [tf.constant(c.weights(len(range(shard, rows, shards)), 3)) for shard in range(shards)]
    ids = c.tensor(c.shape(1, 2), c.pick("int32", "int64"), 0, rows - 1)
    return tf.compat.v1.nn.embedding_lookup(tables, ids, c.pick("mod", "div"))
