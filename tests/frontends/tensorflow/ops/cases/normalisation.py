from migrate.frontends.tensorflow.library import tf, v1
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import INTEGERS, draws


@draws("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def batch_norm(c, op):
    layout, channels = c.pick("NHWC", "NCHW", *(("NDHWC", "NCDHW") if op.endswith("3") else ())), c.integer(1, 4)
    x = c.tensor([channels if letter == "C" else c.size(2, 4) for letter in layout])
    statistics = [c.weights(channels), c.weights(channels) + 1.1]
    attrs = {"epsilon": c.pick(1e-3, 1e-7, 0.1), "is_training": c.flag(), "exponential_avg_factor": c.pick(1.0, 0.25)}
    return raw(op, x, c.operand([channels]), c.weights(channels), *statistics, data_format=layout, **attrs)[:3]


@draws("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3")
def batch_norm_slope(c, op):
    shape, scale = [c.size(2, 4), c.size(2, 4), c.size(), 3], c.weights(3)
    x, attrs = c.tensor(shape), {"epsilon": c.pick(1e-3, 0.1), "is_training": c.flag()}
    offset, population = c.weights(3), [c.weights(3), c.weights(3) + 1.1]
    kept = list(raw(op.replace("Grad", ""), x, scale, offset, *population, **attrs)[3:])
    if not attrs["is_training"]:  # As TensorFlow's gradient does: the plain kernel leaves these outputs unwritten.
        kept[:2] = population
    return raw(op, c.tensor(shape), x, scale, *kept, **attrs)[:3]


@draws("BatchNormWithGlobalNormalization")
def retired(c, op):
    inputs = [c.tensor([c.size(), c.size(), 3, 3]), c.weights(3), c.weights(3) + 1.1, c.weights(3), c.weights(3)]
    attrs = {"variance_epsilon": v1.AttrValue(f=1e-3), "scale_after_normalization": v1.AttrValue(b=c.flag())}
    return c.unlisted(op, inputs, [tf.float32], attrs, producer=8)


@draws("LRN")
def local_response(c, op):
    x = c.tensor([c.size(), c.size(), c.size(), c.pick(1, 4, 9, 30)])
    return raw(
        op, x, depth_radius=c.integer(0, 12), bias=c.pick(1, 2.5), alpha=c.pick(1, 1e-2), beta=c.pick(0.5, 0.75, 1)
    )


@draws("Softmax LogSoftmax")
def softmax(c, op):
    reach = c.pick(3, 300)
    return raw(op, c.tensor(c.shape(1), low=-reach, high=reach))


@draws("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(c, op):
    rows, classes = c.size(), c.size(2)
    sparse = op.startswith("Sparse")
    labels = c.tensor([rows], c.pick(*INTEGERS), 0, classes - 1) if sparse else tf.nn.softmax(c.tensor([rows, classes]))
    return list(raw(op, c.tensor([rows, classes]), labels))
