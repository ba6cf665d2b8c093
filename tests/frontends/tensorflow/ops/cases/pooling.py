from migrate.frontends.tensorflow.library import tf
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.cases.convolution import Window
from tests.frontends.tensorflow.ops.drawing import draws


@draws("MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D")
def pool(c, op):
    w = Window(c, 3 if "3D" in op else 2, dilates=False, explicit=op == "MaxPool")
    if "explicit_paddings" in w.attrs:
        limits = [k - 1 for k in w.laid(1, w.kernel, 1) for _ in range(2)]
        w.attrs["explicit_paddings"] = list(map(min, w.attrs["explicit_paddings"], limits))
    dtype = c.pick("float32", "float32", "int32", "uint8") if op in ("MaxPool", "MaxPoolV2") else "float32"
    return raw(op, c.tensor(w.shape(c.integer(1, 3)), dtype, -50, 20), ksize=w.laid(1, w.kernel, 1), **w.attrs)


@draws("MaxPool")
def across_channels(c, op):
    group = c.integer(2, 3)
    x = c.tensor([c.size(), c.size(), c.size(), group * c.integer(1, 3)])
    return raw(op, x, ksize=[1, 1, 1, group], strides=[1, 1, 1, group], padding=c.pick("SAME", "VALID"))


@draws("MaxPoolWithArgmax")
def with_indices(c, op):
    w = Window(c, 2, dilates=False, layouts=False)
    x = c.tensor(w.shape(c.integer(1, 3)), coarse=c.flag())
    return list(raw(op, x, ksize=[1, *w.kernel, 1], include_batch_in_index=c.flag(), **w.attrs))


@draws("MaxPoolGrad MaxPoolGradV2 AvgPoolGrad MaxPoolGradWithArgmax")
def unpool(c, op):
    w = Window(c, 2, dilates=False, layouts=False)
    x, attrs = c.tensor(w.shape(c.integer(1, 3)), coarse=c.flag()), {"ksize": [1, *w.kernel, 1], **w.attrs}
    if op == "MaxPoolGradWithArgmax":
        attrs["include_batch_in_index"] = c.flag()
        y, places = raw("MaxPoolWithArgmax", x, **attrs)
        return raw(op, x, tf.sin(y), places, **attrs)
    y = raw("MaxPool", x, **attrs)
    return raw(op, tf.shape(x), y, **attrs) if op == "AvgPoolGrad" else raw(op, x, y, tf.sin(y), **attrs)


@draws("Dilation2D")
def dilation(c, op):
    w = Window(c, 2, "with strides", layouts=False)
    return raw(op, c.tensor(w.shape(2)), c.operand([*w.kernel, 2]), rates=[1, *w.rates, 1], **w.attrs)


@draws("ExtractImagePatches ExtractVolumePatches")
def patches(c, op):
    flat = "Image" in op
    w = Window(c, 2 if flat else 3, flat and "with strides", layouts=False)
    attrs = {"ksizes": [1, *w.kernel, 1], **w.attrs, **({"rates": [1, *w.rates, 1]} if flat else {})}
    return raw(op, c.tensor(w.shape(c.size(1, 3)), c.pick("float32", "int32")), **attrs)
