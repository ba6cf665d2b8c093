"""graphsurgeon's tensors and nodes, with what is known about them and operators that add nodes."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import DTypeLike
from onnx_graphsurgeon.util.misc import SynchronizedList

from rewrites.ir import kinds
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.sizes import Dim, Shape, Sym, is_static, may_be_empty, never_negative

END = 2**63 - 1
Attrs: TypeAlias = dict[str, Any]
Typed: TypeAlias = tuple[np.dtype[Any], Shape]


@dataclass(eq=False, frozen=True)
class Scope:
    """The main graph, or the body of a loop. A node lives in the innermost scope that it depends on."""

    parent: Scope | None = None
    depth: int = 0

    def encloses(self, other: Scope | None) -> bool:
        while other is not None and other is not self:
            other = other.parent
        return other is self


class BaseBuilder(ABC):
    """What tensors and shape rules need of a builder. `Builder` adds shape inference and constant folding to it."""

    opset: int
    root: Scope
    scope: Scope
    label: str
    ranges: dict[str, tuple[int, int]]

    @abstractmethod
    def constant(self, values: Any, dtype: DTypeLike | None = None) -> Value: ...
    @abstractmethod
    def unknown(self, signed: bool = False) -> Sym: ...
    @abstractmethod
    def dims(self, value: Value) -> list[Dim]: ...
    @abstractmethod
    def ops(self, op: str, inputs: Sequence[Value | None], attrs: Attrs, count: int) -> list[Value]: ...
    @abstractmethod
    def add_node(
        self, op: str, args: Sequence[Value | None], attrs: Attrs, typed: list[Typed], scope: Scope
    ) -> Node: ...
    @abstractmethod
    def loop(
        self, trips: Size | None, state: Sequence[Value], step: Step, start: Value | None = None
    ) -> list[Value]: ...

    def scalar(self, size: Size) -> Value:
        return size.cast(np.int64).reshape([]) if isinstance(size, Value) else self.constant(size, np.int64)

    def vector(self, sizes: Sizes) -> Value:
        """Return an int64 vector from numbers and integer scalars."""
        if isinstance(sizes, Value):
            return sizes.cast(np.int64)
        listed = list(sizes)
        if not any(isinstance(size, Value) for size in listed):
            return self.constant(listed, np.int64)
        return self.concat([self.scalar(size).unsqueeze(0) for size in listed])

    def concat(self, values: Sequence[Value], axis: int = 0) -> Value:
        return self.op("Concat", *values, axis=axis % max(values[0].rank, 1))

    def stack(self, values: Sequence[Value], axis: int = 0) -> Value:
        return self.concat([value.unsqueeze(axis) for value in values], axis)

    def full(self, sizes: Sizes, value: Any, dtype: DTypeLike) -> Value:
        return self.constant(value, dtype).expand(sizes)

    def arange(self, stop: Size) -> Value:
        return self.op("Range", self.scalar(0), self.scalar(stop), self.scalar(1))

    def op(self, op: str, *inputs: Value | None, **attrs: Any) -> Value:
        return self.ops(op, inputs, attrs, 1)[0]

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        """Nest the loops that are added meanwhile in this scope."""
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer


def _binary(op: str) -> Callable[[Value, Any], Value]:
    return lambda x, other: x.apply(op, x.like(other))


def _reflected(function: Callable[[Value, Value], Value]) -> Callable[[Value, Any], Value]:
    return lambda x, other: function(x.like(other), x)


class Value:
    """A tensor. Its type and rank are always known; `==` is identity, and `eq` compares elements."""

    __array_priority__ = 100  # An array on the left defers to the operators below.
    __array_ufunc__ = None
    __eq__ = object.__eq__
    __ne__ = object.__ne__
    __hash__ = object.__hash__

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    inputs: list[Node]
    outputs: list[Node]
    builder: BaseBuilder
    scope: Scope
    const: np.ndarray | None = None
    known: np.ndarray | None = None
    """The elements of a small integer tensor, as sizes."""
    from_data: bool = False
    """The elements depend on the inputs' elements, and not only on their shapes."""
    sized_by_data: bool = False
    unbounded: bool = False
    """The elements are integers that follow an input's, so they may have any value of their type."""
    stored: frozenset[tuple[int, int]] | None = None
    """For a folded constant, the identity and the size of each large constant that it comes from."""

    def __bool__(self) -> bool:
        raise TypeError(f"the value of {self.name!r} is not known while the graph is built")

    @property
    def label(self) -> str:
        """Return the name of the original model's node that this tensor comes from."""
        return self.name.partition("#")[0]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def static(self) -> bool:
        return is_static(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "iub"

    @property
    def node(self) -> Node | None:
        return self.inputs[0] if self.inputs else None

    @property
    def used_once(self) -> bool:
        return len({id(node) for node in self.outputs if node.op != "Shape"}) <= 1

    @property
    def never_negative(self) -> bool:
        if self.const is not None:
            return bool((self.const >= 0).all())
        return self.known is not None and all(map(never_negative, self.known.flat))

    def made_by(self, *ops: str) -> Node | None:
        return self.inputs[0] if self.inputs and self.inputs[0].op in ops else None

    def array(self, what: str = "an operand") -> np.ndarray:
        """Return the elements, which the caller cannot do without."""
        if self.const is None:
            raise UnsupportedError(f"{what} must be constant, and is computed at run time")
        return self.const

    def ints(self, what: str = "an operand") -> list[int]:
        return [int(element) for element in self.array(what).flat]

    def fixed(self, axis: int, what: str = "a size") -> int:
        """Return the size of an axis, which the caller cannot do without."""
        size = self.shape[axis]
        if not isinstance(size, int):
            raise UnsupportedError(f"{what} must be fixed, and varies at run time")
        return size

    def size(self, axis: int) -> Size:
        """Return the size of an axis: a number where it is fixed, else an int64 scalar."""
        size = self.shape[axis]
        return size if isinstance(size, int) else self.apply("Shape").gather(axis % self.rank)

    @property
    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def items(self) -> list[Size]:
        """Return the elements of a short integer tensor, as numbers where they are fixed."""
        if self.const is not None:
            return list(self.ints())
        flat = self.cast(np.int64).reshape([-1])
        parts = [flat.gather(index) for index in range(flat.fixed(0, "the length of a shape"))]
        return [part if part.const is None else int(part.const) for part in parts]

    def apply(self, op: str, *others: Any, **attrs: Any) -> Value:
        return self.builder.op(op, self, *others, **attrs)

    def like(self, value: Any) -> Value:
        """Return a number or array as a constant of this tensor's type."""
        return value if isinstance(value, Value) else self.builder.constant(value, self.dtype)

    __add__ = __radd__ = _binary("Add")
    __mul__ = __rmul__ = _binary("Mul")
    __sub__ = _binary("Sub")
    __truediv__ = _binary("Div")
    __mod__ = _binary("Mod")  # Of integers, with the divisor's sign.
    __matmul__ = _binary("MatMul")
    __lt__ = _binary("Less")
    __gt__ = _binary("Greater")
    __le__ = _binary("LessOrEqual")
    __ge__ = _binary("GreaterOrEqual")
    __and__ = _binary("And")
    __or__ = _binary("Or")
    eq = _binary("Equal")
    minimum = _binary("Min")
    maximum = _binary("Max")
    __rsub__ = _reflected(operator.sub)
    __rtruediv__ = _reflected(operator.truediv)
    __rfloordiv__ = _reflected(operator.floordiv)
    __rmod__ = _reflected(operator.mod)
    __rmatmul__ = _reflected(operator.matmul)

    def __floordiv__(self, other: Any) -> Value:
        other = self.like(other)
        if self.is_float:
            return (self / other).apply("Floor")
        return self / other if self.never_negative and other.never_negative else (self - self % other) / other

    def __neg__(self) -> Value:
        return self.apply("Neg")

    def __abs__(self) -> Value:
        return self.apply("Abs")

    def __invert__(self) -> Value:
        return self.apply("Not")

    def clip(self, low: Any, high: Any) -> Value:
        return self.maximum(low).minimum(high)

    def where(self, chosen: Any, otherwise: Any) -> Value:
        """Choose by this boolean tensor. Plain integers on both sides give int64."""
        typed = next((v for v in (chosen, otherwise) if isinstance(v, Value)), None)
        if typed is None:
            typed = self.builder.constant(chosen, np.float32 if isinstance(chosen, float) else None)
        return self.apply("Where", typed.like(chosen), typed.like(otherwise))

    def cast(self, dtype: DTypeLike) -> Value:
        return self.apply("Cast", to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, sizes: Sizes) -> Value:
        """Reshape as NumPy does: a 0 is a size of 0."""
        target = self.builder.vector(sizes)
        elements = target.const if target.const is not None else target.known
        if elements is not None and any(map(may_be_empty, elements.tolist())):
            return self.apply("Reshape", target, allowzero=1)
        return self.apply("Reshape", target)

    def expand(self, sizes: Sizes) -> Value:
        return self.apply("Expand", self.builder.vector(sizes))

    def transpose(self, perm: Iterable[int]) -> Value:
        return self.apply("Transpose", perm=[int(axis) % self.rank for axis in perm]) if self.rank else self

    def move_axis(self, source: int, target: int) -> Value:
        order = [axis for axis in range(self.rank) if axis != source % self.rank]
        order.insert(target % self.rank, source % self.rank)
        return self.transpose(order)

    def unsqueeze(self, *axes: int) -> Value:
        rank = self.rank + len(axes)
        return self.apply("Unsqueeze", self.builder.vector(sorted(a % rank for a in axes))) if axes else self

    def squeeze(self, *axes: int) -> Value:
        return self.apply("Squeeze", self.builder.vector(sorted(a % self.rank for a in axes))) if axes else self

    def with_rank(self, rank: int) -> Value:
        """Add the leading axes that broadcasting would add."""
        return self.unsqueeze(*range(rank - self.rank))

    def along(self, axis: int, rank: int) -> Value:
        """Place this vector on one axis of a tensor of the given rank."""
        return self.unsqueeze(*(other for other in range(rank) if other != axis % rank))

    def gather(self, indices: Any, axis: int = 0) -> Value:
        indices = indices if isinstance(indices, Value) else self.builder.constant(indices, np.int64)
        return self.apply("Gather", indices, axis=axis % self.rank)

    def slice(self, axis: int, start: Size = 0, stop: Size = END, step: int = 1) -> Value:
        return self.apply("Slice", *(self.builder.vector([part]) for part in (start, stop, axis % self.rank, step)))

    def split(self, sizes: Sizes, axis: int) -> list[Value]:
        lengths = self.builder.vector(sizes)
        return self.builder.ops("Split", [self, lengths], {"axis": axis % self.rank}, lengths.fixed(0))

    def pad(self, amounts: Sequence[Sequence[Size]], value: Any = 0) -> Value:
        """Pad with a value. `amounts` holds a (before, after) pair for each axis."""
        pads = self.builder.vector([pair[side] for side in (0, 1) for pair in amounts])
        fill = self.like(value)
        return self.apply("Pad", pads) if fill.const is not None and fill.const == 0 else self.apply("Pad", pads, fill)

    def pad_axis(self, axis: int, before: Size, after: Size, value: Any = 0) -> Value:
        return self.pad([(before, after) if a == axis % self.rank else (0, 0) for a in range(self.rank)], value)

    def reduce(self, op: str, axes: int | Iterable[int] | None = None, keep: bool = False) -> Value:
        """Reduce over these axes. `op` is "Sum", "Max", "Mean" or another suffix of ONNX's Reduce ops."""
        chosen = range(self.rank) if axes is None else [axes] if isinstance(axes, int) else axes
        listed = sorted({int(axis) % self.rank for axis in chosen})
        if not listed:
            return self
        if op == "Sum" or self.builder.opset >= 18:
            return self.apply(f"Reduce{op}", self.builder.vector(listed), keepdims=int(keep))
        return self.apply(f"Reduce{op}", axes=listed, keepdims=int(keep))

    def any(self, axes: int | Iterable[int] | None = None, keep: bool = False) -> Value:
        return self.cast(np.int32).reduce("Max", axes, keep) > 0

    def cumsum(self, axis: int = 0, **attrs: int) -> Value:
        return self.apply("CumSum", self.builder.constant(axis % self.rank), **attrs)

    def top_k(self, k: Size, axis: int = -1) -> list[Value]:
        return self.builder.ops("TopK", [self, self.builder.vector([k])], {"axis": axis % self.rank}, 2)


def _edges(owner: Value | Node, inputs: Sequence[Value] = (), outputs: Sequence[Value] = ()) -> Attrs:
    """Return the two lists that link a tensor or a node to the others.

    The classes below fill in what graphsurgeon's constructors would. Those go through a `__setattr__` in Python, which
    takes a third of the time of building a graph.
    """
    return {"inputs": SynchronizedList(owner, "outputs", inputs), "outputs": SynchronizedList(owner, "inputs", outputs)}


class Variable(Value, gs.Variable):
    def __init__(self, builder: BaseBuilder, name: str, dtype: DTypeLike, shape: Shape, scope: Scope) -> None:
        self.__dict__.update(_edges(self), name=name, dtype=np.dtype(dtype), shape=tuple(shape), type="tensor_type")
        self.__dict__.update(builder=builder, scope=scope)


class Constant(Value, gs.Constant):
    """The array may be shared with other graphs: never write to it."""

    def __init__(self, builder: BaseBuilder, name: str, values: np.ndarray) -> None:
        self.__dict__.update(_edges(self), name=name, _values=values, data_location=None, _export_dtype=None)
        self.__dict__.update(builder=builder, scope=builder.root, const=values)


class Node(gs.Node):
    __eq__ = object.__eq__
    __ne__ = object.__ne__
    __hash__ = object.__hash__

    op: str
    attrs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    dead: bool = False

    def __init__(self, op: str, name: str, attrs: Attrs, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.__dict__.update(_edges(self, inputs, outputs), op=op, name=name, attrs=attrs, domain=None)

    @property
    def x(self) -> Value:
        return self.inputs[0]

    @property
    def y(self) -> Value:
        return self.outputs[0]

    @property
    def args(self) -> list[Value | None]:
        """Return the inputs, with None for an optional one that is left out."""
        return [value if value.name else None for value in self.inputs]

    def arg(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) and self.inputs[index].name else None

    def other(self, value: Value) -> Value:
        """Return the other operand of a binary op."""
        return self.inputs[1] if self.inputs[0] is value else self.inputs[0]

    def apply_to(self, inputs: Sequence[Value | None], **changed: Any) -> list[Value]:
        """Apply the same op to other inputs, in their graph, and return its outputs."""
        builder = next((x for x in inputs if x is not None), self.y).builder
        return builder.ops(self.op, inputs, {**self.attrs, **changed}, len(self.outputs))

    def apply_along(self, x: Value, axes: list[int]) -> Value:
        """Apply this reduction, Squeeze or Unsqueeze to other axes of another tensor."""
        if self.op in kinds.REDUCTIONS:
            return x.reduce(self.op.removeprefix("Reduce"), axes, bool(self.attrs.get("keepdims", 1)))
        return x.squeeze(*axes) if self.op == "Squeeze" else x.unsqueeze(*axes)

    @property
    def operands(self) -> list[Value]:
        """Return the inputs that the result's elements come from. Those after them are options, such as axes."""
        return self.inputs[:] if self.op in kinds.BROADCASTING or self.op == "Concat" else self.inputs[:1]

    @property
    def has_constant_options(self) -> bool:
        return all(x is None or x.const is not None for x in self.args[len(self.operands) :])

    @property
    def axis(self) -> int:
        return int(self.attrs.get("axis", kinds.DEFAULT_AXIS.get(self.op, 0))) % self.x.rank

    @property
    def axes(self) -> list[int] | None:
        """Return the sorted axes of a reduction, Squeeze or Unsqueeze; None if they are computed at run time."""
        given = self.arg(1)
        if given is not None and given.const is None:
            return None
        listed = self.attrs.get("axes", []) if given is None else given.ints()
        if not listed and self.op == "Squeeze":
            return [axis for axis, size in enumerate(self.x.shape) if size == 1]
        if not listed and self.op.startswith("Reduce") and not self.attrs.get("noop_with_empty_axes"):
            return list(range(self.x.rank))
        return sorted(axis % max(self.x.rank, self.y.rank) for axis in listed)


Size: TypeAlias = int | Value
Sizes: TypeAlias = Value | Iterable[Size]
Step: TypeAlias = Callable[[Value, list[Value]], tuple[Value | None, list[Value], list[Value]]]
"""Takes a loop's counter and state. Returns whether to go on (or None), the next state, and the results to stack."""


def fixed_size(size: Size) -> Size:
    """Return a size as a number, if it turned out to be constant."""
    return int(size.const) if isinstance(size, Value) and size.const is not None else size


def larger(a: Size, b: Size) -> Size:
    return fixed_size(a.maximum(b) if isinstance(a, Value) else b.maximum(a) if isinstance(b, Value) else max(a, b))


def smaller(a: Size, b: Size) -> Size:
    return fixed_size(a.minimum(b) if isinstance(a, Value) else b.minimum(a) if isinstance(b, Value) else min(a, b))


def count(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)
