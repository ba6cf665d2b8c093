"""The one table of ops that are converted here rather than by tf2onnx."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

if TYPE_CHECKING:
    from migrate.frontends.tensorflow.graph import TfGraph, TfNode
    from rewrites.ir.builder import Builder

Lowering: TypeAlias = Callable[..., Any]
"""Takes an `Op` and the node's inputs, and gives the node's output or a sequence of them."""
F = TypeVar("F", bound=Lowering)


class Op:
    """The TensorFlow node that is being converted. `op["strides"]` is an attribute, with TensorFlow's default."""

    def __init__(
        self, node: TfNode, builder: Builder, remark: Callable[[str], None], graph: TfGraph | None = None
    ) -> None:
        self.name, self.type = node.name, node.op
        self.node, self.b, self.remark, self.graph = node, builder, remark, graph

    def __getitem__(self, attribute: str) -> Any:
        return self.node.attrs[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.node.attrs.get(attribute, default)

    def dtype(self, output: int = 0) -> np.dtype[Any]:
        """Return the NumPy type that carries an output."""
        return carrier(self.node.output_types[output])


def carrier(dtype: Any) -> np.dtype[Any]:
    """Return the NumPy type for a TensorFlow type: integer codes for a quantised one, and float32 for bfloat16."""
    return np.dtype(
        "float32" if dtype.name == "bfloat16" else dtype.name[1:] if dtype.is_quantized else dtype.as_numpy_dtype
    )


@dataclass(frozen=True)
class Entry:
    lower: Lowering
    limits: str = ""
    any_input: bool = False
    """It also takes what is not a plain tensor: lists, tables, complex numbers, strings."""
    cheap: bool = False
    """On constants it is quicker than asking TensorFlow."""


REGISTERED: dict[str, Entry] = {}


def lowers(ops: str, limits: str = "", *, any_input: bool = False, cheap: bool = False) -> Callable[[F], F]:
    """Register a function as the lowering of these space-separated ops. `limits` goes into docs/ops.md."""

    def register(function: F) -> F:
        for name in ops.split():
            assert name not in REGISTERED, f"{name} has two lowerings"
            REGISTERED[name] = Entry(function, limits, any_input, cheap)
        return function

    return register
