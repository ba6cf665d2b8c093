"""Unrolled LSTM steps, as one LSTM node. TensorRT builds that in seconds, and the steps in minutes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rewrites.driver import whole_graph
from rewrites.fuse.finite import may_hold
from rewrites.fuse.matching import scalar_affine
from rewrites.ir.graph import Graph, replace, sorted_nodes
from rewrites.ir.values import Node, Value
from rewrites.simplify.pieces import cut_of

FEWEST_STEPS = 4
DEEPEST = 8
Block = tuple[Value, int, int]
"""A constant matrix, and the row and column at which a part of it starts."""


@dataclass
class _Step:
    """c = f * before + i * Tanh(g), and h = o * Tanh(c), where each gate is an affine function of some tensors."""

    h: Value
    c: Value
    before: Value
    terms: dict[Value, tuple[Block, ...]]
    """For each tensor, its weights in ONNX's order of the gates: i, o, f, g."""
    bias: np.ndarray
    activation: tuple[str, float, float]

    def inputs(self, recurrent: tuple[Block, ...]) -> list[Value]:
        return [x for x, blocks in self.terms.items() if blocks != recurrent]

    def signature(self, recurrent: tuple[Block, ...]) -> object:
        weights = [(self.terms[x], x.shape) for x in self.inputs(recurrent)]
        return weights, self.bias.tobytes(), self.activation, self.h.shape, self.h.scope


@whole_graph
def fuse_lstm(graph: Graph) -> Graph | None:
    """Replace the steps MatMul -> Split -> gates -> c[t], h[t] with Concat(x[t]) -> LSTM -> Gather[t]."""
    graph.builder.in_order, fused = False, False
    while found := next((pair for pair in _chains(graph) if not _feeds_itself(*pair)), None):
        _fuse(*found)
        graph.tidy()
        fused = True
    return graph if fused else None


def is_lstm_state(value: Value) -> bool:
    """Return whether the tensor is the output of a step that `fuse_lstm` would join with others like it."""
    node = value.made_by("Mul")
    return node is not None and _step(node) is not None


def _chains(graph: Graph) -> Iterator[tuple[list[_Step], tuple[Block, ...]]]:
    """Yield each run of steps with the same weights, and which of those weights are the recurrent ones."""
    steps = {step.c: step for node in graph.walk() if node.op == "Mul" and (step := _step(node))}
    taken: set[Value] = set()
    for last in reversed(steps.values()):
        previous = steps.get(last.before)
        if last.c in taken or previous is None or (recurrent := last.terms.get(previous.h)) is None:
            continue
        chain = [last]
        while previous and chain[-1].terms.get(previous.h) == recurrent:
            if previous.signature(recurrent) != last.signature(recurrent):
                break
            chain.append(previous)
            previous = steps.get(previous.before)
        taken.update(step.c for step in chain)
        is_plain = all(list(step.terms.values()).count(recurrent) <= 1 for step in chain)
        if len(chain) >= FEWEST_STEPS and is_plain and last.inputs(recurrent):
            yield chain[::-1], recurrent


def _feeds_itself(chain: list[_Step], recurrent: tuple[Block, ...]) -> bool:
    """Return whether a step's input depends on an earlier step's output, as in a decoder."""
    return chain[0].c.node in set(sorted_nodes([x for step in chain for x in step.inputs(recurrent)]))


def _fuse(chain: list[_Step], recurrent: tuple[Block, ...]) -> None:
    first, b = chain[0], chain[0].h.builder
    b.label, width = chain[-1].h.label, first.h.fixed(1)

    def weights(blocks: tuple[Block, ...], rows: int) -> np.ndarray:
        return np.concatenate([w.array()[row : row + rows, at : at + width].T for w, row, at in blocks])[None]

    def state(value: Value | None) -> Value | None:
        is_zero = value is not None and value.const is not None and not value.const.any()
        return None if value is None or is_zero else value.expand(first.h.sizes).unsqueeze(0)

    columns = zip(*(step.inputs(recurrent) for step in chain), strict=True)
    x = b.concat([b.stack(column) for column in columns], 2)
    w = np.concatenate([weights(first.terms[part], part.fixed(1)) for part in first.inputs(recurrent)], 2)
    r = weights(recurrent, width)
    constants = map(x.like, (w, r, np.pad(first.bias, (0, 4 * width))[None]))
    hidden = next((value for value, blocks in first.terms.items() if blocks == recurrent), None)
    attrs: dict[str, object] = {"hidden_size": width}
    if (gate := first.activation)[0] != "Sigmoid":
        attrs |= {"activations": [gate[0], "Tanh", "Tanh"], "activation_alpha": [gate[1]], "activation_beta": [gate[2]]}
    h, c = state(hidden), state(first.before)
    every, _, cell = b.ops("LSTM", [x, *constants, None, h, c], attrs, 3)
    every, cell = every.squeeze(1), cell.squeeze(0)
    if may_hold(*(value for value in (x, h, c) if value is not None)):
        sums = x @ np.ascontiguousarray(w[0].T)
        if any(value is not None and may_hold(value) for value in (h, c)):
            earlier = every.slice(0, 0, -1)
            earlier = earlier.pad_axis(0, 1, 0) if h is None else b.concat([h, earlier])
            sums += earlier @ np.ascontiguousarray(r[0].T) + first.bias
        in_output, in_cell = _places_of_nan(sums, c, gate)
        every, cell = in_output.where(np.nan, every), in_cell.gather(len(chain) - 1).where(np.nan, cell)
    for time, step in enumerate(chain):
        replace(step.h, every.gather(time))
    replace(chain[-1].c, cell)


def _places_of_nan(sums: Value, c: Value | None, gate: tuple[str, float, float]) -> tuple[Value, Value]:
    """Mark where each step's output and cell are NaN. ONNX Runtime's LSTM clips its sums, and so loses NaN."""
    i, o, f, g = sums.split([sums.fixed(2) // 4] * 4, 2)
    if c is not None and may_hold(c):  # An infinite cell stays so until its gate is 0, and then is NaN.
        f = c * (f.apply("Sigmoid") if gate[0] == "Sigmoid" else f.apply(gate[0], alpha=gate[1], beta=gate[2]))
    in_cell = i.apply("IsNaN") | f.apply("IsNaN") | g.apply("IsNaN")
    spoils = (in_cell | o.apply("IsNaN")).cast(np.int32).reduce("Max", 2, True)
    in_cell |= spoils.cumsum(0) > spoils  # One unit spoils all of them from the next step on.
    return in_cell | o.apply("IsNaN"), in_cell


def _orders(node: Node | None) -> list[list[Value]]:
    return [] if node is None else [list(node.inputs), list(node.inputs)[::-1]]


def _step(product: Node) -> _Step | None:
    if product.y.rank != 2 or not isinstance(product.y.shape[1], int):
        return None
    for o, squashed in _orders(product):
        cell = squashed.made_by("Tanh")
        for kept, added in _orders(cell and cell.x.made_by("Add")):
            for f, before in _orders(kept.made_by("Mul")):
                for i, g in _orders(added.made_by("Mul")):
                    if cell and (step := _with_gates(product.y, cell.x, before, [i, o, f], g)):
                        return step
    return None


def _with_gates(h: Value, c: Value, before: Value, gates: list[Value], g: Value) -> _Step | None:
    nodes = [node for gate in gates if (node := gate.made_by("Sigmoid", "HardSigmoid"))]
    sums = [scalar_affine(node.x) if node.op == "HardSigmoid" else (node.x, 1.0, 0.0) for node in nodes]
    kinds = {
        (node.op, (alpha := node.attrs.get("alpha", 0.2)) * scale, node.attrs.get("beta", 0.5) + alpha * shift)
        for node, (_, scale, shift) in zip(nodes, sums, strict=True)
    }
    if len(nodes) < 3 or len(kinds) > 1 or (candidate := g.made_by("Tanh")) is None:
        return None
    terms: dict[Value, tuple[Block, ...]] = {}
    biases = np.zeros((4, h.fixed(1)))
    for index, total in enumerate([*(x for x, _, _ in sums), candidate.x]):
        found: list[tuple[Value, Block]] = []
        if total.shape != h.shape or not _expand(total, 0, found, biases[index], DEEPEST):
            return None
        for x, block in found:
            terms[x] = (*terms.get(x, ()), block)
        if any(len(blocks) != index + 1 for blocks in terms.values()):
            return None
    return _Step(h, c, before, terms, biases.ravel(), kinds.pop())


def _expand(value: Value, at: int, terms: list[tuple[Value, Block]], bias: np.ndarray, depth: int) -> bool:
    """Add what the columns from `at` on are made of to `terms` and `bias`. False if they are no affine function."""
    if value.const is not None:
        rows = value.const.reshape(-1, value.const.shape[-1] if value.rank else 1)
        bias += rows[0, 0] if rows.shape[1] == 1 else rows[0, at : at + len(bias)]
        return bool((rows == rows[0]).all())
    if (node := value.node) is None or not depth or value.rank != 2:
        return False
    if node.op == "Add":
        fits = all(x.const is not None or x.shape == value.shape for x in node.inputs)
        return fits and all(_expand(x, at, terms, bias, depth - 1) for x in node.inputs)
    if node.op == "MatMul" and (w := node.inputs[1]).const is not None and w.rank == 2:
        join = node.x.made_by("Concat")
        parts, row = join.inputs if join and join.attrs["axis"] % 2 else [node.x], 0
        if not all(isinstance(part.shape[1], int) for part in parts):
            return False
        for part in parts:
            terms.append((part, (w, row, at)))
            row += part.fixed(1)
        return True
    cut = cut_of(value)
    return cut is not None and cut[1] == 1 and _expand(node.x, at + cut[2].start, terms, bias, depth - 1)
