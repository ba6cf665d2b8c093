"""Find the sizes at which a model's layers fit together, for the inputs that leave them open."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from migrate.errors import MigrateError
from migrate.frontends.model import Input, Model, UnconvertedError
from migrate.options import ShapeRange
from rewrites.ir import kinds
from rewrites.ir.builder import Builder
from rewrites.ir.graph import Graph
from rewrites.ir.sizes import Dim, Shape, Sym, product
from rewrites.ir.sweep import NotSweptError, Sweep
from rewrites.ir.values import Node

USUAL = (224, 256, 192, 512)
"""Guesses for a size that nothing fixes."""
USUAL_STEPS = 32
COMMON = (28, 32, 48, 64, 84, 96, 100, 128, 150, 224, 227, 256, 299, 300, 512)
"""The sides of well-known data sets and networks, which models use whether or not their strides divide them."""
SEARCHED = {1: range(1, 48_001), 2: range(1, 1025), 3: [*range(1, 129), *sorted(USUAL)]}
"""The sizes to try, by the number of open axes of an input."""
MOST_CANDIDATES = 8
WINDOWED = ("Conv", "MaxPool", "AveragePool")


@dataclass(frozen=True)
class Fit:
    shapes: list[tuple[int, ...]]
    """The likeliest first."""
    free: tuple[int, ...] = ()
    """The axes at which very different sizes work too, so that theirs are guesses."""
    is_clear: bool = False
    """The weights allow only the first shape, or no stride drops a row of this one square, and no other is common."""

    @property
    def is_guess(self) -> bool:
        return bool(self.free) or not self.is_clear


@dataclass(frozen=True)
class _Conditions:
    b: Builder
    equal: set[tuple[Dim, Dim]]
    positive: set[Sym]
    spatial: set[Dim]
    """The sizes along which a window slides. None of them is a batch."""
    strided: list[tuple[Dim, int]]
    """The lengths that a stride should divide."""

    def twins(self, size: Sym) -> list[Sym]:
        """Return the open sizes of other inputs that must equal this one."""
        gaps = {gap for a, b in self.equal for gap in (a - b, b - a)}
        others = (x for value in self.b.inputs if size not in value.shape for x in value.shape if isinstance(x, Sym))
        return [other for other in others if size - other in gaps]


def fit(model: Model) -> dict[str, Fit]:
    """Return shapes for all inputs that have none, or nothing if the model cannot be written with open sizes."""
    unsettled = [spec for spec in model.inputs if spec.given is None]
    if not unsettled:
        return {}
    ranks = [len(spec.declared) for spec in model.inputs if spec.declared]
    for rank in dict.fromkeys([*ranks, 4, 2, 3, 1, 0]) if any(spec.declared is None for spec in unsettled) else [0]:
        declared = {spec.name: [-1] * rank if spec.declared is None else spec.declared for spec in unsettled}
        if (conditions := _conditions(model, declared)) is None:
            continue
        shapes, points = {x.name: x.shape for x in conditions.b.inputs}, dict[Sym, int]()
        for spec in (spec for spec in model.inputs if spec.given and spec.name in shapes):
            points |= {s: n for s, n in zip(shapes[spec.name], spec.range.opt, strict=True) if isinstance(s, Sym)}
        wanted = [(spec, shapes[spec.name]) for spec in unsettled if spec.name in shapes]
        firsts = (shape[0] for _, shape in wanted if shape and shape[0] not in conditions.spatial)
        batches = {size: 1 for size in firsts if isinstance(size, Sym)}
        built_in = sorted({size for pair in conditions.equal for size in pair if isinstance(size, int)})
        shared = (points | dict.fromkeys(batches, size) for size in built_in if len(batches) > 1)
        for start in (points | batches, points, *itertools.islice(shared, MOST_CANDIDATES)):
            if (found := _search(conditions, wanted, start)) is not None:
                return found
    return {}


def _conditions(model: Model, declared: Mapping[str, list[int]]) -> _Conditions | None:
    """Export the model with open sizes, and collect what its ops need of them, as far as they convert."""
    opened = [spec for spec in model.inputs if spec.name in declared]
    try:
        for spec in opened:
            low, high = (tuple(end if size < 0 else size for size in declared[spec.name]) for end in USUAL[:2])
            spec.given = ShapeRange(low, low, high)
        exported = model.export()
        b, nodes = exported.builder, [n for n in Graph(exported.builder, exported.outputs).walk() if n.y.from_data]
    except UnconvertedError as error:
        if error.builder is None or error.bad_shapes or any(spec.declared is None for spec in opened):
            return None
        b, nodes = error.builder, [n for n in error.builder.nodes() if n.y.from_data or n.y.scope.depth]
    except MigrateError:
        return None
    finally:
        for spec in opened:
            spec.given = None
    return _Conditions(
        b,
        {(a, b) for node in nodes if not node.y.sized_by_data for a, b in _equal_sizes(node) if a != b},
        {size for node in nodes if node.op in WINDOWED for size in node.y.shape if isinstance(size, Sym)},
        {size for node in nodes if node.op in (*WINDOWED, "Resize") for size in node.x.shape[2:]},
        [pair for node in nodes if node.op in WINDOWED for pair in _strided(node)],
    )


def _equal_sizes(node: Node) -> Iterator[tuple[Dim, Dim]]:
    shapes = [x.shape for x in node.inputs]
    if node.op in kinds.ELEMENTWISE:
        for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
            yield from itertools.pairwise(size for size in column if size != 1)
    elif node.op == "Concat":
        for axis, column in enumerate(zip(*shapes, strict=True)):
            yield from itertools.pairwise(column if axis != node.axis else ())
    elif node.op == "MatMul":
        yield shapes[0][-1], shapes[1][-min(2, len(shapes[1]))]
    elif node.op == "Gemm":
        yield shapes[0][1 - node.attrs.get("transA", 0)], shapes[1][node.attrs.get("transB", 0)]
    elif node.op == "Split":
        yield shapes[0][node.axis], sum(y.shape[node.axis] for y in node.outputs)
    elif node.op == "Squeeze":
        yield from ((shapes[0][axis], 1) for axis in node.axes or ())
    elif node.op == "Reshape":
        before, after = product(shapes[0][1:]), product(node.y.shape[1:])
        fixed = product(size for size in shapes[0][1:] if isinstance(size, int))
        if isinstance(before, Sym) and isinstance(after, int) and after and int(fixed) % after:
            yield before, after  # It flattens each sample. At other sizes it would mix them up.
        yield product(shapes[0]), product(node.y.shape)


def _strided(node: Node) -> Iterator[tuple[Dim, int]]:
    kernel = node.attrs.get("kernel_shape", ())
    pads = node.attrs.get("pads", [0] * 2 * len(kernel))
    for axis, (extent, stride) in enumerate(zip(kernel, node.attrs.get("strides", ()), strict=False)):
        is_padded = node.attrs.get("auto_pad", "").startswith("SAME") or any(pads[axis :: len(kernel)])
        yield node.x.shape[2 + axis] - (0 if is_padded else extent), stride


def _search(
    conditions: _Conditions, wanted: Sequence[tuple[Input, Shape]], points: Mapping[Sym, int]
) -> dict[str, Fit] | None:
    """Settle one input after the other. Only the first goes back on its guess."""
    for attempt in range(len(USUAL)):
        found, settled = {}, dict(points)
        for spec, shape in wanted:
            if (one := _fit_one(conditions, spec, shape, settled, USUAL[attempt])) is None:
                break
            found[spec.name] = one
            settled |= {size: n for size, n in zip(shape, one.shapes[0], strict=True) if isinstance(size, Sym)}
        else:
            return found
        if not any(one.free for one in found.values()):
            break
    return None


def _fit_one(conditions: _Conditions, spec: Input, shape: Shape, points: Mapping[Sym, int], usual: int) -> Fit | None:
    names = [size for size in shape if isinstance(size, Sym) and size not in points]
    if len(names) > len(SEARCHED):
        return None
    sizes = np.array(SEARCHED.get(len(names), ()), np.int64)
    fixed = {str(name): np.asarray(size) for name, size in points.items()}
    grid = dict(zip(names, np.ix_(*[sizes] * len(names)), strict=True))
    twins = {str(twin): grid[name] for name in names for twin in conditions.twins(name)}
    sweep = Sweep(conditions.b, {**twins, **fixed, **{str(name): grid[name] for name in names}})
    fits, bound = _allowed(conditions, sweep, (len(sizes),) * len(names))
    if not fits.any():
        return None
    free = tuple(axis for axis in range(len(names)) if axis not in bound)
    places = np.argwhere(fits.any(free))

    def dropped(place: np.ndarray) -> int:
        at = Sweep(conditions.b, {**fixed, **{names[axis]: sizes[i] for axis, i in zip(bound, place, strict=True)}})
        count = 0
        for length, stride in conditions.strided:
            with suppress(NotSweptError):
                count += bool(at.size(length) % stride)
        return count

    def whole(place: np.ndarray) -> tuple[int, ...]:
        """Add the free sizes that are nearest to the usual ones."""
        chosen = dict(zip(bound, place, strict=True))
        allowed = fits[tuple(chosen.get(axis, slice(None)) for axis in range(len(names)))]
        aims = (_usual(shape.index(names[a]), len(shape), usual, names[a] in conditions.spatial) for a in free)
        distance = functools.reduce(np.add.outer, (np.abs(np.log(sizes / aim)) for aim in aims), np.zeros(()))
        best = np.unravel_index(np.where(allowed, distance, np.inf).argmin(), allowed.shape)
        chosen.update(zip(free, best, strict=True))
        values = {**points, **{names[axis]: int(sizes[index]) for axis, index in chosen.items()}}
        return tuple(values[size] if isinstance(size, Sym) else size for size in shape)

    uneven = np.ptp(places, axis=1) if bound else np.zeros(1)
    nearest = places[np.argsort(uneven, kind="stable")[: max(64, np.count_nonzero(uneven == 0))]][:512]

    def rarity(place: np.ndarray) -> int:
        side = sizes[place[0]] if len(place) > 1 and len(set(place)) == 1 else None
        return 2 if side not in COMMON else 0 if side == COMMON[0] and shape[-1] == 1 else 1

    ranked = sorted((len(set(place)) > 1, rarity(place), dropped(place), index) for index, place in enumerate(nearest))
    counts = [count for is_uneven, rare, count, _ in ranked if not is_uneven and (rare < 2 or not count)]
    is_clear = len(places) == 1 or (len(bound) > 1 and counts == [0])
    likely = [whole(nearest[index]) for is_uneven, *_, index in ranked[:MOST_CANDIDATES] if is_uneven == ranked[0][0]]
    return Fit(likely, tuple(shape.index(names[axis]) for axis in free), is_clear and spec.declared is not None)


def _usual(axis: int, rank: int, usual: int, is_spatial: bool) -> int:
    return usual if is_spatial else 3 if (axis, rank) == (3, 4) else usual if rank > 3 else USUAL_STEPS


def _allowed(conditions: _Conditions, sweep: Sweep, grid: tuple[int, ...]) -> tuple[np.ndarray, list[int]]:
    """Return where on the grid the conditions hold, and the axes that one of them ties to a fixed size."""
    fits, bound = np.ones(grid, bool), set[int]()
    for pair in conditions.equal:
        with suppress(NotSweptError):  # It depends on an input that comes later.
            fixed, varied = sorted(map(sweep.size, pair), key=np.size)
            fits &= fixed == varied
            if fixed.size == 1:
                bound.update(axis for axis in range(varied.ndim) if np.diff(varied, axis=axis).any())
    for size in conditions.positive:
        with suppress(NotSweptError):
            fits &= sweep.size(size) > 0
    return fits, sorted(bound)
