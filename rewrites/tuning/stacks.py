"""Stacked LSTMs as one, in which each layer runs a step behind the one below it.

A step of a small LSTM costs two kernel launches and little else, so T steps of L layers become T + L - 1 steps.
"""

from __future__ import annotations

import functools
import operator

import numpy as np

from rewrites.driver import Outcome, rewrite
from rewrites.fuse.finite import may_hold
from rewrites.ir.values import Node, Value
from rewrites.tuning.layers import OPEN_BATCH, SPREADS_NAN, only_reader

MOST_WORK = {np.dtype(np.float16): 64 * 1024**2, np.dtype(np.float32): 32 * 512**2}
"""The batch times the square of all layers' units. Beyond it, the zeros in the joint weights cost too much."""
MOST_LOOP_WORK = 128 * 1024**2
"""The same for a loop, whose weights have no such zeros."""
SMALL_BATCH = 32
"""A smaller one takes no less time."""
MOST_STEPS = 512
"""Each has its own row of biases."""
PARTS = {np.dtype(np.float16): 1, np.dtype(np.float32): 4}
"""Of each sum. In fp32, a product with few rows takes as long as its sums are."""


@rewrite("LSTM", sweeps=1)
def run_layers_together(node: Node) -> Outcome:
    """Replace x -> LSTM -> LSTM with x -> Pad -> LSTM[all units] -> Slice."""
    stack = _stack_from(node, MOST_WORK.get(node.y.dtype, 0))
    if len(stack) < 2:
        return None
    if may_hold(node.x):  # A step's NaN would reach the upper layers' earlier steps.
        return SPREADS_NAN
    x, b, late = node.x, node.x.builder, len(stack) - 1
    steps, batch, _ = x.sizes
    # Until its turn, a layer has no bias, and so its state stays zero. The bias is the weight of one more input.
    started = [b.full([steps + (late - k), batch, 1], 1, x.dtype).pad_axis(0, k, 0) for k in range(1, late + 1)]
    spare = -(x.fixed(2) + late) % 8
    joined = b.concat([x.pad_axis(0, 0, late), b.concat(started, 2).pad_axis(2, 0, spare)], 2)
    w, r, bias = _joint_weights(stack, x.fixed(2) + late + spare)
    units, top = r.shape[2], stack[-1]
    results = b.ops("LSTM", [joined, *map(x.like, (w, r, bias))], {"hidden_size": units}, 3)
    results[0] = results[0].slice(0, late)
    return {old: new.slice(-1, units - _units(top)) for old, new in zip(top.outputs, results, strict=False) if old.name}


@rewrite("LSTM", sweeps=1)
def run_layers_in_one_loop(node: Node) -> Outcome:
    """Replace x -> LSTM -> LSTM, of equal units, with a Loop that has one batched MatMul for all layers."""
    stack = _stack_from(node, MOST_LOOP_WORK)
    if len(stack) < 2 or not node.x.static:
        return None
    x, b, units, parts = node.x, node.x.builder, _units(node), PARTS[node.x.dtype]
    steps, batch, features = map(x.fixed, range(3))
    if steps > MOST_STEPS or features > units or units % parts or any(_units(layer) != units for layer in stack):
        return None
    layers, late, top = len(stack), len(stack) - 1, stack[-1]
    padded = x.pad([(0, late), (0, 0), (0, units - features)]).unsqueeze(1)
    w, biases = map(x.like, _batched_weights(stack, steps + late, parts))
    last = _last_step(top)

    def step(index: Value, state: list[Value]) -> tuple[None, list[Value], list[Value]]:
        h, c = state
        rows = b.concat([padded.gather(index), h.slice(0, 0, late), h])
        if parts > 1:
            rows = (
                rows.reshape([2, layers, batch, parts, -1])
                .transpose([0, 3, 1, 2, 4])
                .reshape([-1, batch, units // parts])
            )
        products = rows @ w
        sums = functools.reduce(
            operator.add, (products.slice(0, k * layers, (k + 1) * layers) for k in range(2 * parts))
        )
        gates = sums + biases.gather(index)
        entry, out, forget, new = (gates.slice(2, k * units, (k + 1) * units) for k in range(4))
        c = forget.apply("Sigmoid") * c + entry.apply("Sigmoid") * new.apply("Tanh")
        h = out.apply("Sigmoid") * c.apply("Tanh")
        return None, [h, c], [h.slice(0, late)] if last is None and top.y.outputs else []

    h, c, *stacked = b.loop(steps + late, [x.like(np.zeros((layers, batch, units)))] * 2, step)
    results = {old: new.slice(0, late) for old, new in zip(top.outputs[1:], (h, c), strict=False) if old.name}
    results.update((top.y, every.slice(0, late)) for every in stacked)
    return results if last is None else {**results, last: h.gather(late)}


def _last_step(lstm: Node) -> Value | None:
    """Return the last step of the LSTM's sequence, if nothing else of it is read."""
    gather = _sequence_reader(lstm)
    if gather is None or gather.op != "Gather" or gather.axis or gather.inputs[1].const is None:
        return None
    return gather.y if gather.inputs[1].array().tolist() in (-1, lstm.x.fixed(0) - 1) else None


def _batched_weights(stack: list[Node], steps: int, parts: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrices for the layers' inputs and then their states, and each step's biases.

    Until its turn, a layer has no bias, and so its state stays zero.
    """
    units, dtype = _units(stack[0]), stack[0].y.dtype
    w, biases = np.zeros((2, len(stack), units, 4 * units), dtype), np.zeros((steps, len(stack), 1, 4 * units), dtype)
    for k, layer in enumerate(stack):
        w[0, k, : layer.x.fixed(2)], w[1, k] = (c.array()[0].T for c in layer.inputs[1:3])
        biases[k:, k, 0] = _bias(layer)
    return w.reshape(2, len(stack), parts, -1, 4 * units).swapaxes(1, 2).reshape(-1, units // parts, 4 * units), biases


def _units(node: Node) -> int:
    return node.inputs[2].fixed(2)


def _bias(node: Node) -> np.ndarray:
    """Return the sum of the LSTM's two biases, for all gates."""
    given = node.arg(3)
    return np.zeros(4 * _units(node)) if given is None else given.array().reshape(2, -1).sum(0)


def _sequence_reader(node: Node) -> Node | None:
    """Return the only reader of the LSTM's steps, once their axis of directions is squeezed."""
    squeeze = only_reader(node.y)
    return only_reader(squeeze.y) if squeeze and squeeze.op == "Squeeze" and squeeze.axes == [1] else None


def _is_plain(node: Node) -> bool:
    """Return whether the node is a forward LSTM from a zero state, with the usual gates and constant weights."""
    attrs = {key: value for key, value in node.attrs.items() if key != "hidden_size"}
    if node.op != "LSTM" or attrs not in ({}, {"direction": "forward"}) or node.y.dtype not in MOST_WORK:
        return False
    return all(c is None or c.const is not None for c in node.args[1:4]) and all(c is None for c in node.args[4:])


def _stack_from(node: Node, most_work: float) -> list[Node]:
    if not _is_plain(node) or not isinstance(node.x.shape[2], int):
        return []
    stack, batch = [node], node.x.shape[1]
    rows = max(batch if isinstance(batch, int) else OPEN_BATCH, SMALL_BATCH)
    while not any(state.outputs for state in node.outputs[1:]):
        above = _sequence_reader(node)
        if above is None or not _is_plain(above):
            break
        if rows * sum(map(_units, [*stack, above])) ** 2 > most_work:
            break
        stack.append(node := above)
    return stack


def _joint_weights(stack: list[Node], inputs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return ONNX's W, R and B for the whole stack."""
    edges, features = np.cumsum([0, *map(_units, stack)]), stack[0].x.fixed(2)
    w, r, bias = (np.zeros((4, edges[-1], size), stack[0].y.dtype) for size in (inputs, edges[-1], 1))
    for k, layer in enumerate(stack):
        own, units, total = slice(edges[k], edges[k + 1]), _units(layer), _bias(layer).reshape(4, -1)
        from_below, r[:, own, own] = (c.array().reshape(4, units, -1) for c in layer.inputs[1:3])
        if k == 0:
            w[:, own, :features], bias[:, own, 0] = from_below, total
        else:
            r[:, own, edges[k - 1] : edges[k]], w[:, own, features + k - 1] = from_below, total
    return w.reshape(1, -1, inputs), r.reshape(1, -1, edges[-1]), np.pad(bias.ravel(), (0, bias.size))[None]
