"""Fused recurrent cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from migrate.frontends.tensorflow.export.lists import TensorList
from migrate.frontends.tensorflow.export.loops import trace_loop
from migrate.frontends.tensorflow.export.registry import Op, lowers
from rewrites.ir.values import Value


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
