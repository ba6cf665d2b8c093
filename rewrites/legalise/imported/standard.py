"""Standard ops that some TensorRT lacks, or takes only at a fixed size."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from rewrites.ir.distinct import ascending, first_occurrences, inverted
from rewrites.ir.errors import UnsupportedError
from rewrites.ir.values import END, Attrs, Value, count, fixed_size


def unique(attrs: Attrs, x: Value) -> list[Value]:
    others = [axis for axis in range(x.rank) if axis != attrs["axis"] % x.rank] if "axis" in attrs else []
    if any(x.shape[axis] != 1 for axis in others):
        raise UnsupportedError("Unique is converted for elements, and not for rows")
    x = x.reshape([count(x.sizes)])
    kept, number, times = (part.cast(np.int64) for part in first_occurrences(x))
    if attrs.get("sorted", 1):
        order = ascending(x.gather(kept))[1]
        kept, number, times = kept.gather(order), inverted(order).gather(number), times.gather(order)
    return [x.gather(kept).unsqueeze(*others), kept, number, times]


def reverse_sequence(attrs: Attrs, x: Value, lengths: Value) -> Value:
    time, batch = attrs.get("time_axis", 0), attrs.get("batch_axis", 1)
    step, length = x.builder.arange(x.size(time)).along(time, x.rank), lengths.along(batch, x.rank)
    return x.apply("GatherElements", (step < length).where(length - 1 - step, step).expand(x.sizes), axis=time)


def split_evenly(attrs: Attrs, x: Value) -> list[Value]:
    """Spell out the lengths that `num_outputs` stands for. The last piece may be shorter."""
    axis, n = attrs.get("axis", 0), attrs["num_outputs"]
    length = fixed_size((x.size(axis) + (n - 1)) // n)
    return x.split([*[length] * (n - 1), x.size(axis) - length * (n - 1)], axis)


def pad_and_crop(attrs: Attrs, x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None) -> Value:
    """Split a Pad with negative amounts. A constant border is cropped too; any other is made of what is left."""
    amounts = np.zeros((2, x.rank), np.int64)
    amounts[:, slice(None) if axes is None else axes.ints("the axes")] = pads.array().reshape(2, -1)
    borders = x.builder.constant(amounts.clip(0).ravel())

    def cropped(y: Value) -> Value:
        for axis, (before, after) in enumerate(np.minimum(amounts, 0).T.tolist()):
            y = y.slice(axis, -before, after or END)
        return y

    if attrs.get("mode", "constant") == "constant":
        return cropped(x.apply("Pad", borders, fill))
    return cropped(x).apply("Pad", borders, **attrs)


def scan(attrs: Attrs, args: Sequence[Value], trace: Callable[[list[Value]], list[Value]]) -> list[Value]:
    """Compute a Scan with a Loop."""
    n = len(args) - attrs["num_scan_inputs"]

    def option(name: str, index: int) -> int:
        return int(attrs[name][index]) if name in attrs else 0

    def turned(x: Value, name: str, index: int) -> Value:
        return x.slice(0, -1, -END, -1) if option(name, index) else x

    rows = [
        turned(x.move_axis(option("scan_input_axes", i), 0), "scan_input_directions", i) for i, x in enumerate(args[n:])
    ]

    def step(counter: Value, state: list[Value]) -> tuple[None, list[Value], list[Value]]:
        results = trace([*state, *(x.gather(counter) for x in rows)])
        return None, results[:n], results[n:]

    outputs = rows[0].builder.loop(rows[0].size(0), args[:n], step)
    stacks = (
        turned(y, "scan_output_directions", i).move_axis(0, option("scan_output_axes", i))
        for i, y in enumerate(outputs[n:])
    )
    return [*outputs[:n], *stacks]
