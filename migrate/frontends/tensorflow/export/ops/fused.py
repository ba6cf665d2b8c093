"""The fused ops in graphs that were saved after TensorFlow's own optimiser ran."""

from __future__ import annotations

from migrate.frontends.tensorflow.export.ops.convolution import convolve
from migrate.frontends.tensorflow.export.ops.linalg import matmul
from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import Value


@lowers("_FusedConv2D _FusedMatMul", "With a bias or a batch norm, and an activation.")
def fused(op: Op, x: Value, w: Value, *arguments: Value) -> Value:
    y = (convolve if "Conv" in op.type else matmul)(op, x, w)
    vectors = [a.along(1 if op.get("data_format") == "NCHW" else -1, y.rank) for a in arguments if a.rank == 1]
    for step in op["fused_ops"]:
        if step == "BiasAdd":
            y += vectors[0]
        elif step == "FusedBatchNorm":
            scale, offset, mean, variance = vectors
            factor = scale / (variance + op["epsilon"]).apply("Sqrt")
            y = y * factor + (offset - mean * factor)
        elif step in ("Relu", "Elu", "Tanh", "Sigmoid"):
            y = y.apply(step)
        elif step == "Relu6":
            y = y.apply("Clip", y.like(0), y.like(6))
        elif step == "LeakyRelu":
            y = y.apply(step, alpha=op["leakyrelu_alpha"])
        else:
            raise UnsupportedError(f"its fused step {step} is not converted")
    return y
