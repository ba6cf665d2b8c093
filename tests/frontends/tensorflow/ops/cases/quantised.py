import numpy as np

from migrate.frontends.tensorflow.library import tf, v1
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import draws

RANGES = ((-3.0, 3.0), (0.0, 6.0), (-0.7, 2.3), (0.4, 1.9), (-2.5, -0.3))


def _codes(c, shape, ends=None):
    """An input quantised as TensorFlow 1's graph transforms do it."""
    low, high = ends or c.pick(*RANGES[:3])
    return tuple(raw("QuantizeV2", c.tensor(shape, low=low, high=high), low, high, tf.quint8, mode="MIN_FIRST"))


def _floats(c, codes, low, high, step):
    c.tolerance = step
    if codes.dtype == tf.qint32:
        codes, low, high = raw("QuantizeDownAndShrinkRange", codes, low, high, tf.quint8)
    return raw("Dequantize", codes, low, high, mode="MIN_FIRST")


@draws("FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel")
def fake(c, op):
    x, attrs = (
        c.tensor([*c.shape(0, 3), 2], low=-4, high=7),
        {"num_bits": c.pick(8, 2, 4, 16), "narrow_range": c.flag()},
    )
    low, high = np.array([c.pick(*RANGES), c.pick(*RANGES)], "float32").T if "PerChannel" in op else c.pick(*RANGES)
    c.tolerance = 6 / (2 ** attrs["num_bits"] - 2)
    return raw(op, x, low, high, **attrs)


@draws("QuantizeAndDequantize QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4")
def there_and_back(c, op):
    bits, signed = c.pick(8, 4), c.flag()
    x, c.tolerance = c.tensor([*c.shape(1, 2), 2], low=-4 if signed else 0, high=4), 12 / (2**bits - 2)
    attrs, (low, high) = {"signed_input": signed, "range_given": c.flag()}, c.pick(*RANGES[:3]) if signed else RANGES[1]
    if op == "QuantizeAndDequantize":
        attrs = {key: v1.AttrValue(b=value) for key, value in attrs.items()}
        attrs.update(num_bits=v1.AttrValue(i=bits), input_min=v1.AttrValue(f=low), input_max=v1.AttrValue(f=high))
        return c.unlisted(op, [x], [tf.float32], attrs, producer=21)
    attrs.update(narrow_range=c.flag(), axis=c.pick(-1, len(x.shape) - 1))
    ends = [low, high] if attrs["axis"] == -1 else [[low, low / 2], [high, high / 3]]
    if op.endswith("3"):
        return raw(op, x, *ends, bits, **attrs)
    return raw(op, x, *ends, num_bits=bits, round_mode=c.pick("HALF_TO_EVEN", "HALF_UP"), **attrs)


@draws("QuantizeV2 Dequantize")
def schemes(c, op):
    dtype, mode = c.pick(tf.quint8, tf.qint8, tf.quint16, tf.qint16), c.pick("MIN_COMBINED", "MIN_FIRST", "SCALED")
    x, (low, high) = c.tensor([*c.shape(1, 2), 2], low=-4, high=7), c.pick(*RANGES[:3])
    attrs = {
        "mode": mode,
        "narrow_range": c.flag(),
        "axis": -1 if mode == "MIN_FIRST" else c.pick(-1, len(x.shape) - 1),
    }
    ends = [low, high] if attrs["axis"] == -1 else [[low, low / 2], [high, high / 3]]
    codes, low, high = raw("QuantizeV2", x, *ends, dtype, **attrs)
    c.tolerance = 12 / 254
    return raw("Dequantize", codes, low, high, **attrs), low, high


@draws("QuantizedMatMul QuantizedConv2D QuantizedMul QuantizedAdd QuantizedBiasAdd Requantize RequantizationRange")
def arithmetic(c, op):
    attrs, kind = {}, op if op.startswith("Quantized") else "QuantizedMatMul"
    if kind == "QuantizedConv2D":
        shapes = [c.size(1, 2), c.size(3), c.size(3), 2], [3, 2, 2, 3]
        attrs = {"strides": [1, *[c.integer(1, 2)] * 2, 1], "padding": c.pick("SAME", "VALID")}
    elif kind == "QuantizedMatMul":
        attrs = {"transpose_b": c.flag()}
        shapes = [c.size(3), 4], [4, 5][:: 1 - 2 * attrs["transpose_b"]]
    else:
        shapes, attrs = ([c.size(3), 5], [5]), {"out_type": tf.qint32} if "Bias" in kind else {}
    (a, *a_range), (b, *b_range) = (_codes(c, shape) for shape in shapes)
    wide = raw(kind, a, b, *a_range, *b_range, **attrs)
    narrow = raw("Requantize", *wide, *raw("RequantizationRange", *wide), tf.quint8)
    c.tolerance = 1.0
    return raw("Cast", raw("Bitcast", narrow[0], tf.uint8), tf.float32), narrow[2] - narrow[1]


@draws("QuantizeDownAndShrinkRange")
def shrink(c, op):
    (a, *a_range), (b, *b_range) = _codes(c, [c.size(3), 4]), _codes(c, [4, 5])
    narrow, c.tolerance = raw(op, *raw("QuantizedMatMul", a, b, *a_range, *b_range), tf.quint8), 1.0
    return raw("Cast", raw("Bitcast", narrow[0], tf.uint8), tf.float32), narrow[2] - narrow[1]


@draws("QuantizedRelu QuantizedRelu6 QuantizedMaxPool QuantizedAvgPool QuantizedReshape QuantizedResizeBilinear")
def on_codes(c, op):
    codes, *ends = _codes(c, [c.size(1, 2), c.size(3), c.size(3), 2], c.pick((-3.0, 9.0), (0.0, 4.0)))
    window = {"ksize": [1, 3, 2, 1], "strides": [1, *[c.integer(1, 2)] * 2, 1], "padding": c.pick("SAME", "VALID")}
    operands = {"QuantizedReshape": [[-1, 2]], "QuantizedResizeBilinear": [c.integers(2, 2, 9)]}.get(op, [])
    return _floats(c, *raw(op, codes, *operands, *ends, **(window if "Pool" in op else {})), 12 / 255)


@draws("QuantizedConcat")
def concat(c, op):
    rows = c.size()
    parts = [_codes(c, [rows, c.integer(1, 4)]) for _ in range(c.integer(2, 3))]
    return _floats(c, *raw(op, 1, *map(list, zip(*parts, strict=True))), 9 / 255)
