from tests.frontends.tensorflow.ops.cases import raw
from tests.frontends.tensorflow.ops.drawing import draws


@draws("RGBToHSV HSVToRGB")
def spaces(c, op):
    return raw(op, c.tensor([*c.shape(0, 3), 3], low=0, high=1, coarse=op == "RGBToHSV" and c.flag()))


@draws("AdjustContrastv2 AdjustHue AdjustSaturation")
def adjust(c, op):
    x = c.tensor([*c.shape(2, 3), 3], low=0, high=c.pick(1, 255), coarse=c.flag())
    return raw(op, x, c.operand([], low=-0.9 if op == "AdjustHue" else 0, high=0.9 if op == "AdjustHue" else 2))
