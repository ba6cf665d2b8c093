"""Fused recurrent cells, and cuDNN's networks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.export.lists import TensorList
from migrate.frontends.tensorflow.export.loops import trace_loop
from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import END, Value

GATES = {"lstm": 4, "gru": 3, "rnn_relu": 1, "rnn_tanh": 1}


def _lstm_step(
    op: Op, x: Value, cell: Value, hidden: Value, w: Value, peepholes: Sequence[Value], bias: Value
) -> list[Value]:
    """Return the seven outputs of the fused ops, in their order."""
    gates = (op.b.concat([x, hidden], 1) @ w + bias).split([cell.size(1)] * 4, 1)
    i, candidate, f, o = (gates[index] for index in ((0, 2, 1, 3) if op.type.endswith("V2") else range(4)))

    def gate(value: Value, state: Value, peephole: Value) -> Value:
        return (value + state * peephole if op["use_peephole"] else value).apply("Sigmoid")

    i, f = gate(i, cell, peepholes[0]), gate(f + op.get("forget_bias", 0), cell, peepholes[1])
    candidate = candidate.apply("Tanh")
    cell = candidate * i + cell * f
    cell = cell.clip(-op["cell_clip"], op["cell_clip"]) if op["cell_clip"] > 0 else cell
    o, squashed = gate(o, cell, peepholes[2]), cell.apply("Tanh")
    return [i, cell, f, o, candidate, squashed, squashed * o]


@lowers("LSTMBlockCell")
def lstm_cell(op: Op, x: Value, cell: Value, hidden: Value, w: Value, *rest: Value) -> list[Value]:
    return _lstm_step(op, x, cell, hidden, w, rest[:3], rest[3])


@lowers("BlockLSTM BlockLSTMV2", "Past the given length all outputs are zero; TensorFlow leaves five of them unset.")
def lstm(op: Op, length: Value, x: Value, cell: Value, hidden: Value, w: Value, *rest: Value) -> list[Value]:
    def step(state: list[Any]) -> list[Any]:
        time, cell, hidden, *records = state
        results = _lstm_step(op, x.gather(time), cell, hidden, w, rest[:3], rest[3])
        later = time + 1
        return [later, results[1], results[6], *(kept.write(time, y) for kept, y in zip(records, results, strict=True))]

    start = [op.b.scalar(0), cell, hidden, *(TensorList(op.b, x.dtype, x.size(0), cell.sizes) for _ in range(7))]
    final = trace_loop(op.b, start, lambda state: state[0] < length.minimum(x.size(0)), step, [False] * len(start))
    return [record.stack() for record in final[3:]]


@lowers("GRUBlockCell")
def gru_cell(
    op: Op, x: Value, hidden: Value, w_gates: Value, w_candidate: Value, b_gates: Value, b_candidate: Value
) -> list[Value]:
    reset, update = (op.b.concat([x, hidden], 1) @ w_gates + b_gates).apply("Sigmoid").split([hidden.size(1)] * 2, 1)
    candidate = (op.b.concat([x, hidden * reset], 1) @ w_candidate + b_candidate).apply("Tanh")
    return [reset, update, candidate, update * (hidden - candidate) + candidate]


@dataclass(frozen=True)
class _Weights:
    """One direction of one of cuDNN's layers. The gates are i, f, g, o in an LSTM, and reset, update, new in a GRU."""

    w: Value
    r: Value
    projection: Value | None
    w_bias: Value
    r_bias: Value


def _unpacked(op: Op, params: Value, count: int, sides: int, width: int, size: int, units: int) -> list[_Weights]:
    """Cut cuDNN's buffer. Each layer and direction has W, R and a projection; the biases of all come after them."""
    gates, is_projected = GATES[op["rnn_mode"]], op["rnn_mode"] == "lstm" and bool(op.get("num_proj"))
    skips = op["input_mode"] == "skip_input" or (op["input_mode"] == "auto_select" and width == size)
    widths = [width * (not skips)] * sides + [size * sides] * (count - sides)
    shapes = [s for w in widths for s in ((gates * units, w), (gates * units, size), (size, units * is_projected))]
    ends = np.cumsum([0, *(rows * columns for rows, columns in shapes)]).tolist()
    params, needed = params.reshape([-1]), ends[-1] + count * 2 * gates * units
    if params.fixed(0, "the number of weights") != needed:
        raise UnsupportedError(f"it has {params.fixed(0):,} weights, where cuDNN's layout of its layers has {needed:,}")
    matrices = [
        params.slice(0, start, stop).reshape(shape).transpose([1, 0]) if stop > start else None
        for start, stop, shape in zip(ends, ends[1:], shapes, strict=False)
    ]
    biases, found = params.slice(0, ends[-1]).reshape([2 * count, gates * units]), []
    for index in range(count):
        w, r, projection = matrices[3 * index : 3 * index + 3]
        assert r is not None
        w = r.like(np.tile(np.eye(units), gates)) if w is None else w
        found.append(_Weights(w, r, projection, biases.gather(2 * index), biases.gather(2 * index + 1)))
    return found


def _cudnn_step(mode: str, weights: _Weights, given: Value, hidden: Value, *cell: Value) -> list[Value]:
    """Return the next state. An LSTM is given its input, as `fuse_lstm` needs it, and the others its product."""
    if mode == "lstm":
        sums = given @ weights.w + hidden @ weights.r + (weights.w_bias + weights.r_bias)
        i, f, g, o = sums.split([cell[0].size(1)] * 4, 1)
        kept = f.apply("Sigmoid") * cell[0] + i.apply("Sigmoid") * g.apply("Tanh")
        hidden = o.apply("Sigmoid") * kept.apply("Tanh")
        return [hidden if weights.projection is None else hidden @ weights.projection, kept]
    carried = hidden @ weights.r + weights.r_bias
    if mode != "gru":
        return [(given + carried).apply("Relu" if mode == "rnn_relu" else "Tanh")]
    units = hidden.fixed(1)
    (gates, new), (carried_gates, carried_new) = (x.split([2 * units, units], 1) for x in (given, carried))
    reset, update = (gates + carried_gates).apply("Sigmoid").split([units] * 2, 1)
    candidate = (new + reset * carried_new).apply("Tanh")
    return [update * (hidden - candidate) + candidate]


def _cudnn_direction(
    op: Op, weights: _Weights, x: Value, first: list[Value], lengths: Value | None, backwards: bool
) -> tuple[Value, list[Value]]:
    """Return every step's output, and the state at each sequence's end. The steps past that end run, unused."""
    b, mode, steps, parts = op.b, op["rnn_mode"], x.size(0), len(first)

    def at(values: Value, times: Value) -> Value:
        """Take the row times[t, n] of each sequence n."""
        return values.apply("GatherElements", times.unsqueeze(2).expand([times.size(0), *values.sizes[1:]]), axis=0)

    def in_order(values: Value) -> Value:
        if lengths is None or not backwards:
            return values.slice(0, -1, -END, -1) if backwards else values
        return at(values, (lengths - 1 - b.arange(steps).unsqueeze(1)).maximum(0))

    def step(state: list[Any]) -> list[Any]:
        time, records = state[0], state[1 + parts :]
        after = _cudnn_step(mode, weights, given.gather(time), *state[1 : 1 + parts])
        return [time + 1, *after, *(kept.write(time, y) for kept, y in zip(records, after, strict=False))]

    given = in_order(x) if mode == "lstm" else in_order(x) @ weights.w + weights.w_bias
    lists = [TensorList(b, x.dtype, steps, part.sizes) for part in (first[:1] if lengths is None else first)]
    start = [b.scalar(0), *first, *lists]
    final = trace_loop(b, start, lambda state: state[0] < steps, step, [False] * len(start))
    every = [record.stack() for record in final[1 + parts :]]
    if lengths is None:
        return in_order(every[0]), final[1 : 1 + parts]
    ends = (at(b.concat([a.unsqueeze(0), rest]), lengths.unsqueeze(0)) for a, rest in zip(first, every, strict=True))
    runs = (b.arange(steps).unsqueeze(1) < lengths).unsqueeze(2)
    return runs.where(in_order(every[0]), 0), [end.squeeze(0) for end in ends]


def _are_whole(lengths: Value, x: Value) -> bool:
    """Tell whether every sequence is sure to take all steps, as where Keras has no mask."""
    if lengths.const is not None:
        return isinstance(x.shape[0], int) and bool((lengths.const == x.shape[0]).all())
    filled = lengths.made_by("Expand")
    return filled is not None and filled.x.rank == 0 and x.builder.dims(filled.x)[0] == x.shape[0]


@lowers(
    "CudnnRNN CudnnRNNV2 CudnnRNNV3",
    "Every cell, direction and input mode. The reference is [written in plain ops](formats.md#cudnn).",
)
def cudnn_network(op: Op, x: Value, hidden: Value, cell: Value, params: Value, *rest: Value) -> list[Value]:
    b, time_major, sides = op.b, op.get("time_major", True), 1 + (op["direction"] == "bidirectional")
    x, states = x if time_major else x.transpose([1, 0, 2]), [hidden, cell][: 1 + (op["rnn_mode"] == "lstm")]
    count = hidden.fixed(0 if time_major else 1, "the number of layers")
    sizes = [state.fixed(2, "the number of units") for state in states]
    # The kernel hands cuDNN the state's memory as it is, also where the batch is declared to come first.
    first = [state.reshape([count, x.size(1), size]) for state, size in zip(states, sizes, strict=True)]
    weights = _unpacked(op, params, count, sides, x.fixed(2, "the number of features"), sizes[0], sizes[-1])
    lengths = rest[0].cast(np.int64).clip(0, x.size(0)) if rest and not _are_whole(rest[0], x) else None
    if op["is_training"] and op["dropout"] and count > sides:
        op.remark(f"The dropout between the layers of {op.name!r} is switched off, in the reference too.")
    last = []
    for layer in range(0, count, sides):
        runs = [
            _cudnn_direction(op, weights[index], x, [state.gather(index) for state in first], lengths, index > layer)
            for index in range(layer, layer + sides)
        ]
        x = b.concat([output for output, _ in runs], 2)
        last += [state for _, state in runs]
    final = [b.stack(parts).reshape(state.sizes) for *parts, state in zip(*last, states, strict=True)]
    return [x if time_major else x.transpose([1, 0, 2]), *final]
