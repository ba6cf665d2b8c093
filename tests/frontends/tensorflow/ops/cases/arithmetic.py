import numpy as np

from migrate.frontends.tensorflow.library import tf
from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import ANY_TYPE, INTEGERS, NUMBERS, draws

DOMAINS = {
    **dict.fromkeys(["Acos", "Asin", "Atanh", "Tan", "Erfinv"], (-0.99, 0.99)),
    **dict.fromkeys(["Log", "Sqrt", "Rsqrt", "Reciprocal", "Inv", "Lgamma", "Digamma"], (0.01, 30)),
    "Acosh": (1.01, 30),
    "Log1p": (-0.9, 5),
    "Ndtri": (0.001, 0.999),
}


def nonzero(values):
    return np.where(values == 0, 1, values)


def with_specials(values):
    values.flat[::3] = np.resize([np.nan, np.inf, -np.inf], values.flat[::3].shape)
    return values


@draws(
    "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Digamma Erf Erfinv Exp Inv Lgamma Log Log1p Ndtri Reciprocal Rsqrt Sin "
    "Sinh Sqrt Tan"
)
def smooth(c, op):
    return raw(op, c.tensor(c.shape(), c.pick("float32", "float32", "float64"), *DOMAINS.get(op, (-4, 4))))


@draws("Log1p Expm1")
def near_zero(c, op):
    reach = c.pick(1e-7, 1e-3, 0.02, 0.5)
    return raw(op, c.tensor(c.shape(), low=-reach, high=reach))


@draws("Erfc")
def tail(c, op):
    low = c.pick(-4, 0, 3, 6)
    return raw(op, c.tensor(c.shape(), low=low, high=low + 3))


@draws("Elu Selu Sigmoid Softplus Softsign Tanh LeakyRelu Relu Relu6")
def activation(c, op):
    reach = c.pick(8, 1, 200)
    dtype = c.pick("float32", "float16", *(INTEGERS if op.startswith("Relu") else ()))
    x = c.tensor([*c.shape(), 9], dtype, -reach, reach)
    return raw(op, x, **({"alpha": c.pick(0.2, 0.0, 1.5, -0.5)} if op == "LeakyRelu" else {}))


@draws("ReluGrad Relu6Grad LeakyReluGrad EluGrad SigmoidGrad TanhGrad")
def slope(c, op):
    shape = c.shape(1)
    return raw(op, c.tensor(shape, high=8, coarse=True), c.tensor(shape, high=8, coarse=True))


@draws("Ceil Floor Rint Round")
def rounding(c, op):
    return raw(op, c.tensor(c.shape(), coarse=c.flag()))


@draws("Abs Neg Sign Square")
def signed(c, op):
    return raw(op, c.tensor(c.shape(), c.pick(*NUMBERS), coarse=True))


@draws("IsInf IsNan IsFinite")
def special(c, op):
    return raw(op, c.tensor([*c.shape(), 9], c.pick("float32", "float16"), then=with_specials))


@draws("Add AddV2 Sub Mul Maximum Minimum SquaredDifference")
def binary(c, op):
    shape, dtype = c.shape(), c.pick(*NUMBERS, *(() if op in ("Add", "SquaredDifference") else ("uint8", "int16")))
    reach = 200 if dtype in ("uint8", "int16") else 9
    operands = [c.tensor(c.broadcastable(shape), dtype, -reach, reach), c.operand(shape, dtype, -reach, reach)]
    return raw(op, *operands[:: c.pick(1, -1)])


@draws("RealDiv Div TruncateDiv FloorDiv FloorMod Mod TruncateMod")
def division(c, op):
    shape, dtype = c.shape(), "float32" if op == "RealDiv" else c.pick(*NUMBERS)
    reach = 20 if dtype == "float32" else c.pick(20, np.iinfo(dtype).max)
    divisor = c.operand(c.broadcastable(shape), dtype, -5, 5, True, nonzero)
    return raw(op, c.tensor(shape, dtype, -reach, reach, True), divisor)


@draws("Pow")
def power(c, op):
    shape, kind = c.shape(), c.pick("positive", "whole", "integer")
    if kind == "integer":
        dtype = c.pick(*INTEGERS)
        return raw(op, c.tensor(shape, dtype, -9, 9), c.operand(c.broadcastable(shape), dtype, 0, 9))
    exponent = c.operand(c.broadcastable(shape), then=np.round if kind == "whole" else np.asarray)
    return raw(op, c.tensor(shape, low=0.1 if kind == "positive" else -3), exponent)


@draws("DivNoNan MulNoNan Xdivy Xlogy Xlog1py Atan2")
def with_zeros(c, op):
    shape = c.shape()
    second = c.operand(c.broadcastable(shape), low=0 if "log" in op else -2, coarse=True, then=lambda x: x + 0.0)
    return raw(op, c.tensor(shape, low=-1, high=1, coarse=True, then=lambda x: x + 0.0), second)


@draws("Equal NotEqual Less LessEqual Greater GreaterEqual")
def comparison(c, op):
    shape, dtype = c.shape(), c.pick(*NUMBERS, "uint8", *(["bool"] if op in ("Equal", "NotEqual") else []))
    base = np.iinfo(dtype).max - 9 if dtype in INTEGERS and c.flag() else 0  # Beyond what a float tells apart.
    x = c.tensor(shape, dtype, base - 1, base + 1, True)
    return raw(op, x, c.operand(c.broadcastable(shape), dtype, base - 1, base + 1, True))


@draws("ApproximateEqual")
def nearly(c, op):
    shape = c.shape()
    return raw(op, c.tensor(shape), c.operand(shape), tolerance=c.pick(0.5, 2.0))


@draws("LogicalAnd LogicalOr LogicalNot")
def logic(c, op):
    shape = c.shape()
    return raw(
        op, c.tensor(shape, "bool"), *([] if op == "LogicalNot" else [c.operand(c.broadcastable(shape), "bool")])
    )


@draws("BitwiseAnd BitwiseOr BitwiseXor Invert")
def bits(c, op):
    shape, dtype = c.shape(), c.pick("uint8", "int16", *INTEGERS)
    ends = np.iinfo(dtype).min, np.iinfo(dtype).max
    others = [] if op == "Invert" else [c.operand(c.broadcastable(shape), dtype, *c.pick(ends, (0, 255)))]
    return raw(op, c.tensor(shape, dtype, *ends), *others)


@draws("LeftShift RightShift")
def shift(c, op):
    shape, dtype = c.shape(), c.pick("uint8", *INTEGERS)
    return raw(op, c.tensor(shape, dtype, -200, 200), c.operand(c.broadcastable(shape), dtype, 0, 7))


@draws("Select SelectV2")
def select(c, op):
    shape, dtype = c.shape(), c.pick(*ANY_TYPE)
    sides = [shape if op == "Select" else c.broadcastable(shape) for _ in range(2)]
    mask = c.pick(shape, shape[:1], []) if op == "Select" else c.broadcastable(shape)
    chosen = c.tensor(sides[0], dtype, then=with_specials if dtype == "float32" else np.asarray)
    return raw(op, c.operand(mask, "bool"), chosen, c.operand(sides[1], dtype))


@draws("BiasAdd BiasAddV1")
def bias(c, op):
    first, size = op == "BiasAdd" and c.flag(), c.integer(2, 4)
    shape = [
        c.pick(size, c.size()) for _ in range(c.integer(2 + first, 5))
    ]  # Equal sizes hide a wrong axis from shape checks.
    shape[1 if first else -1] = size
    return raw(op, c.tensor(shape), c.operand([size]), **({"data_format": "NCHW"} if first else {}))


@draws("AddN AccumulateNV2")
def total(c, op):
    shape, dtype = c.shape() if op == "AddN" else [2, 3], c.pick(*NUMBERS)
    terms = [c.tensor(shape, dtype), *(c.operand(shape, dtype) for _ in range(c.integer(0, 3)))]
    return raw(op, terms) if op == "AddN" else raw(op, terms, shape)


@draws("ClipByValue")
def clip(c, op):
    shape, dtype = c.shape(), c.pick(*NUMBERS)
    return raw(op, c.tensor(shape, dtype), *(c.operand(c.pick(shape, []), dtype, *ends) for ends in ((-2, 0), (0, 2))))


@draws("LinSpace")
def steps(c, op):
    return raw(op, c.tensor([]), c.operand([]), tf.shape(c.tensor([c.size()]))[0])
