"""Add ops to a graph one at a time, inferring shapes, folding constants and sharing equal nodes on the way."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import DTypeLike

from rewrites.ir import fold, kinds
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.infer import broadcast, broadcast_parts, infer
from rewrites.ir.sizes import Dim, Shape, Sym, is_static, product
from rewrites.ir.values import Attrs, BaseBuilder, Constant, Node, Scope, Size, Step, Typed, Value, Variable

OPSET = 17
SMALL = 64
"""Tensors up to this many elements are treated as possible shapes."""
LARGEST_GROWTH = 1 << 20
"""Folding may make a constant this many elements larger than the constants that it comes from."""
LARGEST_TOTAL_GROWTH = 1 << 24
"""The same for a whole chain of folds, each of which could double the size."""
TOO_MANY = 2**31
"""TensorRT has no tensor with this many elements."""
NEVER_FOLDED = kinds.RANDOM | kinds.PRIVATE | kinds.PLUGINS | {"QuantizeLinear", "DequantizeLinear"}
SMALL_RESULTS = frozenset("ArgMax ArgMin NonMaxSuppression NonZero OneHot Range SelectBoxes Shape Sign Size".split())


class Builder(BaseBuilder):
    """A graph under construction. It consists of whatever its outputs reach: see `Graph`."""

    def __init__(self, opset: int = OPSET) -> None:
        self.opset = opset
        self.root = self.scope = Scope()
        self.inputs: list[Value] = []
        self.label = "node"
        """What new tensors are named after."""
        self.in_order = True
        """Nodes are being added from inputs to outputs, so any existing tensor may be reused without making a cycle."""
        self.made = 0
        """How many nodes have been added."""
        self.ranges: dict[str, tuple[int, int]] = {}
        """The least and the largest value of each open size of the inputs, where they are known."""
        self.origins: WeakValueDictionary[str, Value] = WeakValueDictionary()
        """The tensor in whose shape or elements each unknown first stands."""
        self.oversized: list[tuple[str, Shape]] = []
        """The label and the shape of each fixed tensor with too many elements, even if nothing comes to read it."""
        self._numbers = itertools.count()
        self._constants: dict[Hashable, Value] = {}
        self._nodes: dict[Hashable, Node] = {}
        self._by_elements: dict[Hashable, Value] = {}
        self._size_sources: dict[Sym, tuple[Value, int]] = {}

    def input(self, name: str, dtype: DTypeLike, shape: Iterable[int | str]) -> Value:
        value = self.variable(dtype, tuple(Sym(str(s)) if isinstance(s, str) else int(s) for s in shape), self.root)
        value.name, value.from_data = name, True
        value.unbounded = value.dtype.kind in "iu" and value.dtype.itemsize >= 4
        self.inputs.append(value)
        return value

    def variable(self, dtype: DTypeLike, shape: Shape, scope: Scope) -> Value:
        value = Variable(self, f"{self.label}#{next(self._numbers)}", dtype, shape, scope)
        for axis, size in enumerate(shape):
            if isinstance(size, Sym):
                self._size_sources.setdefault(size, (value, axis))
                self.origins.setdefault(size, value)
        if is_static(shape) and int(product(shape)) >= TOO_MANY:
            self.oversized.append((self.label, shape))
        return value

    def constant(self, values: Any, dtype: DTypeLike | None = None) -> Value:
        with np.errstate(over="ignore"):
            array = np.asarray(values, dtype)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= SMALL else id(array)
        if key not in self._constants:
            made = Constant(self, f"{self.label}#{next(self._numbers)}", array)
            if array.size > SMALL:  # Held only by its users, so that replaced weights are freed.
                return made
            self._constants[key] = made
        return self._constants[key]

    def nodes(self) -> list[Node]:
        """List the nodes that `ops` has made, whether or not anything reads them."""
        return list(self._nodes.values())

    def unknown(self, signed: bool = False) -> Sym:
        return Sym(f"{'?' * signed}_{next(self._numbers)}")

    def elements(self, value: Value) -> np.ndarray | None:
        """Return the elements of a small integer tensor as sizes, with new unknowns where nothing is known."""
        if value.known is None and value.dtype.kind == "i" and is_small(value.shape):
            if value.const is not None:
                value.known = value.const.astype(object)
            else:
                fresh = [self.unknown(signed=True) for _ in range(int(product(value.shape)))]
                self.origins.update(dict.fromkeys(fresh, value))
                value.known = np.array(fresh, object).reshape([int(size) for size in value.shape])
                self._by_elements.setdefault(_elements_key(value.dtype, value.known), value)
        return value.known

    def dims(self, value: Value) -> list[Dim]:
        if value.const is not None:
            return list(value.ints())
        elements = self.elements(value)
        if elements is None:
            raise UnsupportedError("the length of a shape is not known before run time")
        return list(elements.flat)

    def ops(self, op: str, inputs: Sequence[Value | None], attrs: Attrs, count: int) -> list[Value]:
        """Return the outputs of an op. They may be constants, or tensors that already exist."""
        args = list(inputs)
        while args and args[-1] is None:
            args.pop()
        given = [x for x in args if x is not None]
        if op == "Transpose" and "perm" not in attrs:
            attrs = {"perm": list(range(given[0].rank))[::-1]}
        if op == "Concat":
            args[:] = given = [x for x in given if x.rank and x.shape[attrs["axis"]] != 0] or given[:1]
        key = (op, tuple(map(id, args)), tuple((k, _hashable(v)) for k, v in sorted(attrs.items())), count)
        twin = self._nodes.get(key)
        if twin is not None and not twin.dead and twin.args == args:
            return list(twin.outputs)

        typed = infer(self, op, args, attrs, count)
        if count == 1 and given and (same := _unchanged_input(op, args, attrs, typed[0])) is not None:
            return [same]
        if (folded := self._fold(op, args, attrs, typed)) is not None:
            return folded
        known = None
        if all(dtype.kind in "ib" and is_small(shape) for dtype, shape in typed) and given:
            known = fold.on_sizes(op, args, attrs, typed)
        if known is not None and all(is_static(array.flat) for array in known):
            return [self.constant(array.astype(dtype)) for array, (dtype, _) in zip(known, typed, strict=True)]
        scope = max((x.scope for x in given), key=lambda s: s.depth, default=self.root)
        if known and count == 1 and (same := self._same_sizes(op, given, known[0], typed[0], scope)) is not None:
            return [same]

        node = self.add_node(op, args, attrs, typed, scope)
        for value, array in zip(node.outputs, known or (), strict=False):
            if value.dtype.kind == "i":
                value.known = array
                self._by_elements.setdefault(_elements_key(value.dtype, array), value)
        if op not in kinds.RANDOM:
            self._nodes[key] = node
        return list(node.outputs)

    def add_node(self, op: str, args: Sequence[Value | None], attrs: Attrs, typed: list[Typed], scope: Scope) -> Node:
        """Add a node exactly as given."""
        self.made += 1
        given = [x for x in args if x is not None]
        by_data = is_sized_by_data(op, args) or any(x.sized_by_data for x in given)
        from_data = by_data or op in kinds.RANDOM or (op not in ("Shape", "Size") and any(x.from_data for x in given))
        outputs = [self.variable(dtype, shape, scope) for dtype, shape in typed]
        for value in outputs:
            vars(value).update(from_data=from_data, sized_by_data=by_data and not value.static)
        outputs[0].unbounded = from_data and outputs[0].dtype.kind in "iu" and _is_unbounded(op, given)
        inputs = [Variable(self, "", np.float32, (), self.root) if x is None else x for x in args]
        return Node(op, outputs[0].name, dict(attrs), inputs, outputs)

    def named(self, value: Value, name: str) -> Value:
        """Return a tensor of its own with this name, which no simplification removes."""
        result = self.add_node("Identity", [value], {}, [(value.dtype, value.shape)], value.scope).y
        result.name, result.known = name, value.known
        return result

    def loop(self, trips: Size | None, state: Sequence[Value], step: Step, start: Value | None = None) -> list[Value]:
        """Add a Loop, and return its final state followed by its stacked results."""
        outer = self.scope
        steps_vary = trips is None or (isinstance(trips, Value) and trips.from_data)
        given_sizes = {size for x in self.inputs for size in x.shape if isinstance(size, Sym)}
        loose: set[tuple[int, int]] = set()  # (entry, axis) where the data changes the size of the state

        def shape(entry: int) -> Shape:
            return tuple(self.unknown() if (entry, a) in loose else size for a, size in enumerate(state[entry].shape))

        while True:
            scope = Scope(outer, outer.depth + 1)
            counter, going = self.variable(np.int64, (), scope), self.variable(bool, (), scope)
            counter.known, counter.from_data = np.array(self.unknown(), object), True
            carried = [self.variable(value.dtype, shape(entry), scope) for entry, value in enumerate(state)]
            for inner, first in zip(carried, state, strict=True):
                inner.from_data, inner.sized_by_data = True, first.sized_by_data or inner.shape != first.shape
                inner.unbounded = first.unbounded
            with self.inside(scope):
                go_on, following, stacked = step(counter, carried)
            changed = {
                (entry, axis)
                for entry, (before, after) in enumerate(zip(carried, following, strict=True))
                for axis, (a, b) in enumerate(zip(before.shape, after.shape, strict=False))
                if a != b
                and not (a in broadcast_parts(b) and {*broadcast_parts(b)} <= {a, *given_sizes})
                and (after.sized_by_data or (steps_vary and isinstance(b - a, int)))
            }
            if changed <= loose:
                break
            loose |= changed  # The step took those sizes for granted, so it is traced again.
        for entry, (before, after) in enumerate(zip(carried, following, strict=True)):
            sizes = enumerate(zip(before.shape, after.shape, strict=True))
            changes = (a - b for axis, (a, b) in sizes if (entry, axis) not in loose)
            if before.rank != after.rank or any(isinstance(change, int) and change for change in changes):
                raise UnsupportedError("the state of a loop changes its shape, and the number of steps is not fixed")
        results = [going if go_on is None else go_on, *following, *stacked]
        ends = [self.add_node("Identity", [v], {}, [(v.dtype, v.shape)], scope).y for v in results]
        body = gs.Graph(name=f"body#{next(self._numbers)}", inputs=[counter, going, *carried], outputs=ends)
        limit = None if trips is None else self.scalar(trips)
        length = self.unknown() if limit is None or go_on is not None else self.dims(limit)[0]
        typed = [(v.dtype, shape(i)) for i, v in enumerate(state)] + [(v.dtype, (length, *v.shape)) for v in stacked]
        first_test = self.constant(True) if start is None else start
        node = self.add_node("Loop", [limit, first_test, *state], {"body": body}, typed, outer)
        for index, value in enumerate(node.outputs):
            value.from_data, value.unbounded = True, results[1 + index].unbounded
            ragged = index >= len(state) and (limit is None or limit.from_data or go_on is not None)
            value.sized_by_data = ragged or results[1 + index].sized_by_data or any(i == index for i, _ in loose)
        return list(node.outputs)

    def forget(self) -> None:
        """Drop what refers to nodes that may have left the graph."""
        self._nodes.clear()
        self._by_elements.clear()
        self._size_sources = {size: at for size, at in self._size_sources.items() if at[0] in self.inputs}

    def _fold(self, op: str, args: Sequence[Value | None], attrs: Attrs, typed: list[Typed]) -> list[Value] | None:
        if op in NEVER_FOLDED:
            return None
        if all(0 in shape and is_static(shape) for _, shape in typed):
            return [self.constant(np.zeros([int(size) for size in shape], dtype)) for dtype, shape in typed]
        if any(x is not None and x.const is None for x in args) or op in ("Shape", "Size"):
            return None
        data = [None if x is None else x.const for x in args]
        stored = frozenset().union(*(_stored(x) for x in args if x is not None))
        largest = min(
            LARGEST_GROWTH + sum(array.size for array in data if array is not None),
            LARGEST_TOTAL_GROWTH + sum(size for _, size in stored),
        )
        if any(isinstance(size := product(shape), int) and size > largest for _, shape in typed):
            return None
        if op in kinds.SIZE_INPUTS and not all(is_static(shape) for _, shape in typed):
            return None  # Nothing says how large the result would be.
        arrays = fold.on_constants(op, data, attrs, typed, self.opset)
        if arrays is None:
            return None
        results = [self.constant(array) for array in arrays]
        for value in results:
            value.stored = stored if value.array().size > SMALL else None
        return results

    def _same_sizes(self, op: str, given: list[Value], known: np.ndarray, typed: Typed, scope: Scope) -> Value | None:
        """Return a tensor that is known to hold the same sizes, read from where those sizes first appear."""
        equal = self._by_elements.get(_elements_key(typed[0], known)) if self.in_order else None
        if equal is not None and equal.scope.encloses(scope):
            return equal
        if op not in ("Gather", "Slice") or known.size != 1 or known.flat[0] not in self._size_sources:
            return None
        source, axis = self._size_sources[known.flat[0]]
        if not source.scope.encloses(scope) or not (self.in_order or source in self.inputs):
            return None
        shape = source.apply("Shape")
        if given[0] is shape:
            return None
        return shape.gather(np.full(known.shape, axis)).cast(typed[0])


def is_small(shape: Shape) -> bool:
    return is_static(shape) and int(product(shape)) <= SMALL


def is_sized_by_data(op: str, inputs: Sequence[Any]) -> bool:
    deciding = (0,) if op == "Loop" else kinds.SIZE_INPUTS.get(op, ())
    sizes = (x for i, x in enumerate(inputs) if i in deciding)
    return op in kinds.SIZED_BY_DATA or any(isinstance(x, Value) and x.from_data for x in sizes)


def _stored(value: Value) -> frozenset[tuple[int, int]]:
    if value.stored is not None:
        return value.stored
    array = value.array()
    return frozenset([(id(array), array.size)] if array.size > SMALL else [])


def _is_unbounded(op: str, given: Sequence[Value]) -> bool:
    """Return whether the integers that an op makes of data may be as large as their type allows."""
    if op in SMALL_RESULTS:
        return False

    def is_large(x: Value) -> bool:
        return x.const is not None and x.dtype.kind in "iu" and int(x.const.max(initial=0)) > 2**24

    if op == "Mod" and given[1].const is not None:
        return is_large(given[1])
    is_index_after_first = op.startswith("Gather") or op in kinds.SIZE_INPUTS
    operands = given[:1] if is_index_after_first else given
    return any(x.unbounded or (op in ("Add", "Sub", "Mul", "Gather") and is_large(x)) for x in operands)


def _hashable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.tobytes()
    return tuple(value) if isinstance(value, list) else value


def _elements_key(dtype: np.dtype[Any], known: np.ndarray) -> Hashable:
    return dtype, known.shape, tuple(known.flat)


def _unchanged_input(op: str, args: Sequence[Any], attrs: Attrs, typed: Typed) -> Value | None:
    """Return the input that an op hands on as it is, if there is one."""
    if op in ("Add", "Mul", "And", "Or", "Sub", "Div"):
        neutral = int(op in ("Mul", "And", "Div"))
        for x, c in [args, args[::-1]][: 1 if op in ("Sub", "Div") else 2]:
            if c.const is None or x.shape != typed[1]:
                continue
            if (c.const.flat[:1] == neutral).all() and (c.const == neutral).all():  # The first test spares a scan.
                return x
        return None
    if op == "Where" and args[0].const is not None and (args[0].const.all() or not args[0].const.any()):
        chosen = args[1] if args[0].const.all() else args[2]
        return chosen if broadcast(args[0].shape, chosen.shape) == chosen.shape == typed[1] else None
    x = args[0]
    if (x.dtype, x.shape) != typed:
        return None
    if op == "Transpose":
        return x if attrs["perm"] == list(range(x.rank)) else None
    if op == "Pad":
        return x if args[1].const is not None and not args[1].const.any() else None
    if op == "Slice":
        return x if len(args) < 5 or (args[4].const is not None and (args[4].const > 0).all()) else None
    if op in ("Concat", "Max", "Min", "Sum"):
        return x if len(args) == 1 else None
    return x if op in kinds.RESHAPES or op in ("Cast", "Expand", "Identity", "Split", "Tile") else None
