from hypothesis import reject

from migrate.frontends.tensorflow.library import tf, v1
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import draws


class Window:
    """The attributes of a sliding window, and the smallest input that they fit."""

    def __init__(self, c, n, dilates=True, explicit=False, square=False, layouts=True):
        self.c, self.first = c, layouts and c.flag()
        self.kernel = c.integers(n, 1, 4 if n < 3 else 3)
        self.strides = [c.integer(1, 3)] * n if square else c.integers(n, 1, 3)
        self.rates = [1] * n
        if dilates and c.flag():
            self.rates = c.integers(n, 1, 3)
            self.strides = self.strides if dilates == "with strides" else [1] * n
        spatial = "DHW"[-n:]
        self.attrs = {
            "strides": self.laid(1, self.strides, 1),
            "padding": c.pick("SAME", "VALID", *["EXPLICIT"] * explicit),
        }
        if layouts:
            self.attrs["data_format"] = f"NC{spatial}" if self.first else f"N{spatial}C"
        if self.attrs["padding"] == "EXPLICIT":
            amounts = [c.integers(2, 0, k - 1 if explicit == "below" else 3) for k in self.kernel]
            self.attrs["explicit_paddings"] = [side for pair in self.laid([0, 0], amounts, [0, 0]) for side in pair]

    def laid(self, batch, spatial, channels):
        return [batch, channels, *spatial] if self.first else [batch, *spatial, channels]

    def shape(self, channels, least_width=1):
        """TensorFlow's oneDNN kernels give zeros for some transposed convolutions that are one pixel wide."""
        same = self.attrs["padding"] == "SAME"
        least = [1 if same else (k - 1) * rate + 1 for k, rate in zip(self.kernel, self.rates, strict=True)]
        least[-1] = max(least[-1], least_width)
        return self.laid(self.c.size(1, 2), [self.c.size(low, low + 6) for low in least], channels)


def _convolution(c, op, grouped):
    n, depthwise = 3 if "3D" in op else 2, op.startswith("Depthwise")
    dilates = False if depthwise or (n == 3 and not grouped) else "with strides" if op == "Conv2D" else True
    w = Window(c, n, dilates, explicit=n == 2, square=depthwise)
    each, groups = c.integer(1, 3), c.integer(1, 3) if grouped and not depthwise else 1
    kernel = [*w.kernel, each, c.integer(1, 3) * groups]
    kernel = c.weights(*kernel) if n == 3 or c.integer(0, 3) < 3 else c.tensor(kernel)
    return (
        c.tensor(w.shape(each * groups, least_width=1 if grouped else 2)),
        kernel,
        {**w.attrs, "dilations": w.laid(1, w.rates, 1)},
    )


@draws("Conv2D Conv3D DepthwiseConv2dNative")
def forward(c, op):
    x, kernel, attrs = _convolution(c, op, True)
    try:
        y = raw(op, x, kernel, **attrs)
    except ValueError:  # TensorFlow's shape function swaps the dilations of a 3-D convolution.
        reject()
    return tf.nn.relu(tf.nn.bias_add(y, c.weights(y.shape[-1]))) if attrs["data_format"][1] != "C" else y


@draws("Conv")
def any_rank(c, op):
    w = Window(c, c.integer(2, 3), dilates=False, layouts=False)
    return raw(op, c.tensor(w.shape(2)), c.weights(*w.kernel, 2, 3), **w.attrs)


@draws("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
def transposed(c, op):
    like, kernel, attrs = _convolution(c, op, False)
    x = raw(op.partition("Backprop")[0], like, kernel, **attrs)
    sizes = like.shape.as_list() if like.shape.is_fully_defined() else tf.shape(like)
    return raw(op, sizes, kernel, x, **attrs)


@draws("SpaceToBatchND")
def atrous(c, op):
    n, padding = c.integer(1, 2), c.pick("SAME", "VALID")
    kernel, rates = c.integers(n, 1, 3), c.integers(n, 2, 3)
    x = c.tensor([c.size(1, 2), *(c.size(7, 12) for _ in range(n)), 2])
    weights = c.weights(*kernel, 2, 3)
    return v1.nn.with_space_to_batch(
        x, rates, padding, lambda x, _, pad: v1.nn.convolution(x, weights, pad), weights.shape
    )


@draws("FusedPadConv2D FusedResizeAndPadConv2D")
def fused(c, op):
    x, resizes = c.tensor([1, c.size(4, 7), c.size(4, 7), 2]), "Resize" in op
    amounts = [[0, 0], c.integers(2, 0, 2), c.integers(2, 0, 2), [0, 0]]
    attrs = {
        "mode": c.pick("REFLECT", "SYMMETRIC"),
        "strides": [1, *c.integers(2, 1, 2), 1],
        "padding": c.pick("SAME", "VALID"),
    }
    attrs.update({"resize_align_corners": c.flag()} if resizes else {})
    return raw(op, x, *[c.integers(2, 4, 9)] * resizes, amounts, c.weights(3, 2, 2, 3), **attrs)


@draws("_FusedConv2D _FusedMatMul")
def from_grappler(c, op):
    """Graphs that were saved after TensorFlow's optimiser ran, as TensorFlow.js's converter saves them."""
    steps = [
        c.pick("BiasAdd", *["FusedBatchNorm"] * ("Conv" in op)),
        *c.pick([], ["Relu"], ["Relu6"], ["Elu"], ["LeakyRelu"]),
    ]
    arguments = (
        [c.weights(3)] if steps[0] == "BiasAdd" else [c.weights(3), c.weights(3), c.weights(3), c.weights(3) + 2]
    )
    attrs = {
        "num_args": v1.AttrValue(i=len(arguments)),
        "fused_ops": v1.AttrValue(list={"s": [step.encode() for step in steps]}),
    }
    if "Conv" in op:
        inputs = [c.tensor([c.size(), c.size(3), c.size(3), 2]), c.weights(3, 2, 2, 3)]
        attrs["strides"] = v1.AttrValue(list={"i": [1, *c.integers(2, 1, 2), 1]})
        attrs["padding"] = v1.AttrValue(s=c.pick(b"SAME", b"VALID"))
        attrs["TArgs"] = v1.AttrValue(list={"type": [tf.float32.as_datatype_enum] * len(arguments)})
    else:
        inputs = [c.tensor([c.size(), 4]), c.weights(4, 3)]
    return c.unlisted(op, [*inputs, *arguments], [tf.float32], attrs)
