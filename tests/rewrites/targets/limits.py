"""A small network for each limit of a classic TensorRT. They need no TensorFlow, and can be replayed on a GPU."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rewrites.ir.builder import Builder
from rewrites.ir.graph import Graph
from tests.rewrites.layers import drawn


class Limit(NamedTuple):
    network: Callable
    shapes: list
    """The smallest first, and the largest last."""
    targets: str
    """Those that must rewrite it."""
    rewrite: str
    opset: int = 17

    def graph(self):
        b, ends = Builder(self.opset), list(zip(self.shapes[0], self.shapes[-1], strict=True))
        b.ranges.update({f"n{axis}": pair for axis, pair in enumerate(ends) if pair[0] != pair[1]})
        x = b.input("x", np.float32, [f"n{axis}" if low != high else low for axis, (low, high) in enumerate(ends)])
        return Graph(b, {"y": self.network(x)})

    def samples(self):
        return [{"x": drawn(*shape)} for shape in self.shapes]


def recurrent(x):
    def step(i, state):
        h = (x.gather(i, 1) + state[0] @ drawn(8, 8, fan_in=8)).apply("HardSigmoid")
        return None, [h], [h]

    return x.builder.loop(x.size(1), [x.like(np.zeros((2, 8)))], step)[1]


def nested(x):
    def outer(i, state):
        def inner(j, sums):
            return None, [sums[0] * 0.5 + x.gather(i).gather(j)], []

        return None, x.builder.loop(4, state, inner), []

    return x.builder.loop(3, [x.like(np.zeros(5))], outer)[0]


def uncounted(x):
    def step(i, state):
        return i < 4, [state[0] + i.cast(np.float32)], []

    return x.builder.loop(2**63 - 1, [x], step)[0]


def padded_in_a_loop(mode):
    def network(x):
        def step(_, state):
            fill = [x.like(1.5)] * (mode == "constant")
            wider = state[0].apply("Pad", x.builder.vector([1, 2, 0, 1]), *fill, mode=mode)
            return None, [wider.slice(0, 0, -1).slice(1, 0, -3) + wider.slice(0, 1).slice(1, 3)], []

        return x.builder.loop(x.size(0), [x], step)[0]

    return Limit(network, [(2, 3), (5, 4)], f"{OLD} 8.6", "lower_Pad")


def by_aspect(x):
    is_wide = (x.size(0) < x.size(1)) & ~x.size(0).eq(1)
    return is_wide.where(x, -x).slice(1, 0, is_wide.where(2, 3))


def by_scale(x):
    scale = x.size(0).cast(np.float32) * 0.5
    return (x * scale).slice(0, 0, scale.cast(np.int64))


def ranked(x, **attrs):
    values, indices = x.builder.ops("TopK", [x, x.builder.vector([x.size(1).minimum(6)])], {"axis": 1, **attrs}, 2)
    return values.cast(np.float32) + indices.cast(np.float32) * 10


def places(x, axis, size):
    return x.apply("ArgMax", axis=axis, keepdims=0) % size


def scattered(x, kind):
    return x.slice(0, 0, 3).apply("ScatterND", places(x, 1, 3).unsqueeze(1), x, reduction=kind)


def padded(x, pads, **attrs):
    return x.apply("Pad", x.builder.vector(pads), **attrs)


def scattered_shape(x):
    b = x.builder
    return x.reshape(x.apply("Shape").apply("ScatterND", b.constant([[1], [0]]), x.apply("Shape")))


def crowded(x):
    winners = (x > 0).where(-1, 1).reshape([-1])
    return x.like(np.zeros(3)).apply("ScatterElements", winners, winners.cast(np.float32))


def sorted_rows(x, take=lambda rows: rows.gather(2, 1)):
    """As a text detector joins its boxes: each column is a reduction, and one of them orders the rows."""
    columns = [x.reduce("Sum", 1) / 3, x.reduce("Min", 1), (x * x).reduce("Min", 1), x.reduce("Max", 1)]
    rows = (x.slice(1, 0, 1) < 1).where(x.builder.stack(columns, 1), 0)
    return rows.gather((-take(rows).reshape([-1])).top_k(x.size(0))[1])


def infinities(x):
    y = (x > 0).where(x, 0).apply("Log") * (x > -1).where(x.like(1), -1)
    return y.eq(np.inf).cast(np.float32) + 2 * y.eq(np.array([-np.inf, 0, np.inf], np.float32)).cast(np.float32)


def heads(x, dtype=np.float16):
    """As a detector joins the results of its fp16 layers, and filters them in fp32."""
    parts = [(x.cast(dtype) * scale).cast(np.float32).transpose([0, 2, 3, 1]) for scale in (1, 2, 4, 8)]
    boxes = x.builder.concat([part.reshape([-1, 9, 4]) for part in parts], 1)
    return (boxes > 0.25).where(boxes.apply("Clip", x.like(0), x.like(1)), -1)


def backtrace(x):
    """As a Viterbi decoder follows its pointers."""
    pointers, path = x.apply("ArgMax", axis=2, keepdims=0), [x.builder.constant([0], np.int64)]
    for step in range(x.fixed(0)):
        path.append(pointers.gather(step).gather(path[-1]))
    return x.builder.concat(path).cast(np.float32)


OLD, ALL = "8.2 8.4 8.5", "8.2 8.4 8.5 8.6 10 rtx"
LIMITS = {
    "recurrent": Limit(recurrent, [(2, 3, 8), (2, 7, 8)], OLD, "lower_Loop"),
    "by_aspect": Limit(by_aspect, [(2, 4), (6, 4), (6, 9)], f"{OLD} 8.6", "recompute_on_device"),
    "top_k": Limit(ranked, [(2, 3), (2, 6), (2, 11)], OLD, "lower_TopK"),
    "by_scale": Limit(by_scale, [(2, 3), (7, 3)], "8.4 8.5 8.6", "recompute_on_device"),
    "column": Limit(sorted_rows, [(9, 7)], f"{OLD} 8.6", "take_column_before_concat"),
    "sliced column": Limit(
        lambda x: sorted_rows(x, lambda rows: rows.slice(1, -2, -1)), [(9, 7)], OLD, "take_column_before_concat"
    ),
    "infinities": Limit(infinities, [(20, 3)], f"{OLD} 8.6", "compare_with_infinity"),
    "heads": Limit(heads, [(1, 4, 3, 3), (2, 4, 3, 3)], f"{OLD} 8.6", "compile_fp32_nodes_together"),
    "backtrace": Limit(backtrace, [(24, 5, 5)], ALL, "break_gather_chains"),
    "crowded": Limit(crowded, [(2, 4)], ALL, "lower_ScatterElements"),
    "nested": Limit(nested, [(3, 4, 5)], OLD, "lower_Loop"),
    **{f"{mode} in a loop": padded_in_a_loop(mode) for mode in ("constant", "reflect", "edge")},
    "uncounted": Limit(uncounted, [(2, 3)], ALL, "lower_Loop"),
    "sign": Limit(lambda x: (x * 2).cast(np.int32).apply("Sign"), [(3, 4)], f"{OLD} 8.6", "lower_Sign"),
    "scattered_shape": Limit(scattered_shape, [(2, 3), (4, 5)], ALL, "lower_ScatterND"),
    "summed_shape": Limit(
        lambda x: x.reduce("Sum").expand(x.apply("Shape").cumsum(reverse=1)),
        [(2, 3), (4, 5)],
        f"{OLD} 8.6",
        "lower_CumSum",
    ),
    "scatter_add": Limit(lambda x: scattered(x, "add"), [(7, 4)], ALL, "lower_ScatterND"),
    "scatter_max": Limit(lambda x: scattered(x, "max"), [(4, 4), (9, 4)], ALL, "lower_ScatterND", 18),
    "bottom_k": Limit(lambda x: ranked(x, largest=0), [(2, 3), (2, 11)], OLD, "lower_TopK"),
    "wrap": Limit(lambda x: padded(x, [1, 2, 0, 3], mode="wrap"), [(3, 4)], f"{OLD} 8.6", "lower_Pad", 19),
    "wrap_and_crop": Limit(lambda x: padded(x, [-1, 2, 3, -1], mode="wrap"), [(3, 4), (5, 6)], ALL, "lower_Pad", 19),
    "wrap_by_a_size": Limit(
        lambda x: padded(x, [4 - x.size(0), 0, 2, 0], mode="wrap"), [(3, 4), (6, 4)], f"{OLD} 8.6", "lower_Pad", 19
    ),
    "crop": Limit(lambda x: padded(x, [1, -1, -2, 2]), [(4, 5), (6, 7)], ALL, "lower_Pad"),
    "triangle": Limit(lambda x: x.apply("Log").apply("Trilu"), [(4, 5)], ALL, "lower_Trilu"),
    "group_norm": Limit(
        lambda x: x.apply("GroupNormalization", x.like(drawn(4)), x.like(drawn(4) + 1), num_groups=2),
        [(2, 4, 5)],
        ALL,
        "lower_GroupNormalization",
        21,
    ),
    "to_bool": Limit(lambda x: x.apply("Relu").apply("Sqrt").cast(bool), [(3, 4)], "8.2 8.4", "lower_Cast"),
}
