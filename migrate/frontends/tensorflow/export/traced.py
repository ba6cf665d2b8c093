"""What a TensorFlow tensor can be during tracing, besides a plain `Value`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.graph import TfNode
from migrate.frontends.tensorflow.library import plain_array
from rewrites.ir.builder import Builder
from rewrites.ir.values import Value


@dataclass(frozen=True)
class Failure:
    node: str
    op: str
    reason: str
    bad_shapes: bool = False


@dataclass(frozen=True)
class Failed:
    """Depends on nodes that could not be converted. That is an error only if an output needs it."""

    failures: tuple[Failure, ...]


def failed_at(node: TfNode, reason: str, bad_shapes: bool = False) -> Failed:
    return Failed((Failure(node.name, node.op, reason, bad_shapes),))


DEAD = object()
"""Stands for a tensor in the branch of a Switch that is not taken."""


@dataclass(frozen=True, eq=False)
class Strings:
    """Constant strings. Only TensorFlow's folding can consume them."""

    array: np.ndarray


@dataclass(frozen=True, eq=False)
class Complex:
    real: Value
    imag: Value


@dataclass(frozen=True, eq=False)
class Table:
    keys: np.ndarray
    values: np.ndarray


def from_array(b: Builder, array: np.ndarray) -> Value | Strings | Complex:
    array = plain_array(array)
    if array.dtype.kind in "OSU":
        return Strings(array)
    if array.dtype.kind == "c":
        return Complex(b.constant(array.real), b.constant(array.imag))
    return b.constant(array)


def to_array(traced: Any) -> np.ndarray | None:
    """Return the elements, if they are constant."""
    if isinstance(traced, Complex) and traced.real.const is not None and traced.imag.const is not None:
        return traced.real.const + 1j * traced.imag.const
    return traced.const if isinstance(traced, Value) else traced.array if isinstance(traced, Strings) else None


def merge_failures(traced: Any) -> Failed | None:
    failed = list({id(item): item for item in traced if isinstance(item, Failed)}.values())
    if len(failed) < 2:
        return next(iter(failed), None)
    merged = tuple(dict.fromkeys(failure for item in failed for failure in item.failures))
    return next((item for item in failed if len(item.failures) == len(merged)), Failed(merged))
