"""Draw small UFF graphs over every standard operation and order, and record what the reader computes from them.

    python -m tests.frontends.uff.drawn FOLDER [SEED [PREFIX]]

`replay.py` then runs them in NVIDIA's parser. Each graph tries one thing, so that a difference has one cause.
The PREFIX `plugin_` chooses the stock plugins of `drawn_plugins.py`.
"""

import json
import sys
import zlib
from pathlib import Path

import numpy as np

from migrate.events import Log
from migrate.frontends.uff.file import read_uff
from migrate.frontends.uff.graph import REGISTERED_ORDER
from migrate.frontends.uff.lower import ACTIVATIONS, BINARY, UNARY
from migrate.frontends.uff.model import UffModel
from migrate.options import Options
from tests.frontends.uff import drawn_plugins
from tests.frontends.uff.files import Uff

N, H, W, C = 2, 6, 7, 4
"""All graphs start with the same layer, so that TensorRT times its kernels once."""
PLANAR, NHWC, NCHW = "planar", "nhwc", "nchw"
"""An NHWC graph whose input is registered as NCHW, the same registered as NHWC, and an NCHW graph."""
ALL = (PLANAR, NHWC, NCHW)


class Drawing(Uff):
    """The methods take axes and shapes as NHWC, and write them in the graph's own order."""

    def __init__(self, layout, rng):
        super().__init__()
        self.layout, self.rng, self.order = layout, rng, "NC+" if layout == NCHW else "N+C"
        self.fed = {}

    def weights(self, *shape, low=-1.0):
        return self.rng.uniform(low, 1, shape).astype(np.float32)

    def pair(self, *choices):
        return self.rng.choice(choices, 2, replace=False).tolist()

    def arranged(self, nhwc):
        return [nhwc[i] for i in (0, 3, 1, 2)] if self.layout == NCHW else list(nhwc)

    def axis(self, letter):
        return self.arranged("nhwc").index(letter)

    def vector(self, *shape, name="x"):
        self.fed[name] = self.weights(N, *shape)
        return self.input([-1, *shape], name)

    def indices(self, count, limit):
        self.fed["indices"] = self.rng.integers(0, limit, (N, count), np.int32)
        return self.input([-1, count], "indices", "int32")

    def raw(self, name="x", channels=C):
        self.fed[name] = self.weights(N, H, W, channels) if self.layout == NHWC else self.weights(N, channels, H, W)
        return self.input(self.arranged([-1, H, W, channels]), name)

    def image(self, name="x"):
        """Return an image that has passed a convolution, from which the parser knows its order."""
        return self.conv(self.raw(name))

    def conv(self, x, kernel=(1, 1, C, C), **fields):
        return self.node("Conv", x, self.weights(*kernel) / 2, orders=f"{self.order} +CK", **fields)

    def deconv(self, kernel, strides, same, spare=0):
        sizes = [n * s if same else (n - 1) * s + k for n, k, s in zip((H, W), kernel, strides, strict=True)]
        shape, fields = self.arranged([N, *(size + spare for size in sizes), 5]), {"implicit_padding": "same"}
        operands = self.image(), self.weights(*kernel, 5, C), shape
        return self.node(
            "ConvTranspose", *operands, orders=f"{self.order} +KC", strides=strides, **fields if same else {}
        )

    def pool(self, func, kernel, strides, **fields):
        return self.node("Pool", self.image(), orders=self.order, func=func, kernel=kernel, strides=strides, **fields)

    def dense(self, x, size, orders="NC CK"):
        return self.node(
            "FullyConnected", x, self.weights(*(size, 5)[:: 1 if "CK" in orders else -1]) / 2, orders=orders
        )

    def binary(self, func, a, b):
        return self.node("Binary", a, b, func=func)

    def bounded(self, x):
        """Return values between 0 and 1, which every function but acosh takes."""
        return self.node("Activation", x, func="sigmoid")

    def softmax(self, x, orders="N+C"):
        return self.node("Softmax", x, orders=orders, axis=0)

    def reduce(self, x, letters, keepdims, func="mean"):
        return self.node("Reduce", x, func=func, axes=list(map(self.axis, letters)), keepdims=keepdims)

    def channels(self, low=-1.0):
        return self.weights(C, low=low).reshape((C, 1, 1) if self.layout == NCHW else C)

    def sliced(self, x, begin, end, strides=None, **masks):
        masks = {"begin_mask": 1, "end_mask": 1, "shrink_axis_mask": 0, **masks}
        bounds = (begin, end, strides or [1] * len(begin))
        return self.node("StridedSlice", x, *(self.arranged(b) if len(b) == 4 else b for b in bounds), **masks)

    def moved(self, x, *permutation):
        return self.node("Transpose", x, permutation=[0, *permutation])

    def flat(self, x):
        return self.node("Reshape", x, [-1, H * W * C])


GRAPHS = {}


def add(name, draw, layouts=(PLANAR,)):
    GRAPHS.update({f"{name}-{layout}": (draw, layout) for layout in layouts})


def unary(d, func):
    x = d.bounded(d.image())
    return d.node("Unary", d.binary("add", x, np.float32([1.5])) if func == "acosh" else x, func=func)


def batch_norm(d):
    statistics = d.weights(C), d.weights(C), d.weights(C), d.weights(C, low=0.1)
    return d.node("BatchNorm", d.image(), *statistics, orders=d.order, epsilon=0.05)


def computed_reshape(d):
    x = d.image()
    batch = d.sliced(d.node("Shape", x), [0], [1], begin_mask=0, end_mask=0, shrink_axis_mask=1)
    return d.dense(d.node("Reshape", x, d.node("Stack", batch, np.array(H * W * C, np.int32), axis=0)), H * W * C)


def computed_size(d):
    x = d.image()
    height = d.sliced(d.node("Shape", x), [1], [2], begin_mask=0, end_mask=0, shrink_axis_mask=1)
    return d.node("Reshape", x, d.node("Stack", np.array(N, np.int32), height, np.array(-1, np.int32), axis=0))


def gather(d, op, x, indices, **fields):
    return d.node(op, x, indices, indices_dtype=np.dtype("int32"), params_dtype=np.dtype("float32"), **fields)


def concat(d, axis):
    x = d.image()
    return d.node("Concat", x, d.bounded(x), axis=axis)


def gate(d, keepdims):
    x = d.image()
    means = d.reduce(x, "hw", keepdims)
    return d.binary("mul", x, means if keepdims else d.node("Reshape", means, d.arranged([-1, 1, 1, C])))


def detector(d):
    """Wire the stock plugins as NVIDIA's SSD sample did, with a FlattenConcat_TRT from before it had fields."""
    d.meta.descriptors.add(id="custom", version=1)
    x, boxes, scores = d.image(), [], []
    for size, anchors in ((3, 3), (2, 4)):
        features = d.node("Pool", x, orders=d.order, func="avg", kernel=[H - size + 1, W - size + 1], strides=[1, 1])
        for heads, row in ((boxes, [1, 4]), (scores, [3])):
            head = d.binary("mul", d.conv(features, (1, 1, C, anchors * row[-1])), np.float32([20]))
            heads.append(d.node("Reshape", head, [-1, size * size * anchors, *row]))
    grid = {"aspectRatios": [1.0, 2.0, 0.5], "variance": [0.1, 0.1, 0.2, 0.2], "featureMapShapes": [3, 2]}
    priors = d.plugin("GridAnchor_TRT", np.float32([1, 1]), numLayers=2, minSize=0.2, maxSize=0.95, **grid)
    locations = d.node("Squeeze", d.plugin("FlattenConcat_TRT", *boxes), axes=[2])
    fields = {"numClasses": 3, "shareLocation": 1, "isNormalized": 1, "backgroundLabelId": 0, "confSigmoid": 1}
    fields |= {"varianceEncodedInTarget": 0, "confidenceThreshold": 0.6, "nmsThreshold": 0.3, "inputOrder": [0, 2, 1]}
    operands = locations, d.node("Concat", priors, axis=2), d.plugin("FlattenConcat_TRT", *scores)
    return d.plugin("NMS_TRT", *operands, name="NMS", topK=12, keepTopK=10, **fields)


SAME = {"implicit_padding": "same"}
add("conv", lambda d: d.conv(d.raw(), (*d.pair(1, 2, 3), C, 5)), ALL)
add("conv_same", lambda d: d.conv(d.raw(), (*d.pair(2, 3), C, 5), **SAME), (PLANAR, NCHW))
add("conv_same_strided", lambda d: d.conv(d.raw(), (3, 2, C, 5), strides=d.pair(2, 3), **SAME))
add("conv_padded", lambda d: d.conv(d.raw(), (3, 3, C, 5), padding=d.pair(1, 2)))
add("conv_dilated", lambda d: d.conv(d.raw(), (2, 3, C, 5), dilation=[3, 2], padding=[1, 2]))
add("conv_dilated_same", lambda d: d.conv(d.raw(), (2, 3, C, 5), dilation=[3, 2], **SAME))
add("depthwise", lambda d: d.conv(d.raw(), (3, 2, C, 1), number_groups=C, **SAME))
add("depthwise_multiplied", lambda d: d.conv(d.raw(), (3, 2, C, 2), number_groups=C))
add("deconv", lambda d: d.deconv(d.pair(2, 3), [2, 2], False), (PLANAR, NCHW))
add("deconv_same", lambda d: d.deconv([3, 4], [2, 2], True))
add("deconv_same_odd_size", lambda d: d.deconv([3, 3], [2, 2], True, -1))
add("deconv_spare_rows", lambda d: d.deconv([3, 3], [2, 2], False, 1))
for func in ("max", "avg"):
    add(f"pool_{func}", lambda d, f=func: d.pool(f, d.pair(2, 3), d.pair(1, 2)), (PLANAR, NCHW))
    add(f"pool_{func}_same", lambda d, f=func: d.pool(f, [3, 2], [2, 2], **SAME))
    add(f"pool_{func}_padded", lambda d, f=func: d.pool(f, [3, 3], [2, 2], padding=[1, 1]))
add("batch_norm", batch_norm, ALL)
add("lrn", lambda d: d.node("LRN", d.image(), orders="NC+", window_size=1, alpha=0.7, beta=0.75, k=1.5))
add("lrn_wide", lambda d: d.node("LRN", d.image(), orders="NC+", window_size=3, alpha=0.7, beta=0.75, k=1.5))
add("lrn_even", lambda d: d.node("LRN", d.image(), orders="NC+", window_size=2, alpha=0.7, beta=0.75, k=1.5))
add("identity", lambda d: d.node("Identity", d.image()))
add("leaky_relu", lambda d: d.node("LeakyRelu", d.image(), alpha=0.3))
for func in ACTIVATIONS:
    add(func, lambda d, f=func: d.node("Activation", d.binary("mul", d.image(), np.float32([9])), func=f))
for func in UNARY:
    add(func, lambda d, f=func: unary(d, f))
for func in BINARY:
    add(f"{func}_tensors", lambda d, f=func: d.binary(f, d.bounded(x := d.image()), d.bounded(d.conv(x))))
    add(f"{func}_constant", lambda d, f=func: d.binary(f, d.bounded(d.image()), d.channels(0.3)))
    add(f"{func}_constant_first", lambda d, f=func: d.binary(f, d.channels(0.3), d.bounded(d.image())))
add("add_whole_image_conv", lambda d: d.conv(d.binary("add", d.image(), d.weights(H, W, C))))
add("add_bias", lambda d: d.binary("add", d.image(), d.channels()), (NHWC, NCHW))
add("add_scalar", lambda d: d.binary("add", d.image(), d.weights()))
add("add_whole_image", lambda d: d.binary("add", d.image(), d.weights(*d.arranged([1, H, W, C]))), (PLANAR, NCHW))
add("add_along_width", lambda d: d.binary("add", d.image(), d.weights(W, 1)))
add("add_before_conv", lambda d: d.conv(d.binary("add", d.raw(), d.channels())), ALL)
add("add_two_inputs", lambda d: d.binary("add", d.image(), d.raw("other")), ALL)
add("no_layer_with_an_order", lambda d: d.bounded(d.raw()), (NHWC, NCHW))
for orders in ("NC CK", "NC KC"):
    add(f"dense_{orders[3:]}", lambda d, o=orders: d.dense(d.vector(9), 9, o))
add("dense_bias", lambda d: d.binary("add", d.dense(d.vector(9), 9), d.weights(5)))
add("dense_transposed_data", lambda d: d.dense(d.vector(9), N, "CN CK"))
add("reshape_dense", lambda d: d.dense(d.flat(d.image()), H * W * C), ALL)
add("reshape_input_dense", lambda d: d.dense(d.flat(d.raw()), H * W * C), ALL)
add("flatten_dense", lambda d: d.dense(d.node("Flatten", d.image()), H * W * C), ALL)
add("flatten_input_dense", lambda d: d.dense(d.node("Flatten", d.raw()), H * W * C), ALL)
add("flatten", lambda d: d.node("Flatten", d.image()), (PLANAR, NCHW))
add("flatten_activation_dense", lambda d: d.dense(d.bounded(d.node("Flatten", d.image())), H * W * C))
add("flatten_pooled", lambda d: d.node("Flatten", d.pool("max", [H, W], [1, 1])))
add("flatten_softmax_pooled", lambda d: d.softmax(d.node("Flatten", d.pool("max", [H, W], [1, 1]))))
add("reshape_flat", lambda d: d.flat(d.image()), (PLANAR, NCHW))
add("reshape_rank3", lambda d: d.node("Reshape", d.image(), [-1, H * W, C]))
add("reshape_with_zero", lambda d: d.node("Reshape", d.image(), [0, 0, -1, 2]))
add("reshape_conv", lambda d: d.conv(d.node("Reshape", d.image(), d.arranged([-1, W, H, C]))), (PLANAR, NCHW))
add("reshape_vector_conv", lambda d: d.conv(d.node("Reshape", d.vector(H * W * C), [-1, H, W, C])))
add("reshape_bias", lambda d: d.binary("add", d.node("Reshape", d.image(), [-1, W, H, C]), d.channels()))
add("reshape_computed", computed_reshape)
add("reshape_computed_size", computed_size)
add("softmax_dense", lambda d: d.softmax(d.dense(d.vector(9), 9)))
add("softmax_vector", lambda d: d.softmax(d.vector(9)))
add("softmax_image", lambda d: d.softmax(d.image()), ALL)
add("softmax_channels_first", lambda d: d.softmax(d.image(), "NC+"), (PLANAR, NCHW))
add("softmax_with_axis", lambda d: d.node("Softmax", d.image(), orders="N+C", axis=3))
add("softmax_reshaped_mean", lambda d: d.softmax(d.node("Reshape", d.reduce(d.image(), "hw", True), [-1, C])))
add("softmax_after_layers", lambda d: d.softmax(d.dense(d.reduce(d.image(), "hw", False), C)))
add("softmax_rank3", lambda d: d.softmax(d.node("Reshape", d.image(), [-1, H * W, C])))
add("softmax_rank4", lambda d: d.softmax(d.node("Reshape", d.image(), [-1, W, H, C])))
add("softmax_flat", lambda d: d.softmax(d.flat(d.image())))
add("softmax_flatten", lambda d: d.softmax(d.node("Flatten", d.image())))
add("softmax_pooled", lambda d: d.softmax(d.node("Squeeze", d.pool("avg", [H, W], [1, 1]), axes=[1, 2])))
for keepdims, suffix in ((True, "kept"), (False, "dropped")):
    for letters in ("hw", "h", "c"):
        add(f"reduce_{letters}_{suffix}", lambda d, a=letters, k=keepdims: d.reduce(d.image(), a, k), (PLANAR, NCHW))
    add(f"softmax_mean_{suffix}", lambda d, k=keepdims: d.softmax(d.reduce(d.image(), "hw", k)), (PLANAR, NCHW))
    add(f"gate_{suffix}", lambda d, k=keepdims: gate(d, k))
add("softmax_mean_old_file", lambda d: d.softmax(d.node("Reduce", d.image(), func="mean", axes=[1, 2])))
for func in ("sum", "prod", "max", "min"):
    add(f"reduce_{func}", lambda d, f=func: d.reduce(d.image(), "w", True, f))
add("gate_conv", lambda d: d.conv(gate(d, True)))
add("gate_reduce", lambda d: d.reduce(gate(d, True), "hw", False))
add("reduce_input", lambda d: d.reduce(d.raw(), "hw", False), (NHWC, NCHW))
add(
    "reduce_dropped_twice",
    lambda d: d.node("Reduce", d.reduce(d.image(), "h", False), func="max", axes=[1], keepdims=False),
)
add("reduce_argmax", lambda d: d.node("ArgMax", d.reduce(d.image(), "hw", False), axis=1))
add("reduce_batch", lambda d: d.reduce(d.image(), "n", True))
add("reduce_negative_axis", lambda d: d.node("Reduce", d.image(), func="sum", axes=[-1], keepdims=True))
add("reduce_dense", lambda d: d.dense(d.reduce(d.image(), "hw", False), C), (PLANAR, NCHW))
add("reduce_conv", lambda d: d.conv(d.reduce(d.image(), "hw", True)))
add("reduce_after_dense", lambda d: d.node("Reduce", d.dense(d.vector(9), 9), func="sum", axes=[1], keepdims=True))
for axis in (1, 2, 3, -1):
    add(f"concat_{axis}", lambda d, a=axis: concat(d, a), (PLANAR, NCHW))
add("concat_dense", lambda d: d.node("Concat", x := d.dense(d.vector(9), 9), d.bounded(x), axis=1))
add(
    "concat_reshaped",
    lambda d: d.node("Concat", x := d.node("Reshape", d.image(), [-1, H * W, C]), d.bounded(x), axis=1),
)
add("concat_input", lambda d: d.node("Concat", x := d.raw(), d.conv(x), axis=3), (PLANAR, NHWC))
add("transpose_to_nchw", lambda d: d.moved(d.image(), 3, 1, 2))
add("transpose_to_nhwc", lambda d: d.moved(d.image(), 2, 3, 1), (NCHW,))
add("transpose_image", lambda d: d.moved(d.image(), 2, 1, 3))
add("transpose_conv", lambda d: d.conv(d.moved(d.image(), 2, 1, 3), (2, 3, C, 5)))
add("transpose_reshape", lambda d: d.flat(d.moved(d.image(), 3, 1, 2)))
add("transpose_rank3", lambda d: d.moved(d.node("Reshape", d.image(), [-1, H * W, C]), 2, 1))
add("pad", lambda d: d.node("Pad", d.image(), d.arranged([[0, 0], d.pair(0, 1, 2), d.pair(1, 3), [0, 0]])), ALL)
add("pad_input", lambda d: d.conv(d.node("Pad", d.raw(), [[0, 0], [0, 1], [2, 1], [0, 0]])), (PLANAR, NHWC))
add("pad_conv", lambda d: d.conv(d.node("Pad", d.image(), [[0, 0], [0, 1], [2, 1], [0, 0]])))
add("pad_scaled_input", lambda d: d.conv(d.node("Pad", d.bounded(d.raw()), [[0, 0], [0, 1], [0, 1], [0, 0]])))
add("pad_channels", lambda d: d.node("Pad", d.image(), [[0, 0], [0, 0], [0, 0], [1, 2]]))
add("slice", lambda d: d.sliced(d.image(), [0, 1, 2, 1], [0, 4, 6, 3]), (PLANAR, NCHW))
add("slice_conv", lambda d: d.conv(d.sliced(d.image(), [0, 1, 2, 0], [0, 4, 6, C])))
add("slice_input", lambda d: d.sliced(d.raw(), [0, 1, 2, 1], [0, 4, 6, 3]), (NHWC,))
add("slice_strided", lambda d: d.sliced(d.image(), [0, 0, 1, 0], [0, 5, 6, 4], [1, 2, 3, 1]), (NCHW,))
add("slice_negative", lambda d: d.sliced(d.image(), [0, -4, 1, 0], [0, -1, -2, 4]), (NCHW,))
add("slice_masked", lambda d: d.sliced(d.image(), [0, 2, 1, 1], [0, 4, 5, 2], begin_mask=3, end_mask=9), (NCHW,))
add("slice_shrunk", lambda d: d.sliced(d.image(), [0, 2, 0, 0], [0, 3, W, C], shrink_axis_mask=2))
add("slice_dense", lambda d: d.sliced(d.dense(d.vector(9), 9), [0, 1], [0, 4]))
add("squeeze", lambda d: d.node("Squeeze", d.pool("max", [H, 1], [1, 1]), axes=[1]))
add("squeeze_dense", lambda d: d.dense(d.node("Squeeze", d.pool("avg", [H, W], [1, 1]), axes=[1, 2]), C))
for axis in (1, 2, -1):
    add(f"expand_dims_{axis}", lambda d, a=axis: d.node("ExpandDims", d.bounded(d.vector(W, C)), axis=a))
add("expand_dims_conv", lambda d: d.conv(d.node("ExpandDims", d.vector(W, C), axis=1), (1, 3, C, 5)))
add("stack", lambda d: d.node("Stack", x := d.vector(9), d.bounded(x), axis=1))
add("gather", lambda d: gather(d, "Gather", d.weights(5, 5), d.indices(3, 5), validate_indices=True))
add("gather_table", lambda d: gather(d, "GatherV2", d.weights(9, 5), d.indices(3, 9), axis=0))
for axis in (1, 2):
    add(f"gather_{axis}", lambda d, a=axis: gather(d, "GatherV2", d.bounded(d.vector(H, W, C)), [2, 0], axis=a))
for op in ("ArgMax", "ArgMin"):
    add(op.lower(), lambda d, o=op: d.node(o, d.image(), axis=d.axis("c")), (PLANAR, NCHW))
add("detector", detector)
add("argmax_dense", lambda d: d.node("ArgMax", d.dense(d.vector(9), 9), axis=1))


def draw(name, seed=0):
    """Return a graph's bytes, its inputs, and the order to register them in."""
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if name in drawn_plugins.GRAPHS:
        return drawn_plugins.drawn(drawn_plugins.GRAPHS[name], rng)
    function, layout = GRAPHS[name]
    drawing = Drawing(layout, rng)
    return bytes(drawing.finish(function(drawing))), drawing.fed, "NHWC" if layout == NHWC else "NCHW"


def read(content, feed, order):
    graph = read_uff(content)
    for name in (name for name, array in feed.items() if array.ndim == 4):
        graph.nodes[name].fields[REGISTERED_ORDER] = order
    return UffModel(graph, Options(inputs={name: array.shape for name, array in feed.items()}), Log())


def record(path, content, feed, order):
    """Write NAME.uff, and NAME.npz with its inputs and the reader's results."""
    model = read(content, feed, order)
    results, (first, *others) = model.reference().run(feed), (node for node in model.order if node.op != "Input")
    is_alone = not others and first.op.startswith("_")
    plugin = {"op": first.op[1:], "fields": {key: first.fields[key] for key in sorted(first.plugin_fields)}}
    plugin["inputs"] = [edge.node for edge in first.inputs]
    names = json.dumps({"order": order, "inputs": list(feed), "outputs": list(results), "plugin": is_alone and plugin})
    path.with_suffix(".uff").write_bytes(content)
    np.savez_compressed(path.with_suffix(".npz"), *feed.values(), *results.values(), names=names)


def main(folder, seed=0, prefix=""):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in (name for name in (*GRAPHS, *drawn_plugins.GRAPHS) if name.startswith(prefix)):
        record(Path(folder, name), *draw(name, int(seed)))


if __name__ == "__main__":
    main(*sys.argv[1:])
