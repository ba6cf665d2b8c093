"""Families of ONNX ops that behave alike."""

UNARY = frozenset(
    "Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish "
    "Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus "
    "Softsign Sqrt Tan Tanh ThresholdedRelu".split()
)
COMPARISONS = frozenset("Equal Greater GreaterOrEqual Less LessOrEqual".split())
BROADCASTING = COMPARISONS | frozenset("Add And Clip Div Max Mean Min Mod Mul Or PRelu Pow Sub Sum Where Xor".split())
ELEMENTWISE = UNARY | BROADCASTING
REDUCTIONS = frozenset(f"Reduce{kind}" for kind in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split())
RESHAPES = frozenset("Flatten Reshape Squeeze Unsqueeze".split())
MOVES = RESHAPES | frozenset("Concat Expand Gather Identity Slice Split Tile Transpose".split())
"""Ops that only rearrange the elements of their first input (of all inputs, for Concat)."""
IMAGE_OPS = frozenset("AveragePool Conv ConvTranspose DepthToSpace MaxPool Resize SpaceToDepth".split())
"""Ops on channels-first images, each of which they treat by itself."""
DEFAULT_AXIS = {"LogSoftmax": -1, "Softmax": -1, "TopK": -1}
"""The ops whose `axis` attribute has a default other than 0."""
RANDOM = frozenset("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split())
SIZED_BY_DATA = frozenset("Compress NonMaxSuppression NonZero SelectBoxes Unique".split())
PRIVATE = frozenset(["Detect", "SelectBoxes", "Suppress"])
"""Ops of this package alone, which `legalise` expands: suppression as NMS_TRT and as TensorFlow do it."""
PLUGINS = frozenset(["BatchedNMSDynamic_TRT"])
"""TensorRT's stock plugins. The attribute `function` holds the same in standard ops."""
SIZE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
"""For each op, the inputs whose elements decide the shape of its output."""
