"""Compute a Lambda's formula. It can name its arguments, numbers, and functions that only compute on tensors."""

from __future__ import annotations

import ast
import importlib
import math
import numbers
import operator
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.library import get_symbol_from_name, tf
from migrate.frontends.tensorflow.readers.lambdas.formulas import OLD_DIVISION, dotted
from migrate.frontends.tensorflow.readers.lambdas.marshalled import UnreadableError
from migrate.frontends.tensorflow.safety.keras_files import TENSOR_FUNCTIONS

BACKEND = re.compile(r"(?:K|KB|(?:(?:tf|tensorflow)\.(?:python\.)?)?(?:keras\.|K\.)?backend)\.(\w+)")
TENSORFLOW = re.compile(r"(?:(?:K\.|(?:keras\.)?backend\.)?tf|ktf|tensorflow)\.([\w.]+)")
KERAS_OPS = re.compile(r"(?:keras\.)?ops\.([a-z]\w*)")
BACKEND_FUNCTIONS = frozenset(
    """abs all any argmax argmin batch_flatten cast cast_to_floatx clip concatenate constant cos cumprod cumsum dot elu
    epsilon equal exp expand_dims flatten floatx gather greater greater_equal hard_sigmoid int_shape l2_normalize less
    less_equal log logsumexp max maximum mean min minimum ndim not_equal one_hot ones_like permute_dimensions pow prod
    random_normal random_uniform relu repeat repeat_elements reshape reverse round shape sigmoid sign sin softmax
    softplus softsign sqrt square squeeze stack std stop_gradient sum tanh tile transpose var zeros_like""".split()
)
"""Those of Keras's backend whose meaning has stayed. `batch_dot` and `resize_images` have changed."""
CHANGED_IN_TENSORFLOW_2 = ("image.resize", "nn.dropout")
TENSOR_MEMBERS = ("shape", "dtype", "get_shape", "as_list")


def _old_divide(a: Any, b: Any) -> Any:
    is_whole = all(isinstance(x, numbers.Integral) or (tf.is_tensor(x) and x.dtype.is_integer) for x in (a, b))
    return a // b if is_whole else a / b


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and base.bit_length() * exponent > 256:
        raise OverflowError("a power of whole numbers is too large")
    return base**exponent


OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.MatMult: operator.matmul, ast.Pow: _power},
}
PLAIN = {
    **{function.__name__: function for function in (abs, float, int, len, sum)},
    **{f"math.{name}": getattr(math, name) for name in ("pi", "e", "sqrt", "log", "exp")},
    **{f"{m}.{name}": getattr(np, name) for m in ("np", "numpy") for name in "pi newaxis array sqrt float32".split()},
    OLD_DIVISION: _old_divide,
}
CONSTANTS = {
    **{name: getattr(tf, name) for name in "newaxis float16 float32 float64 int32 int64 uint8 bool".split()},
    **{
        f"image.ResizeMethod.{name}": getattr(tf.image.ResizeMethod, name)
        for name in ("BILINEAR", "NEAREST_NEIGHBOR", "BICUBIC", "AREA")
    },
}


def _of_tensorflow(name: str, keras: tuple[int, ...]) -> Any:
    """Return the function as the TensorFlow of that Keras had it, or None. Keras 2.2.4 and 2.3 ran on both."""
    old, new = get_symbol_from_name(f"compat.v1.{name}"), get_symbol_from_name(name)
    if name in CHANGED_IN_TENSORFLOW_2 and (2, 2, 4) <= keras < (2, 4):
        raise UnreadableError(f"tf.{name} differs between TensorFlow 1 and 2, and the file does not say which it used")
    function = (old or new) if keras < (2, 4) else (new or old)
    module = "" if "raw_ops" in name else getattr(function, "__module__", "")
    return function if TENSOR_FUNCTIONS.fullmatch(module) and not module.endswith("framework.ops") else None


def _look_up(name: str, keras: tuple[int, ...]) -> Any:
    if name in PLAIN:
        return PLAIN[name]
    if (found := BACKEND.fullmatch(name)) and found[1] in BACKEND_FUNCTIONS:
        return getattr(importlib.import_module("tf_keras").backend, found[1])
    if (found := TENSORFLOW.fullmatch(name)) and found[1] in CONSTANTS:
        return CONSTANTS[found[1]]
    if found and (function := _of_tensorflow(found[1], keras)):
        return function
    found = KERAS_OPS.fullmatch(name) if keras >= (3,) else None
    if found and callable(function := getattr(importlib.import_module("keras").ops, found[1], None)):
        return function
    raise UnreadableError(f"{name!r} is not in the file, and is no function that is known to only compute")


class Formula:
    """Each outside name is looked up as the formula is made, so that a call can reach nothing else."""

    def __init__(self, body: ast.expr, bound: Collection[str], own: Mapping[str, Any], keras: tuple[int, ...]) -> None:
        self.body = body
        self.outside: dict[ast.AST, Any] = {}
        pending: list[tuple[ast.AST, bool]] = [(body, False)]
        while pending:
            node, is_called = pending.pop()
            if (name := dotted(node)) is not None and name.partition(".")[0] not in bound:
                self.outside[node] = value = own[name] if name in own else _look_up(name, keras)
                if callable(value) and not is_called and value is not np.float32:
                    raise UnreadableError(f"it passes the function {name} on")
                continue
            if isinstance(node, ast.Attribute) and node.attr not in TENSOR_MEMBERS:
                raise UnreadableError(f"it uses the attribute {node.attr!r}")
            if is_called and not isinstance(node, ast.Attribute):
                raise UnreadableError("it calls a function that is not in the file")
            pending += [(child, child is getattr(node, "func", None)) for child in ast.iter_child_nodes(node)]

    def __call__(self, variables: Mapping[str, Any]) -> Any:
        known = dict(self.outside)

        def value(node: Any) -> Any:
            if node is not None and node not in known:
                known[node] = compute(node)
            return known.get(node)

        def compute(node: ast.AST) -> Any:
            match node:
                case ast.Constant():
                    return node.value
                case ast.Name():
                    return variables[node.id]
                case ast.Attribute():
                    return getattr(value(node.value), node.attr)
                case ast.Tuple() | ast.List():
                    return (tuple if isinstance(node, ast.Tuple) else list)(map(value, node.elts))
                case ast.Slice():
                    return slice(value(node.lower), value(node.upper), value(node.step))
                case ast.Subscript():
                    return value(node.value)[value(node.slice)]
                case ast.UnaryOp():
                    return -value(node.operand)
                case ast.BinOp():
                    return OPERATORS[type(node.op)](value(node.left), value(node.right))
            assert isinstance(node, ast.Call)
            return value(node.func)(*map(value, node.args), **{str(k.arg): value(k.value) for k in node.keywords})

        return value(self.body)
